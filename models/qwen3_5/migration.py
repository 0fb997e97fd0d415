"""A model that 0.4 pickled has a hook on its decoder, where there is now a stand-in."""

from typing import Any, NoReturn

from ..patching.pickles import remove_old_hook
from ..patching.stand_in import stand_in_of
from .decoder import FusedDecoder


def migrate(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Opens as that hook. Nothing of ours runs when a pickle has loaded, so the first call does."""
    remove_old_hook(decoder)
    if stand_in_of(decoder) is not None:
        return None
    FusedDecoder.install(decoder)
    # torch has chosen this call's forward already.
    return _Arguments(decoder, None).run(*args, **kwargs)  # type: ignore[no-any-return]


class _Arguments(FusedDecoder):
    def stock(self, /, *args: Any, **kwargs: Any) -> Any:
        return args, kwargs

    def one_by_one(self, *_: Any) -> NoReturn:
        raise ValueError("this model was pickled by prefillkit 0.4: patch it again for this call")
