// aclnnCausalConv1dQkv over pk_conv1d_qkv. The workspace holds the kernel's, then the int arrays.
#include "../../runtime/aclnn/executor.h"
#include "../abi.h"
#include "aclnn_causal_conv1d_qkv.h"
#include "arguments.h"

namespace pk::aclnn {
namespace {

constexpr char kName[] = "aclnnCausalConv1dQkv";

// [T, D] is one batch entry of packed sequences, or else T sequences of one token.
pk_tensor batched_x(const ConvArguments& a) {
  const pk_tensor& x = a.x.view();
  if (a.x.rank() == 3) return x;
  return a.packed() ? batch_of_one(x) : swap_axes(batch_of_one(x), 0);
}

// The C ABI keeps as many inputs as it is shown columns, and wants no spare slots without indices.
pk_tensor used_cache(const ConvArguments& a) {
  pk_tensor cache = swap_axes(a.conv_states.view(), 1);
  if (!a.slots.present()) cache.shape[0] = a.sequences();
  if (!a.accepted.present()) cache.shape[2] = a.history();
  return cache;
}

class ConvCall final : public Call {
 public:
  explicit ConvCall(const ConvArguments& a) {
    validate(a);
    args_.size = sizeof args_;
    args_.x = batched_x(a);
    args_.weight = swap_axes(a.weight.view(), 0);
    if (a.bias.elements() > 0) args_.bias = a.bias.view();
    args_.out = {a.y.view().data, a.y.view().dtype, {a.y.elements()}, {1}};
    args_.conv_states = used_cache(a);
    args_.all_have_state = a.run_mode == kDecode;
    args_.pad_slot_id = a.pad_slot_id;
    args_.pad_slot_id_is_set = 1;
    if (a.activation_mode == kSiluAndPackedQkv) {
      args_.flags = PK_CONV1D_SILU | PK_CONV1D_L2NORM;
      args_.q_dim = a.q_dim;
      args_.k_dim = a.k_dim;
      args_.head_dim = a.head_dim;
    } else {
      // With every channel in V, y is laid out as x is.
      args_.flags = a.activation_mode == kSilu ? PK_CONV1D_SILU : 0;
      args_.head_dim = 1;
    }
    if (a.packed()) starts_ = table_.add(a.starts);
    slots_ = table_.add(a.slots);
    resumes_ = table_.add(a.resumes);
    accepted_ = table_.add(a.accepted);
  }

  int64_t workspace_bytes(const pk_context& context) const override {
    // The query reads no index, so the host's copy serves.
    const pk_conv1d_qkv_args args = with_table_at(table_.data());
    int64_t bytes = 0;
    check(pk_conv1d_qkv_workspace(&args, &context, &bytes));
    return (bytes + 63) / 64 * 64 + table_.bytes();
  }

  void launch(const pk_context& given) const override {
    pk_context context = given;
    // The first phase has checked them. An empty sequence may repeat a slot here.
    context.trusts_indices = 1;
    context.workspace_bytes -= table_.bytes();
    void* table = static_cast<char*>(context.workspace) + context.workspace_bytes;
    table_.upload(table, context.stream);
    const pk_conv1d_qkv_args args = with_table_at(table);
    check(pk_conv1d_qkv(&args, &context));
  }

 private:
  pk_conv1d_qkv_args with_table_at(const void* table) const {
    pk_conv1d_qkv_args args = args_;
    args.cu_seqlens = starts_.in(table);
    args.cache_indices = slots_.in(table);
    args.has_initial_state = resumes_.in(table);
    args.num_accepted_tokens = accepted_.in(table);
    return args;
  }

  pk_conv1d_qkv_args args_{};
  IndexTable table_;
  IndexTable::Place starts_, slots_, resumes_, accepted_;
};

}  // namespace
}  // namespace pk::aclnn

aclnnStatus aclnnCausalConv1dQkvGetWorkspaceSize(
    const aclTensor* x, const aclTensor* weight, const aclTensor* bias, const aclTensor* convStates,
    const aclIntArray* queryStartLoc, const aclIntArray* cacheIndices,
    const aclIntArray* initialStateMode, const aclIntArray* numAcceptedTokens,
    int64_t activationMode, int64_t padSlotId, int64_t runMode, int64_t qDim, int64_t kDim,
    int64_t vDim, int64_t headDim, const aclTensor* y, uint64_t* workspaceSize,
    aclOpExecutor** executor) {
  using namespace pk::aclnn;
  return first_phase(kName, workspaceSize, executor, [&] {
    return std::make_unique<ConvCall>(ConvArguments{
        {"x", x, Dtypes::kHalves},
        {"weight", weight, Dtypes::kFloats},
        bias ? Tensor("bias", bias, Dtypes::kFloats) : Tensor(),
        {"convStates", convStates, Dtypes::kFloats},
        {"queryStartLoc", queryStartLoc},
        {"cacheIndices", cacheIndices},
        {"initialStateMode", initialStateMode},
        {"numAcceptedTokens", numAcceptedTokens},
        activationMode,
        padSlotId,
        runMode,
        qDim,
        kDim,
        vDim,
        headDim,
        {"y", y, Dtypes::kHalves},
    });
  });
}

aclnnStatus aclnnCausalConv1dQkv(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                 aclrtStream stream) {
  return pk::aclnn::second_phase(pk::aclnn::kName, workspace, workspaceSize, executor, stream);
}
