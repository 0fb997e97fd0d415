// What the host tells the kernel that moves slots, and its launch, which device.cpp defines.
#pragma once

#include "../../runtime/ascend/layout.h"
#include "../abi.h"

namespace pk::ascend {

// UB holds a piece of every slot that moves.
constexpr int kMostMoves = 4096;

struct MovePlan {
  pk_move_slots_args args;
  uint32_t blocks;
  // Whether the source is another pool.
  uint32_t apart;
};

void launch_slot_moves(const MovePlan& plan, void* stream);

}  // namespace pk::ascend
