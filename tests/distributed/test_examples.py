import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from examples import paged_cache
from prefillkit.distributed import plan_prefill
from tests.distributed.cases import combinations
from tests.distributed.deepseek import build_draft, stock
from tests.distributed.world import mesh
from tests.models.deepseek_v4.packed import checkpoint_of

EXAMPLES = Path(paged_cache.__file__).parent


def paged_difference(split):
    return paged_cache.largest_difference(mesh().get_group("cp"), split)


@combinations(
    cp=[2, 3, 4],
    split=["contiguous", "zigzag"],
    quick=[(2, "zigzag"), (3, "zigzag"), (4, "contiguous")],
)
def test_paged_cache(world, cp, split):
    assert all(difference < 1e-5 for difference in world(cp).run(paged_difference, split))


def paged_difference_with_global_reads():
    def plan(q_lens, prefix_lens, *place):
        whole = torch.tensor(q_lens) + torch.tensor(prefix_lens)
        return replace(plan_prefill(q_lens, prefix_lens, *place), kv_lens=whole)

    with mock.patch.object(paged_cache, "plan_prefill", plan):
        return paged_difference("contiguous")


def test_paged_cache_goes_wrong_with_global_kv_lengths(world):
    assert min(world(2).run(paged_difference_with_global_reads)) > 0.1


@pytest.mark.nightly
def test_prefill_example_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", EXAMPLES / "deepseek_v4_prefill.py", "--tokens=300"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "CP rank 1, of each 300 rows: 150-299" in result.stdout
    assert re.search(r"s in one process, [\d.]+ s split", result.stdout)
    assert "tokens are the same: True" in result.stdout


def run_prefill_example(arguments):
    from examples import deepseek_v4_prefill

    with (
        mock.patch.object(sys, "argv", ["example", *arguments]),
        mock.patch.dict(os.environ, WORLD_SIZE="4"),
        mock.patch("torch.distributed.destroy_process_group"),
    ):
        return deepseek_v4_prefill.main()


def test_prefill_example_takes_a_checkpoint(world, tmp_path):
    stock().save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(stored | checkpoint_of(build_draft(stock())), weights)
    arguments = [f"--model={tmp_path}", "--tokens=50", "--cp=2", "--split=zigzag", "--mtp"]
    assert world(4).run(run_prefill_example, arguments) == [0] * 4
