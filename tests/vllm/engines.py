"""Real engines in this process, and a record of the batches that reach the fused layer."""

import gc
import itertools
import mmap
import random
import time
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import qwen3, qwen3_5, qwen3_5_mtp, qwen3_next
from vllm.platforms import current_platform

from prefillkit._vllm import batch, huge_pages
from tests.vllm.checkpoints import WORDS

#: For fp32 log-probabilities. It is `patch`'s bound on logits.
TOLERANCE = 1e-4
_DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 8,
    "block_size": 32,
    "enable_prefix_caching": False,
    # Few blocks, so that a request soon gets one that another has used.
    "kv_cache_memory_bytes": 8 << 20,
}
#: vLLM's own kernels refuse smaller heads.
WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_ids = map(str, itertools.count())

# vLLM collects many times as an engine starts and stops, which would be most of these tests' time.
gc.collect = lambda *_: 0
# This scans every loaded module, and fails on those that an earlier n-gram engine imported.
current_platform.register_triton_kernel_overrides = cache(
    current_platform.register_triton_kernel_overrides
)
# Given a class, vLLM does not start a process to inspect it.
for _module in (qwen3, qwen3_5, qwen3_5_mtp, qwen3_next):
    for _name in set(vars(_module)) & set(ModelRegistry.get_supported_archs()):
        ModelRegistry.register_model(_name, getattr(_module, _name))


def words(count, seed=0):
    return random.Random(1000 * seed + count).choices(range(WORDS), k=count)


#: Around the convolution's width, the kernel's chunk, a block, and a step's budget of tokens.
PROMPTS = [words(count) for count in (40, 1, 2, 150, 3, 17, 1, 97, 64, 33)]


class Engine:
    def __init__(self, checkpoint, **options):
        self.checkpoint, self.seen, self.outputs = checkpoint, set(), []
        # So that these tiny weights are placed as large ones are.
        small_pages = mock.patch.object(huge_pages, "_PAGE_BYTES", mmap.PAGESIZE)
        with small_pages, mock.patch("_prefillkit_vllm._logger") as logger:
            self.llm = LLM(checkpoint.folder, **_DEFAULTS | options)
        self.log = [call.args[0] % call.args[1:] for call in logger.method_calls]

    @property
    def model(self):
        return self.llm.apply_model(lambda model: model)[0]

    def errors(self, prompts=PROMPTS, tokens=12):
        """Serve requests that arrive a step apart, and compare with transformers."""
        engine, waiting, self.outputs = self.llm.llm_engine, list(prompts), []
        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, logprobs=WORDS, detokenize=False
        )
        with mock.patch.object(batch, "run", self._noting(batch.run)):
            deadline = time.monotonic() + 120
            while waiting or engine.has_unfinished_requests():
                assert time.monotonic() < deadline, "an earlier failure has left the engine stuck"
                if waiting:
                    engine.add_request(next(_ids), {"prompt_token_ids": waiting.pop(0)}, sampling)
                self.outputs += [output for output in engine.step() if output.finished]
        assert len(self.outputs) == len(prompts)
        return torch.cat([self._errors(output) for output in self.outputs])

    def _errors(self, output):
        (answer,) = output.outputs
        logprobs = [{word: step[word].logprob for word in step} for step in answer.logprobs]
        return self.checkpoint.errors(output.prompt_token_ids, answer.token_ids, logprobs)

    def _noting(self, run):
        def note(layer, step, tokens):
            kinds = {
                "decodes beside prefills": step.num_decodes and step.num_prefills,
                "drafts beside prefills": step.num_spec_decodes and step.num_prefills,
                "resumed prefill": step.num_prefills and step.prefill_has_initial_state.any(),
                "checkpoint": getattr(step, "checkpoint", None) is not None,
                "accepted drafts": step.num_spec_decodes and step.num_accepted_tokens.max() > 2,
            }
            self.seen |= {kind for kind, is_here in kinds.items() if is_here}
            return run(layer, step, tokens)

        return note


@contextmanager
def running(checkpoint, **options):
    engine = Engine(checkpoint, **options)
    try:
        yield engine
    finally:
        engine.llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
