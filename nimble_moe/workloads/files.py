"""Reads a user's traffic file: a matrix of bytes as CSV, npy or npz, or expert ids as npz.

Sizes are checked before anything is decompressed or allocated, so that a wrong or damaged file
gives an error and does not exhaust memory. docs/traffic-files.md describes the formats.
"""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from nimble_moe.errors import NimbleError, quoted, shorten
from nimble_moe.workloads.csv_matrix import read_matrix
from nimble_moe.workloads.limits import (
    MAX_ELEMENTS,
    MAX_EXPERTS,
    MAX_FILE_BYTES,
    MAX_PAIR_BYTES,
    read_at_most,
)
from nimble_moe.workloads.routing import Routing

_MAX_NPZ_ARRAYS = 1024
_MAX_STEPS_TIMES_RANKS = 1 << 20
_ZIP_MAGIC = (b"PK\3\4", b"PK\5\6")  # the start of an archive with files, and of an empty one
_ZIP_DIRECTORY_ENTRY = b"PK\1\2"


class _RoutingArrays(NamedTuple):
    """The contents of an npz of routing, not yet checked."""

    expert_ids: np.ndarray
    num_experts: np.ndarray


def read_file(path: Path) -> bytes:
    """Read a workload's file or pipe.

    Raises:
        NimbleError: If it is unreadable, or over the limit.
    """
    with _name_in_errors(path):
        remedy = "Give a model's config.json and not its weights, or save fewer steps of traffic."
        return read_at_most(path, MAX_FILE_BYTES, remedy)


def read_steps(
    path: Path, ranks: int, raw: bytes | None = None
) -> list[np.ndarray] | list[Routing]:
    """Read a traffic file. Its format is detected from its contents, not from its name.

    Args:
        path: A CSV, npy or npz file, or a pipe.
        ranks: The number of GPUs in the topology that will carry the traffic.
        raw: The file's bytes, if `read_file` has already read them.

    Returns:
        For each step, either int64 bytes [ranks, ranks] with a row for each sender, or a Routing
        whose tokens are divided among the ranks in order.

    Raises:
        NimbleError: If the file is unreadable, invalid, over a limit or does not fit `ranks`.
    """
    raw = read_file(path) if raw is None else raw
    with _name_in_errors(path):
        contents = _load(raw, ranks)
        if isinstance(contents, _RoutingArrays):
            return _to_routings(contents, ranks)
        return _to_matrices(contents, ranks)


@contextmanager
def _name_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except NimbleError as error:
        raise NimbleError(f"Workload {quoted(str(path))}: {error}") from None
    except OSError as error:
        raise NimbleError(
            f"Workload {quoted(str(path))} cannot be read: {error.strerror}."
        ) from None


def _load(raw: bytes, ranks: int) -> np.ndarray | _RoutingArrays:
    if not raw.startswith((npy.MAGIC_PREFIX, *_ZIP_MAGIC)):
        return read_matrix(raw, ranks)
    with _report_damage():
        return _read_npz(raw) if raw.startswith(_ZIP_MAGIC) else _read_npy(io.BytesIO(raw))


@contextmanager
def _report_damage() -> Iterator[None]:
    """Turn the many kinds of error that zipfile, zlib and NumPy raise into one NimbleError."""
    try:
        yield
    except (NimbleError, MemoryError):
        raise
    except Exception as error:
        cause = shorten(str(error) or "it ends early")
        raise NimbleError(
            f"The file is damaged and cannot be read ({cause}). Copy it again, or save it again "
            "with NumPy."
        ) from None


def _read_npz(raw: bytes) -> np.ndarray | _RoutingArrays:
    if raw.count(_ZIP_DIRECTORY_ENTRY) > _MAX_NPZ_ARRAYS:  # zipfile would parse every entry
        raise NimbleError(
            f"The file holds over {_MAX_NPZ_ARRAYS:,} arrays. Stack them into one array "
            "[steps, senders, receivers]."
        )
    archive = zipfile.ZipFile(io.BytesIO(raw))
    members = {
        member.filename.removesuffix(".npy"): member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    }
    # NumPy uses only these two methods. With bzip2 or LZMA, one read can inflate without bound.
    methods = {member.compress_type for member in members.values()}
    if not members or methods - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise NimbleError(
            "The file is a zip archive, but not an npz from NumPy. Save a spreadsheet as CSV, and "
            "a tensor with numpy.save."
        )
    if sum(member.file_size for member in members.values()) > MAX_FILE_BYTES:
        raise NimbleError(
            f"The file unpacks to over the limit of {MAX_FILE_BYTES >> 20} MiB. Save fewer steps."
        )
    if {"expert_ids", "num_experts"} <= members.keys():
        return _RoutingArrays(
            expert_ids=_read_npy(archive.open(members["expert_ids"])),
            num_experts=_read_npy(archive.open(members["num_experts"])),
        )
    if len(members) != 1 or "expert_ids" in members:
        raise NimbleError(
            f"The file holds the arrays {quoted(list(members))}. Save either one array of bytes, "
            "or expert_ids and num_experts."
        )
    (member,) = members.values()
    return _read_npy(archive.open(member))


def _read_npy(file: IO[bytes]) -> np.ndarray:
    """Read one array. The header is checked first, since NumPy allocates whatever it claims."""
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.kind not in "iuf":
        raise NimbleError(
            f"An array of dtype {shorten(str(dtype))} cannot be read. Save whole numbers, with an "
            "integer or a float dtype."
        )
    num_elements = math.prod(shape)
    if num_elements > MAX_ELEMENTS or num_elements * dtype.itemsize > MAX_FILE_BYTES:
        raise NimbleError(
            f"An array of shape {quoted(shape)} is over the limit of {MAX_ELEMENTS:,} numbers "
            f"or {MAX_FILE_BYTES >> 20} MiB. Save fewer steps."
        )
    file.seek(0)
    array = npy.read_array(file)
    if file.read(1):  # reading to the end also makes zipfile check the CRC
        raise NimbleError(
            "The file has more data after its array, as after a second numpy.save. Stack the steps "
            "into one array [steps, senders, receivers], and save that once."
        )
    return array


def _to_routings(arrays: _RoutingArrays, ranks: int) -> list[Routing]:
    """Check the expert ids, and divide each step's tokens among `ranks` ranks."""
    ids, given = arrays
    if ids.ndim not in (3, 4) or ids.dtype.kind not in "iu" or not ids.size:
        raise NimbleError(
            "expert_ids must be integers [steps, ranks, tokens, k] and not empty, but it has shape "
            f"{quoted(ids.shape)} and dtype {ids.dtype}."
        )
    if given.size != 1 or not 0 < given.item() <= MAX_EXPERTS or given % 1:
        raise NimbleError(
            f"num_experts is {shorten(str(given))}. It must be one whole number from 1 to "
            f"{MAX_EXPERTS:,}."
        )
    num_experts = int(given.item())
    if ids.min() < -1 or ids.max() >= num_experts:
        raise NimbleError(f"expert_ids must be from 0 to {num_experts - 1}, or -1 for no expert.")
    if num_experts % ranks:
        raise NimbleError(
            f"The topology's {ranks} ranks cannot share the file's {num_experts} experts equally. "
            f"Choose a topology whose number of GPUs divides {num_experts}."
        )
    ranks_in_file, tokens_per_rank, top_k = ids.shape[-3:]
    steps = ids.reshape(-1, ranks_in_file * tokens_per_rank, top_k)
    _check_step_count(len(steps), ranks)
    return [Routing(num_experts, np.array_split(step, ranks)) for step in steps.astype(np.int64)]


def _to_matrices(array: np.ndarray, ranks: int) -> list[np.ndarray]:
    """Check an array of bytes, and return an int64 matrix for each step."""
    if array.ndim not in (2, 3) or array.shape[-2:] != (ranks, ranks) or not array.size:
        raise NimbleError(
            f"The traffic has shape {array.shape}, but a topology of {ranks} GPUs needs "
            f"({ranks}, {ranks}). Choose a topology with one GPU for each row, such as h100:4 for "
            "four nodes of 8."
        )
    steps = array.reshape(-1, ranks, ranks)
    _check_step_count(len(steps), ranks)
    if float(steps.min()) >= 0 and float(steps.max()) <= MAX_PAIR_BYTES:  # NaN fails this
        integers = steps.astype(np.int64, order="C")
        if (integers == steps).all():
            return list(integers)
    raise NimbleError("The array must hold whole numbers of bytes, from 0 to 64 TiB.")


def _check_step_count(num_steps: int, ranks: int) -> None:
    if num_steps * ranks > _MAX_STEPS_TIMES_RANKS:
        raise NimbleError(
            f"The file has {num_steps:,} steps, but a workload for {ranks} ranks may have "
            f"{_MAX_STEPS_TIMES_RANKS // ranks:,} at most. Save fewer steps."
        )
