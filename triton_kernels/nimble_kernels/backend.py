"""Chooses which implementation of the kernels runs: Triton, numba or the torch references.

The three move and sum rows with the same bits, so the ranks of a group need not choose the same
one. Only `weight_grads` differs between them, by rounding, and its result is local to a rank.
"""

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
    ALIGNMENTS,
    BYTE_SEGMENT,
    ByteSegments,
    _copy_segments,
    copy_segments,
    copy_segments_reference,
)
from nimble_kernels.count_routes import count_routes, count_routes_reference
from nimble_kernels.host import copy_segments as host_copy
from nimble_kernels.host import counts as host_counts
from nimble_kernels.host import lending as host_lending
from nimble_kernels.host import reduce_rows as host_reduce
from nimble_kernels.host import scatter_rows as host_scatter
from nimble_kernels.mark_tokens import mark_tokens, mark_tokens_reference
from nimble_kernels.pack_counts import pack_counts, pack_counts_reference
from nimble_kernels.reassign_choices import reassign_choices, reassign_choices_reference
from nimble_kernels.reduce_rows import reduce_rows, reduce_rows_reference
from nimble_kernels.row_map import Launch
from nimble_kernels.scatter_rows import scatter_rows, scatter_rows_reference
from nimble_kernels.weight_grads import weight_grads, weight_grads_reference

log = logging.getLogger("nimble_moe")


class Kernels(NamedTuple):
    """One implementation of all operations: `TRITON`, `HOST` (numba) or `TORCH`.

    Each operation's arguments are documented at its launcher, in the module of the same name.

    Attributes:
        copy_segments: Copies byte ranges, for the drop-in all-to-all.
        count_routes: Counts a rank's tokens by expert, GPU and node.
        pack_counts: Writes the records of the count gather.
        scatter_rows: Prepares the launches that copy rows towards the experts.
        reduce_rows: Prepares the launches that sum rows back into tokens.
        weight_grads: Computes the backward pass of weighting rows.
        mark_tokens: Writes a bitmap of each expert's tokens, if experts may be lent.
        reassign_choices: Gives the choices that a loan takes the id of its spare slot.
    """

    copy_segments: Callable[..., None]
    count_routes: Callable[..., tuple[Tensor, Tensor]]
    pack_counts: Callable[..., tuple[Tensor, Tensor]]
    scatter_rows: Callable[..., Launch]
    reduce_rows: Callable[..., Launch]
    weight_grads: Callable[..., Tensor]
    mark_tokens: Callable[..., Tensor] = mark_tokens_reference
    reassign_choices: Callable[..., Tensor] = reassign_choices_reference


TRITON = Kernels(
    copy_segments,
    count_routes,
    pack_counts,
    scatter_rows,
    reduce_rows,
    weight_grads,
    mark_tokens,
    reassign_choices,
)
TORCH = Kernels(
    copy_segments_reference,
    count_routes_reference,
    pack_counts_reference,
    scatter_rows_reference,
    reduce_rows_reference,
    weight_grads_reference,
    mark_tokens_reference,
    reassign_choices_reference,
)
HOST = Kernels(
    host_copy.copy_segments,
    host_counts.count_routes,
    host_counts.pack_counts,
    host_scatter.scatter_rows,
    host_reduce.reduce_rows,
    weight_grads_reference,  # it adds dot products in torch's order, which gives stock's bits
    host_lending.mark_tokens,
    host_lending.reassign_choices,
)


@cache
def choose_kernels(setting: str, device: torch.device) -> Kernels:
    """Choose the kernels for a device. On a GPU this compiles copy_segments, to test Triton.

    Args:
        setting: The value of `Config.kernels`: "auto", "triton" or "torch".
        device: The device of the tensors that the kernels will get.

    Returns:
        For "auto": `TRITON` on a CUDA device or under Triton's interpreter, `HOST` on a CPU, and
        `TORCH` elsewhere. If Triton is missing or cannot compile on a CUDA device, "auto" logs a
        warning and returns `TORCH`.

    Raises:
        RuntimeError: The setting is "triton", and Triton cannot run here.
    """
    if setting == "torch":
        return TORCH
    strict = setting == "triton"
    if not HAS_TRITON and (strict or device.type == "cuda"):
        problem = "Triton is not installed. Install the version that fits your torch."
        return _fall_back_to_torch(problem, strict)
    if HAS_TRITON and not isinstance(_copy_segments, triton.JITFunction):  # TRITON_INTERPRET=1
        return TRITON
    if device.type == "cuda":
        return try_triton(device, strict=strict)
    if setting == "auto":
        return HOST if device.type == "cpu" else TORCH
    raise RuntimeError(
        f"Triton cannot run on {device.type} tensors. Set TRITON_INTERPRET=1 before Python "
        "starts, or leave the kernels setting at 'auto'."
    )


def try_triton(device: torch.device, strict: bool) -> Kernels:
    """Launch every variant of copy_segments, to find out whether Triton works on this machine.

    A launch is the only sure test: Triton needs a C compiler, Python's headers and a cache folder.

    Args:
        device: The GPU to launch on.
        strict: Whether a failure raises instead of logging a warning.

    Returns:
        `TRITON` if the launches worked, and otherwise `TORCH`.

    Raises:
        RuntimeError: A launch failed and `strict` is set.
    """
    _ensure_writable_cache()
    try:
        for alignment in ALIGNMENTS:
            data = torch.zeros(2 * alignment, dtype=torch.uint8, device=device)
            first_half_to_second = np.array([(0, 0, 0, 0, alignment, alignment)], BYTE_SEGMENT)
            copy_segments(data, data, data, ByteSegments(first_half_to_second, 1, device), 0)
    except Exception as error:
        problem = (
            f"Triton cannot build its kernels ({type(error).__name__}: {error}). "
            "Install a C compiler and Python's headers, or name the compiler in CC."
        )
        return _fall_back_to_torch(problem, strict)
    return TRITON


def _fall_back_to_torch(problem: str, strict: bool) -> Kernels:
    """Warn of `problem` and return the references, or raise it if `strict`."""
    if strict:
        raise RuntimeError(problem)
    log.warning("nimble-moe: %s Until then, the slower torch path runs.", problem)
    return TORCH


def _ensure_writable_cache() -> None:
    """Give Triton a temporary cache folder if the usual one is read-only, as on many clusters."""
    home = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"))
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        temporary = tempfile.mkdtemp(prefix="nimble-moe-triton-")
        os.environ["TRITON_CACHE_DIR"] = temporary
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        log.info("nimble-moe: %s is not writable, so Triton caches in %s.", folder, temporary)
