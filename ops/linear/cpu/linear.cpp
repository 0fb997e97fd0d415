// Linear layers on one input.
//
// Tokens go in rounds that fit L3. In one phase the workers stage them together, and in the next a
// task is a block of them by a block of one layer's outputs. If there is only one vector of tokens,
// each worker stages them for itself and takes one long run of each weight.
#include "product.h"

namespace pk::PK_ISA {
namespace {

constexpr int64_t kRoundBytes = 8 << 20;
// Each round reads all the weights from memory.
constexpr int64_t kFewestBlocks = 3;

class LinearJob {
 public:
  LinearJob(const pk_linear_args& a, Arena& arena)
      : a_(a),
        kernels_(kernels_for(a.format, a.x, a.weight, a.scale)),
        tokens_(a.x.shape[0]),
        inputs_(a.x.shape[1]),
        pitch_(kernels_.pitch(inputs_)),
        block_(even_block(tokens_)),
        product_(kernels_, a.x.dtype, inputs_, tokens_ > kFewTokens, arena) {
    add_layer(a.weight, a.scale, a.bias, a.out);
    add_layer(a.weight1, a.scale1, a.bias1, a.out1);
    add_layer(a.weight2, a.scale2, a.bias2, a.out2);
    add_layer(a.weight3, a.scale3, a.bias3, a.out3);
    if (a.is_gated) layer_count_ = 1;
    if (tokens_ <= kLanes) {
      words_ = arena.take((tokens_ > kFewTokens ? kLanes : tokens_) * pitch_);
      return;
    }
    const int64_t blocks = ceil_div(tokens_, block_);
    const int64_t most = max<int64_t>(kRoundBytes / (block_ * pitch_ * 4), kFewestBlocks);
    round_ = ceil_div(blocks, ceil_div(blocks, most)) * block_;
    words_ = arena.share(round_ * pitch_);
    arena.keep_for_phases(2 * ceil_div(tokens_, round_));
  }

  // About 10 us of work for each.
  int64_t most_workers() const {
    return all_outputs_ * inputs_ * min<int64_t>(ceil_div(tokens_, 4), 1024) >> 16;
  }

  void run(const Worker& worker) {
    if (tokens_ == 0 || all_outputs_ == 0) return;
    if (tokens_ <= kLanes) return run_alone(worker);
    const int64_t first = worker.phase / 2 * round_;
    const Range tokens = {first, min(first + round_, tokens_)};
    worker.phase % 2 ? multiply(worker, tokens) : stage(worker, tokens);
  }

 private:
  struct Layer {
    Matrix weight;
    const pk_tensor* out;
  };

  void add_layer(const pk_tensor& weight, const pk_tensor& scale, const pk_tensor& bias,
                 const pk_tensor& out) {
    if (weight.dtype == PK_ABSENT) return;
    Layer& layer = layers_[layer_count_++] = {matrix_of(weight, scale, 0, 0, inputs_), &out};
    if (bias.dtype != PK_ABSENT) layer.weight.bias = row_of(bias, 0, 0);
    all_outputs_ += weight.shape[0];
  }

  int64_t most_outputs() const { return a_.is_gated ? kOutputs / 2 : kOutputs; }

  Staged block_at(Range tokens, int64_t number) const {
    const int count = min(block_, tokens.end - tokens.begin - number * block_);
    return {words_ + number * block_ * pitch_, pitch_, count, tokens_ <= kFewTokens};
  }

  void write(const Layer& layer, const Staged& x, int64_t token, Range outputs) {
    const Tokens out = tokens_of(*layer.out, token);
    if (!a_.is_gated) return product_.write(out, x, layer.weight, outputs);
    product_.write_gated(out, x, layer.weight, layers_[1].weight, a_.limit, outputs);
  }

  void run_alone(const Worker& worker) {
    const Staged x = block_at({0, tokens_}, 0);
    product_.stage(x, 0, tokens_of(a_.x), inputs_);
    for (int i = 0; i < layer_count_; ++i) {
      const int64_t outputs = layers_[i].out->shape[1];
      const Range share = share_of(ceil_div(outputs, 32), worker);
      const int64_t end = min(share.end * 32, outputs);
      for (int64_t n = share.begin * 32; n < end; n += most_outputs()) {
        write(layers_[i], x, 0, {n, min(n + most_outputs(), end)});
      }
    }
  }

  void stage(const Worker& worker, Range tokens) {
    for (int64_t t; (t = claim_task(worker) * kLanes) < tokens.end - tokens.begin;) {
      const Tokens x = tokens_of(a_.x, tokens.begin + t / block_ * block_);
      product_.stage(block_at(tokens, t / block_), t % block_ / kLanes, x, inputs_);
    }
  }

  void multiply(const Worker& worker, Range tokens) {
    const int64_t blocks = ceil_div(tokens.end - tokens.begin, block_);
    int64_t task = claim_task(worker), earlier = 0;
    for (int i = 0; i < layer_count_; ++i) {
      const int64_t outputs = layers_[i].out->shape[1];
      const int64_t width = even_width(outputs, most_outputs(), ceil_div(worker.count, blocks));
      const int64_t tasks = ceil_div(outputs, width) * blocks;
      for (; task - earlier < tasks; task = claim_task(worker)) {
        const int64_t block = (task - earlier) % blocks, n = (task - earlier) / blocks * width;
        write(layers_[i], block_at(tokens, block), tokens.begin + block * block_,
              {n, min(n + width, outputs)});
      }
      earlier += tasks;
    }
  }

  const pk_linear_args& a_;
  const Kernels& kernels_;
  const int64_t tokens_, inputs_, pitch_, block_;
  Product product_;
  Layer layers_[4];
  int layer_count_ = 0;
  int64_t all_outputs_ = 0;
  int64_t round_ = 0;  // tokens
  float* words_;
};

}  // namespace

extern const Kernel<pk_linear_args> kLinear = kernel_of<LinearJob, pk_linear_args>(false);

}  // namespace pk::PK_ISA
