// Where a sequence's first state comes from, and where its states from the middle go.
#pragma once

#include "../sequences.h"

namespace pk {

// The slot that sequence n resumes from, given its own. kPadding means that it starts from zeros.
template <class Args>
static inline int64_t read_slot(const Args& a, int64_t n, int64_t own, int64_t slots) {
  if (!resumes(a.has_initial_state, a.all_have_state, n)) return kPadding;
  if (a.read_indices.dtype == PK_ABSENT) return own;
  return pool_slot(a.read_indices, n, 0, slots, a.pad_slot_id);
}

struct Snapshot {
  int64_t offset;  // the sequence's tokens before it
  int64_t slot;
};

// Calls body(Snapshot) for each that sequence n asks for, in order.
template <class Args, class Body>
static inline void for_snapshots(const Args& a, int64_t n, Body body) {
  const int64_t columns = a.snapshot_offsets.dtype == PK_ABSENT ? 0 : a.snapshot_offsets.shape[1];
  for (int64_t column = 0; column < columns; ++column) {
    const int64_t offset = index_at(a.snapshot_offsets, n, column);
    if (offset == 0) continue;
    if (a.snapshot_indices.dtype == PK_ABSENT) {
      body(Snapshot{offset, n * columns + column});
    } else if (const int64_t slot = index_at(a.snapshot_indices, n, column);
               slot != kPadding && slot != a.pad_slot_id) {
      body(Snapshot{offset, slot});
    }
  }
}

}  // namespace pk
