"""What happens to a running job when a link goes bad, and when none does. On the testbed only."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from nimble_moe.bench.cases import CASES, DIRECT, NIMBLE, Case, Size
from nimble_moe.bench.job import Job
from nimble_moe.bench.race import difference, transfers
from nimble_moe.bench.results import format_seconds
from nimble_moe.bench.testbed import Fault, inject
from nimble_moe.config import Config
from nimble_moe.exchange.channel import channel_for, forget
from nimble_moe.monitor.health import Health
from nimble_moe.monitor.metrics import totals
from nimble_moe.workloads import traffic

_GRACE_STEPS, _TIMED_STEPS, _HEALING_STEPS = 10, 20, 30
Figures = dict[str, Any]


class Runner:
    """Steps of one case, each checked against the stock path's result."""

    def __init__(self, job: Job, case: Case, **configs: Config) -> None:
        forget(job.transport)
        self.job, self.case, self._configs = job, case, configs
        self._prepare = transfers(job, case, {DIRECT: None, **configs})
        self._wanted: list = []

    def step(self, name: str = NIMBLE, step: int = 0) -> float:
        lap, outputs = self.job.time(self._prepare(name, self.case.workload(step)))
        self._wanted = outputs if name == DIRECT else self._wanted
        if self._wanted and difference(self.job, outputs, self._wanted):
            raise AssertionError(f"{name} and direct give different results.")
        return lap.seconds

    @property
    def health(self) -> Health:
        return channel_for(self.job.transport, self._configs[NIMBLE]).accounts.ledger.health

    def change(self, fault: Fault) -> None:
        if self.job.rank == 0:
            inject(fault)


class Trial(NamedTuple):
    run: Callable[[Job, Size, int | None], Figures]
    tell: Callable[[Figures], str]


def _uniform(job: Job, size: Size, inside: bool = False) -> Case:
    case = CASES["uniform"](job.topology, size)
    node = np.array([job.topology.node_of(rank) for rank in range(job.topology.ranks)])
    rows = case.workload(0) * np.where(node[:, None] == node, 4 if inside else 1, not inside)  # type: ignore[operator]
    return case._replace(workload=lambda step: rows)


def _fault(fault: Fault, counters: bool = True) -> Trial:
    def run(job: Job, size: Size, steps: int | None) -> Figures:
        case = _uniform(job, size, inside=".gpu" in fault.link)
        runner = Runner(job, case, **{NIMBLE: Config(topology=job.source, counters=counters)})
        runner.step(DIRECT)
        healthy = [runner.step() for _ in range(6)][1:]
        runner.change(fault)
        slow, named_in, reported = [], None, {}
        for step in range(_GRACE_STEPS + (steps or _TIMED_STEPS)):
            slow.append(runner.step())
            reported |= {name: str(link) for name, link in runner.health.links.items()}
            named_in = named_in or (step + 1 if reported else None)
        direct = [runner.step(DIRECT) for _ in range(5)]
        runner.change(Fault(fault.link))
        healed = [runner.step() for _ in range(_HEALING_STEPS)]
        steered, usual = slow[_GRACE_STEPS - 1 :], float(np.median(healthy))
        quick = [i + 1 for i, seconds in enumerate(slow) if seconds < 1.1 * np.median(steered)]
        back = [i + 1 for i, seconds in enumerate(healed) if seconds < 1.05 * usual]
        return {
            "fault": fault._asdict(),
            "seconds": {"healthy": healthy, "slow": slow, DIRECT: direct, "healed": healed},
            "median_seconds": float(np.median(steered)),
            "p99_seconds": float(np.percentile(steered, 99)),
            "direct_seconds": float(np.median(direct)),
            "steered_in_step": quick[0],
            "named_in_step": named_in,
            "reported": reported,
            "healed_in_step": back[0] if back else None,
            "healed_over_healthy": float(np.median(healed[-5:])) / usual,
            "still_reported": list(runner.health.links),
        }

    def tell(f: Figures) -> str:
        ours, p99, direct = (format_seconds(f[f"{k}_seconds"]) for k in ("median", "p99", DIRECT))
        return (
            f"{f['direct_seconds'] / f['median_seconds']:.2f}x over direct: {ours}, p99 {p99}, "
            f"against {direct}. Steered in step {f['steered_in_step']}, and named in step "
            f"{f['named_in_step']}: {list(f['reported'].values())}. Healed, it is within 5% in step "
            f"{f['healed_in_step']}, and steps 26 to 30 take {f['healed_over_healthy']:.3f}x of "
            f"healthy. Still reported: {f['still_reported']}."
        )

    return Trial(run, tell)


def _false_alarms(job: Job, size: Size, steps: int | None) -> Figures:
    """Skew shifts, one rank sleeps at random, and all-reduces run beside the exchanges."""
    ranks, rng, whole = job.topology.ranks, np.random.default_rng(0), int(size.megabytes * 1e6)

    def rows(step: int) -> np.ndarray:
        ratio, hot = np.random.default_rng(step // 5).random(2)
        shape = traffic.hotspot(ranks, 10**9, ratio, int(hot * ranks))
        return np.ceil(shape / shape.sum(0).max() * whole / 512).astype(np.int64)

    runner = Runner(job, Case("", 512, rows), **{NIMBLE: Config(topology=job.source)})
    data_parallel, gradients = dist.new_group(), torch.zeros(whole // 8)
    reported, probes, burst, sleeps, reduces = {}, totals.probe_rounds, 0, 0, 0
    for step in range(steps or 500):
        exchange = runner._prepare(NIMBLE, rows(step))  # no barrier: lateness is to be felt
        nap, start = rng.random(2)
        if nap < 0.2:
            sleeps += 1
            time.sleep(nap * 1.5 * (job.rank == 1))
        burst = burst - 1 if burst else 3 * (start < 0.05)
        work = dist.all_reduce(gradients, group=data_parallel, async_op=True) if burst else None
        exchange()
        if work is not None:
            reduces += 1
            work.wait()
        reported |= {name: str(link) for name, link in runner.health.links.items()}
    counts = {"steps": step + 1, "sleeps": sleeps, "all_reduces": reduces}
    return counts | {"probe_rounds": totals.probe_rounds - probes, "reported": reported}


def _overhead(job: Job, size: Size, steps: int | None) -> Figures:
    """Two runs of a hotspot in turns. Only one of them has the thread that reads counters."""
    case, config = CASES["hotspot"](job.topology, size), Config(topology=job.source)
    seconds: dict[str, list[float]] = {"on": [], "off": []}
    for name in ("on", "off", "off", "on") * 2:
        runner = Runner(job, case, **{NIMBLE: replace(config, monitor=name == "on")})
        seconds[name] += [runner.step() for _ in range((steps or 100) // 4 + 1)][1:]
    on, off = seconds.values()
    error = np.hypot(np.std(on), np.std(off)) / len(on) ** 0.5 / np.mean(off)
    return {"seconds": seconds, "cost": np.mean(on) / np.mean(off) - 1, "error": float(error)}


TRIALS = {
    "slow-nic": _fault(Fault("node0.nic1", rate=0.25)),
    "busy-nic": _fault(Fault("node1.nic2", background=0.75)),
    "lossy-nic": _fault(Fault("node0.nic3", loss=0.25)),
    "slow-nvlink": _fault(Fault("node1.gpu0-gpu2", rate=0.25)),
    "no-counters": _fault(Fault("node0.nic1", rate=0.25), counters=False),
    "false-alarms": Trial(
        _false_alarms,
        "{steps} steps, {sleeps} with a sleeping rank and {all_reduces} beside an all-reduce: "
        "{probe_rounds} probe rounds. Reported: {reported}.".format_map,
    ),
    "monitoring": Trial(
        _overhead, "Monitoring costs {cost:.2%} of the mean step, ± {error:.2%}.".format_map
    ),
}
