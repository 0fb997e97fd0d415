// Runs a grid: blocks one after another, and each block's warps in turn from barrier to barrier.
#include <algorithm>
#include <numeric>

#include "machine.h"

namespace emulator {
namespace {

// Far more than any test needs of one warp between two barriers.
constexpr uint64_t kMostSteps = 50'000'000;

// Keeps paths in program order, and joins those that have met. Running the earliest first then lets
// the two sides of a branch rejoin.
void add_path(std::vector<Path>& paths, Path path) {
  if (!path.lanes) return;
  const auto place = std::ranges::lower_bound(paths, path.position, {}, &Path::position);
  if (place != paths.end() && place->position == path.position) {
    place->lanes |= path.lanes;
  } else {
    paths.insert(place, path);
  }
}

Mask guarded_lanes(const Warp& warp, const Instruction& instruction, Mask lanes) {
  if (instruction.guard < 0) return lanes;
  Mask set = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    set |= Mask(warp.registers[instruction.guard][lane] & 1) << lane;
  }
  return lanes & (instruction.guard_wanted ? set : ~set);
}

bool needs_whole_warp(const Instruction& instruction) {
  const Flow flow = instruction.operation.flow;
  return flow == Flow::kWholeWarp || flow == Flow::kBarrier;
}

// Returns the barrier that the warp stopped at, or null once all of its lanes have exited.
const Instruction* run_warp(const Kernel& kernel, Warp& warp, uint64_t& steps) {
  const Instruction* current = nullptr;
  try {
    for (const uint64_t limit = steps + kMostSteps; !warp.paths.empty(); ++steps) {
      const auto runnable = std::ranges::find_if(warp.paths, [&](const Path& path) {
        current = &kernel.code.at(path.position);
        return path.lanes == kAllLanes || !needs_whole_warp(*current);
      });
      if (runnable == warp.paths.end()) throw Fault("only part of the warp arrives");
      if (steps == limit) throw Fault("the warp does not finish");
      Path path = {runnable->position + 1, runnable->lanes};
      warp.paths.erase(runnable);
      warp.active = guarded_lanes(warp, *current, path.lanes);
      if (needs_whole_warp(*current) && warp.active && warp.active != kAllLanes) {
        throw Fault("only part of the warp arrives");
      }

      const Operation& operation = current->operation;
      if (operation.flow == Flow::kBranch) add_path(warp.paths, {current->target, warp.active});
      if (operation.flow == Flow::kBranch || operation.flow == Flow::kExit) {
        path.lanes &= ~warp.active;
      }
      if (operation.execute && warp.active) operation.execute(warp, *current);
      add_path(warp.paths, path);
      if (operation.flow == Flow::kBarrier && warp.active) return current;
    }
    return nullptr;
  } catch (const Fault& fault) {
    throw Fault(fault.what() + (", at `" + current->text + "` in warp ") +
                std::to_string(warp.index));
  }
}

void run_block(const Kernel& kernel, std::vector<Warp>& warps, Memory& memory, uint64_t& steps) {
  memory.start_block();
  while (true) {
    const Instruction* barrier = run_warp(kernel, warps[0], steps);
    for (size_t w = 1; w < warps.size(); ++w) {
      if (run_warp(kernel, warps[w], steps) != barrier) {
        throw Fault("the warps do not all reach the same barrier");
      }
    }
    if (!barrier) return;
    memory.synchronise_block();
  }
}

}  // namespace

uint64_t run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, Memory& memory) {
  if (threads % kLanes) throw Fault("blocks of part of a warp are not emulated");
  std::vector<Warp> warps(threads / kLanes);
  for (size_t w = 0; w < warps.size(); ++w) {
    Warp& warp = warps[w];
    warp.index = w;
    warp.memory = &memory;
    warp.registers.resize(kernel.registers);
    for (const auto& [value, number] : kernel.constants) warp.registers[number].fill(value);
    warp.registers[kBlockThreads].fill(threads);
    warp.registers[kGridBlocks].fill(blocks);
    std::iota(warp.registers[kThreadIndex].begin(), warp.registers[kThreadIndex].end(), w * kLanes);
  }
  uint64_t steps = 0;
  for (unsigned block = 0; block < blocks; ++block) {
    for (Warp& warp : warps) {
      warp.registers[kBlockIndex].fill(block);
      warp.paths = {{0, kAllLanes}};
      warp.operands_in_use.assign(1, {});
      for (LaneCopies& copies : warp.copies) copies.open.clear(), copies.committed.clear();
    }
    try {
      run_block(kernel, warps, memory, steps);
    } catch (const Fault& fault) {
      throw Fault(fault.what() + (" of block " + std::to_string(block) + " of " + kernel.name));
    }
  }
  return steps;
}

}  // namespace emulator
