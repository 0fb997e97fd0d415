// Flags and barriers, as vector clocks. Instructions run at once, in program order; the clocks say
// which of them the chip would also have kept in that order.
#include <map>
#include <tuple>

#include "memory.h"

namespace emulator {
namespace {

constexpr int kEvents = 8;

struct Pipes {
  uint32_t issued[kPipes]{};
  Clock finished[kPipes]{};
  std::map<std::tuple<pipe_t, pipe_t, event_t>, Clock> flags;
};

thread_local Pipes pipes;

void require_pipe(pipe_t pipe) {
  const bool on_vector = pipe == PIPE_V || pipe == PIPE_MTE3;
  const bool on_cube = pipe == PIPE_M || pipe == PIPE_MTE1 || pipe == PIPE_FIX;
  require(here().core == 0 ? !on_vector : !on_cube, "this kind of core lacks that pipe");
}

// What is known once a pipe has drained.
Clock drained(pipe_t pipe) {
  require_pipe(pipe);
  Clock clock = pipes.finished[pipe];
  clock[here().core * kPipes + pipe] = pipes.issued[pipe];
  return clock;
}

// The scalar pipe issues every instruction, so when it waits, all pipes do.
void stall_core(const Clock& until) {
  for (Clock& clock : pipes.finished) join(clock, until);
}

}  // namespace

const char* pipe_name(int pipe) {
  const char* names[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};
  return names[pipe];
}

Instruction issue(pipe_t pipe) {
  require_pipe(pipe);
  if (pipe == PIPE_S) pipes.finished[pipe] = drained(pipe);
  return {pipe, ++pipes.issued[pipe], &pipes.finished[pipe]};
}

void start_launch(int blocks) { reset_global_memory(blocks); }

void start_core() { reset_buffers(); }

void finish_core() {
  release_buffers();
  require(pipes.flags.empty(), "a pipe flag is left set for the next kernel");
}

}  // namespace emulator

using namespace emulator;

void set_flag(pipe_t from, pipe_t to, event_t event) {
  require_pipe(to);
  require(from != to && event < kEvents, "there is no such pipe flag");
  const bool was_clear = pipes.flags.try_emplace({from, to, event}, drained(from)).second;
  require(was_clear, "a pipe flag is set twice");
}

void wait_flag(pipe_t from, pipe_t to, event_t event) {
  const auto flag = pipes.flags.extract({from, to, event});
  require(!flag.empty(), "deadlock: a pipe waits for a flag that is not set");
  if (to == PIPE_S) {
    stall_core(flag.mapped());
  } else {
    join(pipes.finished[to], flag.mapped());
  }
}

void pipe_barrier(pipe_t pipe) {
  if (pipe != PIPE_ALL) {
    pipes.finished[pipe] = drained(pipe);
    return;
  }
  for (int each = 0; each < PIPE_ALL; ++each) {
    if (pipes.issued[each] > 0) stall_core(drained(static_cast<pipe_t>(each)));
  }
}

void ffts_cross_core_sync(pipe_t pipe, uint64_t message) {
  raise_ffts_flag(message, drained(pipe));
}

void wait_flag_dev(int flag) { stall_core(await_ffts_flag(flag)); }

void dcci(void* address, int lines) {
  require(lines == SINGLE_CACHE_LINE, "only the flush of one line is modelled");
  touch_counter(address);
  stall_core(flush_counter(static_cast<int64_t*>(address), drained(PIPE_S)));
}
