// A fake of CANN's libnnopbase: the caller's tensors and arrays, and the record of failures.
#include <aclnn/acl_meta.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

using Sizes = std::vector<int64_t>;

struct aclTensor {
  Sizes shape;
  Sizes strides;
  Sizes storage_shape;
  int64_t offset;
  aclDataType dtype;
  aclFormat format;
  void* storage;
};

template <class T>
class aclArray {
 public:
  const T* GetData() const;
  std::vector<T> values;
};

template <class T>
const T* aclArray<T>::GetData() const {
  return values.data();
}

template class aclArray<int64_t>;
struct aclIntArray : aclArray<int64_t> {};

namespace {

thread_local std::string failures;

template <class T>
aclnnStatus give(T value, T* to) {
  *to = value;
  return 0;
}

aclnnStatus give_copy(const Sizes& sizes, int64_t** to, uint64_t* count) {
  *to = new int64_t[sizes.size()];
  std::copy(sizes.begin(), sizes.end(), *to);
  return give<uint64_t>(sizes.size(), count);
}

}  // namespace

void NnopbaseOpLogE(aclnnStatus, const char* text) {
  failures += std::string("Check ") + text + " failed\n";
}

// For aclGetRecentErrMsg. In CANN, both libraries share a third.
std::string take_failures() { return std::exchange(failures, {}); }

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType dtype,
                           const int64_t* strides, int64_t offset, aclFormat format,
                           const int64_t* storage_shape, uint64_t storage_rank, void* storage) {
  Sizes steps(rank, 1);
  for (uint64_t axis = rank; axis-- > 0;) {
    if (strides) {
      steps[axis] = strides[axis];
    } else if (axis + 1 < rank) {
      steps[axis] = steps[axis + 1] * shape[axis + 1];
    }
  }
  const Sizes stored(storage_shape, storage_shape + storage_rank);
  return new aclTensor{Sizes(shape, shape + rank), steps, stored, offset, dtype, format, storage};
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) {
  delete tensor;
  return 0;
}

aclnnStatus aclGetViewShape(const aclTensor* tensor, int64_t** sizes, uint64_t* count) {
  return give_copy(tensor->shape, sizes, count);
}

aclnnStatus aclGetViewStrides(const aclTensor* tensor, int64_t** strides, uint64_t* count) {
  return give_copy(tensor->strides, strides, count);
}

aclnnStatus aclGetStorageShape(const aclTensor* tensor, int64_t** sizes, uint64_t* count) {
  return give_copy(tensor->storage_shape, sizes, count);
}

aclnnStatus aclGetViewOffset(const aclTensor* tensor, int64_t* offset) {
  return give(tensor->offset, offset);
}

aclnnStatus aclGetFormat(const aclTensor* tensor, aclFormat* format) {
  return give(tensor->format, format);
}

aclnnStatus aclGetDataType(const aclTensor* tensor, aclDataType* dtype) {
  return give(tensor->dtype, dtype);
}

aclnnStatus aclGetRawTensorAddr(const aclTensor* tensor, void** storage) {
  return give(tensor->storage, storage);
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return new aclIntArray{{Sizes(values, values + count)}};
}

aclnnStatus aclDestroyIntArray(const aclIntArray* array) {
  delete array;
  return 0;
}

aclnnStatus aclGetIntArraySize(const aclIntArray* array, uint64_t* count) {
  return give<uint64_t>(array->values.size(), count);
}
