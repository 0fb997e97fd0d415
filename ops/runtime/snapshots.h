// Host-side checks on the fields with which a sequence resumes from another slot than its own, or
// leaves its state from the middle. The convolution and the delta rule name them alike.
#pragma once

#include "entry.h"

namespace pk {

// Whether the backend's kernel reads those fields.
enum class Snapshots { kRefused, kOnlyReadIndices, kTaken };

// `state` is one slot's shape, after an axis of any size. Absent snapshots become the pool.
template <class Args>
void require_snapshots(Args& a, Snapshots support, const pk_tensor& pool, int64_t sequences,
                       std::initializer_list<int64_t> state) {
  require_dtypes(false, a.read_indices, a.snapshot_offsets, a.snapshot_indices, a.snapshots);
  if (support == Snapshots::kRefused && (present(a.read_indices) || present(a.snapshot_offsets))) {
    throw Error{PK_UNSUPPORTED, "this kernel takes no read_indices or snapshot_offsets"};
  }
  if (support == Snapshots::kOnlyReadIndices && present(a.snapshot_offsets)) {
    throw Error{PK_UNSUPPORTED, "this kernel takes no snapshot_offsets"};
  }
  require_optional("read_indices", a.read_indices, Kind::kIndex, {sequences});
  require(present(pool) || !present(a.read_indices), "read_indices needs a pool");
  if (!present(a.snapshot_offsets)) {
    return require(!present(a.snapshot_indices) && !present(a.snapshots),
                   "snapshot_indices and snapshots need snapshot_offsets");
  }
  require_tensor("snapshot_offsets", a.snapshot_offsets, Kind::kIndex, {sequences, kAnySize});
  const int64_t count = elements_of(a.snapshot_offsets, 2);
  require(count <= 1 << 24, "snapshot_offsets must have at most 2^24 entries");
  require_optional("snapshot_indices", a.snapshot_indices, Kind::kIndex,
                   {sequences, a.snapshot_offsets.shape[1]});
  if (!present(a.snapshots)) {
    require(present(pool) && present(a.snapshot_indices),
            "snapshot_offsets needs snapshots, or a pool and snapshot_indices");
    a.snapshots = pool;
  }
  require_tensor("snapshots", a.snapshots, Kind::kFloat, state);
  require_writable("snapshots", a.snapshots, state.size());
  require(present(a.snapshot_indices) || a.snapshots.shape[0] == count,
          "without snapshot_indices, snapshots needs one slot for each offset");
}

}  // namespace pk
