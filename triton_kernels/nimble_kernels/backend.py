"""Which implementation runs: Triton, numba or torch. Ranks may differ, since bits do not."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.compiler import HAS_TRITON, triton
from nimble_kernels.copy_segments import (
    GRAINS,
    SEGMENT,
    Segments,
    _copy_segments,
    copy_segments,
    copy_segments_reference,
)
from nimble_kernels.count_routes import count_routes, count_routes_reference
from nimble_kernels.host import counts as host_counts
from nimble_kernels.host import rows as host_rows
from nimble_kernels.pack_counts import pack_counts, pack_counts_reference
from nimble_kernels.reduce_rows import reduce_rows, reduce_rows_reference
from nimble_kernels.scatter_rows import Launch, scatter_rows, scatter_rows_reference
from nimble_kernels.weight_grads import weight_grads, weight_grads_reference

log = logging.getLogger("nimble_moe")


class Kernels(NamedTuple):
    copy_segments: Callable[..., None]
    count_routes: Callable[..., tuple[Tensor, Tensor]]
    pack_counts: Callable[..., tuple[Tensor, Tensor]]
    scatter_rows: Callable[..., Launch]
    reduce_rows: Callable[..., Launch]
    weight_grads: Callable[..., Tensor]


TRITON = Kernels(copy_segments, count_routes, pack_counts, scatter_rows, reduce_rows, weight_grads)
TORCH = Kernels(
    copy_segments_reference,
    count_routes_reference,
    pack_counts_reference,
    scatter_rows_reference,
    reduce_rows_reference,
    weight_grads_reference,
)
HOST = Kernels(
    host_rows.copy_segments,
    host_counts.count_routes,
    host_counts.pack_counts,
    host_rows.scatter_rows,
    host_rows.reduce_rows,
    weight_grads_reference,  # its dot products keep torch's order, and so stock's bits
)


@cache
def choose_kernels(setting: str, device: torch.device) -> Kernels:
    """The kernels for `setting` ("auto", "triton" or "torch"), with copy_segments compiled.

    If Triton cannot run here, "auto" warns and takes torch, and "triton" raises a RuntimeError.
    """
    interpreted = HAS_TRITON and not isinstance(_copy_segments, triton.JITFunction)
    can_run = interpreted or device.type == "cuda"
    if setting == "torch":
        return TORCH
    if not HAS_TRITON and (setting == "triton" or device.type == "cuda"):
        return _without_triton(
            "Triton is not installed. Install the one that fits your torch.", setting == "triton"
        )
    if setting == "auto" and not can_run:
        return HOST if device.type == "cpu" else TORCH
    if not can_run:
        raise RuntimeError(
            f"Triton cannot run on {device.type} tensors. Set TRITON_INTERPRET=1 before Python "
            "starts, or leave the kernels setting at 'auto'."
        )
    return TRITON if interpreted else try_triton(device, strict=setting == "triton")


def try_triton(device: torch.device, strict: bool) -> Kernels:
    """Launching is the one sure test: Triton needs a C compiler, Python's headers and a cache."""
    ensure_writable_cache()
    try:
        for grain in GRAINS:
            data = torch.zeros(2 * grain, dtype=torch.uint8, device=device)
            segment = np.array([(0, 0, 0, 0, grain, grain)], SEGMENT)
            copy_segments(data, data, data, Segments(segment, 1, device), 0)
    except Exception as error:
        problem = (
            f"Triton cannot build its kernels ({type(error).__name__}: {error}). "
            "Install a C compiler and Python's headers, or name the compiler in CC."
        )
        return _without_triton(problem, strict)
    return TRITON


def _without_triton(problem: str, strict: bool) -> Kernels:
    if strict:
        raise RuntimeError(problem)
    log.warning("nimble-moe: %s Until then, the slower torch path runs.", problem)
    return TORCH


def ensure_writable_cache() -> None:
    """On clusters the home folder is often read-only. Then cache in a temporary folder."""
    home = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"))
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        os.environ["TRITON_CACHE_DIR"] = spare = tempfile.mkdtemp(prefix="nimble-moe-triton-")
        atexit.register(shutil.rmtree, spare, ignore_errors=True)
        log.info("nimble-moe: %s is not writable, so Triton caches in %s.", folder, spare)
