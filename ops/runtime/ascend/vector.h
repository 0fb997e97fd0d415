// PTO's vector instructions, on UB pointers and run-time lengths.
//
// Lengths are at most kTile unless said otherwise. Each operation ends with a barrier, because the
// vector pipe does not order dependent instructions by itself.
#pragma once

#include "core.h"

namespace pk::ascend {

template <class T, int Capacity = kTile>
AICORE inline auto flat_tile(Ub<T> first, int count) {
  pto::Tile<pto::TileType::Vec, T, 1, Capacity, pto::BLayout::RowMajor, 1, kDynamic> tile(count);
  pto::TASSIGN(tile, first.address);
  return tile;
}

template <int Pitch, int Columns = Pitch, class T>
AICORE inline auto rows_tile(Ub<T> first, int rows) {
  using pto::BLayout, pto::TileType;
  pto::Tile<TileType::Vec, T, kTile / Pitch, Pitch, BLayout::RowMajor, kDynamic, Columns> tile(
      rows);
  pto::TASSIGN(tile, first.address);
  return tile;
}

// One value for each row of a rows_tile.
template <int Pitch>
AICORE inline auto column_tile(Ub<float> first, int rows) {
  using pto::BLayout, pto::TileType;
  pto::Tile<TileType::Vec, float, kTile / Pitch, 1, BLayout::ColMajor, kDynamic, 1> tile(rows);
  pto::TASSIGN(tile, first.address);
  return tile;
}

// A vector core's place within its launch.
struct VectorCore {
  int number;
  int count;
};

// Every vector kernel starts here. A kernel without cube code may get one vector core to a block.
AICORE inline VectorCore start_vector_core(uint32_t blocks) {
  start_core();
  set_vector_mask(-1, -1);
  const int per_block = static_cast<int>(get_subblockdim());
  return {static_cast<int>(get_block_idx() * per_block + get_subblockid()),
          static_cast<int>(blocks) * per_block};
}

#define PK_UNARY(name, INSTRUCTION)                          \
  template <class T>                                         \
  AICORE inline void name(Ub<T> dst, Ub<T> src, int count) { \
    auto out = flat_tile(dst, count);                        \
    auto in = flat_tile(src, count);                         \
    pto::INSTRUCTION(out, in);                               \
    pipe_barrier(PIPE_V);                                    \
  }
#define PK_BINARY(name, INSTRUCTION)                                \
  template <class T>                                                \
  AICORE inline void name(Ub<T> dst, Ub<T> a, Ub<T> b, int count) { \
    auto out = flat_tile(dst, count);                               \
    auto left = flat_tile(a, count);                                \
    auto right = flat_tile(b, count);                               \
    pto::INSTRUCTION(out, left, right);                             \
    pipe_barrier(PIPE_V);                                           \
  }
#define PK_WITH_SCALAR(name, INSTRUCTION)                              \
  template <class T>                                                   \
  AICORE inline void name(Ub<T> dst, Ub<T> src, T scalar, int count) { \
    auto out = flat_tile(dst, count);                                  \
    auto in = flat_tile(src, count);                                   \
    pto::INSTRUCTION(out, in, scalar);                                 \
    pipe_barrier(PIPE_V);                                              \
  }
#define PK_BY_ROW(name, INSTRUCTION)                                              \
  template <int Columns>                                                          \
  AICORE inline void name(Ub<float> dst, Ub<float> src, Ub<float> by, int rows) { \
    auto out = rows_tile<Columns>(dst, rows);                                     \
    auto in = rows_tile<Columns>(src, rows);                                      \
    auto column = column_tile<Columns>(by, rows);                                 \
    pto::INSTRUCTION(out, in, column);                                            \
    pipe_barrier(PIPE_V);                                                         \
  }

PK_UNARY(copy, TMOV)
PK_UNARY(exponential, TEXP)
PK_UNARY(logarithm, TLOG)
PK_UNARY(square_root, TSQRT)
PK_BINARY(add, TADD)
PK_BINARY(subtract, TSUB)
PK_BINARY(multiply, TMUL)
PK_BINARY(divide, TDIV)
PK_WITH_SCALAR(add, TADDS)
PK_WITH_SCALAR(multiply, TMULS)
PK_WITH_SCALAR(at_least, TMAXS)
PK_BY_ROW(scale_rows, TROWEXPANDMUL)
PK_BY_ROW(divide_rows, TROWEXPANDDIV)

#undef PK_UNARY
#undef PK_BINARY
#undef PK_WITH_SCALAR
#undef PK_BY_ROW

template <int Columns>
AICORE inline void scale_columns(Ub<float> dst, Ub<float> src, Ub<float> by, int rows) {
  auto out = rows_tile<Columns>(dst, rows);
  auto in = rows_tile<Columns>(src, rows);
  auto row = rows_tile<Columns>(by, 1);
  pto::TCOLEXPANDMUL(out, in, row);
  pipe_barrier(PIPE_V);
}

// Overwrites `src`.
template <int Columns>
AICORE inline void sum_rows(Ub<float> sums, Ub<float> src, int rows) {
  auto out = column_tile<Columns>(sums, rows);
  auto in = rows_tile<Columns>(src, rows);
  pto::TROWSUM(out, in, in);
  pipe_barrier(PIPE_V);
}

// The divisors that give vectors unit length, in place of their sums of squares.
AICORE inline void norms_from_squares(Ub<float> norms, int count) {
  constexpr float kEpsilon = 1e-6f;
  add(norms, norms, kEpsilon, count);
  square_root(norms, norms, count);
}

AICORE inline void head_norms(Ub<float> norms, Ub<float> heads, Ub<float> scratch, int count) {
  multiply(scratch, heads, heads, count * kHeadSize);
  sum_rows<kHeadSize>(norms, scratch, count);
  norms_from_squares(norms, count);
}

// The sigmoid's denominator.
AICORE inline void one_plus_exp_of_negative(Ub<float> dst, Ub<float> src, int count) {
  multiply(dst, src, -1.0f, count);
  exponential(dst, dst, count);
  add(dst, dst, 1.0f, count);
}

AICORE inline void silu(Ub<float> x, Ub<float> scratch, int count) {
  one_plus_exp_of_negative(scratch, x, count);
  divide(x, x, scratch, count);
}

// Of any length.
template <class T>
AICORE inline void fill(Ub<T> dst, T value, int count) {
  for (int done = 0; done < count; done += kTile) {
    auto out = flat_tile(dst + done, least(count - done, kTile));
    pto::TEXPANDS(out, value);
  }
  pipe_barrier(PIPE_V);
}

// Of any length.
template <class To, class From>
AICORE inline void convert(Ub<To> dst, Ub<From> src, int count) {
  for (int done = 0; done < count; done += kTile) {
    auto out = flat_tile(dst + done, least(count - done, kTile));
    auto in = flat_tile(src + done, least(count - done, kTile));
    pto::TCVT(out, in,
              sizeof(To) < sizeof(From) ? pto::RoundMode::CAST_RINT : pto::RoundMode::CAST_NONE);
  }
  pipe_barrier(PIPE_V);
}

AICORE inline void widen(Ub<float> dst, Ub<Bits> src, int64_t dtype, int count) {
  if (dtype == PK_BFLOAT16) {
    convert(dst, src.as<bfloat16_t>(), count);
  } else {
    convert(dst, src.as<half>(), count);
  }
}

AICORE inline void narrow(Ub<Bits> dst, Ub<float> src, int64_t dtype, int count) {
  if (dtype == PK_BFLOAT16) {
    convert(dst.as<bfloat16_t>(), src, count);
  } else {
    convert(dst.as<half>(), src, count);
  }
}

// dst[i] = src[indices[i]], with indices below Reach. `dst` may be `indices`.
template <int Reach>
AICORE inline void gather(Ub<float> dst, Ub<float> src, Ub<int32_t> indices, int count) {
  auto out = flat_tile(dst, count);
  auto in = flat_tile<float, Reach>(src, Reach);
  auto places = flat_tile(indices, count);
  pto::TGATHER(out, in, places, places);
  pipe_barrier(PIPE_V);
}

// The scalar pipe's view of one 32-byte block.
template <class T>
using ScalarTile = pto::Tile<pto::TileType::Vec, T, 1, 8>;

// Stalls the core until the vector pipe has caught up.
AICORE inline float read_scalar(Ub<float> src, int index) {
  ScalarTile<float> block;
  pto::TASSIGN(block, (src + index / 8 * 8).address);
  order<PIPE_V, PIPE_S>();
  const float value = block.GetValue(index % 8);
  order<PIPE_S, PIPE_V>();
  return value;
}

// The caller orders the scalar pipe with the others.
AICORE inline void write_scalar(Ub<int32_t> dst, int index, int32_t value) {
  ScalarTile<int32_t> block;
  pto::TASSIGN(block, (dst + index / 8 * 8).address);
  block.SetValue(index % 8, value);
}

// table[i] = i / period * step + i % period * spread
AICORE inline void fill_indices(Ub<int32_t> table, int period, int step, int spread, int count) {
  order<PIPE_V, PIPE_S>();
  for (int i = 0; i < 8 * period; ++i) {
    write_scalar(table, i, i / period * step + i % period * spread);
  }
  order<PIPE_S, PIPE_V>();
  for (int done = 8 * period; done < count; done *= 2) {
    add(table + done, table, done / period * step, least(done, count - done));
  }
}

}  // namespace pk::ascend
