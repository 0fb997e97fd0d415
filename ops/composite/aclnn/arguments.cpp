#include "arguments.h"

namespace pk::aclnn {
namespace {

constexpr int64_t kHeadSize = PrefillArguments::kHeadSize;

void check_tokens(const PrefillArguments& a) {
  a.mixed_qkv.require_shape({kAnySize, kAnySize});
  a.mixed_qkv.require_dense_rows();
  a.z.require_shape({a.tokens(), kAnySize, kHeadSize});
  if (a.key_heads() < 1 || a.channels() != (2 * a.key_heads() + a.heads()) * kHeadSize) {
    refuse("mixedQkv has ", a.channels(), " channels, expected ", kHeadSize, " for each of the ",
           a.heads(), " heads of z, and ", 2 * kHeadSize, " for each key head");
  }
  for (const Tensor* tensor : {&a.z, &a.norm_output}) {
    tensor->require_shape({a.tokens(), a.heads(), kHeadSize});
    tensor->require_dtype_of(a.mixed_qkv);
    tensor->require_contiguous();
  }
  a.b.require_shape({a.tokens(), a.heads()});
  a.a.require_shape({a.tokens(), a.heads()});
  a.cu_seqlens.require_shape({kAnySize});
  if (a.sequences() < 0) refuse("cuSeqlens is empty, expected N + 1 entries");
}

void check_weights(const PrefillArguments& a) {
  a.conv_weight.require_shape({kAnySize, a.channels()});
  a.a_log.require_shape({a.heads()});
  a.dt_bias.require_shape({a.heads()});
  a.norm_weight.require_shape({kHeadSize});
}

void check_caches(const PrefillArguments& a) {
  const Tensor &conv = a.conv.before, &ssm = a.ssm.before;
  conv.require_shape({kAnySize, kAnySize, a.channels()});
  if (conv.size(1) < a.history()) {
    refuse("convState has ", conv.size(1), " rows, expected at least ", a.history());
  }
  a.conv.after.require_shape({conv.size(0), conv.size(1), a.channels()});
  ssm.require_shape({kAnySize, a.heads(), kHeadSize, kHeadSize});
  a.ssm.after.require_shape({ssm.size(0), a.heads(), kHeadSize, kHeadSize});
  for (const CacheArguments* cache : {&a.conv, &a.ssm}) {
    cache->after.require_dtype_of(cache->before);
    cache->before.require_contiguous_slots();
    cache->after.require_contiguous_slots();
    cache->read_indices.require_shape({a.sequences()});
    cache->write_indices.require_shape({a.sequences()});
  }
}

// Each output may be the very input that it replaces, but may overlap nothing else.
void check_overlaps(const PrefillArguments& a) {
  const Tensor* const outputs[] = {&a.norm_output, &a.conv.after, &a.ssm.after};
  const Tensor* const replaced[] = {&a.z, &a.conv.before, &a.ssm.before};
  for (int i = 0; i < 3; ++i) {
    outputs[i]->require_writable_beside({&a.mixed_qkv, &a.b, &a.a, &a.conv_weight, &a.a_log,
                                         &a.dt_bias, &a.conv.read_indices, &a.conv.write_indices,
                                         &a.ssm.read_indices, &a.ssm.write_indices, &a.cu_seqlens,
                                         &a.norm_weight});
    if (!outputs[i]->is_same_view(*replaced[i])) outputs[i]->require_writable_beside({replaced[i]});
    for (int j = 0; j < 3; ++j) {
      if (j != i) outputs[i]->require_writable_beside({replaced[j], outputs[j]});
    }
  }
}

}  // namespace

void validate(const PrefillArguments& a) {
  check_tokens(a);
  check_weights(a);
  check_caches(a);
  check_overlaps(a);
}

}  // namespace pk::aclnn
