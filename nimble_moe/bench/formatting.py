"""Times, ratios and tables, in the one style that all commands print."""

from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Column, Table


def format_seconds(seconds: float) -> str:
    """Write a time as "1.25 s", or below a second to three digits, as "12.5 ms"."""
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:#.3g}".rstrip(".") + " ms"


def format_ratio(ratio: float) -> str:
    """Write a speed-up as "1.25x"."""
    return f"{ratio:.2f}x"


def format_range(ends: list[float], format_end: Callable[[float], str]) -> str:
    """Write a range as "1.20 to 3.40 ms".

    Args:
        ends: The low end and the high end.
        format_end: Writes one end, as `format_seconds` and `format_ratio` do.

    Returns:
        The range with a shared unit written once, or a single figure if both ends print alike.
    """
    low, high = map(format_end, ends)
    if low == high:
        return high
    unit = high.split()[-1]
    return f"{low.removesuffix(' ' + unit)} to {high}"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Leave a closed pipe to the command line. rich would exit with 1, which means failure."""
        raise BrokenPipeError


def new_console() -> Console:
    """Return a console that prints users' paths and names literally, and never as rich markup."""
    return _Console(markup=False, highlight=False, emoji=False)


def new_table(label_header: str, *number_headers: str) -> Table:
    """Return an empty table with one column of labels, and right-aligned columns of numbers."""
    numbers = (Column(header, justify="right") for header in number_headers)
    return Table(label_header, *numbers, box=box.SIMPLE_HEAD, show_edge=False)
