#include "chip.h"

#include <acl/acl.h>

#include <atomic>
#include <cctype>
#include <random>

namespace pk::ascend {
namespace {

void check(int32_t status, const char* step) {
  if (status == ACL_SUCCESS) return;
  const char* detail = aclGetRecentErrMsg();
  throw Error{PK_RUNTIME_ERROR, std::string(step) + " failed with CANN error " +
                                    std::to_string(status) + ": " + (detail ? detail : "")};
}

// A2 is Ascend910B1 and so on, A3 is Ascend910_93xx. Plain Ascend910B is a first-generation chip.
bool is_a2_or_a3(const std::string& name) {
  const std::string a2 = "Ascend910B", a3 = "Ascend910_93";
  return name.rfind(a3, 0) == 0 || (name.rfind(a2, 0) == 0 && std::isdigit(name[a2.size()]));
}

}  // namespace

int available_blocks(const pk_context& context) {
  int32_t current = 0;
  check(aclrtGetDevice(&current), "aclrtGetDevice");
  if (current != context.device) {
    throw Error{PK_INVALID_ARGUMENT, "the context names device " + std::to_string(context.device) +
                                         ", expected this thread's current device, " +
                                         std::to_string(current)};
  }
  const char* reported = aclrtGetSocName();
  const std::string name = reported ? reported : "unknown";
  refuse_unless(
      is_a2_or_a3(name),
      "this chip is " + name + ", expected Atlas A2 (Ascend910B1 to B4) or A3 (Ascend910_93)");
  int64_t cores = 0;
  check(aclrtGetDeviceInfo(current, ACL_DEV_ATTR_AICORE_CORE_NUM, &cores), "aclrtGetDeviceInfo");
  return static_cast<int>(cores);
}

uint64_t ffts_address() {
  void* address = nullptr;
  check(aclrtGetHardwareSyncAddr(&address), "aclrtGetHardwareSyncAddr");
  return reinterpret_cast<uint64_t>(address);
}

int64_t fresh_ticket() {
  // Random, since another process or another copy of this library may have had the memory.
  static std::atomic<int64_t> next = [] {
    std::random_device source;
    return std::uniform_int_distribution<int64_t>(int64_t{1} << 61, int64_t{1} << 62)(source);
  }();
  return next += 2;
}

void checked_launch(const std::function<void()>& launch) {
  // A launch returns nothing. An error that the thread held already is its caller's to collect.
  const aclError earlier = aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL);
  launch();
  const aclError status = aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL);
  if (status != earlier) check(aclrtGetLastError(ACL_RT_THREAD_LEVEL), "the launch");
}

}  // namespace pk::ascend
