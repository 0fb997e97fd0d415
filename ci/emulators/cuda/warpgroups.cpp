// Hopper's wgmma. Each of the four warps makes its own 16 rows of the product as it gets there.
//
// Shared operands count as read again when the product is waited for, so overwriting them earlier
// is a race. Missing fences, and registers that are touched too early, are not noticed.
#include <cstring>

#include "machine.h"

namespace emulator {
namespace {

constexpr int kDepth = 16, kWarpRows = 16, kMostColumns = 256;
// The 16 bytes that stay together under any swizzle.
constexpr int kChunk = 8;

// Rows [first, first + count) of a shared matrix, as to[k][row - first].
template <float (*kWiden)(uint16_t)>
void read_shared(Warp& warp, uint64_t descriptor, bool is_transposed, int first, int count,
                 float (*to)[kMostColumns]) {
  const auto field = [&](int bit) { return (descriptor >> bit & 0x3fff) << 4; };
  const int mode = descriptor >> 62, width = 256 >> mode;
  if (!mode || descriptor >> 49 & 7) throw Fault("only plainly swizzled operands are emulated");
  const auto address = [&](int row, int k) {
    const uint64_t at = field(0) + (is_transposed ? 2 * row / width * field(16) + 2 * row % width +
                                                        k / 8 * field(32) + k % 8 * width
                                                  : row / 8 * field(32) + row % 8 * width + 2 * k);
    return at ^ (at >> 7 & (width / 16 - 1)) << 4;
  };
  const auto corner = [&](int chunk) {
    return is_transposed ? std::pair(chunk / kDepth * kChunk, chunk % kDepth)
                         : std::pair(chunk / 16 * 8 + chunk % 8, chunk / 8 % 2 * kChunk);
  };
  for (int done = 0, chunks = count * kDepth / kChunk; done < chunks; done += kLanes) {
    const Mask lanes = kAllLanes >> std::max(kLanes - (chunks - done), 0);
    Request request = {Space::kShared, Use::kRead, warp.index, lanes, 2 * kChunk};
    for_lanes(lanes, [&](int lane) {
      const auto [row, k] = corner(done + lane);
      request.addresses[lane] = address(first + row, k);
    });
    const auto from = warp.memory->access(request);
    warp.operands_in_use.back().push_back(request);
    for_lanes(lanes, [&](int lane) {
      const auto [row, k] = corner(done + lane);
      uint16_t bits[kChunk];
      std::memcpy(bits, from[lane], sizeof bits);
      for (int i = 0; i < kChunk; ++i) {
        (is_transposed ? to[k][row + i] : to[k + i][row]) = kWiden(bits[i]);
      }
    });
  }
}

// Operands: D; A as four registers or a descriptor; B's descriptor; whether to add D; the signs of
// A and B; and for each shared operand whether it is transposed.
template <float (*kWiden)(uint16_t), int kColumns>
void multiply(Warp& warp, const Instruction& instruction) {
  constexpr int kSums = kColumns / 2;
  const int operands = instruction.operands.size();
  if (operands != kSums + 7 && operands != kSums + 9) throw Fault("unknown operands");
  const bool is_a_shared = operands == kSums + 7;
  const int b_at = kSums + (is_a_shared ? 1 : 4);
  const auto uniform = [&](int n) {
    const Register& values = warp.operand(instruction, n);
    for (const uint64_t value : values) {
      if (value != values[0]) throw Fault("the lanes differ in an operand that they must share");
    }
    return values[0];
  };
  if (uniform(b_at + 2) != 1 || uniform(b_at + 3) != 1) throw Fault("negating is not emulated");

  float a[kDepth][kMostColumns], b[kDepth][kMostColumns], d[kWarpRows][kColumns];
  read_shared<kWiden>(warp, uniform(b_at), uniform(operands - 1), 0, kColumns, b);
  if (is_a_shared) {
    const int first = warp.index % 4 * kWarpRows;
    read_shared<kWiden>(warp, uniform(kSums), uniform(operands - 2), first, kWarpRows, a);
  }
  const auto sum = [&](int lane, int i) -> float& {
    return d[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
  };
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8 && !is_a_shared; ++i) {
      a[lane % 4 * 2 + i % 2 + i / 4 * 8][lane / 4 + i / 2 % 2 * 8] =
          kWiden(warp.operand(instruction, kSums + i / 2)[lane] >> i % 2 * 16);
    }
    const bool adds = warp.operand(instruction, b_at + 1)[lane] & 1;
    for (int i = 0; i < kSums; ++i) {
      sum(lane, i) = adds ? from_bits<float>(warp.operand(instruction, i)[lane]) : 0;
    }
  }
  for (int m = 0; m < kWarpRows; ++m) {
    for (int k = 0; k < kDepth; ++k) {
      for (int n = 0; n < kColumns; ++n) d[m][n] += a[k][m] * b[k][n];
    }
  }
  for (int i = 0; i < kSums; ++i) {
    Register& result = warp.operand(instruction, i);
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = to_bits(sum(lane, i));
  }
}

void commit(Warp& warp, const Instruction&) { warp.operands_in_use.emplace_back(); }

void wait(Warp& warp, const Instruction& instruction) {
  auto& groups = warp.operands_in_use;
  for (; groups.size() > warp.operand(instruction, 0)[0] + 1; groups.pop_front()) {
    for (const Request& request : groups.front()) warp.memory->access(request);
  }
}

template <int... kColumns>
void add_shapes(Operations& ops) {
  const auto name = [](int columns) {
    return "wgmma.mma_async.sync.aligned.m64n" + std::to_string(columns) + "k16.f32";
  };
  ((ops[name(kColumns) + ".bf16.bf16"] = {multiply<from_bf16, kColumns>, Flow::kWholeWarp}), ...);
  ((ops[name(kColumns) + ".f16.f16"] = {multiply<from_f16, kColumns>, Flow::kWholeWarp}), ...);
}

}  // namespace

void add_warpgroups(Operations& ops) {
  add_shapes<8, 16, 32, 64, 128>(ops);
  ops["wgmma.commit_group.sync.aligned"] = {commit, Flow::kWholeWarp};
  ops["wgmma.wait_group.sync.aligned"] = {wait, Flow::kWholeWarp};
  ops["wgmma.fence.sync.aligned"] = {nullptr, Flow::kWholeWarp};
  ops["fence.proxy.async.shared::cta"] = {nullptr};
}

}  // namespace emulator
