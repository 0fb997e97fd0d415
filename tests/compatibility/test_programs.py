"""The previous release's names, examples and commands, on this checkout."""

import os
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import griffe
import pytest

from ci.previous_release import source_of

#: The changes for which the changelog gives an upgrade step.
INTENDED = {
    (f"prefillkit_distributed_{name}", "PARAMETER_CHANGED_DEFAULT")
    for name in ("generate_speculative", "parallelize", "from_pretrained")
}
#: What keeps an example short.
ARGUMENTS = {
    "deepseek_v4_prefill.py": ["--tokens=64", "--mtp"],
    "qwen_finetune.py": ["--steps=2"],
    "qwen_generate.py": ["--new-tokens=2"],
}
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


def public_names(**env):
    program = "import griffe, pickle; print(pickle.dumps(griffe.inspect('public_names')).hex())"
    command = [sys.executable, "-c", program]
    dump = subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | env)
    return pickle.loads(bytes.fromhex(dump.decode()))


def breaks(old, new):
    found = griffe.find_breaking_changes(old, new)
    # Once inspected, a new **kwargs looks required.
    real = (
        e for e in found if getattr(e.new_value, "kind", None) != griffe.ParameterKind.var_keyword
    )
    return {(each.obj.path.removeprefix("public_names."), each.kind.name) for each in real}


def test_every_public_name_takes_the_calls_that_it_did(previous_site):
    old, new = public_names(PYTHONPATH=str(previous_site)), public_names()
    assert not [name for name, each in old.members.items() if each.is_alias and name[0] != "_"]
    assert breaks(old, new) == INTENDED
    planted = (
        "ops_index_topk",
        "distributed_generate_speculative",
        "distributed_MtpDraft.__init__",
    )
    for name in planted:
        del new[f"prefillkit_{name}"].parameters[1]
    assert len({name for name, _ in breaks(old, new) - INTENDED}) == len(planted)


@pytest.mark.parametrize("example", sorted(source_of().glob("examples/*.py")), ids=lambda p: p.name)
def test_an_example_runs(example, monkeypatch, capfd):
    command = [str(example), *ARGUMENTS.get(example.name, ())]
    if "torchrun" in example.read_text():
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        subprocess.run([*TORCHRUN, *command], env=env, timeout=900, check=True)
    else:
        monkeypatch.setattr(sys, "argv", command)
        runpy.run_path(str(example), run_name="__main__")
    assert capfd.readouterr().out


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize(
    "command",
    [
        *("prefillkit doctor", "prefillkit bench"),
        *("ci.gates.accuracy", "ci.gates.speed", "ci.gates.cuda.hardware"),
    ],
)
def test_a_command_has_the_options_that_the_manual_gave_it(command, monkeypatch, capsys):
    manual = "".join(page.read_text() for page in source_of().rglob("*.md"))
    uses = " ".join(re.findall(f"{command} [^`#\n]*", manual))
    monkeypatch.setattr(sys, "argv", [*command.split(), "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(sys.argv[0], run_name="__main__")
    known = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert set() < set(re.findall(r"--[\w-]+", uses)) <= known
