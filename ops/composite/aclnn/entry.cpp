// aclnnMegaGdnPrefillOp, as steps on one stream: the moves in each cache, the convolution, the
// delta rule with its gates, and the gated norm. What passes between them lies in the workspace.
#include <cmath>

#include "../../conv1d_qkv/abi.h"
#include "../../gated_delta/abi.h"
#include "../../gated_norm/abi.h"
#include "../../runtime/aclnn/executor.h"
#include "../abi.h"
#include "aclnn_mega_gdn_prefill_op.h"
#include "arguments.h"

namespace pk::aclnn {
namespace {

constexpr char kName[] = "aclnnMegaGdnPrefillOp";
constexpr int64_t kHeadSize = PrefillArguments::kHeadSize;
constexpr double kNormEpsilon = 1e-6;
// As CANN's allocator aligns, so that rows do not straddle cache lines.
constexpr uintptr_t kAlignment = 512;

// The steps of a call whose workspace is at a given address.
class Steps {
 public:
  Steps(const PrefillArguments& a, uintptr_t workspace)
      : a_(a), start_(workspace), end_(workspace) {
    const int64_t dtype = a.mixed_qkv.view().dtype, tokens = a.tokens();
    conv_moves_ = moves_in(a.conv);
    // xLLM keeps drafts in the rows after the history, and they go along with it.
    conv_moves_.moves_all = a.conv.before.size(1) > a.history();
    ssm_moves_ = moves_in(a.ssm);
    // The convolution writes these three as one buffer.
    q_ = take(dtype, {1, tokens, a.key_heads(), kHeadSize});
    k_ = take(dtype, {1, tokens, a.key_heads(), kHeadSize}, 1);
    v_ = take(dtype, {1, tokens, a.heads(), kHeadSize}, 1);
    core_ = take(dtype, {1, tokens, a.heads(), kHeadSize});
    rest_ = take(dtype, {0}).data;
  }

  // Also makes every step's own checks, so that no step is refused after another has run.
  int64_t workspace_bytes(const pk_context& context) const {
    int64_t most = 0;
    for_each([&](const auto& args, auto query, auto) {
      int64_t bytes = 0;
      check(query(&args, &context, &bytes));
      most = std::max(most, bytes);
    });
    return own_bytes() + most;
  }

  void launch(pk_context context) const {
    context.workspace = rest_;
    context.workspace_bytes -= own_bytes();
    // The moves check every slot.
    context.trusts_indices = 1;
    for_each([&](const auto& args, auto, auto run) { check(run(&args, &context)); });
  }

 private:
  template <class Body>
  void for_each(Body body) const {
    body(conv_moves_, pk_private_move_slots_workspace, pk_private_move_slots);
    body(ssm_moves_, pk_private_move_slots_workspace, pk_private_move_slots);
    body(convolution(), pk_conv1d_qkv_workspace, pk_conv1d_qkv);
    body(delta_rule(), pk_gated_delta_chunk_workspace, pk_gated_delta_chunk);
    body(norm(), pk_private_gated_norm_workspace, pk_private_gated_norm);
  }

  int64_t own_bytes() const { return end_ - start_; }

  // The next part of the workspace, as a contiguous tensor of int32 or of 16-bit floats.
  pk_tensor take(int64_t dtype, std::initializer_list<int64_t> shape,
                 uintptr_t alignment = kAlignment) {
    end_ += (start_ - end_) % alignment;
    pk_tensor tensor{reinterpret_cast<void*>(end_), dtype, {}, {}};
    std::copy(shape.begin(), shape.end(), tensor.shape);
    int64_t elements = 1;
    for (int axis = shape.size(); axis-- > 0; elements *= tensor.shape[axis]) {
      tensor.stride[axis] = elements;
    }
    end_ += elements * (dtype == PK_INT32 ? 4 : 2);
    return tensor;
  }

  static pk_tensor flat_slots(const Tensor& cache) {
    const pk_tensor& view = cache.view();
    const int64_t width = cache.elements() / std::max<int64_t>(cache.size(0), 1);
    return {view.data, view.dtype, {view.shape[0], width}, {view.stride[0], 1}};
  }

  // A contiguous tensor, with a row for each head of each token.
  pk_tensor head_rows(const pk_tensor& heads) const {
    return {heads.data, heads.dtype, {a_.tokens() * a_.heads(), kHeadSize}, {kHeadSize, 1}};
  }

  pk_move_slots_args moves_in(const CacheArguments& cache) {
    pk_move_slots_args args{};
    args.size = sizeof args;
    args.states = flat_slots(cache.after);
    args.source = flat_slots(cache.before);
    args.read_indices = cache.read_indices.view();
    args.write_indices = cache.write_indices.view();
    args.cu_seqlens = a_.cu_seqlens.view();
    args.tokens = a_.tokens();
    args.out = take(PK_INT32, {a_.sequences()});
    return args;
  }

  pk_conv1d_qkv_args convolution() const {
    pk_conv1d_qkv_args args{};
    args.size = sizeof args;
    args.x = batch_of_one(a_.mixed_qkv.view());
    args.weight = swap_axes(a_.conv_weight.view(), 0);
    args.out = {q_.data, q_.dtype, {a_.mixed_qkv.elements()}, {1}};
    args.q_dim = args.k_dim = a_.key_heads() * kHeadSize;
    args.head_dim = kHeadSize;
    args.flags = PK_CONV1D_SILU | PK_CONV1D_L2NORM;
    args.cu_seqlens = a_.cu_seqlens.view();
    args.conv_states = swap_axes(a_.conv.after.view(), 1);
    args.conv_states.shape[2] = a_.history();
    args.cache_indices = conv_moves_.write_indices;
    args.read_indices = conv_moves_.out;
    args.all_have_state = 1;
    return args;
  }

  pk_gated_delta_args delta_rule() const {
    pk_gated_delta_args args{};
    args.size = sizeof args;
    args.q = q_;
    args.k = k_;
    args.v = v_;
    args.g = batch_of_one(a_.a.view());
    args.A_log = a_.a_log.view();
    args.dt_bias = a_.dt_bias.view();
    args.beta = batch_of_one(a_.b.view());
    args.use_beta_sigmoid_in_kernel = 1;
    args.out = core_;
    args.scale = 1 / std::sqrt(double{kHeadSize});
    args.cu_seqlens = a_.cu_seqlens.view();
    args.states = a_.ssm.after.view();
    args.state_indices = ssm_moves_.write_indices;
    args.state_indices.shape[1] = 1;
    args.read_indices = ssm_moves_.out;
    args.all_have_state = 1;
    return args;
  }

  pk_gated_norm_args norm() const {
    pk_gated_norm_args args{};
    args.size = sizeof args;
    args.x = head_rows(core_);
    args.weight = a_.norm_weight.view();
    args.gate = head_rows(a_.z.view());
    args.out = head_rows(a_.norm_output.view());
    args.eps = kNormEpsilon;
    return args;
  }

  const PrefillArguments& a_;
  const uintptr_t start_;
  uintptr_t end_;
  pk_move_slots_args conv_moves_, ssm_moves_;
  pk_tensor q_, k_, v_;
  // The delta rule's output.
  pk_tensor core_;
  // The steps' own workspace.
  void* rest_;
};

class PrefillCall final : public Call {
 public:
  explicit PrefillCall(const PrefillArguments& a) : a_(a) { validate(a_); }

  int64_t workspace_bytes(const pk_context& context) const override {
    // The queries read no tensor, so any address serves that is not null.
    return Steps(a_, kAlignment).workspace_bytes(context);
  }

  void launch(const pk_context& context) const override {
    Steps(a_, reinterpret_cast<uintptr_t>(context.workspace)).launch(context);
  }

 private:
  const PrefillArguments a_;
};

}  // namespace
}  // namespace pk::aclnn

aclnnStatus aclnnMegaGdnPrefillOpGetWorkspaceSize(
    const aclTensor* mixedQkv, const aclTensor* b, const aclTensor* a, const aclTensor* z,
    const aclTensor* convWeight, const aclTensor* convState, const aclTensor* aLog,
    const aclTensor* dtBias, const aclTensor* convStateReadIndices,
    const aclTensor* convStateWriteIndices, const aclTensor* ssmStateReadIndices,
    const aclTensor* ssmStateWriteIndices, const aclTensor* ssmCache,
    const aclTensor* /*maskLower*/, const aclTensor* /*maskFull*/,
    const aclTensor* /*minusIdentity*/, const aclTensor* cuSeqlens, const aclTensor* normWeight,
    int64_t /*fftsAddr*/, int64_t /*numMatrices*/, const aclTensor* normOutput,
    const aclTensor* convStateOut, const aclTensor* ssmCacheOut, uint64_t* workspaceSize,
    aclOpExecutor** executor) {
  using namespace pk::aclnn;
  return first_phase(kName, workspaceSize, executor, [&] {
    return std::make_unique<PrefillCall>(PrefillArguments{
        {"mixedQkv", mixedQkv, Dtypes::kHalves},
        {"b", b, Dtypes::kFloats},
        {"a", a, Dtypes::kFloats},
        {"z", z, Dtypes::kHalves},
        {"convWeight", convWeight, Dtypes::kFloats},
        {"aLog", aLog, Dtypes::kFloats},
        {"dtBias", dtBias, Dtypes::kFloats},
        {
            {"convState", convState, Dtypes::kFloats},
            {"convStateReadIndices", convStateReadIndices, Dtypes::kIndices},
            {"convStateWriteIndices", convStateWriteIndices, Dtypes::kIndices},
            {"convStateOut", convStateOut, Dtypes::kFloats},
        },
        {
            {"ssmCache", ssmCache, Dtypes::kFloats},
            {"ssmStateReadIndices", ssmStateReadIndices, Dtypes::kIndices},
            {"ssmStateWriteIndices", ssmStateWriteIndices, Dtypes::kIndices},
            {"ssmCacheOut", ssmCacheOut, Dtypes::kFloats},
        },
        {"cuSeqlens", cuSeqlens, Dtypes::kIndices},
        {"normWeight", normWeight, Dtypes::kFloats},
        {"normOutput", normOutput, Dtypes::kHalves},
    });
  });
}

aclnnStatus aclnnMegaGdnPrefillOp(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                  aclrtStream stream) {
  return pk::aclnn::second_phase(pk::aclnn::kName, workspace, workspaceSize, executor, stream);
}
