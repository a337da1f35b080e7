"""Times DeepEP's dispatch and combine, where it is installed, with its own default settings.

It delivers a token once to each rank and leaves the sort by expert to the framework. So its rows
cannot be compared with ours, and it is checked by its sums alone.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.bench.cases import Case
from nimble_moe.bench.job import Job
from nimble_moe.bench.race import difference, random_tensor
from nimble_moe.bench.results import Links
from nimble_moe.workloads.routing import Routing

# Tokens [T, hidden], expert ids [T, K] and weights [T, K] in; the combined tokens out.
RoundTrip = Callable[[Tensor, Tensor, Tensor], list[Tensor]]


def time_deepep(job: Job, case: Case, steps: int) -> dict[str, Any]:
    """Collective. Its times for a case whose steps have one shape, or why it was `not_timed`."""
    if job.links is Links.TESTBED:
        return {"not_timed": "it needs GPUs."}
    failure = ""
    try:
        deep_ep = importlib.import_module("deep_ep")
    except Exception as error:  # its import checks NCCL and starts a compiler
        failure = repr(error)
    if missing := np.flatnonzero(job.gather(bool(failure))).tolist():
        return {"not_timed": f"rank {missing[0]} cannot import deep_ep. {failure}".strip()}
    seconds, round_trip = [], None
    for step in range(-1, steps):
        routing = case.workload(max(step, 0))
        assert isinstance(routing, Routing)
        ids = torch.from_numpy(routing.expert_ids[job.rank]).to(job.device, torch.int64)
        tokens = random_tensor(job, len(ids), case.row_bytes // 2, dtype=torch.bfloat16)
        weights = random_tensor(job, *ids.shape, dtype=torch.float32)
        if round_trip is None:
            make = _elastic_buffer if hasattr(deep_ep, "ElasticBuffer") else _buffer
            round_trip = make(deep_ep, tokens, ids.shape[1], routing.num_experts)
        measurement, sums = job.time(partial(round_trip, tokens, ids, weights))
        ranks = ids // (routing.num_experts // job.transport.size)
        copies = 1 + ranks.sort().values.diff().count_nonzero(1)
        if difference(job, sums, [tokens * copies[:, None]]) > 2**-6:
            return {"not_timed": "its combine did not return the sum of each token's copies."}
        seconds.append(measurement.seconds)
    version, timed = getattr(deep_ep, "__version__", "1"), seconds[1:]
    return {"version": version, "median_seconds": float(np.median(timed)), "seconds": timed}


def _elastic_buffer(deep_ep: Any, like: Tensor, top_k: int, experts: int) -> RoundTrip:
    """From DeepEP 2."""
    most, hidden = like.shape
    buffer = deep_ep.ElasticBuffer(
        dist.group.WORLD, num_max_tokens_per_rank=most, hidden=hidden, num_topk=top_k
    )

    def round_trip(tokens: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
        rows, _, _, handle, _ = buffer.dispatch(
            tokens, ids, weights, num_experts=experts, num_max_tokens_per_rank=most
        )
        return [buffer.combine(rows, handle)[0]]

    return round_trip


def _buffer(deep_ep: Any, like: Tensor, top_k: int, experts: int) -> RoundTrip:
    """DeepEP 1's high-throughput kernels."""
    kind, ranks, row_bytes = deep_ep.Buffer, dist.get_world_size(), like[0].nbytes
    configs = kind.get_dispatch_config(ranks), kind.get_combine_config(ranks)
    buffer = kind(
        dist.group.WORLD,
        max(each.get_nvl_buffer_size_hint(row_bytes, ranks) for each in configs),
        max(each.get_rdma_buffer_size_hint(row_bytes, ranks) for each in configs),
    )

    def round_trip(tokens: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
        rows, _, _, _, handle, _ = buffer.dispatch(
            tokens, None, per_rank, per_node, in_rank, per_expert, ids, weights
        )
        return [buffer.combine(rows, handle)[0]]

    return round_trip
