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

// Ends the launch. The host learns of it as it would of an error from CANN.
[[noreturn]] void fail(const std::string& problem);

inline void require(bool holds, const char* problem) {
  if (!holds) fail(problem);
}

void set_ffts_address(uint64_t address);
void raise_ffts_flag(uint64_t message, const Clock& finished);
Clock await_ffts_flag(int flag);

// Returns what went wrong, or nothing.
std::string run_blocks(int blocks, const std::function<void()>& cube,
                       const std::function<void()>& vector);

// Each route defines these.
void start_launch(int blocks);
void start_core();
void finish_core();

// Which of the faults that a test planted in the kernels' source is switched on.
extern int planted_fault;

}  // namespace emulator
