// The quantisation's entry points on Ascend. They refuse every call, and say why.
#include "../../runtime/entry.h"
#include "../abi.h"

namespace {

pk::PlainCall<pk_transpose_quant_args> refuse(const pk_transpose_quant_args*, const pk_context*) {
  throw pk::Error{PK_UNSUPPORTED,
                  "Atlas A2 and A3 have no FP8, so x cannot be quantised on an NPU; "
                  "expected a CPU or CUDA tensor"};
}

}  // namespace

PK_ENTRY_POINTS(pk_transpose_quant, pk_transpose_quant_args, refuse(args, context))
