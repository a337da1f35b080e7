"""Slows a NIC in the middle of a recorded job, repairs it, and checks the report's timeline.

    nimble-moe testbed -- python -m benchmarks.fault_timeline /tmp/timeline

It leaves the recording, report.html and timeline.png in that folder. The last is the picture in
docs/dashboards.md.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

from nimble_moe import Config, Dispatcher
from nimble_moe.bench.testbed import Fault, inject
from nimble_moe.cli import main as run_command
from nimble_moe.report.timeline import build_timeline, describe_timeline
from nimble_moe.telemetry.recorder import close_all
from nimble_moe.workloads.recording import read_recording
from nimble_moe.workloads.routing import granite

NIC = "node1.nic2"
FAILS_AT, REPAIRED_AT, NUM_CALLS = 16, 41, 70
FAULTS = {FAILS_AT: Fault(NIC, rate=0.25), REPAIRED_AT: Fault(NIC)}
TOKENS, HIDDEN, EXPERTS, TOP_K, NUM_LAYERS = 1024, 1024, 32, 8, 2


def run_job(folder: Path) -> None:
    """Dispatch and combine Granite's routing, while rank 0 injects the faults."""
    rank, config = dist.get_rank(), Config(record=folder)
    layers = [Dispatcher(EXPERTS, None, config, f"layer{i}") for i in range(NUM_LAYERS)]
    tokens, weights = torch.randn(TOKENS, HIDDEN).bfloat16(), torch.rand(TOKENS, TOP_K)
    for step in range(NUM_CALLS):
        if rank == 0 and step + 1 in FAULTS:
            inject(FAULTS[step + 1])
        routing = granite(step, [TOKENS] * dist.get_world_size())
        layer = layers[step % NUM_LAYERS]
        routed = layer.dispatch(tokens, torch.from_numpy(routing.expert_ids[rank]), weights)
        layer.combine(routed.tokens, routed)
    close_all()


def check_report(folder: Path) -> None:
    """Write the page and its picture, and fail unless the timeline dates the fault."""
    from nimble_moe.report.timeline_chart import draw_timeline  # only rank 0 needs matplotlib

    assert run_command(["report", str(folder), "-o", str(folder / "report.html")]) == 0
    timeline = build_timeline(read_recording(folder))
    print(f"{NIC} was slowed at call {FAILS_AT}, and repaired at call {REPAIRED_AT}.")
    print(*describe_timeline(timeline), sep="\n")
    (link,) = timeline.links
    draw_timeline(timeline).savefig(folder / "timeline.png", metadata={"Software": None})
    ((went_bad, _, recovered),) = link.periods
    assert link.name.startswith(NIC) and abs(went_bad + 1 - FAILS_AT) <= 2
    assert REPAIRED_AT <= recovered + 1 <= NUM_CALLS


def main() -> None:
    """Run the job on every rank, and make the report on rank 0."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="a new folder for the results")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists. Name a new folder.")
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    run_job(folder)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        check_report(folder)


if __name__ == "__main__":
    main()
