// Calls that succeed and calls that fail in each phase, under ASan. LeakSanitizer overlooks memory
// that a table still points to, so the heap must also stay the same size.
#include <acl/acl.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "aclnn_causal_conv1d_qkv.h"
#include "aclnn_mega_chunk_gdn.h"
#include "aclnn_mega_gdn_prefill_op.h"

extern "C" size_t __sanitizer_get_current_allocated_bytes();

namespace {

constexpr aclnnStatus kNull = 161001, kInvalid = 161002;

struct Tensor {
  std::vector<int32_t> storage;
  aclTensor* handle;

  explicit Tensor(std::vector<int64_t> shape, aclDataType dtype = ACL_BF16) {
    int64_t elements = 1;
    for (const int64_t size : shape) elements *= size;
    storage.resize(elements);
    handle = aclCreateTensor(shape.data(), shape.size(), dtype, nullptr, 0, ACL_FORMAT_ND,
                             &elements, 1, storage.data());
  }
  ~Tensor() { aclDestroyTensor(handle); }
  operator aclTensor*() const { return handle; }
};

void expect(aclnnStatus expected, aclnnStatus status) {
  const char* reason = aclGetRecentErrMsg();
  if (status == expected) return;
  std::fprintf(stderr, "status %d, expected %d: %s\n", status, expected, reason ? reason : "");
  std::exit(1);
}

aclnnStatus plan_convolution(aclDataType dtype, int64_t head, uint64_t* size,
                             aclOpExecutor** executor) {
  static const Tensor x({2, 384}), weight({4, 384}), cache({1, 3, 384}), y({2, 384});
  const Tensor other_y({2, 384}, dtype);
  const int64_t bounds[] = {0, 2};
  const aclIntArray* starts = aclCreateIntArray(bounds, 2);
  const aclnnStatus status = aclnnCausalConv1dQkvGetWorkspaceSize(
      x, weight, nullptr, cache, starts, nullptr, nullptr, nullptr, 2, -1, 0, 128, 128, 128, head,
      dtype == ACL_BF16 ? y : other_y, size, executor);
  aclDestroyIntArray(starts);
  return status;
}

aclnnStatus plan_delta_rule(bool resumes, uint64_t* size, aclOpExecutor** executor) {
  static const Tensor qkv({1, 2, 1, 128}), g({1, 2, 1}, ACL_FLOAT), beta({1, 2, 1});
  static const Tensor out({1, 2, 1, 128}), state({1, 128, 128});
  static Tensor starts({2}, ACL_INT32);
  starts.storage[1] = 2;
  aclTensor* const none = nullptr;
  return aclnnMegaChunkGdnGetWorkspaceSize(qkv, qkv, qkv, g, beta, none, none, none, starts, none,
                                           0, resumes, out, none, none, none, none, none, none,
                                           none, none, none, none, state, size, executor);
}

aclnnStatus plan_prefill(int64_t taps, uint64_t* size, aclOpExecutor** executor) {
  static const Tensor mixed({2, 384}), gate({2, 1}), z({2, 1, 128}), out({2, 1, 128});
  static const Tensor weight({4, 384}), per_head({1}, ACL_FLOAT), norm({128});
  static const Tensor conv({2, 5, 384}), ssm({2, 1, 128, 128}, ACL_FLOAT), read({1}, ACL_INT32);
  static Tensor write({1}, ACL_INT32), starts({2}, ACL_INT32);
  const Tensor other_weight({taps, 384});
  write.storage[0] = 1;
  starts.storage[1] = 2;
  return aclnnMegaGdnPrefillOpGetWorkspaceSize(
      mixed, gate, gate, z, taps == 4 ? weight : other_weight, conv, per_head, per_head, read,
      write, read, write, ssm, nullptr, nullptr, nullptr, starts, norm, 0, 1, out, conv, ssm, size,
      executor);
}

template <class Plan>
void launch_in_every_way(Plan plan, decltype(aclnnMegaChunkGdn) launch) {
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  void* workspace = nullptr;
  expect(0, plan(&size, &executor));
  expect(0, aclrtMalloc(&workspace, size, ACL_MEM_MALLOC_HUGE_FIRST));
  expect(0, launch(workspace, size, executor, nullptr));
  expect(0, plan(&size, &executor));
  expect(kInvalid, launch(workspace, size - 1, executor, nullptr));
  expect(0, plan(&size, &executor));
  expect(kNull, launch(nullptr, size, executor, nullptr));
  aclrtFree(workspace);
}

size_t heap_after_a_round() {
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  // Refused while reading a tensor, and by the C ABI.
  expect(kInvalid, plan_convolution(ACL_FLOAT, 128, &size, &executor));
  expect(kInvalid, plan_convolution(ACL_BF16, 64, &size, &executor));
  expect(kNull, plan_delta_rule(true, &size, &executor));
  expect(kInvalid, plan_prefill(5, &size, &executor));
  launch_in_every_way([](auto... results) { return plan_convolution(ACL_BF16, 128, results...); },
                      aclnnCausalConv1dQkv);
  launch_in_every_way([](auto... results) { return plan_delta_rule(false, results...); },
                      aclnnMegaChunkGdn);
  launch_in_every_way([](auto... results) { return plan_prefill(4, results...); },
                      aclnnMegaGdnPrefillOp);
  return __sanitizer_get_current_allocated_bytes();
}

}  // namespace

int main() {
  expect(0, aclInit(nullptr));
  expect(0, aclrtSetDevice(0));
  // The first rounds fill tables and the cache of threads' stacks.
  heap_after_a_round();
  const size_t before = heap_after_a_round(), after = heap_after_a_round();
  if (after > before) std::fprintf(stderr, "the heap grew by %zu bytes\n", after - before);
  return after > before;
}
