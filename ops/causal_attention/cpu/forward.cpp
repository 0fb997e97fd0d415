// Causal attention. tasks.h cuts the call up, keys.h finds what a task sees, and many_rows.h or
// few_rows.h does the arithmetic. A second phase joins the parts of sequences whose keys were cut.
#include "few_rows.h"
#include "float_block.h"
#include "integer_block.h"

namespace pk::PK_ISA {
namespace {

// Where integers multiply faster than floats do in vectors.
#ifdef PK_HAS_INT8_DOT
using Integers = IntegerBlock<Int8Words>;
bool integers_pay() { return Int8Words::runs(); }
#else
using Integers = IntegerBlock<Int16Words>;
bool integers_pay() { return kLanes >= 8; }
#endif

template <class Words>
class ForwardJob {
 public:
  ForwardJob(const Attention& a, Arena& arena)
      : a_(a),
        slots_(Tasks::slots_for(a)),
        slot_rows_(min<int64_t>(round_up(a.q.shape[1] * group_size(a), 2), kFewRows)),
        rounds_(a.int8 && most_rows() >= Integers::kLeastRows && !kOnTiles<Words> &&
                integers_pay()),
        floats_(arena.take<ManyRows<Floats>>(most_rows() > kFewRows)),
        integers_(arena.take<ManyRows<Integers>>(rounds_)),
        few_(arena.take<FewRows<Words>>()),
        own_partials_(arena.take<Partial>(slot_rows_)),
        shared_partials_(arena.share<Partial>(slots_ * slot_rows_)) {
    arena.keep_for_phases(slots_ ? 2 : 1);
  }

  int64_t most_workers() const { return workers_for(a_); }

  void run(const Worker& worker) {
    if (worker.phase == 0 && worker.index == 0) clear_unused_rows();
    Tasks tasks(a_, task_rows(worker), slots_);
    while (const Task* task = tasks.at(claim_task(worker))) {
      if (task->parts > 1) {
        Partial* const slot = shared_partials_ + task->slot * slot_rows_;
        if (worker.phase == 0) few_->attend(*task, slot);
        if (worker.phase == 1 && task->part == 0) finish_parts(*task, slot, slot_rows_);
      } else if (worker.phase == 1) {
        continue;
      } else if (task->sequence_rows <= kFewRows) {
        few_->attend(*task, own_partials_);
        finish_parts(*task, own_partials_, 0);
      } else if (rounds_ && task->sequence_rows >= Integers::kLeastRows) {
        integers_->attend(*task);
      } else {
        floats_->attend(*task);
      }
    }
  }

 private:
  using Floats = FloatBlock<Words>;
  static_assert(Integers::kLeastRows <= Floats::kTaskRows);

  // Of one sequence and KV head.
  int64_t most_rows() const { return (has(a_.indices) ? 1 : a_.q.shape[1]) * group_size(a_); }

  // Fewer if the tasks would not go round. Not with a window, whose blocks start with the task.
  int64_t task_rows(const Worker& worker) const {
    const int64_t most = rounds_ ? Integers::kTaskRows : Floats::kTaskRows;
    const int64_t each = a_.q.shape[0] * a_.q.shape[1] * a_.q.shape[2] / worker.count;
    return a_.window ? most : clamp_index(round_up(each, kPanel), kPanel, most);
  }

  void clear_unused_rows() const {
    for_unused_rows(a_, [&](int64_t token, int64_t head) {
      zero_row(row_of(a_.out, 3, 0, token, head), a_.q.shape[3]);
      if (has(a_.lse)) store(row_of(a_.lse, 2, 0, token, head).data, kHidden);
    });
  }

  const Attention& a_;
  const int64_t slots_, slot_rows_;
  const bool rounds_;
  ManyRows<Floats>* const floats_;
  ManyRows<Integers>* const integers_;
  FewRows<Words>* const few_;
  Partial* const own_partials_;
  Partial* const shared_partials_;
};

}  // namespace

extern const Kernel<Attention> kCausalAttention = kernel_by_words<ForwardJob, Attention, true, 3>();

}  // namespace pk::PK_ISA
