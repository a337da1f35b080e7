"""Converts link rates to and from text.

"GB/s" and "Gb/s" differ by one capital letter and a factor of eight. So a rate must have a unit,
and a unit that could be either is refused.
"""

import re
import reprlib

from nimble_moe.errors import NimbleError

_RATE = re.compile(
    r"(?P<number>\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)\s*"
    r"(?P<prefix>[kKmMgGtT]i?)?(?P<unit>[bB]|(?i:bits?|bytes?))\s*(?:/\s*s(?:ec)?|ps)"
)
_MIN_RATE = 1.0
_MAX_RATE = 1e15


def parse_rate(text: object, where: str) -> float:
    """Parse a rate such as "120 GB/s" or "400 Gb/s".

    Args:
        text: The value that the user gave, of any type.
        where: The key or flag that had the value, for error messages.

    Returns:
        Bytes a second.

    Raises:
        NimbleError: If the value is not a string with a number and a unit, if the unit is ambiguous
            ("gbps"), or if the rate is out of range.
    """
    fix = 'Write it like "50 GB/s" (bytes) or "400 Gb/s" (bits).'
    given = f"{where} is {reprlib.repr(text)}"
    match = _RATE.fullmatch(text.strip()) if isinstance(text, str) else None
    if not match:
        raise NimbleError(f"{given}, which is not a rate with a unit. {fix}")
    prefix = match["prefix"] or ""
    unit = match["unit"]
    if unit == "b" and prefix[:1] in ("m", "g", "t"):  # all lower case, so "b" may mean "B"
        raise NimbleError(f"{given}, which could be bits or bytes. {fix}")
    base = 1024 if prefix.endswith("i") else 1000
    power = "KMGT".index(prefix[0].upper()) + 1 if prefix else 0
    rate = float(match["number"]) * base**power
    if unit == "b" or unit.lower().startswith("bit"):
        rate /= 8
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise NimbleError(f"{given}, but a rate must be between 1 B/s and 1000 TB/s.")
    return rate


def format_rate(rate: float, bits: bool = False) -> str:
    """Format a rate so that `parse_rate` reads back exactly the same number.

    Args:
        rate: Bytes a second.
        bits: Whether to prefer bits ("400 Gb/s") to bytes ("50 GB/s").

    Returns:
        The short form with the largest prefix that is exact, or else all digits in B/s.
    """
    scale, unit = (8, "b/s") if bits else (1, "B/s")
    for power, prefix in ((3, "G"), (2, "M"), (1, "k")):
        text = f"{rate * scale / 1000**power:.6g} {prefix}{unit}"
        if rate * scale >= 1000**power and rate <= _MAX_RATE and parse_rate(text, "") == rate:
            return text
    return f"{rate} B/s"


def format_bytes(count: float) -> str:
    """Format a size for display.

    Args:
        count: A number of bytes.

    Returns:
        The size rounded to three significant digits, with a decimal prefix: "1.25 MB".
    """
    for prefix in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g} {prefix}B"
        count /= 1000
    return f"{count:.3g} TB"
