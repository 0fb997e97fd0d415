// Checks on the values of read_indices and of the snapshots. The kernels rely on them.
#pragma once

#include <unordered_set>

#include "index_values.h"
#include "snapshot_slots.h"

namespace pk {

// Workers run in any order, so no slot is written twice, and a slot that a sequence reads is
// written only with that sequence's final state.
template <class Args>
void require_snapshot_values(const Args& a, const pk_tensor& pool, const pk_tensor& own_slots,
                             const pk_tensor& tokens) {
  if (!present(a.read_indices) && !present(a.snapshot_offsets)) return;
  const auto refuse = [](const char* name, int64_t n, int64_t slot, const char* problem) {
    using std::to_string;
    throw Error{PK_INVALID_ARGUMENT,
                name + ("[" + to_string(n) + "] holds slot " + to_string(slot) + problem)};
  };
  const auto for_live = [&](auto body) {
    for (int64_t n = 0; n < sequence_count(a.cu_seqlens, tokens.shape[0]); ++n) {
      const int64_t own = pool_slot(own_slots, n, 0, pool.shape[0], a.pad_slot_id);
      if (own != kPadding) body(n, own, sequence_span(a.cu_seqlens, n, tokens.shape[1]).length);
    }
  };
  std::unordered_set<int64_t> written, written_apart;
  for_live([&](int64_t, int64_t own, int64_t length) {
    if (length > 0) written.insert(own);
  });
  auto& taken = present(pool) && a.snapshots.data == pool.data ? written : written_apart;
  for_live([&](int64_t n, int64_t, int64_t length) {
    int64_t earliest = 1;
    for_snapshots(a, n, [&](Snapshot snapshot) {
      require_within("snapshot_offsets", n, snapshot.offset, earliest, length);
      require_within("snapshot_indices", n, snapshot.slot, 0, a.snapshots.shape[0] - 1);
      if (!taken.insert(snapshot.slot).second) {
        refuse("snapshot_indices", n, snapshot.slot, ", which this call writes twice");
      }
      earliest = snapshot.offset;
    });
  });
  if (!present(a.read_indices)) return;
  for_live([&](int64_t n, int64_t own, int64_t length) {
    const int64_t slot = index_at(a.read_indices, n);
    const bool reads = length > 0 && resumes(a.has_initial_state, a.all_have_state, n);
    if (!reads || slot == own || slot == kPadding || slot == a.pad_slot_id) return;
    require_within("read_indices", n, slot, 0, pool.shape[0] - 1);
    if (written.count(slot)) refuse("read_indices", n, slot, ", which this call also writes");
  });
}

}  // namespace pk
