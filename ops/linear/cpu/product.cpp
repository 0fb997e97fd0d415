// What comes before and after the inner loops: staging tokens, and turning sums into results.
#include "product.h"

#include "../../runtime/cpu/simd/silu.h"

namespace pk::PK_ISA {
namespace {

template <class T>
PK_INLINE Pair rounded(Pair values) {
  T kept[kPairLanes];
  store_halves(kept, values);
  return load_halves(kept);
}

template <>
PK_INLINE Pair rounded<Bf16>(Pair values) {
  return unpack_bf16(pack_bf16(values));
}

// As the gated norm computes it. A NaN passes the limits.
template <class T>
PK_INLINE Pair gated(Pair gate, Pair up, F32 limit) {
  gate = rounded<T>({min(limit, gate.first), min(limit, gate.second)});
  up = rounded<T>({max(-limit, min(limit, up.first)), max(-limit, min(limit, up.second))});
  return {up.first * silu_of_scaled<sizeof(T) == 2>(gate.first * kSiluScale),
          up.second * silu_of_scaled<sizeof(T) == 2>(gate.second * kSiluScale)};
}

// Straight from where they lie. Spare lanes repeat the last token.
void transpose_tokens(float* to, const Tokens& x, Range tokens, int64_t depth) {
  const char* from[kLanes];
  for (int t = 0; t < kLanes; ++t) from[t] = x.at(min(tokens.begin + t, tokens.end - 1)).data;
  for (int64_t d = 0; d < depth; d += kLanes) {
    F32 square[kLanes];
    PK_UNROLL for (int t = 0; t < kLanes; ++t) {
      __builtin_prefetch(from[t] + d * sizeof(float) + 4 * kCacheLine);
      square[t] = load(from[t] + d * sizeof(float));
    }
    transpose(square);
    PK_UNROLL for (int r = 0; r < kLanes; ++r) store(to + (d + r) * kLanes, square[r]);
  }
}

int64_t bytes_of(const pk_tensor& t, int axis) {
  return t.stride[axis] * (t.dtype == PK_UINT8 ? 1 : element_bytes(t.dtype));
}

}  // namespace

Matrix matrix_of(const pk_tensor& weight, const pk_tensor& scale, int axis, int64_t expert,
                 int64_t inputs) {
  const auto start = [&](const pk_tensor& t) {
    return static_cast<const char*>(t.data) + expert * bytes_of(t, 0);
  };
  return {start(weight), bytes_of(weight, axis), start(scale), bytes_of(scale, axis), inputs, {}};
}

Product::Product(const Kernels& kernels, int64_t dtype, int64_t most_inputs, bool has_tiles,
                 Arena& arena)
    : kernels_(kernels),
      dtype_(dtype),
      spare_(arena.take(kernels.is_int8 ? round_up(most_inputs, kernels.step) : 0)),
      rows_(arena.take(has_tiles ? kLanes * kernels.pitch(most_inputs) : 0)),
      sums_(arena.take(has_tiles ? kTokens * kOutputs : 0)),
      results_(arena.take(kLanes * kOutputs)),
      factors_(arena.take(kOutputs)),
      biases_(arena.take(kOutputs)) {}

void Product::stage(const Staged& to, int group, const Tokens& x, int64_t inputs) {
  float* const rows = to.is_few ? to.words : rows_;
  const int first = group * kLanes, count = min(kLanes, to.count - first);
  const bool are_words = dtype_ == kernels_.word_dtype && x.first.stride == 1;
  if (!to.is_few && are_words && inputs % kernels_.step == 0) {
    return transpose_tokens(to.group(group), x, {first, first + count}, to.depth());
  }
  for (int t = 0; t < count; ++t) {
    float* const row = rows + t * to.pitch;
    if (first + t + 1 < to.count && x.first.stride == 1) {
      prefetch(x.at(first + t + 1).data, min<int64_t>(inputs * element_bytes(dtype_), 1024));
    }
    store(row + to.depth(), splat(kernels_.stage(row, x.at(first + t), inputs, spare_)));
  }
  if (to.is_few) return;
  zero(rows + count * to.pitch, (kLanes - count) * to.pitch);
  for (int64_t d = 0; d < to.pitch; d += kLanes) {
    transpose_square(to.group(group) + d * kLanes, kLanes, rows + d, to.pitch);
  }
}

// Leaves the sums, the scales and the biases from this column on. `out` is where results will go.
void Product::multiply(int column, const Staged& x, const Matrix& weight, Range outputs,
                       const Tokens* out) {
  const int count = outputs.end - outputs.begin, padded = round_up(count, kPairLanes);
  if (const Row bias = weight.bias; bias.data) {
    read_row(biases_ + column, Tokens{bias, 0}.at(0, outputs.begin), count);
  } else {
    zero(biases_ + column, padded);
  }
  if (kernels_.is_int8) {
    const Row scales = {const_cast<char*>(weight.scales), PK_FLOAT32, 1};
    read_row(factors_ + column, Tokens{scales, 0}.at(0, outputs.begin), count);
  }
  if (x.is_few) {
    for (int t = 0; t < x.count; ++t)
      zero(results_ + t * kOutputs + column + count, padded - count);
    return kernels_.dots(results_ + column, x, weight, outputs);
  }
  const int written = weight.inputs ? count : 0;
  for (int g = 0; g < x.groups() && written < padded; ++g) {
    zero(sums_ + (g * kOutputs + column + written) * kLanes, (padded - written) * kLanes);
  }
  Bytes targets[kTokens];
  const int fetched = out && out->first.stride == 1 ? x.count : 0;
  for (int t = 0; t < fetched; ++t) {
    targets[t] = lines_of(out->at(t, outputs.begin).data, count * element_bytes(out->first.dtype));
  }
  kernels_.tiles(sums_ + column * kLanes, x, weight, outputs, {targets, targets + fetched});
}

// Calls body(token, row, result) on each, where result(n) gives kPairLanes with scales and biases.
// It may write to those in `row`.
template <class Body>
PK_INLINE void Product::for_results(const Staged& x, int columns, Body body) {
  const float *const factors = factors_, *const biases = biases_;
  for (int t = 0; t < x.count; ++t) {
    for (int n = 0; !x.is_few && t % kLanes == 0 && n < columns; n += kLanes) {
      transpose_square(results_ + n, kOutputs, sums_ + t * kOutputs + n * kLanes, kLanes);
    }
    float* const row = results_ + t % kLanes * kOutputs;
    const F32 scale = splat(x.scale(t));
    const bool is_int8 = kernels_.is_int8;
    const auto one = [=](int n) PK_INLINE_LAMBDA {
      const F32 sum = load(row + n), bias = load(biases + n);
      return (is_int8 ? __builtin_convertvector(I32(sum), F32) * scale * load(factors + n) : sum) +
             bias;
    };
    body(t, row, [=](int n) PK_INLINE_LAMBDA { return Pair{one(n), one(n + kLanes)}; });
  }
}

namespace {

// `row` is room for values that cannot go straight out.
template <class T, class Value>
PK_INLINE void write_values(Row out, int count, float* row, Value value) {
  int n = 0;
  for (; out.stride == 1 && n + kPairLanes <= count; n += kPairLanes) {
    store_halves(reinterpret_cast<T*>(out.data) + n, value(n));
  }
  if (n == count) return;
  for (int at = n; at < count; at += kPairLanes) store_halves(row + at, value(at));
  write_row(Tokens{out, 0}.at(0, n), row + n, count - n);
}

}  // namespace

void Product::write(const Tokens& out, const Staged& x, const Matrix& weight, Range outputs) {
  const int count = outputs.end - outputs.begin;
  multiply(0, x, weight, outputs, &out);
  with_type(out.first.dtype, [&](auto type) {
    for_results(x, round_up(count, kPairLanes), [&](int t, float* row, auto result) {
      write_values<decltype(type)>(out.at(t, outputs.begin), count, row, result);
    });
  });
}

void Product::write_gated(const Tokens& out, const Staged& x, const Matrix& gate, const Matrix& up,
                          float limit, Range outputs, const Tokens* kept) {
  const int count = outputs.end - outputs.begin, padded = round_up(count, kPairLanes);
  multiply(0, x, gate, outputs, nullptr);
  multiply(padded, x, up, outputs, &out);
  with_type(out.first.dtype, [&](auto type) {
    using T = decltype(type);
    for_results(x, 2 * padded, [&](int t, float* row, auto result) {
      for (int part = 0; kept && part < 2; ++part) {
        float spare[kOutputs];
        write_values<T>(kept[part].at(t, outputs.begin), count, spare,
                        [=](int n) PK_INLINE_LAMBDA { return result(part * padded + n); });
      }
      write_values<T>(out.at(t, outputs.begin), count, row, [=](int n) PK_INLINE_LAMBDA {
        return gated<T>(result(n), result(padded + n), splat(limit));
      });
    });
  });
}

void Product::add(const Tokens& out, const float* shares, const Staged& x, const Matrix& weight,
                  Range outputs) {
  const int count = outputs.end - outputs.begin;
  multiply(0, x, weight, outputs, &out);
  with_type(dtype_, [&](auto type) {
    for_results(x, round_up(count, kPairLanes), [&](int t, float* row, auto result) {
      float* const total = reinterpret_cast<float*>(out.at(t, outputs.begin).data);
      const float share = shares[t];
      for (int n = 0; n < count; n += kPairLanes) {
        const Pair y = rounded<decltype(type)>(result(n));
        if (n + kPairLanes <= count) {
          const Pair old = load_halves(total + n);
          store_halves(total + n, {old.first + y.first * share, old.second + y.second * share});
        } else {
          store_halves(row + n, y);
          for (int i = n; i < count; ++i) total[i] += row[i] * share;
        }
      }
    });
  });
}

}  // namespace pk::PK_ISA
