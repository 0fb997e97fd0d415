"""How the ranks that serve one request stay in step, and fail together.

A rank that raised alone would leave the others waiting in a collective whose shape it cannot know.
So ranks *meet*, in an exchange that always has the same shape: at the start and the end of a call,
and before each collective in it. A rank that fails goes to one more meeting, and says why.
"""

import hashlib
import json
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .host_and_device import device_of, message_device, served_types
from .interrupts import deliver_signals, holding_signals, passing_signals
from .turns import Turns

#: What ranks compare, by name.
Fields = Mapping[str, int | str | None]
_Report = dict[str, Any]
#: Takes part in one collective, with zeros.
_Blank = Callable[[], object]
_Operator = TypeVar("_Operator", bound=Callable[..., Any])

_MOST_ROUTINES = 256

# Models on one mesh share its groups, so their threads take turns too.
_TURNS: WeakKeyDictionary[ProcessGroup, Turns] = WeakKeyDictionary()


class RankMismatchError(ValueError):
    """Ranks that serve one request hold different inputs or tokens, or another of them failed."""


class ExchangeError(RuntimeError):
    """A rank died or hung, so the group is of no more use."""


class _Thread(threading.local):
    def __init__(self) -> None:
        #: The replica whose call this thread is in.
        self.replica: Replica | None = None
        self.done_in_call: set[Hashable] = set()


_this_thread = _Thread()


def check_in(exchange: str, blank: _Blank | None = None) -> None:
    """Call this before a collective. Within a call, it raises if another rank has failed.

    Every rank of the replica must give the same description. In a `Replica.routine`, give `blank`.
    """
    if not torch.compiler.is_compiling() and _this_thread.replica is not None:
        _this_thread.replica._check_in(exchange, blank)


class Replica:
    """The CP x TP ranks that serve the same requests."""

    def __init__(
        self, cp: ProcessGroup, tp: ProcessGroup, device_type: str, timeout: timedelta | None = None
    ) -> None:
        self.cp, self.tp = cp, tp
        self.size = cp.size() * tp.size()
        self.device = device_of(cp, device_type)
        self._groups = [group for group in (tp, cp) if group.size() > 1]
        self._meeting_place = message_device(self.device, *self._groups)
        self._timeout = timeout
        self._turns = _TURNS.setdefault(cp, Turns())
        self._others_know = False  # of the error that is being raised
        self._routines: dict[Hashable, list[_Blank]] = {}
        # Within a routine, its exchanges so far, and whether they go without meetings.
        self._exchanged: list[_Blank] | None = None
        self._knows_routine = False

    def __deepcopy__(self, memo: object) -> "Replica":
        """A copy of a model runs on the same ranks."""
        return self

    def is_in_call(self) -> bool:
        return self._turns.is_mine()

    def is_in_routine(self) -> bool:
        return self.is_in_call() and self._exchanged is not None

    def is_first_in_call(self, task: Hashable) -> bool:
        """For what needs doing only once in the outermost call."""
        is_first = task not in _this_thread.done_in_call
        _this_thread.done_in_call.add(task)
        return is_first

    @contextmanager
    def call(
        self, name: str, describe: Callable[[], Fields], *, interruptible: bool = False
    ) -> Iterator[None]:
        """Run the body if all ranks describe their calls alike, and raise on all if one raises.

        Calls may nest. A signal waits for the next meeting, unless the body is `interruptible`.
        Such a body may have no exchange but `require_same`.
        """
        is_outermost, outer = not self.is_in_call(), _this_thread.replica
        with holding_signals() if is_outermost and self._groups else nullcontext():
            try:
                with self._telling_of_failure(name, takes_turn=is_outermost):
                    fields = describe() if self._groups else {}
                    self._meet({"step": f"the start of {name}", "fields": fields}, is_outermost)
                    _this_thread.replica = self
                    with passing_signals(at_once=True) if interruptible else nullcontext():
                        yield
                    if is_outermost:
                        # Twice, so that a rank can tell of a signal that came while it waited.
                        self.require_same(f"the end of {name}")
                        self.require_same(f"the return from {name}")
            finally:
                _this_thread.replica = outer
                if outer is None:
                    _this_thread.done_in_call.clear()
                if is_outermost:
                    self._turns.release()

    @contextmanager
    def routine(self, kind: Hashable) -> Iterator[None]:
        """A part of a call that always makes the same exchanges as others of its `kind`.

        Meetings would double those, so only the first of a kind has any. In a later one, a rank
        that fails goes through the rest with zeros, and tells the others at the next meeting.
        With no `kind`, as in a compiled graph, exchanges cannot be counted and nobody can be told.
        """
        known = [] if kind is None else self._routines.get(kind)
        exchanged: list[_Blank] = []
        self._exchanged, self._knows_routine = exchanged, known is not None
        try:
            yield
        except BaseException as error:
            if known and not isinstance(error, ExchangeError):
                for blank in known[len(exchanged) :]:
                    blank()
            self._others_know |= kind is None
            raise
        finally:
            self._exchanged, self._knows_routine = None, False
        if known is None:
            # All ranks must know the same kinds.
            self.require_same("the end of a first step")
            if len(self._routines) == _MOST_ROUTINES:
                self._routines.clear()
        self._routines[kind] = exchanged

    def require_same(self, step: str, fields: Fields | None = None) -> None:
        """Raise on every rank unless all are at this step, with the same fields."""
        deliver_signals()
        with passing_signals(at_once=False):
            self._meet({"step": step, "fields": fields or {}})

    def holds_on_all(self, claim: str, holds: bool) -> bool:
        return bool(self.least(f"whether {claim}", int(holds)))

    def least(self, question: str, answer: int) -> int:
        self.require_same(f"a vote on {question}")
        return min(self._gather_number(answer))

    def collect(self, step: str, value: Any) -> dict[int, Any]:
        """What each rank gives, by its rank in the world. It travels as JSON."""
        self.require_same(step)
        return {each["rank"]: each["value"] for each in self._gather_reports({"value": value})}

    def agree(self, value: Tensor) -> Tensor:
        """The first rank's value: broadcast over TP, then over CP."""
        if not self._groups:
            return value
        shared = value.to(self.device, memory_format=torch.contiguous_format, copy=True)
        check_in(f"a broadcast of {tuple(value.shape)} {value.dtype}")
        for group in self._groups:
            with naming_ranks(group):
                dist.broadcast(shared, group=group, group_src=0)
        return shared.to(value.device)

    def _check_in(self, exchange: str, blank: _Blank | None) -> None:
        if not self._knows_routine:
            self.require_same(exchange)
        if self._exchanged is not None and blank is not None:
            self._exchanged.append(blank)

    @contextmanager
    def _telling_of_failure(self, name: str, takes_turn: bool) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            has_begun = not takes_turn or self.is_in_call()
            if not (has_begun and self._others_know) and not isinstance(error, ExchangeError):
                # If they are gone, this error is still the one to raise.
                with suppress(ExchangeError):
                    self._meet(_failure(name, error), takes_turn=not has_begun)
            raise

    def _meet(self, report: _Report, takes_turn: bool = False) -> None:
        """Compare checksums, and whole reports if those differ. A failed rank raises by itself."""
        digest = hashlib.blake2b(json.dumps(report, sort_keys=True).encode(), digest_size=7)
        mine = int.from_bytes(digest.digest(), "little")
        while True:
            is_second_try = takes_turn and self._turns.take(mine)
            first, *others = self._gather_number(mine)
            if is_second_try or all(other == first for other in others):
                break
            # Threads may have come in another order here than on the first rank, whose order holds.
            if not (takes_turn and mine != first and self._turns.pass_to(first)):
                first, *others = self._gather_number(mine)
                break
        differ = any(other != first for other in others)
        self._others_know = differ or "failure" in report
        if differ:
            reports = self._gather_reports(report)
            if "failure" not in report:
                raise RankMismatchError(_difference(reports, report))

    def _gather_reports(self, report: _Report) -> list[_Report]:
        text = json.dumps({**report, "rank": dist.get_rank()}).encode()
        padded = text.ljust(max(self._gather_number(len(text))))
        row = torch.frombuffer(bytearray(padded), dtype=torch.uint8).to(self._meeting_place)
        return [json.loads(row.numpy().tobytes()) for row in self._gather(row).cpu()]

    def _gather_number(self, number: int) -> list[int]:
        if not self._groups:
            return [number]
        return self._gather(torch.tensor(number, device=self._meeting_place)).tolist()

    def _gather(self, row: Tensor) -> Tensor:
        table = row[None]
        for group in self._groups:
            parts = [torch.empty_like(table) for _ in range(group.size())]
            with naming_ranks(group):
                work = dist.all_gather(parts, table, group=group, async_op=bool(self._timeout))
                if work and self._timeout:
                    work.wait(self._timeout)
            table = torch.cat(parts)
        return table


def replica_of_group(group: ProcessGroup, timeout: timedelta | None = None) -> Replica:
    served = served_types(group)
    return Replica(group, lone_group(), "cpu" if "cpu" in served else served[0], timeout)


def outside_graphs(operator: _Operator) -> _Operator:
    """Ranks cannot meet within a compiled graph, and one rank alone may fall out of its graph."""
    return cast(_Operator, torch.compiler.disable(operator))  # type: ignore[no-untyped-call]


def operator_call(
    name: str, group: ProcessGroup, describe: Callable[[], Fields]
) -> AbstractContextManager[None]:
    """The call that an operator on this group is, unless it is part of another."""
    if _this_thread.replica is not None:
        return nullcontext()
    return _stopping_early(replica_of_group(group).call(name, describe))


@contextmanager
def _stopping_early(call: AbstractContextManager[None]) -> Iterator[None]:
    """Checkpointing ends a recomputation by raising, on each rank once that has what it needs."""
    stop = None
    with call:
        try:
            yield
        except Exception as error:
            if type(error).__name__ != "_StopRecomputationError":
                raise
            stop = error
    if stop:
        raise stop


@contextmanager
def naming_ranks(group: ProcessGroup) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ExchangeError(
            f"an exchange among ranks {dist.get_process_group_ranks(group)} failed: one of them "
            f"died, or did not answer within init_mesh's timeout ({error})"
        ) from error


def lone_group(size: int = 1) -> ProcessGroup:
    """A group with only its first rank present. Nothing is ever sent, so it has no backend."""
    return ProcessGroup(dist.HashStore(), 0, size)  # type: ignore[attr-defined]


def _failure(name: str, error: BaseException) -> _Report:
    return {"step": name, "failure": f"{type(error).__name__}: {error}".removesuffix(": ")[:1000]}


def _difference(reports: Sequence[_Report], own: _Report) -> str:
    ranks, step = [report["rank"] for report in reports], own["step"]
    for report in reports:
        if "failure" in report:
            return f"rank {report['rank']} failed in {report['step']}: {report['failure']}"
    if len(steps := {report["step"] for report in reports}) > 1:
        return f"ranks {ranks} are out of step: they are at {' and at '.join(sorted(steps))}"
    names = dict.fromkeys(name for report in reports for name in report["fields"])
    columns = {name: [report["fields"].get(name) for report in reports] for name in names}
    name = next(name for name, values in columns.items() if len(set(values)) > 1)
    values = ", ".join(map(str, columns[name]))
    return f"ranks {ranks} disagree on {name} at {step}: they have [{values}]"
