"""Workloads that users bring: a matrix of bytes in CSV or NumPy form, or recorded routing."""

import csv
import json
import re
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np

from nimble_moe.errors import NimbleError
from nimble_moe.workloads.routing import Routing

MOST_BYTES = 1 << 28
_MOST_TRAFFIC = 1 << 46  # bytes a pair, so that a thousand of them still add up exactly
_NUMBER = re.compile(r"\+?\d+(\.\d*)?([eE][+-]?\d{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")


def read_steps(path: Path, ranks: int) -> list[np.ndarray] | list[Routing]:
    """Each step's bytes [sources, destinations], or its routing."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise NimbleError("It is over 256 MiB. Keep fewer steps.")
        with path.open("rb") as file:
            is_numpy = file.read(6).startswith((b"\x93NUMPY", b"PK"))
        return _from_numpy(path, ranks) if is_numpy else _matrices(_from_csv(path), ranks)
    except NimbleError as error:
        raise NimbleError(f"Workload {str(path)!r}: {error}") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, csv.Error) as error:
        raise NimbleError(f"Workload {str(path)!r} cannot be read: {error}.") from None


def _from_numpy(path: Path, ranks: int) -> list[np.ndarray] | list[Routing]:
    if not zipfile.is_zipfile(path):
        return _matrices(np.load(path, mmap_mode="r"), ranks)  # a header cannot claim more memory
    with np.load(path) as arrays:
        if sum(member.file_size for member in arrays.zip.infolist()) > MOST_BYTES:
            raise NimbleError("It unpacks to over 256 MiB. Keep fewer steps.")
        if {"expert_ids", "num_experts"} <= set(arrays):
            return _routings(arrays["expert_ids"], int(arrays["num_experts"].item()), ranks)
        if len(arrays) != 1:
            raise NimbleError("Save one matrix in it, or expert_ids and num_experts.")
        return _matrices(np.asarray(arrays[arrays.files[0]]), ranks)


def _routings(ids: np.ndarray, experts: int, ranks: int) -> list[Routing]:
    if ids.ndim not in (3, 4) or ids.dtype.kind not in "iu" or not ids.size:
        raise NimbleError("expert_ids must be integers [steps, ranks, tokens, k].")
    if ids.min() < -1 or ids.max() >= experts:
        raise NimbleError(f"expert_ids must be from 0 to {experts - 1}, or -1 for no expert.")
    if experts % ranks:
        raise NimbleError(f"{ranks} ranks cannot share its {experts} experts. Use another size.")
    steps = ids.reshape(-1, ids.shape[-3] * ids.shape[-2], ids.shape[-1]).astype(np.int64)
    return [Routing(experts, np.array_split(tokens, ranks)) for tokens in steps]


def _matrices(array: np.ndarray, ranks: int) -> list[np.ndarray]:
    if array.ndim not in (2, 3) or array.shape[-2:] != (ranks, ranks) or not array.size:
        raise NimbleError(
            f"Its shape is {array.shape}, and a topology of {ranks} GPUs needs ({ranks}, {ranks}). "
            "Choose another, such as h100:4 for four nodes."
        )
    numeric = array.dtype.kind in "iuf"
    if not (numeric and ((array >= 0) & (array <= _MOST_TRAFFIC) & (array % 1 == 0)).all()):
        raise NimbleError("It must hold whole numbers of bytes, from 0 to 64 TiB.")
    return list(np.array(array, np.int64).reshape(-1, ranks, ranks))


def _from_csv(path: Path) -> np.ndarray:
    """Titles above the matrix, and names of its rows and columns, are passed over."""
    raw = path.read_bytes()
    lines = raw.decode(json.detect_encoding(raw), "replace").splitlines()
    marks = "".join(lines[len(lines) // 2 :])
    delimiter = next((mark for mark in "\t;|," if mark in marks), " ")
    lines = [" ".join(line.split()) for line in lines] if delimiter == " " else lines
    table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = dict(enumerate(map(_trimmed, table), 1))
    rows = {line: cells for line, cells in rows.items() if cells and cells[0][:1] not in ("#", "`")}
    # The matrix begins at the first row that ends in a number.
    numeric = (line for line, cells in rows.items() if _is_number(cells[-1]) and len(cells) > 1)
    if (first := next(numeric, None)) is None:
        raise NimbleError("It holds no matrix. Give a row of byte counts for each sender.")
    rows = {line: cells for line, cells in rows.items() if line >= first}
    filled = sorted({i for cells in rows.values() for i, cell in enumerate(cells) if cell})
    rows = {line: [cells[i] for i in filled if i < len(cells)] for line, cells in rows.items()}
    count = len(rows[first])
    if rows[first][1 - count :] == [str(i) for i in range(count - 1)] and len(rows) == count:
        numbered = [cells[0] for cells in rows.values()][1:] == rows[first][1:]
        rows = dict(list(rows.items())[numbered or not _is_number(rows[first][0]) :])
    elif rows[first] == [str(i) for i in range(count)] and len(rows) == count + 1:
        del rows[first]
    labelled = all(len(cells) == len(rows) + 1 for cells in rows.values()) and all(
        not _is_number(cells[0]) or cells[0] == str(i) for i, cells in enumerate(rows.values())
    )
    for line, cells in rows.items():
        if len(cells) - labelled != len(rows):
            raise NimbleError(
                f"Line {line} has {len(cells)} values, and there are {len(rows)} rows. Give one "
                "row for each sender and one column for each receiver, without totals."
            )
    return np.array(
        [[_bytes(cell, line) for cell in cells[labelled:]] for line, cells in rows.items()]
    )


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_number(cell: str) -> bool:
    return bool(re.match(r"[-+]?\d", cell))


def _bytes(cell: str, line: int) -> int:
    if _GROUPED.fullmatch(cell):
        raise NimbleError(f"Line {line} has {cell!r}, which reads two ways. Write plain digits.")
    if not _NUMBER.fullmatch(cell) or not (value := Decimal(cell)) <= _MOST_TRAFFIC or value % 1:
        raise NimbleError(f"Line {line} has {cell!r}. Write a whole number of bytes, with no unit.")
    return int(value)
