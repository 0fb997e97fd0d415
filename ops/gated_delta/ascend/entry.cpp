// The gated delta rule's entry points on Ascend.
#include "../../runtime/ascend/chip.h"
#include "../validate.h"
#include "exchange.h"
#include "launch.h"
#include "scans.h"

namespace pk::ascend {
namespace {

// Follows the state that is written, or else the one that is read.
bool is_v_first(const pk_gated_delta_args& a) {
  for (const pk_tensor* state : {&a.states, &a.final_state, &a.initial_state}) {
    if (present(*state)) return state->stride[2] == 1;
  }
  return false;
}

DeltaPlan make_plan(const pk_gated_delta_args* args, const pk_context& context, DeltaMode mode) {
  const pk_gated_delta_args a = validated(
      args, mode, mode == DeltaMode::kChunk ? Snapshots::kOnlyReadIndices : Snapshots::kRefused);
  refuse_unless(a.q.dtype != PK_FLOAT32, "q, k and v are float32, expected bfloat16 or float16");
  refuse_unless(a.q.shape[3] == kHeadSize && a.v.shape[3] == kHeadSize,
                "the head sizes are K = " + std::to_string(a.q.shape[3]) +
                    " and V = " + std::to_string(a.v.shape[3]) + ", expected 128");
  return {a,
          static_cast<float>(a.scale),
          static_cast<uint32_t>(available_blocks(context)),
          is_v_first(a),
          reinterpret_cast<uint64_t>(context.workspace),
          0,
          0,
          checks_indices(context),
          false};
}

class DeltaCall {
 public:
  DeltaCall(const pk_gated_delta_args* args, const pk_context* context, DeltaMode mode)
      : mode_(mode), context_(read_struct(context)), plan_(make_plan(args, context_, mode)) {}

  int64_t workspace_bytes() const {
    return mode_ == DeltaMode::kChunk ? plan_.blocks * bytes_of<Exchange>() : 0;
  }

  void run() {
    require_workspace(context_, workspace_bytes());
    if (mode_ == DeltaMode::kChunk) {
      plan_.ffts = ffts_address();
      plan_.ticket = fresh_ticket();
      checked_launch([&] { launch_chunked_delta(plan_, context_.stream); });
      if (!may_overflow(plan_.args)) return;
      plan_.checks_slots = false;
      plan_.redoes = true;
    }
    checked_launch([&] { launch_delta_update(plan_, context_.stream); });
  }

 private:
  const DeltaMode mode_;
  const pk_context context_;
  DeltaPlan plan_;
};

}  // namespace
}  // namespace pk::ascend

PK_ENTRY_POINTS(pk_gated_delta_chunk, pk_gated_delta_args,
                pk::ascend::DeltaCall(args, context, pk::DeltaMode::kChunk))
PK_ENTRY_POINTS(pk_gated_delta_update, pk_gated_delta_args,
                pk::ascend::DeltaCall(args, context, pk::DeltaMode::kUpdate))
