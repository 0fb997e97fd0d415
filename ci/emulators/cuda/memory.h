// The memory of one launch. Every access passes through here, to be checked and counted.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace emulator {

constexpr int kLanes = 32;
using Mask = uint32_t;
constexpr Mask kAllLanes = 0xffffffff;

template <class Body>
void for_lanes(Mask lanes, Body body) {
  for (; lanes; lanes &= lanes - 1) body(std::countr_zero(lanes));
}

// Something that the hardware would refuse, or whose result it does not define.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

enum class Space { kParameter, kShared, kGlobal };

enum class Use {
  kRead,
  kReadPastL1,
  kWrite,
  kWriteCopy,  // of the bytes that are there
  kStartAsyncWrite,
  kFinishAsyncWrite,
};

// What one warp asks for in one instruction.
struct Request {
  Space space;
  Use use;
  int warp;
  Mask lanes;
  int bytes;  // for each lane, and the alignment that it needs
  std::array<uint64_t, kLanes> addresses;
  const std::array<char, 32>* written = nullptr;  // by each lane, if it is a plain store
};

struct Range {
  uint64_t begin, end;
};

// What a call may touch. Each list is sorted and disjoint, and what is writable is readable.
struct Allocations {
  std::vector<Range> readable, writable;
};

enum class Mode {
  kCheckRaces,
  kBoundsOnly,  // for garbage indices, whose results may race
  kCountTraffic,
  // Where threads hold copies of one value, Triton lets them all store it to shared memory.
  kCheckRacesButCopies,
};

struct Traffic {
  // 32-byte sectors between the multiprocessors and L2. L1 serves a block's repeated plain loads.
  uint64_t l2_sectors = 0;
  // Sectors to and from DRAM, if L2 holds everything within a launch and nothing between launches.
  uint64_t dram_sectors = 0;
  uint64_t bank_conflicts = 0;  // passes over shared memory beyond the least
};

class Memory {
 public:
  Memory(const Allocations& allocations, Mode mode, std::vector<char> parameters,
         size_t static_shared_bytes, size_t dynamic_shared_bytes);

  // Checks a request, stores what it has `written`, and gives the host address for each lane.
  std::array<char*, kLanes> access(const Request& request);

  void start_block();
  void synchronise_block() { block_synchronised_ = ++clock_; }
  void synchronise_warp(int warp) { warp_synchronised_[warp] = ++clock_; }

  Traffic traffic;

 private:
  // When a byte was last touched, and by whom. Time 0 is never.
  struct Stamp {
    uint32_t time;
    int16_t warp, lane;
    bool operator==(const Stamp&) const = default;
  };
  struct History {
    Stamp write, read;
    bool operator==(const History&) const = default;
  };
  static constexpr int16_t kSeveral = -1;
  static constexpr uint32_t kInFlight = UINT32_MAX;
  static constexpr size_t kPage = 4096;

  bool happened_before(const Stamp& earlier, const Stamp& now) const;
  History after(History history, Space space, Use use, const Stamp& now) const;
  void check_races(History* bytes, const Request& request, int lane);
  History* global_history(uint64_t address);
  void count_sectors(const Request& request);
  void count_bank_conflicts(const Request& request);

  const Allocations& allocations_;
  Mode mode_;
  std::vector<char> parameters_, shared_;
  size_t static_shared_bytes_;

  uint32_t clock_ = 0, block_started_ = 0, block_synchronised_ = 0;
  std::array<uint32_t, 32> warp_synchronised_ = {};
  std::vector<History> shared_history_;
  std::unordered_map<uint64_t, std::array<History, kPage>> global_history_;
  std::unordered_set<uint64_t> in_l1_, read_sectors_, written_sectors_;
};

}  // namespace emulator
