// A scan is one value head of one sequence. This file says where it lies, and which block runs it.
#pragma once

#include "../../runtime/ascend/core.h"
#include "plan.h"

namespace pk::ascend {

struct Scan {
  int64_t n;
  int64_t head;
  Span sequence;

  // Its head of q, k, v, g, beta or out, at one of its tokens.
  AICORE Gm at(const pk_gated_delta_args& a, const pk_tensor& tensor, int64_t token) const {
    const int64_t group = a.v.shape[2] / tensor.shape[2];
    return element(tensor, sequence.batch, sequence.first + token, head / group);
  }

  AICORE int chunk_rows(int64_t token) const {
    return static_cast<int>(least<int64_t>(kChunk, sequence.length - token));
  }
};

AICORE inline int64_t state_slot(const pk_gated_delta_args& a, int64_t n, int64_t column = 0) {
  return pool_slot(a.state_indices, n, column, a.states.shape[0], a.pad_slot_id);
}

// The scans of this block. Its three cores each work them out, from lengths that only the device
// may know.
//
// While there are heads for every block, blocks take one each, which is even whatever the lengths.
// The spare heads of all sequences are laid end to end, and cut into equal shares of chunks.
class BlockScans {
 public:
  AICORE explicit BlockScans(const DeltaPlan& plan)
      : a_(plan.args),
        blocks_(plan.blocks),
        block_(get_block_idx()),
        sequences_(sequence_count(a_.cu_seqlens, a_.q.shape[0])),
        dealt_heads_(a_.v.shape[2] / blocks_ * blocks_) {
    for (int64_t n = 0; n < sequences_; ++n) {
      spare_cost_ += (a_.v.shape[2] - dealt_heads_) * cost(n);
    }
  }

  AICORE bool next(Scan& scan) {
    for (; n_ < sequences_; ++n_, head_ = 0) {
      const int64_t scan_cost = cost(n_);
      while (head_ < a_.v.shape[2]) {
        const int64_t head = head_++;
        if (head < dealt_heads_ ? head % blocks_ == block_ : takes_spare(scan_cost)) {
          scan = {n_, head, sequence_span(a_.cu_seqlens, n_, a_.q.shape[1])};
          return true;
        }
      }
    }
    return false;
  }

 private:
  // In chunks, and one more for moving the state.
  AICORE int64_t cost(int64_t n) const {
    return divide_up(sequence_span(a_.cu_seqlens, n, a_.q.shape[1]).length, kChunk) + 1;
  }

  // Whether the middle of the next spare scan falls in this block's share.
  AICORE bool takes_spare(int64_t scan_cost) {
    const int64_t middle = (2 * passed_cost_ + scan_cost) * blocks_, share = 2 * spare_cost_;
    passed_cost_ += scan_cost;
    return middle >= block_ * share && middle < (block_ + 1) * share;
  }

  const pk_gated_delta_args& a_;
  const int64_t blocks_;
  const int64_t block_;
  const int64_t sequences_;
  const int64_t dealt_heads_;
  int64_t spare_cost_ = 0;
  int64_t passed_cost_ = 0;
  int64_t n_ = 0;
  int64_t head_ = 0;
};

AICORE inline Exchange block_exchange(const DeltaPlan& plan) {
  const int64_t dtype = plan.args.q.dtype;
  return {plan.workspace + get_block_idx() * exchange_bytes(dtype), dtype};
}

}  // namespace pk::ascend
