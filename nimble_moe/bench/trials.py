"""`nimble-moe trial`: how a running job reacts when a link degrades, and when none does.

Each trial changes or disturbs the testbed's links, so it runs on the testbed only. These trials
have nothing to do with those in which the route tuner times a route.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.bench.case import TRANSFER_ROW_BYTES, Case, Size
from nimble_moe.bench.cases import GENERIC_CASES
from nimble_moe.bench.entrants import DIRECT, NIMBLE
from nimble_moe.bench.formatting import format_ratio, format_seconds
from nimble_moe.bench.job import Job
from nimble_moe.bench.results import Figures
from nimble_moe.bench.steps import all_to_all_steps, dispatch_steps, max_relative_error
from nimble_moe.bench.testbed import Fault, inject
from nimble_moe.config import Config
from nimble_moe.group.registry import context_for, drop_contexts
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.route_names import ROUTES
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.telemetry.totals import totals
from nimble_moe.workloads import traffic

# The phases of a trial with one faulty link, in steps.
_HEALTHY_STEPS = 10  # timed before the fault
_DETECTION_STEPS = 10  # by the last of these, the job should have steered around the fault
_FAULTY_STEPS = 20  # timed after those, unless the user gives a number
_DIRECT_STEPS = 5  # of the stock path, under the fault
_RECOVERY_STEPS = 20  # in which the job should notice the repair
_RECOVERED_STEPS = 10  # timed after those


class Trial(NamedTuple):
    """One experiment of `nimble-moe trial`.

    Attributes:
        summary: Its line in --help.
        run: Runs it on the job's ranks, with a size and a number of steps (None for the default),
            and returns its figures. The call is collective.
        describe: Puts those figures into words.
        min_steps: The fewest timed steps that give a result.
    """

    summary: str
    run: Callable[[Job, Size, int | None], Figures]
    describe: Callable[[Figures], str]
    min_steps: int = 1


class _ObservedStep(NamedTuple):
    """A step's time, and what the link health controller believed after it."""

    seconds: float
    is_steering: bool  # routes are planned for other link rates than the topology's
    has_report: bool  # some link is reported as degraded


class _Runner:
    """Runs a case's all-to-all on a fresh group context, and collects the links that it reports.

    Once the stock path has run, every result is checked against the stock path's.
    """

    def __init__(self, job: Job, case: Case, config: Config) -> None:
        drop_contexts(job.transport)
        self._job = job
        self._case = case
        self._context = context_for(job.transport, config)
        self._expected: list[Tensor] = []
        self.make_step = all_to_all_steps(job, case, {DIRECT: None, NIMBLE: config})
        self.reported: dict[str, str] = {}  # the last report on each link that ever had one

    def time_step(self, entrant: str = NIMBLE) -> float:
        """Run the case's first step again, and return its seconds."""
        measurement, outputs = self._job.time(self.make_step(entrant, self._case.workload(0)))
        if entrant == DIRECT:
            self._expected = outputs
        if self._expected and max_relative_error(self._job, outputs, self._expected):
            raise AssertionError(f"{entrant} and direct give different results.")
        self.collect_reports()
        return measurement.seconds

    def observe_step(self) -> _ObservedStep:
        """Run a step of nimble-moe, and look at the link health controller afterwards."""
        seconds = self.time_step()
        context = self._context
        rates = context.conditions(context.scheduler(self._job.device, round_trip=False)).rates
        return _ObservedStep(seconds, rates is not None, bool(context.stats.health.links))

    def collect_reports(self) -> None:
        """Add the links that are degraded now to `reported`."""
        links = self._context.stats.health.links
        self.reported |= {name: str(link) for name, link in links.items()}


def _inject_from_rank_0(job: Job, fault: Fault) -> None:
    if job.rank == 0:
        inject(fault)


def _uniform_case(job: Job, size: Size, inside_nodes: bool) -> Case:
    """Send equally much between all pairs of ranks, or only between local peers."""
    nodes = np.array([job.topology.node_of(rank) for rank in range(job.topology.ranks)])
    pairs = nodes[:, None] == nodes if inside_nodes else np.ones((len(nodes), len(nodes)), bool)
    np.fill_diagonal(pairs, False)
    rows = pairs * round(size.megabytes * 1e6 / pairs[0].sum() / TRANSFER_ROW_BYTES)
    return Case("uniform", TRANSFER_ROW_BYTES, lambda step: rows)


def _link_fault_trial(summary: str, fault: Fault, counters: bool = True) -> Trial:
    return Trial(summary, partial(_run_link_fault, fault, counters), _describe_link_fault)


def _run_link_fault(
    fault: Fault, counters: bool, job: Job, size: Size, num_steps: int | None
) -> Figures:
    """Time uniform traffic before one link's fault, during it, and after its repair."""
    # Beside the slower NICs a slow NVLink would not show, so its trial stays inside the nodes.
    case = _uniform_case(job, size, inside_nodes=".gpu" in fault.link)
    runner = _Runner(job, case, Config(topology=job.source, counters=counters))
    runner.time_step(DIRECT)  # gives the expected result
    runner.time_step()  # warms up
    healthy = [runner.time_step() for _ in range(_HEALTHY_STEPS)]

    _inject_from_rank_0(job, fault)
    faulty = [runner.observe_step() for _ in range(_DETECTION_STEPS + (num_steps or _FAULTY_STEPS))]
    steered = [step.seconds for step in faulty[_DETECTION_STEPS - 1 :]]
    direct = [runner.time_step(DIRECT) for _ in range(_DIRECT_STEPS)]

    _inject_from_rank_0(job, Fault(fault.link))
    recovering = [runner.observe_step() for _ in range(_RECOVERY_STEPS)]
    # TCP is slow to recover too, so the stock path is timed in turns with nimble-moe.
    recovered = [(runner.time_step(), runner.time_step(DIRECT)) for _ in range(_RECOVERED_STEPS)]
    recovered_nimble, recovered_direct = np.median(recovered, axis=0)
    return {
        "fault": fault._asdict(),
        "median_seconds": float(np.median(steered)),
        "p99_seconds": float(np.percentile(steered, 99)),
        "direct_seconds": float(np.median(direct)),
        "steered_in_step": _first_step(step.is_steering for step in faulty),
        "named_in_step": _first_step(step.has_report for step in faulty),
        "forgiven_in_step": _first_step(not step.is_steering for step in recovering),
        "healed_over_healthy": float(recovered_nimble / np.median(healthy)),
        "healed_over_stock": float(recovered_nimble / recovered_direct),
        "reported": runner.reported,
    }


def _first_step(conditions: Iterable[bool]) -> int | None:
    """Return the first step, counted from 1, in which the condition held."""
    return next((step for step, holds in enumerate(conditions, 1) if holds), None)


def _describe_link_fault(figures: Figures) -> str:
    def when(key: str) -> str:
        return f"in step {figures[key]}" if figures[key] else "in no step"

    nimble, direct = figures["median_seconds"], figures["direct_seconds"]
    lines = [
        f"{format_ratio(direct / nimble)} over direct under the fault: {format_seconds(nimble)} "
        f"(p99 {format_seconds(figures['p99_seconds'])}) against {format_seconds(direct)}.",
        f"Routes changed {when('steered_in_step')}, and a link was reported "
        f"{when('named_in_step')}. Links reported: {', '.join(figures['reported']) or 'none'}.",
        f"After the repair, the link had its share of the traffic back {when('forgiven_in_step')}.",
        f"Steps {_RECOVERY_STEPS + 1} to {_RECOVERY_STEPS + _RECOVERED_STEPS} then took "
        f"{figures['healed_over_healthy']:.3f}x of the time before the fault, and "
        f"{figures['healed_over_stock']:.3f}x of the stock path's time.",
    ]
    return "\n ".join(lines)


def _run_slow_nvlinks(job: Job, size: Size, num_steps: int | None) -> Figures:
    """Time dispatch and combine on Granite's routing, with every NVLink at 2% of its rate."""
    num_layers = 5
    num_tokens = max(round(size.megabytes * 1e6 / (8 * 2 * size.hidden)), 1)  # 8 bf16 copies each
    case = GENERIC_CASES["granite"](job.topology, size._replace(tokens=num_tokens))
    # The reference has settings of its own, so that the tuner learns nothing from healthy links.
    reference = Config(topology=job.source, guard=False)
    tuned = Config(topology=job.source, guard=True)
    make_step = dispatch_steps(job, case, {DIRECT: None, "healthy": reference, NIMBLE: tuned})

    def time_step(entrant: str, step: int) -> tuple[float, list[Tensor]]:
        measurement, outputs = job.time(make_step(entrant, case.workload(step % num_layers)))
        return measurement.seconds, outputs

    expected = [time_step("healthy", layer)[1] for layer in range(num_layers)]
    for cable in sorted({link.cable for link in Fabric(job.topology).links if not link.network}):
        _inject_from_rank_0(job, Fault(cable, rate=0.02))
    nimble = []
    for step in range(num_steps or 50):
        seconds, outputs = time_step(NIMBLE, step)
        if max_relative_error(job, outputs, expected[step % num_layers]):
            raise AssertionError(f"Call {step + 1} gave other results than on healthy links.")
        nimble.append(seconds)

    # Each call is compared with the faster of two stock runs of the same layer.
    direct = [time_step(DIRECT, step)[0] for step in range(2 * num_layers)]
    direct_by_layer = np.minimum(direct[:num_layers], direct[num_layers:])
    gains = np.resize(direct_by_layer, len(nimble)) / nimble
    route, num_chunks = context_for(job.transport, tuned).stats.route or (0, 1)
    return {
        "calls": len(gains),
        "first": float(np.median(gains[:3])),
        "last": float(np.median(gains[-10:])),
        "route": str(Candidate(ROUTES[route], num_chunks)),
        "gains": gains.tolist(),
    }


def _describe_slow_nvlinks(figures: Figures) -> str:
    return (
        f"{format_ratio(figures['first'])} over direct in the first three of {figures['calls']} "
        f"calls, and {format_ratio(figures['last'])} in the last ten. The final route was "
        f"{figures['route']}. Every call gave the same bits as on healthy links."
    )


def _run_false_alarms(job: Job, size: Size, num_steps: int | None) -> Figures:
    """Disturb a job on healthy links: skew shifts, a rank sleeps, and all-reduces interfere."""
    num_ranks = job.topology.ranks
    num_steps = num_steps or 500
    num_bytes = int(size.megabytes * 1e6)

    def rows_at(step: int) -> np.ndarray:
        """Return a hotspot whose skew and hot rank change every five steps."""
        hot_share, position = np.random.default_rng(step // 5).random(2)
        pattern = traffic.hotspot(num_ranks, 10**9, hot_share, int(position * num_ranks))
        rows = pattern / pattern.sum(0).max() * num_bytes / TRANSFER_ROW_BYTES
        return np.ceil(rows).astype(np.int64)

    runner = _Runner(job, Case("", TRANSFER_ROW_BYTES, rows_at), Config(topology=job.source))
    data_parallel_group = dist.new_group()
    gradients = torch.zeros(num_bytes // 8)
    rng = np.random.default_rng(0)  # every rank draws the same numbers
    probe_rounds_before = totals.probe_rounds
    num_sleeps = num_all_reduces = all_reduces_left = 0
    for step in range(num_steps):
        # `Job.time` is not used, since its barrier would hide that a rank is late.
        exchange = runner.make_step(NIMBLE, rows_at(step))
        sleep_draw, burst_draw = rng.random(2)
        if sleep_draw < 0.2:
            num_sleeps += 1
            time.sleep(sleep_draw * 1.5 if job.rank == 1 else 0)
        if all_reduces_left:
            all_reduces_left -= 1
        elif burst_draw < 0.05:
            all_reduces_left = 3
        all_reduce = None
        if all_reduces_left:
            all_reduce = dist.all_reduce(gradients, group=data_parallel_group, async_op=True)
        exchange()
        if all_reduce is not None:
            num_all_reduces += 1
            all_reduce.wait()
        runner.collect_reports()
    return {
        "steps": num_steps,
        "sleeps": num_sleeps,
        "all_reduces": num_all_reduces,
        "probe_rounds": totals.probe_rounds - probe_rounds_before,
        "reported": runner.reported,
    }


def _describe_false_alarms(figures: Figures) -> str:
    return (
        f"Of {figures['steps']} steps, {figures['sleeps']} had a sleeping rank and "
        f"{figures['all_reduces']} ran beside an all-reduce. There were {figures['probe_rounds']} "
        f"probe rounds. Links reported: {' '.join(figures['reported'].values()) or 'none.'}"
    )


def _run_monitoring(job: Job, size: Size, num_steps: int | None) -> Figures:
    """Time a hotspot with and without the thread that reads counters, in alternating runs."""
    case = GENERIC_CASES["hotspot"](job.topology, size)
    config = Config(topology=job.source)
    seconds: dict[str, list[float]] = {"on": [], "off": []}
    for run, setting in enumerate(("on", "off", "off", "on") * 2):
        steps = range(run // 2, num_steps or 100, 4)  # each setting's four runs share the steps
        runner = _Runner(job, case, replace(config, monitor=setting == "on"))
        runner.time_step()  # warms up
        seconds[setting] += [runner.time_step() for _ in steps]
    on, off = seconds["on"], seconds["off"]
    standard_error = np.hypot(np.std(on), np.std(off)) / len(on) ** 0.5 / np.mean(off)
    cost = np.mean(on) / np.mean(off) - 1
    return {"seconds": seconds, "cost": cost, "error": float(standard_error)}


def _describe_monitoring(figures: Figures) -> str:
    return f"Monitoring costs {figures['cost']:.2%} of the mean step, ± {figures['error']:.2%}."


TRIALS = {
    "slow-nic": _link_fault_trial(
        "one NIC drops to a quarter of its rate", Fault("node0.nic1", rate=0.25)
    ),
    "busy-nic": _link_fault_trial(
        "another job takes 75% of one NIC", Fault("node1.nic2", background=0.75)
    ),
    "lossy-nic": _link_fault_trial(
        "one NIC loses 25% of its packets", Fault("node0.nic3", loss=0.25)
    ),
    "slow-nvlink": _link_fault_trial(
        "one NVLink drops to a quarter of its rate", Fault("node1.gpu0-gpu2", rate=0.25)
    ),
    "slow-nvlinks": Trial(
        "all NVLinks drop to 2% of their rate, under a dispatch",
        _run_slow_nvlinks,
        _describe_slow_nvlinks,
    ),
    "no-counters": _link_fault_trial(
        "as slow-nic, but the job must find it from timings alone",
        Fault("node0.nic1", rate=0.25),
        counters=False,
    ),
    "false-alarms": Trial(
        "all links are healthy, and none should be reported",
        _run_false_alarms,
        _describe_false_alarms,
    ),
    "monitoring": Trial(
        "what reading the link counters costs", _run_monitoring, _describe_monitoring, min_steps=2
    ),
}
