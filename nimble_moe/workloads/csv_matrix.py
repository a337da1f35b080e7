"""Reads a CSV as a matrix of bytes, with its rows and columns in rank order.

A table that is misread gives plausible but wrong predictions. So whatever could be read in two ways
is refused, with a message that says how to make it unambiguous.
"""

import re

import numpy as np

from nimble_moe.errors import NimbleError, quoted
from nimble_moe.workloads.csv_labels import (
    RECEIVER_WORD,
    SENDER_WORD,
    is_numbering,
    normalize_label,
    rank_orders,
)
from nimble_moe.workloads.csv_layout import Table, find_table
from nimble_moe.workloads.csv_numbers import infer_marks, parse_bytes
from nimble_moe.workloads.csv_rows import read_rows

# Cells that mean 0, but only on the diagonal.
_PLACEHOLDERS = {"", "x", "na", "n/a", "nan", "null", "none"}
_PLACEHOLDERS |= {"-", "--", "\N{EN DASH}", "\N{EM DASH}"}


def read_matrix(raw: bytes, ranks: int) -> np.ndarray:
    """Parse a CSV of traffic.

    Args:
        raw: The file's contents.
        ranks: The expected number of ranks. It only decides cases in which numbers could be either
            labels or bytes, and the result may have another size.

    Returns:
        int64 bytes [senders, receivers], in rank order.

    Raises:
        NimbleError: If the file has no square table of bytes, is ambiguous or is over a limit.
    """
    if not raw:
        raise NimbleError(
            "The file is empty, so it holds no matrix. Check the command that wrote it."
        )
    rows, separator = read_rows(raw)
    table = find_table(rows, separator, ranks)
    size = len(table.body)
    column_labels = _column_labels(table)
    row_labels = _row_labels(table, column_labels)
    row_order, column_order = rank_orders(row_labels, column_labels, size)

    columns = [table.value_columns[position] for position in column_order]
    marks = infer_marks((row.cells[i] for row in table.body for i in columns), separator)
    matrix = np.empty((size, size), np.int64)
    for rank, position in enumerate(row_order):
        row = table.body[position]
        cells = [row.cells[column] for column in columns]
        if cells[rank].casefold() in _PLACEHOLDERS:
            cells[rank] = "0"
        if "" in cells:
            raise NimbleError(
                f"Line {row.line} has no value in column {columns[cells.index('')] + 1}. That "
                "could mean no traffic, or the same traffic as in the opposite direction. Only the "
                "diagonal may be blank: write 0, or the number of bytes."
            )
        matrix[rank] = [parse_bytes(cell, row.line, marks) for cell in cells]
    return matrix.T if _rows_are_receivers(table, row_labels, column_labels) else matrix


def _column_labels(table: Table) -> list[str]:
    """Return a label for each value column, or [] if the header has none.

    Labels come from the lowest header row that has them. While they repeat, as GPU numbers do under
    a row of hosts, the rows above are joined to them.
    """
    labels: list[str] = []
    for row in reversed(table.header):
        cells = [normalize_label(row.cells[column]) for column in table.value_columns]
        is_rule = not any(character.isalnum() for cell in cells for character in cell)
        is_units = len(set(cells)) == 1
        is_title = 2 * cells.count("") >= len(cells)
        if is_rule or is_units or is_title:
            continue
        labels = [" ".join(parts) for parts in zip(cells, labels, strict=True)] if labels else cells
        if len(set(labels)) == len(labels):
            break
    return labels


def _row_labels(table: Table, column_labels: list[str]) -> list[str]:
    """Return a label for each row, from one label column or several joined, or [] if none fits."""
    candidates = {
        column: [normalize_label(row.cells[column]) for row in table.body]
        for column in table.label_columns
    }
    for labels in candidates.values():
        if set(labels) == set(column_labels):
            return labels
    varying = {column: labels for column, labels in candidates.items() if len(set(labels)) > 1}
    on_left = [labels for column, labels in varying.items() if column < table.value_columns[0]]
    if len(on_left) > 1 and is_numbering([label.removesuffix(":") for label in on_left[0]]):
        del on_left[0]  # the row numbers that R, pandas or srun added
    if on_left:
        return [" ".join(parts) for parts in zip(*on_left, strict=True)]
    # A column on the right may hold remarks, so it counts only if no two cells are equal.
    return next((labels for labels in varying.values() if len(set(labels)) == len(labels)), [])


def _rows_are_receivers(table: Table, row_labels: list[str], column_labels: list[str]) -> bool:
    """Return whether the corner or the labels say that the table is transposed."""
    corners = [row.cells[i] for row in table.header for i in table.label_columns if row.cells[i]]
    corner = normalize_label(corners[-1]) if corners else ""
    if re.match(rf"{RECEIVER_WORD}\W+{SENDER_WORD}", corner):  # such as dst\src
        return True
    if set(row_labels) != set(column_labels):
        # Rows are labelled like "to 3", or columns like "from 3".
        for labels, word in (row_labels, RECEIVER_WORD), (column_labels, SENDER_WORD):
            if labels and all(re.match(word, label) for label in labels):
                return True
    if re.fullmatch(rf"{RECEIVER_WORD}.?(rank|gpu|id)?\W*", corner):
        raise NimbleError(
            f"The table's top left cell says {quoted(corners[-1])}, which may mean the rows or the "
            "columns. Write src\\dst there if each row is a sender, or dst\\src if each row is a "
            "receiver."
        )
    return False
