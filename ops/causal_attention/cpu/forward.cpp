// Causal attention. tasks.h cuts the call up, keys.h finds what a task sees, and many_rows.h or
// few_rows.h does the arithmetic. A second phase joins the parts of sequences whose keys were cut.
#include "few_rows.h"
#include "many_rows.h"

namespace pk::PK_ISA {
namespace {

template <class Words>
class ForwardJob {
 public:
  ForwardJob(const Attention& a, Arena& arena)
      : a_(a),
        slots_(Tasks::slots_for(a)),
        slot_rows_(min<int64_t>(round_up(a.q.shape[1] * group_size(a), 2), kFewRows)),
        many_(arena.take<ManyRows<Words>>(most_rows() > kFewRows)),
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
      } else if (worker.phase == 0 && task->has_few_rows) {
        few_->attend(*task, own_partials_);
        finish_parts(*task, own_partials_, 0);
      } else if (worker.phase == 0) {
        many_->attend(*task);
      }
    }
  }

 private:
  // Of one sequence and KV head.
  int64_t most_rows() const { return (has(a_.indices) ? 1 : a_.q.shape[1]) * group_size(a_); }

  // Fewer if the tasks would not go round. Not with a window, whose blocks start with the task.
  int64_t task_rows(const Worker& worker) const {
    const int64_t each = a_.q.shape[0] * a_.q.shape[1] * a_.q.shape[2] / worker.count;
    return a_.window ? kMostTaskRows : clamp_index(round_up(each, kPanel), kPanel, kMostTaskRows);
  }

  void clear_unused_rows() const {
    for_unused_rows(a_, [&](int64_t token, int64_t head) {
      zero_row(row_of(a_.out, 3, 0, token, head), a_.q.shape[3]);
      if (has(a_.lse)) store(row_of(a_.lse, 2, 0, token, head).data, kHidden);
    });
  }

  const Attention& a_;
  const int64_t slots_, slot_rows_;
  ManyRows<Words>* const many_;
  FewRows<Words>* const few_;
  Partial* const own_partials_;
  Partial* const shared_partials_;
};

}  // namespace

extern const Kernel<Attention> kCausalAttention = kernel_by_words<ForwardJob, Attention, true, 3>();

}  // namespace pk::PK_ISA
