// The convolution's entry points on Ascend.
#include "../../runtime/ascend/chip.h"
#include "../validate.h"
#include "launch.h"

namespace pk::ascend {
namespace {

pk_conv1d_qkv_args served(const pk_conv1d_qkv_args* given) {
  const pk_conv1d_qkv_args a = validated(given, Snapshots::kOnlyReadIndices);
  refuse_unless(a.x.dtype != PK_FLOAT32 && a.out.dtype != PK_FLOAT32,
                "x or the output is float32, expected bfloat16 or float16");
  const bool normalises = (a.flags & PK_CONV1D_L2NORM) && a.q_dim + a.k_dim > 0;
  refuse_unless(!normalises || a.head_dim == kHeadSize,
                "head_dim is " + std::to_string(a.head_dim) + ", expected 128");
  refuse_unless((a.x.shape[2] | a.q_dim | a.k_dim) % kAlignment == 0,
                "the numbers of channels must be multiples of 16");
  return a;
}

void run(const pk_conv1d_qkv_args& a, const pk_context& context) {
  const int blocks = available_blocks(context);
  if (a.out.shape[0] == 0) return;
  const int64_t qk_channels = a.q_dim + a.k_dim;
  const ConvShape shape{a.x.shape[0] * a.x.shape[1], qk_channels, a.x.shape[2] - qk_channels,
                        kHeadSize};
  const ConvPlan plan{a, tile_convolution(shape, kUbBytes, blocks * kVectorsPerBlock),
                      static_cast<uint32_t>(blocks), checks_indices(context)};
  checked_launch([&] { launch_convolution(plan, context.stream); });
}

}  // namespace
}  // namespace pk::ascend

PK_ENTRY_POINTS(pk_conv1d_qkv, pk_conv1d_qkv_args,
                pk::PlainCall(pk::ascend::run, pk::ascend::served(args), context))
