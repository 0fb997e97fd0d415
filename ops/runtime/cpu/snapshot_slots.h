// Where a sequence's states from the middle go.
#pragma once

#include "../sequences.h"

namespace pk {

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
