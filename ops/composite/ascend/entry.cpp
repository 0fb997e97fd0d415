// The entry points that move slots, on Ascend.
#include "../../runtime/ascend/chip.h"
#include "launch.h"

namespace pk::ascend {
namespace {

pk_move_slots_args served(const pk_move_slots_args* given) {
  const pk_move_slots_args a = read_struct(given);
  require_tensor("states", a.states, Kind::kFloat, {kAnySize, kAnySize});
  require_tensor("source", a.source, Kind::kFloat, {a.states.shape[0], a.states.shape[1]});
  require(a.source.dtype == a.states.dtype && is_dense(a.source, 2, 1) && is_dense(a.states, 2, 1),
          "states and source must have one dtype, and unit stride along E");
  require(a.states.shape[0] <= INT32_MAX, "a pool must have fewer than 2^31 slots");
  require_writable("states", a.states, 2);
  require_tensor("out", a.out, Kind::kIndex, {kAnySize});
  require(a.out.dtype == PK_INT32 && is_dense(a.out, 1, 1), "out must be int32 and contiguous");
  const int64_t sequences = a.out.shape[0];
  require_tensor("read_indices", a.read_indices, Kind::kIndex, {sequences});
  require_tensor("write_indices", a.write_indices, Kind::kIndex, {sequences});
  require_tensor("cu_seqlens", a.cu_seqlens, Kind::kIndex, {sequences + 1});
  refuse_unless(sequences <= kMostMoves, "there are " + std::to_string(sequences) +
                                             " sequences, expected at most " +
                                             std::to_string(kMostMoves));
  return a;
}

void run(const pk_move_slots_args& a, const pk_context& context) {
  const MovePlan plan{a, static_cast<uint32_t>(available_blocks(context)),
                      a.source.data != a.states.data};
  if (a.out.shape[0] > 0) checked_launch([&] { launch_slot_moves(plan, context.stream); });
}

}  // namespace
}  // namespace pk::ascend

PK_ENTRY_POINTS(pk_private_move_slots, pk_move_slots_args,
                pk::PlainCall(pk::ascend::run, pk::ascend::served(args), context))
