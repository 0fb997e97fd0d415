// Routed experts.
//
// The first phase sorts the choices by expert, and cuts them into blocks of one expert's tokens.
// Blocks then go in rounds that fit L3, of four phases each: gather and stage the tokens, gate
// them, stage that, and project it down. In the last, a task is a range of columns, to which it
// adds every block in turn. So each token's experts are summed in their order, with no buffer
// between.
#include "../../runtime/sequences.h"
#include "product.h"

namespace pk::PK_ISA {
namespace {

constexpr int64_t kRoundBytes = 4 << 20;

class ExpertsJob {
 public:
  ExpertsJob(const pk_routed_experts_args& a, Arena& arena)
      : a_(a),
        kernels_(kernels_for(a.format, a.x, a.gate, a.gate_scale)),
        experts_(a.gate.shape[0]),
        hidden_(a.x.shape[1]),
        width_(a.gate.shape[1]),
        slots_(a.choices.shape[0] * a.choices.shape[1]),
        pitch_(kernels_.pitch(max(hidden_, width_))),
        round_(max<int64_t>(kRoundBytes / (pitch_ * 4), 3 * kTokens)),
        rounds_(ceil_div(slots_, round_)),
        product_(kernels_, a.x.dtype, max(hidden_, width_), slots_ > kFewTokens, arena),
        ends_(arena.share<int32_t>(experts_ + 1)),
        tokens_(arena.share<int32_t>(slots_)),
        shares_(arena.share(slots_)),
        blocks_(arena.share<Block>(min(experts_, slots_) + slots_ / kTokens)),
        first_blocks_(arena.share<int32_t>(rounds_ + 1)) {
    // A round ends with a whole block, and padding at most doubles it.
    const int64_t most = min(slots_, round_ + kTokens);
    words_ = arena.share(2 * most * pitch_);
    gated_ = arena.share<char>(most * width_ * element_bytes(a.x.dtype));
    arena.keep_for_phases(1 + 4 * rounds_);
  }

  // About 40 us of work for each.
  int64_t most_workers() const { return min<int64_t>(slots_, 1024) * hidden_ * width_ >> 17; }

  void run(const Worker& worker) {
    if (worker.phase == 0) return start(worker);
    const int64_t round = (worker.phase - 1) / 4, step = (worker.phase - 1) % 4;
    const Range blocks = {first_blocks_[round], first_blocks_[round + 1]};
    if (blocks.begin == blocks.end) return;
    first_slot_ = blocks_[blocks.begin].slot;
    if (step == 1) return gate(worker, blocks);
    if (step == 3) return project_down(worker, blocks);
    stage(worker, blocks, step == 0);
  }

 private:
  struct Block {
    int32_t expert, slot, count;
    int32_t row;  // among its round's staged tokens
    bool is_few;
  };

  void start(const Worker& worker) {
    if (worker.index == 0) sort(), cut_blocks();
    for (int64_t first; hidden_ > 0 && (first = claim_task(worker) * 32) < a_.out.shape[0];) {
      for (int64_t t = first; t < min(first + 32, a_.out.shape[0]); ++t) {
        zero(reinterpret_cast<float*>(row_of(a_.out, 1, t).data), hidden_);
      }
    }
  }

  template <class Body>
  void for_choices(Body body) const {
    for (int64_t t = 0; t < a_.choices.shape[0]; ++t) {
      for (int64_t k = 0; k < a_.choices.shape[1]; ++k) {
        const int64_t expert = index_at(a_.choices, t, k);
        if (expert >= 0 && expert < experts_) body(t, k, expert);
      }
    }
  }

  void sort() {
    __builtin_memset(ends_, 0, (experts_ + 1) * sizeof *ends_);
    for_choices([&](int64_t, int64_t, int64_t expert) { ++ends_[expert + 1]; });
    for (int64_t expert = 0; expert < experts_; ++expert) ends_[expert + 1] += ends_[expert];
    for_choices([&](int64_t t, int64_t k, int64_t expert) {
      float share[kPairLanes];
      read_row(share, row_of(a_.shares, 1, t, k), 1);
      const int32_t slot = ends_[expert]++;
      tokens_[slot] = t, shares_[slot] = share[0];
    });
  }

  void cut_blocks() {
    int32_t count = 0, round = 0, row = 0;
    for (int32_t expert = 0, slot = 0; expert < experts_; ++expert) {
      const int32_t tokens = ends_[expert] - slot, most = even_block(tokens);
      while (slot < ends_[expert]) {
        for (; round * round_ <= slot; row = 0) first_blocks_[round++] = count;
        const Block block = {expert, slot, min(most, ends_[expert] - slot), row,
                             tokens <= kFewTokens};
        blocks_[count++] = block;
        slot += block.count, row += block.is_few ? block.count : round_up(block.count, kLanes);
      }
    }
    while (round <= rounds_) first_blocks_[round++] = count;
  }

  Matrix matrix(const Block& block, int which) const {
    const pk_tensor& weight = which == 0 ? a_.gate : which == 1 ? a_.up : a_.down;
    const pk_tensor& scale = which == 0 ? a_.gate_scale : which == 1 ? a_.up_scale : a_.down_scale;
    Matrix m = matrix_of(weight, scale, 1, block.expert, which == 2 ? width_ : hidden_);
    if (a_.addresses) {
      m.data = static_cast<const char*>(a_.addresses[6 * block.expert + which]);
      m.scales = static_cast<const char*>(a_.addresses[6 * block.expert + 3 + which]);
    }
    return m;
  }

  Staged staged(const Block& block, int64_t inputs) const {
    const int64_t pitch = kernels_.pitch(inputs);
    return {words_ + block.row * pitch, pitch, block.count, block.is_few};
  }

  Tokens chosen(const Block& block, const pk_tensor& of) const {
    return {row_of(of, 1, 0), of.stride[0], tokens_ + block.slot};
  }

  Tokens gated(const Block& block) const {
    const int64_t offset = (block.slot - first_slot_) * width_ * element_bytes(a_.x.dtype);
    return {{gated_ + offset, a_.x.dtype, 1}, width_};
  }

  void stage(const Worker& worker, Range blocks, bool is_input) {
    const int64_t inputs = is_input ? hidden_ : width_;
    int64_t task = claim_task(worker), earlier = 0;
    for (int64_t b = blocks.begin; b < blocks.end; ++b) {
      const Staged to = staged(blocks_[b], inputs);
      const Tokens from = is_input ? chosen(blocks_[b], a_.x) : gated(blocks_[b]);
      for (; task - earlier < to.groups(); task = claim_task(worker)) {
        product_.stage(to, task - earlier, from, inputs);
      }
      earlier += to.groups();
    }
  }

  void gate(const Worker& worker, Range blocks) {
    const int64_t count = blocks.end - blocks.begin;
    const int64_t width = even_width(width_, kOutputs / 2, ceil_div(worker.count, count));
    const int64_t parts = ceil_div(width_, width);
    for (int64_t task; (task = claim_task(worker)) < count * parts;) {
      const Block& block = blocks_[blocks.begin + task / parts];
      const int64_t n = task % parts * width;
      const Tokens kept[] = {{row_of(a_.kept, 1, block.slot), a_.kept.stride[0]},
                             {row_of(a_.kept, 1, block.slot, width_), a_.kept.stride[0]}};
      product_.write_gated(gated(block), staged(block, hidden_), matrix(block, 0), matrix(block, 1),
                           a_.limit, {n, min(n + width, width_)},
                           a_.kept.dtype == PK_ABSENT ? nullptr : kept);
    }
  }

  void project_down(const Worker& worker, Range blocks) {
    const int64_t width = even_width(hidden_, kOutputs, worker.count);
    for (int64_t n; (n = claim_task(worker) * width) < hidden_;) {
      for (const Block* block = blocks_ + blocks.begin; block < blocks_ + blocks.end; ++block) {
        product_.add(chosen(*block, a_.out), shares_ + block->slot, staged(*block, width_),
                     matrix(*block, 2), {n, min(n + width, hidden_)});
      }
    }
  }

  const pk_routed_experts_args& a_;
  const Kernels& kernels_;
  const int64_t experts_, hidden_, width_, slots_, pitch_;
  const int64_t round_, rounds_;  // the slots in one, and their number
  Product product_;
  int32_t* const ends_;  // of each expert's slots
  int32_t* const tokens_;
  float* const shares_;
  Block* const blocks_;
  int32_t* const first_blocks_;  // of each round
  float* words_;
  char* gated_;
  int64_t first_slot_ = 0;  // of this round
};

}  // namespace

extern const Kernel<pk_routed_experts_args> kRoutedExperts =
    kernel_of<ExpertsJob, pk_routed_experts_args>(false);

}  // namespace pk::PK_ISA
