"""What the drop-in costs when there is nothing to gain: 4 KB a pair, call after call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nimble_moe.alltoall.drop_in import all_to_all_single
from nimble_moe.bench.cases import DIRECT, NIMBLE
from nimble_moe.bench.job import Job
from nimble_moe.bench.race import random_tensor
from nimble_moe.group.context import forget
from nimble_moe.group.gather_backoff import PROBE_CALLS, TINY_QUIET_CALLS

PAIR_BYTES = 4096
_CALLS = TINY_QUIET_CALLS + PROBE_CALLS  # one whole cycle, so that its probes are paid for
_TURNS = 4  # in a cycle, since a machine's speed drifts within seconds


def race_small(job: Job, steps: int) -> dict[str, Any]:
    """Here the stock call is the stronger rival: its duplex does not matter, and it is all C++."""
    forget(job.transport)
    input = random_tensor(job, job.transport.size, PAIR_BYTES // 4, dtype=torch.float32)
    calls: dict[str, Callable] = {DIRECT: dist.all_to_all_single, NIMBLE: all_to_all_single}
    outputs = {name: torch.empty_like(input) for name in calls}

    def turn(name: str) -> list[torch.Tensor]:
        for _ in range(_CALLS // _TURNS):
            calls[name](outputs[name], input)
        return []

    seconds = {name: [0.0] * (1 + steps) for name in calls}
    for i in range((1 + steps) * _TURNS):
        for name in [*calls][:: -1 if i % 2 else 1]:
            seconds[name][i // _TURNS] += job.time(partial(turn, name))[0].seconds / _CALLS
    if job.gather(not torch.equal(*outputs.values())).any():
        raise AssertionError("nimble-moe and direct give different results.")
    medians = {name: float(np.median(each[1:])) for name, each in seconds.items()}
    return {
        "name": "small",
        "title": "4 KB a pair, in steady state",
        "busiest_rank_bytes": input.nbytes,
        "over_direct": medians[DIRECT] / medians[NIMBLE],
        "entrants": {
            name: {"median_seconds": medians[name], "seconds": seconds[name][1:]} for name in calls
        },
    }
