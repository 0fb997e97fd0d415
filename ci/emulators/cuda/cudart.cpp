// A fake of the CUDA runtime, so that the library's own object files run on the interpreter.
// The functions named emulator_* are for __init__.py.
#include <cuda_runtime_api.h>

#include <cstring>
#include <sstream>

#include "machine.h"

namespace emulator {
namespace {

// Laid out as in __init__.py.
struct Chip {
  int architecture;
  int multiprocessors;
  int most_shared_bytes;  // of a block that asks for it
  int driver_version;
  int devices;
};

constexpr size_t kMostParameterBytes = 32764;
constexpr size_t kDefaultSharedBytes = 48 << 10;

struct Runtime {
  Chip chip;
  Mode mode;
  int device = 0;
  Allocations allocations;
  std::map<const void*, std::string> names;
  // A module is the kernels of one text. Parsing is slow, so they are kept.
  std::vector<std::map<std::string, Kernel>> modules;
  int module;
  std::map<std::pair<int, std::string>, size_t> dynamic_shared_limits;
  std::string error, log;
};

// The library's kernels register themselves before any plain global here would be constructed.
Runtime& runtime() {
  static Runtime instance;
  return instance;
}

template <class Body>
cudaError_t reporting(Body body) {
  try {
    body();
    return cudaSuccess;
  } catch (const std::exception& error) {
    runtime().error = error.what();
    return cudaErrorLaunchFailure;
  }
}

void require(bool holds, const char* problem) {
  if (!holds) throw Fault(problem);
}

const Kernel& kernel_named(const std::string& name) {
  const auto& kernels = runtime().modules.at(runtime().module);
  require(kernels.contains(name), "the PTX has no such kernel");
  return kernels.at(name);
}

size_t& dynamic_shared_limit(const Kernel& kernel) {
  const size_t initial = kDefaultSharedBytes - kernel.static_shared_bytes;
  const auto key = std::pair(runtime().device, kernel.name);
  return runtime().dynamic_shared_limits.try_emplace(key, initial).first->second;
}

void launch(const Kernel& kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
            cudaStream_t stream) {
  Runtime& r = runtime();
  require(grid.y * grid.z * block.y * block.z == 1, "only one-dimensional launches are emulated");
  require(grid.x >= 1 && grid.x <= INT32_MAX, "over the limit: the number of blocks");
  require(block.x >= 1 && block.x <= std::min(kernel.most_threads, 1024u),
          "over the limit: the threads in a block");
  require(kernel.static_shared_bytes <= kDefaultSharedBytes &&
              shared_bytes <= dynamic_shared_limit(kernel),
          "over the limit: shared memory that was not reserved");
  require(kernel.parameter_bytes <= kMostParameterBytes, "over the limit: the parameters' size");

  std::vector<char> parameters(kernel.parameter_bytes);
  for (const Parameter& p : kernel.parameters) {
    std::memcpy(&parameters[p.offset], *arguments++, p.size);
  }
  Memory memory(r.allocations, r.mode, parameters, kernel.static_shared_bytes, shared_bytes);
  const uint64_t instructions = run_grid(kernel, grid.x, block.x, memory);

  const Traffic& t = memory.traffic;
  std::ostringstream line;
  line << kernel.name << ' ' << r.device << ' ' << uintptr_t(stream) << ' ' << grid.x << ' '
       << block.x << ' ' << shared_bytes << ' ' << instructions << ' ' << t.l2_sectors << ' '
       << t.dram_sectors << ' ' << t.bank_conflicts << '\n';
  r.log += line.str();
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t emulator_parse(const char* ptx, int* module) {
  return reporting([&] {
    std::vector<Kernel> kernels = parse_ptx(ptx);
    *module = runtime().modules.size();
    auto& by_name = runtime().modules.emplace_back();
    for (Kernel& kernel : kernels) by_name[std::string(kernel.name)] = std::move(kernel);
  });
}

// Starts a call from a freshly reset device.
void emulator_begin(int module, const Chip* chip, Mode mode, const Range* readable,
                    size_t readable_count, const Range* writable, size_t writable_count) {
  Runtime& r = runtime();
  r.module = module;
  r.chip = *chip;
  r.mode = mode;
  r.allocations = {{readable, readable + readable_count}, {writable, writable + writable_count}};
  r.dynamic_shared_limits.clear();
  r.log.clear();
}

// For PTX that has no host code. With `reserves`, it may have all of a block's shared memory.
cudaError_t emulator_launch(const char* name, unsigned blocks, unsigned threads, void** arguments,
                            unsigned shared_bytes, bool reserves) {
  return reporting([&] {
    const Kernel& kernel = kernel_named(name);
    const size_t most = runtime().chip.most_shared_bytes - kernel.static_shared_bytes;
    if (reserves) dynamic_shared_limit(kernel) = most;
    launch(kernel, blocks, threads, arguments, shared_bytes, 0);
  });
}

// A line for each launch since emulator_begin.
const char* emulator_log() { return runtime().log.c_str(); }

const char* cudaGetErrorString(cudaError_t) { return runtime().error.c_str(); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = runtime().chip.driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = runtime().device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return reporting([&] {
    require(device >= 0 && device < runtime().chip.devices, "invalid device ordinal");
    runtime().device = device;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return reporting([&] {
    const Chip& chip = runtime().chip;
    require(device >= 0 && device < chip.devices, "invalid device ordinal");
    const std::map<cudaDeviceAttr, int> known = {
        {cudaDevAttrComputeCapabilityMajor, chip.architecture / 10},
        {cudaDevAttrComputeCapabilityMinor, chip.architecture % 10},
        {cudaDevAttrMultiProcessorCount, chip.multiprocessors}};
    require(known.contains(attribute), "that attribute is not emulated");
    *value = known.at(attribute);
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int bytes) {
  return reporting([&] {
    require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize,
            "that attribute is not emulated");
    const Kernel& kernel = kernel_named(runtime().names.at(function));
    require(bytes + kernel.static_shared_bytes <= size_t(runtime().chip.most_shared_bytes),
            "over the limit: this chip's shared memory");
    dynamic_shared_limit(kernel) = bytes;
  });
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return reporting([&] {
    launch(kernel_named(runtime().names.at(function)), grid, block, arguments, shared_bytes,
           stream);
  });
}

// What the code that nvcc generates calls as the library loads.
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, const char* function, char*, const char* name, ...) {
  runtime().names[function] = name;
}

// It also refers to these, for the <<<...>>> syntax, which the library does not use.
void __cudaPopCallConfiguration() { std::abort(); }
void __cudaGetKernel() { std::abort(); }
void __cudaLaunchKernel() { std::abort(); }

}  // extern "C"
