// Moving strided rows of any float dtype to and from fp32 scratch.
#pragma once

#include "../../abi.h"
#include "simd.h"

namespace pk::PK_ISA {

// Calls `body` with a value of the element type that `dtype` names.
template <class Body>
PK_INLINE void with_type(int64_t dtype, Body body) {
  if (dtype == PK_BFLOAT16) return body(Bf16{});
  if (dtype == PK_FLOAT16) return body(F16{});
  body(float{});
}

constexpr int64_t element_bytes(int64_t dtype) { return dtype == PK_FLOAT32 ? 4 : 2; }

// Elements along one axis of a tensor.
struct Row {
  char* data;
  int64_t dtype;
  int64_t stride;
};

// The row along `axis` that starts at this index.
PK_INLINE Row row_of(const pk_tensor& t, int axis, int64_t i0, int64_t i1 = 0, int64_t i2 = 0,
                     int64_t i3 = 0) {
  const int64_t at = i0 * t.stride[0] + i1 * t.stride[1] + i2 * t.stride[2] + i3 * t.stride[3];
  return {static_cast<char*>(t.data) + at * element_bytes(t.dtype), t.dtype, t.stride[axis]};
}

// Converts `count` values, and writes zeros after them up to a multiple of kPairLanes.
inline void read_row(float* to, Row row, int64_t count) {
  with_type(row.dtype, [&](auto type) {
    using T = decltype(type);
    const T* from = reinterpret_cast<const T*>(row.data);
    int64_t i = 0;
    if (row.stride == 1) {
      for (; i + kPairLanes <= count; i += kPairLanes) store_halves(to + i, load_halves(from + i));
    }
    for (; i < count; i += kPairLanes) {
      T gathered[kPairLanes] = {};
      const int64_t lanes = min<int64_t>(kPairLanes, count - i);
      for (int64_t lane = 0; lane < lanes; ++lane) gathered[lane] = from[(i + lane) * row.stride];
      store_halves(to + i, load_halves(gathered));
    }
  });
}

// Rounds `count` values into the row. `pair_at(i)` gives kPairLanes of them, from the i-th on.
template <class PairAt>
PK_INLINE void write_pairs(Row row, int64_t count, PairAt pair_at) {
  with_type(row.dtype, [&](auto type) {
    using T = decltype(type);
    T* to = reinterpret_cast<T*>(row.data);
    int64_t i = 0;
    if (row.stride == 1) {
      for (; i + kPairLanes <= count; i += kPairLanes) store_halves(to + i, pair_at(i));
    }
    for (; i < count; i += kPairLanes) {
      T rounded[kPairLanes];
      store_halves(rounded, pair_at(i));
      const int64_t lanes = min<int64_t>(kPairLanes, count - i);
      for (int64_t lane = 0; lane < lanes; ++lane) to[(i + lane) * row.stride] = rounded[lane];
    }
  });
}

// `from` is readable up to a multiple of kPairLanes.
inline void write_row(Row row, const float* from, int64_t count) {
  write_pairs(row, count, [=](int64_t i) { return load_halves(from + i); });
}

// Bit for bit between equal dtypes.
inline void copy_row(Row to, Row from, int64_t count) {
  if (to.dtype == from.dtype) {
    return with_type(to.dtype, [&](auto type) {
      using T = decltype(type);
      T* target = reinterpret_cast<T*>(to.data);
      const T* source = reinterpret_cast<const T*>(from.data);
      if (to.stride == 1 && from.stride == 1) {
        __builtin_memmove(target, source, count * sizeof(T));
      } else {
        for (int64_t i = 0; i < count; ++i) target[i * to.stride] = source[i * from.stride];
      }
    });
  }
  constexpr int64_t kPiece = 256;
  float piece[kPiece];
  for (int64_t left = count; left > 0; left -= kPiece) {
    read_row(piece, from, min(left, kPiece));
    write_row(to, piece, min(left, kPiece));
    from.data += kPiece * from.stride * element_bytes(from.dtype);
    to.data += kPiece * to.stride * element_bytes(to.dtype);
  }
}

inline void zero_row(Row to, int64_t count) {
  float zero = 0;
  copy_row(to, {reinterpret_cast<char*>(&zero), to.dtype, 0}, count);
}

PK_INLINE void zero(float* to, int64_t count) { __builtin_memset(to, 0, count * sizeof(float)); }

}  // namespace pk::PK_ISA
