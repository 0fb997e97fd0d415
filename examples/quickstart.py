"""Call four of the operators directly, as docs/operators.md describes them."""

import torch

from prefillkit import ops

x, weight = torch.randn(1, 2048, 5120).bfloat16(), torch.randn(5120, 4).bfloat16()
g, beta = -torch.rand(1, 2048, 24), torch.rand(1, 2048, 24)  # Qwen3.5-27B at TP 2
q, k, v = ops.causal_conv1d_qkv(x, weight, q_dim=1024, k_dim=1024, v_dim=3072)
o, state = ops.chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True)
assert state is not None
q, k, v, g, beta = (t[:, -1:] for t in (q, k, v, g, beta))  # decode a token, in place on the state
o_next = ops.gated_delta_rule_update(q, k, v, g, beta, state, state_v_first=False)
fp8, scales = ops.fused_transpose_split_quant(x[0], tokens_per_expert=[512, 0, 1536])
print(o.shape, o_next.shape, fp8[2].shape, fp8[2].dtype)
