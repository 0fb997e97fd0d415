// The device code that moves slots, which bisheng reads once for each kind of core.
#include <pto/pto-inst.hpp>

#include "launch.h"

#if defined(__DAV_VEC__)
#include "kernel.h"
#endif

__global__ AICORE void MoveSlots([[maybe_unused]] pk::ascend::MovePlan plan) {
#if defined(__DAV_VEC__)
  pk::ascend::SlotMoves(plan).run();
#endif
}

namespace pk::ascend {

void launch_slot_moves(const MovePlan& plan, void* stream) {
  MoveSlots<<<plan.blocks, nullptr, stream>>>(plan);
}

}  // namespace pk::ascend
