// Bounds, alignment, races and traffic.
//
// Races are found by bookkeeping, not by luck of scheduling: each byte remembers its last write and
// its reads since, and an access must be ordered after those by a barrier or by being the same
// thread. Nothing orders two blocks.
#include <algorithm>
#include <cstring>
#include <sstream>

#include "machine.h"

namespace emulator {
namespace {

constexpr int kSectorBytes = 32;
constexpr int kBanks = 32, kBankBytes = 4;

bool covers(const std::vector<Range>& ranges, uint64_t address, int bytes) {
  const auto next = std::ranges::upper_bound(ranges, address, {}, &Range::end);
  return next != ranges.end() && next->begin <= address && bytes <= next->end - address;
}

bool reads(Use use) { return use == Use::kRead || use == Use::kReadPastL1; }

[[noreturn]] void refuse(const std::string& problem, const Request& request, int lane) {
  const char* spaces[] = {"parameter", "shared", "global"};
  std::ostringstream message;
  message << problem << ": lane " << lane << (reads(request.use) ? " reads " : " writes ")
          << request.bytes << " bytes of " << spaces[int(request.space)] << " memory at 0x"
          << std::hex << request.addresses[lane];
  throw Fault(message.str());
}

}  // namespace

Memory::Memory(const Allocations& allocations, Mode mode, std::vector<char> parameters,
               size_t static_shared_bytes, size_t dynamic_shared_bytes)
    : allocations_(allocations),
      mode_(mode),
      parameters_(std::move(parameters)),
      shared_(dynamic_shared_bytes ? kDynamicSharedBase + dynamic_shared_bytes
                                   : static_shared_bytes),
      static_shared_bytes_(static_shared_bytes),
      shared_history_(shared_.size()) {}

void Memory::start_block() {
  block_started_ = block_synchronised_ = ++clock_;
  in_l1_.clear();
}

std::array<char*, kLanes> Memory::access(const Request& request) {
  std::array<char*, kLanes> pointers;
  const bool racing = mode_ == Mode::kCheckRaces || mode_ == Mode::kCheckRacesButCopies;
  for_lanes(request.lanes, [&](int lane) {
    const uint64_t address = request.addresses[lane];
    const auto within = [&](uint64_t begin, uint64_t end) {
      return address >= begin && address < end && request.bytes <= end - address;
    };
    if (address & (request.bytes - 1)) refuse("misaligned", request, lane);
    if (request.space == Space::kParameter) {
      if (!within(0, parameters_.size())) refuse("out of bounds", request, lane);
      pointers[lane] = &parameters_[address];
    } else if (request.space == Space::kShared) {
      if (!within(0, static_shared_bytes_) && !within(kDynamicSharedBase, shared_.size())) {
        refuse("out of bounds", request, lane);
      }
      if (racing) check_races(&shared_history_[address], request, lane);
      pointers[lane] = &shared_[address];
    } else {
      if (covers(allocations_.writable, address, request.bytes)) {
        if (racing) check_races(global_history(address), request, lane);
      } else if (!reads(request.use) || !covers(allocations_.readable, address, request.bytes)) {
        refuse("out of bounds", request, lane);
      }
      pointers[lane] = reinterpret_cast<char*>(address);
    }
    if (request.written) std::memcpy(pointers[lane], &request.written[lane], request.bytes);
  });
  if (mode_ == Mode::kCountTraffic && request.use != Use::kFinishAsyncWrite) {
    if (request.space == Space::kGlobal) count_sectors(request);
    if (request.space == Space::kShared) count_bank_conflicts(request);
  }
  return pointers;
}

Memory::History* Memory::global_history(uint64_t address) {
  return &global_history_[address / kPage][address % kPage];
}

bool Memory::happened_before(const Stamp& earlier, const Stamp& now) const {
  if (earlier.time < block_started_) return earlier.time == 0;
  if (earlier.time < block_synchronised_) return true;
  return earlier.warp == now.warp &&
         (earlier.lane == now.lane || earlier.time < warp_synchronised_[now.warp]);
}

Memory::History Memory::after(History history, Space space, Use use, const Stamp& now) const {
  if (use == Use::kFinishAsyncWrite) return {now, {}};
  if (space == Space::kShared && history.write.time < block_started_) {
    if (reads(use)) throw Fault("uninitialised");
    history = {};
  }
  if (history.write.time == kInFlight) throw Fault("a cp.async to here has not been waited for");
  const bool after_reads = happened_before(history.read, now);
  if (!happened_before(history.write, now)) {
    if (use != Use::kWriteCopy || !after_reads) throw Fault("race with another thread's write");
    return {{now.time, history.write.warp == now.warp ? now.warp : kSeveral, kSeveral}, {}};
  }
  if (!reads(use)) {
    if (!after_reads) throw Fault("race with another thread's read");
    return {use == Use::kStartAsyncWrite ? Stamp{kInFlight} : now, {}};
  }
  if (after_reads) return {history.write, now};
  // Another block's read stays on record, because it races with any later write.
  if (history.read.time < block_started_) return history;
  return {history.write, {now.time, history.read.warp == now.warp ? now.warp : kSeveral, kSeveral}};
}

void Memory::check_races(History* bytes, const Request& request, int lane) try {
  const Stamp now = {clock_, int16_t(request.warp), int16_t(lane)};
  const bool is_copy =
      mode_ == Mode::kCheckRacesButCopies && request.space == Space::kShared && request.written &&
      !std::memcmp(&shared_[request.addresses[lane]], &request.written[lane], request.bytes);
  const Use use = is_copy ? Use::kWriteCopy : request.use;
  // Neighbouring bytes nearly always have one history, which is then judged once.
  for (int i = 0; i < request.bytes;) {
    const History before = bytes[i], next = after(before, request.space, use, now);
    while (i < request.bytes && bytes[i] == before) bytes[i++] = next;
  }
} catch (const Fault& fault) {
  refuse(fault.what(), request, lane);
}

void Memory::count_sectors(const Request& request) {
  std::vector<uint64_t> sectors;
  for_lanes(request.lanes, [&](int lane) {
    const uint64_t sector = request.addresses[lane] / kSectorBytes;
    if (std::ranges::find(sectors, sector) == sectors.end()) sectors.push_back(sector);
  });
  for (const uint64_t sector : sectors) {
    traffic.l2_sectors += request.use != Use::kRead || in_l1_.insert(sector).second;
    traffic.dram_sectors +=
        (reads(request.use) ? read_sectors_ : written_sectors_).insert(sector).second;
  }
}

// A pass serves as many lanes as ask for 128 bytes, if no two want different words of one bank.
void Memory::count_bank_conflicts(const Request& request) {
  const int lanes_per_pass = kBanks * kBankBytes / std::max(request.bytes, kBankBytes);
  for (int first = 0; first < kLanes; first += lanes_per_pass) {
    const Mask lanes = request.lanes & (kAllLanes >> (kLanes - lanes_per_pass) << first);
    if (!lanes) continue;
    // Accesses are aligned, so those that share any bank share their first.
    std::array<uint64_t, kLanes> words;
    std::array<int, kBanks> depth = {};
    auto end = words.begin();
    for_lanes(lanes, [&](int lane) {
      const uint64_t word = request.addresses[lane] / kBankBytes;
      if (std::find(words.begin(), end, word) != end) return;
      *end++ = word;
      ++depth[word % kBanks];
    });
    traffic.bank_conflicts += std::ranges::max(depth) - 1;
  }
}

}  // namespace emulator
