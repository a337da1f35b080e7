"""Finds the matrix in a CSV: under its titles, between its labels, and without its totals."""

import re
from statistics import median_high

import numpy as np

from nimble_moe.errors import NimbleError, quoted
from nimble_moe.workloads.csv_rows import Row, is_number, meanings_of_marks, read_rows, to_bytes
from nimble_moe.workloads.labels import normalized, rank_orders

_TOTALS = {"total", "totals", "grand total", "sum", "all"}
_NO_TRAFFIC = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "x", "na", "n/a", "nan", "null", "none"}
_UNIT = re.compile(r"(?<![\w.])(?<!\d )([kKMGT]i?B|(?i:(kilo|mega|giga|tera)bytes))\b")
_SENDER = r"(from|src|source|send(er)?)s?(?![a-z])"
_RECEIVER = r"(to|dst|dest(ination)?|recv|receiver|target)s?(?![a-z])"


def read_matrix(raw: bytes, ranks: int) -> np.ndarray:
    """A CSV's bytes [senders, receivers], in the ranks' order.

    `ranks` only tells numbers that are labels from numbers that are bytes, where both would fit.
    """
    if not raw:
        raise NimbleError("It is empty, so it holds no matrix. Check what was to write it.")
    rows, separator = read_rows(raw)
    header, body, values, label_columns = _find_columns(*_find_body(rows, ranks), separator)
    if len(values) != len(body):
        raise _not_square(body, values)
    receivers = _column_labels(header, values)
    senders = _row_labels(body, label_columns, values, receivers)
    row_order, column_order = rank_orders(senders, receivers, len(body))
    columns = [values[column] for column in column_order]
    marks = meanings_of_marks((row.cells[i] for row in body for i in values), separator)
    matrix = np.empty((len(body), len(body)), np.int64)
    for rank, row in enumerate(body[i] for i in row_order):
        cells = [row.cells[column] for column in columns]
        if cells[rank].casefold() in _NO_TRAFFIC:
            cells[rank] = "0"
        if "" in cells:
            raise NimbleError(
                f"Line {row.line} has no value in column {columns[cells.index('')] + 1}, which "
                "may mean no traffic, or the same as the other way. Only the diagonal may be "
                "blank: write 0, or the bytes."
            )
        matrix[rank] = [to_bytes(cell, row.line, marks) for cell in cells]
    corners = [row.cells[i] for row in header for i in label_columns if row.cells[i]]
    return matrix.T if _rows_are_receivers(corners, senders, receivers) else matrix


def _find_body(rows: list[Row], ranks: int) -> tuple[list[Row], list[Row]]:
    """The titles and headers, and the rows of numbers. A title may hold a number or two."""
    if not (counts := [row.numbers for row in rows if row.numbers]):
        raise NimbleError(
            "It holds no matrix. A traffic file is a square table of bytes, with one row for "
            "each sender."
        )
    usual = median_high(counts)
    full = [i for i, row in enumerate(rows) if 2 * row.numbers > usual]
    body = [row for row in rows[full[0] : full[-1] + 1] if row.numbers]
    body[1:] = [row for row in body[1:] if not _is_total(_first_cell(row))]
    if len(tasks := list(dict.fromkeys(row.task for row in body))) > 1:
        raise NimbleError(
            f"Its rows were printed by several tasks, {quoted(tasks[:4])}, and differ. Keep the "
            "lines of one."
        )
    for row in rows:
        if 2 * row.numbers <= usual and (unit := _UNIT.search(" ".join(row.cells))):
            raise NimbleError(
                f"Line {row.line} names the unit {unit[0]}, and cells are read as bytes. Convert "
                "them if they are not, and remove the unit."
            )
    above = rows[: full[0]]
    if _begins_with_header(body, ranks):
        del body[0]
        above = [row for row in rows if row.line < body[0].line]
    return above, body


def _find_columns(
    above: list[Row], body: list[Row], separator: str
) -> tuple[list[Row], list[Row], list[int], list[int]]:
    """The header's rows and the other rows, all as wide; the columns of bytes, and of labels."""
    width = max(len(row.cells) for row in body)
    body = [row._replace(cells=row.cells + [""] * (width - len(row.cells))) for row in body]
    values, label_columns = list[int](), list[int]()
    for column, cells in enumerate(zip(*(row.cells for row in body), strict=True)):
        filled = [cell for cell in cells if cell]
        if filled:
            is_values = 2 * sum(map(is_number, filled)) >= len(filled)
            (values if is_values else label_columns).append(column)
    above = [row for row in above if not _is_sentence(row, separator)]
    header = [_aligned(row, width, values, separator) for row in above]
    totals = [i for i in values if any(_is_total(row.cells[i]) for row in header[-2:])]
    values = [i for i in values if i not in totals]
    if 0 < (extra := len(values) - len(body)) <= 2:
        for labels, rest in (values[:extra], values[extra:]), (values[-extra:], values[:-extra]):
            if _are_row_labels(body, labels, label_columns, header, rest):
                header = [_aligned(row, width, rest + totals, separator) for row in above]
                return header, body, rest, sorted(label_columns + labels)
    if extra == 0 and header and _is_index(header[-1], body, values):  # a receiver is missing
        return header, body, values[1:], label_columns + values[:1]
    return header, body, values, label_columns


def _begins_with_header(body: list[Row], ranks: int) -> bool:
    """Whether the first row's numbers are those of the columns."""
    first, size = [cell for cell in body[0].cells if is_number(cell)], len(body) - 1
    if size < 2 or len(first) not in (size, size + 1):
        return False
    labels = [normalized(cell) for cell in first[-size:]]
    if len(set(labels)) < size:
        return False
    if len(first) > size and len(body) == ranks:  # a corner that is a number too
        return False
    starts = {normalized(_first_cell(row)) for row in body[1:]}
    has_corner_name = not is_number(body[0].cells[0] or "0")
    names_the_rows = set(labels) == starts and (has_corner_name or size == ranks)
    # With a blank diagonal, a square of n rows has n - 1 numbers in each.
    is_square = len(body) == ranks and all(row.numbers == size for row in body)
    return names_the_rows or (_is_count(labels) and not is_square)


def _are_row_labels(
    body: list[Row], columns: list[int], words: list[int], header: list[Row], values: list[int]
) -> bool:
    """Whether these columns of numbers say which rank each row is."""
    labels = [[normalized(row.cells[column]) for row in body] for column in columns]
    named = [{normalized(row.cells[column]) for column in values} for row in header]
    if any(_is_count(each) or set(each) in named for each in labels):
        return len(columns) == 1 or all(map(_is_count, labels))
    # The number of a host, or of a GPU in it: each occurs as often as the others.
    is_part = all(_is_count(list(set(each))) and len(body) % len(set(each)) == 0 for each in labels)
    return is_part and columns[0] < values[0] and len(columns) + len(words) > 1


def _is_index(header: Row, body: list[Row], columns: list[int]) -> bool:
    """Whether the first column numbers the rows, and the header names only the others."""
    corner, *labels = (normalized(header.cells[column]) for column in columns)
    is_corner = not corner or re.fullmatch(_SENDER, corner) is not None
    numbers = [normalized(row.cells[columns[0]]) for row in body]
    return is_corner and len(labels) > 1 and all(labels) and _is_count(numbers)


def _is_count(labels: list[str]) -> bool:
    """Whether they count from 0 or 1, in any order."""
    return any(set(labels) == set(map(str, range(i, i + len(labels)))) for i in (0, 1))


def _first_cell(row: Row) -> str:
    return next(filter(None, row.cells))


def _is_total(cell: str) -> bool:
    return normalized(cell).removesuffix(":") in _TOTALS


def _is_sentence(row: Row, separator: str) -> bool:
    """Between spaces, a title's words are cells too. Unlike labels, they may repeat."""
    words = [cell for cell in row.cells if cell.isalpha()]
    return separator == " " and len(set(words)) < len(words)


def _aligned(row: Row, width: int, values: list[int], separator: str) -> Row:
    """A header's cells over their columns. R's write.table and spaces leave out the corner."""
    cells, end = row.cells, max(values, default=-1) + 1
    if end - 2 <= len(cells) < end and len(cells) > 1 and cells[0]:
        cells = [""] * (end - len(cells)) + cells
    elif len(cells) > width and separator == " ":  # a corner of several words
        cells = [" ".join(cells[: len(cells) - width + 1]), *cells[len(cells) - width + 1 :]]
    return row._replace(cells=cells + [""] * (width - len(cells)))


def _column_labels(header: list[Row], values: list[int]) -> list[str]:
    """From the lowest row that labels every column and, while labels repeat, those above it."""
    labels: list[str] = []
    for row in reversed(header):
        own = [normalized(row.cells[column]) for column in values]
        is_rule = not any(character.isalnum() for label in own for character in label)
        if is_rule or len(set(own)) == 1 or 2 * own.count("") >= len(own):  # or units, or a title
            continue
        labels = [" ".join(parts) for parts in zip(own, labels, strict=True)] if labels else own
        if len(set(labels)) == len(labels):
            break
    return labels


def _row_labels(
    body: list[Row], columns: list[int], values: list[int], receivers: list[str]
) -> list[str]:
    """Of the columns that are not bytes, the one that names the senders, or several joined."""
    cells = {i: [normalized(row.cells[i]) for row in body] for i in columns}
    if same := [labels for labels in cells.values() if set(labels) == set(receivers)]:
        return same[0]
    cells = {i: labels for i, labels in cells.items() if len(set(labels)) > 1}
    leading = [labels for i, labels in cells.items() if i < values[0]]
    if len(leading) > 1 and _is_count([label.removesuffix(":") for label in leading[0]]):
        del leading[0]  # the numbers that R, pandas or srun gave the rows
    if leading:
        return [" ".join(parts) for parts in zip(*leading, strict=True)]
    # On the right, a column may hold remarks.
    return next((labels for labels in cells.values() if len(set(labels)) == len(body)), [])


def _rows_are_receivers(corners: list[str], senders: list[str], receivers: list[str]) -> bool:
    corner = normalized(corners[-1]) if corners else ""
    if re.match(rf"{_RECEIVER}\W+{_SENDER}", corner):
        return True
    for labels, word in (senders, _RECEIVER), (receivers, _SENDER):  # "to 3", or "from 3"
        if labels and set(senders) != set(receivers) and all(re.match(word, x) for x in labels):
            return True
    if re.fullmatch(rf"{_RECEIVER}.?(rank|gpu|id)?\W*", corner):
        raise NimbleError(
            f"Its corner says {quoted(corners[-1])}, which may mean the rows or the columns. "
            "Write src\\dst there if each row is a sender, or dst\\src if it is a receiver."
        )
    return False


def _not_square(body: list[Row], values: list[int]) -> NimbleError:
    usual = median_high(row.numbers for row in body)
    odd = max(body, key=lambda row: abs(row.numbers - usual))
    advice = "Give one row for each sender and one column for each receiver, without totals."
    if odd.numbers > usual:
        advice += ' Between commas, put a number such as "2,000,000" in quotes.'
    elif len(values) == len(body) + 1:
        advice += " If the first column numbers the rows, count from 0 or 1 in every row."
    elif len(values) == len(body) - 1:
        advice += " Write 0 for a rank that receives nothing, and between spaces on the diagonal."
    elif len(values) <= 3 < len(body):
        advice += " Pivot a list of pairs into such a table."
    ragged = f" Line {odd.line} has {odd.numbers} numbers." if odd.numbers != usual else ""
    return NimbleError(
        f"Lines {body[0].line} to {body[-1].line} hold {len(body)} rows and {len(values)} columns "
        f"of numbers.{ragged} {advice}"
    )
