"""Splits the bytes of a CSV into rows and cells.

This detects the encoding and the separator, and removes colour codes and launcher prefixes.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from nimble_moe.errors import NimbleError
from nimble_moe.topology.launcher_prefixes import TaskLine, split_launcher_prefixes
from nimble_moe.workloads.csv_numbers import is_number

MAX_CSV_BYTES = 1 << 27  # numpy.savetxt writes 105 MB for the largest group
MAX_LINES = 1 << 16
MAX_LINE_LENGTH = 1 << 17
MAX_TABLE_SIZE = 2048 + 64  # rows or columns: the largest group, plus titles and labels

_SEPARATORS = "\t;|, "  # in a tie, the first wins
_NUM_SAMPLE_LINES = 9  # from the middle of the file, to detect the separator
_MAX_PREFIX_LENGTH = 256  # enough for a host name
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
# The "3: " that `srun -l` puts before the row that rank 3 printed. It becomes the row's label.
_ROW_PREFIX = re.compile(r"^ *([\w.-]+:) +(?=[^\s,;|]|[,;|]\S)")


class Row(NamedTuple):
    """One non-empty row of a CSV."""

    line: int  # its line's number in the file, from 1
    cells: list[str]
    num_numbers: int  # how many cells are numbers, or 0 if the row is a comment
    task: str  # the launcher's task that printed it, or ""


def read_rows(raw: bytes) -> tuple[list[Row], str]:
    """Return a CSV's non-empty rows and its separator. Raise NimbleError if it is too large."""
    task_lines = _strip_prefixes(_decode_lines(raw))
    lines = [line.text for line in task_lines]
    separator = _detect_separator(lines)
    rows: list[Row] = []
    for line_number, cells in _split_cells(lines, separator):
        if not any(cells):
            continue
        if len(cells) > MAX_TABLE_SIZE or len(rows) == MAX_TABLE_SIZE:
            raise NimbleError(
                f"By line {line_number} the table has over {MAX_TABLE_SIZE:,} rows or columns, "
                "more than the largest supported group has ranks. Give one square table, with a "
                "row for each sender."
            )
        is_comment = cells[0].startswith("#")
        if is_comment:  # it is kept, because numpy.savetxt writes its header as a comment
            first = cells[0].lstrip("# ")
            cells = [first, *cells[1:]] if first or separator != " " else cells[1:]
        num_numbers = 0 if is_comment else sum(map(is_number, cells))
        rows.append(Row(line_number, cells, num_numbers, task_lines[line_number - 1].task))
    return rows, separator


def _decode_lines(raw: bytes) -> list[str]:
    if len(raw) > MAX_CSV_BYTES:
        raise NimbleError(
            f"The file is over the limit of {MAX_CSV_BYTES >> 20} MiB for a CSV. Save the matrix "
            "with numpy.save instead."
        )
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace")
    bounded_lines = iter(partial(text.readline, MAX_LINE_LENGTH), "")
    lines = list(islice(bounded_lines, MAX_LINES + 1))
    if len(lines) > MAX_LINES or any(len(line) == MAX_LINE_LENGTH for line in lines):
        raise NimbleError(
            f"The file has over {MAX_LINES:,} lines, or a line of {MAX_LINE_LENGTH:,} characters "
            "or more. Give one square table of bytes, with a row for each sender."
        )
    # \x1a is the end-of-file mark of some Windows programs.
    return [_COLOUR_CODE.sub("", line).rstrip("\n\x1a") for line in lines] or [""]


def _strip_prefixes(lines: list[str]) -> list[TaskLine]:
    """Split off launcher prefixes. If several tasks printed the same text, keep only the first.

    The other tasks' lines become blank and are not removed, so that line numbers stay right.
    """
    starts = split_launcher_prefixes([line[:_MAX_PREFIX_LENGTH] for line in lines])
    task_lines = [
        TaskLine(start.task, start.text + line[_MAX_PREFIX_LENGTH:])
        for start, line in zip(starts, lines, strict=True)
    ]
    output_of_task: dict[str, list[str]] = {}
    for task, text in task_lines:
        output_of_task.setdefault(task, []).append(text)
    first_task_with: dict[tuple[str, ...], str] = {}
    for task, output in output_of_task.items():
        first_task_with.setdefault(tuple(output), task)
    kept = set(first_task_with.values())
    return [TaskLine(task, text if task in kept else "") for task, text in task_lines]


def _detect_separator(lines: list[str]) -> str:
    """Pick the separator that gives the largest share of numbers. Titles mislead csv.Sniffer."""
    filled = [line for line in lines if line.strip(_SEPARATORS)]
    start = max(len(filled) // 2 - _NUM_SAMPLE_LINES // 2, 0)
    sample = filled[start : start + _NUM_SAMPLE_LINES]
    return max(_SEPARATORS, key=partial(_share_of_numbers, sample))


def _share_of_numbers(lines: list[str], separator: str) -> float:
    rows = [cells for line in lines for _, cells in _split_cells([line], separator)]
    num_numbers = sum(
        is_number(cell) and not cell.startswith("00")  # "000" is a piece of 2,000,000
        for cells in rows
        for cell in cells
        if len(cells) > 1
    )
    num_cells = sum(bool(cell) for cells in rows for cell in cells)
    return num_numbers / max(num_cells, 1)


def _split_cells(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its cells, without surrounding spaces."""

    def clean(line: str) -> str:
        line = line.strip(" ")
        if line.startswith("[") and line.rstrip(",").endswith("]"):  # as Python prints a matrix
            line = line.strip("[], ")
        return _ROW_PREFIX.sub(rf"\1{separator}", line, count=1).rstrip(f"{separator} ") + "\n"

    reader = csv.reader(map(clean, lines), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise NimbleError(
            f"Line {reader.line_num} cannot be read ({error}). Look for an unclosed quotation mark."
        ) from None
