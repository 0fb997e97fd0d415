"""The integration in processes that vLLM starts, where only the entry point can have loaded it."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import pytest

from prefillkit import cli
from tests.vllm.checkpoints import WORDS
from tests.vllm.engines import PROMPTS, TOLERANCE, WIDE, running

ENTRY_MODULES = [f"_prefillkit_vllm{name}" for name in ("", ".after_import", ".quantization")]
LOAD_PLUGINS = """
import sys
from vllm.plugins import load_general_plugins

import vllm.model_executor.layers.quantization

before = set(sys.modules)
load_general_plugins()
print("new:", *sorted(name for name in set(sys.modules) - before if "prefillkit" in name))
"""


@contextmanager
def serving(folder, log, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, *arguments]
    command += ["--host=127.0.0.1", f"--port={port}"]
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as out:
        server = subprocess.Popen(command, env=env, stdout=out, stderr=out, start_new_session=True)
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="none",
        http_client=openai.DefaultHttpxClient(trust_env=False),
        max_retries=0,
    )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.5)
        yield client
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_vllm_serve_with_tp_2(checkpoint, tmp_path):
    model, log = checkpoint("Qwen3_5ForConditionalGeneration", **WIDE), tmp_path / "log"
    arguments = ("--tensor-parallel-size=2", "--enforce-eager", "--dtype=float32")
    arguments += ("--max-model-len=256", "--kv-cache-memory-bytes=16M")

    def number(token):
        return int(token.removeprefix("token_id:"))

    def errors(prompt):
        answer = client.completions.create(
            model=model.folder,
            prompt=prompt,
            max_tokens=10,
            logprobs=WORDS,
            extra_body={"return_tokens_as_token_ids": True, "allowed_token_ids": [*range(WORDS)]},
        )
        given = answer.choices[0].logprobs
        logprobs = [{number(token): p for token, p in step.items()} for step in given.top_logprobs]
        return model.errors(prompt, [*map(number, given.tokens)], logprobs)

    with serving(model.folder, log, *arguments) as client, ThreadPoolExecutor(4) as pool:
        assert all(each.max() < TOLERANCE for each in pool.map(errors, PROMPTS))
    # A line from each rank.
    assert log.read_text().count("replaced 2 linear-attention, 1 attention") == 2


def test_qwen3_next_with_tp_2(checkpoint, capfd):
    with running(checkpoint("Qwen3NextForCausalLM", **WIDE), tensor_parallel_size=2) as engine:
        assert engine.errors().max() < TOLERANCE
    assert "".join(capfd.readouterr()).count("replaced 2 linear-attention, 1 attention") == 2


@pytest.mark.parametrize(
    ("env", "modules"),
    [({}, ENTRY_MODULES), ({"VLLM_PLUGINS": ""}, [])],
    ids=["on", "off"],
)
def test_start_up_loads_only_the_entry_point(env, modules):
    command = [sys.executable, "-c", LOAD_PLUGINS]
    output = subprocess.check_output(command, env=os.environ | env, text=True)
    assert output.rpartition("new:")[2].split() == modules


def test_doctor(capsys):
    assert cli.main(["doctor"]) == 0
    assert "the integration is on for Qwen3.5" in capsys.readouterr().out
