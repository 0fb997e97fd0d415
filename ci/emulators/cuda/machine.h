// A PTX interpreter that runs one warp at a time. docs/cuda.md says what it checks and misses.
//
//   ptx.cpp          text -> Kernel          arithmetic.cpp   what lanes do alone
//   launch.cpp       blocks, warps, branches collectives.cpp  shuffles and tensor cores
//   memory.cpp       bounds, races, traffic  transfers.cpp    loads, stores and cp.async
//   warpgroups.cpp   Hopper's wgmma
//   cudart.cpp       the CUDA runtime that the real host code links against
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <deque>
#include <map>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "memory.h"

namespace emulator {

// One value for each lane. Narrower values are held extended.
using Register = std::array<uint64_t, kLanes>;

struct Warp;
struct Instruction;

enum class Flow { kLane, kWholeWarp, kBranch, kBarrier, kExit };

struct Operation {
  void (*execute)(Warp&, const Instruction&);
  Flow flow = Flow::kLane;
};

// Keyed by the full opcode, so an unknown modifier is an unknown instruction.
using Operations = std::map<std::string, Operation>;
void add_arithmetic(Operations&);
void add_collectives(Operations&);
void add_transfers(Operations&);
void add_warpgroups(Operations&);

struct Instruction {
  Operation operation;
  // Register numbers. Constants have registers too, vectors are flattened, and an address is a base
  // followed by an offset.
  std::vector<int> operands;
  int guard = -1;
  bool guard_wanted = true;
  int target = 0;
  std::string text;
};

enum SpecialRegister { kThreadIndex, kBlockIndex, kBlockThreads, kGridBlocks, kSpecialRegisters };

struct Parameter {
  size_t offset, size;
};

struct Kernel {
  std::string name;
  std::vector<Parameter> parameters;
  size_t parameter_bytes = 0;
  size_t static_shared_bytes = 0;
  unsigned most_threads = 1024;
  int registers = kSpecialRegisters;
  std::map<uint64_t, int> constants;
  std::vector<Instruction> code;
};

// Dynamic shared memory starts here, past a gap after the static variables.
constexpr uint64_t kDynamicSharedBase = 64 << 10;

std::vector<Kernel> parse_ptx(const std::string& text);

// Lanes that are at the same instruction.
struct Path {
  int position;
  Mask lanes;
};

struct AsyncCopy {
  uint64_t to;
  int bytes;
  std::array<char, 16> data;
};

struct LaneCopies {
  std::vector<AsyncCopy> open;
  std::deque<std::vector<AsyncCopy>> committed;
};

struct Warp {
  int index;
  Memory* memory;
  std::vector<Register> registers;
  std::vector<Path> paths;
  Mask active;
  std::array<LaneCopies, kLanes> copies;
  // What each group of wgmma reads until it is waited for. The last group is the open one.
  std::deque<std::vector<Request>> operands_in_use;

  Register& operand(const Instruction& instruction, int n) {
    return registers[instruction.operands.at(n)];
  }

  void set(Register& to, const Register& values) const {
    if (active == kAllLanes) {
      to = values;
    } else {
      for_lanes(active, [&](int lane) { to[lane] = values[lane]; });
    }
  }
};

template <class T>
T from_bits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(uint32_t(bits));
  } else if constexpr (std::is_same_v<T, bool>) {
    return bits & 1;
  } else {
    return T(bits);
  }
}

template <class T>
uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    // The GPU's arithmetic gives this one NaN.
    return value != value ? 0x7fffffff : std::bit_cast<uint32_t>(value);
  } else {
    return uint64_t(value);
  }
}

inline float from_bf16(uint16_t bits) { return from_bits<float>(uint32_t(bits) << 16); }
inline float from_f16(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

// Returns the number of warp instructions that ran.
uint64_t run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, Memory& memory);

}  // namespace emulator
