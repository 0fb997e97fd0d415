"""The steps of transformers' gated delta layer that `parallelize` and `patch` share."""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus


def check_supported(mixer: Any) -> None:
    if mixer.activation not in ("silu", "swish"):
        raise ValueError(f"the model's hidden_act is {mixer.activation!r}, expected 'silu'")
    if not 2 <= (width := mixer.conv_kernel_size) <= 4:
        raise ValueError(f"the model's linear_conv_kernel_dim is {width}, expected 2 to 4")
    if max(mixer.head_k_dim, mixer.head_v_dim) > 256 or mixer.value_dim % mixer.head_k_dim:
        raise ValueError(
            f"the linear attention's head sizes are {mixer.head_k_dim} and {mixer.head_v_dim}, "
            "expected at most 256, and all value heads together a multiple of the first"
        )


def gates(mixer: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The delta rule's g and beta in fp32, from their projections."""
    return -mixer.A_log.float().exp() * softplus(a.float() + mixer.dt_bias), b.float().sigmoid()


def advance_conv_cache(cache: Any, mixer: Any, tokens: int, last_columns: Tensor | None) -> None:
    """Count `tokens` more, and append the last of them, [B, D, n], unless the kernel has."""
    if last_columns is not None:
        cache.update_conv_state(
            last_columns, mixer.layer_idx, conv_kernel_size=mixer.conv_kernel_size
        )
        # The cache has counted these itself.
        tokens -= last_columns.shape[2]
    cache.layers[mixer.layer_idx].cumulative_length_linear.add_(tokens)
