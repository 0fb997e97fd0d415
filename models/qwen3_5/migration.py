"""A model that 0.4 pickled has a hook on its decoder, where there is now a stand-in."""

from typing import Any, NoReturn

from ...ops.runtime.torch_private import calls_in_progress
from ..patching.call import Call
from ..patching.markers import read_layout
from ..patching.outer import GRIDS, install_around
from ..patching.pickles import remove_old_hook
from ..patching.stand_in import stand_in_of
from .classes import is_decoder
from .decoder import FusedDecoder

_PATCH_AGAIN = "this model was pickled by prefillkit 0.4: patch it again for this call"


def migrate(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Opens as that hook. Nothing of ours runs when a pickle has loaded, so the first call does."""
    remove_old_hook(decoder)
    if stand_in_of(decoder) is not None:
        return None
    FusedDecoder.install(decoder)
    for model, keywords in calls_in_progress():
        install_around(model, is_decoder)
        has_images = any(keywords.get(name) is not None for name in GRIDS)
        if has_images and read_layout(Call(decoder, kwargs)).starts is not None:
            raise ValueError(_PATCH_AGAIN)
    # torch has chosen this call's forward already.
    return _Arguments(decoder, None).run(*args, **kwargs)  # type: ignore[no-any-return]


class _Arguments(FusedDecoder):
    def stock(self, /, *args: Any, **kwargs: Any) -> Any:
        return args, kwargs

    def one_by_one(self, *_: Any) -> NoReturn:
        raise ValueError(_PATCH_AGAIN)
