"""prefillkit.patch against stock transformers, on random weights."""

import copy
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import cpu_offload
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import prefillkit
from prefillkit.models import linear

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
FAMILIES = {
    "Qwen3_5": ("Qwen3_5TextConfig", {"intermediate_size": 64}),
    "Qwen3_5Moe": ("Qwen3_5MoeTextConfig", EXPERTS),
    "Qwen3Next": ("Qwen3NextConfig", EXPERTS),
}
#: One layer of each kind from Qwen3.5-0.8B.
TRUE_SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.02,
}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def build(family="Qwen3_5", seed=0, **changes):
    torch.manual_seed(seed)
    config, sizes = FAMILIES[family]
    config = getattr(transformers, config)(**SIZES | sizes | changes)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # Heads that remember for hundreds of tokens, so that a broken carry shows.
            parameter.data = torch.logspace(-3, 0, len(parameter)).log()
    return model


def pair(*arguments, **options):
    stock = build(*arguments, **options)
    return stock, prefillkit.patch(copy.deepcopy(stock))


def ids(*shape):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(1))


def kernel_calls(call):
    """How often the convolution and the delta rule run."""
    with torch.profiler.profile() as profile:
        call()
    kernels = ("prefillkit::_conv1d", "prefillkit::_gated_delta")
    return sum(event.name.startswith(kernels) for event in profile.events())


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("pieces", [[90], [1, 1, 2, 40, 1, 17], [2, 70, 1]])
def test_logits_and_caches_equal_stock(family, pieces):
    results = []
    for model in pair(family):
        cache = transformers.DynamicCache(config=model.config)
        logits = [model(x, cache=cache).logits for x in ids(2, sum(pieces)).split(pieces, 1)]
        layer = cache.layers[2]
        results.append((logits, layer.conv_states, layer.recurrent_states, layer.get_seq_length()))
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static"}],
    ids=str,
)
def test_generation_from_a_left_padded_batch_is_identical(family, options):
    mask = torch.arange(30) >= torch.tensor([[0], [13], [28]])
    inputs = {"input_ids": ids(3, 30) * mask, "attention_mask": mask.long()}
    stock, patched = (m.generate(**inputs, max_new_tokens=10, **options) for m in pair(family))
    assert torch.equal(stock, patched)


@pytest.mark.parametrize("family", FAMILIES)
def test_assisted_decoding_rolls_back(family, monkeypatch):
    stock, patched = pair(family)
    assistant = copy.deepcopy(patched)
    assistant.lm_head.weight += 0.03 * torch.randn_like(assistant.lm_head.weight)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    removed, crop = [], transformers.DynamicCache.crop
    monkeypatch.setattr(
        transformers.DynamicCache, "crop", lambda c, n: (removed.append(int(n)), crop(c, n))
    )
    tokens = patched.generate(ids(1, 20), assistant_model=assistant, max_new_tokens=30)
    assert torch.equal(tokens, stock.generate(ids(1, 20), max_new_tokens=30))
    assert len({n for n in removed if n < 0}) > 1


@pytest.mark.parametrize(
    ("prompt", "drafts", "rejected"), [(2, 3, 3), (20, 5, 3), (20, 3, 1), (9, 1, 1)]
)
def test_crop_returns_to_the_accepted_token(prompt, drafts, rejected):
    stock, patched = pair()
    cache, tokens = transformers.DynamicCache(config=patched.config), ids(2, prompt + drafts)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    for x in tokens.split([prompt, drafts], 1):
        patched(x, cache=cache)
    cache.crop(-rejected)
    expected = stock(torch.cat([tokens[:, :-rejected], tokens[:, :2]], 1)).logits[:, -2:]
    torch.testing.assert_close(patched(tokens[:, :2], cache=cache).logits, expected, **CLOSE)


@pytest.mark.parametrize("marker", ["cu_seq_lens_q", "seq_idx"])
def test_packed_sequences_stay_apart(marker):
    stock, patched = pair()
    lengths = [25, 1, 40]
    markers = {
        "cu_seq_lens_q": torch.tensor([0, 25, 26, 66], dtype=torch.int32),
        "seq_idx": torch.arange(3).repeat_interleave(torch.tensor(lengths))[None],
    }
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    packed = patched(
        ids(1, 66), position_ids=positions, use_cache=False, **{marker: markers[marker]}
    )
    apart = torch.cat([stock(x).logits for x in ids(1, 66).split(lengths, 1)], 1)
    torch.testing.assert_close(packed.logits, apart, **CLOSE)
    with pytest.raises(ValueError, match="packed sequences came with a cache"):
        patched(ids(1, 66), cache=patched(ids(1, 3)).cache, **{marker: markers[marker]})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_as_near_to_fp32_as_stocks(dtype):
    true_heads = {
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "initializer_range": 0.05,
    }
    models = [model.to(dtype) for model in pair(**true_heads)]
    exact = copy.deepcopy(models[0]).float()(ids(2, 200)).logits
    stock, patched = ((model(ids(2, 200)).logits - exact).norm() for model in models)
    assert patched <= stock


def test_the_true_dimensions():
    stock, patched = pair(**TRUE_SIZES)
    torch.testing.assert_close(patched(ids(1, 100)).logits, stock(ids(1, 100)).logits, **CLOSE)
    models = [model.bfloat16() for model in (stock, patched)]
    exact = copy.deepcopy(stock).float()(ids(1, 100)).logits
    stock, patched = ((model(ids(1, 100)).logits - exact).norm() for model in models)
    assert patched <= stock


@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_is_widened_for_a_16_bit_prefill_alone(family, monkeypatch):
    monkeypatch.setattr(linear, "_SLOW_DTYPES", (torch.bfloat16,))
    model = prefillkit.patch(build(family)).bfloat16()

    def widened(tokens):
        with torch.profiler.profile() as profile:
            model(ids(1, tokens))
        return sum(event.name == "prefillkit::_fp32_linear" for event in profile.events())

    assert widened(20) == sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    assert widened(1) == 0
    prefillkit.unpatch(model)
    assert widened(20) == 0 and not any("forward" in vars(module) for module in model.modules())


def test_the_multimodal_class_that_checkpoints_ship_as():
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=SIZES | {"intermediate_size": 64}, vision_config=vision
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    expected = model.generate(ids(2, 30), max_new_tokens=5)
    assert torch.equal(prefillkit.patch(model).generate(ids(2, 30), max_new_tokens=5), expected)
    assert kernel_calls(lambda: model(ids(1, 9))) == 4


def test_decode_updates_the_caches_in_place_and_compiles():
    stock, patched = pair()
    caches = [
        transformers.StaticCache(model.config, max_cache_len=16) for model in (stock, patched)
    ]
    for model, cache in zip((stock, patched), caches, strict=True):
        model(ids(2, 5), cache=cache)
    layer = caches[1].layers[0]
    buffers = layer.conv_states[0], layer.recurrent_states[0]
    step = torch.compile(patched, fullgraph=True, backend="aot_eager")
    for token in ids(2, 2).split(1, 1):
        torch.testing.assert_close(
            step(token, cache=caches[1]).logits, stock(token, cache=caches[0]).logits, **CLOSE
        )
    assert buffers[0] is layer.conv_states[0] and buffers[1] is layer.recurrent_states[0]


def test_gradients_take_the_stock_path():
    gradients = []
    for model in pair():
        with torch.enable_grad():
            assert kernel_calls(lambda m=model: m(ids(1, 9), labels=ids(1, 9)).loss.backward()) == 0
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_forward_mode_derivatives_take_the_stock_path():
    inputs, direction = torch.randn(2, 1, 20, 64)

    def tangent(model):
        model.requires_grad_(False).set_attn_implementation("eager")
        return torch.func.jvp(
            lambda x: model(inputs_embeds=x, use_cache=False).logits, (inputs,), (direction,)
        )[1]

    stock, patched = map(tangent, pair())
    assert stock.any() and torch.equal(patched, stock)


def test_a_hook_can_train_inside_a_frozen_layer():
    gradients = []
    for model in pair():
        steering = torch.ones((), requires_grad=True)
        mixer = model.requires_grad_(False).model.layers[0].linear_attn
        mixer.in_proj_qkv.register_forward_hook(lambda _, __, output, s=steering: output * s)
        with torch.enable_grad():
            model(ids(1, 20), labels=ids(1, 20)).loss.backward()
        gradients.append(steering.grad)
    torch.testing.assert_close(*gradients, **CLOSE)


def test_float64_takes_the_stock_path():
    assert torch.equal(*(model.double()(ids(1, 9)).logits for model in pair()))


def test_inductor_compiles_a_prefill():
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    hidden = torch.randn(1, 20, 64)
    torch.testing.assert_close(
        torch.compile(patched, fullgraph=True)(hidden), stock(hidden), **CLOSE
    )


def test_the_stock_path_compiles_too():
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    hidden = torch.randn(1, 5, 64)
    with torch.enable_grad():
        expected, output = (
            torch.compile(layer, fullgraph=True, backend="eager")(hidden)
            for layer in (stock, patched)
        )
    assert output.requires_grad and torch.equal(output, expected)


def test_only_this_model_changes_and_unpatch_undoes_it(tmp_path):
    stock, patched = pair()
    prefillkit.patch(patched)
    assert [kernel_calls(lambda m=m: m(ids(1, 9))) for m in (stock, patched)] == [0, 4]
    torch.testing.assert_close(patched.state_dict(), stock.state_dict(), rtol=0, atol=0)
    patched.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path)
    for model in (loaded, prefillkit.unpatch(patched), prefillkit.unpatch(stock)):
        assert torch.equal(model(ids(1, 9)).logits, build()(ids(1, 9)).logits)


def test_a_pickled_layer_runs_on_its_own_weights():
    layer, stored = prefillkit.patch(build()).model.layers[0].linear_attn, io.BytesIO()
    torch.save(layer, stored)
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    loaded.out_proj.weight.zero_()
    hidden = torch.randn(1, 5, 64)
    assert layer(hidden).any() and not loaded(hidden).any()


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_weights(patch_first):
    stock = build()
    model = cpu_offload(prefillkit.patch(build()) if patch_first else build(), torch.device("cpu"))
    expected = stock(ids(1, 9)).logits
    for change, calls in ((prefillkit.patch, 4), (prefillkit.unpatch, 0)):
        change(model)
        assert (
            kernel_calls(
                lambda: torch.testing.assert_close(model(ids(1, 9)).logits, expected, **CLOSE)
            )
            == calls
        )


def test_what_is_unsupported_is_named(monkeypatch):
    with pytest.raises(ValueError, match="Linear has no layer to patch"):
        prefillkit.patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="hidden_act is 'gelu'"):
        prefillkit.patch(build(hidden_act="gelu"))
    model = build()
    monkeypatch.setattr("transformers.__version__", "5.2.0")
    with pytest.raises(RuntimeError, match=r"is 5\.2\.0, expected .* pip install"):
        prefillkit.patch(model)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="pip install"):
        _ = prefillkit.distributed.MtpDraft


def test_the_example_takes_a_checkpoint_folder(tmp_path, monkeypatch, capsys):
    build().save_pretrained(tmp_path)
    words = Tokenizer(WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w1"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["qwen_generate.py", str(tmp_path), "--prompt", "w5"])
    runpy.run_path(
        str(Path(__file__).parent.parent / "examples/qwen_generate.py"), run_name="__main__"
    )
    stock, patched = (line.partition(" s  ")[2] for line in capsys.readouterr().out.splitlines())
    assert stock == patched and "w" in stock
