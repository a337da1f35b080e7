"""Workloads that users bring: a matrix of bytes in CSV or NumPy form, or recorded routing."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from nimble_moe.errors import NimbleError, quoted, shorten
from nimble_moe.workloads.csv_matrix import read_matrix
from nimble_moe.workloads.limits import (
    MOST_BYTES,
    MOST_EXPERTS,
    MOST_NUMBERS,
    MOST_TRAFFIC,
    read_at_most,
)
from nimble_moe.workloads.routing import Routing

_MOST_ARRAYS = 1024  # in an npz
_MOST_RANK_STEPS = 1 << 20  # steps times ranks


def read_steps(path: Path, ranks: int) -> list[np.ndarray] | list[Routing]:
    """Read a traffic file, whose form is told from its contents.

    Args:
        path: A CSV, npy or npz file.
        ranks: The GPUs of the topology that will carry the traffic.

    Returns:
        Each step's bytes [sources, destinations], or its routing.
    """
    try:
        contents = _load(path, ranks)
        return _routings(*contents, ranks) if len(contents) == 2 else _matrices(contents[0], ranks)
    except NimbleError as error:
        raise NimbleError(f"Workload {quoted(str(path))}: {error}") from None
    except OSError as error:
        raise NimbleError(
            f"Workload {quoted(str(path))} cannot be read: {error.strerror}."
        ) from None


def _load(path: Path, ranks: int) -> tuple[np.ndarray] | tuple[np.ndarray, np.ndarray]:
    """The bytes between ranks, or expert_ids and num_experts."""
    raw = read_at_most(path, MOST_BYTES)
    if not raw.startswith((npy.MAGIC_PREFIX, b"PK\3\4", b"PK\5\6")):
        return (read_matrix(raw, ranks),)
    with _naming_damage():
        return _from_npz(raw) if raw.startswith(b"PK") else (_from_npy(io.BytesIO(raw)),)


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (NimbleError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser raise a dozen kinds
        raise NimbleError(
            f"It is damaged and cannot be read ({shorten(str(error) or 'it ends early')}). Copy "
            "it again, or save it again with NumPy."
        ) from None


def _from_npz(raw: bytes) -> tuple[np.ndarray] | tuple[np.ndarray, np.ndarray]:
    if raw.count(b"PK\1\2") > _MOST_ARRAYS:  # entries of the directory, which zipfile reads whole
        raise NimbleError(
            f"It holds over {_MOST_ARRAYS:,} arrays. Stack them as [steps, senders, receivers]."
        )
    archive = zipfile.ZipFile(io.BytesIO(raw))
    members = {
        member.filename.removesuffix(".npy"): member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    }
    # zipfile puts no bound on what one read of bzip2 or LZMA inflates to.
    methods = {member.compress_type for member in members.values()}
    if not members or methods - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise NimbleError(
            "It is a zip archive, but not one of NumPy's. Save a spreadsheet as CSV, and a tensor "
            "with numpy.save."
        )
    if sum(member.file_size for member in members.values()) > MOST_BYTES:
        raise NimbleError(f"It unpacks to over {MOST_BYTES >> 20} MiB. Keep fewer steps.")
    if {"expert_ids", "num_experts"} <= members.keys():
        ids, experts = (archive.open(members[name]) for name in ("expert_ids", "num_experts"))
        return _from_npy(ids), _from_npy(experts)
    if len(members) != 1 or "expert_ids" in members:
        raise NimbleError(
            f"It holds {quoted(list(members))}. Save one matrix in it, or expert_ids and "
            "num_experts."
        )
    (member,) = members.values()
    return (_from_npy(archive.open(member)),)


def _from_npy(file: IO[bytes]) -> np.ndarray:
    """The header is checked first, since NumPy allocates whatever it claims."""
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.kind not in "iuf":
        raise NimbleError(
            f"Its dtype is {shorten(str(dtype))}, which cannot be read. Save whole numbers, "
            "with an integer or a float dtype."
        )
    if (count := math.prod(shape)) > MOST_NUMBERS or count * dtype.itemsize > MOST_BYTES:
        raise NimbleError(
            f"An array of shape {quoted(shape)} is over the limit of {MOST_NUMBERS:,} numbers "
            f"or {MOST_BYTES >> 20} MiB. Keep fewer steps."
        )
    file.seek(0)
    array = npy.read_array(file)
    if file.read(1):  # which also makes zipfile check its CRC
        raise NimbleError(
            "More data follow its array, as after a second numpy.save. Stack the steps as "
            "[steps, senders, receivers], and save them once."
        )
    return array


def _routings(ids: np.ndarray, num_experts: np.ndarray, ranks: int) -> list[Routing]:
    if ids.ndim not in (3, 4) or ids.dtype.kind not in "iu" or not ids.size:
        raise NimbleError("expert_ids must be integers [steps, ranks, tokens, k].")
    if num_experts.size != 1 or not 0 < num_experts.item() <= MOST_EXPERTS or num_experts % 1:
        raise NimbleError(
            f"num_experts is {shorten(str(num_experts))}. It must be one whole number from 1 to "
            f"{MOST_EXPERTS:,}."
        )
    experts = int(num_experts.item())
    if ids.min() < -1 or ids.max() >= experts:
        raise NimbleError(f"expert_ids must be from 0 to {experts - 1}, or -1 for no expert.")
    if experts % ranks:
        raise NimbleError(f"{ranks} ranks cannot share its {experts} experts. Use another size.")
    steps = ids.reshape(-1, ids.shape[-3] * ids.shape[-2], ids.shape[-1])
    _check_steps(len(steps), ranks)
    return [Routing(experts, np.array_split(tokens, ranks)) for tokens in steps.astype(np.int64)]


def _matrices(array: np.ndarray, ranks: int) -> list[np.ndarray]:
    if array.ndim not in (2, 3) or array.shape[-2:] != (ranks, ranks) or not array.size:
        raise NimbleError(
            f"Its shape is {array.shape}, and a topology of {ranks} GPUs needs ({ranks}, {ranks}). "
            "Choose another, such as h100:4 for four nodes."
        )
    steps = array.reshape(-1, ranks, ranks)
    _check_steps(len(steps), ranks)
    in_range = float(steps.min()) >= 0 and float(steps.max()) <= MOST_TRAFFIC  # NaN is not
    if not in_range or ((whole := steps.astype(np.int64, order="C")) != steps).any():
        raise NimbleError("It must hold whole numbers of bytes, from 0 to 64 TiB.")
    return list(whole)


def _check_steps(steps: int, ranks: int) -> None:
    if steps * ranks > _MOST_RANK_STEPS:
        raise NimbleError(
            f"It has {steps:,} steps, and {ranks} ranks may have {_MOST_RANK_STEPS // ranks:,}. "
            "Keep fewer steps."
        )
