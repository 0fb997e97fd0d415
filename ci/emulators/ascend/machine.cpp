// Cores are threads, because Huawei's simulator keeps its buffers per thread. Only one runs at a
// time, and a block runs until all its cores wait, so every run takes the same course. Time passes
// only when every core waits, in ticks.
#include "machine.h"

#include <semaphore.h>

#include <algorithm>
#include <csetjmp>
#include <list>
#include <map>
#include <random>
#include <thread>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr int kFlags = 16;
// The hardware counts each flag in four bits.
constexpr size_t kMostPending = 15;
constexpr uint64_t kAcrossBlocks = 0x01, kWithinBlock = 0x21;
constexpr int kPollsPerTick = 64;
// Under contention, in ticks. The first is on both sides of a roll call's patience.
constexpr int kLatestStart = 24, kLatestStore = 3;
// A launch in which nothing changes for this many ticks is taken to hang.
constexpr int kLongestWait = 100;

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

// What a core knows to lie behind it. Every signal hands that on.
struct Past {
  std::vector<Clock> by_block;
  int64_t path = 0;

  void learn(const Past& other) {
    by_block.resize(other.by_block.size());
    for (size_t i = 0; i < by_block.size(); ++i) join(by_block[i], other.by_block[i]);
    path = std::max(path, other.path);
  }
};

struct Core {
  std::thread thread;
  Turn turn;
  // Not an exception, since a failed assert() of the simulator may not throw.
  std::jmp_buf abandon;
  bool finished = false;
  bool knows_ffts = false;
  std::function<bool()> can_go_on;
  Past past;
  // By sender, then by flag. A cube core's own row holds the flags across blocks.
  std::list<Past> pending[kCoresPerBlock][kFlags];
  bool at_barrier = false;
  int barriers_passed = 0;
  std::pair<const int64_t*, int64_t> last_read{};
  int polls_left = 0;
};

struct Counter {
  int64_t value;
  Past past;
  bool cleared;
  int first_user;
  int barriers_before_first_use;
  // No fault in a counter that ends as zero: a roll call's are erased, and not cleared first.
  const char* misuse = nullptr;
};

struct Launch {
  int blocks;
  std::function<void()> cube;
  std::function<void()> vector;
  std::vector<Core> cores = std::vector<Core>(blocks * kCoresPerBlock);
  Turn scheduler{};
  std::string problem{};
  int arrivals = 0;
  Past barrier{};
  std::map<const int64_t*, Counter> counters{};
  std::mt19937 random{contention.seed};
  int tick = 0;
  int last_change = 0;
};

Launch* launch;
thread_local Place place;

Core& core_at(int block, int core) { return launch->cores[block * kCoresPerBlock + core]; }
Core& self() { return core_at(place.block, place.core); }

bool are_peers(int a, int b) { return (a == 0) != (b == 0); }

void run_core(Place where) {
  place = where;
  self().past.by_block.resize(launch->blocks);
  if (setjmp(self().abandon) == 0) {
    start_core();
    (where.core == 0 ? launch->cube : launch->vector)();
    finish_core();
  }
  self().finished = true;
  launch->scheduler.give();
}

void resume(int block, int index) {
  Core& core = core_at(block, index);
  if (core.thread.joinable()) {
    core.turn.give();
  } else {
    core.thread = std::thread(run_core, Place{block, index});
  }
  launch->scheduler.take();
  if (core.finished) core.thread.join();
}

// Gives each core of a block a turn, and returns whether any could use it.
bool step(int block) {
  bool progress = false;
  for (int index = 0; index <= vectors_per_block && launch->problem.empty(); ++index) {
    const Core& core = core_at(block, index);
    if (core.finished || (core.can_go_on && !core.can_go_on())) continue;
    resume(block, index);
    progress = true;
  }
  return progress;
}

bool has_finished(int block) {
  for (int index = 0; index <= vectors_per_block; ++index) {
    if (!core_at(block, index).finished) return false;
  }
  return true;
}

int delay(int most) { return contention.seed ? launch->random() % (most + 1) : 0; }

void schedule() {
  // By the tick at which each may start. A block's three cores start together.
  std::multimap<int, int> waiting;
  for (int block = 0; block < launch->blocks; ++block) waiting.emplace(delay(kLatestStart), block);
  const size_t room = launch->blocks - contention.held_blocks;
  std::vector<int> running;
  while (waiting.size() + running.size() > 0 && launch->problem.empty() &&
         launch->tick - launch->last_change < kLongestWait) {
    while (!waiting.empty() && running.size() < room && waiting.begin()->first <= launch->tick) {
      running.push_back(waiting.extract(waiting.begin()).mapped());
      launch->last_change = launch->tick;
    }
    bool progress = false;
    for (const int block : running) {
      while (step(block)) progress = true;
    }
    std::erase_if(running, has_finished);
    launch->tick += !progress;
  }
  if (!waiting.empty() && running.empty() && launch->problem.empty()) {
    launch->problem = "deadlock: a block never starts";
  }
  // Those that still wait find that their signal never came.
  for (int block = 0; block < launch->blocks; ++block) {
    for (int index = 0; index < kCoresPerBlock; ++index) {
      if (core_at(block, index).thread.joinable()) resume(block, index);
    }
  }
}

// False if the launch ends first.
bool wait_until(const std::function<bool()>& condition) {
  if (!condition()) {
    self().can_go_on = condition;
    launch->scheduler.give();
    self().turn.take();
    self().can_go_on = nullptr;
  }
  return launch->problem.empty() && condition();
}

void publish(int64_t* address, Counter& counter, const Past& past) {
  const int64_t stored = std::exchange(*address, counter.value);
  const int due = launch->tick + delay(kLatestStore);
  require(wait_until([&] { return launch->tick >= due; }), "the launch has ended");
  *address = counter.value = stored;
  counter.past = past;
  launch->last_change = launch->tick;
}

// A core that reads the same value again is polling. It gets a few more reads in each tick.
void poll(const int64_t* address, const Counter& counter) {
  Core& core = self();
  const auto is_news = [&] { return core.last_read != std::pair(address, counter.value); };
  if (!is_news() && core.polls_left-- == 0) {
    const int since = launch->tick;
    const auto goes_on = [&] { return is_news() || launch->tick > since; };
    require(wait_until(goes_on) && launch->tick - launch->last_change < kLongestWait,
            "deadlock: a counter never changes");
    core.polls_left = is_news() ? 0 : kPollsPerTick - 1;
  }
  core.last_read = {address, counter.value};
}

Past past_with(const Clock& finished) {
  Past past = self().past;
  join(past.by_block[place.block], finished);
  return past;
}

void arrive_at_barrier(int flag, const Past& past) {
  require(place.core == 0 && !self().at_barrier,
          "only one flag at a time between all cube cores is modelled");
  self().at_barrier = true;
  launch->barrier.learn(past);
  if (++launch->arrivals % launch->blocks != 0) return;
  for (int block = 0; block < launch->blocks; ++block) {
    core_at(block, 0).pending[0][flag].push_back(launch->barrier);
  }
}

void receive(std::list<Past>& pending) {
  self().past.learn(pending.front());
  pending.pop_front();
}

bool has_pending_flags(const Core& core) {
  for (const auto& sender : core.pending) {
    for (const auto& flag : sender) {
      if (!flag.empty()) return true;
    }
  }
  return core.at_barrier;
}

}  // namespace

int planted_fault = 0;
int vectors_per_block = 2;
Contention contention;

void join(Clock& into, const Clock& other) {
  for (size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], other[i]);
}

Place here() { return place; }
const Clock& finished_in(int block) { return self().past.by_block[block]; }
int64_t extend_path(int64_t work) { return self().past.path += work; }

void fail(const std::string& problem) {
  if (launch->problem.empty()) {
    const char* names[] = {"the cube core", "vector core 0", "vector core 1"};
    launch->problem =
        problem + ", on " + names[place.core] + " of block " + std::to_string(place.block);
  }
  std::longjmp(self().abandon, 1);
}

void set_ffts_address(uint64_t address) { self().knows_ffts = address == kFftsAddress; }

void raise_ffts_flag(uint64_t message, const Clock& finished) {
  require(self().knows_ffts, "the FFTS address is not set");
  const uint64_t mode = message & ~0xf00, flag = message >> 8;
  if (mode == kAcrossBlocks) return arrive_at_barrier(flag, past_with(finished));
  require(mode == kWithinBlock, "that kind of FFTS flag is not modelled");
  for (int peer = 0; peer < kCoresPerBlock; ++peer) {
    if (!are_peers(place.core, peer)) continue;
    std::list<Past>& pending = core_at(place.block, peer).pending[place.core][flag];
    require(pending.size() < kMostPending, "an FFTS flag's counter overflows");
    pending.push_back(past_with(finished));
  }
}

Clock await_ffts_flag(int flag) {
  Core& core = self();
  const auto from = [&](int sender) { return !core.pending[sender][flag].empty(); };
  if (!wait_until([&] { return from(0) || (from(1) && from(2)); })) {
    fail("deadlock: FFTS flag " + std::to_string(flag) + " never comes");
  }
  if (!from(0)) {
    receive(core.pending[1][flag]);
    receive(core.pending[2][flag]);
  } else {
    receive(core.pending[0][flag]);
    core.barriers_passed += core.at_barrier;
    core.at_barrier = false;
  }
  return finished_in(place.block);
}

Clock flush_counter(int64_t* address, const Clock& finished) {
  Core& core = self();
  const auto found = launch->counters.find(address);
  if (found == launch->counters.end()) {
    launch->counters[address] = {*address, past_with(finished), *address == 0, place.block,
                                 core.barriers_passed};
    return finished;
  }
  Counter& counter = found->second;
  if (counter.first_user != place.block) {
    if (!counter.cleared) {
      counter.misuse = "a counter is used before it is cleared, and is left set";
    } else if (counter.barriers_before_first_use >= core.barriers_passed) {
      counter.misuse = "a counter is used while another block may still clear it";
    }
  }
  if (*address != counter.value) {
    publish(address, counter, past_with(finished));
    core.last_read = {};
    return finished;
  }
  poll(address, counter);
  core.past.learn(counter.past);
  return finished_in(place.block);
}

std::string run_blocks(int blocks, const std::function<void()>& cube,
                       const std::function<void()>& vector) {
  Launch current{blocks, cube, vector};
  launch = &current;
  start_launch(blocks);
  schedule();
  if (!current.problem.empty()) return current.problem;
  if (std::ranges::any_of(current.cores, has_pending_flags)) {
    return "an FFTS flag is left raised for the next kernel";
  }
  for (const auto& [address, counter] : current.counters) {
    if (counter.misuse && counter.value != 0) return counter.misuse;
  }
  return "";
}

}  // namespace emulator
