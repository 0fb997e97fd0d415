// The gated norm's entry points on Ascend.
#include "../../runtime/ascend/chip.h"
#include "../validate.h"
#include "launch.h"

namespace pk::ascend {
namespace {

pk_gated_norm_args served(const pk_gated_norm_args* given) {
  const pk_gated_norm_args a = validated_with_silu(given);
  refuse_unless(a.x.dtype != PK_FLOAT32, "x is float32, expected bfloat16 or float16");
  refuse_unless(!present(a.weight) || a.x.shape[1] <= kWidestNorm,
                "the rows to normalise have " + std::to_string(a.x.shape[1]) +
                    " elements, expected at most " + std::to_string(kWidestNorm));
  return a;
}

void run(const pk_gated_norm_args& a, const pk_context& context) {
  const NormPlan plan{a, static_cast<float>(a.eps), static_cast<float>(a.weight_offset),
                      1.0f / a.x.shape[1], static_cast<uint32_t>(available_blocks(context))};
  if (a.x.shape[0] > 0) checked_launch([&] { launch_gated_norm(plan, context.stream); });
}

}  // namespace
}  // namespace pk::ascend

PK_ENTRY_POINTS(pk_private_gated_norm, pk_gated_norm_args,
                pk::PlainCall(pk::ascend::run, pk::ascend::served(args), context))
