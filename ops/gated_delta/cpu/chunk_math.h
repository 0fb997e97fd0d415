// The arithmetic of one chunk of the gated delta rule.
//
// With S the state before the chunk, e[i] the decay from its start through token i, and D[i][j] the
// decay from token j to token i:
//   u[i] = beta[i] * (v[i] - e[i] * k[i] S - sum(j < i) D[i][j] * (k[i] . k[j]) * u[j])
//   o[i] = scale * (e[i] * q[i] S + sum(j <= i) D[i][j] * (q[i] . k[j]) * u[j])
//   S    = e[last] * S + sum(j) outer(k[j], D[last][j] * u[j])
// Columns of V are independent, so S is cut into panels, one register tile wide, and a panel runs
// through all three lines while it is in L1. Q and K are staged unscaled, which keeps bf16 exact;
// their norms go into the coefficients.
#pragma once

#include "../../runtime/cpu/simd/words.h"
#include "common.h"
#include "lookahead.h"

namespace pk::PK_ISA {

constexpr int kPanel = kTileVectors * kLanes;
// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
constexpr int kPitch = kMaxHeadSize + 16;

// A panel of the state: [K][kPanel] in fp32, and as the words that products read.
struct Panel {
  float* values;
  float* words;
};

template <class Words>
struct alignas(kCacheLine) Chunk {
  // Work inside a chunk grows with its length, and fp32 has no faster unit to hide that in. bf16
  // takes as many words, so that loading and storing the state costs the same share.
  static constexpr int kTokenWords = 16, kLength = kTokenWords * Words::kValues;
  static constexpr bool kPaired = Words::kValues == 2;

  // Shared by the value heads of a group.
  float q[kLength][kPitch];
  float k[kLength][kPitch];
  float k_token_pairs[kMaxHeadSize][kTokenWords];  // only if kPaired
  float k_transposed[kMaxHeadSize][kLength];
  float qk[kLength][kLength];
  float kk[kLength][kLength];
  float q_scale[kLength];
  float k_scale[kLength];

  // For one value head. `values` holds v, then o.
  float values[kLength][kPitch];
  float g[2 * kLength];  // read_row pads
  float beta[2 * kLength];
  float solve[kLength][kLength];   // u[j]'s factor in u[i]
  float attend[kLength][kLength];  // u[j]'s factor in o[i]
  float k_state[kLength];          // k[i] S's factor in u[i]
  float q_state[kLength];          // q[i] S's factor in o[i]
  float carry[kLength];            // u[j]'s factor in the next state

  // For one panel.
  float u[kLength][kPanel];
  float carried[kLength][kPanel];  // as words

  Lookahead lookahead;
  float state_decay;
  int64_t key_rows;  // K, padded with zeros to a multiple of kPairLanes
  int64_t rows;      // the chunk's tokens, padded with a zero token to an even number

  int64_t depth() const { return key_rows / Words::kValues; }

  void stage_token(int64_t i, Row q_row, Row k_row, int64_t key_size) {
    if constexpr (kPaired) {
      stage_bits(q[i], q_row, key_size);
      stage_bits(k[i], k_row, key_size);
    } else {
      read_row(q[i], q_row, key_size);
      read_row(k[i], k_row, key_size);
    }
  }

  // Once q and k are staged: everything that a group's value heads share.
  void prepare_keys(int64_t tokens, float scale, bool normalise) {
    rows = round_up(tokens, 2);
    for (int64_t i = tokens; i < kLength; ++i) {
      zero(q[i], depth());
      zero(k[i], depth());
    }
    for (int64_t i = 0; i < rows; ++i) {
      q_scale[i] = normalise ? scale * inverse_norm(q[i]) : scale;
      k_scale[i] = normalise ? inverse_norm(k[i]) : 1;
    }
    for (int64_t i = 0; i < kLength; i += kLanes) {
      for (int64_t d = 0; d < depth(); d += kLanes) {
        transpose_square(&k_transposed[d][i], kLength, &k[i][d], kPitch);
      }
    }
    multiply_by_keys(qk, q);
    multiply_by_keys(kk, k);
    if constexpr (kPaired) pair_tokens();
  }

  // Once g and beta are staged: a value head's coefficients.
  void prepare_head() {
    constexpr int kVectors = kLength / kLanes;
    // Row i of D, times k_scale. A running product needs no difference of large sums.
    F32 decay[kVectors] = {};
    float log_decay = 0;
    for (int i = 0; i < rows; ++i) {
      log_decay += g[i];
      const float step = __builtin_expf(g[i]);
      state_decay = __builtin_expf(log_decay);
      k_state[i] = -beta[i] * k_scale[i] * state_decay;
      q_state[i] = q_scale[i] * state_decay;
      PK_UNROLL for (int v = 0; v < kVectors; ++v) {
        const I32 j = lane_numbers() + v * kLanes;
        decay[v] = j == i ? splat(k_scale[i]) : decay[v] * step;
        const F32 key_term = decay[v] * load(&kk[i][v * kLanes]) * (-beta[i] * k_scale[i]);
        const F32 query_term = decay[v] * load(&qk[i][v * kLanes]) * q_scale[i];
        store(&solve[i][v * kLanes], key_term);
        store(&attend[i][v * kLanes], j <= i ? query_term : F32{});
      }
    }
    PK_UNROLL for (int v = 0; v < kVectors; ++v) store(&carry[v * kLanes], decay[v]);
  }

  int64_t tiles_per_panel() const { return (2 * rows + key_rows) / kTileRows; }

  // Runs the chunk on the panel that holds V's columns from `column`.
  void advance(Panel state, int64_t column) {
    solve_for_u(state, column);
    compute_outputs(state, column);
    update_state(state);
  }

  // Stores a tile's rows, from `row` on, as the right operand of a product.
  template <int kRows>
  static PK_INLINE void store_words(float* panel, int64_t row, Tile<kRows>& tile) {
    tile.each([&](F32& value, int r, int c) PK_INLINE_LAMBDA {
      if constexpr (!kPaired) {
        store(panel + (row + r) * kPanel + c, value);
      } else if (r % 2) {
        store(panel + (row / 2 + r / 2) * kPanel + c,
              pack_bf16({tile.at[r - 1][c / kLanes], value}));
      }
    });
  }

 private:
  void stage_bits(float* to, Row from, int64_t count) const {
    const Bf16* source = reinterpret_cast<const Bf16*>(from.data);
    int64_t i = 0;
    for (; i + kPairLanes <= count; i += kPairLanes) store(to + i / 2, load(source + i));
    if (i < count) {
      store(to + i / 2, F32{});
      __builtin_memcpy(to + i / 2, source + i, (count - i) * sizeof(Bf16));
    }
  }

  float inverse_norm(const float* row) const {
    F32 squares = {};
    for (int64_t d = 0; d < depth(); d += kLanes) {
      squares = Words::multiply_add(load(row + d), load(row + d), squares);
    }
    return 1 / __builtin_sqrtf(sum(squares) + 1e-6f);
  }

  // The lower triangle of left K^T. What lies above it is never used.
  __attribute__((noinline)) void multiply_by_keys(float (*product)[kLength],
                                                  float (*left)[kPitch]) {
    constexpr int kVectors = min(kTileVectors, kLength / kLanes);
    for (int64_t j = 0; j < rows; j += kVectors * kLanes) {
      multiply_panel<Words, kVectors>(left[j], kPitch, &k_transposed[0][j], kLength, rows - j,
                                      depth(), [&](auto& tile, int64_t i) PK_INLINE_LAMBDA {
                                        tile.each([&](F32& value, int r, int c) PK_INLINE_LAMBDA {
                                          store(&product[j + i + r][j + c], value);
                                        });
                                      });
    }
  }

  // The state update sums over tokens, so its words pair two tokens, not two elements of a key.
  void pair_tokens() {
    for (int64_t d = 0; d < depth(); ++d) {
      const Pair tokens = load_even_odd(k_transposed[d]);
      store(k_token_pairs[2 * d], low_halves(U32(tokens.first), U32(tokens.second)));
      store(k_token_pairs[2 * d + 1], high_halves(U32(tokens.first), U32(tokens.second)));
    }
  }

  // Calls finish(tile, first token) on the product of the chunk's q or k and the state.
  template <class Finish>
  PK_INLINE void read_state(const float (*left)[kPitch], Panel state, Finish finish) {
    multiply_panel<Words>(left[0], kPitch, state.words, kPanel, rows, depth(), finish);
  }

  // Forward substitution by blocks of rows, and inside a block in registers.
  __attribute__((noinline)) void solve_for_u(Panel state, int64_t column) {
    read_state(k, state, [&](auto& tile, int64_t i) PK_INLINE_LAMBDA {
      lookahead.step();
      tile.each([&](F32& value, int r, int c) PK_INLINE_LAMBDA {
        value = fma(value, splat(k_state[i + r]), load(&values[i + r][column + c]) * beta[i + r]);
      });
      tile.template add_product<Fp32Words, kLength, 1, kPanel>(solve[i], u[0], i);
      tile.each([&](F32& value, int r, int c) PK_INLINE_LAMBDA {
        PK_UNROLL for (int above = 0; above < r; ++above) {
          value = fma(splat(solve[i + r][i + above]), tile.at[above][c / kLanes], value);
        }
        store(&u[i + r][c], value);
      });
      tile.each([&](F32& value, int r, int) PK_INLINE_LAMBDA { value *= carry[i + r]; });
      store_words(carried[0], i, tile);
    });
  }

  __attribute__((noinline)) void compute_outputs(Panel state, int64_t column) {
    read_state(q, state, [&](auto& tile, int64_t i) PK_INLINE_LAMBDA {
      lookahead.step();
      tile.each([&](F32& value, int r, int) PK_INLINE_LAMBDA { value *= q_state[i + r]; });
      tile.template add_product<Fp32Words, kLength, 1, kPanel>(attend[i], u[0], i + tile.kRows);
      tile.each([&](F32& value, int r, int c)
                    PK_INLINE_LAMBDA { store(&values[i + r][column + c], value); });
    });
  }

  __attribute__((noinline)) void update_state(Panel state) {
    const float* keys = kPaired ? k_token_pairs[0] : k_transposed[0];
    const F32 decay = splat(state_decay);
    multiply_panel<Words>(keys, kTokenWords, carried[0], kPanel, key_rows, rows / Words::kValues,
                          [&](auto& tile, int64_t row) PK_INLINE_LAMBDA {
                            lookahead.step();
                            tile.each([&](F32& value, int r, int c) PK_INLINE_LAMBDA {
                              float* stored = state.values + (row + r) * kPanel + c;
                              store(stored, value = fma(load(stored), decay, value));
                            });
                            if constexpr (kPaired) store_words(state.words, row, tile);
                          });
  }
};

}  // namespace pk::PK_ISA
