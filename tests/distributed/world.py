"""Real processes joined by gloo, which stay up to run many cases."""

import functools
import multiprocessing
import os
import pickle
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from prefillkit.distributed import init_mesh

# Only a hang takes this long.
DEADLINE_SECONDS = 600

_new_group = dist.new_group

# Importing takes far longer than forking, so it is done once, in the fork server.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "peft",
        "pytest",
        "prefillkit.distributed.splitting.deepseek_v4.mtp",
        "prefillkit.distributed.splitting.loader",
        "prefillkit.distributed.splitting.qwen3_5",
    ]
)


class World:
    def __init__(self, size, folder: Path):
        self.size = size
        self.processes, self._pipes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (rank, size, folder / "rendezvous", theirs)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, function, *args, ranks=None):
        """Call the function on every rank, and return the results of `ranks` (all by default)."""
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, args)))
            return self._collect(range(self.size) if ranks is None else ranks)
        except BaseException:
            self.close()  # The other ranks may be waiting for the one that failed.
            raise

    def _collect(self, ranks):
        pending, results = {self._pipes[rank]: rank for rank in ranks}, {}
        while pending:
            ready = wait(pending, DEADLINE_SECONDS)
            assert ready, f"ranks {list(pending.values())} hang"
            for pipe in ready:
                rank = pending.pop(pipe)
                results[rank], error = pickle.loads(pipe.recv_bytes())
                if error:
                    pytest.fail(f"rank {rank} raised:\n{error}", pytrace=False)
        return [results[rank] for rank in ranks]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


def _serve(rank, size, rendezvous, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=size)
    while True:
        message = pipe.recv_bytes()
        try:
            function, args = pickle.loads(message)
            reply = pickle.dumps((function(*args), None))
        except BaseException:
            reply = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(reply)


def mesh(dp=1, cp=None):
    """Inside a rank: a mesh, with every rank in CP by default."""
    return _mesh(dp, cp or dist.get_world_size() // dp)


@functools.cache
def _mesh(dp, cp):
    """Meshes share their groups, since each gloo group has a thread that wakes every 10 ms."""
    with mock.patch.object(dist, "new_group", lambda ranks, **options: _group(*ranks, **options)):
        return init_mesh(dp, cp)


@functools.cache
def _group(*ranks, **options):
    return _new_group(list(ranks), **options)


def traffic(function):
    """Inside a rank: each collective that the function issues, as (name, bytes contributed)."""
    calls = []

    def counting(name, payload):
        original = getattr(dist, name)

        def collective(*args, **kwargs):
            calls.append((name, args[payload].nbytes))
            return original(*args, **kwargs)

        return collective

    payloads = {"all_gather": 1, "broadcast": 0, "all_reduce": 0}
    with mock.patch.multiple(dist, **{name: counting(name, i) for name, i in payloads.items()}):
        function()
    return calls
