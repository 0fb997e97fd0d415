"""Which releases of transformers are known to work, and how a newer one earns that trust."""

import re
from collections.abc import Callable

import torch

#: The first and the last series that the tests have run on.
OLDEST, NEWEST_TESTED = "5.17", "5.27"


def series(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _installed() -> str:
    try:
        import transformers
    except ModuleNotFoundError as error:
        message = f"{error}: pip install 'prefillkit[transformers]'"
        raise ModuleNotFoundError(message, name=error.name) from error
    return transformers.__version__


def check_transformers_version(oldest: str = OLDEST) -> None:
    """Call this before importing an adapter, which an older release may break on import."""
    if series(version := _installed()) < series(oldest):
        raise RuntimeError(
            f"transformers is {version}, expected {oldest} or later: "
            f"pip install 'transformers>={oldest}'"
        )


def check_on_untested_release(subject: str, compare: Callable[[], object]) -> None:
    """Refuse a release after the tested ones if `compare` raises there.

    It runs our code and the stock code on a tiny input and asserts that they agree. It is called
    on the CPU without gradients, with a fixed seed and the caller's random state set aside.
    """
    if series(version := _installed()) <= series(NEWEST_TESTED):
        return
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        try:
            compare()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise RuntimeError(
                f"transformers {version} is newer than the tested {NEWEST_TESTED}.x, and "
                f"prefillkit's {subject} does not match its own on a tiny input ({cause}): "
                f"upgrade prefillkit, or pip install 'transformers=={NEWEST_TESTED}.*'"
            ) from error
