"""The contenders. Each runs every layer on every token, and the output head on the last one.

An engine that skipped the last layer's work for the other tokens would save a quarter here, and
next to nothing in a whole model. So each is made to produce the last hidden state of every token.
"""

import ctypes
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from ..ggml_graph import llama_cpp_home
from . import checkpoint

#: The prompt's length and the steps that follow it, when decode is timed.
_SHORT_PROMPT, _DECODE_STEPS = 8, 24


@dataclass(frozen=True)
class Setting:
    #: The bf16 checkpoint.
    folder: Path
    vocabulary: int
    #: The longest prompt.
    tokens: int
    threads: int
    avx2: bool


class Engine(Protocol):
    def prefill(self, prompt: list[int], with_scores: bool) -> list[float]:
        """If asked, returns the next token's logits, give or take a constant."""

    def decode(self, batch: int) -> float | None:
        """The seconds of one step, or None if that is not timed for this engine."""


class Transformers:
    def __init__(self, setting: Setting, *changes: str) -> None:
        from transformers import AutoModelForCausalLM

        import prefillkit

        torch.set_grad_enabled(False)
        self._model: Any = AutoModelForCausalLM.from_pretrained(setting.folder, dtype="bfloat16")
        for change in changes:
            getattr(prefillkit, change)(self._model)

    def prefill(self, prompt: list[int], with_scores: bool) -> list[float]:
        hidden = self._model.model(torch.tensor([prompt]), use_cache=True).last_hidden_state
        assert hidden.shape[1] == len(prompt)
        logits = self._model.lm_head(hidden[0, -1:])[0]
        return logits.tolist() if with_scores else []

    def decode(self, batch: int) -> float:
        ends: list[float] = []
        hook = self._model.lm_head.register_forward_hook(
            lambda *_: ends.append(time.perf_counter())
        )
        prompts = torch.arange(batch * _SHORT_PROMPT).view(batch, -1)
        self._model.generate(prompts, max_new_tokens=1 + _DECODE_STEPS, eos_token_id=None)
        hook.remove()
        return (ends[-1] - ends[0]) / _DECODE_STEPS


class Vllm:
    """Compiled, and in this process: a worker in another would spin through the others' turns."""

    def __init__(self, setting: Setting, ours: bool = False, int8: bool = False) -> None:
        os.environ["VLLM_PLUGINS"] = "prefillkit" if ours else ""
        # It finds its compiled graphs by their config, which does not hold the instruction set.
        cache = setting.folder.with_name("vllm-avx2" if setting.avx2 else "vllm")
        os.environ["VLLM_CACHE_ROOT"] = str(cache)
        if setting.avx2:
            # These choose its kernel library, and no variable overrides them.
            for name in ("avx512", "avx512_bf16", "amx_tile", "vnni"):
                setattr(torch.cpu, f"_is_{name}_supported", lambda: False)
        from vllm import LLM

        # Its compiled graphs are kept for each length, so the lengths are few.
        length = max(1 << 15, 1 << setting.tokens.bit_length())
        self._vocabulary = setting.vocabulary
        self._engine = LLM(
            str(checkpoint.w8a8(setting.folder) if int8 and not ours else setting.folder),
            quantization="prefillkit_int8" if int8 and ours else None,
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=min(length, checkpoint.MOST_TOKENS),
            max_num_batched_tokens=2048,
            max_num_seqs=16,
            max_logprobs=-1,
            kv_cache_memory_bytes=(length << 12) + (1 << 28),
        ).llm_engine
        if ("prefillkit" in self._engine.vllm_config.additional_config) != ours:
            raise RuntimeError("prefillkit changed nothing; vLLM's log says why")

    def _serve(self, prompts: list[list[int]], **sampling: Any) -> list[tuple[float, Any]]:
        from vllm import SamplingParams

        options = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **sampling)
        for number, prompt in enumerate(prompts):
            self._engine.add_request(str(number), {"prompt_token_ids": prompt}, options)
        steps = []
        while self._engine.has_unfinished_requests():
            if outputs := self._engine.step():
                steps.append((time.perf_counter(), outputs[0].outputs[0]))
        return steps

    def prefill(self, prompt: list[int], with_scores: bool) -> list[float]:
        ((_, answer),) = self._serve([prompt], max_tokens=1, logprobs=-1 if with_scores else None)
        words = range(self._vocabulary if with_scores else 0)
        return [answer.logprobs[0][word].logprob for word in words]

    def decode(self, batch: int) -> float:
        steps = self._serve([[*range(_SHORT_PROMPT)]] * batch, max_tokens=1 + _DECODE_STEPS)
        assert len(steps) == 1 + _DECODE_STEPS
        return (steps[-1][0] - steps[0][0]) / _DECODE_STEPS


class LlamaCpp:
    """With flash attention, and its defaults for the rest."""

    def __init__(self, setting: Setting, kind: str) -> None:
        if setting.avx2:
            # Once loaded, it takes the place of the library of the same name.
            ctypes.CDLL(str(llama_cpp_home() / "avx2" / "libggml-cpu.so"))
        self._library = ctypes.CDLL(str(llama_cpp_home() / "native" / "libllama_peer.so"))
        self._library.peer_open.restype = ctypes.c_void_p
        path = bytes(checkpoint.gguf(setting.folder, kind))
        if not (context := self._library.peer_open(path, setting.tokens, setting.threads)):
            raise RuntimeError("llama.cpp did not load the model")
        self._context = ctypes.c_void_p(context)
        self._logits = (ctypes.c_float * setting.vocabulary)()

    def prefill(self, prompt: list[int], with_scores: bool) -> list[float]:
        tokens = (ctypes.c_int32 * len(prompt))(*prompt)
        if status := self._library.peer_prefill(self._context, tokens, len(prompt), self._logits):
            raise RuntimeError(f"llama.cpp failed with status {status}")
        return [*self._logits] if with_scores else []

    def decode(self, batch: int) -> None:
        return None


ENGINES: dict[str, Callable[[Setting], Engine]] = {
    "vllm": Vllm,
    "vllm-w8a8": partial(Vllm, int8=True),
    "llama.cpp": partial(LlamaCpp, kind="BF16"),
    "llama.cpp-q8_0": partial(LlamaCpp, kind="Q8_0"),
    "transformers": Transformers,
    "patch": lambda setting: Transformers(setting, "patch"),
    "patch-int8": lambda setting: Transformers(setting, "patch", "quantize"),
    "vllm+prefillkit": partial(Vllm, ours=True),
    "vllm+prefillkit-int8": partial(Vllm, ours=True, int8=True),
}
INT8 = {name for name in ENGINES if name.endswith(("w8a8", "q8_0", "int8"))}
