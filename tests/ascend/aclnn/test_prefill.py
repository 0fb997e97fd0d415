"""aclnnMegaGdnPrefillOp beside its definition in float64."""

import copy
import ctypes
import shutil
from dataclasses import dataclass

import pytest
import torch
from torch.nn.functional import pad, silu, softplus

from ci.emulators.aclnn.build import build_package
from ci.emulators.aclnn.caller import AclnnError
from ci.emulators.aclnn.signatures import PREFILL, PrefillArguments
from ci.environments import ROOT
from prefillkit import ops
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.runtime.gating.case import BF16, DTYPE_NAMES, FP16, FP32, QWEN_HEADS

SLOTS = 5
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=DTYPE_NAMES.get)


@dataclass(frozen=True)
class Prefill:
    lengths: tuple[int, ...] = (70, 2, 9)
    reads: tuple[int, ...] = (0, 1, 2)
    writes: tuple[int, ...] = (0, 1, 2)
    key_heads: int = 1
    heads: int = 1
    #: Under MTP, a slot has a state and a row of the convolution's cache for each.
    drafts: int = 0
    magnitude: float = 1.0
    state_dtype: torch.dtype = FP32

    def draw(self, dtype):
        """As xLLM calls it, with each cache as an input and as an output."""
        torch.manual_seed(0)
        tokens, channels = sum(self.lengths), (2 * self.key_heads + self.heads) * 128
        conv = (self.magnitude * torch.randn(SLOTS, 3 + self.drafts, channels)).to(dtype)
        ssm = self.magnitude * 0.1 * torch.randn(SLOTS * (1 + self.drafts), self.heads, 128, 128)
        ssm, z = ssm.to(self.state_dtype), torch.randn(tokens, self.heads, 128).to(dtype)
        reads, writes = torch.tensor([self.reads, self.writes], dtype=torch.int32)
        return PrefillArguments(
            mixedQkv=(self.magnitude * torch.randn(tokens, channels)).to(dtype),
            b=torch.randn(tokens, self.heads).to(dtype),
            a=torch.randn(tokens, self.heads).to(dtype),
            z=z,
            convWeight=(torch.randn(4, channels) / 2).to(dtype),
            convState=conv,
            aLog=torch.linspace(-4, -2, self.heads),
            dtBias=torch.randn(self.heads),
            convStateReadIndices=reads,
            convStateWriteIndices=writes,
            ssmStateReadIndices=reads * (1 + self.drafts),
            ssmStateWriteIndices=writes * (1 + self.drafts),
            ssmCache=ssm,
            cuSeqlens=torch.tensor([0, *self.lengths]).cumsum(0).int(),
            normWeight=(1 + torch.randn(128) / 4).to(dtype),
            normOutput=torch.full_like(z, torch.nan),
            convStateOut=conv,
            ssmCacheOut=ssm,
        )


def expected_of(call):
    """The three outputs. Every sequence reads the caches as they were before the call."""
    heads = call.z.shape[1]
    out = torch.zeros_like(call.z, dtype=torch.float64)
    conv, ssm = call.convStateOut.clone(), call.ssmCacheOut.double()
    for n in range(len(call.cuSeqlens) - 1):
        rows = slice(*call.cuSeqlens[n : n + 2])
        if rows.start == rows.stop:
            continue
        read, own = call.convStateReadIndices[n], call.convStateWriteIndices[n]
        inputs = pad(call.mixedQkv[rows].double(), (0, 0, 3, 0))
        if read >= 0:
            conv[own], inputs[:3] = call.convState[read], call.convState[read, :3]
        conv[own, :3] = inputs[-3:]
        mixed = silu((inputs.unfold(0, 4, 1) * call.convWeight.T).sum(2)).unflatten(1, (-1, 128))
        keys = mixed[:, :-heads]
        q, k = (keys * (keys.square().sum(2, keepdim=True) + 1e-6).rsqrt()).chunk(2, 1)
        g = -call.aLog.exp() * softplus(call.a[rows].double() + call.dtBias)
        read, own = call.ssmStateReadIndices[n], call.ssmStateWriteIndices[n]
        (core,), (ssm[own],) = ops.reference.chunk_gated_delta_rule(
            *(t[None] for t in (q, k, mixed[:, -heads:], g, call.b[rows].double().sigmoid())),
            scale=128**-0.5,
            initial_state=call.ssmCache[read][None].double() if read >= 0 else None,
            output_final_state=True,
        )
        normed = core * (core.square().mean(2, keepdim=True) + 1e-6).rsqrt()
        out[rows] = normed * call.normWeight * silu(call.z[rows].double())
    return out, conv, ssm


def check(caller, call):
    out, conv, ssm = expected_of(call)
    written = (ssm != call.ssmCacheOut).flatten(1).any(1)
    caller.call(PREFILL, call)
    assert torch.equal(call.convStateOut, conv)
    assert torch.equal(call.ssmCacheOut[~written].double(), ssm[~written])
    # The delta rule's tolerance, and as much again for the roundings before and after it.
    tolerance = 2 * Delta(dtype=call.z.dtype).tolerance
    parts = [*call.cuSeqlens.diff().tolist(), len(out) - int(call.cuSeqlens[-1])]
    outputs = zip(call.normOutput.split(parts), out.split(parts), strict=True)
    for actual, exact in (*outputs, *zip(call.ssmCacheOut[written], ssm[written], strict=True)):
        assert (actual - exact).norm() <= tolerance * exact.norm()


SWAP = Prefill(reads=(1, 0, 1))
FORK = Prefill(reads=(4, 4, -1), drafts=2)
#: The output is then so small that the scale and the norm's epsilon show.
FAINT = Prefill((20,), (-1,), (3,), magnitude=0.05)
FORMS = {
    "fresh": Prefill(reads=(-1, -5, -1)),
    "in place": Prefill(key_heads=2, heads=4, lengths=(5, 2, 9)),
    "one prefix for all": Prefill(reads=(3, 3, 3)),
    "a prefix that its owner goes on from": Prefill(reads=(1, 1, 1)),
    "a prefix that a new sequence overwrites": Prefill(reads=(-1, 0, 0)),
    "a swap": SWAP,
    "a cycle with drafts": Prefill(reads=(2, 0, 1), drafts=1),
    "a fork with drafts": FORK,
    "an empty sequence": Prefill((3, 0, 4), reads=(1, 0, 0)),
    "no tokens": Prefill((0,), (1,), (0,)),
    "faint": FAINT,
}


@each_dtype
@pytest.mark.parametrize("form", FORMS)
def test_slots(npu, form, dtype):
    check(npu.caller, FORMS[form].draw(dtype))


@pytest.mark.nightly
@each_dtype
@pytest.mark.parametrize("tp", [2, 16])
@pytest.mark.parametrize("model", QWEN_HEADS)
def test_qwens_heads(npu, model, tp, dtype):
    npu.blocks = 20 if tp == 2 else 24
    npu.context(torch.device("cpu"))
    key_heads, heads = (count // tp for count in QWEN_HEADS[model])
    check(npu.caller, Prefill((257, 1, 30), (1, -1, 2), (0, 1, 2), key_heads, heads).draw(dtype))


@each_dtype
def test_states_in_the_inputs_dtype(npu, dtype):
    check(npu.caller, Prefill(reads=(1, 0, 4), state_dtype=dtype).draw(dtype))


def test_the_two_caches_have_slots_of_their_own(npu):
    reads, writes = torch.tensor([[-1, 4, 3], [4, 2, 0]])
    call = SWAP.draw(BF16)._replace(ssmStateReadIndices=reads, ssmStateWriteIndices=writes)
    check(npu.caller, call)


def test_outputs_apart_from_the_caches(npu):
    call = Prefill(reads=(0, 4, -1), drafts=1).draw(BF16)
    before = call.convState.clone(), call.ssmCache.clone()
    conv, ssm = map(torch.randn_like, before)
    check(npu.caller, call._replace(convStateOut=conv, ssmCacheOut=ssm))
    assert all(map(torch.equal, before, (call.convState, call.ssmCache)))


def test_views_and_an_output_in_the_place_of_z(npu):
    call = SWAP.draw(BF16)
    mixed, b, a = torch.cat(call[:3], 1).split([384, 1, 1], 1)
    conv, ssm = (t.repeat_interleave(2, 0)[1::2] for t in (call.convState, call.ssmCache))
    caches = {"convState": conv, "convStateOut": conv, "ssmCache": ssm, "ssmCacheOut": ssm}
    check(npu.caller, call._replace(mixedQkv=mixed, b=b, a=a, normOutput=call.z, **caches))


def test_rows_after_the_last_sequence_are_zeros(npu):
    check(npu.caller, Prefill().draw(BF16)._replace(cuSeqlens=torch.tensor([0, 5, 7, 9])))


@pytest.mark.parametrize("cache", ["conv", "ssm"])
@pytest.mark.parametrize(
    ("use", "slots"),
    [
        ("Read", [0, SLOTS, 2]),
        ("Write", [0, SLOTS, 2]),
        ("Write", [0, -1, 2]),
        ("Write", [2, 1, 2]),
    ],
)
def test_a_bad_slot_stops_the_device(npu, cache, use, slots):
    call = Prefill().draw(BF16)._replace(**{f"{cache}State{use}Indices": torch.tensor(slots)})
    before = call.convState.clone(), call.ssmCache.clone()
    with pytest.raises(AclnnError, match="the kernel trapped"):
        npu.caller.call(PREFILL, call)
    assert all(map(torch.equal, before, (call.convState, call.ssmCache)))


#: By its switch: an expression, a wrong one, and a call that shows it.
FAULTS = {
    "NO_SCALE": ("1 / std::sqrt(double{kHeadSize})", "1", FAINT),
    "DRAFTS_STAY": ("a.conv.before.size(1) > a.history()", "false", FORK),
    "READ_IN_PLACE": ("ssm_moves_.out", "ssm_moves_.read_indices", SWAP),
    "TRANSPOSED_STATE": ("a_.ssm.after.view()", "swap_axes(a_.ssm.after.view(), 2)", FAINT),
}


@pytest.mark.nightly
def test_planted_faults_are_caught(npu, tmp_path, monkeypatch):
    altered = shutil.copytree(ROOT / "ops", tmp_path / "ops")
    path = altered / "composite/aclnn/entry.cpp"
    for switch, (right, wrong, _) in FAULTS.items():
        before, after = path.read_text().split(right)
        path.write_text(f'{before}getenv("{switch}") ? {wrong} : {right}{after}')
    package = build_package("faulty-prefill", ops=altered, programs=[])
    caller = copy.copy(npu.caller)
    caller.operators = ctypes.CDLL(str(package / "plugin/opp/op_api/lib/libcust_opapi.so"))
    for switch, (*_, spec) in FAULTS.items():
        check(caller, spec.draw(BF16))
        with monkeypatch.context() as patched, pytest.raises(AssertionError):
            patched.setenv(switch, "1")
            check(caller, spec.draw(BF16))
