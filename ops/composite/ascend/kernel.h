// Copies slots of a pool to other slots, all at once, on the vector cores.
//
// Slots are cut into pieces, and a core has the same piece of every slot. It loads that piece of
// all the slots that move before it stores any. So two sequences may swap slots, and yet no core
// waits for another. Usually nothing moves, and the kernel only checks the indices.
#pragma once

#include "../../runtime/ascend/slots.h"
#include "../../runtime/ascend/transfer.h"
#include "launch.h"

namespace pk::ascend {

struct MoveBuffers {
  static constexpr int kRoom = kMostMoves * kAlignment;

  UbArena arena{};
  Ub<int32_t> resume_from = arena.take<int32_t>(kMostMoves);
  Ub<Bits> pieces = arena.take<Bits>(kRoom);
};
static_assert(MoveBuffers{}.arena.used <= kUbBytes);

class SlotMoves {
 public:
  AICORE explicit SlotMoves(const MovePlan& plan) : plan_(plan), a_(plan.args) {}

  AICORE void run() {
    const VectorCore core = start_vector_core(plan_.blocks);
    choose_moves();
    if (core.number == 0) {
      order<PIPE_S, PIPE_MTE3>();
      const Gm out{reinterpret_cast<uint64_t>(a_.out.data), PK_FLOAT32};
      transfer<Direction::kStore>(ub_.resume_from, out, static_cast<int>(a_.out.shape[0]));
    }
    if (moves_ > 0) {
      const int piece = least(MoveBuffers::kRoom / moves_ / kAlignment * kAlignment, kTile);
      const int64_t width = a_.states.shape[1] * halves_per_element();
      for (int64_t first = core.number * piece; first < width; first += core.count * piece) {
        move_piece(first, static_cast<int>(least<int64_t>(piece, width - first)), piece);
      }
    }
    pipe_barrier(PIPE_ALL);
  }

 private:
  AICORE void choose_moves() {
    const int64_t slots = a_.states.shape[0];
    const WrittenSlots written(a_.write_indices, 1, slots, kPadding);
    for (int n = 0; n < a_.out.shape[0]; ++n) {
      const int64_t own = index_at(a_.write_indices, n);
      int64_t from = most(index_at(a_.read_indices, n), kPadding);
      trap_unless(own != kPadding && from < slots);
      const bool reads = from != kPadding && sequence_span(a_.cu_seqlens, n, a_.tokens).length > 0;
      if (reads && (plan_.apart || (from != own && must_move(written, from)))) {
        movers_[moves_++] = static_cast<int16_t>(n);
        from = own;
      }
      write_scalar(ub_.resume_from, n, static_cast<int32_t>(from));
    }
  }

  AICORE bool must_move(const WrittenSlots& written, int64_t slot) const {
    return a_.moves_all || written.writer(slot, a_.cu_seqlens, a_.tokens) != WrittenSlots::kNobody;
  }

  AICORE int halves_per_element() const { return a_.states.dtype == PK_FLOAT32 ? 2 : 1; }

  // The start of a mover's slot, as 16-bit values.
  AICORE Gm slot_of(const pk_tensor& pool, const pk_tensor& indices, int move) const {
    return {element(pool, index_at(indices, movers_[move])).address, PK_FLOAT16};
  }

  AICORE void move_piece(int64_t first, int count, int pitch) const {
    for (int move = 0; move < moves_; ++move) {
      transfer<Direction::kLoad>(ub_.pieces + move * pitch,
                                 slot_of(a_.source, a_.read_indices, move) + first, count);
    }
    order<PIPE_MTE2, PIPE_MTE3>();
    for (int move = 0; move < moves_; ++move) {
      transfer<Direction::kStore>(ub_.pieces + move * pitch,
                                  slot_of(a_.states, a_.write_indices, move) + first, count);
    }
    order<PIPE_MTE3, PIPE_MTE2>();
  }

  const MovePlan& plan_;
  const pk_move_slots_args& a_;
  const MoveBuffers ub_{};
  // The sequences whose slots move.
  int16_t movers_[kMostMoves];
  int moves_ = 0;
};

}  // namespace pk::ascend
