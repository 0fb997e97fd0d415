// Finding the rows that a query sees, and copying them to shared memory a tile at a time.
#pragma once

#include "../../runtime/cuda/mma.cuh"
#include "../../runtime/cuda/tiles.cuh"
#include "plan.cuh"

namespace pk::cuda::sparse {

// 16 bytes of padding put any 8 neighbouring rows into different banks.
using SharedRow = uint16_t[kHeadSize + kVectorElements];

// Enough for a whole cache line at a time, and so few that a lane needs only one or two addresses.
constexpr int kCopyLanes = 8;

// Neighbouring lanes start to copy `size` elements. The rest of the row becomes zero.
PK_DEVICE void copy_row(SharedRow& to, const uint16_t* from, int size) {
  const int column = threadIdx.x % kCopyLanes * kVectorElements;
  uint16_t* own = to + column;
  from += column;
  // Hides where the address came from. The compiler would work out each copy's anew, and spill.
  asm("" : "+l"(from));
#pragma unroll
  for (int at = 0; at < kHeadSize; at += kCopyLanes * kVectorElements) {
    copy_async(own + at, from + at, at < size - column);
  }
}

// Widens with zeros, so that no instruction waits for the load before its value is needed. A
// negative index becomes one past any row.
PK_DEVICE uint64_t load_unsigned(const pk_tensor& tensor, int64_t at) {
  if (tensor.dtype == PK_INT32) return static_cast<const uint32_t*>(tensor.data)[at];
  if (tensor.dtype == PK_INT64) return static_cast<const uint64_t*>(tensor.data)[at];
  return static_cast<const uint8_t*>(tensor.data)[at];
}

// What is left of a range of rows, or of a query's columns of `indices`.
struct Range {
  uint32_t first, end;

  static PK_DEVICE Range of(const pk_tensor& ranges, uint32_t query, const pk_tensor& rows) {
    const Span span = range_at(ranges, query, rows.shape[0]);
    return {uint32_t(span.first), uint32_t(span.first + span.length)};
  }

  PK_DEVICE bool any() const { return first < end; }
  PK_DEVICE int tiles() const { return ceil_div(end - first, kTileRows); }
  // This lane's place in the first tile.
  PK_DEVICE uint32_t own() const { return first + lane_index(); }

  PK_DEVICE Range cut(int first_tile, int end_tile) const {
    const auto start = [&](int tile) { return first + min(max(tile, 0), tiles()) * kTileRows; };
    return {start(first_tile), min(start(end_tile), end)};
  }
};

// The window's tiles come first, then the entries'. Each lane looks up one row of a tile, a tile
// ahead of its copy. All warps do so alike, and then copy their own share of the rows.
template <int kThreads>
class Gatherer {
 public:
  PK_DEVICE Gatherer(const pk_sparse_attention_args& a, uint32_t query, uint32_t part,
                     uint32_t parts)
      : a_(a), query_(query), window_(Range::of(a.window, query, a.kv)) {
    if (a.indices.dtype != PK_ABSENT) chosen_ = {0, uint32_t(a.indices.shape[1])};
    if (a.entry_range.dtype != PK_ABSENT) chosen_ = Range::of(a.entry_range, query, a.entries);
    if (parts > 1) {
      const uint32_t tiles = window_.tiles() + chosen_.tiles();
      const int first = tiles * part / parts, end = tiles * (part + 1) / parts;
      chosen_ = chosen_.cut(first - window_.tiles(), end - window_.tiles());
      window_ = window_.cut(first, end);
    }
    look_up();
  }

  // Whether the last call of copy_next found a tile left.
  PK_DEVICE bool had_tile() const { return had_tile_; }

  // Commits one group of copies, and gives a bit for each visible row. The others become zeros
  // without being read, unless all are hidden: then nothing is written.
  PK_DEVICE uint32_t copy_next(SharedRow* tile) {
    const bool in_window = window_.any();
    const uint32_t visible =
        __ballot_sync(kAllLanes, in_window ? found_ != 0 : found_ < uint64_t(a_.entries.shape[0]));
    if (visible) {
      const uint32_t row = in_window ? window_.own() : found_;
      const void* data = in_window ? a_.kv.data : a_.entries.data;
      const int64_t stride = in_window ? a_.kv.stride[0] : a_.entries.stride[0];
#pragma unroll
      for (int first = 0; first < kTileRows; first += kThreads / kCopyLanes) {
        const int r = first + threadIdx.x / kCopyLanes;
        const int64_t offset = __shfl_sync(kAllLanes, row, r) * stride;
        copy_row(tile[r], static_cast<const uint16_t*>(data) + offset,
                 visible >> r & 1 ? a_.q.shape[2] : 0);
      }
    }
    commit_copies();
    had_tile_ = in_window || chosen_.any();
    window_.first += in_window ? kTileRows : 0;
    chosen_.first += in_window ? 0 : kTileRows;
    look_up();
    return visible;
  }

 private:
  PK_DEVICE void look_up() {
    const pk_tensor &valid = a_.kv_valid, &indices = a_.indices;
    if (window_.any()) {
      found_ = window_.own() < window_.end;
      if (found_ && valid.dtype != PK_ABSENT) {
        found_ = load_unsigned(valid, window_.own() * valid.stride[0]);
      }
    } else if (chosen_.own() >= chosen_.end) {
      found_ = UINT64_MAX;
    } else if (indices.dtype == PK_ABSENT) {
      found_ = chosen_.own();
    } else {
      found_ =
          load_unsigned(indices, query_ * indices.stride[0] + chosen_.own() * indices.stride[1]);
    }
  }

  const pk_sparse_attention_args& a_;
  const uint32_t query_;
  Range window_, chosen_ = {};
  uint64_t found_;  // in the window, whether the row is valid; after it, the row of `entries`
  bool had_tile_;
};

}  // namespace pk::cuda::sparse
