// A caller's aclTensor, read once and checked in the caller's own names and axes.
#pragma once

#include <initializer_list>

#include "../entry.h"
#include "errors.h"

namespace pk::aclnn {

enum class Dtypes { kFloat32, kHalves, kFloats, kIndices };

class Tensor {
 public:
  // An absent one.
  Tensor() = default;
  // Refuses null, another dtype, a blocked format, and a view that leaves its storage.
  Tensor(const char* name, const aclTensor* given, Dtypes dtypes);

  const char* name() const { return name_; }
  int rank() const { return rank_; }
  int64_t size(int axis) const { return view_.shape[axis]; }
  int64_t elements() const { return elements_; }
  // Its data is the view's first element, past the offset.
  const pk_tensor& view() const { return view_; }

  // Of a tensor that has the same shape and dtype.
  bool is_same_view(const Tensor& other) const;

  // kAnySize matches every size.
  void require_shape(std::initializer_list<int64_t> shape) const;
  void require_dtype_of(const Tensor& other) const;
  void require_dense_rows() const;
  void require_contiguous() const;
  // Along every axis but the first.
  void require_contiguous_slots() const;
  // Cores write a tensor in no order, while others still read.
  void require_writable_beside(std::initializer_list<const Tensor*> others) const;

 private:
  const char* name_ = "";
  int rank_ = 0;
  int64_t elements_ = 0;
  // From the first element to the end of the last.
  int64_t bytes_ = 0;
  pk_tensor view_{};
};

// Swaps axis `first` with the next.
inline pk_tensor swap_axes(pk_tensor tensor, int first) {
  std::swap(tensor.shape[first], tensor.shape[first + 1]);
  std::swap(tensor.stride[first], tensor.stride[first + 1]);
  return tensor;
}

// [T, D] as [1, T, D].
inline pk_tensor batch_of_one(const pk_tensor& t) {
  return {t.data, t.dtype, {1, t.shape[0], t.shape[1]}, {0, t.stride[0], t.stride[1]}};
}

}  // namespace pk::aclnn
