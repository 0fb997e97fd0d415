// Blocks run one after another. A block's cores are threads, because Huawei's simulator keeps its
// buffers per thread, but only one runs at a time, so every run takes the same course.
#include "machine.h"

#include <semaphore.h>

#include <algorithm>
#include <csetjmp>
#include <deque>
#include <thread>

namespace emulator {
namespace {

constexpr int kFlags = 16;
// The hardware counts each flag in four bits.
constexpr size_t kMostPending = 15;

class Turn {
 public:
  Turn() { sem_init(&semaphore_, 0, 0); }
  void give() { sem_post(&semaphore_); }
  void take() {
    while (sem_wait(&semaphore_) != 0) continue;
  }

 private:
  sem_t semaphore_;
};

struct Core {
  Turn turn;
  // Not an exception, since a failed assert() of the simulator may not throw.
  std::jmp_buf abandon;
  bool finished = false;
  bool knows_ffts = false;
  int awaited = -1;
  // By sender, then by flag.
  std::deque<Clock> pending[kCoresPerBlock][kFlags];
};

struct Block {
  Turn scheduler;
  Core cores[kCoresPerBlock];
  std::string problem;
};

Block* block;
thread_local Place place;

bool are_peers(int a, int b) { return (a == 0) != (b == 0); }

bool can_run(int index) {
  const Core& core = block->cores[index];
  for (int peer = 0; core.awaited >= 0 && peer < kCoresPerBlock; ++peer) {
    if (are_peers(index, peer) && core.pending[peer][core.awaited].empty()) return false;
  }
  return !core.finished;
}

void run_core(Place where, const std::function<void()>& kernel) {
  place = where;
  Core& core = block->cores[where.core];
  core.turn.take();
  if (setjmp(core.abandon) == 0) {
    start_core();
    kernel();
    finish_core();
  }
  core.finished = true;
  block->scheduler.give();
}

void resume(Core& core) {
  core.turn.give();
  block->scheduler.take();
}

void schedule() {
  for (bool progress = true; progress;) {
    progress = false;
    for (int index = 0; index < kCoresPerBlock; ++index) {
      if (!can_run(index)) continue;
      resume(block->cores[index]);
      progress = true;
    }
  }
  // Those that still wait find that their flag never came.
  for (Core& core : block->cores) {
    if (!core.finished) resume(core);
  }
}

bool has_pending_flags(const Core& core) {
  for (const auto& sender : core.pending) {
    for (const auto& flag : sender) {
      if (!flag.empty()) return true;
    }
  }
  return false;
}

}  // namespace

int planted_fault = 0;

void join(Clock& into, const Clock& other) {
  for (size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], other[i]);
}

Place here() { return place; }

void fail(const std::string& problem) {
  if (block->problem.empty()) {
    const char* names[] = {"the cube core", "vector core 0", "vector core 1"};
    block->problem =
        problem + ", on " + names[place.core] + " of block " + std::to_string(place.block);
  }
  std::longjmp(block->cores[place.core].abandon, 1);
}

void set_ffts_address(uint64_t address) {
  block->cores[place.core].knows_ffts = address == kFftsAddress;
}

void raise_ffts_flag(uint64_t message, const Clock& finished) {
  require(block->cores[place.core].knows_ffts, "the FFTS address is not set");
  require((message & ~0xf00) == 0x21, "only FFTS flags within a block are modelled");
  for (int peer = 0; peer < kCoresPerBlock; ++peer) {
    if (!are_peers(place.core, peer)) continue;
    std::deque<Clock>& pending = block->cores[peer].pending[place.core][message >> 8];
    require(pending.size() < kMostPending, "an FFTS flag's counter overflows");
    pending.push_back(finished);
  }
}

Clock await_ffts_flag(int flag) {
  Core& core = block->cores[place.core];
  core.awaited = flag;
  if (!can_run(place.core)) {
    block->scheduler.give();
    core.turn.take();
  }
  if (!can_run(place.core)) fail("deadlock: FFTS flag " + std::to_string(flag) + " never comes");
  core.awaited = -1;
  Clock finished{};
  for (int peer = 0; peer < kCoresPerBlock; ++peer) {
    if (!are_peers(place.core, peer)) continue;
    join(finished, core.pending[peer][flag].front());
    core.pending[peer][flag].pop_front();
  }
  return finished;
}

std::string run_blocks(int blocks, const std::function<void()>& cube,
                       const std::function<void()>& vector) {
  start_launch(blocks);
  for (int index = 0; index < blocks; ++index) {
    Block current;
    block = &current;
    std::thread threads[kCoresPerBlock];
    for (int core = 0; core < kCoresPerBlock; ++core) {
      threads[core] = std::thread(run_core, Place{index, core}, core == 0 ? cube : vector);
    }
    schedule();
    for (std::thread& thread : threads) thread.join();
    if (!current.problem.empty()) return current.problem;
    if (std::any_of(current.cores, current.cores + kCoresPerBlock, has_pending_flags)) {
      return "an FFTS flag is left raised for the next kernel";
    }
  }
  return {};
}

}  // namespace emulator
