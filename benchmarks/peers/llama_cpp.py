"""llama.cpp's CPU operators as peers. They compute in fp32."""

import torch
from torch import Tensor

from prefillkit.ops.gated_delta.workloads import DeltaRule
from prefillkit.ops.index_topk.workloads import Indexer

from .ggml_graph import Graph
from .peer import Peer, require_close, require_same_choice


def delta_rule(work: DeltaRule) -> Peer:
    """For prefill and decode alike. llama.cpp then copies the states back, which is not timed."""
    graph = Graph()
    q, k, v, g, beta = (t[0].float() for t in work.tokens)
    # ggml deals value heads to the key heads in turn, where ours come in runs.
    order = torch.arange(v.shape[1]).view(q.shape[1], -1).T.flatten()
    tokens = q, k, v[:, order], g[:, order, None], beta[:, order, None]
    states = work.states[:, order].mT
    # One operator takes sequences of one length.
    if len(set(work.lengths)) == 1:
        batches = [[*(t.unflatten(0, (len(states), -1)) for t in tokens), states]]
    else:
        split = (t.split_with_sizes(work.lengths) for t in tokens)
        batches = [list(sequence) for sequence in zip(*split, states, strict=True)]
    nodes = [graph.apply("ggml_gated_delta_net", *map(graph.input, each), 1) for each in batches]

    def check(_: None, ours: Tensor) -> None:
        # A result holds the outputs, then the final states.
        results, cut = [graph.data[node] for node in nodes], -batches[0][-1].numel()
        out = torch.cat([result[:cut] for result in results]).view(v.shape)
        final = torch.cat([result[cut:] for result in results]).view(states.shape)
        require_close((out, final.mT), (ours[0][:, order], work.states[:, order]))

    return Peer(graph.compute, check)


def index_topk(work: Indexer) -> Peer:
    graph, call = Graph(), work.call
    rows, ranges = torch.arange(len(call["keys"])), call["key_range"]
    mask = torch.where((ranges[:, :1] <= rows) & (rows < ranges[:, 1:]), 0, -torch.inf).half()
    inputs = call["q"].float(), call["keys"].float()[:, None], call["weights"], mask
    scores = graph.apply("ggml_lightning_indexer", *map(graph.input, inputs))
    best = graph.data[graph.apply("ggml_top_k", scores, call["k"], dtype=torch.int32)]
    return Peer(graph.compute, lambda _, ours: require_same_choice(best.view(ours.shape), ours))
