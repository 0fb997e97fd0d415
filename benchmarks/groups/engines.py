"""Whole requests to vLLM, beside other engines and beside itself with prefillkit."""

from collections.abc import Sequence
from statistics import median

from ..figures import THREADS, Figure, Row
from ..peers.model import checkpoint
from ..peers.model.engines import Setting
from ..peers.model.race import FOLDER, start

_VOCABULARY, _LENGTHS = 4096, (2048, 16384)
#: Decode is short and noisy, so it takes this many turns for each round.
_DECODE_TURNS = 5


def _rows(
    labels: dict[str, str], rounds: int, lengths: Sequence[int], batches: Sequence[int] = ()
) -> list[Row]:
    """vLLM's times, then each engine's speed-ups over them."""
    folder = checkpoint.bf16(FOLDER.resolve(), "0.8B", _VOCABULARY)
    labels = {"vllm": "vLLM in bf16"} | labels
    setting = Setting(folder, _VOCABULARY, max(lengths), THREADS, avx2=False)
    with start([*labels], setting, rounds) as race:
        for tokens in lengths:
            race.first_token(tokens)
        race.rounds *= _DECODE_TURNS
        for batch in batches:
            race.decode(batch)
    race.raise_failures()
    rows: dict[str, Row] = {engine: {"Engine": label} for engine, label in labels.items()}
    for work, engine, seconds, speedups, _ in race.results:
        rows[engine][work] = (
            Figure(seconds, "s") if engine == "vllm" else Figure(median(speedups), "x")
        )
    return [*rows.values()]


def beside_vllm(rounds: int) -> list[Row]:
    labels = {"vllm-w8a8": "vLLM in W8A8", "patch": "`patch`", "patch-int8": "`patch` and int8"}
    return _rows(labels, rounds, _LENGTHS)


def llama_cpp(rounds: int) -> list[Row]:
    """Its rows join those of `beside_vllm`, which has the baseline's."""
    labels = {"llama.cpp": "llama.cpp in BF16", "llama.cpp-q8_0": "llama.cpp in Q8_0"}
    return _rows(labels, rounds, _LENGTHS[:1])[1:]


def inside_vllm(rounds: int) -> list[Row]:
    labels = {"vllm+prefillkit": "With prefillkit", "vllm+prefillkit-int8": "With its int8"}
    return _rows(labels, rounds, _LENGTHS, batches=(1, 8))
