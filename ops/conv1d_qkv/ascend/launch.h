// The launch, which device.cpp defines.
#pragma once

#include "tiling.h"

namespace pk::ascend {

void launch_convolution(const ConvPlan& plan, void* stream);

}  // namespace pk::ascend
