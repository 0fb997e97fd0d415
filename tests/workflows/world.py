"""A repository with the real workflows and release code, an index, and act to run them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ci.build.source import ROOT
from tests.workflows.fakes.gh import Releases

REPOSITORY = "owner/prefillkit"
FAKES = Path(__file__).parent / "fakes"
_COPIED = (".github", "ci", "tests/ci/release", "tests/workflows/fakes")
_FILES = (".gitignore", "LICENSE", "README.md", "pyproject.toml")
_RUNNERS = ("ubuntu-24.04", "ubuntu-24.04-arm", "self-hosted")
_INPUTS = {
    "checkout": ("persist-credentials", "fetch-depth"),
    "upload-artifact": ("name", "path", "if-no-files-found", "overwrite"),
    "download-artifact": ("name", "pattern", "path", "merge-multiple"),
    "cache": ("path", "key"),
}


def _script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def _python(*arguments):
    return shlex.join([sys.executable, *map(str, arguments)])


def _action(name):
    command = _python("-S", FAKES / "actions.py", name)
    step = {"run": command, "shell": "bash", "env": {"INPUTS": "${{ toJSON(inputs) }}"}}
    inputs = {key: {"default": ""} for key in _INPUTS[name]}
    return {"name": name, "inputs": inputs, "runs": {"using": "composite", "steps": [step]}}


@dataclass(frozen=True)
class Run:
    passed: bool
    #: The id of each job that ran, and whether all of its matrix passed.
    jobs: dict[str, bool]
    #: Of ci/nox: the session, the machine and the arguments.
    calls: list[list[str]]
    log: str

    def wheels(self, session):
        """Those that this session was run for."""
        chosen = (call[1:] for call in self.calls if call[0] == session)
        return {f"{a} {machine}" for machine, *words in chosen for a in words if a[0] != "-"}


class World:
    def __init__(self, folder, index):
        self.folder, self.index, self.origin = folder, index, folder / "origin"
        self.releases = Releases(folder)
        for name in _COPIED:
            shutil.copytree(ROOT / name, self.origin / name, ignore=shutil.ignore_patterns("*.pyc"))
        for name in _FILES:
            shutil.copy(ROOT / name, self.origin)
        # All jobs run on this machine, and act does not tell one which runner it stands for.
        for path in self.origin.glob(".github/workflows/*"):
            told = r"\g<0>\n    env:\n      RUNS_ON: |\n        \1"
            path.write_text(re.sub(r"^    runs-on: (.*)", told, path.read_text(), flags=re.M))
        sessions = _python("-m", "tests.workflows.fakes.sessions")
        _script(self.origin / "ci" / "nox", f'exec {sessions} "$@"')
        _script(self.origin / ".ci" / "run", '[ "$BROKEN" != checks ]')
        _script(folder / "bin" / "gh", f'exec {_python("-S", FAKES / "gh.py")} "$@"')
        # The jobs run on this very machine, and must not change it.
        _script(folder / "bin" / "sudo", "true")
        for name in _INPUTS:
            (folder / "actions" / name).mkdir(parents=True)
            (folder / "actions" / name / "action.yml").write_text(json.dumps(_action(name)))
        (folder / "home").mkdir()
        # The password is in place of trusted publishing.
        pypirc = (
            f"[pypi]\nrepository = {index.url}legacy/\nusername = __token__\npassword = trusted"
        )
        (folder / "home" / ".pypirc").write_text(pypirc)
        self.git("init", "--quiet", "--initial-branch=main")
        self.git("remote", "add", "origin", f"https://github.com/{REPOSITORY}")

    @property
    def environment(self):
        """Nothing of the caller's, which can hold tokens."""
        path = (self.folder / "bin", Path(sys.executable).parent, os.environ["PATH"])
        return {
            "PATH": os.pathsep.join(map(str, path)),
            "HOME": str(self.folder / "home"),
            "MPLCONFIGDIR": str(self.folder.parent / "matplotlib"),
            "WORLD": str(self.folder),
            "ACT_DISABLE_VERSION_CHECK": "1",
        }

    def git(self, *arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.test")
        command = ["git", *identity, *arguments]
        subprocess.run(command, cwd=self.origin, env=self.environment, check=True)

    def edit(self, name, pattern, text):
        changed, count = re.subn(
            pattern, text, (self.origin / name).read_text(), count=1, flags=re.M
        )
        assert count, f"{name} has no {pattern}"
        (self.origin / name).write_text(changed)

    def commit(self, version, tag=None):
        self.edit("pyproject.toml", "^version = .*", f'version = "{version}"')
        (self.origin / "CHANGELOG.md").write_text(f"## {version}\n\n- See [this](docs/cuda.md).\n")
        self.git("add", "--all")
        self.git("commit", "--quiet", f"--message={version}")
        if tag:
            self.git("tag", "--annotate", f"--message={tag}", tag)

    def _fakes_for_actions(self):
        texts = "".join(path.read_text() for path in self.origin.glob(".github/**/*.yml"))
        for action, name in set(re.findall(r"uses: (actions/([\w-]+)@\w+)", texts)):
            yield f"--local-repository={action}={self.folder / 'actions' / name}"

    def run(self, workflow, event, payload, variables=(), secrets=(), env=()):
        """A whole run. Like "Re-run all jobs", it sees no artifact of an earlier one."""
        shutil.rmtree(self.folder / "artifacts", ignore_errors=True)
        calls, event_file = self.folder / "calls", self.folder / "event.json"
        calls.write_text("")
        event_file.write_text(json.dumps(payload))
        command = [
            *(os.environ["ACT"], event, f"--workflows=.github/workflows/{workflow}.yml"),
            *(f"--eventpath={event_file}", "--json", "--no-cache-server", "--no-skip-checkout"),
            *("--container-daemon-socket=-", "--secret=GITHUB_TOKEN=of-the-run"),
            *(f"--platform={runner}=-self-hosted" for runner in _RUNNERS),
            *self._fakes_for_actions(),
            *(f"--var={each}" for each in variables),
            *(f"--secret={each}" for each in secrets),
            *(f"--env={each}" for each in env),
        ]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(
            command, cwd=self.origin, env=self.environment, timeout=1800, **output
        )
        jobs, log = {}, ""
        for line in done.stdout.splitlines():
            entry = json.loads(line) if line.startswith("{") else {"msg": line}
            log += f"{entry.get('job', '').strip()}: {entry['msg'].rstrip()}\n"
            if (result := entry.get("jobResult")) in ("success", "failure"):
                jobs[entry["jobID"]] = jobs.get(entry["jobID"], True) and result == "success"
        print(log)
        noted = [json.loads(line) for line in calls.read_text().splitlines()]
        return Run(done.returncode == 0, jobs, noted, log)

    def push_tag(self, tag, options, **settings):
        variables = [f"PUBLISH_OPTIONS={options}"]
        return self.run("release", "push", {"ref": f"refs/tags/{tag}"}, variables, **settings)
