// A fake of CANN's runtime, under its real header. The device's memory is the host's, and a
// stream does its work at once. Kernels are launched by ci/emulators/ascend.
#include <acl/acl.h>

#include <cstdlib>
#include <cstring>
#include <string>

extern "C" void pk_emulator_configure(const char* chip, int32_t blocks, int32_t fault);
std::string take_failures();

namespace {

struct Stream {
  int64_t copies = 0;
  bool capturing = false;
};

constexpr int32_t kNoDevice = -1;
constexpr size_t kAlignment = 512;

thread_local int32_t current_device = kNoDevice;

Stream& stream_at(aclrtStream handle) {
  static Stream default_stream;
  return handle ? *static_cast<Stream*>(handle) : default_stream;
}

}  // namespace

aclError aclInit(const char*) {
  pk_emulator_configure("Ascend910B2", 2, 0);
  return ACL_SUCCESS;
}

aclError aclFinalize() { return ACL_SUCCESS; }

aclError aclrtSetDevice(int32_t device) {
  current_device = device;
  return ACL_SUCCESS;
}

aclError aclrtResetDevice(int32_t) { return aclrtSetDevice(kNoDevice); }

aclError aclrtGetDevice(int32_t* device) {
  *device = current_device;
  return current_device == kNoDevice ? ACL_ERROR_RT_CONTEXT_NULL : ACL_SUCCESS;
}

aclError aclrtCreateStream(aclrtStream* stream) {
  *stream = new Stream;
  return ACL_SUCCESS;
}

aclError aclrtDestroyStream(aclrtStream stream) {
  delete static_cast<Stream*>(stream);
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeStream(aclrtStream) { return ACL_SUCCESS; }

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode) {
  stream_at(stream).capturing = true;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status, aclmdlRI*) {
  *status = stream_at(stream).capturing ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE
                                        : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  return ACL_SUCCESS;
}

aclError aclrtMalloc(void** memory, size_t bytes, aclrtMemMallocPolicy) {
  if (bytes == 0 || posix_memalign(memory, kAlignment, bytes) != 0) return ACL_ERROR_INVALID_PARAM;
  // All ones is a NaN in every float type.
  std::memset(*memory, 0xff, bytes);
  return ACL_SUCCESS;
}

aclError aclrtFree(void* memory) {
  std::free(memory);
  return ACL_SUCCESS;
}

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind) {
  if (!to || !from || bytes > room) return ACL_ERROR_INVALID_PARAM;
  std::memcpy(to, from, bytes);
  return ACL_SUCCESS;
}

// Stricter than CANN, where any other kind either waits for the stream or reads `from` later.
aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  if (kind != ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE) return ACL_ERROR_INVALID_PARAM;
  ++stream_at(stream).copies;
  return aclrtMemcpy(to, room, from, bytes, kind);
}

const char* aclGetRecentErrMsg() {
  thread_local std::string message;
  message = take_failures();
  return message.empty() ? nullptr : message.c_str();
}

extern "C" int64_t emulator_copies_on(aclrtStream stream) { return stream_at(stream).copies; }
