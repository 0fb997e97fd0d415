// Instructions that a whole warp runs together, on registers.
#include "machine.h"

namespace emulator {
namespace {

void require_all_lanes(const Register& members) {
  for (const uint64_t mask : members) {
    if (Mask(mask) != kAllLanes) throw Fault("a mask of part of the warp is not emulated");
  }
}

enum class Shuffle { kUp, kButterfly, kIndex };

template <Shuffle kKind>
void shuffle(Warp& warp, const Instruction& instruction) {
  require_all_lanes(warp.operand(instruction, 4));
  const Register &values = warp.operand(instruction, 1), &choices = warp.operand(instruction, 2);
  const Register& shapes = warp.operand(instruction, 3);
  Register results, in_range;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int choice = choices[lane] & 31, segment = shapes[lane] >> 8 & 31;
    const int limit = (lane & segment) | (shapes[lane] & 31 & ~segment);
    const int source = kKind == Shuffle::kUp          ? lane - choice
                       : kKind == Shuffle::kButterfly ? lane ^ choice
                                                      : (lane & segment) | (choice & ~segment);
    in_range[lane] = kKind == Shuffle::kUp ? source >= limit : source <= limit;
    results[lane] = values[in_range[lane] ? source : lane];
  }
  warp.operand(instruction, 0) = results;
  if (instruction.operands.size() > 5) warp.operand(instruction, 5) = in_range;
}

void ballot(Warp& warp, const Instruction& instruction) {
  require_all_lanes(warp.operand(instruction, 2));
  Mask votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    votes |= (warp.operand(instruction, 1)[lane] & 1) << lane;
  }
  warp.operand(instruction, 0).fill(votes);
}

template <class T, class Join>
void reduce(Warp& warp, const Instruction& instruction) {
  require_all_lanes(warp.operand(instruction, 2));
  const Register& values = warp.operand(instruction, 1);
  T result = T(values[0]);
  for (int lane = 1; lane < kLanes; ++lane) result = Join{}(result, T(values[lane]));
  warp.operand(instruction, 0).fill(result);
}

template <class T>
void add_reductions(Operations& ops, const std::string& type) {
  using Sum = decltype([](T a, T b) { return T(uint32_t(a) + uint32_t(b)); });
  using Least = decltype([](T a, T b) { return a < b ? a : b; });
  using Most = decltype([](T a, T b) { return a < b ? b : a; });
  ops["redux.sync.add" + type] = {reduce<T, Sum>, Flow::kWholeWarp};
  ops["redux.sync.min" + type] = {reduce<T, Least>, Flow::kWholeWarp};
  ops["redux.sync.max" + type] = {reduce<T, Most>, Flow::kWholeWarp};
}

void synchronise(Warp& warp, const Instruction& instruction) {
  require_all_lanes(warp.operand(instruction, 0));
  warp.memory->synchronise_warp(warp.index);
}

// D = A B + C, with operands d0-3, a0-3, b0-1, c0-3.
template <float (*kWiden)(uint16_t)>
void mma_m16n8k16(Warp& warp, const Instruction& instruction) {
  float a[16][16], b[16][8], d[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane / 4, pair = lane % 4 * 2;
    const auto element = [&](int first, int i) {
      return kWiden(warp.operand(instruction, first + i / 2)[lane] >> i % 2 * 16);
    };
    for (int i = 0; i < 8; ++i) a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = element(4, i);
    for (int i = 0; i < 4; ++i) {
      b[pair + i % 2 + i / 2 * 8][group] = element(8, i);
      d[group + i / 2 * 8][pair + i % 2] =
          from_bits<float>(warp.operand(instruction, 10 + i)[lane]);
    }
  }
  for (int k = 0; k < 16; ++k) {
    for (int m = 0; m < 16; ++m) {
      for (int n = 0; n < 8; ++n) d[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int i = 0; i < 4; ++i) {
    Register& result = warp.operand(instruction, i);
    for (int lane = 0; lane < kLanes; ++lane) {
      result[lane] = to_bits(d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
    }
  }
}

}  // namespace

void add_collectives(Operations& ops) {
  ops["shfl.sync.up.b32"] = {shuffle<Shuffle::kUp>, Flow::kWholeWarp};
  ops["shfl.sync.bfly.b32"] = {shuffle<Shuffle::kButterfly>, Flow::kWholeWarp};
  ops["shfl.sync.idx.b32"] = {shuffle<Shuffle::kIndex>, Flow::kWholeWarp};
  ops["vote.sync.ballot.b32"] = {ballot, Flow::kWholeWarp};
  add_reductions<int32_t>(ops, ".s32");
  add_reductions<uint32_t>(ops, ".u32");
  ops["bar.warp.sync"] = {synchronise, Flow::kWholeWarp};
  const std::string mma = "mma.sync.aligned.m16n8k16.row.col.f32.";
  ops[mma + "bf16.bf16.f32"] = {mma_m16n8k16<from_bf16>, Flow::kWholeWarp};
  ops[mma + "f16.f16.f32"] = {mma_m16n8k16<from_f16>, Flow::kWholeWarp};
}

}  // namespace emulator
