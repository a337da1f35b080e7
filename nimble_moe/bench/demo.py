"""A real expert layer, forward and backward, on a real model's routing. Then a hotspot."""

from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from nimble_moe.bench.cases import CASES, Case, Size, busiest_rank
from nimble_moe.bench.job import Job, StepMeasurement
from nimble_moe.bench.link_chart import draw_links
from nimble_moe.bench.race import (
    Entrants,
    Prepare,
    Step,
    difference,
    dispatchers_for,
    random_tensor,
    take_turns,
    transfers,
)
from nimble_moe.bench.results import (
    DIRECT,
    NIMBLE,
    Links,
    document_of,
    format_seconds,
    new_console,
    new_table,
    snapshot_of_bytes,
)
from nimble_moe.config import Config
from nimble_moe.planning.simulator import Workload
from nimble_moe.workloads.routing import Routing, granite

_EXACT = f"{NIMBLE}, exact mode"
_HIDDEN, _LAYER = 1024, 12
_WIDTH = 32  # Granite's experts are 512 wide, which two CPU cores cannot keep up with
_ROUNDING = 1e-5


class Experts(torch.nn.Module):
    """This rank's SwiGLU experts."""

    def __init__(self, job: Job, count: int) -> None:
        super().__init__()
        weights = random_tensor(job, count, 3 * _WIDTH, _HIDDEN, dtype=torch.float32)
        self.weights = torch.nn.Parameter(weights / _HIDDEN**0.5)

    def forward(self, rows: Tensor, counts: Tensor, scales: Tensor) -> Tensor:
        outputs, sizes = [], counts.tolist()
        for part, scale, weights in zip(
            rows.split(sizes), scales.split(sizes), self.weights, strict=True
        ):
            gate, up = (part @ weights[_WIDTH:].T).chunk(2, dim=1)
            outputs.append(torch.nn.functional.silu(gate) * up * scale[:, None] @ weights[:_WIDTH])
        return torch.cat(outputs)


def layers(job: Job, case: Case, entrants: Entrants) -> Prepare:
    """Steps that return the layer's output, and the gradients of tokens, weights and experts."""
    dispatchers: dict = dispatchers_for(case, entrants)

    def prepare(name: str, routing: Workload) -> Step:
        assert isinstance(routing, Routing)
        ids = torch.from_numpy(routing.expert_ids[job.rank]).to(job.device)
        tokens, grad = random_tensor(job, 2, len(ids), _HIDDEN, dtype=torch.float32)
        weights = random_tensor(job, *ids.shape, dtype=torch.float32).softmax(1)
        experts = Experts(job, routing.num_experts // job.transport.size)
        leaves = [tokens.requires_grad_(), weights.requires_grad_(), experts.weights]

        def step() -> list[Tensor]:
            routed = dispatchers[name].dispatch(tokens, ids, weights)
            rows = experts(routed.tokens, routed.tokens_per_expert, routed.weights)
            output = dispatchers[name].combine(rows, routed)
            return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

        return step

    return prepare


def run_demo(job: Job, tokens: int) -> dict[str, Any]:
    """Returns the figures, as a report takes them."""
    console = new_console()
    console.quiet = job.rank > 0
    exact, dedup = (Config(mode, job.source, fp8=False) for mode in ("exact", "dedup"))
    console.print(f"{job.topology}\nTimes are {job.links.value}.")

    routing = granite(_LAYER, [tokens] * job.topology.ranks)
    title = f"An expert layer, forward and backward: Granite's routing, {tokens} tokens a rank"
    case = Case(title, 4 * _HIDDEN, lambda step: routing, layer=lambda step: f"layer {_LAYER}")
    entrants: Entrants = {DIRECT: None, _EXACT: exact, NIMBLE: dedup}
    layer = _act(console, job, case, entrants, layers(job, case, entrants), passes=2)

    case = CASES["hotspot"](job.topology, Size(megabytes=Size().megabytes * tokens / 512))
    case = case._replace(title="A hotspot: every rank sends 90% of its data to rank 0")
    entrants = {DIRECT: None, NIMBLE: exact}
    hotspot = _act(console, job, case, entrants, transfers(job, case, entrants), passes=1)
    return document_of(job.topology, job.links.value, [layer, hotspot])


def _act(
    console: Console, job: Job, case: Case, entrants: Entrants, prepare: Prepare, passes: int
) -> dict[str, Any]:
    console.print(f"\n{case.title}", style="bold")
    measurements: dict[str, StepMeasurement] = {}
    results = {}
    for step, stage in enumerate(("warming up", "timing")):
        console.print(f" {stage}:", end="", style="dim")
        for name, measurement, outputs in take_turns(job, case, entrants, prepare, step):
            console.print(f" {name};", end="", style="dim")
            measurements[name], results[name] = measurement, outputs
        console.print()

    simulated = job.links is Links.SIMULATED  # the model predicts one pass, without the experts
    table = new_table("", "simulated time" if simulated else "time", "ratio", "results")
    for name, config in entrants.items():
        error = difference(job, results[name], results[DIRECT])
        if config and error > _ROUNDING * (config.mode == "dedup"):
            raise AssertionError(f"{name} differs from direct by {error:.1e}.")
        verdict = f"same to {error:.0e} (rounding)" if error else "identical"
        table.add_row(
            name,
            format_seconds(measurements[name].seconds * (passes if simulated else 1)),
            f"{measurements[DIRECT].seconds / measurements[name].seconds:.2f}x",
            verdict if config else "",
            style="bold green" if name == NIMBLE else None,
        )
    sent = {name: measurements[name].sent for name in (DIRECT, NIMBLE)}
    console.print("", draw_links(job.topology, sent, console.options.ascii_only), "", table)
    seconds = {name: measurements[name].seconds * (passes if simulated else 1) for name in entrants}
    return {
        "title": case.title,
        "busiest_rank_bytes": busiest_rank(case.workload(0)) * case.row_bytes,
        "over_direct": seconds[DIRECT] / seconds[NIMBLE],
        "entrants": {name: {"median_seconds": each} for name, each in seconds.items()},
        **snapshot_of_bytes(job.topology, sent, case, 1),
    }
