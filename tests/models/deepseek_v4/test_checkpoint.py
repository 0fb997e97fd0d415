"""Reading the draft's weights."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import tests.distributed.deepseek  # noqa: F401 (skips this file on an older transformers)
from prefillkit.distributed import MtpDraft
from tests.distributed.deepseek import build, build_draft, stock
from tests.distributed.serving import assert_same, tokens
from tests.models.deepseek_v4.packed import checkpoint_of


def load(stored, folder, model=None):
    save_file(stored, folder / "model.safetensors")
    return MtpDraft.from_pretrained(folder, model or stock())


def test_loads_deepseeks_names(tmp_path):
    # Past ten experts, sorting by name would put them in the wrong order.
    model = build(n_routed_experts=12)
    draft = build_draft(model)
    stored = checkpoint_of(draft)
    stored |= {name: torch.zeros(1) for name in ("mtp.0.emb.tok_emb.weight", "norm.weight")}
    loaded = load(stored, tmp_path, model)
    torch.testing.assert_close(loaded.state_dict(), draft.state_dict(), rtol=0, atol=0)


def test_reads_only_the_shards_that_hold_the_draft(tmp_path):
    draft = build_draft(stock())
    stored = checkpoint_of(draft)
    save_file(stored, tmp_path / "last.safetensors")
    weight_map = dict.fromkeys(stored, "last.safetensors") | {"head.weight": "absent.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(MtpDraft.from_pretrained(tmp_path, stock()).state_dict(), draft.state_dict())


def test_keeps_experts_packed_and_dequantizes_the_rest(tmp_path):
    stored = checkpoint_of(build_draft(stock()))
    powers = torch.tensor([[0.5, 2.0], [4.0, 0.25]])
    stored["mtp.0.e_proj.weight"] = torch.full((48, 48), 1.5).to(torch.float8_e4m3fn)
    stored["mtp.0.e_proj.scale"] = powers.to(torch.float8_e8m0fnu)
    # Two e2m1 values a byte, the low half first: 0x3 is 1.5 and 0xE is -4.
    packed = torch.full((48, 16), 0xE3, dtype=torch.uint8).view(torch.int8)
    stored["mtp.0.ffn.experts.1.w2.weight"] = packed
    stored["mtp.0.ffn.experts.1.w2.scale"] = torch.full((48, 1), 0.5).to(torch.float8_e8m0fnu)
    draft = load(stored, tmp_path, stock(torch.bfloat16))
    assert draft.e_proj.weight.equal(torch.kron(powers, torch.full((24, 24), 1.5)).bfloat16())
    down = draft.get_submodule("layers.0.mlp.experts.1.w2")
    assert down.codes.equal(packed.view(torch.uint8))
    assert down(torch.eye(32)).T.tolist() == [[0.75, -2.0] * 16] * 48
    assert draft.hc_head.hc_fn.dtype == torch.float32
    streams = torch.randn(1, 3, 4, 48, dtype=torch.bfloat16)
    assert draft(tokens(1, 3), streams).logits.isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mtp.0.hnorm.weight": None}, "lacks mtp.0.hnorm.weight"),
        ({"mtp.0.ffn.experts.2.w3.weight": None}, "lacks mtp.0.ffn.experts.2.w3.weight"),
        ({"mtp.0.main_proj.weight": torch.zeros(1)}, "a DSpark drafter"),
        ({"mtp.0.other.weight": torch.zeros(1)}, "has mtp.0.other.weight"),
        ({"mtp.0.norm.weight": torch.zeros(7)}, "mtp.0.norm.weight in model.safetensors has"),
        ({"mtp.0.h_proj.weight": torch.zeros(48, 24).char()}, "no mtp.0.h_proj.scale"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, changes, message):
    stored = checkpoint_of(build_draft(stock())) | changes
    with pytest.raises(ValueError, match=re.escape(message)):
        load({name: tensor for name, tensor in stored.items() if tensor is not None}, tmp_path)


def test_a_checkpoint_without_a_draft_is_refused(tmp_path):
    stock().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"has no mtp\.0\.\* weights"):
        MtpDraft.from_pretrained(tmp_path, stock())
