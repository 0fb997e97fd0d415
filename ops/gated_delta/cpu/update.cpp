// The gated delta rule token by token, for decode and verification.
//
// A task is one head of one sequence, and its cost is moving that head's state. So the state is
// walked in the pool's own order, K-first or V-first, and an fp32 pool is read and written where
// it lies. Other pools pass through fp32 scratch, which also carries the state between tokens.
#include "common.h"

namespace pk::PK_ISA {
namespace {

// Rows taken at once: enough independent sums to fill the pipes, few enough for the registers.
constexpr int kRowGroup = 4;

// An fp32 state: kRowGroup-padded rows of kPairLanes-padded length.
struct Matrix {
  float* data;
  int64_t pitch;

  float* operator[](int64_t row) const { return data + row * pitch; }
};

struct alignas(kCacheLine) Token {
  float q[kMaxHeadSize];
  float k[kMaxHeadSize];
  float v[kMaxHeadSize];  // then o
  float q_state[kMaxHeadSize];
  float k_state[kMaxHeadSize];  // then u
  float decay;
  float beta;
  float qk;

  // The change of the state along k, and the output, from k S and q S before the decay.
  template <class T>
  T delta(T value, T k_state) const {
    return (value - k_state * decay) * beta;
  }

  template <class T>
  T output(T delta, T q_state) const {
    return q_state * decay + delta * qk;
  }
};

float dot(const float* a, const float* b, int64_t count) {
  F32 total = {};
  for (int64_t i = 0; i < count; i += kLanes) total = fma(load(a + i), load(b + i), total);
  return sum(total);
}

void multiply(float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) store(values + i, load(values + i) * factor);
}

// Asks for the next head's state in address order: half while reading this one, half while writing.
PK_INLINE void fetch_ahead(const char*& ahead) {
  prefetch_line(ahead);
  ahead += kRowGroup * sizeof(F32) / 2;
  if (kRowGroup * sizeof(F32) / 2 > kCacheLine) prefetch_line(ahead - kCacheLine);
}

// to[row + r] = decay * from[row + r] + factors[r] * along, for a group of rows.
PK_INLINE void add_outer_product(Matrix to, Matrix from, int64_t row, int64_t length, float decay,
                                 const float* factors, const float* along, const char*& ahead) {
  F32 factor[kRowGroup];
  PK_UNROLL for (int r = 0; r < kRowGroup; ++r) factor[r] = splat(factors[r]);
  for (int64_t c = 0; c < length; c += kLanes) {
    fetch_ahead(ahead);
    const F32 direction = load(along + c);
    PK_UNROLL for (int r = 0; r < kRowGroup; ++r) {
      store(to[row + r] + c, fma(factor[r], direction, load(from[row + r] + c) * decay));
    }
  }
}

void step_k_first(Token& t, Matrix to, Matrix from, int64_t rows, int64_t length,
                  const char* ahead) {
  zero(t.q_state, length);
  zero(t.k_state, length);
  for (int64_t row = 0; row < rows; row += kRowGroup) {
    F32 q[kRowGroup], k[kRowGroup];
    PK_UNROLL for (int r = 0; r < kRowGroup; ++r) {
      q[r] = splat(t.q[row + r]);
      k[r] = splat(t.k[row + r]);
    }
    for (int64_t c = 0; c < length; c += kLanes) {
      fetch_ahead(ahead);
      F32 q_sum = load(t.q_state + c), k_sum = load(t.k_state + c);
      PK_UNROLL for (int r = 0; r < kRowGroup; ++r) {
        const F32 state = load(from[row + r] + c);
        q_sum = fma(q[r], state, q_sum);
        k_sum = fma(k[r], state, k_sum);
      }
      store(t.q_state + c, q_sum);
      store(t.k_state + c, k_sum);
    }
  }
  for (int64_t c = 0; c < length; c += kLanes) {
    const F32 delta = t.delta(load(t.v + c), load(t.k_state + c));
    store(t.k_state + c, delta);
    store(t.v + c, t.output(delta, load(t.q_state + c)));
  }
  // Backwards, because the last rows are still in L1.
  for (int64_t row = rows - kRowGroup; row >= 0; row -= kRowGroup) {
    add_outer_product(to, from, row, length, t.decay, t.k + row, t.k_state, ahead);
  }
}

// Each row is one column of V, so it is finished in a single visit.
void step_v_first(Token& t, Matrix to, Matrix from, int64_t rows, int64_t length,
                  const char* ahead) {
  for (int64_t row = 0; row < rows; row += kRowGroup) {
    F32 q_sum[kRowGroup] = {}, k_sum[kRowGroup] = {};
    for (int64_t c = 0; c < length; c += kLanes) {
      fetch_ahead(ahead);
      PK_UNROLL for (int r = 0; r < kRowGroup; ++r) {
        const F32 state = load(from[row + r] + c);
        q_sum[r] = fma(load(t.q + c), state, q_sum[r]);
        k_sum[r] = fma(load(t.k + c), state, k_sum[r]);
      }
    }
    float delta[kRowGroup];
    PK_UNROLL for (int r = 0; r < kRowGroup; ++r) {
      delta[r] = t.delta(t.v[row + r], sum(k_sum[r]));
      t.v[row + r] = t.output(delta[r], sum(q_sum[r]));
    }
    add_outer_product(to, from, row, length, t.decay, delta, t.k, ahead);
  }
}

class UpdateJob {
 public:
  UpdateJob(const pk_gated_delta_args& args, Arena& arena)
      : a_(args),
        shape_(args),
        v_first_(is_v_first(args.states)),
        rows_(v_first_ ? shape_.value_size : shape_.key_size),
        length_(v_first_ ? shape_.key_size : shape_.value_size),
        padded_rows_(round_up(rows_, kRowGroup)),
        padded_length_(round_up(length_, kPairLanes)),
        in_place_(args.states.dtype == PK_FLOAT32 && args.states.stride[v_first_ ? 2 : 3] == 1 &&
                  rows_ == padded_rows_ && length_ == padded_length_),
        token_(arena.take<Token>()),
        scratch_{arena.take(padded_rows_ * padded_length_), padded_length_} {}

  // A head of Qwen3.5's size takes about 3 us.
  int64_t most_workers() const {
    const int64_t tasks = shape_.sequences * shape_.heads;
    return min(tasks, a_.q.shape[0] * shape_.tokens * shape_.heads * rows_ * length_ >> 16);
  }

  void run(const Worker& worker) {
    zero_outputs(a_.out, unused_span(a_.cu_seqlens, shape_.tokens), worker);
    // A fixed share, so that a state is still in the same core's cache at the next step.
    const Range mine = share_of(shape_.sequences * shape_.heads, worker);
    for (int64_t task = mine.begin; task < mine.end; ++task) {
      run_head(task / shape_.heads, task % shape_.heads);
    }
  }

 private:
  int64_t slot_at(int64_t n, int64_t column) const {
    return pool_slot(a_.state_indices, n, column, a_.states.shape[0], a_.pad_slot_id);
  }

  void run_head(int64_t n, int64_t head) {
    const Span span = sequence_span(a_.cu_seqlens, n, shape_.tokens);
    if (span.length == 0) return;
    const int64_t columns = a_.slot_per_token ? a_.state_indices.shape[1] : 1;
    const int64_t start = slot_at(n, rollback_column(a_.num_accepted_tokens, n, columns - 1));
    if (start == kPadding) {
      for (int64_t t = 0; t < span.length; ++t) {
        zero_row(row_of(a_.out, 3, span.batch, span.first + t, head), shape_.value_size);
      }
      return;
    }
    Matrix state = in_place_ ? in_pool(start, head) : load_state(start, head);
    for (int64_t t = 0; t < span.length; ++t) {
      int64_t target = t == span.length - 1 ? start : kPadding;
      if (a_.slot_per_token) target = t < columns ? slot_at(n, t) : kPadding;
      const Matrix next = in_place_ && target != kPadding ? in_pool(target, head) : scratch_;
      load_token(span.batch, span.first + t, head);
      (v_first_ ? step_v_first : step_k_first)(*token_, next, state, padded_rows_, padded_length_,
                                               pool_row(start, head + 1, 0).data);
      write_row(row_of(a_.out, 3, span.batch, span.first + t, head), token_->v, shape_.value_size);
      for (int64_t row = 0; !in_place_ && target != kPadding && row < rows_; ++row) {
        write_row(pool_row(target, head, row), scratch_[row], length_);
      }
      state = next;
    }
  }

  void load_token(int64_t batch, int64_t t, int64_t head) {
    Token& token = *token_;
    const int64_t size = shape_.key_size;
    read_gates(token.q, token.k, a_, batch, t, head, 1);
    token.decay = __builtin_expf(token.q[0]);
    token.beta = token.k[0];
    read_row(token.q, row_of(a_.q, 3, batch, t, head / shape_.group), size);
    read_row(token.k, row_of(a_.k, 3, batch, t, head / shape_.group), size);
    read_row(token.v, row_of(a_.v, 3, batch, t, head), shape_.value_size);
    const auto inverse_norm = [&](const float* x) {
      return a_.l2norm ? 1 / __builtin_sqrtf(dot(x, x, size) + 1e-6f) : 1;
    };
    multiply(token.q, size, inverse_norm(token.q) * float(a_.scale));
    multiply(token.k, size, inverse_norm(token.k));
    token.qk = dot(token.q, token.k, size);
  }

  Row pool_row(int64_t slot, int64_t head, int64_t row) const {
    return v_first_ ? row_of(a_.states, 2, slot, head, 0, row)
                    : row_of(a_.states, 3, slot, head, row);
  }

  Matrix in_pool(int64_t slot, int64_t head) const {
    return {reinterpret_cast<float*>(pool_row(slot, head, 0).data),
            a_.states.stride[v_first_ ? 3 : 2]};
  }

  Matrix load_state(int64_t slot, int64_t head) const {
    for (int64_t row = 0; row < rows_; ++row)
      read_row(scratch_[row], pool_row(slot, head, row), length_);
    zero(scratch_[rows_], (padded_rows_ - rows_) * padded_length_);
    return scratch_;
  }

  const pk_gated_delta_args& a_;
  const DeltaShape shape_;
  const bool v_first_;
  const int64_t rows_;
  const int64_t length_;
  const int64_t padded_rows_;
  const int64_t padded_length_;
  const bool in_place_;
  Token* const token_;
  const Matrix scratch_;
};

}  // namespace

extern const Kernel<pk_gated_delta_args> kGatedDeltaUpdate =
    kernel_of<UpdateJob, pk_gated_delta_args>(true);

}  // namespace pk::PK_ISA
