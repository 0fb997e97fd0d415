"""transformers' Trainer, and those of TRL, on a model whose CP ranks share each batch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from ....models.patching.call import by_name, positional_names
from ....models.patching.stand_in import Forward, forward_attribute
from ....models.patching.wrappers import inside_peft
from ....ops.runtime.torch_private import tree_map_only
from ...collectives import all_gather_uneven
from ...replica import lone_group
from ..entry import joint_forward
from ..family import parallelism_of, replaced_forwards
from .loss import PREDICTING, SCORED, Labels


def follow_mesh(trainer: Any) -> None:
    model = inside_peft(trainer.model)
    if (parallelism := parallelism_of(model)) is None or not parallelism.trains:
        raise ValueError("the trainer's model has not been through parallelize(..., train=True)")
    accelerator, cp_size = trainer.accelerator, parallelism.replica.cp.size()
    if accelerator.num_processes != (ranks := torch.distributed.get_world_size()):
        raise ValueError(
            f"the trainer counts {accelerator.num_processes} processes, expected all {ranks}: "
            "launch with torchrun, and on the CPU set use_cpu=True"
        )
    if cp_size > 1 and not trainer.args.average_tokens_across_devices:
        raise ValueError(
            "average_tokens_across_devices is False, expected True: the trainer would take each "
            "rank to have only a share of the labels"
        )
    mesh = _MeshSizes(dp_replicate=lone_group(ranks // cp_size), cp=parallelism.replica.cp)
    accelerator._prepare_device_mesh = lambda: mesh
    accelerator.dataloader_config.dispatch_batches = False
    # To a Trainer, TP ranks are those that have the same batch and each the whole loss.
    trainer.get_tp_size = lambda: cp_size
    accelerator.gather_for_metrics = gather = partial(_gather_replicas, accelerator, cp_size)
    trainer.gather_function = partial(gather, use_gather_object=trainer.args.eval_use_gather_object)
    trainer.prediction_step = partial(_predict, trainer.prediction_step)
    if not isinstance(vars(model).get(forward_attribute(model)), _OwnScores):
        _OwnScores(model, None).attach()


def _predict(
    step: Callable[..., Any],
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    ignore_keys: list[str] | None = None,
) -> Any:
    before = PREDICTING.set(not prediction_loss_only)
    try:
        return step(model, inputs, prediction_loss_only, ignore_keys=ignore_keys)
    finally:
        PREDICTING.reset(before)


def _gather_replicas(accelerator: Any, cp_size: int, data: Any, **options: Any) -> Any:
    """accelerate's `gather_for_metrics`, with each replica's values only once."""

    def once(by_rank: Tensor) -> Tensor:
        replicas = accelerator.num_processes // cp_size
        return torch.unflatten(by_rank, 0, (replicas, cp_size, -1))[:, 0].flatten(0, 1)

    one_each = copy.copy(accelerator)
    one_each.gather = lambda own: tree_map_only(Tensor, once, accelerator.gather(own))
    return type(accelerator).gather_for_metrics(one_each, data, **options)


class _MeshSizes(dict[str, ProcessGroup]):
    """As much of a DeviceMesh as accelerate reads to deal out batches, under its own names."""

    mesh_dim_names = ("dp_replicate", "cp")


class _OwnScores(Forward):
    """TRL scores labels with a head of its own. This gives that only the rank's share of them."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(positional_names(self.layer), args, kwargs)
        if given is None or not self._can_split(given):
            return self.stock(*args, **kwargs)
        return self._split(given)

    def _can_split(self, given: dict[str, Any]) -> bool:
        return (
            bool(given.get("fused_lm_head"))
            and given.get("labels") is not None
            and all(given.get(n) is None for n in ("shift_labels", "support_ids", "score_ids"))
            and not isinstance(self.layer.get_output_embeddings().weight, DTensor)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _split(self, given: dict[str, Any]) -> Any:
        model, replica = self.layer, self.layer._parallelism.replica
        body = model.base_model
        run_body = getattr(body, forward_attribute(body))

        def own_rows(*args: Any, **kwargs: Any) -> Any:
            outputs = run_body(*args, **kwargs)
            outputs.last_hidden_state = labels.own_rows(outputs.last_hidden_state)[None]
            return outputs

        with joint_forward(model, given, model), replaced_forwards({body: own_rows}):
            labels = Labels(given, replica)
            count = given.get("num_items_in_batch")
            count = labels.scored.sum().clamp_min(1) if count is None else count
            changes = {"shift_labels": labels.targets[None], "num_items_in_batch": count}
            outputs = self.stock(**given | changes | {SCORED: labels.scored})
            own = outputs.log_probs.sum()
            for name, scores in list(outputs.items()):
                if scores.ndim == 2:
                    outputs[name] = _laid_out(scores[0], labels, replica.cp)
        # What else the loss holds, such as the routers' loss, is whole already.
        outputs.loss = outputs.loss + (own - outputs.log_probs.sum()) / count
        return outputs


def _laid_out(own: Tensor, labels: Labels, group: ProcessGroup) -> Tensor:
    """[B, T - 1] every rank's scores, with zeros where there is no label."""
    scores = torch.cat(all_gather_uneven(own, [len(each) for each in labels.shares], group, 0))
    scored = labels.scored[:, :-1].to(own.device)
    return scores.new_zeros(scored.shape).masked_scatter(scored, scores)
