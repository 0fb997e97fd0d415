"""What one backend's kernel takes, of the calls that its operator allows."""

import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
HALVES = FLOATS[:2]
_Allowed = tuple[torch.dtype | str, ...] | int | range


class Takes:
    """The dtypes of the activations, and the values of each size that is limited.

    `without` names the arguments that it refuses.
    """

    def __init__(
        self,
        dtypes: tuple[torch.dtype, ...] = FLOATS,
        *,
        without: tuple[str, ...] = (),
        **sizes: _Allowed,
    ) -> None:
        self._without = without
        self._allowed: dict[str, _Allowed] = {"dtype": dtypes, **sizes}

    def refusal(self, **call: object) -> str | None:
        for name, allowed in self._allowed.items():
            if name in call and call[name] not in (
                [allowed] if isinstance(allowed, int) else allowed
            ):
                return f"{name} is {call[name]}, expected {_in_words(allowed)}"
        given = (name for name in self._without if call.get(name) is not None)
        return next((f"{name} was given, expected None" for name in given), None)

    def __str__(self) -> str:
        limits = [f"{n} is {_in_words(a)}" for n, a in self._allowed.items() if a != FLOATS]
        if self._without:
            limits.append(f"no {' or '.join(self._without)}")
        return "; ".join(limits) or "every call"


def _in_words(allowed: _Allowed) -> str:
    if isinstance(allowed, range):
        return f"at most {allowed[-1]}" + f", in multiples of {allowed.step}" * (allowed.step > 1)
    if isinstance(allowed, int):
        return str(allowed)
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
