// The interface between the CPU entry points and the kernels, which are compiled once per level.
//
// Kernel code lives in the namespace pk::PK_ISA and calls no inline function from outside it, the
// standard library's included: the linker keeps one copy of those, which could be the AVX-512 one.
#pragma once

#include <stdint.h>

namespace pk {

struct Plan {
  int64_t scratch_bytes;  // for each worker
  int64_t most_workers;   // beyond this, waking a thread costs more than it saves
  int64_t shared_bytes;   // for all workers together
  int64_t phases;         // every worker finishes one before any starts the next
};

// One of `count` workers that share a call. They may run at once or one after another.
struct Worker {
  int64_t index;
  int64_t count;
  char* scratch;
  char* shared;
  int64_t* next_task;  // from 0 in each phase
  int64_t phase;
};

template <class Args>
struct Kernel {
  Plan (*plan)(const Args&);
  void (*work)(const Args&, const Worker&);
  // Decayed values pass through the subnormal range, which is many times slower on some chips.
  bool flush_subnormals;
};

}  // namespace pk
