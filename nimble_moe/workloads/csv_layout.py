"""Finds the block of numbers in a CSV: below its titles, beside its labels, without its totals.

The *body* is the rows that hold the numbers, and the *header* is the rows above it. The *corner*
is the header's cell above the row labels. The hard case is labels that are themselves numbers. They
are recognised by counting from 0 or 1, or by being the same on rows and columns.
"""

import re
from statistics import median_high
from typing import NamedTuple

from nimble_moe.errors import NimbleError, quoted
from nimble_moe.workloads.csv_labels import SENDER_WORD, is_numbering, normalize_label
from nimble_moe.workloads.csv_numbers import is_number
from nimble_moe.workloads.csv_rows import Row

_TOTAL_LABELS = {"total", "totals", "grand total", "sum", "all"}
# A unit on its own, as in "Traffic (MiB)", and not after a number, as in "H100 80 GB".
_UNIT = re.compile(r"(?<![\w.])(?<!\d )([kKMGT]i?B|(?i:(kilo|mega|giga|tera)bytes))\b")


class Table(NamedTuple):
    """The parts of a CSV. Rows are padded, so that a column has the same index in all of them."""

    header: list[Row]
    body: list[Row]
    value_columns: list[int]  # the columns that hold bytes
    label_columns: list[int]  # the columns that hold labels or remarks


def find_table(rows: list[Row], separator: str, ranks: int) -> Table:
    """Find the square table among a CSV's rows.

    Args:
        rows: The CSV's non-empty rows.
        separator: The character between cells.
        ranks: The expected number of rows. It only decides cases in which a row of numbers could
            be either labels or bytes.

    Raises:
        NimbleError: If there is no square table of bytes.
    """
    above, body = _find_body(rows, ranks)
    table = _find_columns(above, body, separator)
    if len(table.value_columns) != len(table.body):
        raise _not_square_error(table)
    return table


def _find_body(rows: list[Row], ranks: int) -> tuple[list[Row], list[Row]]:
    """Return the rows above the body, and the body."""
    counts = [row.num_numbers for row in rows if row.num_numbers]
    if not counts:
        raise NimbleError(
            "This is not a traffic file: it holds no matrix of numbers. Expected a square table of "
            "bytes, with one row for each sender."
        )
    # A title may have a number or two. A data row has over half as many as the median row.
    threshold = median_high(counts) / 2
    data_rows = [i for i, row in enumerate(rows) if row.num_numbers > threshold]
    first, *rest = [row for row in rows[data_rows[0] : data_rows[-1] + 1] if row.num_numbers]
    body = [first, *(row for row in rest if not _is_total(_first_cell(row)))]

    tasks = list(dict.fromkeys(row.task for row in body))
    if len(tasks) > 1:
        raise NimbleError(
            f"The file has different tables from several tasks of a launcher, {quoted(tasks[:4])}. "
            "Keep only the lines of one task."
        )
    for row in rows:
        if row.num_numbers <= threshold and (unit := _UNIT.search(" ".join(row.cells))):
            raise NimbleError(
                f"Line {row.line} names the unit {unit[0]}, but cells are always read as bytes. "
                "Convert the cells to bytes if needed, and remove the unit."
            )
    if _first_row_is_header(body, ranks):
        return [row for row in rows if row.line < body[1].line], body[1:]
    return rows[: data_rows[0]], body


def _first_row_is_header(body: list[Row], ranks: int) -> bool:
    """Return whether the numbers in the body's first row are column labels and not bytes."""
    numbers = [cell for cell in body[0].cells if is_number(cell)]
    size = len(body) - 1  # of the matrix, if the first row is a header
    if size < 2 or len(numbers) not in (size, size + 1):
        return False
    labels = [normalize_label(cell) for cell in numbers[-size:]]
    if len(set(labels)) < size:
        return False
    if len(numbers) > size and len(body) == ranks:  # a full row, not labels and a numeric corner
        return False
    row_labels = {normalize_label(_first_cell(row)) for row in body[1:]}
    has_corner_name = not is_number(body[0].cells[0] or "0")
    matches_row_labels = set(labels) == row_labels and (has_corner_name or size == ranks)
    # With a blank diagonal, each of n rows of bytes has n - 1 numbers, just as a header would.
    is_square_already = len(body) == ranks and all(row.num_numbers == size for row in body)
    return matches_row_labels or (is_numbering(labels) and not is_square_already)


def _find_columns(above: list[Row], body: list[Row], separator: str) -> Table:
    """Sort the columns into bytes and labels, and line up the header with them."""
    width = max(len(row.cells) for row in body)
    body = [_pad(row, row.cells, width) for row in body]
    values: list[int] = []
    labels: list[int] = []
    for column, cells in enumerate(zip(*(row.cells for row in body), strict=True)):
        if filled := [cell for cell in cells if cell]:
            is_mostly_numbers = 2 * sum(map(is_number, filled)) >= len(filled)
            (values if is_mostly_numbers else labels).append(column)

    above = [row for row in above if not _is_sentence(row, separator)]
    header = [_align(row, width, values, separator) for row in above]
    totals = [i for i in values if any(_is_total(row.cells[i]) for row in header[-2:])]
    values = [i for i in values if i not in totals]
    table = Table(header, body, values, labels)

    # One or two more columns than rows may be numeric row labels, on the left or on the right.
    surplus = len(values) - len(body)
    if 0 < surplus <= 2:
        for candidates in (values[:surplus], values[-surplus:]):
            remaining = [i for i in values if i not in candidates]
            if _are_row_labels(table._replace(value_columns=remaining), candidates):
                header = [_align(row, width, remaining + totals, separator) for row in above]
                return Table(header, body, remaining, sorted(labels + candidates))
    # A table that lacks a receiver's column looks square if its first column numbers the rows.
    if surplus == 0 and header and _first_column_is_index(table):
        return Table(header, body, values[1:], labels + values[:1])
    return table


def _are_row_labels(table: Table, candidates: list[int]) -> bool:
    """Return whether numeric columns, which `table` leaves out, say which rank each row is."""
    columns = [[normalize_label(row.cells[i]) for row in table.body] for i in candidates]
    header_labels = [
        {normalize_label(row.cells[i]) for i in table.value_columns} for row in table.header
    ]
    if any(is_numbering(labels) or set(labels) in header_labels for labels in columns):
        return len(candidates) == 1 or all(map(is_numbering, columns))
    # A host's number, or a GPU's number in its host, repeats. It needs a second label column.
    are_parts_of_label = all(
        is_numbering(list(set(labels))) and len(table.body) % len(set(labels)) == 0
        for labels in columns
    )
    is_on_left = candidates[0] < table.value_columns[0]
    return are_parts_of_label and is_on_left and len(candidates) + len(table.label_columns) > 1


def _first_column_is_index(table: Table) -> bool:
    """Return whether the first value column numbers the rows, and the header labels the rest."""
    corner, *labels = (normalize_label(table.header[-1].cells[i]) for i in table.value_columns)
    is_corner = not corner or re.fullmatch(SENDER_WORD, corner) is not None
    numbers = [normalize_label(row.cells[table.value_columns[0]]) for row in table.body]
    return is_corner and len(labels) > 1 and all(labels) and is_numbering(numbers)


def _first_cell(row: Row) -> str:
    """Return the first cell that is not blank."""
    return next(filter(None, row.cells))


def _is_total(cell: str) -> bool:
    return normalize_label(cell).removesuffix(":") in _TOTAL_LABELS


def _is_sentence(row: Row, separator: str) -> bool:
    """Recognise a title in a space-separated file by a repeated word, which labels never have."""
    words = [cell for cell in row.cells if cell.isalpha()]
    return separator == " " and len(set(words)) < len(words)


def _align(row: Row, width: int, value_columns: list[int], separator: str) -> Row:
    """Shift a header row's cells so that each is above its column."""
    cells = row.cells
    end = max(value_columns, default=-1) + 1
    if end - 2 <= len(cells) < end and len(cells) > 1 and cells[0]:
        # R's write.table and space-separated files leave out a blank corner.
        cells = [""] * (end - len(cells)) + cells
    elif len(cells) > width and separator == " ":
        num_corner_words = len(cells) - width + 1
        cells = [" ".join(cells[:num_corner_words]), *cells[num_corner_words:]]
    return _pad(row, cells, width)


def _pad(row: Row, cells: list[str], width: int) -> Row:
    """Return the row with these cells, followed by blanks up to `width`."""
    return row._replace(cells=cells + [""] * (width - len(cells)))


def _not_square_error(table: Table) -> NimbleError:
    """Describe a table that is not square, with a hint at the likeliest cause."""
    body = table.body
    num_columns = len(table.value_columns)
    usual = median_high(row.num_numbers for row in body)
    outlier = max(body, key=lambda row: abs(row.num_numbers - usual))
    sentences = [
        f"The table is not square: lines {body[0].line} to {body[-1].line} hold {len(body)} rows "
        f"and {num_columns} columns of numbers."
    ]
    if outlier.num_numbers != usual:
        sentences.append(f"Line {outlier.line} has {outlier.num_numbers} numbers.")
    sentences.append(
        "Give one row for each sender and one column for each receiver, without totals."
    )
    if outlier.num_numbers > usual:
        sentences.append('If commas separate cells, put a number such as "2,000,000" in quotes.')
    elif num_columns == len(body) + 1:
        sentences.append("If the first column numbers the rows, count from 0 or 1 in every row.")
    elif num_columns == len(body) - 1:
        sentences.append(
            "Write 0 for a rank that receives nothing, and also on the diagonal if spaces separate "
            "cells."
        )
    elif num_columns <= 3 < len(body):
        sentences.append("Pivot a list of pairs into such a table.")
    return NimbleError(" ".join(sentences))
