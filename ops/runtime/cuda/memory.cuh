// Moving values between registers and tensors whose dtype and strides are known only at run time:
// weights, caches and states. Each choice is made once for a whole group of accesses, so that they
// are all in flight together, and dense runs move as vectors.
#pragma once

#include "launch.cuh"
#include "numbers.cuh"

namespace pk::cuda {

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t word[kCount];
};

using Vector = Words<kVectorBytes / 4>;

// The accesses of inner loops are spelled out. Left to itself, the compiler may branch around one,
// or split a store into narrower ones.

// Loads data that the block reads once, so it should displace nothing in L1. Unless `valid`, this
// leaves `to` alone.
PK_DEVICE void load_streaming(Vector& to, const void* from, bool valid = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
      " @p ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(to.word[0]), "+r"(to.word[1]), "+r"(to.word[2]), "+r"(to.word[3])
      : "l"(from), "r"(int{valid}));
}

template <int kCount>
PK_DEVICE void store_words(void* to, const Words<kCount>& v, bool valid = true) {
  const uint32_t* w = v.word;
  if constexpr (kCount == 4) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            int{valid}),
        "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
        : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
            int{valid}),
        "l"(to), "r"(w[0]), "r"(w[1])
        : "memory");
  } else if (valid) {
    *static_cast<Words<kCount>*>(to) = v;
  }
}

// Runs of elements in a tensor. Element i of run r is at start(r) + i * step. A run that is not
// present(r) reads as zeros and is never written.
template <class Start, class Present>
struct Runs {
  void* data;
  int dtype;
  int64_t step;
  Start start;
  Present present;
};

template <class Start, class Present>
PK_DEVICE Runs<Start, Present> runs(const pk_tensor& tensor, int64_t step, Start start,
                                    Present present) {
  return {tensor.data, int(tensor.dtype), step, start, present};
}

PK_DEVICE auto single_run(const pk_tensor& tensor, int64_t start, int64_t step = 1) {
  return runs(tensor, step, [=](int) { return start; }, [](int) { return true; });
}

// How runs of kLength elements of type Bits split into vectors.
template <class Bits, int kLength>
struct Pieces {
  static constexpr int kPerWord = 4 / sizeof(Bits);
  static constexpr int kWords = kLength / kPerWord < 4 ? kLength / kPerWord : 4;
  static constexpr int kElements = kWords * kPerWord;
  using Piece = Words<kWords>;

  template <int kRuns, class Where>
  static PK_DEVICE bool fit(const Where& where) {
    uint32_t low_bits = reinterpret_cast<uintptr_t>(where.data);
#pragma unroll
    for (int r = 0; r < kRuns; ++r) low_bits |= where.start(r) * sizeof(Bits);
    return where.step == 1 && low_bits % sizeof(Piece) == 0;
  }
};

template <class Bits, int kRuns, int kLength, class Where>
PK_DEVICE void load_sized(uint32_t (&bits)[kRuns][kLength], const Where& from) {
  const Bits* data = static_cast<const Bits*>(from.data);
  if constexpr (kLength > 1) {
    using P = Pieces<Bits, kLength>;
    if (P::template fit<kRuns>(from)) {
      typename P::Piece pieces[kRuns][kLength / P::kElements] = {};
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
#pragma unroll
        for (int p = 0; p < kLength / P::kElements; ++p) {
          const auto* run = reinterpret_cast<const typename P::Piece*>(data + from.start(r));
          if (from.present(r)) pieces[r][p] = run[p];
        }
      }
#pragma unroll
      for (int n = 0; n < kRuns * kLength; ++n) {
        const int r = n / kLength, i = n % kLength;
        const uint32_t word = pieces[r][i / P::kElements].word[i % P::kElements / P::kPerWord];
        bits[r][i] = Bits(word >> i % P::kPerWord * 16);
      }
      return;
    }
  }
#pragma unroll
  for (int n = 0; n < kRuns * kLength; ++n) {
    const int r = n / kLength, i = n % kLength;
    bits[r][i] = from.present(r) ? data[from.start(r) + i * from.step] : 0;
  }
}

template <class Bits, int kRuns, int kLength, class Where>
PK_DEVICE void store_sized(const uint32_t (&bits)[kRuns][kLength], const Where& to) {
  Bits* data = static_cast<Bits*>(to.data);
  if constexpr (kLength > 1) {
    using P = Pieces<Bits, kLength>;
    if (P::template fit<kRuns>(to)) {
#pragma unroll
      for (int n = 0; n < kRuns * kLength; n += P::kElements) {
        const int r = n / kLength, first = n % kLength;
        typename P::Piece piece;
#pragma unroll
        for (int w = 0; w < P::kWords; ++w) {
          const uint32_t* word = &bits[r][first + w * P::kPerWord];
          piece.word[w] = P::kPerWord == 1 ? word[0] : __byte_perm(word[0], word[1], 0x5410);
        }
        store_words(data + to.start(r) + first, piece, to.present(r));
      }
      return;
    }
  }
#pragma unroll
  for (int n = 0; n < kRuns * kLength; ++n) {
    const int r = n / kLength, i = n % kLength;
    if (to.present(r)) data[to.start(r) + i * to.step] = Bits(bits[r][i]);
  }
}

// Changes the format of values that are held one to a word. Equal formats keep every bit.
template <int kRuns, int kLength>
PK_DEVICE void convert(uint32_t (&bits)[kRuns][kLength], int from, int to) {
  const auto each = [&](auto change) {
#pragma unroll
    for (int n = 0; n < kRuns * kLength; ++n) {
      bits[n / kLength][n % kLength] = change(bits[n / kLength][n % kLength]);
    }
  };
  if (from == to) return;
  if (from == PK_BFLOAT16) each([](auto b) { return __float_as_uint(unpack(PK_BFLOAT16, b, 0)); });
  if (from == PK_FLOAT16) each([](auto b) { return __float_as_uint(unpack(PK_FLOAT16, b, 0)); });
  if (to == PK_BFLOAT16) each([](auto b) { return pack(PK_BFLOAT16, __uint_as_float(b), 0); });
  if (to == PK_FLOAT16) each([](auto b) { return pack(PK_FLOAT16, __uint_as_float(b), 0); });
}

// Loads values, one to a word, in the format `dtype`.
template <int kRuns, int kLength, class Where>
PK_DEVICE void load_as(int dtype, uint32_t (&bits)[kRuns][kLength], const Where& from) {
  from.dtype == PK_FLOAT32 ? load_sized<uint32_t>(bits, from) : load_sized<uint16_t>(bits, from);
  convert(bits, from.dtype, dtype);
}

template <int kRuns, int kLength, class Where>
PK_DEVICE void store_bits(const uint32_t (&bits)[kRuns][kLength], const Where& to) {
  to.dtype == PK_FLOAT32 ? store_sized<uint32_t>(bits, to) : store_sized<uint16_t>(bits, to);
}

template <int kRuns, int kLength, class Where>
PK_DEVICE void load(float (&values)[kRuns][kLength], const Where& from) {
  uint32_t bits[kRuns][kLength];
  load_as(PK_FLOAT32, bits, from);
#pragma unroll
  for (int n = 0; n < kRuns * kLength; ++n) {
    values[n / kLength][n % kLength] = __uint_as_float(bits[n / kLength][n % kLength]);
  }
}

template <int kRuns, int kLength, class Where>
PK_DEVICE void store(const float (&values)[kRuns][kLength], const Where& to) {
  uint32_t bits[kRuns][kLength];
#pragma unroll
  for (int n = 0; n < kRuns * kLength; ++n) {
    bits[n / kLength][n % kLength] = __float_as_uint(values[n / kLength][n % kLength]);
  }
  convert(bits, PK_FLOAT32, to.dtype);
  store_bits(bits, to);
}

PK_DEVICE float load_one(const pk_tensor& tensor, int64_t at) {
  float value[1][1];
  load(value, single_run(tensor, at));
  return value[0][0];
}

PK_DEVICE void store_one(const pk_tensor& tensor, int64_t at, float value) {
  store({{value}}, single_run(tensor, at));
}

}  // namespace pk::cuda
