// The inner loops, for each format of weight. product.h describes the layouts.
#include "../../runtime/cpu/simd/rounding.h"
#include "formats.h"
#include "product.h"

namespace pk::PK_ISA {
namespace {

// What the words of x exceed their values by, or -1 if they hold floats.
template <class Words, class = void>
constexpr int kOffsetOf = -1;
template <class Words>
constexpr int kOffsetOf<Words, decltype(void(Words::kOffset))> = Words::kOffset;

template <class Words>
PK_INLINE F32 add(F32 total, F32 sums) {
  return kOffsetOf<Words> < 0 ? total + sums : F32(U32(total) + U32(integer_sums(sums)));
}

// In every lane.
PK_INLINE F32 sum_of_integers(U32 integers) {
  F32 v = F32(integers);
  PK_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    const Pair parts = unzip({v, v});
    v = F32(U32(parts.first) + U32(parts.second));
  }
  return v;
}

// A word of x whose values are all zero.
template <class Words>
PK_INLINE F32 zeros() {
  return F32(U32{} + max(kOffsetOf<Words>, 0) * 0x01010101u);
}

template <class Format>
float stage(float* words, Row x, int64_t inputs, float* spare) {
  using Words = typename Format::Words;
  if constexpr (kOffsetOf<Words> >= 0) {
    auto* const codes = reinterpret_cast<typename Words::Code*>(words);
    return round_row(codes, Words::kOffset, x, inputs, spare).scale;
  } else if constexpr (Words::kValues == 2) {
    zero(words + inputs / 2, round_up(inputs, Format::kStep) / 2 - inputs / 2);
    if (inputs > 0) copy_row({reinterpret_cast<char*>(words), x.dtype, 1}, x, inputs);
  } else {
    const int64_t padded = read_padded(words, x, inputs, Format::kStep);
    for (float* at = words; Format::kEvenOdd && at < words + padded; at += kPairLanes) {
      store_halves(at, load_even_odd(at));
    }
  }
  return 1;
}

// One row of a weight. Positions count steps.
template <class Format, class Scale>
struct WeightRow {
  using Words = typename Format::Words;
  static constexpr int kStepBytes = Format::kStep * Format::kBits / 8;
  static constexpr int kStepWords = Format::kStep / Words::kValues;
  static constexpr int kLineSteps = max(kCacheLine / kStepBytes, 1);

  WeightRow() = default;
  PK_INLINE WeightRow(const Matrix& m, int64_t row)
      : data(m.data + row * m.pitch),
        scales(reinterpret_cast<const Scale*>(m.scales +
                                              row / max(Format::kScaleRows, 1) * m.scales_pitch)) {}

  // The steps that need no padding. int8 is stored with its own.
  static int64_t whole_steps(const Matrix& m) {
    return kOffsetOf<Words> < 0 ? m.inputs / Format::kStep : ceil_div(m.inputs, Format::kStep);
  }

  PK_INLINE const char* at(int64_t step) const { return data + step * kStepBytes; }

  // The step after those, filled up with zeros.
  PK_INLINE const char* pad(char (&to)[kStepBytes], const Matrix& m) const {
    __builtin_memset(to, 0, kStepBytes);
    __builtin_memcpy(to, at(whole_steps(m)), m.inputs % Format::kStep * Format::kBits / 8);
    return to;
  }

  PK_INLINE float scale(int64_t step) const {
    return sizeof(Scale) == 1 ? e8m0(scales[step]) : scales[step];
  }

  template <class Body>
  PK_INLINE void decode(const char* from, int64_t step, Body body) const {
    if constexpr (Format::kScaleRows == 0) {
      Format::decode(from, 1, body);
    } else if constexpr (Format::kBits == 4 && Words::kValues == 2) {
      Format::decode(from, scales[step], body);
    } else {
      Format::decode(from, scale(step), body);
    }
  }

  // Appends what these steps read.
  PK_INLINE void list_bytes(Bytes*& to, int64_t first, int64_t count) const {
    if (Format::kScaleRows == 1) {
      *to++ = lines_of(reinterpret_cast<const char*>(scales + first), count * sizeof(Scale));
    }
    *to++ = lines_of(at(first), count * kStepBytes);
  }

  const char* data;
  const Scale* scales;
};

// A few tokens.

// These tokens share each decoded weight.
constexpr int kDotTokens = kLanes == 16 ? 4 : 2;

// `kDotRows` rows share each load of x.
template <class Format, class Weights, int kDotRows, int kCount>
void dot_rows(float* sums, const float* x, const Staged& staged, const Matrix& m, int64_t first,
              int64_t apart, int64_t last) {
  using Words = typename Weights::Words;
  constexpr bool kHasOffset = kOffsetOf<Words> > 0;
  // Weights are asked for this far ahead.
  constexpr int kLeadBytes = 8192 / kDotRows;
  Weights rows[kDotRows];
  PK_UNROLL for (int r = 0; r < kDotRows; ++r) rows[r] = Weights(m, min(first + r * apart, last));
  F32 totals[kDotRows][kCount] = {}, excess[kDotRows] = {};
  const int64_t pitch = staged.pitch, whole = Weights::whole_steps(m);
  const auto add_step = [&](int r, const char* from, int64_t step) PK_INLINE_LAMBDA {
    const auto add_to = [&](F32(&to)[kCount]) PK_INLINE_LAMBDA {
      return [&](int j, F32 w) PK_INLINE_LAMBDA {
        PK_UNROLL for (int t = 0; t < kCount; ++t) {
          const F32 words = load(x + t * pitch + step * Weights::kStepWords + j * kLanes);
          to[t] = Words::multiply_add(w, words, to[t]);
        }
        if (kHasOffset) excess[r] = Words::multiply_add(w, zeros<Words>(), excess[r]);
      };
    };
    if constexpr (Format::kStep == Fp8::kStep) {
      // So long a step is cheaper to scale by its sums. This scale takes no multiplication.
      F32 partial[kCount] = {};
      Format::decode(from, 1 / Fp8::kShrunk, add_to(partial));
      const F32 scale = splat(rows[r].scale(step) * Fp8::kShrunk);
      PK_UNROLL for (int t = 0; t < kCount; ++t) totals[r][t] =
          fma(partial[t], scale, totals[r][t]);
    } else {
      rows[r].decode(from, step, add_to(totals[r]));
    }
  };
  for (int64_t step = 0; step < whole; ++step) {
    PK_UNROLL for (int r = 0; r < kDotRows; ++r) {
      if (step % Weights::kLineSteps == 0) {
        PK_UNROLL for (int at = 0; at < Weights::kStepBytes; at += kCacheLine) {
          __builtin_prefetch(rows[r].at(step) + kLeadBytes + at);
        }
      }
      add_step(r, rows[r].at(step), step);
    }
  }
  PK_UNROLL for (int r = 0; r < kDotRows; ++r) {
    char last_step[Weights::kStepBytes];
    if (whole * Weights::kStepWords < staged.depth()) add_step(r, rows[r].pad(last_step, m), whole);
    PK_UNROLL for (int t = 0; t < kCount; ++t) {
      sums[t * kOutputs + r * apart] =
          kOffsetOf<Words> < 0
              ? sum(totals[r][t])
              : sum_of_integers(U32(integer_sums(totals[r][t])) - U32(integer_sums(excess[r])))[0];
    }
  }
}

template <class Format, class Scale>
void dots(float* sums, const Staged& x, const Matrix& m, Range outputs) {
  using Weights = WeightRow<Format, Scale>;
  // With one product for each cache line, one row keeps up with memory, which is fastest when it
  // sees a single stream.
  if constexpr (Format::kInPlace && sizeof(F32) == kCacheLine) {
    if (x.count == 1) {
      for (int64_t n = outputs.begin; n < outputs.end; ++n) {
        dot_rows<Format, Weights, 1, 1>(sums + n - outputs.begin, x.words, x, m, n, 0, n);
      }
      return;
    }
  }
  // Rows that are read together lie far apart, so that memory sees a few long streams.
  constexpr int kDotRows = 4;
  const int64_t apart = ceil_div(outputs.end - outputs.begin, kDotRows);
  for (int64_t n = outputs.begin; n < outputs.begin + apart; ++n) {
    int t = 0;
    const auto take = [&](auto count) PK_INLINE_LAMBDA {
      for (; t + count.value <= x.count; t += count.value) {
        dot_rows<Format, Weights, kDotRows, count.value>(sums + t * kOutputs + n - outputs.begin,
                                                         x.words + t * x.pitch, x, m, n, apart,
                                                         outputs.end - 1);
      }
    };
    if constexpr (kDotTokens == 4) take(Rows<4>{}), take(Rows<3>{});
    take(Rows<2>{});
    take(Rows<1>{});
  }
}

// Many tokens.

constexpr int kRows = kTileRows, kVectors = kLanes == 16 ? 3 : kTileVectors;
// Something is fetched after each this many words.
constexpr int kRun = 16;

struct TileRows {
  const float* words[kRows];
  float starts[kRows];
  int depth;
  bool is_first;
};

// Each kDepth words are summed from zero, which keeps a long sum accurate.
template <class Words, int kCount>
__attribute__((noinline)) void add_tile(float* sums, const TileRows& rows, const float* x,
                                        int64_t group_pitch, Lookahead& lookahead) {
  Tile<kRows, kCount> tile;
  tile.each([&](F32& sum, int r, int) PK_INLINE_LAMBDA {
    sum = kOffsetOf<Words> > 0 ? broadcast_word(rows.starts + r) : F32{};
  });
  Lookahead ahead = lookahead;
  const float* words[kRows];
  PK_UNROLL for (int r = 0; r < kRows; ++r) words[r] = rows.words[r];
  for (int64_t d = 0; d < rows.depth;) {
    ahead.step();
    _Pragma("GCC unroll 2") for (int i = 0; i < kRun; ++i, ++d, x += kLanes) {
      F32 columns[kCount];
      PK_UNROLL for (int v = 0; v < kCount; ++v) columns[v] = load(x + v * group_pitch);
      PK_UNROLL for (int r = 0; r < kRows; ++r) {
        const F32 word = Words::broadcast(words[r] + d);
        PK_UNROLL for (int v = 0; v < kCount; ++v) {
          tile.at[r][v] = Words::multiply_add(word, columns[v], tile.at[r][v]);
        }
      }
    }
  }
  lookahead = ahead;
  const bool is_first = rows.is_first;
  tile.each([&](F32 sum, int r, int lane) PK_INLINE_LAMBDA {
    float* const total = sums + lane * kOutputs + r * kLanes;
    store(total, is_first ? sum : add<Words>(load(total), sum));
  });
}

// The widest tiles that leave no single vector over, since that cannot fill the pipes.
template <class Words>
void add_tiles(float* sums, const TileRows& rows, const Staged& x, int64_t first_word,
               Spans fetched) {
  Lookahead ahead(fetched, ceil_div(x.groups(), kVectors) * rows.depth / kRun);
  int g = 0;
  const auto take = [&](auto count) PK_INLINE_LAMBDA {
    add_tile<Words, count.value>(sums + g * kLanes * kOutputs, rows,
                                 x.group(g) + first_word * kLanes, kLanes * x.pitch, ahead);
    g += count.value;
  };
  if constexpr (kVectors > 2) {
    while (x.groups() - g >= kVectors && x.groups() - g != kVectors + 1) take(Rows<kVectors>{});
  }
  while (x.groups() - g >= 2) take(Rows<2>{});
  if (g < x.groups()) take(Rows<1>{});
}

// Each sum starts at minus what x's offset will add to it.
template <class Words>
PK_INLINE void cancel_offset(TileRows& rows) {
  F32 excess[kRows] = {};
  for (int d = 0; d < rows.depth; d += kLanes) {
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      excess[r] = Words::multiply_add(load(rows.words[r] + d), zeros<Words>(), excess[r]);
    }
  }
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    rows.starts[r] = sum_of_integers(-U32(integer_sums(excess[r])))[0];
  }
}

// The words of these steps: where they are, or else decoded into `spare`.
template <class Format, class Weights>
PK_INLINE const float* words_of(const Matrix& m, int64_t number, Range steps, float* spare) {
  const Weights row(m, number);
  const int64_t whole = min(steps.end, Weights::whole_steps(m));
  if (Format::kInPlace && whole == steps.end) {
    return reinterpret_cast<const float*>(row.at(steps.begin));
  }
  float* to = spare;
  const auto keep = [&](int j, F32 words) PK_INLINE_LAMBDA { store(to + j * kLanes, words); };
  for (int64_t step = steps.begin; step < whole; ++step, to += Weights::kStepWords) {
    row.decode(row.at(step), step, keep);
  }
  char last_step[Weights::kStepBytes];
  if (whole < steps.end) row.decode(row.pad(last_step, m), whole, keep);
  return spare;
}

template <class Format, class Scale>
void tiles(float* sums, const Staged& x, const Matrix& m, Range outputs, Spans later) {
  using Weights = WeightRow<Format, Scale>;
  using Words = typename Format::Words;
  constexpr int kSteps = kDepth / Weights::kStepWords;
  // An odd number of cache lines, so that the rows fall in different cache sets.
  alignas(kCacheLine) float decoded[kRows][kDepth + 16];
  const int64_t all = x.depth() / Weights::kStepWords;
  const int64_t row_tiles = ceil_div(outputs.end - outputs.begin, kRows);
  for (int64_t first = 0; first < all; first += kSteps) {
    const Range steps = {first, min(first + kSteps, all)};
    for (int64_t n = outputs.begin; n < outputs.end; n += kRows) {
      TileRows rows;
      rows.depth = (steps.end - first) * Weights::kStepWords, rows.is_first = first == 0;
      for (int r = 0; r < kRows; ++r) {
        rows.words[r] =
            words_of<Format, Weights>(m, min(n + r, outputs.end - 1), steps, decoded[r]);
      }
      if constexpr (kOffsetOf<Words> > 0) cancel_offset<Words>(rows);

      // The next tile's weights. After the last of all come the rows below.
      Bytes fetched[2 * kRows + kTokens];
      Bytes* end = fetched;
      const bool is_last = n + kRows >= outputs.end, goes_on = steps.end < all;
      const int64_t next_row = is_last && goes_on ? outputs.begin : n + kRows;
      const int64_t next = is_last ? steps.end % all : first,
                    count = min<int64_t>(kSteps, all - next);
      for (int r = 0; r < kRows; ++r) Weights(m, next_row + r).list_bytes(end, next, count);
      if (!goes_on) {
        const int64_t tiles_left = row_tiles - (n - outputs.begin) / kRows;
        for (int64_t i = (later.end - later.begin) / tiles_left; i > 0; --i)
          *end++ = *later.begin++;
      }
      add_tiles<Words>(sums + (n - outputs.begin) * kLanes, rows, x, first * Weights::kStepWords,
                       {fetched, end});
    }
  }
}

template <class Format>
constexpr int64_t word_dtype() {
  if (kOffsetOf<typename Format::Words> >= 0 || Format::kEvenOdd) return PK_ABSENT;
  return Format::Words::kValues == 2 ? PK_BFLOAT16 : PK_FLOAT32;
}

template <class Format, class Scale = float>
constexpr Kernels kKernels = {kOffsetOf<typename Format::Words> >= 0,
                              word_dtype<Format>(),
                              Format::kStep,
                              Format::Words::kValues,
                              stage<Format>,
                              dots<Format, Scale>,
                              tiles<Format, Scale>};

}  // namespace

const Kernels& kernels_for(int64_t format, [[maybe_unused]] const pk_tensor& x,
                           const pk_tensor& weight, const pk_tensor& scale) {
  const bool has_e8m0 = scale.dtype == PK_UINT8;
#ifdef PK_HAS_BF16_DOT
  if (x.dtype == PK_BFLOAT16) {
    if (weight.dtype == PK_BFLOAT16) return kKernels<AsStored<Bf16Words>>;
    if (has_e8m0 && format == PK_WEIGHT_FP8) return kKernels<Fp8AsBf16, uint8_t>;
    if (has_e8m0) return kKernels<Fp4AsBf16, uint8_t>;
  }
#endif
#ifdef PK_HAS_INT8_DOT
  if (format == PK_WEIGHT_INT8 && Int8Words::runs()) return kKernels<AsStored<Int8Words>>;
#endif
  if (format == PK_WEIGHT_INT8) return kKernels<WidenedInt8>;
  if (format == PK_WEIGHT_FP8) return has_e8m0 ? kKernels<Fp8, uint8_t> : kKernels<Fp8>;
  if (format == PK_WEIGHT_FP4) return has_e8m0 ? kKernels<Fp4, uint8_t> : kKernels<Fp4>;
  if (weight.dtype == PK_BFLOAT16) return kKernels<Widened<Bf16, true>>;
  if (weight.dtype == PK_FLOAT16) return kKernels<Widened<F16, false>>;
  return kKernels<AsStored<Fp32Words>>;
}

}  // namespace pk::PK_ISA
