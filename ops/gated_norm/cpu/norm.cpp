// RMSNorm and a gate, a row at a time: one pass sums the squares, and a second, from L1,
// scales, gates and rounds once. Workers take even shares of the rows.
#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/simd/sigmoid.h"
#include "../../runtime/cpu/simd/silu.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

// The order of the lanes does not matter here, so each dtype takes the one that needs no shuffle.
template <class T>
constexpr bool kEvenOdd = false;
template <>
constexpr bool kEvenOdd<Bf16> = true;

// The first `count` values, and zeros after them.
template <class T>
PK_INLINE Pair read(const T* from, int64_t count) {
  T padded[kPairLanes];
  if (count < kPairLanes) {
    __builtin_memset(padded, 0, sizeof padded);
    from = static_cast<T*>(__builtin_memcpy(padded, from, count * sizeof(T)));
  }
  return kEvenOdd<T> ? load_even_odd(from) : load_halves(from);
}

template <class T>
PK_INLINE void write(T* to, Pair values, int64_t count) {
  T padded[kPairLanes];
  T* target = count < kPairLanes ? padded : to;
  kEvenOdd<T> ? store_even_odd(target, values) : store_halves(target, values);
  if (count < kPairLanes) __builtin_memcpy(to, padded, count * sizeof(T));
}

// Calls body(first, count) on each kPairLanes of a row. For whole ones, count is a constant.
template <class Body>
PK_INLINE void for_pairs(int64_t width, Body body) {
  int64_t at = 0;
  for (; at + kPairLanes <= width; at += kPairLanes) body(at, kPairLanes);
  if (at < width) body(at, width - at);
}

PK_INLINE Pair operator*(Pair a, Pair b) { return {a.first * b.first, a.second * b.second}; }

template <class T>
PK_INLINE Pair silu(Pair gate) {
  constexpr bool kFor16Bits = sizeof(T) == 2;
  return {silu_of_scaled<kFor16Bits>(gate.first * kSiluScale),
          silu_of_scaled<kFor16Bits>(gate.second * kSiluScale)};
}

PK_INLINE Pair sigmoids(Pair gate) { return {sigmoid(gate.first), sigmoid(gate.second)}; }

class GatedNorm {
 public:
  GatedNorm(const pk_gated_norm_args& args, Arena& arena)
      : a_(args),
        width_(args.x.shape[1]),
        normalises_(args.weight.dtype != PK_ABSENT && args.x.shape[0] > 0),
        weights_(arena.take(normalises_ ? round_up(width_, kPairLanes) : 0)) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return a_.x.shape[0] * width_ >> 15; }

  void run(const Worker& worker) {
    with_type(a_.x.dtype, [&](auto type) {
      using T = decltype(type);
      if (normalises_) pack_weights<T>();
      const Range rows = share_of(a_.x.shape[0], worker);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        a_.sigmoid ? compute_row<T, sigmoids>(row) : compute_row<T, silu<T>>(row);
      }
    });
  }

 private:
  // As fp32 with the offset added, in the lane order of T.
  template <class T>
  void pack_weights() {
    read_row(weights_, row_of(a_.weight, 0, 0), width_);
    const float offset = a_.weight_offset;
    for (float* at = weights_; at < weights_ + width_; at += kPairLanes) {
      const Pair w = kEvenOdd<T> ? load_even_odd(at) : load_halves(at);
      store_halves(at, {w.first + offset, w.second + offset});
    }
  }

  template <class T>
  PK_INLINE float inverse_rms(const T* x) const {
    Pair squares = {};
    for_pairs(width_, [&](int64_t at, int64_t count) PK_INLINE_LAMBDA {
      const Pair v = read(x + at, count);
      squares = {fma(v.first, v.first, squares.first), fma(v.second, v.second, squares.second)};
    });
    return 1 / __builtin_sqrtf(sum(squares.first + squares.second) / width_ + float(a_.eps));
  }

  template <class T, Pair (*kActivate)(Pair)>
  PK_INLINE void compute_row(int64_t row) const {
    const auto start = [row](const pk_tensor& t) {
      return t.dtype == PK_ABSENT ? nullptr : static_cast<T*>(t.data) + row * t.stride[0];
    };
    const T *x = start(a_.x), *gate = start(a_.gate);
    T* out = start(a_.out);
    const float* weights = normalises_ ? weights_ : nullptr;
    const F32 factor = splat(weights ? inverse_rms(x) : 1);
    for_pairs(width_, [&](int64_t at, int64_t count) PK_INLINE_LAMBDA {
      Pair y = read(x + at, count);
      if (weights) y = y * Pair{factor, factor} * load_halves(weights + at);
      if (gate) y = y * kActivate(read(gate + at, count));
      write(out + at, y, count);
    });
  }

  const pk_gated_norm_args& a_;
  const int64_t width_;
  const bool normalises_;
  float* const weights_;
};

}  // namespace

extern const Kernel<pk_gated_norm_args> kGatedNorm =
    kernel_of<GatedNorm, pk_gated_norm_args>(false);

}  // namespace pk::PK_ISA
