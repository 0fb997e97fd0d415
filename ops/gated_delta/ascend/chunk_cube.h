// MegaChunkGdn's cube side. chunk_vector.h is the other side of the same launch.
//
// A block runs a scan chunk by chunk. With G the running sum of g within a chunk, D[i, j] =
// exp(G[i] - G[j]) on and below the diagonal, and S the state before the chunk:
//
//   vector                                    cube
//                                             kk = K K^T,  qk = Q K^T
//   N = -kk * D below the diagonal
//   attention = scale * qk * D
//   q_from_start = scale * exp(G) Q
//   k_from_start = -exp(G) K
//   k_to_end = exp(G[last] - G) K             X = (I - beta N)^-1 beta         (the solve)
//                                             W = X k_from_start               (the WY step)
//                                             U = X V + W S
//                                             state_change = k_to_end^T U
//   S = exp(G[last]) S + state_change         out = q_from_start S + attention U
//
// The solve goes by blocks. The vector cores invert the 2 x 2 blocks on the diagonal, and each
// merge doubles their size with X += X C X, where the coupling C is the part of N between two
// neighbours.
//
// Operands have the input's type and all sums are fp32. The Gram matrices run one chunk ahead, so
// the vector cores prepare the next chunk while the cube solves and scans this one. Each flag also
// proves that its sender has read the other side's last message, so one Exchange is enough.
#pragma once

#include "../../runtime/ascend/cube.h"
#include "scans.h"

namespace pk::ascend {

template <class T>
class ChunkCube {
 public:
  AICORE explicit ChunkCube(const DeltaPlan& plan)
      : plan_(plan), a_(plan.args), exchange_(block_exchange(plan)) {}

  AICORE void run() {
    set_ffts_base_addr(plan_.ffts);
    start_cube_core();
    await_peer(kConstantsReady);
    on_.identity.load(exchange_.identity);
    for (BlockScans scans(plan_); scans.next(scan_);) {
      if (scan_.sequence.length > 0 && state_slot(a_, scan_.n) != kPadding) run_scan();
    }
    cube_.close();
    pipe_barrier(PIPE_ALL);
  }

 private:
  using Square = Matrix<T, kChunk, kChunk>;
  using Tokens = Matrix<T, kChunk, kHeadSize>;
  using State = Matrix<T, kHeadSize, kHeadSize>;

  struct OnChip {
    MatrixArena l1{};
    Tokens q = l1.take<Tokens>(), k = l1.take<Tokens>(), v = l1.take<Tokens>();
    Tokens q_from_start = l1.take<Tokens>(), k_from_start = l1.take<Tokens>();
    Tokens k_to_end = l1.take<Tokens>(), w = l1.take<Tokens>(), u = l1.take<Tokens>();
    Square identity = l1.take<Square>(), attention = l1.take<Square>();
    Square x = l1.take<Square>(), cx = l1.take<Square>();
    Square couplings[kMerges] = {l1.take<Square>(), l1.take<Square>(), l1.take<Square>(),
                                 l1.take<Square>(), l1.take<Square>()};
    State state = l1.take<State>();

    MatrixArena l0c{};
    Accumulator<kChunk, kChunk> square_sum = l0c.take<Accumulator<kChunk, kChunk>>();
    Accumulator<kChunk, kChunk> other_square_sum = l0c.take<Accumulator<kChunk, kChunk>>();
    Accumulator<kChunk, kHeadSize> token_sum = l0c.take<Accumulator<kChunk, kHeadSize>>();
    Accumulator<kHeadSize, kHeadSize> state_sum = l0c.take<Accumulator<kHeadSize, kHeadSize>>();
  };
  static_assert(OnChip{}.l1.used <= kL1Bytes && OnChip{}.l0c.used <= kL0cBytes);

  AICORE void run_scan() {
    send_grams(0);
    for (int64_t token = 0; token < scan_.sequence.length; token += kChunk) {
      receive_operands(token);
      if (token + kChunk < scan_.sequence.length) send_grams(token + kChunk);
      solve();
      cube_.run<Product::kAssign>(on_.token_sum, on_.x, on_.k_from_start);
      on_.token_sum.keep(on_.w);
      advance_state();
      write_output(token);
    }
  }

  // A short chunk is padded with zeros, which then change nothing.
  AICORE void load_tokens(Tokens dst, const pk_tensor& src, int64_t token) const {
    const int rows = scan_.chunk_rows(token);
    if (rows < kChunk) {
      dst.load(exchange_.zeros);
      pipe_barrier(PIPE_MTE2);
    }
    dst.load(scan_.at(a_, src, token), rows, src.stride[1]);
  }

  AICORE void send_grams(int64_t token) {
    order<PIPE_MTE1, PIPE_MTE2>();
    load_tokens(on_.k, a_.k, token);
    load_tokens(on_.q, a_.q, token);
    order<PIPE_MTE2, PIPE_MTE1>();
    cube_.run<Product::kAssign>(on_.square_sum, on_.k, on_.k.transposed());
    on_.square_sum.template store<float>(exchange_.kk);
    cube_.run<Product::kAssign>(on_.other_square_sum, on_.q, on_.k.transposed());
    on_.other_square_sum.template store<float>(exchange_.qk);
    signal_peer<PIPE_FIX>(kGramsReady);
  }

  AICORE void receive_operands(int64_t token) const {
    order<PIPE_MTE1, PIPE_MTE2>();
    load_tokens(on_.v, a_.v, token);
    await_peer(kOperandsReady);
    on_.x.load(exchange_.pairs_inverse);
    for (int merge = 0; merge < kMerges; ++merge) {
      on_.couplings[merge].load(exchange_.couplings + merge * kSquare);
    }
    on_.attention.load(exchange_.attention);
    on_.q_from_start.load(exchange_.q_from_start);
    on_.k_from_start.load(exchange_.k_from_start);
    on_.k_to_end.load(exchange_.k_to_end);
    order<PIPE_MTE2, PIPE_MTE1>();
  }

  AICORE void solve() {
    order<PIPE_FIX, PIPE_M>();
    cube_.run<Product::kAssign>(on_.square_sum, on_.x, on_.identity);
    for (int merge = 0; merge < kMerges; ++merge) {
      cube_.run<Product::kAssign>(on_.other_square_sum, on_.couplings[merge], on_.x);
      on_.other_square_sum.keep(on_.cx);
      cube_.run<Product::kAdd>(on_.square_sum, on_.x, on_.cx);
      on_.square_sum.keep(on_.x);
    }
  }

  AICORE void add_times_state(Tokens left) {
    if (plan_.v_first) {
      cube_.run<Product::kAdd>(on_.token_sum, left, on_.state.transposed());
    } else {
      cube_.run<Product::kAdd>(on_.token_sum, left, on_.state);
    }
  }

  AICORE void advance_state() {
    await_peer(kStateReady);
    on_.state.load(exchange_.state);
    cube_.run<Product::kAssign>(on_.token_sum, on_.x, on_.v);
    order<PIPE_MTE2, PIPE_MTE1>();
    add_times_state(on_.w);
    on_.token_sum.keep(on_.u);
    const Tokens by_row = plan_.v_first ? on_.u : on_.k_to_end;
    const Tokens by_column = plan_.v_first ? on_.k_to_end : on_.u;
    cube_.run<Product::kAssign>(on_.state_sum, by_row.transposed(), by_column);
    on_.state_sum.template store<float>(exchange_.state_change);
    signal_peer<PIPE_FIX>(kChangeReady);
  }

  AICORE void write_output(int64_t token) {
    cube_.run<Product::kAssign>(on_.token_sum, on_.attention, on_.u);
    add_times_state(on_.q_from_start);
    on_.token_sum.template store<T>(scan_.at(a_, a_.out, token), scan_.chunk_rows(token),
                                    a_.v.shape[2] * kHeadSize);
  }

  const DeltaPlan& plan_;
  const pk_gated_delta_args& a_;
  const Exchange exchange_;
  const OnChip on_{};
  Multiplier cube_;
  Scan scan_{};
};

}  // namespace pk::ascend
