"""Parses a CSV's cells as byte counts, in the notations of any locale.

"1,500" and "1.500" each mean either 1500 or 1.5. Such a cell is read only if other cells of the
file show what its *mark*, the comma or point, is used for. Otherwise it is refused.
"""

import re
from collections.abc import Iterable

from nimble_moe.errors import NimbleError, quoted
from nimble_moe.workloads.limits import MAX_PAIR_BYTES

_LOOKS_NUMERIC = re.compile(r"[-+]?\.?\d[\d.,'_\s]*(?:[eE][-+]?\d+)?(?: ?[a-zA-Z/%]{1,4})?")
_PLAIN = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
# A number with thousands separators, such as 2,000,000.0 or India's 20,00,000.
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[.,'_\s])(?:\d{2,3}(?P=mark))*\d{3})"
    r"(?P<fraction>(?!(?P=mark))[.,]\d*)?"
)
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}")

# What a mark is replaced by before the cell is parsed.
_THOUSANDS_SEPARATOR = ""
_DECIMAL_POINT = "."


def is_number(cell: str) -> bool:
    """Return whether a cell is meant as a number, even one like "-3" or "4 MB" that is refused."""
    return cell.isdecimal() or _LOOKS_NUMERIC.fullmatch(cell) is not None


def infer_marks(cells: Iterable[str], separator: str) -> dict[str, str]:
    """Work out from the unambiguous cells what a file uses the point and the comma for.

    Args:
        cells: All cells that hold bytes.
        separator: The character between cells.

    Returns:
        For each mark that has exactly one use, its replacement: "" for a thousands separator, or
        "." for a decimal point.
    """
    uses: dict[str, set[str]] = {".": set(), ",": set()}
    for cell in cells:
        if ("." in cell or "," in cell) and not _AMBIGUOUS.fullmatch(cell):
            grouped = _GROUPED.fullmatch(cell)
            for mark, replacements in uses.items():
                if mark in cell:
                    separates_thousands = grouped and grouped["mark"] == mark
                    replacements.add(
                        _THOUSANDS_SEPARATOR if separates_thousands else _DECIMAL_POINT
                    )
    if separator == "," and not uses[","]:  # locales with a decimal comma put ";" between cells
        uses[","].add(_THOUSANDS_SEPARATOR)
    return {
        mark: replacements.pop() for mark, replacements in uses.items() if len(replacements) == 1
    }


def parse_bytes(cell: str, line: int, marks: dict[str, str]) -> int:
    """Parse a cell as a whole number of bytes.

    Args:
        cell: The cell's text.
        line: The line's number, for error messages.
        marks: The result of `infer_marks`.

    Raises:
        NimbleError: If the cell is ambiguous, has a unit, or is not a whole number in range.
    """
    if cell.isdecimal():
        text = cell
    elif ambiguous := _AMBIGUOUS.fullmatch(cell):
        mark = ambiguous["mark"]
        if mark not in marks:
            raise NimbleError(
                f"Line {line} has {quoted(cell)}, which reads two ways: {mark!r} may be a "
                "thousands separator or a decimal point. Write plain digits."
            )
        text = cell.replace(mark, marks[mark])
    elif grouped := _GROUPED.fullmatch(cell):
        fraction = (grouped["fraction"] or "").replace(",", ".")
        text = grouped["whole"].replace(grouped["mark"], "") + fraction
    else:
        text = cell.replace(",", ".")
    value = float(text) if _PLAIN.fullmatch(text) else None
    if value is None or not 0 <= value <= MAX_PAIR_BYTES or value % 1:
        raise NimbleError(
            f"Line {line} has {quoted(cell)}, which is not a valid byte count. Write a whole "
            "number from 0 to 64 TiB in bytes, with no unit."
        )
    return int(value)
