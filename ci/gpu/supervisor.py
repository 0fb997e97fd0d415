"""Runs a step of tasks.py in a process of its own, prints its results as they come, and keeps them.

A task that spoils the device or hangs costs only its own group: a new process does the rest.
"""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from ..gates.report import write_report
from .tasks import MARK, Orders, Row

#: How often the report is renewed, and the progress printed.
_SAVE_SECONDS = 5.0
#: No task starts in this share of a step's time, so that a sanitizer gets to give its verdict.
_CLOSING_SHARE = 0.05
_KEPT_LINES = 300


def _forward(lines: Iterable[str], to: "SimpleQueue[str | None]") -> None:
    for line in lines:
        to.put(line.rstrip("\n"))
    to.put(None)


class Step:
    def __init__(self, name: str, report: Path, seconds: float, slowness: float = 1.0) -> None:
        """`slowness` multiplies the time that each task may take."""
        self.name, self.report, self.slowness = name, report, slowness
        self.deadline = time.time() + seconds
        self.orders = Orders(until=self.deadline - _CLOSING_SHARE * seconds)
        self.rows: list[Row] = []
        #: The start of whatever else the processes printed, such as a sanitizer's findings.
        self.output: list[str] = []
        self.plan: dict[str, Any] = {"count": None, "about": {}}
        self.answered = 0
        self.saved = time.time()

    def run(self, command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> str:
        """The verdict. `command` gets the orders as its last argument."""
        try:
            while self._attempt([*command, json.dumps(asdict(self.orders))], folder, environment):
                print(f"{self.name}: starting a new process", flush=True)
        finally:
            self._save()
        return self.verdict()

    def verdict(self) -> str:
        counts = Counter(row["status"] for row in self.rows)
        parts = [f"{count} {status}" for status, count in sorted(counts.items())]
        if self.plan["count"] and (left := self.plan["count"] - self.answered):
            parts.append(f"{left} not reached")
        reasons = sorted({row["detail"] for row in self.rows if row["status"] == "skipped"})
        summary = ", ".join(parts) + "".join(f"\n    skipped: {reason}" for reason in reasons)
        if counts["failed"]:
            return f"FAILED: {summary}"
        if not self._is_complete():
            return f"OUT OF TIME: {summary or 'no task started'}"
        has_run = counts["passed"] and not any(row.get("essential") for row in self.rows)
        return f"passed: {summary}" if has_run else f"NOT RUN: {summary}"

    def _is_complete(self) -> bool:
        return bool(self.answered == self.plan["count"])

    def _attempt(self, command: list[str], folder: Path, environment: Mapping[str, str]) -> bool:
        """Whether another process should go on from where this one stopped."""
        with subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # So that a sanitizer's or a compiler's children end with it.
            start_new_session=True,
        ) as process:
            try:
                task, problem = self._follow(process)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if problem:
            self._add({"status": "failed", "detail": problem}, task["name"] if task else self.name)
        if not (task and problem):
            return False
        self.answered = task["index"] + 1
        spoilt = (*self.orders.spoilt_groups, task["group"])
        self.orders = replace(self.orders, first=self.answered, spoilt_groups=spoilt)
        return not self._is_complete()

    def _follow(self, process: "subprocess.Popen[str]") -> tuple[dict[str, Any], str]:
        """The task at which the process stopped, if any, and what went wrong, if anything."""
        lines: SimpleQueue[str | None] = SimpleQueue()
        Thread(target=_forward, args=(process.stdout, lines), daemon=True).start()
        task: dict[str, Any] = {}
        limit, began, ended = self.deadline, time.time(), False
        while (left := limit - time.time()) > 0:
            if time.time() - self.saved > _SAVE_SECONDS:
                self._save()
                print(f"{self.name}: {self.answered} of {self.plan['count'] or '?'}", flush=True)
            try:
                line = lines.get(timeout=min(left, _SAVE_SECONDS))
            except Empty:
                continue
            if line is None:
                status = process.wait()
                return (
                    task,
                    f"the process ended with status {status}" if status or not ended else "",
                )
            match self._read(line):
                case {"event": "plan"} as plan:
                    self.plan = plan
                case {"event": "begin", "seconds": seconds} as task:
                    began = time.time()
                    limit = min(self.deadline, began + seconds * self.slowness)
                case {"event": "row", "row": row}:
                    self._add(row | {"seconds": round(time.time() - began, 2)}, task["name"])
                    self.answered = task["index"] + 1
                case {"event": "end"}:
                    task, limit, ended = {}, self.deadline, True
        if limit < self.deadline:
            return task, f"it hung: no answer in {limit - began:.0f} s"
        # Without its status, a sanitizer has given no verdict.
        return task, "the process did not exit in time" if ended else ""

    def _read(self, line: str) -> Any:
        """The event in a line, if there is one. The rest is printed."""
        text, mark, event = line.partition(MARK)
        if text:
            print(text, flush=True)
            self.output += [text][: _KEPT_LINES - len(self.output)]
        return json.JSONDecoder().raw_decode(event)[0] if mark else None

    def _add(self, row: Row, name: str) -> None:
        self.rows.append({"task": name, **row})
        if row["status"] == "failed":
            print(f"FAILED {name}: {row['detail']}", flush=True)
            self._save()
        elif row["status"] == "passed" and row.get("detail"):
            print(f"{name:<28} {row['detail']}", flush=True)

    def _save(self) -> None:
        passed = self.verdict().startswith("passed")
        about = self.plan["about"] | {"complete": self._is_complete(), "output": self.output}
        write_report(self.report, self.name, None, passed, self.rows, **about)
        self.saved = time.time()
