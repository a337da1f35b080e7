"""A CSV's text as rows of cells, and its cells as numbers."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from nimble_moe.errors import NimbleError, quoted
from nimble_moe.topology.text import split_launcher_prefixes
from nimble_moe.workloads.limits import MOST_TRAFFIC

MOST_CSV_BYTES = 1 << 27  # numpy.savetxt writes 105 MB for the largest group
MOST_LINES = 1 << 16
MOST_LINE_LENGTH = 1 << 17
MOST_SIDE = 2048 + 64  # rows or columns: the largest group, with its titles and labels

_LONGEST_PREFIX = 256  # a host's name
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_OWN_PREFIX = re.compile(r"^ *([\w.-]+:) +(?=[^\s,;|]|[,;|]\S)")  # "3: ", before rank 3's row
_NUMBER = re.compile(r"[-+]?\.?\d[\d.,'_\s]*(?:[eE][-+]?\d+)?(?: ?[a-zA-Z/%]{1,4})?")
_PLAIN = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'_\s])(?:\d{2,3}\2)*\d{3})((?!\2)[.,]\d*)?")
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]
    numbers: int  # of those cells; none in a comment
    task: str  # that printed it, under a launcher


def read_rows(raw: bytes) -> tuple[list[Row], str]:
    """The rows that hold anything, and the separator."""
    tasks, lines = zip(*_without_prefixes(_lines(raw)), strict=True)
    filled = [line for line in lines if line.strip(" \t;|,")]
    middle = filled[max(len(filled) // 2 - 4, 0) :][:9]
    separator = max("\t;|, ", key=partial(_share_of_numbers, middle))
    rows: list[Row] = []
    for line, cells in _split(lines, separator):
        if not any(cells):
            continue
        if len(cells) > MOST_SIDE or len(rows) == MOST_SIDE:
            raise NimbleError(
                f"By line {line} it has over {MOST_SIDE:,} rows or columns, which is more than "
                "any group has ranks. Give one square table, with a row for each sender."
            )
        is_comment = cells[0].startswith("#")  # numpy.savetxt writes its header as one
        if is_comment:
            first = cells[0].lstrip("# ")
            cells = [first, *cells[1:]] if first or separator != " " else cells[1:]
        numbers = 0 if is_comment else sum(map(is_number, cells))
        rows.append(Row(line, cells, numbers, tasks[line - 1]))
    return rows, separator


def _lines(raw: bytes) -> list[str]:
    if len(raw) > MOST_CSV_BYTES:
        raise NimbleError(f"It is over a CSV's limit of {MOST_CSV_BYTES >> 20} MiB. Use npy.")
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), "replace")
    lines = list(islice(iter(partial(text.readline, MOST_LINE_LENGTH), ""), MOST_LINES + 1))
    if len(lines) > MOST_LINES or any(len(line) == MOST_LINE_LENGTH for line in lines):
        raise NimbleError(
            f"It has over {MOST_LINES:,} lines, or a line of {MOST_LINE_LENGTH:,} characters. "
            "Give one square table of bytes, with a row for each sender."
        )
    return [_COLOUR.sub("", line).rstrip("\n\x1a") for line in lines] or [""]


def _without_prefixes(whole: list[str]) -> list[tuple[str, str]]:
    """Each line's task and text. Tasks that printed the same as an earlier one are left blank."""
    starts = split_launcher_prefixes([line[:_LONGEST_PREFIX] for line in whole])
    lines = [
        (task, start + line[_LONGEST_PREFIX:])
        for (task, start), line in zip(starts, whole, strict=True)
    ]
    printed: dict[str, list[str]] = {}
    for task, line in lines:
        printed.setdefault(task, []).append(line)
    kept = set({tuple(own): task for task, own in reversed(printed.items())}.values())
    return [(task, line if task in kept else "") for task, line in lines]


def _split(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    def prepared(line: str) -> str:
        line = line.strip(" ")
        if line.startswith("[") and line.rstrip(",").endswith("]"):  # as Python prints a matrix
            line = line.strip("[], ")
        return _OWN_PREFIX.sub(rf"\1{separator}", line, count=1).rstrip(f"{separator} ") + "\n"

    reader = csv.reader(map(prepared, lines), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, list(map(str.strip, cells))
    except csv.Error as error:
        raise NimbleError(
            f"Line {reader.line_num} cannot be read ({error}). Close every quotation mark."
        ) from None


def _share_of_numbers(lines: list[str], separator: str) -> float:
    """Of the cells that this separator would give. csv.Sniffer is misled by titles."""
    rows = [cells for line in lines for _, cells in _split([line], separator)]
    numbers = sum(
        is_number(cell) and not cell.startswith("00")  # part of 2,000,000
        for cells in rows
        for cell in cells
        if len(cells) > 1
    )
    return numbers / max(sum(bool(cell) for cells in rows for cell in cells), 1)


def is_number(cell: str) -> bool:
    """Whether it is meant as one, even if with a sign or a unit that is then refused."""
    return cell.isdecimal() or _NUMBER.fullmatch(cell) is not None


def meanings_of_marks(cells: Iterable[str], separator: str) -> dict[str, str]:
    """What to put for the point in 1.500 and the comma in 1,500, where other cells show it."""
    seen: dict[str, set[str]] = {".": set(), ",": set()}
    for cell in cells:
        if ("." in cell or "," in cell) and not _TWO_WAYS.fullmatch(cell):
            grouped = _GROUPED.fullmatch(cell)
            for mark, meanings in seen.items():
                if mark in cell:
                    meanings.add("" if grouped and grouped[2] == mark else ".")
    if separator == "," and not seen[","]:  # those who write 1,5 separate cells with semicolons
        seen[","].add("")
    return {mark: meanings.pop() for mark, meanings in seen.items() if len(meanings) == 1}


def to_bytes(cell: str, line: int, marks: dict[str, str]) -> int:
    """The cell's number. `marks` are those of `meanings_of_marks`."""
    if cell.isdecimal():
        text = cell
    elif two_ways := _TWO_WAYS.fullmatch(cell):
        if two_ways[1] not in marks:
            raise NimbleError(
                f"Line {line} has {quoted(cell)}, which reads two ways: the mark may set off "
                "thousands or decimals. Write plain digits."
            )
        text = cell.replace(two_ways[1], marks[two_ways[1]])
    elif grouped := _GROUPED.fullmatch(cell):
        text = grouped[1].replace(grouped[2], "") + (grouped[3] or "").replace(",", ".")
    else:
        text = cell.replace(",", ".")
    value = float(text) if _PLAIN.fullmatch(text) else -1.0
    if not 0 <= value <= MOST_TRAFFIC or value % 1:
        raise NimbleError(
            f"Line {line} has {quoted(cell)}. Write a whole number of bytes from 0 to 64 TiB, "
            "with no unit."
        )
    return int(value)
