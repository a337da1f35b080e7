"""The drop-in all-to-all's overhead where there is nothing to gain: 4 KB a pair, call after call.

The baseline here is torch's own call, and not `direct_all_to_all`. At this size it is the faster
of the two, since it is all C++ and gloo's half duplex does not matter.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from nimble_moe.alltoall.drop_in import all_to_all_single
from nimble_moe.bench.entrants import DIRECT, NIMBLE
from nimble_moe.bench.job import Job
from nimble_moe.bench.results import Figures
from nimble_moe.bench.steps import random_tensor
from nimble_moe.group.gather_backoff import RECHECK_CALLS, TINY_PAUSE_CALLS
from nimble_moe.group.registry import drop_contexts

_BYTES_PER_PAIR = 4096
# A step is one whole cycle of the gather backoff, so that it pays for the calls that do gather.
_CALLS_PER_STEP = TINY_PAUSE_CALLS + RECHECK_CALLS
_TURNS_PER_STEP = 4  # the entrants alternate within a step, since a machine's speed drifts


def race_small_calls(job: Job, num_steps: int) -> Figures:
    """Time tiny calls, after a step of warm-up. Times are of one call. This call is collective."""
    drop_contexts(job.transport)
    input = random_tensor(job, job.transport.size, _BYTES_PER_PAIR // 4, dtype=torch.float32)
    functions: dict[str, Callable] = {DIRECT: dist.all_to_all_single, NIMBLE: all_to_all_single}
    outputs = {name: torch.empty_like(input) for name in functions}

    def run_turn(name: str) -> list[torch.Tensor]:
        for _ in range(_CALLS_PER_STEP // _TURNS_PER_STEP):
            functions[name](outputs[name], input)
        return []

    seconds = {name: [0.0] * (1 + num_steps) for name in functions}
    for turn in range((1 + num_steps) * _TURNS_PER_STEP):
        for name in (NIMBLE, DIRECT) if turn % 2 else (DIRECT, NIMBLE):
            measurement, _ = job.time(partial(run_turn, name))
            seconds[name][turn // _TURNS_PER_STEP] += measurement.seconds / _CALLS_PER_STEP
    if job.gather(not torch.equal(outputs[DIRECT], outputs[NIMBLE])).any():
        raise AssertionError("nimble-moe and direct give different results.")

    timed = {name: seconds[name][1:] for name in functions}
    medians = {name: float(np.median(timed[name])) for name in functions}
    return {
        "name": "small",
        "title": "4 KB a pair, in steady state",
        "busiest_rank_bytes": input.nbytes,
        "over_direct": medians[DIRECT] / medians[NIMBLE],
        "entrants": {
            name: {"median_seconds": medians[name], "seconds": timed[name]} for name in functions
        },
    }
