"""The exceptions that nimble-moe raises, and helpers that keep their messages short and clear."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_MAX_MESSAGE_LENGTH = 3000
_OVERLONG_WORD = re.compile(r"\S{500,}")


class NimbleError(ValueError, RuntimeError):
    """Bad input or a bad setting. The message names the cause and the fix.

    It is a RuntimeError too, because that is what callers of torch.distributed already catch.
    """

    def __str__(self) -> str:
        return shorten_message(super().__str__())


class ExpertOutOfRange(NimbleError):
    """An expert id is neither the number of an expert nor -1, which means no expert."""


class ExchangeFailed(RuntimeError):
    """A peer died or stalled. The call's outputs are invalid, and the group is no longer usable."""


def shorten(text: str, max_length: int = 200) -> str:
    """Replace the middle of a long text by "...".

    Args:
        text: Any text.
        max_length: The most characters to return.

    Returns:
        The text itself if it fits, otherwise its start and its end.
    """
    if len(text) <= max_length:
        return text
    half = (max_length - 3) // 2
    return f"{text[:half]}...{text[-half:]}"


def quoted(value: object) -> str:
    """Return a user's value as a message should show it: its repr, shortened."""
    return shorten(repr(value))


def shorten_message(message: str) -> str:
    """Shorten a message that echoes overlong input. Its start and its end, with the fix, remain."""
    with_short_words = _OVERLONG_WORD.sub(lambda word: shorten(word[0]), message)
    return shorten(with_short_words, _MAX_MESSAGE_LENGTH)


def format_ranks(ranks: list[int], max_listed: int = 4) -> str:
    """Put ranks into words for a message.

    Args:
        ranks: At least one rank.
        max_listed: How many are listed by number. The rest are only counted.

    Returns:
        Text such as "rank 3" or "ranks 0, 1, 2, 3 and 4 more".
    """
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    listed = ", ".join(map(str, ranks[:max_listed]))
    more = f" and {len(ranks) - max_listed} more" if len(ranks) > max_listed else ""
    return f"ranks {listed}{more}"


def unknown_name_error(what: str, given: object, known: Iterable[str]) -> NimbleError:
    """Build the error for a name that is not among the valid ones.

    Args:
        what: The kind of name, such as "option".
        given: The name that the user gave.
        known: The valid names.

    Returns:
        An error for the caller to raise. It suggests the nearest valid name, or else lists all.
    """
    names = list(known)
    nearest = get_close_matches(shorten(str(given)), names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(names)}."
    return NimbleError(f"Unknown {what} {quoted(given)}. {hint}")
