"""Split a DeepSeek-V4 prefill over the ranks, and compare it with one process.

    torchrun --nproc-per-node 2 examples/deepseek_v4_prefill.py
    torchrun --nproc-per-node 8 examples/deepseek_v4_prefill.py --model NAME_OR_FOLDER --cp 4

Without --model it builds a small random model, and downloads nothing. To compare, every rank loads
the whole model: for one that is too large for that, see docs/loading.md.
"""

import argparse
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM, DynamicCache

from prefillkit.distributed import (
    MtpDraft,
    generate_speculative,
    init_mesh,
    parallelize,
    plan_prefill,
)

SMALL: dict[str, Any] = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],  # sliding, compressed-sparse, heavily compressed
    "num_hash_layers": 0,
    "num_attention_heads": 8,
    "head_dim": 64,
    "q_lora_rank": 64,
    "o_lora_rank": 32,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "eos_token_id": None,
}
NEW_TOKENS = 8
FP32_TOLERANCE = 1e-4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a checkpoint's name or folder")
    parser.add_argument("--tokens", type=int, default=2048, help="the random prompt's length")
    parser.add_argument("--chunk", type=int, default=512, help="tokens a rank in each forward")
    parser.add_argument("--cp", type=int, help="CP size; other ranks go to TP (default: all)")
    parser.add_argument("--split", choices=["contiguous", "zigzag"], default="contiguous")
    parser.add_argument("--exchange", choices=["boundary", "hidden"], default="boundary")
    parser.add_argument("--mtp", action="store_true", help="also generate with the MTP draft")
    parser.add_argument("--timeout", type=float, default=600, help="seconds to wait for a rank")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.chunk) < 1:
        parser.error("--tokens and --chunk must be positive")
    if "WORLD_SIZE" not in os.environ:
        parser.error("launch this with torchrun")
    return arguments


def load(name: str | None) -> Any:
    if name:
        return DeepseekV4ForCausalLM.from_pretrained(name)
    return DeepseekV4ForCausalLM(DeepseekV4Config(**SMALL)).eval()  # type: ignore[no-untyped-call]


def prefill(model: Any, prompt: Tensor, chunk: int) -> tuple[Tensor, float]:
    """The last token's logits, and the seconds that they took."""
    model(prompt[:, :8])  # The first call pays for one-off set-up.
    cache = DynamicCache(config=model.config)
    start = time.perf_counter()
    for ids in torch.split(prompt, chunk, dim=1):
        logits = model(ids, cache=cache, logits_to_keep=1).logits
    return logits.float().cpu(), time.perf_counter() - start


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


@torch.no_grad()
def main() -> int:
    options = parse_arguments()
    cp_size = options.cp or int(os.environ["WORLD_SIZE"])
    mesh = init_mesh(cp_size=cp_size, timeout=options.timeout)
    torch.manual_seed(0)  # Every rank needs the same weights and the same prompt.
    model = load(options.model).to(mesh.device_type)
    prompt = torch.randint(model.config.vocab_size, (1, options.tokens)).to(model.device)
    greedy = {"max_new_tokens": NEW_TOKENS, "prefill_chunk_size": options.chunk, "do_sample": False}

    chunk = min(options.chunk * cp_size, options.tokens)
    report(f"cp {cp_size} x tp {mesh['tp'].size()}, {options.split}, {options.exchange} exchange")
    for rank in range(cp_size):
        plan = plan_prefill([chunk], [0], cp_size, rank, options.split)
        pieces = zip(plan.q_lens.tolist(), plan.kv_lens.tolist(), strict=True)
        spans = ", ".join(f"{kv - q}-{kv - 1}" for q, kv in pieces if q) or "none"
        report(f"  CP rank {rank}, of each {chunk} rows: {spans}")

    expected, alone = prefill(model, prompt, options.chunk)
    expected_tokens = model.generate(prompt, **greedy)

    parallelize(model, mesh, split=options.split, exchange=options.exchange)
    logits, together = prefill(model, prompt, chunk)
    same_tokens = model.generate(prompt, **greedy).equal(expected_tokens)

    difference = float((logits - expected).abs().max())
    report(f"{options.tokens} tokens: {alone:.2f} s in one process, {together:.2f} s split")
    report(f"largest difference in the last logits: {difference:.1e} ({model.dtype})")
    report(f"the next {NEW_TOKENS} greedy tokens are the same: {same_tokens}")
    if options.mtp:
        draft = MtpDraft.from_pretrained(options.model, model) if options.model else MtpDraft(model)
        output = generate_speculative(model, draft, prompt, return_dict_in_generate=True, **greedy)
        same_tokens &= output.sequences.equal(expected_tokens)
        report(f"with MTP too: {same_tokens}")
        report(f"drafts accepted: {output.accepted.item()} of {output.drafted.item()}")

    dist.destroy_process_group()
    # In narrower formats, rounding alone can change a token.
    agrees = model.dtype != torch.float32 or (same_tokens and difference <= FP32_TOLERANCE)
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
