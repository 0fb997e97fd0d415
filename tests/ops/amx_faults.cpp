// Right and wrong uses of the tile instructions, chosen by name, for the model to judge.
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <thread>

#include "../../ops/runtime/cpu/simd/amx.h"

alignas(64) uint8_t config[64];
uint32_t left[16][16], right[16][16], sums[16][16];

void shape(int tile, int rows, int bytes) {
  config[48 + tile] = rows, config[16 + 2 * tile] = bytes;
}

void multiply() {
  asm volatile("" ::: "memory");
  _tile_loadd(0, sums, 64);
  _tile_loadd(1, left, 64);
  _tile_loadd(2, right, 64);
  _tile_dpbf16ps(0, 1, 2);
  _tile_stored(0, sums, 64);
}

// After the name come a sum, and two words of each operand, in hex.
int main(int count, char** words) {
  const auto is = [&](const char* name) { return !std::strcmp(words[1], name); };
  uint32_t* const inputs[] = {&sums[0][0], &left[0][0], &left[0][1], &right[0][0], &right[1][0]};
  for (int i = 2; i < count; ++i) std::sscanf(words[i], "%x", inputs[i - 2]);
  if (!is("unasked")) syscall(SYS_arch_prctl, 0x1023, 18);
  config[0] = is("palette") ? 2 : 1;
  shape(0, 3, 20), shape(1, 3, 8), shape(2, 2, 20);
  if (is("reserved")) config[9] = 1;
  if (is("ninth-tile")) shape(8, 1, 4);
  if (is("tall")) shape(3, 17, 4);
  if (is("wide")) shape(3, 1, 68);
  if (is("half-shape")) shape(3, 1, 0);
  if (is("unshaped")) shape(2, 0, 0);
  if (is("part-word")) shape(1, 3, 6);
  if (is("start-row")) config[1] = 3;
  if (is("rows")) shape(1, 4, 8);
  if (is("depth")) shape(2, 3, 20);
  if (is("columns")) shape(2, 2, 24);
  asm volatile("" ::: "memory");
  if (!is("unconfigured")) _tile_loadconfig(config);
  if (is("released")) _tile_release();
  if (is("other-thread")) std::thread(multiply).join();
  // tdpbf16ps tmm0, tmm1, tmm1, which the assembler refuses.
  if (is("twice")) asm volatile(".byte 0xc4, 0xe2, 0x72, 0x5c, 0xc1");
  if (is("after-a-scope")) pk::amx::TileScope{};
  // Rounding upwards, which the tiles ignore.
  _mm_setcsr(0x5f80);
  multiply();
  uint8_t last[64];
  _tile_storeconfig(last);
  pk::amx::fence(last);
  std::printf("%08x\n", sums[0][0]);
  return std::memcmp(last, config, sizeof last) != 0;
}
