"""What happens to a running job when a link goes bad, and when none does. On the testbed only."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from nimble_moe.bench.cases import CASES, DIRECT, NIMBLE, Case, Size
from nimble_moe.bench.job import Job
from nimble_moe.bench.race import difference, round_trips, transfers
from nimble_moe.bench.results import format_seconds
from nimble_moe.bench.testbed import Fault, inject
from nimble_moe.config import Config
from nimble_moe.group.context import context_for, forget
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.planning.token_split import ROUTES
from nimble_moe.telemetry.metrics import totals
from nimble_moe.workloads import traffic

_GRACE_STEPS, _TIMED_STEPS, _HEALING_STEPS = 10, 20, 30
Figures = dict[str, Any]


class Watched(NamedTuple):
    seconds: float
    steered: bool
    named: bool


class Runner:
    """Steps of one case. Once the stock path has run, each is checked against its result."""

    def __init__(self, job: Job, case: Case, config: Config) -> None:
        forget(job.transport)
        self.job, self.case, self._context = job, case, context_for(job.transport, config)
        self.prepare = transfers(job, case, {DIRECT: None, NIMBLE: config})
        self.reported: dict[str, str] = {}
        self._wanted: list = []

    def step(self, name: str = NIMBLE) -> float:
        measurement, outputs = self.job.time(self.prepare(name, self.case.workload(0)))
        self._wanted = outputs if name == DIRECT else self._wanted
        if self._wanted and difference(self.job, outputs, self._wanted):
            raise AssertionError(f"{name} and direct give different results.")
        self.note_reports()
        return measurement.seconds

    def watched_step(self) -> Watched:
        seconds, context = self.step(), self._context
        rates = context.conditions(context.scheduler(self.job.device, round_trip=False)).rates
        return Watched(seconds, rates is not None, bool(context.accounts.stats.health.links))

    def note_reports(self) -> None:
        links = self._context.accounts.stats.health.links
        self.reported |= {name: str(link) for name, link in links.items()}

    def change(self, fault: Fault) -> None:
        if self.job.rank == 0:
            inject(fault)


class Trial(NamedTuple):
    run: Callable[[Job, Size, int | None], Figures]
    tell: Callable[[Figures], str]


def _uniform(job: Job, size: Size, inside: bool) -> Case:
    """An NVLink matters little beside NICs, so its trial keeps all traffic `inside` the nodes."""
    node = np.array([job.topology.node_of(rank) for rank in range(job.topology.ranks)])
    pairs = (node[:, None] == node) | (not inside)
    np.fill_diagonal(pairs, False)
    rows = pairs * round(size.megabytes * 1e6 / pairs[0].sum() / 512)
    return Case("uniform", 512, lambda step: rows)


def _fault(fault: Fault, counters: bool = True) -> Trial:
    def run(job: Job, size: Size, steps: int | None) -> Figures:
        case = _uniform(job, size, inside=".gpu" in fault.link)
        runner = Runner(job, case, Config(topology=job.source, counters=counters))
        runner.step(DIRECT)
        healthy = [runner.step() for _ in range(1 + _TIMED_STEPS // 2)][1:]
        runner.change(fault)
        slow = [runner.watched_step() for _ in range(_GRACE_STEPS + (steps or _TIMED_STEPS))]
        direct = [runner.step(DIRECT) for _ in range(5)]
        runner.change(Fault(fault.link))
        healing = [runner.watched_step() for _ in range(_HEALING_STEPS - 10)]
        # TCP remembers a fault too, so the stock path on the healed links is timed in turns.
        healed = np.array([(runner.step(), runner.step(DIRECT)) for _ in range(10)])
        steered = [step.seconds for step in slow[_GRACE_STEPS - 1 :]]
        return {
            "fault": fault._asdict(),
            "median_seconds": float(np.median(steered)),
            "p99_seconds": float(np.percentile(steered, 99)),
            "direct_seconds": float(np.median(direct)),
            "steered_in_step": _first(step.steered for step in slow),
            "named_in_step": _first(step.named for step in slow),
            "forgiven_in_step": _first(not step.steered for step in healing),
            "healed_over_healthy": float(np.median(healed[:, 0]) / np.median(healthy)),
            "healed_over_stock": float(np.divide(*np.median(healed, axis=0))),
            "reported": runner.reported,
        }

    def tell(f: Figures) -> str:
        ours, p99, direct = (format_seconds(f[f"{k}_seconds"]) for k in ("median", "p99", DIRECT))
        return (
            f"{f['direct_seconds'] / f['median_seconds']:.2f}x over direct: {ours}, p99 {p99}, "
            f"against {direct}.\n Steered in step {f['steered_in_step']}, and named in step "
            f"{f['named_in_step']}. All that was reported: {list(f['reported'])}.\n Healed, it has "
            f"its share back in step {f['forgiven_in_step']}. Steps 21 to 30 take "
            f"{f['healed_over_healthy']:.3f}x of the time before the fault, and "
            f"{f['healed_over_stock']:.3f}x of stock's."
        )

    return Trial(run, tell)


def _first(flags: Iterable[bool]) -> int | None:
    return next((step for step, flag in enumerate(flags, 1) if flag), None)


def _false_alarms(job: Job, size: Size, steps: int | None) -> Figures:
    """Skew shifts, one rank sleeps at random, and all-reduces run beside the exchanges."""
    ranks, rng, whole = job.topology.ranks, np.random.default_rng(0), int(size.megabytes * 1e6)

    def rows(step: int) -> np.ndarray:
        ratio, hot = np.random.default_rng(step // 5).random(2)
        shape = traffic.hotspot(ranks, 10**9, ratio, int(hot * ranks))
        return np.ceil(shape / shape.sum(0).max() * whole / 512).astype(np.int64)

    runner = Runner(job, Case("", 512, rows), Config(topology=job.source))
    data_parallel, gradients = dist.new_group(), torch.zeros(whole // 8)
    probes, burst, sleeps, reduces = totals.probe_rounds, 0, 0, 0
    for step in range(steps or 500):
        exchange = runner.prepare(NIMBLE, rows(step))  # no barrier: lateness is to be felt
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
        runner.note_reports()
    counts = {"steps": step + 1, "sleeps": sleeps, "all_reduces": reduces}
    return counts | {"probe_rounds": totals.probe_rounds - probes, "reported": runner.reported}


def _overhead(job: Job, size: Size, steps: int | None) -> Figures:
    """Two runs of a hotspot in turns. Only one of them has the thread that reads counters."""
    case, config = CASES["hotspot"](job.topology, size), Config(topology=job.source)
    seconds: dict[str, list[float]] = {"on": [], "off": []}
    for name in ("on", "off", "off", "on") * 2:
        runner = Runner(job, case, replace(config, monitor=name == "on"))
        seconds[name] += [runner.step() for _ in range((steps or 100) // 4 + 1)][1:]
    on, off = seconds.values()
    error = np.hypot(np.std(on), np.std(off)) / len(on) ** 0.5 / np.mean(off)
    return {"seconds": seconds, "cost": np.mean(on) / np.mean(off) - 1, "error": float(error)}


def _all_nvlinks_slow(job: Job, size: Size, steps: int | None) -> Figures:
    """Dispatch plus combine on Granite's routing, with every NVLink at a fiftieth of its rate."""
    tokens = max(round(size.megabytes * 1e6 / (8 * 2 * size.hidden)), 1)  # 8 bf16 copies of each
    case, layers = CASES["granite"](job.topology, size._replace(tokens=tokens)), 5
    healthy, ours = (Config(topology=job.source, guard=guard) for guard in (False, True))
    prepare = round_trips(job, case, {DIRECT: None, "healthy": healthy, NIMBLE: ours})
    wanted = [job.time(prepare("healthy", case.workload(layer)))[1] for layer in range(layers)]
    for cable in sorted({link.cable for link in Fabric(job.topology).links if not link.network}):
        if job.rank == 0:
            inject(Fault(cable, rate=0.02))
    seconds = []
    for step in range(steps or 50):
        measurement, outputs = job.time(prepare(NIMBLE, case.workload(step % layers)))
        if difference(job, outputs, wanted[step % layers]):
            raise AssertionError(f"Call {step + 1} gave other bits than on healthy links.")
        seconds.append(measurement.seconds)
    stock = [
        job.time(prepare(DIRECT, case.workload(i % layers)))[0].seconds for i in range(2 * layers)
    ]
    gains = np.resize(np.minimum(stock[:layers], stock[layers:]), len(seconds)) / seconds
    route, chunks = context_for(job.transport, ours).accounts.stats.route or (0, 1)
    return {
        "calls": len(gains),
        "first": float(np.median(gains[:3])),
        "last": float(np.median(gains[-10:])),
        "route": str(Candidate(ROUTES[route], chunks)),
        "gains": gains.tolist(),
    }


TRIALS = {
    "slow-nic": _fault(Fault("node0.nic1", rate=0.25)),
    "busy-nic": _fault(Fault("node1.nic2", background=0.75)),
    "lossy-nic": _fault(Fault("node0.nic3", loss=0.25)),
    "slow-nvlink": _fault(Fault("node1.gpu0-gpu2", rate=0.25)),
    "slow-nvlinks": Trial(
        _all_nvlinks_slow,
        "{first:.2f}x over direct in the first three of {calls} calls, and {last:.2f}x in the last "
        "ten, by {route}. Every call gave the same bits.".format_map,
    ),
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
