// A fake of CANN's runtime and of bisheng's launches, and lets the tests set up the chip.
#include <acl/acl.h>

#include <utility>

#include "machine.h"
#include "ops/composite/ascend/launch.h"
#include "ops/conv1d_qkv/ascend/launch.h"
#include "ops/gated_delta/ascend/launch.h"
#include "ops/gated_norm/ascend/launch.h"

namespace {

// CANN's code for an exception on an AI core.
constexpr aclError kCoreException = 507015;

std::string chip_name;
int ai_cores;
int64_t launches;
void* last_stream;
aclError last_error;
std::string last_message;
std::function<void()> last_launch;

void launch(int blocks, const std::function<void()>& cube, const std::function<void()>& vector) {
  ++launches;
  last_message = emulator::run_blocks(blocks, cube, vector);
  if (!last_message.empty()) last_error = kCoreException;
}

}  // namespace

aclError aclrtGetDevice(int32_t* device) {
  *device = 0;
  return ACL_SUCCESS;
}

aclError aclrtGetDeviceInfo(uint32_t, aclrtDevAttr, int64_t* value) {
  *value = ai_cores;
  return ACL_SUCCESS;
}

aclError aclrtGetHardwareSyncAddr(void** address) {
  *address = reinterpret_cast<void*>(emulator::kFftsAddress);
  return ACL_SUCCESS;
}

const char* aclrtGetSocName() { return chip_name.c_str(); }
aclError aclrtPeekAtLastError(aclrtLastErrLevel) { return last_error; }
aclError aclrtGetLastError(aclrtLastErrLevel) { return std::exchange(last_error, ACL_SUCCESS); }
const char* aclGetRecentErrMsg() { return last_message.c_str(); }

// build.py compiles each real device.cpp for each kind of core, with these prefixes on its names.
#define DEFINE_LAUNCH(name, Plan)                                                                 \
  void cube_##name(const Plan&, void*);                                                           \
  void vector_##name(const Plan&, void*);                                                         \
  void name(const Plan& plan, void* stream) {                                                     \
    last_stream = stream;                                                                         \
    last_launch = [=] {                                                                           \
      launch(                                                                                     \
          plan.blocks, [&] { cube_##name(plan, stream); }, [&] { vector_##name(plan, stream); }); \
    };                                                                                            \
    last_launch();                                                                                \
  }

namespace pk::ascend {
DEFINE_LAUNCH(launch_convolution, ConvPlan)
DEFINE_LAUNCH(launch_chunked_delta, DeltaPlan)
DEFINE_LAUNCH(launch_delta_update, DeltaPlan)
DEFINE_LAUNCH(launch_gated_norm, NormPlan)
DEFINE_LAUNCH(launch_slot_moves, MovePlan)
}  // namespace pk::ascend

PK_API void pk_emulator_configure(const char* name, int32_t blocks, int32_t fault) {
  chip_name = name;
  ai_cores = blocks;
  emulator::planted_fault = fault;
}

PK_API void pk_emulator_set_vectors_per_block(int32_t count) {
  emulator::vectors_per_block = count;
}

PK_API void pk_emulator_contend(int32_t held_blocks, uint32_t seed) {
  emulator::contention = {held_blocks, seed};
}

// Runs the last launch again with the same arguments, as a graph does. Returns what went wrong.
PK_API const char* pk_emulator_replay() {
  last_launch();
  last_error = ACL_SUCCESS;
  return last_message.c_str();
}

PK_API int64_t pk_emulator_launches() { return launches; }

PK_API void* pk_emulator_last_stream() { return last_stream; }

// Tiles a convolution, and reports each task. Returns the bytes of UB that a core needs.
PK_API int32_t pk_emulator_conv_tasks(const pk::ascend::ConvShape* shape, int32_t ub_bytes,
                                      int32_t cores,
                                      void (*report)(int64_t core, int64_t span,
                                                     const pk::ascend::ConvTask*)) {
  const pk::ascend::ConvTiling tiling = pk::ascend::tile_convolution(*shape, ub_bytes, cores);
  pk::ascend::ConvTask task;
  for (int core = 0; core < cores; ++core) {
    for (int n = 0; tiling.task(core, n, task); ++n) report(core, tiling.span, &task);
  }
  return pk::ascend::ConvBuffers{static_cast<int>(tiling.span)}.arena.used;
}
