// Which block runs which part of the chunked kernel. A block's three cores each work that out, from
// lengths that only the device may know.
//
// While there are heads for every block, blocks take one each, which is even whatever the lengths.
// The spare heads of short sequences are laid end to end, and cut into equal shares of whole scans.
//
// A long sequence's spare heads are run as relays, with one more for each block if there are that
// many. Each scan is cut into legs of a few chunks, and the legs are dealt to the blocks in turn. A
// block prepares its leg, waits for the state, advances it and hands it on. The next block starts
// on one slice of the state while this one is at the other. A leg only waits for one that was dealt
// before it.
//
// Relays need every block to be running. If a roll call finds that they are not, each scan stays
// whole, which gives the same bits.
#pragma once

#include "exchange.h"
#include "scans.h"

namespace pk::ascend {

// Chunks [first, end) of a scan.
struct Chunks {
  int64_t first;
  int64_t end;

  AICORE bool holds(int64_t chunk) const { return first <= chunk && chunk < end; }
};

// A scan that is not relayed is one leg.
struct Leg {
  Scan scan;
  // In steps, each of which takes one slice through one chunk.
  int64_t first_step;
  int64_t end_step;
  // Its place in its relay, and that relay's baton.
  int32_t number;
  int32_t baton;

  // Those that it prepares. A chunk whose slices fall to two legs is prepared by both.
  AICORE Chunks chunks() const { return {first_step / kSlices, divide_up(end_step, kSlices)}; }

  AICORE Chunks chunks_of(int slice) const {
    return {divide_up(first_step - slice, kSlices), divide_up(end_step - slice, kSlices)};
  }

  AICORE Chunks window(int64_t first) const {
    return {first, least(first + kWindow, chunks().end)};
  }
  AICORE bool ends_scan() const {
    return chunks_of(kSlices - 1).end * kChunk >= scan.sequence.length;
  }
};

class Schedule {
 public:
  AICORE Schedule(const DeltaPlan& plan, int64_t block)
      : a_(plan.args),
        blocks_(plan.blocks),
        block_(block),
        sequences_(sequence_count(a_.cu_seqlens, a_.q.shape[0])),
        heads_(a_.v.shape[2]),
        spare_heads_(heads_ % blocks_),
        // With a relay for every block, no leg has to wait.
        relayed_heads_(heads_ > blocks_ ? spare_heads_ + blocks_ : heads_),
        legs_to_skip_(block_) {
    int64_t total = 0;
    for (int64_t n = 0; n < sequences_; ++n) total += cost(n);
    if (spare_heads_ > 0) choose_relays(total);
    for (int i = 0; i < relayed_; ++i) total -= cost(relays_[i].n);
    spare_cost_ = spare_heads_ * total;
  }

  // The same on every core, and below kBatonsPerBlock for each block.
  AICORE int batons() const {
    return most_legs_ > 1 ? static_cast<int>(relayed_ * relayed_heads_) : 0;
  }

  // No block then waits for another. Every core of the launch calls this before next(), or none.
  AICORE void keep_scans_whole() {
    for (int i = 0; i < relayed_; ++i) relays_[i].legs = 1;
    most_legs_ = 1;
  }

  // Relays come first, because other blocks wait for them.
  AICORE bool next(Leg& leg) { return next_relayed(leg) || next_whole(leg); }

 private:
  static constexpr int kMostRelayed = 32;
  // Handing the state on moves nearly as many bytes as a chunk does.
  static constexpr int kShortestLeg = 2;

  struct RelayedSequence {
    int64_t n;
    int64_t legs;
  };

  AICORE Span span(int64_t n) const { return sequence_span(a_.cu_seqlens, n, a_.q.shape[1]); }
  AICORE int64_t chunks(int64_t n) const { return divide_up(span(n).length, kChunk); }
  // In chunks, and one more for moving the state.
  AICORE int64_t cost(int64_t n) const { return chunks(n) + 1; }

  AICORE void choose_relays(int64_t total_cost) {
    int64_t total = 0, longest = 0;
    for (int64_t n = 0; n < sequences_ && relayed_ < kMostRelayed; ++n) {
      // One scan is over a quarter of a block's share. That also bounds the number of relays.
      const bool is_long = kBatonsPerBlock * cost(n) * blocks_ > total_cost * heads_;
      if (!is_long || chunks(n) < 2 * kShortestLeg || state_slot(a_, n) == kPadding) continue;
      relays_[relayed_++].n = n;
      total += chunks(n);
      longest = most(longest, chunks(n));
    }
    // One leg each will do if that is within an eighth of even. They are still dealt in turn: among
    // the short sequences' shares, two could fall to one block.
    const int64_t busiest = longest * divide_up(relayed_ * spare_heads_, blocks_);
    const bool stay_whole = 8 * busiest * blocks_ <= 9 * total * spare_heads_;
    // Every block gets the same number of legs, each about as long as it can prepare at once.
    const int64_t work = total * relayed_heads_;
    rounds_ = divide_up(work, blocks_ * kWindow);
    for (int i = 0; i < relayed_; ++i) {
      const int64_t length = chunks(relays_[i].n);
      const int64_t allowed = stay_whole ? 1 : length / kShortestLeg;
      relays_[i].legs = clamp_index(rounds_ * blocks_ * length / work, 1, allowed);
      most_legs_ = most(most_legs_, relays_[i].legs);
    }
  }

  // The order is by leg, then sequence, then head, so that all relays advance together.
  AICORE bool next_relayed(Leg& leg) {
    for (; leg_ < most_legs_; ++leg_, relay_ = 0) {
      for (; relay_ < relayed_; ++relay_) {
        if (leg_ >= relays_[relay_].legs) continue;
        if (legs_to_skip_ < relayed_heads_) {
          leg = cut(relays_[relay_], legs_to_skip_);
          legs_to_skip_ += blocks_;
          return true;
        }
        legs_to_skip_ -= relayed_heads_;
      }
    }
    return false;
  }

  AICORE Leg cut(RelayedSequence relay, int64_t lane) const {
    return {{relay.n, heads_ - relayed_heads_ + lane, span(relay.n)},
            first_step(relay, leg_),
            first_step(relay, leg_ + 1),
            static_cast<int32_t>(leg_),
            static_cast<int32_t>(relay_ * relayed_heads_ + lane)};
  }

  // The chunks that are left over go to the last legs, which spreads them over the blocks. Where a
  // block has only one leg, a whole chunk is a large share, so two legs split it if they can.
  AICORE int64_t first_step(RelayedSequence relay, int64_t leg) const {
    const int64_t each = chunks(relay.n) / relay.legs, left_over = chunks(relay.n) % relay.legs;
    const int64_t sharers = rounds_ == 1 && left_over * kSlices <= relay.legs ? kSlices : 1;
    const int64_t longer_before = most<int64_t>(leg - (relay.legs - left_over * sharers), 0);
    return kSlices * each * leg + kSlices / sharers * longer_before;
  }

  AICORE bool next_whole(Leg& leg) {
    for (; n_ < sequences_; ++n_, head_ = 0) {
      const int64_t scan_cost = cost(n_), end = is_relayed(n_) ? heads_ - relayed_heads_ : heads_;
      while (head_ < end) {
        const int64_t head = head_++;
        if (head < heads_ - spare_heads_ ? head % blocks_ == block_ : takes_spare(scan_cost)) {
          leg = {{n_, head, span(n_)}, 0, kSlices * chunks(n_), 0, 0};
          return true;
        }
      }
    }
    return false;
  }

  AICORE bool is_relayed(int64_t n) const {
    for (int i = 0; i < relayed_; ++i) {
      if (relays_[i].n == n) return true;
    }
    return false;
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
  const int64_t heads_;
  const int64_t spare_heads_;
  const int64_t relayed_heads_;

  RelayedSequence relays_[kMostRelayed];
  int relayed_ = 0;
  int64_t rounds_ = 0;
  int64_t most_legs_ = 0;
  int64_t leg_ = 0;
  int relay_ = 0;
  int64_t legs_to_skip_;

  int64_t spare_cost_ = 0;
  int64_t passed_cost_ = 0;
  int64_t n_ = 0;
  int64_t head_ = 0;
};

}  // namespace pk::ascend
