// A fake of CANN's libruntime: it loads and runs the programs that bisheng.py embeds.
#include <acl/acl.h>
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <utility>

#include "../../ascend/machine.h"

namespace {

std::string chip;
int32_t cores;
aclError last_error = ACL_SUCCESS;

void* loaded(const char* begin, const char* end) {
  static std::map<const char*, void*> programs;
  void*& program = programs[begin];
  if (program) return program;
  const int file = syscall(SYS_memfd_create, "program", 0);
  if (write(file, begin, end - begin) != end - begin) return nullptr;
  return program = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
}

}  // namespace

extern "C" void pk_emulator_configure(const char* name, int32_t blocks, int32_t) {
  chip = name;
  cores = blocks;
}

extern "C" void rtKernelLaunch(const char* begin, const char* end, const char* name,
                               const void* plan) {
  void* program = loaded(begin, end);
  const auto run = reinterpret_cast<const char* (*)(const void*)>(dlsym(program, name));
  const char* problem = !std::getenv("IS_SIMULATOR_ENV") ? "there is no device"
                        : program && run                 ? run(plan)
                                                         : "the device program does not load";
  if (!*problem) return;
  std::fprintf(stderr, "%s: %s\n", name, problem);
  last_error = ACL_ERROR_RT_AICORE_EXCEPTION;
}

aclError aclrtGetDeviceInfo(uint32_t, aclrtDevAttr, int64_t* value) {
  *value = cores;
  return ACL_SUCCESS;
}

aclError aclrtGetHardwareSyncAddr(void** address) {
  *address = reinterpret_cast<void*>(emulator::kFftsAddress);
  return ACL_SUCCESS;
}

const char* aclrtGetSocName() { return chip.c_str(); }
aclError aclrtPeekAtLastError(aclrtLastErrLevel) { return last_error; }
aclError aclrtGetLastError(aclrtLastErrLevel) { return std::exchange(last_error, ACL_SUCCESS); }
