// Finding the keys that a task sees, a block at a time. Padding, a prefix, pages and chosen keys
// end here: the arithmetic meets only addresses and positions.
#pragma once

#include "tasks.h"

namespace pk::PK_ISA {

constexpr int kMostBlockKeys = 192;

struct KeyBlock {
  int count;
  char* k[kMostBlockKeys];
  char* v[kMostBlockKeys];
  // kPastAllKeys after the last, up to a whole vector of pairs.
  int32_t position[kMostBlockKeys];
};

class VisibleKeys {
 public:
  // `most` keys make a block. It is a multiple of kPairLanes.
  VisibleKeys(const Task& task, int most) : task_(task), a_(task.a), most_(most) {
    if (has(a_.indices)) {
      end_ = a_.indices.shape[2];
    } else {
      const int64_t first = task.reach(0).first, count = task.reach(task.rows).last + 1 - first;
      next_ = first + count * task.part / task.parts;
      end_ = first + count * (task.part + 1) / task.parts;
    }
    fill(blocks_[1]);
  }

  // Null after the last.
  const KeyBlock* advance() {
    fill(blocks_[present_]);
    present_ ^= 1;
    return blocks_[present_].count ? &blocks_[present_] : nullptr;
  }

  // The block that `advance` gives next.
  const KeyBlock& coming() const { return blocks_[present_ ^ 1]; }

  // No key after the present block has a lower position.
  int32_t lowest_to_come() const {
    uint64_t lowest = kPastAllKeys;
    for (int n = 0; n < coming().count; ++n) lowest = min<uint64_t>(lowest, coming().position[n]);
    for (int64_t n = next_; n < end_ && has(a_.indices); ++n) {
      lowest = min<uint64_t>(lowest, chosen(n));
    }
    return lowest;
  }

 private:
  void fill(KeyBlock& block) {
    for (block.count = 0; block.count < most_ && next_ < end_;) {
      has(a_.indices) ? take_chosen(block) : take_run(block);
    }
    for (int n = block.count; n % kPairLanes; ++n) block.position[n] = kPastAllKeys;
  }

  int64_t chosen(int64_t n) const {
    return chosen_key(a_, task_.queries.batch, task_.queries.first, n);
  }

  bool is_valid(int64_t column) const {
    return !has(a_.key_valid) || index_at(a_.key_valid, task_.keys.batch, column);
  }

  char* address(const pk_tensor& cache, int64_t outer, int64_t column) const {
    return row_of(cache, 3, outer, column, task_.kv_head).data;
  }

  static void add(KeyBlock& block, char* k, char* v, int64_t position) {
    block.k[block.count] = k;
    block.v[block.count] = v;
    block.position[block.count++] = position;
  }

  void take_chosen(KeyBlock& block) {
    const int64_t column = chosen(next_++), batch = task_.keys.batch;
    if (column >= 0 && column < task_.keys.length && is_valid(column)) {
      add(block, address(a_.k, batch, column), address(a_.v, batch, column), column);
    }
  }

  // One key of the prefix, or the next ones in the sequence's row or page.
  void take_run(KeyBlock& block) {
    const int64_t own = next_ - prefix_keys(a_), head = task_.kv_head;
    if (own < 0) {
      add(block, row_of(a_.prefix_k, 2, next_, head).data, row_of(a_.prefix_v, 2, next_, head).data,
          next_);
      ++next_;
      return;
    }
    int64_t outer = task_.keys.batch, column = task_.keys.first + own;
    if (has(a_.page_table)) {
      const int64_t page = index_at(a_.page_table, task_.sequence, own / a_.k.shape[1]);
      outer = clamp_index(page, 0, a_.k.shape[0] - 1);
      column = own % a_.k.shape[1];
    }
    const int64_t count =
        min(min(end_ - next_, a_.k.shape[1] - column), int64_t(most_ - block.count));
    const int64_t bytes = element_bytes(a_.k.dtype);
    const int64_t k_step = a_.k.stride[1] * bytes, v_step = a_.v.stride[1] * bytes;
    char *k = address(a_.k, outer, column), *v = address(a_.v, outer, column);
    for (int64_t n = 0; n < count; ++n) {
      if (is_valid(column + n)) add(block, k + n * k_step, v + n * v_step, next_ + n);
    }
    next_ += count;
  }

  const Task& task_;
  const Attention& a_;
  const int most_;
  int64_t next_ = 0, end_;  // positions, or places in `indices`
  KeyBlock blocks_[2];
  int present_ = 0;
};

// Asks for a block's keys and values a row at a time, so that no step waits for many lines.
class Lookahead {
 public:
  Lookahead(const Attention& a, const KeyBlock& block)
      : block_(block), bytes_(a.k.shape[3] * element_bytes(a.k.dtype)) {}

  PK_INLINE void operator()() {
    if (done_ == 2 * block_.count) return;
    prefetch((done_ % 2 ? block_.k : block_.v)[done_ / 2], bytes_);
    ++done_;
  }

 private:
  const KeyBlock& block_;
  const int bytes_;
  int done_ = 0;
};

}  // namespace pk::PK_ISA
