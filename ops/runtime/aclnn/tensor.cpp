#include "tensor.h"

#include <memory>
#include <vector>

namespace pk::aclnn {
namespace {

using Sizes = std::vector<int64_t>;

struct Dtype {
  aclDataType acl;
  pk_dtype ours;
  int64_t bytes;
  const char* name;
};

constexpr Dtype kDtypes[] = {
    {ACL_FLOAT, PK_FLOAT32, 4, "float32"},   {ACL_BF16, PK_BFLOAT16, 2, "bfloat16"},
    {ACL_FLOAT16, PK_FLOAT16, 2, "float16"}, {ACL_INT32, PK_INT32, 4, "int32"},
    {ACL_INT64, PK_INT64, 8, "int64"},
};

bool includes(Dtypes dtypes, pk_dtype dtype) {
  if (dtypes == Dtypes::kFloat32) return dtype == PK_FLOAT32;
  if (dtypes == Dtypes::kHalves) return dtype == PK_BFLOAT16 || dtype == PK_FLOAT16;
  return is_kind(dtype, dtypes == Dtypes::kFloats ? Kind::kFloat : Kind::kIndex);
}

const Dtype& read_dtype(const char* name, const aclTensor* tensor, Dtypes dtypes) {
  aclDataType given = ACL_DT_UNDEFINED;
  check_cann(aclGetDataType(tensor, &given), "aclGetDataType");
  for (const Dtype& dtype : kDtypes) {
    if (dtype.acl == given && includes(dtypes, dtype.ours)) return dtype;
  }
  std::string found = "aclDataType " + std::to_string(given), expected;
  for (const Dtype& dtype : kDtypes) {
    if (dtype.acl == given) found = dtype.name;
    if (includes(dtypes, dtype.ours))
      expected += (expected.empty() ? "" : " or ") + as_text(dtype.name);
  }
  refuse(name, " is ", found, ", expected ", expected);
}

// Callers label a plain tensor of three or four axes NCL or NCHW.
void require_plain_format(const char* name, const aclTensor* tensor) {
  aclFormat format = ACL_FORMAT_UNDEFINED;
  check_cann(aclGetFormat(tensor, &format), "aclGetFormat");
  if (format != ACL_FORMAT_ND && format != ACL_FORMAT_NCL && format != ACL_FORMAT_NCHW) {
    refuse(name, " has aclFormat ", static_cast<int>(format), ", expected ND, NCL or NCHW");
  }
}

Sizes read_sizes(decltype(aclGetViewShape) getter, const aclTensor* tensor) {
  int64_t* values = nullptr;
  uint64_t count = 0;
  check_cann(getter(tensor, &values, &count), "reading a tensor's sizes");
  const std::unique_ptr<int64_t[]> owned(values);
  return Sizes(values, values + count);
}

std::string listed(const int64_t* sizes, size_t count, const char* unknown = "-1") {
  std::string text;
  for (size_t axis = 0; axis < count; ++axis) {
    text += (axis ? ", " : "") + (sizes[axis] == kAnySize ? unknown : as_text(sizes[axis]));
  }
  return "[" + text + "]";
}

int64_t multiply_add(const char* name, int64_t a, int64_t b, int64_t c = 0) {
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result)) {
    refuse(name, " has sizes, strides or an offset that reach past 2^63");
  }
  return result;
}

int64_t product(const char* name, const Sizes& sizes) {
  int64_t result = 1;
  for (const int64_t size : sizes) result = multiply_add(name, result, size);
  return result;
}

}  // namespace

Tensor::Tensor(const char* name, const aclTensor* given, Dtypes dtypes) : name_(name) {
  require_pointer(name, given);
  const Dtype& dtype = read_dtype(name, given, dtypes);
  require_plain_format(name, given);
  const Sizes shape = read_sizes(aclGetViewShape, given);
  const Sizes strides = read_sizes(aclGetViewStrides, given);
  if (shape.size() > std::size(view_.shape) || strides.size() != shape.size()) {
    refuse(name, " has ", shape.size(), " axes and ", strides.size(),
           " strides, expected as many of each and at most 4");
  }
  rank_ = static_cast<int>(shape.size());
  view_.dtype = dtype.ours;
  for (int axis = 0; axis < rank_; ++axis) {
    if (shape[axis] < 0 || strides[axis] < 0) refuse(name, " has a negative size or stride");
    view_.shape[axis] = shape[axis];
    view_.stride[axis] = strides[axis];
  }
  elements_ = product(name, shape);
  if (elements_ == 0) return;

  int64_t offset = 0, reach = 1;
  check_cann(aclGetViewOffset(given, &offset), "aclGetViewOffset");
  for (int axis = 0; axis < rank_; ++axis) {
    reach = multiply_add(name, shape[axis] - 1, strides[axis], reach);
  }
  const int64_t stored = product(name, read_sizes(aclGetStorageShape, given));
  if (offset < 0 || multiply_add(name, 1, offset, reach) > stored) {
    refuse(name, " is a view of ", reach, " elements from offset ", offset,
           ", which leaves its storage of ", stored);
  }
  void* storage = nullptr;
  check_cann(aclGetRawTensorAddr(given, &storage), "aclGetRawTensorAddr");
  if (!storage) throw Failure{kNullPointer, as_text(name) + " has a null address"};
  view_.data = static_cast<char*>(storage) + multiply_add(name, offset, dtype.bytes);
  bytes_ = multiply_add(name, reach, dtype.bytes);
}

bool Tensor::is_same_view(const Tensor& other) const {
  for (int axis = 0; axis < rank_; ++axis) {
    if (view_.shape[axis] > 1 && view_.stride[axis] != other.view_.stride[axis]) return false;
  }
  return view_.data == other.view_.data;
}

void Tensor::require_shape(std::initializer_list<int64_t> shape) const {
  const auto matches = [](int64_t wanted, int64_t size) {
    return wanted == kAnySize || wanted == size;
  };
  if (!std::equal(shape.begin(), shape.end(), view_.shape, view_.shape + rank_, matches)) {
    refuse(name_, " has shape ", listed(view_.shape, rank_), ", expected ",
           listed(shape.begin(), shape.size(), "any"));
  }
}

void Tensor::require_dtype_of(const Tensor& other) const {
  if (view_.dtype != other.view_.dtype) refuse(name_, " must have the dtype of ", other.name_);
}

void Tensor::require_dense_rows() const {
  if (!is_dense(view_, rank_, std::min(rank_, 1))) {
    refuse(name_, " has strides ", listed(view_.stride, rank_), ", expected 1 on its last axis");
  }
}

void Tensor::require_contiguous() const {
  if (!is_dense(view_, rank_, rank_)) {
    refuse(name_, " has strides ", listed(view_.stride, rank_), ", expected it contiguous");
  }
}

void Tensor::require_contiguous_slots() const {
  if (!is_dense(view_, rank_, rank_ - 1)) {
    refuse(name_, " has strides ", listed(view_.stride, rank_), ", expected each slot contiguous");
  }
}

void Tensor::require_writable_beside(std::initializer_list<const Tensor*> others) const {
  if (elements_ == 0) return;
  for (int axis = 0; axis < rank_; ++axis) {
    if (view_.shape[axis] > 1 && view_.stride[axis] == 0) {
      refuse(name_, " is written, so it cannot have stride 0 on axis ", axis);
    }
  }
  const auto begin = [](const Tensor* t) { return reinterpret_cast<uintptr_t>(t->view_.data); };
  for (const Tensor* other : others) {
    if (begin(this) < begin(other) + other->bytes_ && begin(other) < begin(this) + bytes_) {
      refuse(name_, " is written, so it cannot overlap ", other->name_);
    }
  }
}

}  // namespace pk::aclnn
