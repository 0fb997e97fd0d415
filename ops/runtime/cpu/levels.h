// The instruction set levels in this library, and which of them the machine runs.
#pragma once

#include "../abi.h"
// From build.cmake. PK_CPU_LEVELS(X, ...) is X(isa, ...) for each level that it builds.
#include <built_levels.h>

namespace pk::cpu {

#define PK_COUNT_LEVEL(...) +1
constexpr int kBuiltLevels = PK_CPU_LEVELS(PK_COUNT_LEVEL, );

struct Level {
  const char* name;
  int index;  // in PK_CPU_LEVELS
  bool (*runs)();
};

// The level that the context names, or else PREFILLKIT_CPU_ISA's, or else the best that runs.
const Level& level_for(const pk_context& context);

// The best that runs of the others, for an operator that has no kernel at the amx level.
const Level& level_without_tiles();

}  // namespace pk::cpu
