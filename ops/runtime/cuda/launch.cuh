// Host side of every CUDA call: the device, the stream, and what to say when either fails.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <string>

#include "../entry.h"

namespace pk::cuda {

constexpr int kWarp = 32;
// The widest access that one thread can make.
constexpr int kVectorBytes = 16;

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int value, int64_t divisor) {
  return (value + Int(divisor) - 1) / Int(divisor);
}

// Whether each run along the last of `rank` axes starts on a multiple of kVectorBytes.
inline bool rows_aligned(const pk_tensor& tensor, int rank) {
  const int64_t element_bytes = tensor.dtype == PK_FLOAT32 ? 4 : 2;
  uint64_t bits = reinterpret_cast<uintptr_t>(tensor.data);
  for (int axis = 0; axis < rank - 1; ++axis) {
    if (tensor.shape[axis] > 1) bits |= tensor.stride[axis] * element_bytes;
  }
  return bits % kVectorBytes == 0;
}

inline std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  std::string message = std::string(action) + " failed: " + cudaGetErrorString(status);
  if (status == cudaErrorUnsupportedPtxVersion || status == cudaErrorJitCompilerNotFound) {
    message += ". The driver has to compile the kernels for this GPU: install an NVIDIA driver " +
               ("for CUDA " + version_name(CUDART_VERSION)) + " or later";
  }
  throw Error{PK_RUNTIME_ERROR, message};
}

inline void require_driver() {
  // Kernel parameters past 4 KiB need 12.1. Otherwise any driver of the same major version does.
  constexpr int kOldest = std::max(12010, CUDART_VERSION / 1000 * 1000);
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "reading the driver's version");
  if (driver >= kOldest) return;
  std::string message = driver ? "the NVIDIA driver supports CUDA " + version_name(driver)
                               : std::string("there is no NVIDIA driver");
  message += "; install a driver for CUDA " + version_name(kOldest) + " or later";
  if (driver >= 12010) message += ", or replace this plugin with prefillkit-cu12";
  throw Error{PK_RUNTIME_ERROR, message};
}

// The GPU and stream of one call. Nothing here waits for the device, so graphs can capture it.
class Device {
 public:
  explicit Device(const pk_context& context)
      : index_(int(context.device)), stream_(static_cast<cudaStream_t>(context.stream)) {
    require_driver();
    if (const int major = attribute(cudaDevAttrComputeCapabilityMajor); major < 8) {
      const int minor = attribute(cudaDevAttrComputeCapabilityMinor);
      throw Error{PK_UNSUPPORTED, "GPU " + std::to_string(index_) + " is sm_" +
                                      std::to_string(major * 10 + minor) +
                                      ", and every plugin needs sm_80 (Ampere) or later; "
                                      "use prefillkit.ops.reference on this GPU"};
    }
    check(cudaGetDevice(&previous_), "reading the current device");
    if (previous_ != index_) check(cudaSetDevice(index_), "selecting the device");
  }

  Device(const Device&) = delete;

  ~Device() {
    // The caller's device was valid a moment ago, and a destructor has nobody to tell.
    if (previous_ != index_) cudaSetDevice(previous_);
  }

  int multiprocessors() const { return attribute(cudaDevAttrMultiProcessorCount); }

  template <class Params>
  void launch(void (*kernel)(Params), const Params& params, int64_t blocks, int threads,
              int shared_bytes = 0) const {
    if (blocks == 0) return;
    if (blocks > INT_MAX) {
      throw Error{PK_UNSUPPORTED, "the call needs more than 2^31 - 1 thread blocks; split it"};
    }
    const void* function = reinterpret_cast<const void*>(kernel);
    if (shared_bytes) {
      check(
          cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserving shared memory");
    }
    void* arguments[] = {const_cast<Params*>(&params)};
    check(cudaLaunchKernel(function, dim3(blocks), dim3(threads), arguments, shared_bytes, stream_),
          "launching a kernel");
  }

 private:
  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index_), "reading the device's properties");
    return value;
  }

  int index_;
  int previous_ = 0;
  cudaStream_t stream_;
};

}  // namespace pk::cuda
