// Whether this process may use AMX's tiles, and they give right answers.
#include "simd/amx.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace pk::PK_ISA {
namespace {

// Linux kills a process that uses the tiles without asking. Older headers lack these names.
bool is_permitted() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// On small integers, whose sums are exact in any order. The sizes reach every tile and both edges.
bool multiplies_rightly() {
  constexpr int kRows = 27, kDepth = 21;
  const auto value = [](int i, int j) { return float((i * 7 + j * j * 3 + i * j) % 31 - 15); };
  const auto bf16 = [](float exact) { return Bf16{uint16_t(load<uint32_t>(&exact) >> 16)}; };
  Bf16 left[kRows][2 * kDepth], right[kDepth][kBlockSide][2];
  for (int d = 0; d < 2 * kDepth; ++d) {
    for (int r = 0; r < kRows; ++r) left[r][d] = bf16(value(r, d));
    for (int c = 0; c < kBlockSide; ++c) right[d / 2][c][d % 2] = bf16(value(d + 1, c));
  }
  float sums[kBlockSide][kBlockSide];
  const TileScope tiles;
  multiply_block<2>(sums, reinterpret_cast<float*>(left), kDepth, reinterpret_cast<float*>(right),
                    kBlockSide, kRows, kDepth);
  for (int r = 0; r < kRows; ++r) {
    for (int c = 0; c < kBlockSide; ++c) {
      float plain = 0;
      for (int d = 0; d < 2 * kDepth; ++d) plain += value(r, d) * value(d + 1, c);
      if (sums[r][c] != plain) return false;
    }
  }
  return true;
}

}  // namespace

bool tiles_work() { return is_permitted() && multiplies_rightly(); }

}  // namespace pk::PK_ISA
