// The chip that both routes run on: blocks of one cube and two vector cores, joined by FFTS flags.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

constexpr int kCoresPerBlock = 3;
constexpr int kPipes = 8;
constexpr uint64_t kFftsAddress = 0xff75;

// For each pipe of each core of a block, how many of its instructions are known to have finished.
using Clock = std::array<uint32_t, kCoresPerBlock * kPipes>;
void join(Clock& into, const Clock& other);

struct Place {
  int block;
  // 0 is the cube core.
  int core;
};
Place here();
// What the running core has learnt from signals about a block's instructions.
const Clock& finished_in(int block);
// Adds work to the longest chain of work and signals that ends at this core, and returns its
// length.
int64_t extend_path(int64_t work);

// Ends the launch. The host learns of it as it would of an error from CANN.
[[noreturn]] void fail(const std::string& problem);
constexpr char kTrapped[] = "the kernel trapped";

inline void require(bool holds, const char* problem) {
  if (!holds) fail(problem);
}

void set_ffts_address(uint64_t address);
void raise_ffts_flag(uint64_t message, const Clock& finished);
Clock await_ffts_flag(int flag);
// The scalar cache's flush of a word that blocks signal through. It publishes a store to that word,
// or else brings in the last one published.
Clock flush_counter(int64_t* address, const Clock& finished);

// Returns what went wrong, or nothing.
std::string run_blocks(int blocks, const std::function<void()>& cube,
                       const std::function<void()>& vector);

// Each route defines these.
void start_launch(int blocks);
void start_core();
void finish_core();

// Which of the faults that a test planted in the kernels' source is switched on.
extern int planted_fault;
// 2, or 1 where the compiler has made a kernel without cube code a launch of vector cores alone.
extern int vectors_per_block;

// What a kernel on another stream does to a launch.
struct Contention {
  // The AI cores that it holds until the launch is over, as it would if it waited for the launch's.
  int held_blocks = 0;
  // Unless this is zero, blocks start in any order and at any time, and counters change late.
  uint32_t seed = 0;
};
extern Contention contention;

}  // namespace emulator
