"""Times nimble-moe against its baselines, and checks in every step that their results agree.

A machine's speed drifts. So the entrants take turns within each step, in an order that rotates,
instead of running all of their steps one entrant after another.
"""

from collections.abc import Callable, Iterator

from torch import Tensor

from nimble_moe.bench.case import Call, Case, Size, median_index
from nimble_moe.bench.cases import SIZES_IN_MB, make_case_of_size
from nimble_moe.bench.entrants import DIRECT, NIMBLE, Entrants, default_entrants
from nimble_moe.bench.job import Job, StepMeasurement
from nimble_moe.bench.race_results import RaceResults
from nimble_moe.bench.results import Links
from nimble_moe.bench.steps import (
    BF16_TOLERANCE,
    StepFactory,
    all_to_all_steps,
    dispatch_steps,
    max_relative_error,
)
from nimble_moe.config import Config
from nimble_moe.group.registry import drop_contexts
from nimble_moe.planning.costs import CPU_COSTS
from nimble_moe.planning.simulator import predict

# The timed steps of a race, unless the user gives a number.
DEFAULT_GPU_STEPS = 100
DEFAULT_CPU_STEPS = 5
_CPU_STEPS_BY_SIZE = (9, 3, 1, 1)  # for SIZES_IN_MB: on the testbed, a large step takes seconds
_WARM_UP_STEP = -1


def run_race(
    job: Job,
    name: str,
    case: Case,
    num_steps: int,
    progress: Callable[[str], None],
    entrants: Entrants | None = None,
    warm_up_case: Case | None = None,
) -> RaceResults:
    """Time every entrant on a case, starting from fresh group contexts. This call is collective.

    Args:
        job: The ranks.
        name: The case's name on the command line.
        case: The workload.
        num_steps: How many steps to time. An untimed step comes before each new shape of call.
        progress: Is called with a line of status before each step.
        entrants: Replaces the default entrants. It must include direct and nimble-moe.
        warm_up_case: A case of the same shape, whose first step serves as the untimed step.

    Returns:
        The times, which are the same on every rank.

    Raises:
        AssertionError: An entrant's results differ from the stock path's.
    """
    entrants = entrants or default_entrants(case, job.source, fp8=False)
    drop_contexts(job.transport)
    results = RaceResults(name, case, job.topology, job.links, Config(fp8=False))
    results.seconds.update({entrant: [] for entrant in entrants})
    pictured_step = num_steps - 1
    if case.num_file_steps:  # a file's calls differ, and the pictures should match the median time
        sizes = [case.call(step).busiest_rank_bytes for step in range(num_steps)]
        pictured_step = median_index(sizes)

    factories: dict[tuple[int, ...], StepFactory] = {}  # by the shape of a call
    for step in range(num_steps):
        call = case.call(step)
        if call.shape not in factories:
            progress(f"{case.title}: warming up")
            warm_up = warm_up_case or _repeating_case(case.title, call)
            make_factory = dispatch_steps if call.is_dispatch else all_to_all_steps
            factories[call.shape] = make_factory(job, warm_up, entrants)
            _time_and_check(job, warm_up, entrants, factories[call.shape], _WARM_UP_STEP)
        progress(f"{case.title}: step {step + 1} of {num_steps}")
        measurements = _time_and_check(job, case, entrants, factories[call.shape], step)
        for entrant, measurement in measurements.items():
            results.record(entrant, measurement.seconds, measurement.nic_bytes)
            if step == pictured_step:
                results.sent[entrant] = measurement.sent
    return results


def race_at_all_sizes(
    job: Job, name: str, size: Size, num_steps: int | None, progress: Callable[[str], None]
) -> Iterator[RaceResults]:
    """Time a named case against direct alone, at each of SIZES_IN_MB. This call is collective.

    The smallest size is the warm-up for all.
    """
    cases = [make_case_of_size(name, job.topology, size, megabytes) for megabytes in SIZES_IN_MB]
    defaults = default_entrants(cases[0], job.source, fp8=False)
    entrants = {entrant: defaults[entrant] for entrant in (DIRECT, NIMBLE)}
    for case, cpu_steps in zip(cases, _CPU_STEPS_BY_SIZE, strict=True):
        default_steps = DEFAULT_GPU_STEPS if job.links is Links.GPU else cpu_steps
        yield run_race(job, name, case, num_steps or default_steps, progress, entrants, cases[0])


def take_turns(
    job: Job, case: Case, entrants: Entrants, make_step: StepFactory, step: int
) -> Iterator[tuple[str, StepMeasurement, list[Tensor]]]:
    """Time one step of each entrant, and yield its name, its measurement and its results.

    This call is collective. Where the links are simulated, the step still runs, but its time is
    the cost model's.
    """
    workload, row_bytes = case.call(0 if step == _WARM_UP_STEP else step)
    names = list(entrants)
    for turn in range(len(names)):
        name = names[(step + turn) % len(names)]
        measurement, outputs = job.time(make_step(name, workload))
        if job.links is Links.SIMULATED:
            seconds = predict(job.topology, CPU_COSTS, entrants[name], workload, row_bytes)
            measurement = measurement._replace(seconds=seconds)
        yield name, measurement, outputs


def _repeating_case(title: str, call: Call) -> Case:
    return Case(title, call.row_bytes, lambda step: call.workload)


def _time_and_check(
    job: Job, case: Case, entrants: Entrants, make_step: StepFactory, step: int
) -> dict[str, StepMeasurement]:
    """Time one step of each entrant. Rows must equal direct's, and sums may differ by rounding."""
    measurements, outputs = {}, {}
    for entrant, measurement, tensors in take_turns(job, case, entrants, make_step, step):
        measurements[entrant] = measurement
        outputs[entrant] = tensors
    direct_rows, *direct_sums = outputs[DIRECT]
    for entrant, (rows, *sums) in outputs.items():
        rows_differ = max_relative_error(job, [rows], [direct_rows]) > 0
        if rows_differ or max_relative_error(job, sums, direct_sums) > BF16_TOLERANCE:
            raise AssertionError(f"{case.title}: {entrant} and direct give different results.")
    return measurements
