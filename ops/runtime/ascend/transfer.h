// Moving data between global memory and a vector core's UB.
#pragma once

#include "vector.h"

namespace pk::ascend {

enum class Direction { kLoad, kStore };

template <Direction Way, class Tile>
AICORE inline void transfer_tile(Tile tile, Gm gm, int64_t stride) {
  auto global = gm_rows<typename Tile::DType>(gm, tile.GetValidRow(), tile.GetValidCol(), stride);
  if constexpr (Way == Direction::kLoad) {
    pto::TLOAD(tile, global);
  } else {
    pto::TSTORE(global, tile);
  }
}

// Starts the transfer of `rows` rows, `pitch` apart in UB and `stride` apart in global memory.
// A load leaves garbage up to the next 32-byte boundary.
template <Direction Way, class T>
AICORE inline void transfer(Ub<T> ub, Gm gm, int columns, int rows = 1, int pitch = 0,
                            int64_t stride = 0) {
  if (pitch == columns && stride == columns) {
    columns *= rows;
    rows = 1;
  }
  for (int row = 0; row < rows; ++row) {
    for (int done = 0; done < columns; done += kTile) {
      const int count = least(columns - done, kTile);
      transfer_tile<Way>(flat_tile(ub + (row * pitch + done), count), gm + (row * stride + done),
                         count);
    }
  }
}

// The same for rows of a fixed shape, which one instruction can move.
template <Direction Way, int Pitch, int Columns = Pitch, class T>
AICORE inline void transfer_rows(Ub<T> ub, Gm gm, int rows, int64_t stride) {
  // The instruction takes the gap between rows, in bytes, as an unsigned 32-bit number.
  constexpr int64_t kLargestStride = 1 << 29;
  const bool at_once = stride >= Columns && stride <= kLargestStride;
  const int step = at_once ? kTile / Pitch : 1;
  for (int row = 0; row < rows; row += step) {
    transfer_tile<Way>(rows_tile<Pitch, Columns>(ub + row * Pitch, least(step, rows - row)),
                       gm + row * stride, at_once ? stride : Columns);
  }
}

// Double-buffered stores of 16-bit results.
class Outbox {
 public:
  // `slots` holds 2 * capacity elements.
  AICORE Outbox(Ub<Bits> slots, int capacity) : slots_(slots), capacity_(capacity) {
    flags_.open();
  }

  // Where to compute the next result.
  AICORE Ub<Bits> acquire() {
    slot_ = flags_.acquire();
    return slots_ + slot_ * capacity_;
  }

  // Stores of the result go between these two.
  AICORE void begin_stores() {
    flags_.publish(slot_);
    flags_.await(slot_);
  }
  AICORE void end_stores() { flags_.release(slot_); }

  // Stores the result in one piece.
  AICORE void send(Gm dst, int count) {
    begin_stores();
    transfer<Direction::kStore>(slots_ + slot_ * capacity_, dst, count);
    end_stores();
  }

  AICORE void close() { flags_.close(); }

 private:
  DoubleBuffer<PIPE_V, PIPE_MTE3> flags_;
  Ub<Bits> slots_;
  int capacity_;
  int slot_ = 0;
};

}  // namespace pk::ascend
