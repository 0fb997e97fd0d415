// The sparse attention's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../../runtime/cpu/index_values.h"
#include "../validate.h"

namespace pk {
namespace {

void require_index_values(const pk_sparse_attention_args& a) {
  require_ranges("window", a.window, a.kv.shape[0]);
  require_ranges("entry_range", a.entry_range, a.entries.shape[0]);
  if (!present(a.indices)) return;
  for (int64_t t = 0; t < a.indices.shape[0]; ++t) {
    for (int64_t k = 0; k < a.indices.shape[1]; ++k) {
      require_within("indices", t, index_at(a.indices, t, k), -1, a.entries.shape[0] - 1);
    }
  }
}

}  // namespace
}  // namespace pk

PK_CPU_ENTRY_POINTS(pk_sparse_attention, pk_sparse_attention_args, kSparseAttention,
                    pk::validated(args), pk::require_index_values)
