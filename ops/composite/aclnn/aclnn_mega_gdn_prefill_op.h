/* Qwen3.5's prefill from the convolution to the gated norm, as one ACLNN operator. docs/aclnn.md is
 * the manual. */
#ifndef PREFILLKIT_ACLNN_MEGA_GDN_PREFILL_OP_H_
#define PREFILLKIT_ACLNN_MEGA_GDN_PREFILL_OP_H_

#include <aclnn/acl_meta.h>

extern "C" {

/* The three masks, fftsAddr and numMatrices are not read. The masks may be null. */
__attribute__((visibility("default"))) aclnnStatus aclnnMegaGdnPrefillOpGetWorkspaceSize(
    const aclTensor* mixedQkv, const aclTensor* b, const aclTensor* a, const aclTensor* z,
    const aclTensor* convWeight, const aclTensor* convState, const aclTensor* aLog,
    const aclTensor* dtBias, const aclTensor* convStateReadIndices,
    const aclTensor* convStateWriteIndices, const aclTensor* ssmStateReadIndices,
    const aclTensor* ssmStateWriteIndices, const aclTensor* ssmCache, const aclTensor* maskLower,
    const aclTensor* maskFull, const aclTensor* minusIdentity, const aclTensor* cuSeqlens,
    const aclTensor* normWeight, int64_t fftsAddr, int64_t numMatrices, const aclTensor* normOutput,
    const aclTensor* convStateOut, const aclTensor* ssmCacheOut, uint64_t* workspaceSize,
    aclOpExecutor** executor);

__attribute__((visibility("default"))) aclnnStatus aclnnMegaGdnPrefillOp(void* workspace,
                                                                         uint64_t workspaceSize,
                                                                         aclOpExecutor* executor,
                                                                         aclrtStream stream);
}

#endif
