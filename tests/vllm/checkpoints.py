"""Tiny random checkpoints, and what transformers computes from them in fp32."""

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

#: Few, so that random drafts are often accepted.
WORDS = 6
_VISION_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_TEXT = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {
    "num_experts": 4,
    # All of them, or a near tie in the router would look like an error.
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
#: Not for a text model: vLLM's MTP draft would pass three rows of positions to a kernel for one.
_MROPE = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}


def _multimodal(config_class, text):
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return config_class(
        text_config=text | {"vocab_size": WORDS + len(names), "rope_parameters": _ROPE | _MROPE},
        vision_config=vision | {"out_hidden_size": _TEXT["hidden_size"]},
        **{name: WORDS + n for n, name in enumerate(names)},
    )


def _config(name, sizes):
    text = _TEXT | sizes | {"rope_parameters": dict(_ROPE)}
    match name:
        case "Qwen3_5ForCausalLM":
            return transformers.Qwen3_5TextConfig(**text, tie_word_embeddings=True)
        case "Qwen3_5MoeForCausalLM":
            return transformers.Qwen3_5MoeTextConfig(**text, **_EXPERTS)
        case "Qwen3_5ForConditionalGeneration":
            return _multimodal(transformers.Qwen3_5Config, text)
        case "Qwen3_5MoeForConditionalGeneration":
            return _multimodal(transformers.Qwen3_5MoeConfig, text | _EXPERTS)
        case "Qwen3NextForCausalLM":
            # With K and V apart, a transposed state cannot pass.
            return transformers.Qwen3NextConfig(
                **_TEXT | {"linear_value_head_dim": 64} | sizes, **_EXPERTS
            )
        case "Qwen3ForCausalLM":
            return transformers.Qwen3Config(**_TEXT | {"layer_types": None})


class Checkpoint:
    def __init__(self, name, folder, **sizes):
        self.name, self.folder = name, str(folder)
        torch.manual_seed(0)
        config = _config(name, sizes)
        config.get_text_config().mtp_num_hidden_layers = 1
        self.model = getattr(transformers, name)(config).eval().requires_grad_(False)
        for key, weight in self.model.named_parameters():
            # A slow decay, so that the carried state matters. Every dtype holds these exactly.
            centre = -4 if key.endswith("A_log") else float("linear_attn.norm" in key)
            spread = 0.5 if "conv1d" in key or "A_log" in key else 0.1
            weight.copy_(weight.normal_(centre, spread).half().bfloat16())
        self.model.save_pretrained(folder)
        if name == "Qwen3_5ForCausalLM":
            save_file(self._mtp_weights(), folder / "mtp.safetensors")
        if hasattr(config, "vision_config"):
            _processor().save_pretrained(folder)

    def _mtp_weights(self):
        width, layer = _TEXT["hidden_size"], self.model.model.layers[-1]
        weights = {f"layers.0.{key}": value for key, value in layer.state_dict().items()}
        for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
            weights[f"{norm}.weight"] = torch.zeros(width)
        weights["fc.weight"] = torch.randn(width, 2 * width) / 10
        return {f"mtp.{key}": value for key, value in weights.items()}

    def errors(self, prompt, tokens, logprobs):
        """How far each log-probability that came with these tokens is from transformers'."""
        assert len(tokens) == len(logprobs) > 0
        logits = self.model(torch.tensor([[*prompt, *tokens]]), use_cache=False).logits
        expected = logits[0, len(prompt) - 1 :].log_softmax(-1).tolist()
        steps = zip(logprobs, expected, strict=False)
        return torch.tensor([got[word] - row[word] for got, row in steps for word in got]).abs()


def _processor():
    words = [*(f"w{n}" for n in range(WORDS)), *_VISION_TOKENS]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(_VISION_TOKENS))
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer),
    )
