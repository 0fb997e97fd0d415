// CausalConv1dQkv on the vector cores, for prefill, decode and verification alike.
//
// A core walks the sequences that cross its run of tokens, within its tile of channels. Each step
// widens a few tokens into a ring of fp32 rows, sums the taps, applies SiLU and the norm, and
// rounds once. Meanwhile the next step's tokens load and the last step's results store.
//
// The core that holds a sequence's first token also takes all the tokens that see its history, and
// updates its cache. No other core touches those channels of a slot that is written, so cores never
// wait for each other.
#pragma once

#include "../../runtime/ascend/slots.h"
#include "../../runtime/ascend/strided.h"
#include "tiling.h"

namespace pk::ascend {

class Convolution {
 public:
  AICORE explicit Convolution(const ConvPlan& plan)
      : a_(plan.args),
        tiling_(plan.tiling),
        blocks_(plan.blocks),
        checks_slots_(plan.checks_slots),
        ub_{static_cast<int>(plan.tiling.span)},
        io_(ub_.sum, 2 * ub_.span),
        outbox_(ub_.outputs, ub_.span),
        history_(static_cast<int>(plan.args.weight.shape[1]) - 1) {}

  AICORE void run() {
    const VectorCore core = start_vector_core(blocks_);
    if (checks_slots_) check_slots(a_, a_.conv_states, a_.cache_indices, a_.x);
    inbox_.open();
    for (int share = core.number; share < blocks_ * kVectorsPerBlock; share += core.count) {
      for (int n = 0; tiling_.task(share, n, task_); ++n) run_task();
    }
    inbox_.close();
    outbox_.close();
    pipe_barrier(PIPE_ALL);
  }

 private:
  // Tokens of one sequence, counted from its start.
  struct Piece {
    Span sequence;
    int64_t begin;
    int64_t end;
  };

  // The `kept` columns of a cache that come before a sequence, oldest first.
  struct Past {
    // The sequence's own, and the one that holds the columns. Without the second they are zeros.
    int64_t slot;
    int64_t source;
    int64_t first_column;
    int64_t kept;
  };

  AICORE void run_task() {
    channels_ = static_cast<int>(task_.channels);
    step_rows_ = ub_.span / channels_;
    window_rows_ = kMostTaps * ub_.span / channels_;
    load_weights();

    const int64_t tokens = a_.x.shape[1];
    const bool packed = a_.cu_seqlens.dtype != PK_ABSENT;
    const int64_t count = sequence_count(a_.cu_seqlens, a_.x.shape[0]);
    for (int64_t n = packed ? 0 : task_.first_row / tokens; n < count; ++n) {
      const Span sequence = sequence_span(a_.cu_seqlens, n, tokens);
      if (first_row(sequence) >= task_.end_row) break;
      const Piece piece = own_piece(sequence);
      if (piece.begin < piece.end) run_sequence(n, piece);
    }
    write_zeros(own_piece(unused_span(a_.cu_seqlens, tokens)));
  }

  AICORE int64_t first_row(Span sequence) const {
    return sequence.batch * a_.x.shape[1] + sequence.first;
  }

  AICORE Piece own_piece(Span sequence) const {
    return {sequence, cut(sequence, task_.first_row), cut(sequence, task_.end_row)};
  }

  // Where the border between two runs cuts a sequence: never among the tokens that see its history.
  AICORE int64_t cut(Span sequence, int64_t border) const {
    const int64_t token = border - first_row(sequence);
    return token <= 0 ? 0 : least(most<int64_t>(token, history_), sequence.length);
  }

  AICORE void load_weights() {
    const pk_tensor& weight = a_.weight;
    io_.load(ub_.window, {element(weight, task_.first_channel), weight.stride[0], weight.stride[1]},
             history_ + 1, channels_);
    for (int j = 0; j <= history_; ++j) {
      copy(ub_.taps + j * ub_.span, ub_.window + j * channels_, channels_);
      repeat_for_step(ub_.taps + j * ub_.span);
    }
    if (a_.bias.dtype != PK_ABSENT) {
      io_.load(ub_.bias, {element(a_.bias, task_.first_channel), a_.bias.stride[0], 0}, 1,
               channels_);
      repeat_for_step(ub_.bias);
    }
  }

  AICORE void repeat_for_step(Ub<float> row) const {
    for (int rows = 1; rows < step_rows_; rows *= 2) {
      copy(row + rows * channels_, row, least(rows, step_rows_ - rows) * channels_);
    }
  }

  AICORE void run_sequence(int64_t n, const Piece& piece) {
    const bool cached = a_.conv_states.dtype != PK_ABSENT;
    const Past past = cached ? cached_past(n) : Past{0, kPadding, 0, history_};
    if (past.slot == kPadding) return write_zeros(piece);

    int slot = fetch_tokens(piece, piece.begin);
    load_inputs(past, piece.sequence, past.kept + piece.begin - history_, history_);
    int oldest = 0;
    for (int64_t token = piece.begin; token < piece.end; token += step_rows_) {
      const int rows = rows_at(piece, token);
      const int next_slot = token + rows < piece.end ? fetch_tokens(piece, token + rows) : 0;
      append_to_window(slot, (oldest + history_) % window_rows_, rows);
      sum_taps(oldest, rows);
      activate(rows * channels_);
      const Ub<Bits> result = outbox_.acquire();
      narrow(result, ub_.sum, a_.out.dtype, rows * channels_);
      store_rows(result, first_row(piece.sequence) + token, rows);
      oldest = (oldest + rows) % window_rows_;
      slot = next_slot;
    }
    if (cached && piece.begin == 0) update_cache(past, piece);
  }

  AICORE bool verifying() const { return a_.num_accepted_tokens.dtype != PK_ABSENT; }

  AICORE Past cached_past(int64_t n) const {
    const int64_t slots = a_.conv_states.shape[0], columns = a_.conv_states.shape[2];
    const int64_t own = pool_slot(a_.cache_indices, n, 0, slots, a_.pad_slot_id);
    return {own, read_slot(a_, n, own, slots),
            rollback_column(a_.num_accepted_tokens, n, columns - history_),
            verifying() ? history_ : columns};
  }

  AICORE int rows_at(const Piece& piece, int64_t token) const {
    return static_cast<int>(least<int64_t>(step_rows_, piece.end - token));
  }

  AICORE Strided tokens_from(Span sequence, int64_t token) const {
    return {element(a_.x, sequence.batch, sequence.first + token) + task_.first_channel, 1,
            a_.x.stride[1]};
  }

  AICORE Strided columns_from(int64_t slot, int64_t column) const {
    const pk_tensor& cache = a_.conv_states;
    return {element(cache, slot, task_.first_channel, column), cache.stride[1], cache.stride[2]};
  }

  // Starts loading a step's tokens, and returns their slot.
  AICORE int fetch_tokens(const Piece& piece, int64_t token) {
    const int slot = inbox_.acquire();
    const Strided x = tokens_from(piece.sequence, token);
    transfer<Direction::kLoad>(ub_.inputs + slot * ub_.span, x.first, channels_,
                               rows_at(piece, token), channels_, x.vector_step);
    inbox_.publish(slot);
    return slot;
  }

  // Fills the window from its start with a sequence's inputs: its past, and then its tokens.
  AICORE void load_inputs(const Past& past, Span sequence, int64_t first, int count) const {
    const int old = static_cast<int>(clamp_index(past.kept - first, 0, count));
    if (old > 0 && past.source != kPadding) {
      io_.load(ub_.window, columns_from(past.source, past.first_column + first), old, channels_);
    } else {
      fill(ub_.window, 0.0f, old * channels_);
    }
    if (old < count) {
      io_.load(ub_.window + old * channels_, tokens_from(sequence, first + old - past.kept),
               count - old, channels_);
    }
  }

  // Of `rows` rows from `row` of the window, the elements before it wraps.
  AICORE int before_wrap(int row, int rows) const {
    return least(rows, window_rows_ - row) * channels_;
  }

  AICORE void append_to_window(int slot, int row, int rows) {
    const Ub<Bits> tokens = ub_.inputs + slot * ub_.span;
    const int first = before_wrap(row, rows), rest = rows * channels_ - first;
    inbox_.await(slot);
    widen(ub_.window + row * channels_, tokens, a_.x.dtype, first);
    if (rest > 0) widen(ub_.window, tokens + first, a_.x.dtype, rest);
    inbox_.release(slot);
  }

  AICORE void sum_taps(int oldest, int rows) const {
    const int count = rows * channels_;
    for (int j = 0; j <= history_; ++j) {
      const Ub<float> product = j == 0 ? ub_.sum : ub_.term, tap = ub_.taps + j * ub_.span;
      const int row = (oldest + j) % window_rows_, first = before_wrap(row, rows);
      multiply(product, ub_.window + row * channels_, tap, first);
      if (first < count) multiply(product + first, ub_.window, tap, count - first);
      if (j > 0) add(ub_.sum, ub_.sum, product, count);
    }
    if (a_.bias.dtype != PK_ABSENT) add(ub_.sum, ub_.sum, ub_.bias, count);
  }

  AICORE void activate(int count) const {
    if (a_.flags & PK_CONV1D_SILU) silu(ub_.sum, ub_.term, count);
    if ((a_.flags & PK_CONV1D_L2NORM) && task_.first_channel < tiling_.shape.qk_channels) {
      head_norms(ub_.norms, ub_.sum, ub_.term, count / kHeadSize);
      divide_rows<kHeadSize>(ub_.sum, ub_.sum, ub_.norms, count / kHeadSize);
    }
  }

  AICORE void store_rows(Ub<Bits> result, int64_t row, int rows) {
    const int64_t borders[] = {0, a_.q_dim, a_.q_dim + a_.k_dim, a_.x.shape[2]};
    outbox_.begin_stores();
    for (int part = 0; part < 3; ++part) {
      const int64_t start = borders[part], width = borders[part + 1] - start;
      const int64_t first = most(start, task_.first_channel);
      const int64_t end = least(start + width, task_.first_channel + channels_);
      if (first >= end) continue;
      transfer<Direction::kStore>(
          result + static_cast<int>(first - task_.first_channel),
          element(a_.out, 0) + (tiling_.shape.rows * start + row * width + first - start),
          static_cast<int>(end - first), rows, channels_, width);
    }
    outbox_.end_stores();
  }

  AICORE void write_zeros(const Piece& piece) {
    for (int64_t token = piece.begin; token < piece.end; token += step_rows_) {
      const Ub<Bits> zeros = outbox_.acquire();
      fill<Bits>(zeros, 0, rows_at(piece, token) * channels_);
      store_rows(zeros, first_row(piece.sequence) + token, rows_at(piece, token));
    }
  }

  // The slot takes the sequence's inputs, less the `dropped` oldest.
  AICORE void update_cache(const Past& past, const Piece& piece) const {
    const int64_t length = piece.sequence.length, dropped = verifying() ? 1 : length;
    const int64_t columns = least(past.kept + length - dropped, a_.conv_states.shape[2]);
    // In decode they are all still in the window.
    const int64_t row = dropped - (past.kept - history_);
    if (piece.end == length && history_ + length <= window_rows_ && row >= 0) {
      io_.store(columns_from(past.slot, 0), ub_.window + static_cast<int>(row) * channels_,
                static_cast<int>(columns), channels_);
      return;
    }
    // Columns only move towards the front, so none is overwritten before it is read.
    for (int64_t column = 0; column < columns; column += window_rows_) {
      const int count = static_cast<int>(least<int64_t>(window_rows_, columns - column));
      load_inputs(past, piece.sequence, dropped + column, count);
      io_.store(columns_from(past.slot, column), ub_.window, count, channels_);
    }
  }

  const pk_conv1d_qkv_args& a_;
  const ConvTiling& tiling_;
  const int blocks_;
  const bool checks_slots_;
  const ConvBuffers ub_;
  const StridedIo io_;
  DoubleBuffer<PIPE_MTE2, PIPE_V> inbox_;
  Outbox outbox_;
  // How many earlier inputs a token sees.
  const int history_;

  ConvTask task_{};
  int channels_ = 0;
  int step_rows_ = 0;
  int window_rows_ = 0;
};

}  // namespace pk::ascend
