"""Which rows the gate counts, their targets, and why some may be worse than stock's."""

from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase

from .counter import Counts
from .devices import CUDA, NPU, Device, imitating
from .features import FEATURES, Run
from .models import FP4_BLOCKS, FP8_BLOCKS, PACKED
from .parts import PARTS, packed_bytes

COUNTS = [each.name for each in fields(Counts) if each.type is int]
_BASICS = "prefill", "decode", "training"
_BATCHES = "padded prefill", "packed prefill", "forward_branches"
#: A relative, and the NPU, have only the features in which they run other code.
_FEATURES = {
    ("qwen3.5", CUDA): [*FEATURES],
    ("qwen3.5", NPU): ["decode", "training", "checkpointed training", "packed training"],
    ("qwen3.5-moe", CUDA): [*_BASICS],
    ("qwen4", CUDA): [*_BASICS, *_BATCHES],
    ("v4", CUDA): [
        *_BASICS,
        *_BATCHES,
        "padded decode",
        "checkpointed training",
        "PrefixCache",
        *PARTS,
    ],
    ("v4", NPU): [*_BASICS, "long padded prefill", "padded decode", "forward_branches", *PARTS],
    (PACKED, CUDA): ["prefill", "decode"],
    (PACKED, NPU): ["prefill", "decode"],
}


@dataclass(frozen=True)
class Row:
    family: str
    feature: str
    device: Device

    def __str__(self) -> str:
        return f"{self.family}/{self.feature}/{self.device.name}"

    def count(self, is_patched: bool, with_places: bool = False) -> Counts:
        run = Run(self.family, self.device, is_patched)
        assert run.model  # Built and patched before the device is imitated.
        with imitating(self.device) as counter:
            call = (FEATURES | PARTS)[self.feature](run)
            counts = counter.restart(with_places)
            call()
        return counts


ROWS = [
    Row(family, feature, device)
    for (family, device), features in _FEATURES.items()
    for feature in features
]

#: Rows -> the most that they may take, whatever stock does.
TARGETS: dict[str, dict[str, float]] = {
    "v4/indexed attention/*": {"launches": 300, "syncs": 0},
    "v4/a token's hyper-connections/cuda": {"launches": 400},
    "v4/an FP4 matrix/cuda": {"moved": 1.3 * packed_bytes(FP4_BLOCKS)},
    "v4/an FP8 matrix/cuda": {"moved": 1.3 * packed_bytes(FP8_BLOCKS)},
    "v4*/*decode/*": {"syncs": 0},
}


@dataclass(frozen=True)
class Reason:
    """It lets these rows have `times` stock's count, plus `more`. Those of one row add up."""

    rows: tuple[str, ...]
    why: str
    more: dict[str, float] = field(default_factory=dict)
    times: dict[str, float] = field(default_factory=dict)

    def excess(self, row: Row, count: str, stock: int) -> float:
        if not any(fnmatchcase(str(row), each) for each in self.rows):
            return 0
        return stock * (self.times.get(count, 1) - 1) + self.more.get(count, 0)


REASONS = [
    Reason(
        ("qwen*",),
        "Masks and gates are a few more small tensors, and a gate is cast once more in each layer.",
        more={"launches": 3},
        times={"peak": 1.002},
    ),
    Reason(
        ("*/prefill/*", "*/*padded prefill/*", "*/*padded training/*"),
        "The mask and the positions are searched for packed sequences and for gaps, which stock "
        "would run together. That is once in a call, however many layers there are.",
        more={"launches": 70, "syncs": 3},
    ),
    Reason(
        ("*/packed */*",),
        "A packed batch's markers are checked against each other, once in a call.",
        more={"launches": 105, "syncs": 11},
    ),
    Reason(
        ("qwen3.5/long padded training/*", "qwen3.5/packed training, 64/*"),
        "Past 4,096 tokens a full-attention layer runs each sequence alone, with a launch each way "
        "and no mask of tokens squared. Padding on the right takes a few masked tiles more.",
        more={"launches": 2 * 64},
    ),
    Reason(
        ("qwen4/packed prefill/*",),
        "A long pack runs in groups of sequences, since stock scores every pair of a row's tokens.",
        more={"syncs": 4},
        times={"launches": 1.7},
    ),
    Reason(
        ("*/forward_branches/*",),
        "The host checks the tokens of the text and of each branch, and uploads their bounds.",
        more={"syncs": 26},
    ),
    Reason(
        ("qwen4/forward_branches/*", "v4/forward_branches/npu"),
        "The text runs once, but each branch takes a call in Qwen4, and its own choice in V4.",
        times={"launches": 4.7},
    ),
    Reason(
        ("*/PrefixCache/*",),
        "The new tokens run in three pieces, at whose ends the next prompt can resume. The host "
        "compares the tokens, and a sample of the weights, with those that it has seen.",
        more={"syncs": 7},
        times={"launches": 2.3},
    ),
    Reason(
        ("v4/*training/*", "v4/prefill/npu", "v4/indexed attention/npu"),
        "Attention in plain torch goes by blocks and tiles, and scores only the rows near a query.",
        more={"launches": 85},
    ),
    Reason(
        ("v4/long padded prefill/npu",),
        "32,768 tokens take four tiles. Stock's scores for them would fit on no device.",
        times={"launches": 1.5},
    ),
    Reason(
        ("v4/an FP? matrix/npu", f"{PACKED}/decode/npu"),
        "An NPU has no kernel for packed weights, so each use unpacks them. Stock holds them in "
        "bf16, in two to four times the memory.",
        more={"peak": 230e6},
        times={"moved": 8.6},
    ),
    Reason(
        ("v4/an FP? matrix/npu",),
        "Unpacking a matrix takes up to six launches.",
        more={"launches": 6},
    ),
    Reason(
        (f"{PACKED}/decode/npu",),
        "A layer unpacks twelve matrices, or stacks of them.",
        more={"launches": 70},
    ),
    Reason(
        (f"{PACKED}/prefill/npu",),
        "Likewise a prefill unpacks one expert at a time, and the host must learn their tokens.",
        more={"launches": 26 * 256, "syncs": 6},
    ),
]


def judged(row: Row, ours: Counts, stock: Counts) -> tuple[list[str], list[Reason]]:
    """The row's faults, and the reasons that it needs."""
    faults, needed = [], []
    for count in COUNTS:
        found, usual = getattr(ours, count), getattr(stock, count)
        excesses = [each.excess(row, count, usual) for each in REASONS]
        if found > (allowed := usual + sum(excesses)):
            faults.append(
                f"{count} is {found:,}, stock's is {usual:,}, and {allowed:,.0f} is explained"
            )
        elif found > usual:
            needed += [each for each, excess in zip(REASONS, excesses, strict=True) if excess]
        for rows, target in TARGETS.items():
            if fnmatchcase(str(row), rows) and found > target.get(count, found):
                faults.append(f"{count} is {found:,}, and its target is {target[count]:,.0f}")
    return faults, [each for each in REASONS if each in needed]
