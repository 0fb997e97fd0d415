// What cube and vector code share: views of global memory, and synchronisation.
//
// A core's pipes run side by side, and nothing orders them but flags. MTE2 loads from global
// memory, V computes on UB and MTE3 stores from it. MTE1 feeds the cube M, and FIX takes its
// results.
#pragma once

#include <pto/pto-inst.hpp>

#include "layout.h"

namespace pk::ascend {

constexpr int kDynamic = pto::DYNAMIC;

template <class T>
using GmRows = pto::GlobalTensor<T, pto::Shape<1, 1, 1, kDynamic, kDynamic>,
                                 pto::Stride<1, 1, 1, kDynamic, 1>>;

template <class T>
AICORE inline GmRows<T> gm_rows(Gm first, int rows, int columns, int64_t stride) {
  return GmRows<T>(reinterpret_cast<__gm__ T*>(first.address), {rows, columns}, {stride});
}

// A core keeps the modes that the last kernel left, such as stores that add. This and its two
// callers reset those that Ascend C's InitSocState() does.
AICORE inline void start_core() {
  set_atomic_none();
  set_mask_norm();
}

// Ends the launch with an AI core exception, which the host gets when it next waits for the stream.
AICORE inline void trap_unless(bool holds) {
  if (!holds) trap();
}

// Whatever pipe To is given from now on waits for all that From was given so far.
template <pipe_t From, pipe_t To>
AICORE inline void order() {
  set_flag(From, To, EVENT_ID0);
  wait_flag(From, To, EVENT_ID0);
}

// Two slots, which Producer fills in turn while Consumer works on the other.
template <pipe_t Producer, pipe_t Consumer>
class DoubleBuffer {
 public:
  AICORE void open() {
    release(0);
    release(1);
  }

  // The next slot to fill, once Consumer has released it.
  AICORE int acquire() {
    newest_ ^= 1;
    wait_flag(Consumer, Producer, event(newest_));
    return newest_;
  }

  AICORE void publish(int slot) { set_flag(Producer, Consumer, event(slot)); }
  AICORE void await(int slot) { wait_flag(Producer, Consumer, event(slot)); }
  AICORE void release(int slot) { set_flag(Consumer, Producer, event(slot)); }

  // A flag left set would mislead the next kernel on this core.
  AICORE void close() {
    acquire();
    acquire();
  }

 private:
  // Event 0 belongs to order().
  AICORE static event_t event(int slot) { return static_cast<event_t>(slot + 1); }

  int newest_ = 1;
};

// Raises an FFTS flag on the block's other kind of core, once Pipe has finished its work so far.
// The cube core sees it when both vector cores have raised it.
template <pipe_t Pipe>
AICORE inline void signal_peer(int flag) {
  constexpr int kWithinBlock = 2;
  ffts_cross_core_sync(Pipe, 1 | kWithinBlock << 4 | flag << 8);
}

// Holds back all of this core's later work.
AICORE inline void await_peer(int flag) { wait_flag_dev(flag); }

// Waits until every cube core of the launch has come this far. roll_call.h says when that is safe.
AICORE inline void meet_all_cubes(int flag) {
  ffts_cross_core_sync(PIPE_FIX, 1 | flag << 8);
  wait_flag_dev(flag);
}

// FFTS has no flag from one block to another, so they signal through counters in global memory.
// The scalar pipe's cache is not coherent: each needs its own line, which is flushed at every use.
AICORE inline volatile __gm__ int64_t* flushed_counter(Gm counter) {
  __asm__ __volatile__("");
  dcci(reinterpret_cast<__gm__ void*>(counter.address), SINGLE_CACHE_LINE);
  __asm__ __volatile__("");
  dsb(DSB_DDR);
  return reinterpret_cast<volatile __gm__ int64_t*>(counter.address);
}

// Does not wait for the other pipes.
AICORE inline void set_counter(Gm counter, int64_t value) {
  *reinterpret_cast<volatile __gm__ int64_t*>(counter.address) = value;
  flushed_counter(counter);
}

AICORE inline int64_t read_counter(Gm counter) { return *flushed_counter(counter); }

// Returns the new value. The block that writes it must be running, so only a fault can keep it back
// for this many polls, which take seconds.
AICORE inline int64_t await_change(Gm counter, int64_t old) {
  constexpr int kMostPolls = 1 << 26;
  int64_t value = read_counter(counter);
  for (int polls = 0; value == old; value = read_counter(counter)) {
    trap_unless(++polls < kMostPolls);
  }
  return value;
}

// For a counter that rises from zero.
AICORE inline void await_counter(Gm counter, int64_t value) {
  for (int64_t seen = 0; seen != value;) seen = await_change(counter, seen);
}

}  // namespace pk::ascend
