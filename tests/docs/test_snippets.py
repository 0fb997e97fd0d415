"""The snippets of the README and the guides run as they are written.

They run in a folder in which each checkpoint's name is the path of a tiny model.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import tokenizers
import transformers

import prefillkit
from tests.docs.pages import ROOT, snippets
from tests.models.deepseek_v4 import packed
from tests.models.qwen3_5 import tiny
from tests.models.tiny import fused_calls

#: A block of Python that starts with a file's name is a program for a later command.
PROGRAM = re.compile(r"# (\w+\.py)\n")
#: These install, release or serve. test_pages.py checks the sessions' options.
NOT_RUN = ("pip install", "ci/nox", "vllm serve")
#: torchrun's defaults would take a fixed port, on every interface.
RENDEZVOUS = {
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def save_qwen(folder):
    """In the multimodal class, as Qwen publishes it, with a token for each byte."""
    symbols = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({s: n for n, s in enumerate(symbols)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    config = transformers.Qwen3_5Config(
        text_config=tiny.SIZES | tiny.DENSE | {"vocab_size": len(symbols)},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": tiny.SIZES["hidden_size"]},
    )
    transformers.set_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).bfloat16().save_pretrained(folder)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    save_qwen(tmp_path / "Qwen/Qwen3.5-0.8B")
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path


def run_python(page):
    """A page's blocks are one program, which must stay on the fast path."""
    names = {"__name__": "__main__"}
    with warnings.catch_warnings():
        warnings.simplefilter("error", prefillkit.FallbackWarning)
        for language, text in snippets(ROOT / page):
            if language == "python" and not PROGRAM.match(text):
                exec(compile(text, page, "exec"), names)
    return names


@pytest.mark.parametrize(
    "page",
    [
        *("README.md", "docs/prefill.md", "docs/prefixes.md", "docs/int8.md"),
        pytest.param("docs/training.md", marks=pytest.mark.nightly),
    ],
)
def test_a_pages_python_runs_and_leaves_a_patched_model(page, folder):
    model = run_python(page)["model"]
    assert fused_calls(lambda: model(tiny.ids(1, 5)))


@pytest.mark.nightly
def test_trls_packing_raises_without_patch(folder, monkeypatch):
    quoted = re.search(r"stock\s+transformers:\s+`(.*?)`", (ROOT / "docs/training.md").read_text())
    monkeypatch.setattr(prefillkit, "patch", lambda model: model)
    with pytest.raises(ValueError, match=quoted[1]):
        run_python("docs/training.md")


@pytest.mark.nightly
@pytest.mark.parametrize("name", ["installing", "prefill", "training", "ranks", "c-abi"])
def test_a_pages_commands_run(name, folder):
    packed.write(folder / "deepseek-ai/DeepSeek-V4-Flash")
    (folder / "examples").symlink_to(ROOT / "examples")
    script = [f'prefillkit() {{ {shlex.quote(sys.executable)} -m prefillkit "$@"; }}']
    for language, text in snippets(ROOT / f"docs/{name}.md"):
        if language == "python" and (program := PROGRAM.match(text)):
            (folder / program[1]).write_text(text)
        elif language == "sh":
            script += [line for line in text.splitlines() if not line.startswith(NOT_RUN)]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | RENDEZVOUS | {"PATH": path, "HF_HUB_OFFLINE": "1"}
    command = ["bash", "-exc", "\n".join(script)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and done.stdout, done.stdout + done.stderr
    assert "FallbackWarning" not in done.stderr
