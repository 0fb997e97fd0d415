"""The loss of a batch, whose logits no rank holds: each scores its share of the labels in tiles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss

from ....models.patching.call import tokens_in
from ....models.patching.modules import hook_reads_results
from ....models.patching.stand_in import forward_attribute
from ....ops.runtime.pytorch.checks import check_tensor
from ...collectives import all_gather
from ...replica import Replica
from ..family import replaced_forwards
from .averaging import average_gradients

#: Carries down to the decoder which columns have a label to predict.
SCORED = "prefillkit_scored"
#: Set while a Trainer collects logits, which it asks for together with the loss.
PREDICTING = ContextVar("predicting", default=False)
IGNORED = -100
# At a vocabulary of 248,000, a tile's logits take 242 MiB in fp32.
_TILE_TOKENS = 256
#: An accelerator would spend its time on the head's weight and its gradient, once for each tile.
_DEVICE_TILE_TOKENS = 1024


class Labels:
    """What each column of a call predicts, and which of those this rank scores."""

    def __init__(self, given: dict[str, Any], replica: Replica) -> None:
        ignored, tokens = given.get("ignore_index", IGNORED), tokens_in(given)
        name = "labels" if given.get("shift_labels") is None else "shift_labels"
        labels = given[name]
        check_tensor(name, labels, (torch.int64,), labels.device, tuple(tokens.shape[:2]))
        targets = F.pad(labels[:, 1:], (0, 1), value=ignored) if name == "labels" else labels
        self.scored: Tensor = targets != ignored
        #: For each rank, places in the flattened batch.
        self.shares = self.scored.flatten().nonzero()[:, 0].tensor_split(replica.cp.size())
        self._own = self.shares[replica.cp.rank()]
        self.targets: Tensor = targets.flatten()[self._own]

    def own_rows(self, hidden: Tensor) -> Tensor:
        return hidden.flatten(0, 1).index_select(0, self._own.to(hidden.device))


def loss_obstacles(model: Any, given: dict[str, Any]) -> Iterator[str]:
    """What needs all the logits, in words that follow "a loss with"."""
    if model.loss_function is not ForCausalLMLoss:
        yield "a loss_function of your own"
    if hook_reads_results(model.get_output_embeddings()):
        yield "a hook on the output head"
    if isinstance(kept := given.get("logits_to_keep"), Tensor) or kept:
        yield "logits_to_keep"
    if PREDICTING.get():
        yield "a Trainer's predictions"


def run_with_split_loss(model: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
    """The model's own forward, in which the head gives this rank's losses and not its logits."""
    replica, head = model._parallelism.replica, model.get_output_embeddings()
    labels, project = Labels(given, replica), getattr(head, forward_attribute(head))

    def own_losses(hidden: Tensor) -> Tensor:
        average_gradients(head, replica)
        return _summed_losses(project, labels.own_rows(hidden), labels.targets.to(hidden.device))

    def whole_loss(logits: Tensor, *_: object, **options: Any) -> Tensor:
        count = options.get("num_items_in_batch")
        count = labels.scored.sum() if count is None else count
        total = torch.cat(all_gather(logits, replica.cp)).sum()
        return total / torch.as_tensor(count, device=total.device)

    with replaced_forwards({head: own_losses}), _loss_function(model, whole_loss):
        outputs = run(**given | {SCORED: labels.scored, "return_dict": True})
    outputs = type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})
    as_dict = model.config.return_dict if given.get("return_dict") is None else given["return_dict"]
    return outputs if as_dict else outputs.to_tuple()


def _summed_losses(project: Callable[[Tensor], Tensor], rows: Tensor, targets: Tensor) -> Tensor:
    """[1]. The backward pass makes each tile's logits again."""

    def of_tile(rows: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(project(rows).float(), targets, reduction="sum")

    count = max(-(-len(rows) // (_TILE_TOKENS if rows.is_cpu else _DEVICE_TILE_TOKENS)), 2)
    # Unlike `tensor_split`, these have one backward step, and not a gradient of all rows each.
    sizes = [len(tile) for tile in targets.tensor_split(count)]
    tiles = zip(rows.split_with_sizes(sizes), targets.split_with_sizes(sizes), strict=True)
    losses = [checkpoint(of_tile, *tile, use_reentrant=False) for tile in tiles]
    return torch.stack(losses).sum(0, keepdim=True)


@contextmanager
def _loss_function(model: Any, function: Callable[..., Tensor]) -> Iterator[None]:
    usual, model.loss_function = model.loss_function, function
    try:
        yield
    finally:
        model.loss_function = usual
