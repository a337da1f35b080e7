"""Times DeepEP's dispatch and combine with its default settings, where it is installed.

DeepEP delivers a token once to each rank, and leaves the sort by expert to the framework. So its
rows cannot be compared with the other entrants' rows, and only its combined sums are checked.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.bench.case import Case
from nimble_moe.bench.entrants import DIRECT
from nimble_moe.bench.formatting import format_ratio, format_seconds
from nimble_moe.bench.job import Job
from nimble_moe.bench.results import Figures, Links
from nimble_moe.bench.steps import BF16_TOLERANCE, max_relative_error, random_tensor
from nimble_moe.workloads.routing import Routing

# Takes tokens [T, H], expert ids [T, K] and weights [T, K], and returns the combined tokens.
RoundTrip = Callable[[Tensor, Tensor, Tensor], list[Tensor]]


def time_deepep(job: Job, case: Case, num_steps: int) -> Figures:
    """Time DeepEP on a dispatch whose steps all have one shape. This call is collective.

    Returns:
        DeepEP's version and times, or else a reason under the key "not_timed".
    """
    if job.links is Links.TESTBED:
        return {"not_timed": "it needs GPUs."}
    failure = ""
    try:
        deep_ep = importlib.import_module("deep_ep")
    except Exception as error:  # the import checks NCCL and starts a compiler
        failure = repr(error)
    if failed_ranks := np.flatnonzero(job.gather(bool(failure))).tolist():
        return {"not_timed": f"rank {failed_ranks[0]} cannot import deep_ep. {failure}".strip()}

    seconds = []
    round_trip = None
    for step in [0, *range(num_steps)]:  # the first step runs twice, to warm up
        routing = case.workload(step)
        assert isinstance(routing, Routing)
        ids = torch.from_numpy(routing.expert_ids[job.rank]).to(job.device, torch.int64)
        tokens = random_tensor(job, len(ids), case.row_bytes // 2, dtype=torch.bfloat16)
        weights = random_tensor(job, *ids.shape, dtype=torch.float32)
        if round_trip is None:
            set_up = _set_up_deepep_2 if hasattr(deep_ep, "ElasticBuffer") else _set_up_deepep_1
            round_trip = set_up(deep_ep, tokens, ids.shape[1], routing.num_experts)
        measurement, sums = job.time(partial(round_trip, tokens, ids, weights))
        # With no expert in between, a token returns once from each rank that it was sent to.
        target_ranks = ids // (routing.num_experts // job.transport.size)
        num_copies = 1 + target_ranks.sort().values.diff().count_nonzero(1)
        if max_relative_error(job, sums, [tokens * num_copies[:, None]]) > BF16_TOLERANCE:
            return {"not_timed": "its combine did not return the sum of each token's copies."}
        seconds.append(measurement.seconds)
    return {
        "version": getattr(deep_ep, "__version__", "1"),
        "median_seconds": float(np.median(seconds[1:])),
        "seconds": seconds[1:],
    }


def describe_deepep(figures: Figures) -> str:
    """Put the result of `time_deepep`, under a race's key "deepep", into words."""
    deepep = figures["deepep"]
    if "not_timed" in deepep:
        return f"DeepEP was not timed: {deepep['not_timed']}"
    seconds = deepep["median_seconds"]
    gain = figures["entrants"][DIRECT]["median_seconds"] / seconds
    return (
        f"DeepEP {deepep['version']} took {format_seconds(seconds)}, {format_ratio(gain)} over "
        "direct. That leaves out the sort by expert and its inverse, which all times above include."
    )


def _set_up_deepep_2(deep_ep: Any, example: Tensor, top_k: int, num_experts: int) -> RoundTrip:
    """Allocate DeepEP 2's buffer, for tokens of the shape of `example`."""
    max_tokens, hidden = example.shape
    buffer = deep_ep.ElasticBuffer(
        dist.group.WORLD, num_max_tokens_per_rank=max_tokens, hidden=hidden, num_topk=top_k
    )

    def round_trip(tokens: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
        rows, _, _, handle, _ = buffer.dispatch(
            tokens, ids, weights, num_experts=num_experts, num_max_tokens_per_rank=max_tokens
        )
        return [buffer.combine(rows, handle)[0]]

    return round_trip


def _set_up_deepep_1(deep_ep: Any, example: Tensor, top_k: int, num_experts: int) -> RoundTrip:
    """Allocate the buffer of DeepEP 1's high-throughput kernels, for rows like `example`'s."""
    num_ranks = dist.get_world_size()
    row_bytes = example[0].nbytes
    configs = (
        deep_ep.Buffer.get_dispatch_config(num_ranks),
        deep_ep.Buffer.get_combine_config(num_ranks),
    )
    buffer = deep_ep.Buffer(
        dist.group.WORLD,
        max(config.get_nvl_buffer_size_hint(row_bytes, num_ranks) for config in configs),
        max(config.get_rdma_buffer_size_hint(row_bytes, num_ranks) for config in configs),
    )

    def round_trip(tokens: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
        rows, _, _, _, handle, _ = buffer.dispatch(
            tokens, None, per_rank, per_node, in_rank, per_expert, ids, weights
        )
        return [buffer.combine(rows, handle)[0]]

    return round_trip
