// Makes C ABI calls for another process, so that a library can run under qemu and its tests
// outside.
//
// Usage: relay LIBRARY FILE ADDRESS BYTES. The file is mapped at that address. Each line of input
// names an entry point and the address of its arguments there; each line of output gives the status
// and the message. Calls run on three threads.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "../../../ops/runtime/abi.h"

namespace {

int32_t thread_for_each(int64_t begin, int64_t end, int64_t, pk_range_body body, void* closure) {
  std::vector<std::thread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(body, i, i + 1, closure);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

int32_t call(void* library, const std::string& entry, const void* args, const char* isa) {
  using Query = int32_t (*)(const void*, const pk_context*, int64_t*);
  using Run = int32_t (*)(const void*, const pk_context*);
  pk_context context{sizeof context, nullptr, 0, nullptr, 0, thread_for_each, 3, isa, 1};
  const auto query = reinterpret_cast<Query>(dlsym(library, (entry + "_workspace").c_str()));
  if (const int32_t status = query(args, &context, &context.workspace_bytes)) return status;
  context.workspace = std::aligned_alloc(64, context.workspace_bytes);
  const int32_t status = reinterpret_cast<Run>(dlsym(library, entry.c_str()))(args, &context);
  std::free(context.workspace);
  return status;
}

}  // namespace

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  void* address = reinterpret_cast<void*>(std::stoull(argv[3]));
  const int file = open(argv[2], O_RDWR);
  if (!library ||
      mmap(address, std::stoull(argv[4]), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != address) {
    std::cerr << (library ? "cannot map the file" : dlerror()) << '\n';
    return 1;
  }
  const auto last_error = reinterpret_cast<const char* (*)()>(dlsym(library, "pk_last_error"));
  std::string entry, isa;
  for (uintptr_t args; std::cin >> entry >> args >> isa;) {
    const int32_t status = call(library, entry, reinterpret_cast<void*>(args), isa.c_str());
    std::cout << status << ' ' << (status ? last_error() : "") << std::endl;
  }
}
