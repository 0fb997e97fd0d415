"""What ranks would ask of a GPU, seen through fake tensors and mocks. No kernel runs here."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

from prefillkit.distributed import init_mesh, split_rule
from prefillkit.distributed import mesh as mesh_module
from prefillkit.distributed.replica import Replica, lone_group
from prefillkit.distributed.splitting import generation
from prefillkit.distributed.splitting.family import Prefill
from prefillkit.distributed.splitting.qwen3_5 import full_attention, linear_attention
from prefillkit.distributed.splitting.segments import Segments
from tests.distributed.serving import REQUESTS, assert_same, serve
from tests.distributed.test_qwen3_5 import build, cache_state, expected, parallel
from tests.distributed.world import mesh

GPU = torch.device("cuda", 0)


class FakeGpu(TorchDispatchMode):
    """Computes on the host's tensors, fakes the GPU's, and raises where the host would wait."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        places = {isinstance(x, FakeTensor) and x.is_cuda for x in tensors if x.ndim}
        places |= {kwargs["device"].type == "cuda"} if kwargs.get("device") else set()
        if True not in places and not any(isinstance(x, FakeTensor) for x in tensors):
            with unset_fake_temporarily():
                return func(*args, **{k: v for k, v in kwargs.items() if k != "pin_memory"})
        self.calls.append(func.overloadpacket.__name__)
        is_queued = kwargs.get("non_blocking") and tensors[0].is_cpu
        is_empty = not any(x.numel() for x in tensors)
        if len(places) > 1 and not (is_queued or is_empty) and func.namespace != "prefillkit":
            raise AssertionError(f"{func} waits for the GPU")
        return func(*args, **kwargs)


@contextmanager
def fake_gpu():
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        FakeGpu() as gpu,
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
        mock.patch.object(dist, "all_gather"),
        Replica(lone_group(), lone_group(), "cpu").call("a prefill", dict),
    ):
        yield gpu


def test_the_fake_gpu_notices_waiting():
    with fake_gpu():
        on_gpu = torch.zeros(3, device=GPU)
        for wait in (lambda: torch.arange(3).to(GPU), on_gpu.cpu):
            with pytest.raises(AssertionError, match="waits for the GPU"):
                wait()
        with pytest.raises(RuntimeError, match="_local_scalar_dense"):
            on_gpu.sum().item()


def prefill_of(model, tokens, padded=False):
    valid = torch.ones(2, tokens, dtype=torch.bool)
    valid[0, 0] = not padded
    segments, cache = Segments(tokens, lone_group(2), "zigzag"), DynamicCache(config=model.config)
    return Prefill(segments, "boundary", cache, 0, valid, torch.arange(tokens), lone_group())


def move_to_gpu(module):
    for part in module.modules():
        for name, weight in part._parameters.items():
            if weight is not None:
                part._parameters[name] = weight.to(GPU, non_blocking=True)


@pytest.mark.parametrize(("tokens", "runs"), [(8, 1), (400, 2)])
def test_a_linear_layer_never_waits_and_runs_the_rule_at_most_twice(tokens, runs):
    model = build(dtype=torch.bfloat16)
    mixer = model.model.layers[0].linear_attn
    layer = linear_attention.SplitLinearAttention(prefill_of(model, tokens))
    with fake_gpu() as gpu:
        move_to_gpu(mixer)
        hidden = torch.empty(2, tokens // 2, 48, dtype=torch.bfloat16, device=GPU)
        assert layer.forward(mixer, hidden).shape == hidden.shape
    assert sum(name.startswith("_gated_delta_chunk") for name in gpu.calls) == runs


@pytest.mark.parametrize(
    ("padded", "has_flash", "key_heads"), [(False, True, 2), (True, True, 4), (False, False, 4)]
)
def test_only_flash_attention_gets_grouped_heads(padded, has_flash, key_heads):
    model = build(dtype=torch.bfloat16)
    attention, prefill = model.model.layers[1].self_attn, prefill_of(model, 8, padded)
    layer = full_attention.SplitFullAttention(prefill)
    with (
        fake_gpu(),
        mock.patch.object(full_attention, "can_use_flash_attention", return_value=has_flash),
        mock.patch.object(full_attention, "causal_lower_right"),
        mock.patch.object(full_attention.F, "scaled_dot_product_attention") as sdpa,
    ):
        sdpa.side_effect = lambda queries, *args, **kwargs: queries
        move_to_gpu(attention)
        vars(prefill)["valid"] = prefill.valid.to(GPU, non_blocking=True)
        hidden = torch.empty(2, 4, 48, dtype=torch.bfloat16, device=GPU)
        layer.forward(attention, hidden, (hidden[..., :8], hidden[..., :8]))
    seen = {(call.args[1].shape[1], call.kwargs["enable_gqa"]) for call in sdpa.call_args_list}
    assert seen == {(key_heads, key_heads == 2)}


def served_as_on_a_gpu(name):
    with (
        mock.patch.object(full_attention, "_is_on_host", return_value=False),
        mock.patch.object(full_attention, "query_tile", lambda _: 13),
        mock.patch.object(split_rule, "_widens", return_value=False),
        mock.patch.object(split_rule.SplitRule, "_exchanges_summaries", return_value=True),
    ):
        return serve(parallel(split="zigzag"), REQUESTS[name], cache_state)


@pytest.mark.parametrize("name", ["cached prefix", "padded prefix"])
def test_the_gpus_branches_compute_the_same(world, name):
    for result in world(2).run(served_as_on_a_gpu, name):
        assert_same(result, expected(name))


def meet_without_the_gpu():
    group = mesh().get_group("cp")
    with mock.patch("torch.accelerator.current_device_index", return_value=1):
        replica = Replica(group, lone_group(), "cuda")
    assert replica.device == torch.device("cuda", 1)
    # There is no GPU here, so any tensor on one would raise.
    assert not replica.holds_on_all("it is the first", group.rank() == 0)
    with pytest.raises(ValueError, match="disagree on rank"):
        replica.require_same("a test", {"rank": group.rank()})


def test_ranks_meet_on_the_host(world):
    world(2).run(meet_without_the_gpu)


@pytest.fixture
def launched_on_gpu_3(monkeypatch):
    """torch.distributed for one rank, on gloo. Gives the calls that were meant for NCCL."""
    launch = {"RANK": 0, "LOCAL_RANK": 3, "WORLD_SIZE": 1, "MASTER_ADDR": "", "MASTER_PORT": 0}
    for name, value in (launch | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, str(value))
    start, calls, current = dist.init_process_group, [], threading.local()

    def init_process_group(backend, timeout=None, device_id=None):
        calls.append((backend, device_id))
        start("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.group.WORLD.bound_device_id = device_id

    def new_group(ranks, timeout, backend, device_id):
        calls.append((backend, device_id))
        group = lone_group()
        group.bound_device_id = device_id
        return group

    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    monkeypatch.setattr(dist, "new_group", new_group)
    monkeypatch.setattr(mesh_module.DeviceMesh, "from_group", lambda groups, *_, **__: groups)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: vars(current).update(at=gpu.index))
    monkeypatch.setattr(
        torch.accelerator, "current_device_index", lambda: getattr(current, "at", 0)
    )
    yield calls
    dist.destroy_process_group()


@pytest.mark.parametrize("started", ["by init_mesh", "with device_id", "after set_device"])
def test_groups_are_bound_to_the_ranks_gpu_for_every_thread(launched_on_gpu_3, started):
    gpu, replicas = torch.device("cuda", 3), []
    if started == "after set_device":
        torch.cuda.set_device(gpu)
    bound = None if started == "after set_device" else gpu
    if started != "by init_mesh":
        dist.init_process_group("nccl", device_id=bound)
    _, cp, tp = init_mesh(device_type="cuda")
    assert launched_on_gpu_3 == [("nccl", bound), *[("cpu:gloo,cuda:nccl", gpu)] * 3]
    thread = threading.Thread(target=lambda: replicas.append(Replica(cp, tp, "cuda")))
    thread.start()
    thread.join()
    assert replicas[0].device == gpu


@pytest.mark.parametrize(("weights", "index"), [("cuda:2", 2), ("meta", 3)])
def test_sampling_shares_the_random_state_of_the_models_gpu(weights, index):
    replica = SimpleNamespace(device=torch.device("cuda", 3), agree=lambda state: state + 1)
    with (
        mock.patch("torch.cuda.get_rng_state", lambda device: 10 * device.index),
        mock.patch("torch.cuda.set_rng_state") as set_rng_state,
    ):
        generation._share_random_state(replica, torch.device(weights))
    set_rng_state.assert_called_once_with(10 * index + 1, torch.device("cuda", index))
