"""transformers' gated delta layer, given its convolution and its delta rule.

`patch` gives it those of one process, and `parallelize` those that span the ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from ..linear.joined import project

ACTIVATIONS = ("silu", "swish")
#: q, k, v, and the raw projections of g and beta, each [B, T, heads, ...].
Tokens = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
#: From the layer and its [B, T, D] channels to q, k and v, cut into heads of the key's size.
Convolution = Callable[[Any, Tensor], tuple[Tensor, Tensor, Tensor]]
#: From the layer and its tokens to the output, which has v's elements.
DeltaRule = Callable[[Any, Tokens], Tensor]


def check_supported(mixer: Any) -> None:
    if mixer.activation not in ACTIVATIONS:
        raise ValueError(f"the model's hidden_act is {mixer.activation!r}, expected 'silu'")
    if not 2 <= (width := mixer.conv_kernel_size) <= 4:
        raise ValueError(f"the model's linear_conv_kernel_dim is {width}, expected 2 to 4")
    if max(mixer.head_k_dim, mixer.head_v_dim) > 256 or mixer.value_dim % mixer.head_k_dim:
        raise ValueError(
            f"the linear attention's head sizes are {mixer.head_k_dim} and {mixer.head_v_dim}, "
            "expected at most 256, and all value heads together a multiple of the first"
        )


@force_accelerate_hooks("conv1d")
def mix(mixer: Any, hidden: Tensor, convolve: Convolution, delta_rule: DeltaRule) -> Tensor:
    """The layer on [B, T, hidden]. The hooks and adapters of its children run."""
    mixed, z, b, a = _project(mixer, hidden)
    q, k, v = convolve(mixer, mixed)
    del mixed
    heads = delta_rule(mixer, (q, k, v.view(z.shape), a, b))
    del q, k, v
    is_olmo = hasattr(mixer, "o_norm")
    norm, output_proj = (mixer.o_norm, mixer.o_proj) if is_olmo else (mixer.norm, mixer.out_proj)
    gated = norm(heads.view(-1, mixer.head_v_dim), z.reshape(-1, mixer.head_v_dim))
    output: Tensor = output_proj(gated.view(*hidden.shape[:2], mixer.value_dim))
    return output


def convolution_options(mixer: Any) -> dict[str, Any]:
    """The keywords that the convolution takes from the layer."""
    return {
        "q_dim": mixer.key_dim,
        "k_dim": mixer.key_dim,
        "v_dim": mixer.value_dim,
        "head_dim": mixer.head_k_dim,
        "bias": mixer.conv1d.bias,
    }


def gate_options(mixer: Any) -> dict[str, Any]:
    """The keywords with which the delta rule makes g and beta from their projections."""
    return {
        "use_gate_in_kernel": True,
        "A_log": mixer.A_log,
        "dt_bias": mixer.dt_bias,
        "use_beta_sigmoid_in_kernel": True,
        "allow_neg_eigval": bool(vars(mixer).get("allow_neg_eigval")),
    }


def as_one_row(tokens: Tokens) -> Tokens:
    """The batch's rows end to end, as the operators take packed sequences."""
    q, k, v, g, beta = (t.flatten(0, 1)[None] for t in tokens)
    return q, k, v, g, beta


def _project(mixer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's input [B, T, D], the output gate [B, T, Hv, V], and the two raw gates.

    They run in the stock order, so that adapters' dropout draws the same numbers.
    """
    heads = (mixer.num_v_heads, mixer.head_v_dim)
    if hasattr(mixer, "in_proj_qkv"):
        linears = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a
        mixed, z, b, a = project(hidden, *linears)
        return mixed, torch.unflatten(z, 2, heads), b, a
    if hasattr(mixer, "in_proj_qkvz"):
        # Qwen3-Next interleaves its projections by key head.
        *qkv, z, b, a = mixer.fix_query_key_value_ordering(
            *project(hidden, mixer.in_proj_qkvz, mixer.in_proj_ba)
        )
    else:
        qkv = list(project(hidden, mixer.q_proj, mixer.k_proj, mixer.v_proj))
        b, a, z = project(hidden, mixer.b_proj, mixer.a_proj, mixer.g_proj)
        z = torch.unflatten(z, 2, heads)
    return torch.cat([part.flatten(2) for part in qkv], dim=2), z, b, a
