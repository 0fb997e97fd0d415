"""Small valid calls, as keyword arguments, for tests to vary."""

import torch
from torch.nn.functional import normalize

from prefillkit.ops.runtime.library.cpu import CpuBackend


class Altering(CpuBackend):
    """Changes the struct on its way to the library, as a C caller might have filled it."""

    def __init__(self, alter, *arguments):
        super().__init__(*arguments)
        self.alter = alter

    def run(self, entry, args, device):
        self.alter(args)
        super().run(entry, args, device)


def conv_call(lengths=(3, 9), dtype=torch.bfloat16, head_dim=32):
    channels, count = 4 * head_dim, len(lengths)
    return {
        "x": torch.randn(sum(lengths), channels).to(dtype),
        "weight": torch.randn(channels, 4).to(dtype),
        "q_dim": head_dim,
        "k_dim": head_dim,
        "v_dim": 2 * head_dim,
        "head_dim": head_dim,
        "cu_seqlens": torch.tensor([0, *lengths]).cumsum(0),
        "conv_states": torch.randn(count + 2, channels, 3).to(dtype),
        "cache_indices": torch.arange(count) + 1,
        "has_initial_state": True,
    }


def delta_tokens(tokens, dtype=torch.bfloat16, key_heads=2, heads=4, key_size=32, value_size=48):
    q, k = normalize(torch.randn(2, 1, tokens, key_heads, key_size), dim=-1).to(dtype)
    v = torch.randn(1, tokens, heads, value_size).to(dtype)
    g, beta = torch.rand(2, 1, tokens, heads)
    return {"q": q, "k": k, "v": v, "g": -0.02 * g, "beta": beta}


def update_call(lengths=(3, 9), dtype=torch.bfloat16, **sizes):
    call = delta_tokens(sum(lengths), dtype, **sizes)
    heads, value_size = call["v"].shape[2:]
    return call | {
        "states": torch.randn(len(lengths) + 2, heads, call["q"].shape[3], value_size),
        "state_v_first": False,
        "cu_seqlens": torch.tensor([0, *lengths]).cumsum(0),
        "state_indices": torch.arange(len(lengths)) + 1,
    }


def chunk_call(*arguments, **sizes):
    return update_call(*arguments, **sizes) | {"has_initial_state": True}


def quant_call(counts=(128, 0, 256), columns=40):
    return {"x": torch.randn(sum(counts), columns).bfloat16(), "tokens_per_expert": list(counts)}


def routed_quant_call(counts=(5, 0, 130), columns=160, scales=torch.float32):
    """FP8 input with a router's own counts, and three rows that no expert has."""
    rows = sum(counts) + 3
    return {
        "x": torch.randn(rows, columns).to(torch.float8_e4m3fn),
        "tokens_per_expert": list(counts),
        "input_scales": (torch.rand(rows, -(-columns // 128)) + 0.1).to(scales),
        "pad": True,
    }


def attention_call(queries=6, dtype=torch.bfloat16):
    ends = torch.arange(queries) + 3
    return {
        "q": torch.randn(queries, 70, 40).to(dtype),
        "kv": torch.randn(queries + 2, 40).to(dtype),
        "window": torch.stack([ends - 3, ends], dim=1),
        "sinks": torch.randn(70),
        "entries": torch.randn(200, 40).to(dtype),
        "indices": torch.randint(-1, 200, (queries, 100)),
    }


def causal_call(queries=(3, 40), keys=(9, 50), dtype=torch.bfloat16):
    k, v = torch.randn(2, 1, sum(keys), 2, 32).to(dtype)
    bounds_q, bounds_k = (torch.tensor([0, *counts]).cumsum(0) for counts in (queries, keys))
    q = torch.randn(1, sum(queries), 6, 32).to(dtype)
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": bounds_q, "cu_seqlens_k": bounds_k}


def paged_call():
    k, v = torch.randn(2, 6, 16, 2, 32).bfloat16()
    pages = torch.tensor([[5, -1, -1, -1], [1, 0, 3, 2]])
    return causal_call() | {"k": k, "v": v, "page_table": pages}


def topk_call(queries=6, dtype=torch.bfloat16):
    return {
        "q": torch.randn(queries, 10, 40).to(dtype),
        "keys": torch.randn(3000, 40).to(dtype),
        "weights": torch.randn(queries, 10),
        "key_range": torch.randint(3001, (queries, 2)).sort().values,
        "k": 20,
    }


def cloned(call):
    return {
        name: value.clone() if torch.is_tensor(value) else value for name, value in call.items()
    }


def outcome(operator, call):
    """The bytes of all that a call returns or writes. `call` itself is left as it was."""
    call = cloned(call)
    results = torch.utils._pytree.tree_leaves(operator(**call))
    results += [call.get("states"), call.get("conv_states"), call.get("snapshots")]
    return [
        t.contiguous().view(torch.uint8).numpy().tobytes()
        for t in results
        if t is not None and t.numel()
    ]
