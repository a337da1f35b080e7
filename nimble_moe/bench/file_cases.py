"""Benchmark cases that replay a user's file: a recording, a traffic matrix, or saved routing."""

import math
from pathlib import Path

import numpy as np

from nimble_moe.bench.case import TRANSFER_ROW_BYTES, Call, Case, Size
from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology
from nimble_moe.workloads.files import read_steps
from nimble_moe.workloads.recording import is_recording, read_recording
from nimble_moe.workloads.routing import Routing

_MIN_ROW_BYTES = 4  # an all-to-all is benchmarked with float32 values


def load_case(path: Path, topology: Topology, size: Size, raw: bytes | None = None) -> Case:
    """Read a file as a case. Saved routing has no row size, so it takes that from `size`."""
    if is_recording(path):
        return _load_recording(path, topology)
    steps: list = read_steps(path, topology.ranks, raw)
    row_bytes = 2 * size.hidden
    if not isinstance(steps[0], Routing):
        rows, row_bytes = _bytes_as_rows(np.stack(steps))
        steps = list(rows)
    return Case(path.name, row_bytes, lambda step: steps[step % len(steps)], len(steps))


def _load_recording(path: Path, topology: Topology) -> Case:
    """Replay every call of a recording, each with the kind and the shape that it had."""
    recording = read_recording(path)
    if recording.topology.ranks != topology.ranks:
        raise NimbleError(
            f"{path} was recorded on {recording.topology.ranks} ranks, but the topology has "
            f"{topology.ranks}. Give --topology one with {recording.topology.ranks} ranks, or "
            f"scale the recording with `simulate --ep {topology.ranks}`."
        )

    def call(step: int) -> Call:
        recorded = recording[step % len(recording)]
        if isinstance(recorded.workload, Routing):
            return Call(recorded.workload, recorded.row_bytes)
        return _bytes_as_rows(recorded.workload)

    return Case(
        title=f"the recording {recording.folder.name}",
        row_bytes=call(0).row_bytes,
        workload=lambda step: call(step).workload,
        num_file_steps=len(recording),
        layer_name=lambda step: recording[step % len(recording)].layer,
        recorded_call=call,
    )


def _bytes_as_rows(traffic: np.ndarray) -> Call:
    """Express byte counts in the widest rows that divide them all, or else round up to floats."""
    set_bits = int(np.bitwise_or.reduce(traffic, axis=None))
    row_bytes = max(math.gcd(TRANSFER_ROW_BYTES, set_bits), _MIN_ROW_BYTES)
    return Call(-(-traffic // row_bytes), row_bytes)
