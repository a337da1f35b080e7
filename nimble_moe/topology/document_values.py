"""Checks single values of a topology document.

Each function raises NimbleError for a bad value. `where` is how the message names the value.
"""

import re
import reprlib
import unicodedata
from collections.abc import Collection
from typing import Any

from nimble_moe.errors import NimbleError, unknown_name_error


def check_object(
    section: Any,
    where: str,
    required: Collection[str] = (),
    optional: Collection[str] | None = None,
) -> dict[str, Any]:
    """Return a JSON object after checking its keys. If `optional` is None, any key is allowed."""
    if not isinstance(section, dict):
        keys = f" with the keys {', '.join(required)}" if required else ""
        raise NimbleError(f"Expected an object ({{...}}){keys} as {where}.")
    for key in section:
        if optional is not None and key not in required and key not in optional:
            raise unknown_name_error(f"key in {where}:", key, dict.fromkeys([*required, *optional]))
    if missing := [f'"{key}"' for key in required if key not in section]:
        raise NimbleError(f"A required key is missing. Add {' and '.join(missing)} to {where}.")
    return section


def parse_kind(section: Any, where: str, default: str, kinds: Collection[str]) -> str:
    """Return a section's "kind", which must be in `kinds`. Case and outer spaces are ignored."""
    given = check_object(section, f'"{where}"').get("kind", default)
    kind = unicodedata.normalize("NFKC", given).strip().lower() if isinstance(given, str) else ""
    if kind not in kinds:
        raise unknown_name_error(f"{where}.kind", given, kinds)
    return kind


def normalize_number(value: Any) -> Any:
    """Turn 16.0 and "16", as other programs write them, into 16. Non-numbers stay unchanged."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,15}(\.\d{1,2})?\s*", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_int(value: Any, where: str, minimum: int, maximum: int) -> int:
    """Return a whole number from `minimum` to `maximum` inclusive. Booleans are refused."""
    value = normalize_number(value)
    if type(value) is not int or not minimum <= value <= maximum:
        raise NimbleError(
            f"{where} is {reprlib.repr(value)}. Use a whole number from {minimum} to {maximum}."
        )
    return value


def parse_ratio(section: dict[str, Any], key: str) -> float:
    """Return the optional ratio `section[key]`, in which 2 means 2:1. The default is 1."""
    value = normalize_number(section.get(key, 1))
    if type(value) not in (int, float) or not 1 <= value <= 1000:
        raise NimbleError(
            f"{key} is {reprlib.repr(value)}. Use a number from 1 to 1000, such as 2 for 2:1."
        )
    return float(value)


def parse_strings(value: Any, where: str, length: int | None = None) -> tuple[str, ...]:
    """Return a list of strings as a tuple. Unless it is empty, it must have the given length."""
    is_strings = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if not is_strings or (value and length not in (None, len(value))):
        expected = f"{length} strings" if length else "strings"
        raise NimbleError(f"{where} must be a list of {expected}.")
    return tuple(value)
