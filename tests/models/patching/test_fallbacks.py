"""What transformers and TRL pass keeps the fast path, and whatever leaves it says so once."""

import warnings

import pytest
import torch
import transformers

import prefillkit
from prefillkit import FallbackError, FallbackWarning
from prefillkit.models import versions
from tests.models.generate_options import all_options, fast_options, tokenizer
from tests.models.qwen3_5.tiny import no_grad as no_grad
from tests.models.tiny import BOTH, DEEPSEEK, build, fused_calls, ids, patched

ROLLS_BACK = versions.series(transformers.__version__) >= (5, 25)
#: These need code from the hub, another library, another kind of model or a GPU.
NOT_TRIED = {
    *("penalty_alpha", "dola_layers", "diversity_penalty", "num_beam_groups", "constraints"),
    *("force_words_ids", "low_memory", "cache_config", "decoder_start_token_id"),
    *("compile_config", "continuous_batching_config", "use_mtp", "speculation_type"),
    *("assistant_early_exit", "assistant_ensemble_weight", "is_assistant"),
}


@pytest.mark.parametrize("family", BOTH)
def test_each_option_of_generate(family):
    model = patched(family)
    for options in fast_options(model, rolls_back=ROLLS_BACK):
        tokens = ids(2 if "guidance_scale" in options else 1, 12) % 50 + 1
        run = lambda: model.generate(tokens, **{"max_new_tokens": 2} | options)  # noqa: B023, E731
        assert fused_calls(run) >= 2, options


def test_no_option_is_left_out():
    tried = {name for options in fast_options(build()) for name in options}
    assert all_options() - tried - NOT_TRIED == set()


@pytest.mark.parametrize("family", BOTH)
def test_a_pipeline(family):
    words = tokenizer()
    words.padding_side = "left"
    generate = transformers.pipeline("text-generation", patched(family), tokenizer=words)
    options = {"max_new_tokens": 2, "stop_strings": ["zz"], "tokenizer": words, "batch_size": 2}
    assert fused_calls(lambda: generate(["hello", "hi"], **options))


@pytest.mark.parametrize("family", ["Qwen3_5Moe", DEEPSEEK])
@pytest.mark.parametrize(
    "kind", ["packed SFT", *(pytest.param(k, marks=pytest.mark.nightly) for k in ("DPO", "GRPO"))]
)
@torch.enable_grad()
def test_trl(family, kind, tmp_path):
    import datasets
    import trl

    texts, name = ["abcdefgh", "abc", "zyxwvutsrqponm", "kk"], kind.split()[-1]
    settings = {"output_dir": str(tmp_path), "max_steps": 1, "report_to": [], "use_cpu": True}
    settings |= {"per_device_train_batch_size": 2, "bf16": False, "save_strategy": "no"}
    rows, extra = {"prompt": texts}, {}
    if name == "SFT":
        rows, settings = {"text": texts}, settings | {"packing": True, "max_length": 16}
    elif name == "DPO":
        rows, extra = (
            rows | {"chosen": texts, "rejected": texts[::-1]},
            {"ref_model": patched(family)},
        )
    else:
        settings |= {"num_generations": 2, "max_completion_length": 3}
        extra = {"reward_funcs": lambda completions, **_: [float(len(c)) for c in completions]}
    trainer = getattr(trl, f"{name}Trainer")(
        model=patched(family),
        args=getattr(trl, f"{name}Config")(**settings),
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=tokenizer(),
        **extra,
    )
    assert fused_calls(trainer.train)


def with_an_unknown_argument(model):
    return {"novelty": 1}


def in_float64(model):
    model.double()


def with_another_class(model):
    for layer in model.model.layers:
        module = getattr(layer, "linear_attn", None) or layer.self_attn
        cls = type(module)
        forward = lambda *args, cls=cls, **kwargs: cls.forward(*args, **kwargs)  # noqa: E731
        module.__class__ = type("Other", (cls,), {"forward": forward})


def with_another_activation(model):
    model.model.layers[0].linear_attn.activation = "gelu"


def with_attention_weights(model):
    return {"output_attentions": True}


def with_dropout(model):
    for layer in model.train().model.layers:
        layer.self_attn.attention_dropout = 0.1


@pytest.mark.parametrize(
    ("family", "change"),
    [
        *(("Qwen3_5", each) for each in (with_an_unknown_argument, in_float64)),
        *(("Qwen3_5", each) for each in (with_another_class, with_another_activation)),
        *(
            pytest.param("DeepseekV4", each, marks=DEEPSEEK.marks)
            for each in (with_an_unknown_argument, with_attention_weights, with_dropout)
        ),
    ],
)
def test_a_fall_back_warns_once_or_is_an_error(family, change):
    model = patched(family, strict=False)
    options = change(model) or {}
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            model(ids(1, 9), **options)
    assert [each.category for each in seen] == [FallbackWarning]
    change(model := patched(family))
    with pytest.raises(FallbackError, match="strict=True"):
        model(ids(1, 9), **options)


def test_a_strict_patch_that_cannot_fuse_a_layer_changes_nothing():
    with_another_class(model := build())
    with pytest.raises(FallbackError, match=r"unfused .* model\.layers\.0\.linear_attn"):
        prefillkit.patch(model, strict=True)
    assert not any("forward" in vars(module) for module in model.modules())
