"""Link rates as people write them. Bits and bytes differ by one capital, so nothing is guessed."""

import re
import reprlib

from nimble_moe.errors import NimbleError

_RATE = re.compile(
    r"(?P<number>\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)\s*"
    r"(?P<prefix>[kKmMgGtT]i?)?(?P<unit>[bB]|(?i:bits?|bytes?))\s*(?:/\s*s(?:ec)?|ps)"
)
_SLOWEST, _FASTEST = 1.0, 1e15


def parse_rate(text: object, where: str) -> float:
    """Bytes a second, from "120 GB/s" or "400 Gb/s". `where` names the value in errors."""
    fix = 'Write it like "50 GB/s" (bytes) or "400 Gb/s" (bits).'
    match = _RATE.fullmatch(text.strip()) if isinstance(text, str) else None
    given = f"{where} is {reprlib.repr(text)}"
    if not match:
        raise NimbleError(f"{given}, which is not a rate with a unit. {fix}")
    prefix, unit = match["prefix"] or "", match["unit"]
    if unit == "b" and prefix[:1] in ("m", "g", "t"):
        raise NimbleError(f"{given}, which could be bits or bytes. {fix}")
    power = "KMGT".index(prefix[0].upper()) + 1 if prefix else 0
    rate = float(match["number"]) * (1024 if prefix.endswith("i") else 1000) ** power
    if unit == "b" or unit.lower().startswith("bit"):
        rate /= 8
    if not _SLOWEST <= rate <= _FASTEST:
        raise NimbleError(f"{given}. A rate must be between 1 B/s and 1000 TB/s.")
    return rate


def write_rate(rate: float, bits: bool = False) -> str:
    """As people would write it, if that reads back as the very same number."""
    scale, unit = (8, "b/s") if bits else (1, "B/s")
    for power, prefix in ((3, "G"), (2, "M"), (1, "k")):
        text = f"{rate * scale / 1000**power:.6g} {prefix}{unit}"
        if rate * scale >= 1000**power and rate <= _FASTEST and parse_rate(text, "") == rate:
            return text
    return f"{rate} B/s"


def format_bytes(count: float) -> str:
    """A byte count in three digits, as "1.25 MB"."""
    for prefix in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g} {prefix}B"
        count /= 1000
    return f"{count:.3g} TB"
