// The model route: read before the kernels, to compile them against PTO's real A2/A3 backend.
//
// That backend lowers to bisheng's intrinsics, and only those in model/intrinsics.h work here.
// A kernel that reaches any other does not build. Tile pointers are offsets, as on the chip.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "model/unmodelled.h"

#define __NPU_ARCH__ 2201
#define __CCE_AICORE__ 220
// Only this header needs to be told that it is on a host.
#define __COSTMODEL
#define bfloat16_t pto_bfloat16_placeholder
#include <pto/common/type.hpp>
#undef bfloat16_t
#undef __COSTMODEL

#define __global__ static
#define __aicore__
#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __fbuf__
#define __biasbuf__
#define __tf__
#define __in__
#define __out__
#define __cce_get_tile_ptr(pointer) pointer

#include <pto/common/debug.h>
#undef PTO_ASSERT
#define PTO_ASSERT(condition, message) emulator::require(condition, message)

using std::max;

#define PTO_COMM_NOT_SUPPORTED
#include <pto/pto-inst.hpp>

// The scalar pipe reaches UB through plain pointers, so its two accessors are replaced.
template <>
inline float pto::Tile<pto::TileType::Vec, float, 1, 8>::GetValue(uint32_t index) {
  return emulator::scalar_read(data() + index);
}

template <>
inline void pto::Tile<pto::TileType::Vec, int32_t, 1, 8>::SetValue(uint32_t index, int32_t value) {
  emulator::scalar_write(data() + index, value);
}
