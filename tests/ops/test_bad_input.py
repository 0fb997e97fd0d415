"""Bad input is refused by name, before any cache is written."""

import inspect

import pytest
import torch

from prefillkit import ops
from tests.ops.inputs import (
    attention_call,
    chunk_call,
    cloned,
    conv_call,
    outcome,
    paged_call,
    quant_call,
    topk_call,
    update_call,
)

CONV, CHUNK = ops.causal_conv1d_qkv, ops.chunk_gated_delta_rule
UPDATE, QUANT = ops.gated_delta_rule_update, ops.fused_transpose_split_quant
CALLS = {CONV: conv_call, CHUNK: chunk_call, UPDATE: update_call, QUANT: quant_call}
SPARSE, TOPK = ops.sparse_attention, ops.index_topk
CAUSAL = ops.causal_attention
CALLS |= {SPARSE: attention_call, TOPK: topk_call, CAUSAL: paged_call}


def bf16(*shape, **options):
    return torch.zeros(shape, dtype=torch.bfloat16, **options)


def fp8(*shape):
    return torch.zeros(shape).to(torch.float8_e4m3fn)


BAD_BOUNDS = [
    ({"cu_seqlens": [1, 3, 12]}, "cu_seqlens starts at 1, expected 0"),
    ({"cu_seqlens": [0, 13, 12]}, "cu_seqlens falls from 13 to 12"),
    ({"cu_seqlens": [0, 3, 13]}, "cu_seqlens ends at 13, expected at most T = 12"),
    ({"cu_seqlens": [0, 3.0, 12]}, "cu_seqlens is torch.float32"),
    ({"cu_seqlens": [0, "3", 12]}, "cu_seqlens is not a list of integers"),
    ({"cu_seqlens": [0, 3, 2**70]}, "cu_seqlens is not a list of integers"),
    ({"cu_seqlens": []}, "cu_seqlens is empty"),
    ({"cu_seqlens": 12}, "cu_seqlens is int"),
    ({"cu_seqlens": torch.zeros(3, dtype=torch.int64, device="meta")}, "cu_seqlens is on meta"),
    ({"cu_seqlens": torch.tensor([0]).expand(2**24 + 1)}, "size of cu_seqlens .* at most 16777216"),
    ({"pad_slot_id": None}, "pad_slot_id is NoneType"),
]
WIDE = {"conv_states": bf16(4, 128, 11), "history": "first"}
BAD_CONV = [
    ({"x": [[1.0]]}, "x is list, expected a tensor"),
    ({"x": bf16(12, 128).double()}, "x is torch.float64"),
    ({"x": bf16(12, 128).to_sparse()}, "x is sparse"),
    ({"x": bf16(12, 127)}, "x has 127 channels, expected .* 128"),
    ({"x": bf16(128)}, r"x has shape \[128\], expected \[T, D\]"),
    ({"x": bf16(2, 6, 128)}, "cu_seqlens came with a batch of 2"),
    ({"x": bf16(12, 128, requires_grad=True)}, "x requires grad"),
    ({"weight": torch.nn.Parameter(bf16(128, 4))}, "weight requires grad"),
    ({"weight": bf16(128, 5)}, "weight has 5 taps"),
    ({"weight": bf16(128, 2, 4)}, "weight has shape"),
    ({"weight": bf16(128, 4, device="meta")}, "weight is on meta, expected cpu"),
    ({"bias": bf16(64)}, "bias has shape"),
    ({"head_dim": 2**58}, "head_dim is 288230376151711744, expected at most 16777216"),
    ({"head_dim": 0}, "head_dim is 0"),
    ({"q_dim": 16, "k_dim": 48}, "q_dim is 16, expected a multiple of head_dim"),
    ({"q_dim": -32, "k_dim": 96}, "q_dim is -32"),
    ({"v_dim": 64.0}, "v_dim is float"),
    ({"out_dtype": torch.int8}, "out_dtype is torch.int8"),
    ({"conv_states": None}, "cache_indices was given, but it needs conv_states"),
    ({"conv_states": bf16(4, 3, 128)}, "conv_states has shape"),
    ({"conv_states": bf16(4, 128, 2)}, "conv_states has 2 columns"),
    ({"conv_states": bf16(4, 128, 4)}, "history is None"),
    ({"conv_states": bf16(1, 128, 3).expand(4, -1, -1)}, "conv_states .* share memory"),
    ({"history": "newest"}, "history is 'newest'"),
    ({"cache_indices": None}, r"conv_states has shape \[4, 128, 3\], expected \[2, "),
    ({"cache_indices": [1, 4]}, "cache_indices holds slot 4"),
    ({"cache_indices": [1, -2]}, "cache_indices holds slot -2"),
    ({"cache_indices": [1, 1]}, "cache_indices holds slot 1 twice"),
    ({"cache_indices": [1]}, "cache_indices has shape"),
    ({"has_initial_state": None}, "has_initial_state is None"),
    ({"has_initial_state": [True]}, "has_initial_state has shape"),
    ({"num_accepted_tokens": [1, 1]}, 'expected "first" with num_accepted_tokens'),
    (WIDE | {"num_accepted_tokens": [1, 0]}, r"num_accepted_tokens\[1\] is 0"),
    (WIDE | {"num_accepted_tokens": [1, 10]}, r"num_accepted_tokens\[1\] is 10, expected 1 to 9"),
    (WIDE | {"conv_states": bf16(4, 128, 10), "num_accepted_tokens": [1, 1]}, "at least 11"),
]
BAD_DELTA = [
    ({"q": bf16(12, 2, 32)}, "q has shape"),
    ({"k": bf16(1, 12, 2, 16)}, "k has shape"),
    ({"k": bf16(1, 12, 2, 32).half()}, "k is torch.float16, expected torch.bfloat16"),
    ({"v": bf16(1, 12, 3, 48)}, "v has 3 heads"),
    ({"v": bf16(1, 12, 4, 257)}, "v has head size 257"),
    ({"g": torch.zeros(1, 12, 2)}, "g has shape"),
    ({"g": torch.zeros(1, 12, 4, requires_grad=True)}, "g requires grad"),
    ({"beta": torch.zeros(1, 12, 4, dtype=torch.int32)}, "beta is torch.int32"),
    ({"A_log": torch.zeros(4)}, "A_log was given, but it needs use_gate_in_kernel"),
    ({"use_gate_in_kernel": True}, "A_log are expected"),
    ({"use_gate_in_kernel": True, "A_log": torch.zeros(2)}, "A_log has shape"),
    ({"allow_neg_eigval": True}, "it needs use_beta_sigmoid_in_kernel"),
    ({"use_beta_sigmoid_in_kernel": 1}, "use_beta_sigmoid_in_kernel is 1"),
    ({"scale": "1"}, "scale is str"),
    ({"state_v_first": None}, "state_v_first is None"),
    ({"state_v_first": True}, "states has shape"),
    ({"states": torch.zeros(4, 4, 32, 48).double()}, "states is torch.float64"),
    ({"state_indices": None}, "states has shape"),
    ({"state_indices": [0, 4]}, "state_indices holds slot 4"),
    ({"state_indices": [2, 2]}, "state_indices holds slot 2 twice"),
]
NO_POOL = {"states": None, "state_indices": None, "has_initial_state": None}
BAD_CHUNK = [
    ({"initial_state": torch.zeros(2, 4, 32, 48)}, "initial_state and states were both given"),
    (NO_POOL | {"initial_state": torch.zeros(1, 4, 32, 48)}, "initial_state has shape"),
    ({"states": None}, "state_indices was given, but it needs states"),
    ({"has_initial_state": None}, "has_initial_state is None"),
    ({"state_indices": [[0], [1]]}, "state_indices has shape"),
    ({"state_dtype": torch.float64}, "state_dtype is torch.float64"),
]
TABLE = {"state_indices": [[0, 1], [2, 3]], "cu_seqlens": [0, 2, 4]}
BAD_UPDATE = [
    ({"states": None}, "states is NoneType"),
    ({"num_accepted_tokens": [1, 1]}, r"needs \[N, M\] state_indices"),
    (TABLE | {"num_accepted_tokens": [1, 3]}, r"num_accepted_tokens\[1\] is 3"),
    (TABLE | {"cu_seqlens": [0, 2, 5]}, "state_indices has 2 columns"),
    (TABLE | {"state_indices": [[0, 1], [2, 0]]}, "slot 0 twice"),
    (TABLE | {"state_indices": [[0, 1], [2]]}, "state_indices is not a list of integers"),
]
ONE = {"tokens_per_expert": [384]}
BAD_QUANT = [
    ({"x": torch.zeros(384, 40)}, "x is torch.float32"),
    ({"x": bf16(0, 65535 * 128 + 1), "tokens_per_expert": []}, "x has 8388481 columns"),
    ({"tokens_per_expert": [100, 284]}, r"tokens_per_expert\[0\] is 100"),
    ({"tokens_per_expert": [512, -128]}, r"tokens_per_expert\[1\] is -128"),
    ({"tokens_per_expert": torch.tensor([512, -128])}, r"tokens_per_expert\[1\] is -128"),
    ({"tokens_per_expert": [128]}, "sums to 128, expected x's 384"),
    ({"tokens_per_expert": [384.0]}, "is float"),
    ({"tokens_per_expert": 384}, "tokens_per_expert is int"),
    (ONE | {"out": fp8(40, 384)}, "out is Tensor"),
    (ONE | {"out": ([], [])}, r"out\[0\] has 0 tensors"),
    (ONE | {"out": ([fp8(384, 40).T], [torch.zeros(3, 40)])}, "expected a contiguous"),
    (ONE | {"out": ([fp8(40, 384)], [torch.zeros(2, 40)])}, r"out\[1\]\[0\] has shape"),
]
BAD_SPARSE = [
    ({"q": bf16(6, 70, 513)}, "q has head size 513"),
    ({"kv": bf16(8, 40).half()}, "kv is torch.float16"),
    ({"entries": bf16(200, 41)}, "entries has shape"),
    ({"sinks": torch.zeros(6)}, "sinks has shape"),
    ({"window": None}, "window is None"),
    ({"window": [[0, 9]] * 6}, r"window\[0\] is \[0, 9\], expected 0 <= start <= end <= 8"),
    ({"window": [[0, 1]] * 5 + [[2, 1]]}, r"window\[5\] is \[2, 1\]"),
    ({"window": [[-1, 1]] * 6}, r"window\[0\] is \[-1, 1\]"),
    ({"indices": [[0, 200]] * 6}, "indices holds 200"),
    ({"indices": [[0, -2]] * 6}, "indices holds -2"),
    ({"indices": None}, "exactly one of indices and entry_range"),
    ({"entry_range": [[0, 1]] * 6}, "exactly one of indices and entry_range"),
    ({"indices": None, "entry_range": [[0, 201]] * 6}, r"entry_range\[0\] is"),
    ({"entries": None}, "indices was given, but it needs entries"),
    ({"kv_valid": torch.ones(8)}, "kv_valid is torch.float32"),
]
BAD_TOPK = [
    ({"k": -1}, "k is -1"),
    ({"k": 2**40}, "k is 1099511627776, expected at most"),
    ({"keys": bf16(3000, 40).float()}, "keys is torch.float32"),
    ({"weights": torch.zeros(6, 9)}, "weights has shape"),
    ({"key_range": [[0, 3001]] * 6}, r"key_range\[0\] is \[0, 3001\]"),
]
UNPACKED = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "page_table"))
UNPACKED |= dict.fromkeys("kv", bf16(1, 43, 2, 32))
BAD_CAUSAL = [
    ({"q": bf16(1, 43, 6, 40)}, "head size 40"),
    ({"q": bf16(1, 43, 5, 32)}, "k has 2 heads, expected a divisor of q's 5"),
    ({"q": bf16(1, 43, 6, 32, requires_grad=True)}, "q requires grad, but a call with page_table"),
    ({"v": bf16(6, 16, 2, 32).float()}, "v is torch.float32"),
    ({"cu_seqlens_k": None}, "cu_seqlens_q was given, but it needs cu_seqlens_k"),
    ({"cu_seqlens_q": None}, "cu_seqlens_k was given, but it needs cu_seqlens_q"),
    ({"cu_seqlens_q": [0, 3, 44]}, "cu_seqlens_q ends at 44"),
    ({"cu_seqlens_k": [0, 2, 50]}, "gives 2 keys to sequence 0, expected at least 3"),
    ({"cu_seqlens_k": [0, 9, 74]}, "room for 64 keys a sequence, expected 65"),
    ({"cu_seqlens_k": [0, 17, 59]}, "page_table holds page -1"),
    ({"page_table": [[6] * 4] * 2}, "page_table holds page 6"),
    ({"key_valid": torch.ones(1, 16).bool()}, "key_valid was given with page_table"),
    ({"window": 0}, "window is 0"),
    ({"prefix_k": bf16(4, 2, 32)}, "prefix_v is NoneType"),
    ({"indices": torch.zeros(1, 43, 2).long()}, "cu_seqlens_q was given with indices"),
    (UNPACKED | {"indices": torch.full((1, 43, 2), 43)}, "indices holds 43"),
    (UNPACKED | {"q": bf16(1, 44, 6, 32)}, "k has 43 tokens, expected at least q's 44"),
]
BAD = {
    CAUSAL: BAD_CAUSAL,
    SPARSE: BAD_SPARSE,
    TOPK: BAD_TOPK,
    CONV: BAD_BOUNDS + BAD_CONV,
    CHUNK: BAD_BOUNDS + BAD_DELTA + BAD_CHUNK,
    UPDATE: BAD_BOUNDS + BAD_DELTA + BAD_UPDATE,
    QUANT: BAD_QUANT,
}


@pytest.mark.parametrize(
    ("operator", "change", "message"),
    [pytest.param(op, *bad, id=f"{op.__name__}-{bad[1]}") for op in BAD for bad in BAD[op]],
)
def test_refused_before_any_write(operator, change, message):
    call = CALLS[operator]() | change
    before = cloned(call)
    with pytest.raises((ValueError, TypeError), match=message):
        operator(**call)
    for pool in ("states", "conv_states"):
        assert call.get(pool) is None or torch.equal(call[pool], before[pool])


@pytest.mark.parametrize("operator", CALLS)
def test_lists_and_both_integer_widths_agree(operator):
    call = CALLS[operator]()
    names = call.keys() & {"cu_seqlens", "cache_indices", "state_indices", "tokens_per_expert"}
    names |= call.keys() & {"window", "indices", "key_range", "cu_seqlens_k", "page_table"}
    expected = outcome(operator, call)
    for form in (torch.Tensor.tolist, torch.Tensor.int, lambda t: t.repeat_interleave(2, 0)[::2]):
        changed = call | {name: form(torch.as_tensor(call[name])) for name in names}
        assert outcome(operator, changed) == expected


def test_parameters_are_taken_while_grad_is_off():
    call = conv_call()
    expected = outcome(CONV, call)
    call["weight"] = torch.nn.Parameter(call["weight"][:, None])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert outcome(CONV, call) == expected


@pytest.mark.parametrize("operator", CALLS)
def test_the_reference_has_the_same_signature(operator):
    reference = getattr(ops.reference, operator.__name__)
    assert inspect.signature(reference) == inspect.signature(operator)
