"""`prefillkit run`, on programs that do not know of prefillkit."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
import transformers

import prefillkit
from prefillkit import cli
from prefillkit._run import _command
from prefillkit._run.loading import patch_on_loading
from tests.models import tiny
from tests.models.generate_options import tokenizer
from tests.models.quantizing import small

RUN = [sys.executable, "-m", "prefillkit", "run"]
PATCHED = "prefillkit patched Qwen3_5ForCausalLM\n"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "GLOO_SOCKET_IFNAME": "lo"}
OFFLINE |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
LOADS = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("model")
work = lambda: model(torch.ones(1, 8).long())
"""
TRAINS = """
import datasets, torch, trl
options = {"max_steps": 2, "report_to": [], "use_cpu": True, "bf16": False, "save_strategy": "no"}
rows = datasets.Dataset.from_dict({"text": ["abcdefgh", "abc", "zyxwvutsrqponm", "kk"]})
work = trl.SFTTrainer("model", trl.SFTConfig("out", **options), train_dataset=rows).train
"""
IS_FUSED = """
with torch.profiler.profile() as profile:
    work()
assert any(event.name.startswith("prefillkit::_gated_delta") for event in profile.events())
"""


@pytest.fixture
def folder(tmp_path):
    words = tokenizer(97)
    words.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    words.save_pretrained(tmp_path / "model")
    tiny.build().save_pretrained(tmp_path / "model")
    return tmp_path


def finish(command, folder, **env):
    env = os.environ | OFFLINE | env
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(
    "program", [["show.py"], pytest.param(["-m", "show"], marks=pytest.mark.nightly)]
)
def test_a_program_starts_and_ends_as_under_python(program, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mark = 'their own'")
    (tmp_path / "show.py").write_text(
        "import os, sys, sitecustomize\n"
        "print(__name__, sys.argv, sys.path, sitecustomize.mark, os.sched_getaffinity(0))\n"
        "sys.exit(3 + ('torch' in sys.modules))"
    )
    paths = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    ours, plain = (
        finish(
            [*start, *program, "-h", "--", "a b"], tmp_path, PYTHONPATH=paths, OMP_PROC_BIND="true"
        )
        for start in (RUN, [sys.executable])
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, plain.stdout, "")


@pytest.mark.parametrize("arguments", [[], ["-m"], ["--fast", "a.py"], ["no-such-script.py"]])
def test_a_bad_command_line_is_refused_in_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *arguments])
    assert re.fullmatch("prefillkit: error: .*script.*\n", capsys.readouterr().err)


def test_a_command_may_be_given_by_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.sh", "train.py"):
        (tmp_path / name).touch(0o755)
    assert _command("./train.sh", "a") == ["./train.sh", "a"]
    assert _command(sys.executable, "train.py") == [sys.executable, "train.py"]
    assert _command("./train.py")[0] == sys.executable


def test_each_model_gets_one_line_and_the_others_are_left(folder, monkeypatch, capsys):
    base = transformers.PreTrainedModel
    monkeypatch.setattr(base, "from_pretrained", vars(base)["from_pretrained"])
    patch_on_loading(base)
    small.build("llama").save_pretrained(folder / "llama")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, _ = load(folder / "model", output_loading_info=True)
    assert tiny.fused_calls(lambda: model(tiny.ids(1, 8)))
    load(folder / "llama")
    ours, other = re.findall("prefillkit .*\n", capsys.readouterr().err)
    assert ours == PATCHED and other.startswith("prefillkit left LlamaForCausalLM as it is: ")


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
slow = pytest.mark.nightly


@pytest.mark.parametrize(
    ("start", "program", "ranks"),
    [
        pytest.param(RUN, LOADS, 1, id="script", marks=slow),
        pytest.param(RUN, TRAINS, 1, id="SFTTrainer", marks=slow),
        pytest.param([sys.executable, *TORCHRUN, *RUN[1:]], LOADS, 2, id="in torchrun", marks=slow),
        pytest.param([*RUN, *TORCHRUN], LOADS, 2, id="around torchrun", marks=slow),
    ],
)
def test_a_program_runs_on_the_kernels(start, program, ranks, folder):
    (folder / "program.py").write_text(program + IS_FUSED)
    result = finish([*start, "program.py"], folder)
    assert result.returncode == 0 and result.stderr.count(PATCHED) == ranks, result.stderr


@slow
def test_transformers_serves_a_quantized_model_patched(folder):
    model, words = prefillkit.quantize(tiny.patched()), tokenizer(97)
    model.save_pretrained(folder / "model")
    prompt = torch.tensor([words.encode("hello")])
    expected = words.decode(model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    body = {"model": "model", "messages": [{"role": "user", "content": "hello"}]}
    body = json.dumps(body | {"max_tokens": 6, "temperature": 0}).encode()
    url, headers = (
        f"http://127.0.0.1:{port}/v1/chat/completions",
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [*RUN, "transformers", "serve", "model", "--host=127.0.0.1", f"--port={port}"]
    log, deadline = folder / "log", time.monotonic() + 600
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=os.environ | OFFLINE, stderr=output)
    try:
        while not is_listening(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        with direct.open(urllib.request.Request(url, body, headers), timeout=300) as reply:
            answer = json.load(reply)["choices"][0]["message"]["content"]
    finally:
        server.kill()
        server.wait()
    # The server leaves the prompt in, as this template has no mark for the assistant's turn.
    assert answer.removeprefix("hello") == expected and log.read_text().count(PATCHED) == 1


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
