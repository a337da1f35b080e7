"""The work that a benchmark times: an all-to-all, or a dispatch and its combine.

A step is made in two stages, so that making its inputs is not timed. A *step factory* takes an
entrant's name and a workload, makes the inputs, and returns the *step*, which `Job.time` runs.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.alltoall.drop_in import install, uninstall
from nimble_moe.bench.case import Case
from nimble_moe.bench.entrants import Entrants
from nimble_moe.bench.job import Job
from nimble_moe.dispatch.dispatcher import Dispatcher
from nimble_moe.dispatch.stock import StockDispatcher, direct_all_to_all
from nimble_moe.planning.simulator import Workload
from nimble_moe.workloads.routing import Routing

BF16_TOLERANCE = 2**-6  # the relative error between bf16 sums that were added in different orders

Step = Callable[[], list[Tensor]]  # returns the tensors on which all entrants must agree
StepFactory = Callable[[str, Workload], Step]


def all_to_all_steps(job: Job, case: Case, entrants: Entrants) -> StepFactory:
    """Make steps of one all-to-all of float32 rows. A step returns the rows that it received.

    Every entrant but the stock path goes through `install()`, as a user's program would.
    """

    def make_step(entrant: str, rows: Workload) -> Step:
        assert not isinstance(rows, Routing)
        input_splits = rows[job.rank].tolist()
        output_splits = rows[:, job.rank].tolist()
        input = random_tensor(job, sum(input_splits), case.row_bytes // 4, dtype=torch.float32)
        config = entrants[entrant]
        # Touch the memory that any entrant's step will take. A GPU would have no page faults.
        input.new_zeros(2 * sum(output_splits) + sum(input_splits), input.shape[1])

        def step() -> list[Tensor]:
            if config is None:
                return [direct_all_to_all(job.transport, input, output_splits, input_splits)]
            output = input.new_empty(sum(output_splits), input.shape[1])
            install(config)
            dist.all_to_all_single(output, input, output_splits, input_splits)
            uninstall()
            return [output]

        return step

    return make_step


def dispatch_steps(job: Job, case: Case, entrants: Entrants) -> StepFactory:
    """Make steps of a dispatch and its combine, on bf16 tokens, with no expert in between.

    A step returns the dispatched rows and the combined tokens. This call is collective.
    """
    dispatchers: dict = make_dispatchers(case, entrants)

    def make_step(entrant: str, routing: Workload) -> Step:
        assert isinstance(routing, Routing)
        ids = torch.from_numpy(routing.expert_ids[job.rank]).to(job.device)
        tokens = random_tensor(job, len(ids), -(-case.row_bytes // 2), dtype=torch.bfloat16)
        weights = random_tensor(job, *ids.shape, dtype=torch.float32)

        def step() -> list[Tensor]:
            routed = dispatchers[entrant].dispatch(tokens, ids, weights)
            return [routed.tokens, dispatchers[entrant].combine(routed.tokens, routed)]

        return step

    return make_step


def make_dispatchers(case: Case, entrants: Entrants) -> dict[str, Dispatcher | StockDispatcher]:
    """Build each entrant's dispatcher, for the experts of the case's first step."""
    routing = case.workload(0)
    assert isinstance(routing, Routing)
    num_experts = routing.num_experts
    return {
        name: Dispatcher(num_experts, config=config, spare_experts=0)
        if config
        else StockDispatcher(num_experts)
        for name, config in entrants.items()
    }


def random_tensor(job: Job, *shape: int, dtype: torch.dtype) -> Tensor:
    """Draw values from -1 to 1. The rank is the seed, so that all entrants get the same inputs."""
    generator = torch.Generator(job.device).manual_seed(job.rank)
    return torch.empty(shape, dtype=dtype, device=job.device).uniform_(-1, 1, generator=generator)


def max_relative_error(job: Job, actual: list[Tensor], expected: list[Tensor]) -> float:
    """Compare two steps' results on all ranks. This call is collective.

    Args:
        job: The ranks.
        actual: This rank's results from one step.
        expected: Tensors of the same shapes, from the reference.

    Returns:
        The largest difference on any rank, as a fraction of the expected tensor's largest
        magnitude. It is 0 only if all tensors are equal, and a NaN counts as infinity.
    """
    worst = 0.0
    for got, want in zip(actual, expected, strict=True):
        if not torch.equal(got, want):
            error = (got.float() - want.float()).abs().max() / want.float().abs().max()
            worst = max(worst, error.nan_to_num(torch.inf).item())
    return float(job.gather(worst).max())
