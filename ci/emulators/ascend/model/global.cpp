// Global memory: the tensors that a launch may touch, races on them, and each core's traffic.
#include <algorithm>
#include <map>
#include <vector>

#include "memory.h"
#include "ops/runtime/abi.h"

namespace emulator {
namespace {

struct Region {
  enum Role : int64_t { kInput, kOutput, kWorkspace };
  uintptr_t begin;
  uintptr_t end;
  Role role;
};

struct Counters {
  int64_t tensor_bytes;
  int64_t workspace_bytes;
  int64_t work;
  int64_t path;
};

struct Use {
  int block;
  int clock_entry;
  uint32_t number;
  Access access;
};

std::vector<Region> regions;
std::vector<Counters> counters;
bool checks_races;
// From each key up to the next: the last write, and the reads since.
std::map<uintptr_t, std::vector<Use>> uses;
// The last kernel may have left its stores atomic.
thread_local bool stores_are_plain;

Counters& own_counters() { return counters[here().block * kCoresPerBlock + here().core]; }

Region::Role role_of(Access access, uintptr_t begin, uintptr_t end) {
  const auto region = std::find_if(regions.begin(), regions.end(), [&](const Region& each) {
    return each.begin <= begin && end <= each.end &&
           (access == kRead || each.role != Region::kInput);
  });
  require(region != regions.end(), access == kWrite ? "a store lies outside the call's outputs"
                                                    : "a load lies outside the call's tensors");
  return region->role;
}

auto split_at(uintptr_t address) {
  const auto after = uses.upper_bound(address);
  return uses.try_emplace(after, address, std::prev(after)->second);
}

void record(const Instruction& by, Access access, uintptr_t begin, uintptr_t end) {
  const Use use{here().block, here().core * kPipes + by.pipe, by.number, access};
  const auto is_same_pipe = [&](const Use& other) {
    return other.block == use.block && other.clock_entry == use.clock_entry;
  };
  const auto last = split_at(end);
  for (auto span = split_at(begin); span != last; ++span) {
    std::vector<Use>& earlier = span->second;
    for (const Use& other : earlier) {
      if (access == kRead && other.access == kRead) continue;
      const Clock& finished = other.block == use.block ? *by.after : finished_in(other.block);
      if (other.number <= finished[other.clock_entry]) continue;
      fail(std::string("race in global memory: ") + pipe_name(by.pipe) +
           (access == kWrite ? " writes" : " reads") + " what " +
           pipe_name(other.clock_entry % kPipes) + " of core " +
           std::to_string(other.clock_entry / kPipes) + " in block " + std::to_string(other.block) +
           (other.access == kWrite ? " writes" : " reads"));
    }
    std::erase_if(earlier, [&](const Use& other) {
      return access == kWrite || (other.access == kRead && is_same_pipe(other));
    });
    earlier.push_back(use);
  }
}

}  // namespace

bool only_counts = false;

void reset_global_memory(int blocks) {
  counters.assign(blocks * kCoresPerBlock, {});
  uses = {{0, {}}};
}

void touch_global(const Instruction& by, Access access, const void* first, size_t bytes) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(first), end = begin + bytes;
  const Region::Role role = role_of(access, begin, end);
  require(access == kRead || stores_are_plain, "the atomic mode is not reset");
  // However little is asked for, whole 32-byte sectors move.
  const int64_t moved = ((end - 1) / kBlockBytes - begin / kBlockBytes + 1) * kBlockBytes;
  Counters& own = own_counters();
  (role == Region::kWorkspace ? own.workspace_bytes : own.tensor_bytes) += moved;
  if (checks_races && !only_counts && role != Region::kInput) record(by, access, begin, end);
}

// How often a core polls depends on timing, so a counter's bytes are not counted.
void touch_counter(const void* address) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(address);
  require(role_of(kWrite, begin, begin + sizeof(int64_t)) == Region::kWorkspace,
          "a counter lies outside the workspace");
}

void count_work(int64_t amount) {
  own_counters().work += amount;
  own_counters().path = extend_path(amount);
}

PK_API void pk_model_allow(const Region* first, int32_t count, int32_t with_race_checks) {
  regions.assign(first, first + count);
  checks_races = with_race_checks;
}

PK_API void pk_model_only_count(int32_t enabled) { only_counts = enabled; }

// Of the last launch: for each block, its cube core and then its vector cores.
PK_API const Counters* pk_model_counters() { return counters.data(); }

}  // namespace emulator

void set_atomic_none() { emulator::stores_are_plain = true; }
