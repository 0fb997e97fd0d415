"""The previous release's examples and documented commands, on this checkout."""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from ci.environments import ROOT

#: What keeps an example short.
ARGUMENTS = {
    "deepseek_v4_prefill.py": ["--tokens=64", "--mtp"],
    "qwen_generate.py": ["--new-tokens=2"],
}
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


def test_an_example_runs(example, monkeypatch, capfd):
    command = [str(example), *ARGUMENTS.get(example.name, ())]
    if "torchrun" in example.read_text():
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        subprocess.run([*TORCHRUN, *command], env=env, timeout=300, check=True)
    else:
        monkeypatch.setattr(sys, "argv", command)
        runpy.run_path(str(example), run_name="__main__")
    assert capfd.readouterr().out


def sessions_of(source):
    listing = subprocess.check_output([sys.executable, "-m", "nox", "-l"], cwd=source, text=True)
    return set(re.findall(r"^[*-] (\S+)", listing, re.M))


def test_every_session_is_still_there(previous):
    assert {"lint", "release"} <= sessions_of(previous.source) <= sessions_of(ROOT)


class Accepted(BaseException):
    pass


@pytest.fixture
def accepts(monkeypatch):
    """Starts `python -m MODULE ARGUMENTS`, and stops it once it has read its arguments."""

    def then_stop(parse):
        def parse_then_stop(*arguments):
            parse(*arguments)
            raise Accepted

        return parse_then_stop

    for name in ("parse_args", "parse_intermixed_args"):
        parse = getattr(argparse.ArgumentParser, name)
        monkeypatch.setattr(argparse.ArgumentParser, name, then_stop(parse))

    def accepts(command):
        module, *_ = words = shlex.split(command)
        monkeypatch.setattr(sys, "argv", words)
        try:
            runpy.run_module(module, run_name="__main__")
        except Accepted:
            return True
        except (SystemExit, ImportError):
            pass
        return False

    return accepts


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_every_documented_command_is_accepted(manual, accepts):
    rest = r"([^`#\n]*)"
    commands = {
        *re.findall(f"python -m {rest}", manual),
        *re.findall(r"(?:^|`)(prefillkit (?:doctor|bench)[^`#\n]*)", manual, re.M),
        *(
            f"ci.release {session} {arguments}"
            for session, arguments in re.findall(
                f"ci/nox -s (release|wheels|gate|publish) -- {rest}", manual
            )
        ),
    }
    assert {"prefillkit", "ci.release", "ci.gates.speed"} <= {c.split()[0] for c in commands}
    # Prose may name a flag without its value.
    assert not [c for c in sorted(commands) if not (accepts(c) or accepts(f"{c} FILE"))]
    assert not accepts("ci.gates.speed --gone") and not accepts("ci.gone")
