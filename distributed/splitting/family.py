"""What a model family provides so that `parallelize` can split it.

Nearly all of a decoder treats each token alone, and runs unchanged on a rank's rows. A family
supplies only the modules that mix tokens, and says how its weights are sharded.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import Cache

from ...models.patching.call import Call
from ...models.patching.layout import Layout
from ...models.patching.stand_in import Forward
from ..replica import Replica
from .pack import Pack
from .segments import Segments
from .tensor_parallel import Sharder

Forwards = Mapping[nn.Module, Callable[..., Any]]

_ATTACHING = threading.Lock()


@dataclass(frozen=True)
class Prefill:
    """One split forward. Everything here but `tp` is global: the same on every CP rank."""

    segments: Segments
    exchange: str
    cache: Cache
    past: int  # cached columns, padding included
    valid: Tensor  # [B, past + new] bool, False for padding
    position_ids: Tensor  # [..., new]
    tp: ProcessGroup  # the ranks that have this rank's rows too


class Family(ABC):
    exchanges: tuple[str, ...] = ("boundary", "hidden")
    #: Why `train=True` is refused, if it is.
    cannot_train: str | None = None
    #: Settings that shrink any of the family's models, and keep each kind of layer.
    tiny_settings: Mapping[str, Any]
    #: How the names end of the Linears, besides the experts', that may be loaded packed.
    packed_linears: tuple[str, ...] = ()

    def decoder(self, model: Any) -> Any:
        """The stack of layers, whose forward takes token ids and returns hidden states."""
        # A multimodal model merges its images into the embeddings first, on every rank.
        return getattr(model.base_model, "language_model", model.base_model)

    @abstractmethod
    def cannot_skip_gaps(self, config: Any) -> str | None:
        """What lets padding between a sequence's tokens change later ones, if anything does."""

    def can_fill(self, cache: Cache) -> bool:
        """Whether a split prefill can leave in this cache all that the stock one would."""
        return True

    def check(self, model: Any) -> None:  # noqa: B027 (most families accept every model)
        """Refuse a configuration that the mixers would get wrong."""

    @abstractmethod
    def chunk_size(self, call: Call, cp_size: int) -> int | None:
        """How many columns of a long prompt to split at a time. None for all of them."""

    def run_padded(self, call: Call, layout: Layout, forward: Forward) -> Any:
        """A padded call that is not split, on a decoder that is not patched."""
        return forward.stock(**call.given)

    @abstractmethod
    def default_positions(self, decoder: Any, valid: Tensor, past: int) -> Tensor:
        """The position ids that the stock decoder gives the new tokens if it is given none."""

    @abstractmethod
    def bypassed(self, decoder: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        """The layers and their mixers, and then the modules in those that `mixers` never calls."""

    @abstractmethod
    def mixers(self, decoder: Any, prefill: Prefill) -> Forwards:
        """A forward for each module that mixes tokens, to stand in for its own during `prefill`.

        It takes and returns this rank's rows, and leaves the whole cache on every rank.
        """

    @abstractmethod
    def packed_mixers(self, decoder: Any, pack: Pack, tp: ProcessGroup) -> Forwards:
        """The same for packed sequences, which leave no cache."""

    @abstractmethod
    def shard_weights(self, model: Any, sharder: Sharder) -> None:
        """Tell the sharder which weights to cut. Nothing may change before its `apply`."""

    @abstractmethod
    def patch(self, model: Any) -> None:
        """Do what `prefillkit.patch` does."""

    @abstractmethod
    def cached_values(self, config: Any, tp_size: int) -> float:
        """How many values a rank's cache gains with each token of a long sequence."""


@dataclass(frozen=True)
class Parallelism:
    """How a model was parallelized."""

    family: Family
    replica: Replica
    split: str
    exchange: str
    has_tp: bool
    has_ep: bool  # whether experts are spread over the CP ranks
    loaded_together: bool = False
    trains: bool = False

    @property
    def decodes_together(self) -> bool:
        return self.has_tp or self.has_ep


def parallelism_of(model: nn.Module) -> Parallelism | None:
    return getattr(model, "_parallelism", None)


class _ForThisThread(Forward):
    def __init__(self, module: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__(module, None)
        self._run, self._thread = run, threading.get_ident()

    def __enter__(self) -> None:
        with _ATTACHING:
            self.attach()

    def __exit__(self, *error: object) -> None:
        with _ATTACHING:
            self.detach()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._run if threading.get_ident() == self._thread else self.stock)(*args, **kwargs)


@contextmanager
def replaced_forwards(forwards: Forwards) -> Iterator[None]:
    """Swap forwards for one call only, so that decode runs and compiles as it always did."""
    with ExitStack() as stack:
        for module, run in forwards.items():
            stack.enter_context(_ForThisThread(module, run))
        yield
