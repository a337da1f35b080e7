"""Runs and times the rounds that probe links. health/probes.py decides which pairs to probe."""

from typing import NamedTuple

import torch

from nimble_moe.health.probes import Probe
from nimble_moe.telemetry.timestamps import Timestamp
from nimble_moe.telemetry.totals import totals
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.streams import CommEvent

_HEAD_START_CYCLES = 1_000_000  # of the GPU's clock, for each probe: over half a millisecond


class Span(NamedTuple):
    """The start and the end of one probe on this rank."""

    began: Timestamp
    ended: Timestamp


def run_probes(transport: Transport, probes: list[Probe], device: torch.device) -> list[Span]:
    """Run probes one after another. Collective, and it does not sync with the host.

    Barriers separate the probes, so that a probe's time includes neither the wait for a late peer
    nor other traffic of this group.

    Args:
        transport: The group.
        probes: At least one probe. The list must be the same on all ranks.
        device: Where the probes' buffers are allocated.

    Returns:
        The span of each probe. Read it only after its timestamps have passed.
    """
    buffer_bytes = max(transport.size, *(size for probe in probes for size in probe.bytes))
    one_byte_each = [1] * transport.size
    interrupted = transport.current_call
    transport.current_call = "a probe of the links"
    totals.probe_rounds += len(probes)
    spans = []
    event = CommEvent(device)
    with event.issue():
        sent, received = torch.zeros(2, buffer_bytes, dtype=torch.uint8, device=device)

        def exchange(splits: list[int], part: str, sparse: bool = False) -> None:
            size = sum(splits)
            transport.exchange(
                received[:size], sent[:size], splits, splits, part=part, sparse=sparse
            )

        if device.type == "cuda":  # let the host get ahead, so that its launches are not timed
            torch.cuda._sleep(_HEAD_START_CYCLES * len(probes))
        for i, probe in enumerate(probes):
            part = f"round {i + 1} of {len(probes)}"
            splits = _splits_of(probe, transport.rank, transport.size)
            exchange(one_byte_each, part)  # a barrier
            began = Timestamp(device)
            exchange(splits, part, sparse=True)
            spans.append(Span(began, Timestamp(device)))
        exchange(one_byte_each, part)  # so that the next exchange cannot overlap the last probe
    event.wait()
    transport.current_call = interrupted
    return spans


def _splits_of(probe: Probe, rank: int, num_ranks: int) -> list[int]:
    """Return the bytes that `rank` sends to each rank in the probe, and also receives from it."""
    splits = [0] * num_ranks
    for (first, second), size in zip(probe.pairs, probe.bytes, strict=True):
        if rank in (first, second):
            splits[second if rank == first else first] = size
    return splits
