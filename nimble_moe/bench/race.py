"""nimble-moe against its baselines. They take turns on the same steps, and must agree on each."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.alltoall.drop_in import install, uninstall
from nimble_moe.bench.cases import (
    NIMBLE,
    SIZES,
    Case,
    Entrants,
    Size,
    at_size,
    entrants_for,
    median_index,
)
from nimble_moe.bench.job import Job, StepMeasurement
from nimble_moe.bench.results import DIRECT, Links, Race
from nimble_moe.bench.stock import StockDispatcher, direct_all_to_all
from nimble_moe.config import Config
from nimble_moe.dispatch.dispatcher import Dispatcher
from nimble_moe.group.context import forget
from nimble_moe.planning.costs import CPU_COSTS
from nimble_moe.planning.simulator import Workload, predict
from nimble_moe.workloads.routing import Routing

AnyDispatcher = Dispatcher | StockDispatcher
Step = Callable[[], list[Tensor]]
Prepare = Callable[[str, Workload], Step]  # an entrant's step, with its inputs made beforehand
_STEPS_OF_SIZES = (9, 3, 1, 1)  # a large step lasts many seconds on the testbed


def run_race(
    job: Job,
    name: str,
    case: Case,
    steps: int,
    progress: Callable[[str], None],
    entrants: Entrants | None = None,
    warm_up: Case | None = None,
) -> Race:
    """Collective. `entrants` replace the usual four, and `warm_up` the case's own first step."""
    entrants = entrants or entrants_for(case, job.source)
    forget(job.transport)
    race = Race(name, case, job.topology, job.links, Config(fp8=False))
    race.seconds.update({entrant: [] for entrant in entrants})
    prepared: dict[tuple[int, ...], Prepare] = {}
    pictured = steps - 1
    if case.steps:  # a file's calls differ, and the pictures should go with the median time
        pictured = median_index([case.call(step).busiest_rank_bytes for step in range(steps)])
    for step in range(steps):
        if (call := case.call(step)).shape not in prepared:  # each shape warms up first
            progress(f"{case.title}: warming up")
            alike = warm_up or Case(case.title, call.row_bytes, partial(_always, call.workload))
            prepared[call.shape] = (round_trips if call.routed else transfers)(job, alike, entrants)
            _checked_turns(job, alike, entrants, prepared[call.shape], -1)
        progress(f"{case.title}: step {step + 1} of {steps}")
        for entrant, measurement in _checked_turns(
            job, case, entrants, prepared[call.shape], step
        ).items():
            race.record(entrant, measurement.seconds, measurement.nic_bytes)
            if step == pictured:
                race.sent[entrant] = measurement.sent
    return race


def race_sizes(
    job: Job, name: str, size: Size, steps: int | None, progress: Callable[[str], None]
) -> Iterator[Race]:
    """A named case at each of SIZES, against direct alone. The smallest is the warm-up for all."""
    cases = [at_size(name, job.topology, size, megabytes) for megabytes in SIZES]
    usual = entrants_for(cases[0], job.source)
    entrants = {each: usual[each] for each in (DIRECT, NIMBLE)}
    for case, on_testbed in zip(cases, _STEPS_OF_SIZES, strict=True):
        count = steps or (100 if job.links is Links.GPU else on_testbed)
        yield run_race(job, name, case, count, progress, entrants, cases[0])


def _always(workload: Workload, step: int) -> Workload:
    return workload


def _checked_turns(
    job: Job, case: Case, entrants: Entrants, prepare: Prepare, step: int
) -> dict[str, StepMeasurement]:
    measurements, results = {}, {}
    for entrant, measurement, outputs in take_turns(job, case, entrants, prepare, step):
        measurements[entrant], results[entrant] = measurement, outputs
    for entrant, (moved, *sums) in results.items():
        wrong = difference(job, [moved], results[DIRECT][:1]) > 0
        if wrong or difference(job, sums, results[DIRECT][1:]) > 2**-6:
            raise AssertionError(f"{case.title}: {entrant} and direct give different results.")
    return measurements


def take_turns(
    job: Job, case: Case, entrants: Entrants, prepare: Prepare, step: int
) -> Iterator[tuple[str, StepMeasurement, list[Tensor]]]:
    """One step of each entrant. Who goes first changes with the step."""
    (workload, row_bytes), names = case.call(max(step, 0)), list(entrants)
    for turn in range(len(names)):
        name = names[(step + turn) % len(names)]
        measurement, results = job.time(prepare(name, workload))
        if job.links is Links.SIMULATED:
            seconds = predict(job.topology, CPU_COSTS, entrants[name], workload, row_bytes)
            measurement = measurement._replace(seconds=seconds)
        yield name, measurement, results


def difference(job: Job, got: list[Tensor], want: list[Tensor]) -> float:
    """The largest difference on any rank, as a share of that tensor's largest value."""
    worst = 0.0
    for a, b in zip(got, want, strict=True):
        if not torch.equal(a, b):
            error = (a.float() - b.float()).abs().max() / b.float().abs().max()
            worst = max(worst, error.nan_to_num(torch.inf).item())
    return float(job.gather(worst).max())


def random_tensor(job: Job, *shape: int, dtype: torch.dtype) -> Tensor:
    """The same for every entrant, and another on every rank."""
    generator = torch.Generator(job.device).manual_seed(job.rank)
    return torch.empty(shape, dtype=dtype, device=job.device).uniform_(-1, 1, generator=generator)


def dispatchers_for(case: Case, entrants: Entrants) -> dict[str, AnyDispatcher]:
    routing = case.workload(0)
    assert isinstance(routing, Routing)
    return {
        name: Dispatcher(routing.num_experts, config=config)
        if config
        else StockDispatcher(routing.num_experts)
        for name, config in entrants.items()
    }


def transfers(job: Job, case: Case, entrants: Entrants) -> Prepare:
    def prepare(name: str, rows: Workload) -> Step:
        assert not isinstance(rows, Routing)
        sent, received = rows[job.rank].tolist(), rows[:, job.rank].tolist()
        input = random_tensor(job, sum(sent), case.row_bytes // 4, dtype=torch.float32)
        config = entrants[name]
        # Touch the memory that the step will take, whoever runs it. A GPU has no page faults.
        input.new_zeros(2 * sum(received) + sum(sent), input.shape[1])

        def step() -> list[Tensor]:
            if config is None:
                return [direct_all_to_all(job.transport, input, received, sent)]
            output = input.new_empty(sum(received), input.shape[1])
            install(config)
            dist.all_to_all_single(output, input, received, sent)
            uninstall()
            return [output]

        return step

    return prepare


def round_trips(job: Job, case: Case, entrants: Entrants) -> Prepare:
    """Dispatch and combine, with no expert between them."""
    dispatchers: dict = dispatchers_for(case, entrants)

    def prepare(name: str, routing: Workload) -> Step:
        assert isinstance(routing, Routing)
        ids = torch.from_numpy(routing.expert_ids[job.rank]).to(job.device)
        tokens = random_tensor(job, len(ids), -(-case.row_bytes // 2), dtype=torch.bfloat16)
        weights = random_tensor(job, *ids.shape, dtype=torch.float32)

        def step() -> list[Tensor]:
            routed = dispatchers[name].dispatch(tokens, ids, weights)
            return [routed.tokens, dispatchers[name].combine(routed.tokens, routed)]

        return step

    return prepare
