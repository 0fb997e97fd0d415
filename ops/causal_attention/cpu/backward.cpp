// The gradients of causal attention, in five products, on the forward pass's tasks.
//
// For each block of keys and each panel of the task's rows:
//   weights[key][row] = exp(scale * k[key] . q[row] - lse[row])
//   slopes[key][row] = scale * weights[key][row] * (v[key] . grad_out[row] - out[row] .
//   grad_out[row]) grad_q[row] += sum(key) slopes[key][row] * k[key]
// and then, over all of the task's rows:
//   grad_k[key] += sum(row) slopes[key][row] * q[row]
//   grad_v[key] += sum(row) weights[key][row] * grad_out[row]
// The last two are fp32 sums that tasks share. The first phase clears them and the third rounds
// them.
#include "../../runtime/cpu/work.h"
#include "panels.h"
#include "turns.h"

namespace pk::PK_ISA {
namespace {

using Backward = pk_causal_attention_backward_args;

// For each KV head and each kPanel of D, every key: the prefix's, and then each row's of the batch.
// So a product's sums go to one run of memory.
class KeySums {
 public:
  KeySums(const Attention& a, Arena& arena)
      : keys_(prefix_keys(a) + a.k.shape[0] * a.k.shape[1]),
        panels_(ceil_div(a.k.shape[3], kPanel)),
        count_(a.k.shape[2] * panels_ * keys_),
        sums_(arena.share(count_ * kPanel)) {}

  float* at(int64_t head, int d, int64_t key) const {
    return sums_ + ((head * panels_ + d / kPanel) * keys_ + key) * kPanel;
  }

  void clear(const Worker& worker) const {
    const Range own = share_of(count_, worker);
    if (own.end > own.begin) zero(sums_ + own.begin * kPanel, (own.end - own.begin) * kPanel);
  }

  void write(const pk_tensor& to, const pk_tensor& to_prefix, const Worker& worker) const {
    const int64_t prefix = keys_ - to.shape[0] * to.shape[1], size = to.shape[3];
    const Range own = share_of(keys_, worker);
    alignas(kCacheLine) float row[kPitch] = {};
    for (int64_t head = 0; head < to.shape[2]; ++head) {
      for (int64_t key = own.begin; key < own.end; ++key) {
        for (int d = 0; d < size; d += kPanel)
          __builtin_memcpy(row + d, at(head, d, key), 4 * kPanel);
        const int64_t n = key - prefix;
        write_row(n < 0 ? row_of(to_prefix, 2, key, head)
                        : row_of(to, 3, n / to.shape[1], n % to.shape[1], head),
                  row, size);
      }
    }
  }

 private:
  const int64_t keys_, panels_, count_;
  float* const sums_;
};

template <class Words>
class alignas(kCacheLine) TaskGradients {
 public:
  // Each row has five buffers, which together about fill L2.
  static constexpr int kTaskRows = 128 * Words::kValues;

  void run(const Task& task, const Backward& b, const KeySums& grad_k, const KeySums& grad_v,
           Turn turn) {
    const Attention& a = task.a;
    const int panels = ceil_div(task.rows, kPanel), size = a.q.shape[3];
    VisibleKeys visible(task, L::kKeys);
    for (int p = 0; p < panels; ++p) start(panels_[p], task, b, p * kPanel);
    stage_across(q_, task, a.q);
    stage_across(grad_out_, task, b.grad_out);
    while (const KeyBlock* block = visible.advance()) {
      stage_rows<Words>(values_, a, block->v, block->count);
      stage_rows<Words>(keys_, a, block->k, block->count);
      stage_columns<Words>(key_columns_, keys_, block->count, size);
      Lookahead lookahead(a, visible.coming());
      for (int p = 0; p < panels; ++p) add_to_queries(p, a, *block, lookahead);
      turn.wait_for(*block);
      add_to_keys(grad_k, slopes_, q_, task, *block, lookahead);
      add_to_keys(grad_v, weights_, grad_out_, task, *block, lookahead);
      turn.release_below(visible.lowest_to_come());
    }
    for (int p = 0; p < panels; ++p) {
      for_lanes(panels_[p].grad_q, task.rows - p * kPanel, size, [&](int lane, float* sums) {
        write_row(task.row_in(b.grad_q, p * kPanel + lane), sums, size);
      });
    }
    turn.finish();
  }

 private:
  using L = Layout<Words>;
  static constexpr int kValues = Words::kValues, kRowWords = kTaskRows / kValues;
  // For the products that sum over rows: panels with D along the lanes, and their left operands.
  using Across = float[kMaxHeadSize / kPanel][kRowWords][kPanel];
  using ByKey = float[L::kKeys][kRowWords + 16];

  struct alignas(kCacheLine) Panel {
    typename L::Panel q, grad_out;
    float grad_q[kMaxHeadSize][kPanel];
    float lse[kPanel];   // in base 2
    float mean[kPanel];  // out . grad_out
    PanelReach reach;
  };

  static void start(Panel& panel, const Task& task, const Backward& b, int first_row) {
    const int size = b.q.shape[3];
    stage_panel<Words>(panel.q, task, b.q, first_row);
    stage_panel<Words>(panel.grad_out, task, b.grad_out, first_row);
    panel.reach.set(task, first_row);
    zero(panel.grad_q[0], size * kPanel);
    for (int lane = 0, row = first_row; lane < kPanel; ++lane, ++row) {
      // This gives no weight to any key.
      panel.lse[lane] = __FLT_MAX__, panel.mean[lane] = 0;
      if (row >= task.rows || task.lse(row) == kHidden) continue;
      alignas(kCacheLine) float out[kMaxHeadSize], grad[kMaxHeadSize];
      read_row(out, task.row_in(b.forward_out, row), size);
      read_row(grad, task.row_in(b.grad_out, row), size);
      F32 dot = {};
      for (int d = 0; d < size; d += kLanes) dot = fma(load(out + d), load(grad + d), dot);
      panel.lse[lane] = task.lse(row) * kLog2E, panel.mean[lane] = sum(dot);
    }
  }

  static void stage_across(Across& to, const Task& task, const pk_tensor& tensor) {
    const int size = tensor.shape[3];
    alignas(kCacheLine) float rows[kValues][kMaxHeadSize];
    for (int row = 0; row < task.rows; row += kValues) {
      for (int n = 0; n < kValues; ++n) {
        row + n < task.rows ? read_row(rows[n], task.row_in(tensor, row + n), size)
                            : zero(rows[n], kMaxHeadSize);
      }
      for (int d = 0; d < round_up(size, kPanel); d += kLanes) {
        F32 values[kValues];
        for (int n = 0; n < kValues; ++n) values[n] = load(&rows[n][d]);
        store(&to[d / kPanel][row / kValues][d % kPanel], word_of(values));
      }
    }
  }

  void add_to_queries(int p, const Attention& a, const KeyBlock& block, Lookahead& lookahead) {
    Panel& panel = panels_[p];
    const int count = round_up(block.count, 2), size = a.q.shape[3];
    const float scale = a.scale, log2_scale = a.scale * kLog2E;
    multiply<Words>(keys_, panel.q, count, size / kValues, lookahead,
                    [&](F32 dot, int key, int lane) PK_INLINE_LAMBDA {
                      store(&logits_[key][lane], dot * log2_scale - load(panel.lse + lane));
                    });
    panel.reach.hide(logits_, block, count);
    multiply<Words>(values_, panel.grad_out, count, size / kValues, lookahead,
                    [&](F32 dot, int key, int lane) PK_INLINE_LAMBDA {
                      store(&pulls_[key][lane], (dot - load(panel.mean + lane)) * scale);
                    });
    differentiate(p * kPanel, count);
    multiply<Words>(key_columns_, pulls_, size, count / kValues, lookahead,
                    [&](F32 sum, int d, int lane) PK_INLINE_LAMBDA {
                      store(&panel.grad_q[d][lane], load(&panel.grad_q[d][lane]) + sum);
                    });
  }

  // Fills the panel's part of weights_ and slopes_, and turns pulls_ into words of slopes.
  PK_INLINE void differentiate(int first_row, int count) {
    for (int word = 0; word < count / kValues; ++word) {
      PK_UNROLL for (int lane = 0; lane < kPanel; lane += kPairLanes) {
        F32 slopes[2][kValues];
        PK_UNROLL for (int n = 0; n < kValues; ++n) {
          const int key = word * kValues + n, at = (first_row + lane) / kValues;
          const Pair logits = load_halves(&logits_[key][lane]),
                     pulls = load_halves(&pulls_[key][lane]);
          const Pair weights = {weight_of<kValues == 2>(logits.first),
                                weight_of<kValues == 2>(logits.second)};
          slopes[0][n] = weights.first * pulls.first, slopes[1][n] = weights.second * pulls.second;
          store_words(&weights_[key][at], weights);
          store_words(&slopes_[key][at], {slopes[0][n], slopes[1][n]});
        }
        store_halves(&pulls_[word][lane], {word_of(slopes[0]), word_of(slopes[1])});
      }
    }
  }

  static PK_INLINE void store_words(float* to, Pair values) {
    kValues == 1 ? store_halves(to, values) : store_halves(reinterpret_cast<Bf16*>(to), values);
  }

  static void add_to_keys(const KeySums& sums, const ByKey& left, const Across& right,
                          const Task& task, const KeyBlock& block, Lookahead& lookahead) {
    const Attention& a = task.a;
    const int64_t own = task.keys.batch * a.k.shape[1] + task.keys.first, prefix = prefix_keys(a);
    int64_t offsets[L::kKeys];
    for (int n = 0; n < block.count; ++n) {
      offsets[n] = (block.position[n] + (block.position[n] < prefix ? 0 : own)) * kPanel;
    }
    const int count = block.count;
    for (int d = 0; d < a.k.shape[3]; d += kPanel) {
      float* const first = sums.at(task.kv_head, d, 0);
      // The sums outgrow L2, so each panel asks for the next. The last asks for the next block's.
      const bool is_last = d + kPanel >= a.k.shape[3];
      const float* const later =
          sums.at(task.kv_head, is_last ? 0 : d + kPanel, is_last ? count : 0);
      multiply<Words>(left, right[d / kPanel], round_up(count, 2), ceil_div(task.rows, kValues),
                      lookahead, [&](F32 sum, int key, int lane) PK_INLINE_LAMBDA {
                        if (key == count) return;
                        prefetch_line(later + offsets[key] + lane);
                        float* at = first + offsets[key] + lane;
                        store(at, load(at) + sum);
                      });
    }
  }

  Panel panels_[kTaskRows / kPanel];
  Across q_, grad_out_;
  typename L::KeyRows keys_, values_;
  typename L::KeyColumns key_columns_;
  typename L::Logits logits_, pulls_;
  ByKey weights_, slopes_;
};

template <class Words>
class BackwardJob {
 public:
  BackwardJob(const Backward& b, Arena& arena)
      : b_(b),
        a_(forward_call(b)),
        gradients_(arena.take<TaskGradients<Words>>()),
        grad_k_(a_, arena),
        grad_v_(a_, arena),
        turns_(a_, kTaskRows, arena) {
    arena.keep_for_phases(3);
  }

  int64_t most_workers() const { return workers_for(a_); }

  void run(const Worker& worker) {
    if (worker.phase == 0) return clear(worker);
    if (worker.phase == 1) return run_tasks(worker);
    grad_k_.write(b_.grad_k, b_.grad_prefix_k, worker);
    grad_v_.write(b_.grad_v, b_.grad_prefix_v, worker);
  }

 private:
  static constexpr int kTaskRows = TaskGradients<Words>::kTaskRows;

  void clear(const Worker& worker) const {
    grad_k_.clear(worker);
    grad_v_.clear(worker);
    if (worker.index) return;
    turns_.clear();
    for_unused_rows(a_, [&](int64_t token, int64_t head) {
      zero_row(row_of(b_.grad_q, 3, 0, token, head), a_.q.shape[3]);
    });
  }

  void run_tasks(const Worker& worker) {
    Tasks tasks(a_, kTaskRows, 0);
    for (int64_t number; (number = claim_task(worker)) < turns_.most_tasks();) {
      const Task* task = tasks.at(number);
      if (!task) return;
      gradients_->run(*task, b_, grad_k_, grad_v_, turns_.of(*task, number));
    }
  }

  const Backward& b_;
  const Attention a_;
  TaskGradients<Words>* const gradients_;
  const KeySums grad_k_, grad_v_;
  const Turns turns_;
};

}  // namespace

extern const Kernel<Backward> kCausalAttentionBackward =
    kernel_by_words<BackwardJob, Backward, true, 3>();

}  // namespace pk::PK_ISA
