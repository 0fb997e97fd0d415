"""The draft's arithmetic."""

import torch

from tests.distributed.deepseek import SLIDING, build, build_draft, stock
from tests.distributed.serving import assert_same, tokens


def test_is_a_stock_one_layer_model_on_the_mixed_streams():
    target, ids, streams = stock(), tokens(2, 20), torch.randn(2, 20, 4, 48)
    draft = build_draft(target)
    twin = build(num_hidden_layers=1, layer_types=[SLIDING], mlp_layer_types=["moe"])
    twin.model.load_state_dict(draft.state_dict(), strict=False)
    twin.lm_head = target.lm_head

    def norm(x, module):
        return torch.nn.functional.rms_norm(x, (48,), module.weight, 1e-6)

    embedded = norm(target.model.embed_tokens(ids), draft.enorm) @ draft.e_proj.weight.T
    mixed = embedded[:, :, None] + norm(streams, draft.hnorm) @ draft.h_proj.weight.T
    twin.model.layers[0].register_forward_pre_hook(lambda *_: (mixed,))
    assert_same(draft(ids, streams).logits, twin(ids).logits)
