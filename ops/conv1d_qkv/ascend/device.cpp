// The convolution's device code, which bisheng reads once for each kind of core.
#include <pto/pto-inst.hpp>

#include "launch.h"

#if defined(__DAV_VEC__)
#include "kernel.h"
#endif

__global__ AICORE void CausalConv1dQkv([[maybe_unused]] pk::ascend::ConvPlan plan) {
#if defined(__DAV_VEC__)
  pk::ascend::Convolution(plan).run();
#endif
}

namespace pk::ascend {

void launch_convolution(const ConvPlan& plan, void* stream) {
  CausalConv1dQkv<<<plan.blocks, nullptr, stream>>>(plan);
}

}  // namespace pk::ascend
