// The gated delta rule's device code, which bisheng reads once for each kind of core.
#include <pto/pto-inst.hpp>

#include "launch.h"

#if defined(__DAV_VEC__)
#include "chunk_vector.h"
#include "update.h"
#elif defined(__DAV_CUBE__)
#include "chunk_cube.h"
#endif

// Blocks that start together can run relays, which is faster. Where a compiler lacks the qualifier,
// the roll call still keeps them from hanging.
#ifdef __schedmode__
#define PK_START_TOGETHER __schedmode__(1)
#else
#define PK_START_TOGETHER
#endif

template <class T>
PK_START_TOGETHER __global__ AICORE void MegaChunkGdn([[maybe_unused]] pk::ascend::DeltaPlan plan) {
#if defined(__DAV_VEC__)
  pk::ascend::ChunkVector<T>(plan).run();
#elif defined(__DAV_CUBE__)
  pk::ascend::ChunkCube<T>(plan).run();
#endif
}

__global__ AICORE void GatedDeltaUpdate([[maybe_unused]] pk::ascend::DeltaPlan plan) {
#if defined(__DAV_VEC__)
  pk::ascend::DeltaUpdate(plan).run();
#endif
}

namespace pk::ascend {

void launch_chunked_delta(const DeltaPlan& plan, void* stream) {
  if (plan.args.q.dtype == PK_BFLOAT16) {
    MegaChunkGdn<bfloat16_t><<<plan.blocks, nullptr, stream>>>(plan);
  } else {
    MegaChunkGdn<half><<<plan.blocks, nullptr, stream>>>(plan);
  }
}

void launch_delta_update(const DeltaPlan& plan, void* stream) {
  GatedDeltaUpdate<<<plan.blocks, nullptr, stream>>>(plan);
}

}  // namespace pk::ascend
