// Instructions that move data.
#include <cstring>

#include "machine.h"

namespace emulator {
namespace {

// The request for the address whose base is operand `n`.
Request request_at(Warp& warp, const Instruction& instruction, int n, Space space, Use use,
                   int bytes) {
  Request request = {space, use, warp.index, warp.active, bytes};
  const Register &base = warp.operand(instruction, n), &offset = warp.operand(instruction, n + 1);
  const uint64_t width = space == Space::kGlobal ? UINT64_MAX : UINT32_MAX;
  for (int lane = 0; lane < kLanes; ++lane) {
    request.addresses[lane] = (base[lane] + offset[lane]) & width;
  }
  return request;
}

template <class T>
T read(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T, Space kSpace, Use kUse>
void load(Warp& warp, const Instruction& instruction) {
  const int count = instruction.operands.size() - 2;
  const auto from =
      warp.memory->access(request_at(warp, instruction, count, kSpace, kUse, count * sizeof(T)));
  for (int i = 0; i < count; ++i) {
    Register& to = warp.operand(instruction, i);
    for_lanes(warp.active, [&](int lane) { to[lane] = read<T>(from[lane] + i * sizeof(T)); });
  }
}

template <class T, Space kSpace>
void store(Warp& warp, const Instruction& instruction) {
  const int count = instruction.operands.size() - 2;
  Request request = request_at(warp, instruction, 0, kSpace, Use::kWrite, count * sizeof(T));
  std::array<char, 32> written[kLanes];
  for (int i = 0; i < count; ++i) {
    const Register& from = warp.operand(instruction, 2 + i);
    for_lanes(warp.active, [&](int lane) {
      std::memcpy(&written[lane][i * sizeof(T)], &from[lane], sizeof(T));
    });
  }
  request.written = written;
  warp.memory->access(request);
}

template <class T>
void add_type(Operations& ops, std::initializer_list<const char*> types) {
  for (const std::string type : types) {
    for (const std::string& shape : {type, ".v2" + type, ".v4" + type}) {
      ops["ld.param" + shape] = {load<T, Space::kParameter, Use::kRead>};
      ops["ld.shared" + shape] = {load<T, Space::kShared, Use::kRead>};
      ops["ld.global" + shape] = {load<T, Space::kGlobal, Use::kRead>};
      ops["ld.global.nc.L1::no_allocate.L2::128B" + shape] = {
          load<T, Space::kGlobal, Use::kReadPastL1>};
      ops["st.shared" + shape] = ops["st.shared::cta" + shape] = {store<T, Space::kShared>};
      ops["st.global" + shape] = {store<T, Space::kGlobal>};
    }
  }
}

// Where a lane's half of a register is, in matrix m of 8 x 8, whose rows the lanes point to.
template <bool kTransposed>
char* matrix_element(const std::array<char*, kLanes>& rows, int m, int lane, int half) {
  const int row = lane / 4, column = lane % 4 * 2 + half;
  return kTransposed ? rows[8 * m + column] + 2 * row : rows[8 * m + row] + 2 * column;
}

Request matrix_rows(Warp& warp, const Instruction& instruction, int n, Use use) {
  Request request = request_at(warp, instruction, n, Space::kShared, use, 16);
  request.lanes = kAllLanes >> (kLanes - 8 * (instruction.operands.size() - 2));
  return request;
}

template <bool kTransposed>
void load_matrices(Warp& warp, const Instruction& instruction) {
  const int matrices = instruction.operands.size() - 2;
  const auto rows = warp.memory->access(matrix_rows(warp, instruction, matrices, Use::kRead));
  for (int m = 0; m < matrices; ++m) {
    Register& to = warp.operand(instruction, m);
    for (int lane = 0; lane < kLanes; ++lane) {
      to[lane] = read<uint16_t>(matrix_element<kTransposed>(rows, m, lane, 0)) |
                 uint32_t{read<uint16_t>(matrix_element<kTransposed>(rows, m, lane, 1))} << 16;
    }
  }
}

template <bool kTransposed>
void store_matrices(Warp& warp, const Instruction& instruction) {
  std::array<char, 32> written[kLanes];
  std::array<char*, kLanes> rows;
  for (int lane = 0; lane < kLanes; ++lane) rows[lane] = written[lane].data();
  for (int m = 0; m + 2 < int(instruction.operands.size()); ++m) {
    for (int i = 0; i < 2 * kLanes; ++i) {
      const uint16_t value = warp.operand(instruction, 2 + m)[i / 2] >> i % 2 * 16;
      std::memcpy(matrix_element<kTransposed>(rows, m, i / 2, i % 2), &value, 2);
    }
  }
  Request request = matrix_rows(warp, instruction, 0, Use::kWrite);
  request.written = written;
  warp.memory->access(request);
}

// A copy may land at any time until it is waited for, so until then its target is out of use.
template <Use kSource>
void start_copy(Warp& warp, const Instruction& instruction) {
  const int bytes = warp.operand(instruction, 4)[0];
  const Request to = request_at(warp, instruction, 0, Space::kShared, Use::kStartAsyncWrite, bytes);
  Request from = request_at(warp, instruction, 2, Space::kGlobal, kSource, bytes);
  const Register& sizes = warp.operand(instruction, instruction.operands.size() - 1);
  for_lanes(warp.active, [&](int lane) {
    const int size = sizes[lane];
    if (size != 0 && size != bytes) throw Fault("a cp.async of part of its bytes is not emulated");
    if (size == 0) from.lanes &= ~(Mask{1} << lane);
  });
  warp.memory->access(to);
  const auto sources = warp.memory->access(from);
  for_lanes(warp.active, [&](int lane) {
    AsyncCopy copy = {to.addresses[lane], bytes, {}};
    if (from.lanes >> lane & 1) std::memcpy(copy.data.data(), sources[lane], bytes);
    warp.copies[lane].open.push_back(copy);
  });
}

void commit_copies(Warp& warp, const Instruction&) {
  for_lanes(warp.active, [&](int lane) {
    LaneCopies& copies = warp.copies[lane];
    copies.committed.emplace_back().swap(copies.open);
  });
}

void wait_for_copies(Warp& warp, const Instruction& instruction) {
  Request request = {Space::kShared, Use::kFinishAsyncWrite, warp.index, 0, 16};
  for_lanes(warp.active, [&](int lane) {
    auto& groups = warp.copies[lane].committed;
    request.lanes = Mask{1} << lane;
    for (; groups.size() > warp.operand(instruction, 0)[lane]; groups.pop_front()) {
      for (const AsyncCopy& copy : groups.front()) {
        request.addresses[lane] = copy.to;
        request.bytes = copy.bytes;
        std::memcpy(warp.memory->access(request)[lane], copy.data.data(), copy.bytes);
      }
    }
  });
}

}  // namespace

void add_transfers(Operations& ops) {
  add_type<uint8_t>(ops, {".u8", ".b8"});
  add_type<uint16_t>(ops, {".u16", ".b16"});
  add_type<uint32_t>(ops, {".u32", ".b32", ".f32"});
  add_type<int8_t>(ops, {".s8"});
  add_type<int16_t>(ops, {".s16"});
  add_type<int32_t>(ops, {".s32"});
  add_type<uint64_t>(ops, {".u64", ".b64"});
  for (const std::string count : {"1", "2", "4"}) {
    const std::string shape = "matrix.sync.aligned.m8n8.x" + count;
    ops["ld" + shape + ".shared.b16"] = {load_matrices<false>, Flow::kWholeWarp};
    ops["ld" + shape + ".trans.shared.b16"] = {load_matrices<true>, Flow::kWholeWarp};
    ops["st" + shape + ".shared.b16"] = {store_matrices<false>, Flow::kWholeWarp};
    ops["st" + shape + ".trans.shared.b16"] = {store_matrices<true>, Flow::kWholeWarp};
  }
  ops["cp.async.ca.shared.global"] = {start_copy<Use::kRead>};
  ops["cp.async.cg.shared.global"] = {start_copy<Use::kReadPastL1>};
  ops["cp.async.commit_group"] = {commit_copies};
  ops["cp.async.wait_group"] = {wait_for_copies};
}

}  // namespace emulator
