// Tasks that share a key add to its gradient in the order of their numbers, so the sums have the
// same bits at any thread count, and no thread needs a copy of them.
//
// Each task publishes the position below which it and all before it are done, and follows the task
// before it by a block. That one was claimed earlier, so it is running or finished.
#pragma once

#include <sched.h>

#include "../../runtime/cpu/work.h"
#include "keys.h"

namespace pk::PK_ISA {

class Turn {
 public:
  // `before` is null for a task that follows none.
  Turn(int32_t* own, const int32_t* before)
      : own_(own), before_(before), free_below_(before ? 0 : kPastAllKeys) {}

  void wait_for(const KeyBlock& block) {
    int32_t highest = 0;
    for (int n = 0; n < block.count; ++n) highest = max(highest, block.position[n]);
    wait_until_free(highest);
  }

  void release_below(int32_t position) const {
    __atomic_store_n(own_, min(position, free_below_), __ATOMIC_RELEASE);
  }

  void finish() {
    wait_until_free(kPastAllKeys - 1);
    release_below(kPastAllKeys);
  }

 private:
  void wait_until_free(int32_t position) {
    if (position < free_below_) return;
    while (position >= (free_below_ = __atomic_load_n(before_, __ATOMIC_ACQUIRE))) sched_yield();
  }

  int32_t* const own_;
  const int32_t* const before_;
  int32_t free_below_;
};

class Turns {
 public:
  Turns(const Attention& a, int64_t task_rows, Arena& arena)
      : most_tasks_(a.q.shape[0] * a.q.shape[1] * a.q.shape[2] / task_rows +
                    sequences_in(a) * a.k.shape[2]),
        done_below_(arena.share<int32_t>(most_tasks_)) {}

  int64_t most_tasks() const { return most_tasks_; }

  void clear() const {
    for (int64_t n = 0; n < most_tasks_; ++n) done_below_[n] = 0;
  }

  Turn of(const Task& task, int64_t number) const {
    const int64_t heads = task.a.k.shape[2];
    const bool shares_with_earlier = has(task.a.indices) ? task.queries.first : prefix_keys(task.a);
    const bool follows = !task.is_first_of_head || (shares_with_earlier && number >= heads);
    return {done_below_ + number, follows ? done_below_ + number - heads : nullptr};
  }

 private:
  const int64_t most_tasks_;
  int32_t* const done_below_;
};

}  // namespace pk::PK_ISA
