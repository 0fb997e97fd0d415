// The simulator route: read before the kernels, to compile them for Huawei's CPU simulator.
#pragma once

#define __CPU_SIM

#include <cmath>
#include <limits>

#include "bfloat16.h"
#include "machine.h"

#define bfloat16_t pto_bfloat16_placeholder
#include <pto/common/type.hpp>
#undef bfloat16_t

// Names that the simulator's headers use without declaring them.
#define __biasbuf__
uint64_t get_ctrl();
uint64_t sbitset0(uint64_t, int);
uint64_t sbitset1(uint64_t, int);
void set_ctrl(uint64_t);

#include <pto/pto-inst.hpp>

namespace pto {

// The simulator clears all of a tile before it loads the valid part. The chip leaves the rest
// alone, and the kernels keep other data there.
template <class Tile, class Global>
void load_valid_part(Tile& tile, Global& global) {
  std::vector<typename Tile::DType> whole(Tile::Numel);
  Tile loaded = tile;
  loaded.data() = whole.data();
  TLOAD(loaded, global);
  for (unsigned row = 0; row < tile.GetValidRow(); ++row) {
    for (unsigned column = 0; column < tile.GetValidCol(); ++column) {
      const size_t at = GetTileElementOffset<Tile>(row, column);
      tile.data()[at] = whole[at];
    }
  }
}

// The chip can round an accumulator as it stores it. The simulator needs that as a step of its own.
template <class Global, class Source>
void store_rounded(Global& global, Source& tile) {
  using Stored = typename Global::DType;
  if constexpr (Source::Loc == TileType::Acc && sizeof(Stored) == 2) {
    std::vector<Stored> values(tile.data(), tile.data() + Source::Numel);
    TileAcc<Stored, Source::Rows, Source::Cols, DYNAMIC, Source::Cols> rounded(tile.GetValidRow());
    rounded.data() = values.data();
    TSTORE(global, rounded);
  } else {
    TSTORE(global, tile);
  }
}

}  // namespace pto
#define TLOAD load_valid_part
#define TSTORE store_rounded

#undef __global__
#define __global__ static
#define get_block_idx() emulator::here().block
#define get_subblockid() (emulator::here().core - 1)
#define get_subblockdim() emulator::vectors_per_block
#define dcci(address, lines) emulator::flush_counter(static_cast<int64_t*>(address), {})
#define dsb(scope)
#define trap() emulator::fail(emulator::kTrapped)
// The simulator has none of these modes.
#define set_atomic_none()
#define set_l1_3d_size(boundary)
#define set_padding(value)
#define set_ffts_base_addr emulator::set_ffts_address
#define ffts_cross_core_sync(pipe, message) emulator::raise_ffts_flag(message, {})
#define wait_flag_dev emulator::await_ffts_flag

#ifdef __DAV_CUBE__
// Weak, because each operator's cube code brings a copy.
[[gnu::weak]] void emulator::start_launch(int) {}
[[gnu::weak]] void emulator::finish_core() {}

// A core starts with NaN in its buffers, so that reading a stale value shows.
[[gnu::weak]] void emulator::start_core() {
  pto::NPUMemoryModel& memory = pto::NPUMemoryModel::Instance();
  char* buffers[] = {memory.GetUBBase(), memory.GetL1Base(), memory.GetL0ABase(),
                     memory.GetL0BBase(), memory.GetL0CBase()};
  for (size_t i = 0; i < std::size(buffers); ++i)
    std::memset(buffers[i], 0xff, memory.GetSizes()[i]);
}

// The simulator checks its buffers' bounds with assert(), which would end the process.
extern "C" [[gnu::weak]] void __assert_fail(const char* condition, const char*, unsigned,
                                            const char*) noexcept {
  emulator::fail(std::string("the simulator's assertion failed: ") + condition);
}
#endif
