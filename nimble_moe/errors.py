"""The errors that nimble-moe raises."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class NimbleError(ValueError, RuntimeError):
    """Bad input. The message names the cause and the fix.

    It is a RuntimeError too, because that is what callers of torch.distributed already catch.
    """

    def __str__(self) -> str:
        return readable(super().__str__())


class ExpertOutOfRange(NimbleError):
    """An expert id that names no expert."""


class ExchangeFailed(RuntimeError):
    """A peer died or stalled. Outputs are not to be used, and nor is the group."""


def shorten(text: str, most: int = 200) -> str:
    """At most so many characters: the text's start and its end."""
    half = (most - 3) // 2
    return text if len(text) <= most else f"{text[:half]}...{text[-half:]}"


def quoted(value: object) -> str:
    """A user's value, as a message shows it: its repr, shortened."""
    return shorten(repr(value))


def readable(message: str) -> str:
    """The message, with whatever overlong text it echoes cut short. Its cause and fix stay."""
    return shorten(re.sub(r"\S{500,}", lambda word: shorten(word[0]), message), 3000)


def name_ranks(ranks: list[int], most: int = 4) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - most} more" if len(ranks) > most else ""
    return f"ranks {', '.join(map(str, ranks[:most]))}{more}"


def unknown(what: str, given: object, known: Iterable[str]) -> NimbleError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = list(known)
    nearest = get_close_matches(shorten(str(given)), names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(names)}."
    return NimbleError(f"Unknown {what} {quoted(given)}. {hint}")
