"""The model that a user names: its config, its weights or random ones, and a prompt for it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from prefillkit.models.checkpoints.config import check_dtype, empty_model, parse_config
from prefillkit.models.checkpoints.files import Files, read_json
from prefillkit.models.quantizing.matrices import chosen

from .memory import free_bytes
from .weights import randomize

_WEIGHTS = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME)
_OLD_WEIGHTS = (utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json")
_CPU, _GIB = torch.device("cpu"), 2**30
#: Of the free memory. The rest is for activations.
_FOR_WEIGHTS = 0.85
#: Qwen3.5's kinds of layer repeat in fours, so such a cut keeps their proportions.
_PERIOD = 4


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """transformers raises errors of any kind for a bad file, config or prompt."""
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"{what} ({cause:.400})") from error


class Source:
    """Making one reads only the config."""

    def __init__(self, name: str, layers: int | None = None, dtype: str | None = None) -> None:
        self.name = name
        self._files = None if Path(name).is_file() else Files(name)
        if not self._files and Path(name).suffix.lower() != ".json":
            raise ValueError(f"{name} is a file, expected a model's folder or its config.json")
        try:
            path = self._files.require(utils.CONFIG_NAME) if self._files else Path(name)
        except OSError as error:
            raise OSError(f"{error}\nCheck the name, or give a model's folder.") from error
        settings = read_json(path)
        if (kind := str(settings.get("model_type"))) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise ValueError(
                f"{path} has the model_type {settings.get('model_type')!r}, which is no causal "
                f"language model of transformers {transformers.__version__}"
            )
        self.class_name: str = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
        self._whole = parse_config(self.class_name, settings)
        self.text_config = self._whole.get_text_config()
        self.all_layers: int = getattr(self.text_config, "num_hidden_layers", 0)
        self.layers = layers or self.all_layers
        if not 0 < self.layers <= self.all_layers:
            raise ValueError(f"cannot time {self.layers} layers: {name} has {self.all_layers}")
        kinds = getattr(self.text_config, "layer_types", None) or ()
        #: transformers cannot run a hybrid model that is cut before its first full attention.
        self.fewest_layers = 1 + next(
            (n for n, k in enumerate(kinds) if k != "linear_attention"), 0
        )
        # A multimodal config may have these two only outside its text model's.
        if settings.get("tie_word_embeddings"):
            self.text_config.tie_word_embeddings = True
        given = dtype or settings.get("dtype") or settings.get("torch_dtype")
        given = given or self.text_config.dtype or torch.float32
        self.dtype: Any = getattr(torch, str(given), given)
        check_dtype("the config's dtype", self.dtype)
        #: Why the weights are random, if they are.
        self.why_random = self._why_random(settings, is_cut=layers is not None)

    def _has(self, *names: str) -> bool:
        return self._files is not None and any(map(self._files.has, names))

    def _why_random(self, settings: dict[str, Any], is_cut: bool) -> str | None:
        if is_cut:
            return "--layers was given"
        if not self._has(*_WEIGHTS, *_OLD_WEIGHTS):
            return "there is only a config"
        if any(
            each.get("quantization_config")
            for each in (settings, settings.get("text_config") or {})
        ):
            return "the checkpoint is quantised, and the baseline is in floats"
        return None

    def empty(self, layers: int | None = None) -> Any:
        """The model on the meta device."""
        config, layers = copy.deepcopy(self._whole), layers or self.layers
        text = config.get_text_config()
        for name, value in vars(text).items():
            if isinstance(value, list) and len(value) == self.all_layers:
                vars(text)[name] = value[:layers]
        if layers != self.all_layers:
            with blaming(f"the layers of {self.class_name} cannot be cut"):
                text.num_hidden_layers = layers
        return empty_model(self.class_name, config, self.dtype)

    def _bytes(self, layers: int, with_int8: bool) -> int:
        model = self.empty(layers)
        codes = sum(matrix.floats.numel() for matrix in chosen(model)) if with_int8 else 0
        return int(sum(weight.nbytes for weight in model.parameters()) + codes)

    def require_room(self, device: torch.device) -> None:
        """The weights are made on the host, and int8 is a second copy there."""
        for place in dict.fromkeys((device, _CPU)):
            free, with_int8 = free_bytes(place), device == _CPU
            room, need = _FOR_WEIGHTS * free, self._bytes(self.layers, with_int8)
            if need <= room:
                continue
            fewest, least = self.fewest_layers, self._bytes(self.fewest_layers, with_int8)
            advice = (
                f"Even --layers {fewest} needs {least / _GIB:,.1f} GiB: time a copy of the config "
                "with fewer experts or a smaller vocab_size"
            )
            if least <= room:
                fit = fewest + int((room - least) / (need - least) * (self.layers - fewest))
                fit = max(fewest, fit - fit % _PERIOD) if fit > _PERIOD else fit
                advice = f"Pass --layers {fit} to time that many, on random weights"
            raise ValueError(
                f"{self.layers} layers of {self.name} need {need / _GIB:,.1f} GiB for their weights"
                f"{' and an int8 copy' * with_int8}, which may take {_FOR_WEIGHTS:.0%} of the "
                f"{free / _GIB:,.1f} GiB that {place} has free. {advice}"
            )

    def load(self) -> Any:
        if self.why_random:
            with blaming(f"cannot make random weights for {self.name}"):
                return randomize(self.empty())
        with blaming(f"cannot load {self.name}"):
            model, report = getattr(transformers, self.class_name).from_pretrained(
                self.name, config=self._whole, dtype=self.dtype, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}")
        return model

    def reads_text(self) -> bool:
        return not self.why_random and self._has(*_TOKENIZERS)

    def prompt(self, tokens: int, text: Path | None) -> Tensor:
        """Prose where it means something to the model, since agreement depends on that."""
        if not self.reads_text():
            if text:
                raise ValueError(f"--text cannot be used: {self.why_random or 'no tokenizer'}")
            with blaming("the config has a bad vocab_size"):
                seeded = torch.Generator().manual_seed(0)
                return torch.randint(self.text_config.vocab_size, (1, tokens), generator=seeded)
        with blaming(f"cannot read {text}"):
            prose = text.read_text("utf-8-sig") if text else "\n".join(topics.values())
        with blaming(f"cannot use the tokenizer of {self.name}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False
            )
            ids: Tensor = tokenizer(prose, return_tensors="pt", verbose=False).input_ids
        if (count := ids.shape[1]) < (tokens if text else 1):
            raise ValueError(f"{text or 'the text'} has {count} tokens, and --tokens is {tokens}")
        return ids.repeat(1, -(-tokens // count))[:, :tokens]
