// Tensor cores, and the asynchronous copies and matrix loads that feed them.
//
// Every operand is made of 8 x 8 matrices, and of each a lane holds row lane / 4, columns
// 2 * (lane % 4) and the next. For D[16 x 8] += A[16 x 16] B[16 x 8], the registers hold:
//   A: top left, bottom left, top right, bottom right
//   B: the top and the bottom half, each transposed
//   D: the top half in two floats, then the bottom half
#pragma once

#include "numbers.cuh"

namespace pk::cuda {

template <int kDtype>
PK_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define PK_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kDtype == PK_BFLOAT16) {
    PK_MMA("bf16");
  } else {
    PK_MMA("f16");
  }
#undef PK_MMA
}

// Adds a product with the 16 x 16 block `b` to two neighbouring results.
template <int kDtype>
PK_DEVICE void multiply(float (*sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[4]) {
  mma<kDtype>(sums[0], a, b[0], b[1]);
  mma<kDtype>(sums[1], a, b[2], b[3]);
}

// Rounds two neighbouring results, so that they can be the A of the next product.
template <int kDtype>
PK_DEVICE void to_operand(uint32_t (&a)[4], const float (&left)[4], const float (&right)[4]) {
  a[0] = pack(kDtype, left[0], left[1]);
  a[1] = pack(kDtype, left[2], left[3]);
  a[2] = pack(kDtype, right[0], right[1]);
  a[3] = pack(kDtype, right[2], right[3]);
}

PK_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Loads four 8 x 8 matrices. Lane l names row l % 8 of matrix l / 8.
PK_DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

PK_DEVICE void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// The row that this lane names to load a 16 x 16 block, with the lower left quarter second...
template <class Tile>
PK_DEVICE const void* down_first(const Tile& tile, int row, int column) {
  return &tile[row + lane_index() % 16][column + lane_index() / 16 * 8];
}

// ...or with the upper right quarter second.
template <class Tile>
PK_DEVICE const void* across_first(const Tile& tile, int row, int column) {
  const int lane = lane_index();
  return &tile[row + lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8];
}

// Starts a copy of 16 bytes to shared memory. Unless `valid`, it reads nothing and writes zeros.
PK_DEVICE void copy_async(void* to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

PK_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, but for those of the last kPending commits.
template <int kPending>
PK_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace pk::cuda
