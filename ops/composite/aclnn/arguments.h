// aclnnMegaGdnPrefillOp's arguments, and the checks that the C ABI cannot make in their terms.
#pragma once

#include "../../runtime/aclnn/tensor.h"

namespace pk::aclnn {

struct CacheArguments {
  Tensor before;
  Tensor read_indices;
  Tensor write_indices;
  // Usually the same tensor as `before`.
  Tensor after;
};

struct PrefillArguments {
  Tensor mixed_qkv;
  Tensor b;
  Tensor a;
  Tensor z;
  Tensor conv_weight;
  Tensor a_log;
  Tensor dt_bias;
  CacheArguments conv;
  CacheArguments ssm;
  Tensor cu_seqlens;
  Tensor norm_weight;
  Tensor norm_output;

  static constexpr int64_t kHeadSize = 128;

  int64_t tokens() const { return mixed_qkv.size(0); }
  int64_t channels() const { return mixed_qkv.size(1); }
  int64_t heads() const { return z.size(1); }
  int64_t key_heads() const { return (channels() / kHeadSize - heads()) / 2; }
  int64_t history() const { return conv_weight.size(0) - 1; }
  int64_t sequences() const { return cu_seqlens.size(0) - 1; }
};

void validate(const PrefillArguments& a);

}  // namespace pk::aclnn
