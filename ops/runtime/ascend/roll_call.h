// Whether a launch's blocks may wait for each other.
//
// Another stream's kernel can hold some of the AI cores, and be waiting for ours. So a block may
// wait without a limit only for a block that it has seen running. The cube cores find that out in
// two rounds, each through a counter of its own:
//
//   1. It says "present", and looks for all the others. If that takes too long, it withdraws.
//   2. It says "ready", and waits until each of the others is ready or has withdrawn.
//
// Only a block that saw them all is ever ready, so all reach the same answer.
//
// The words are made from a ticket that no earlier launch had, so the counters need no clearing.
// Each is erased on the way out, because a captured launch runs again with the same ticket.
#pragma once

#include "core.h"

namespace pk::ascend {

class RollCall {
 public:
  // Block b's counter is `spacing` bytes after block b - 1's.
  AICORE RollCall(Gm first_counter, int64_t spacing, int blocks, int64_t ticket)
      : first_(first_counter),
        spacing_(spacing),
        blocks_(blocks),
        present_(ticket),
        ready_(ticket + 1) {}

  // If true, every cube core has also met the others at `flag`.
  AICORE bool all_are_running(int flag) const {
    const bool together = all_are_present() && all_are_ready();
    // Nobody may erase its answer while another has yet to read it.
    if (together) meet_all_cubes(flag);
    set_counter(counter(get_block_idx()), 0);
    return together;
  }

 private:
  // On a chip that is free, blocks start within a few polls of each other.
  static constexpr int kPatience = 1024;

  AICORE Gm counter(int64_t block) const {
    return {first_.address + block * spacing_, first_.dtype};
  }

  AICORE bool all_are_present() const {
    set_counter(counter(get_block_idx()), present_);
    for (int block = 0, misses = 0; block < blocks_;) {
      const int64_t word = read_counter(counter(block));
      if (word == present_ || word == ready_) {
        ++block;
      } else if (++misses == kPatience) {
        return false;
      }
    }
    return true;
  }

  AICORE bool all_are_ready() const {
    set_counter(counter(get_block_idx()), ready_);
    for (int block = 0; block < blocks_; ++block) {
      if (await_change(counter(block), present_) != ready_) return false;
    }
    return true;
  }

  const Gm first_;
  const int64_t spacing_;
  const int blocks_;
  const int64_t present_;
  const int64_t ready_;
};

}  // namespace pk::ascend
