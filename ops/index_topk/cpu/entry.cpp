// The indexer's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../../runtime/cpu/index_values.h"
#include "../validate.h"

namespace pk {
namespace {

void require_index_values(const pk_index_topk_args& a) {
  require_ranges("key_range", a.key_range, a.keys.shape[0]);
}

}  // namespace
}  // namespace pk

PK_CPU_ENTRY_POINTS(pk_index_topk, pk_index_topk_args, kIndexTopk, pk::validated(args),
                    pk::require_index_values)
