"""The least speed-ups that the project asks of itself, on a chip with BF16."""

from collections.abc import Iterator

from .figures import Figure, Records

_SHORT, _LONG, _DECODE, _GAIN = "2,048 tokens", "16,384 tokens", "Decode, batch 1", "Speed-up"
#: By group, by the first cell of a row, and by column.
LEAST: dict[str, dict[str, dict[str, float]]] = {
    "serving": {
        "With prefillkit": {_SHORT: 1.03, _LONG: 1.1, _DECODE: 1.0},
        "With its int8": {_SHORT: 1.4, _LONG: 1.4, _DECODE: 1.4},
    },
    "prefixes": {
        "Editing the last 300 tokens of 16,384": {_GAIN: 12},
        "A text of 2,048 with 8 branches of 32": {_GAIN: 1 / 1.25},
        "Training on those branches": {_GAIN: 5},
    },
    "training": {"LoRA, 2,048 tokens": {"`patch`": 1.35}},
    "ranks": {
        "Prefill, 16,384 tokens": {_GAIN: 1.8},
        "The same": {_GAIN: 0.95},
        "LoRA, 4,096 tokens": {_GAIN: 1.7},
    },
}


def misses(records: Records, groups: list[str]) -> Iterator[str]:
    for group in groups:
        rows = {next(iter(row.values())): row for row in records[group]["rows"]}
        for work, columns in LEAST.get(group, {}).items():
            for column, least in columns.items():
                if (found := rows[work][column]).value < least:
                    yield f"{group}: {work}, {column} is {found}, under {Figure(least, 'x')}"
