// The k best of a stream of scores, in the order in which they came.
#pragma once

#include "../../runtime/cpu/work.h"

namespace pk::PK_ISA {

// Integers in the order of the floats, with -0 equal to 0. None is INT32_MIN.
PK_INLINE I32 ranks_of(F32 scores) {
  const I32 magnitude = I32(scores) & INT32_MAX;
  return I32(scores) < 0 ? -magnitude : magnitude;
}

// Candidates that beat the last k-th best pile up, and are cut back to k when there are twice that.
// So scores in random order are cut about log(count / k) times.
class Leaders {
 public:
  Leaders() = default;
  Leaders(int64_t k, Arena& arena)
      : k_(k), ranks_(arena.take<int32_t>(2 * k + kLanes)), rows_(arena.take<int32_t>(2 * k)) {}

  void clear() {
    count_ = 0;
    bar_ = INT32_MIN;
  }

  // A later row loses a tie.
  PK_INLINE void offer(int32_t rank, int32_t row) {
    if (rank <= bar_) return;
    ranks_[count_] = rank;
    rows_[count_++] = row;
    if (count_ == 2 * k_) cut();
  }

  // After at least k offers.
  void write(int32_t* out) {
    cut();
    __builtin_memcpy(out, rows_, k_ * sizeof(int32_t));
  }

 private:
  int64_t count_above(int32_t bar) const {
    I32 counts = {};
    for (int64_t i = 0; i < count_; i += kLanes) counts -= load<I32>(ranks_ + i) > bar;
    int64_t count = 0;
    for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
    return count;
  }

  void cut() {
    store(ranks_ + count_, I32{} + INT32_MIN);
    // Bisects for the k-th best: the least rank that fewer than k are above.
    int64_t low = bar_, high = INT32_MAX;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      count_above(middle) < k_ ? high = middle : low = middle + 1;
    }
    bar_ = low;
    int64_t kept = 0, ties_left = k_ - count_above(bar_);
    for (int64_t i = 0; i < count_; ++i) {
      const int32_t rank = ranks_[i];
      ranks_[kept] = rank;
      rows_[kept] = rows_[i];
      kept += rank > bar_ || (rank == bar_ && ties_left-- > 0);
    }
    count_ = kept;
  }

  int64_t k_ = 0;
  int32_t* ranks_ = nullptr;
  int32_t* rows_ = nullptr;
  int64_t count_ = 0;
  int32_t bar_ = INT32_MIN;
};

}  // namespace pk::PK_ISA
