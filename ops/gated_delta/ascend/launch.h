// The launches, which device.cpp defines.
#pragma once

#include "plan.h"

namespace pk::ascend {

void launch_chunked_delta(const DeltaPlan& plan, void* stream);
void launch_delta_update(const DeltaPlan& plan, void* stream);

}  // namespace pk::ascend
