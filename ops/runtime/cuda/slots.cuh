// Checking a call's slots inside its own kernel, so that it costs no launch and no wait.
//
// A bad slot is a device-side assertion, as a bad index is in torch. Whoever next waits for the
// device gets the error, so no wrong result can be read, even from a replayed graph.
#pragma once

#include <cassert>

#include "tiles.cuh"

namespace pk::cuda {

// The entries of an [N, columns] table that the kernel checks: all of them, or none.
inline uint32_t slots_to_check(const pk_context& context, const pk_tensor& table, int64_t columns) {
  if (!present(table) || !checks_indices(context)) return 0;
  if (table.shape[0] * columns > INT_MAX) {
    throw Error{PK_UNSUPPORTED, "the call has 2^31 slots or more; split it"};
  }
  return table.shape[0] * columns;
}

// Every thread of the grid calls this. A block takes an entry, and its threads the entries before.
// Whole warps branch together: otherwise the compiler guards every later shuffle of the kernel.
PK_DEVICE void check_slots(const pk_tensor& table, uint32_t entries, uint32_t columns,
                           int64_t pool_size, int64_t pad_slot_id) {
  const auto slot_at = [&](uint32_t n) { return index_at(table, n / columns, n % columns); };
#pragma unroll 1
  for (uint32_t n = blockIdx.x; n < entries; n += gridDim.x) {
    const int64_t slot = slot_at(n);
    bool repeated = false;
#pragma unroll 1
    for (uint32_t first = 0; first < n; first += blockDim.x) {
      repeated |= slot_at(min(first + threadIdx.x, n - 1)) == slot;
    }
    const bool padding = slot == kPadding || slot == pad_slot_id;
    const bool outside = slot < 0 || slot >= pool_size;
    if (__ballot_sync(kAllLanes, !padding && (outside || repeated))) {
      // Not `assert`, which NDEBUG removes, and which would put the build's path in the library.
      __assert_fail(outside ? "a slot is out of range; PREFILLKIT_DEBUG=1 says which"
                            : "a slot is used twice; PREFILLKIT_DEBUG=1 says which",
                    "prefillkit", 0, "check_slots");
      __trap();
    }
  }
}

}  // namespace pk::cuda
