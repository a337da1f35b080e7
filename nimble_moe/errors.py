"""The errors that nimble-moe raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class NimbleError(ValueError, RuntimeError):
    """Bad input. The message names the cause and the fix.

    It is a RuntimeError too, because that is what callers of torch.distributed already catch.
    """


class ExpertOutOfRange(NimbleError):
    """An expert id that names no expert."""


class ExchangeFailed(RuntimeError):
    """A peer died or stalled. Outputs are not to be used, and nor is the group."""


def name_ranks(ranks: list[int], most: int = 4) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - most} more" if len(ranks) > most else ""
    return f"ranks {', '.join(map(str, ranks[:most]))}{more}"


def unknown(what: str, given: object, known: Iterable[str]) -> NimbleError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = list(known)
    nearest = get_close_matches(str(given), names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(names)}."
    return NimbleError(f"Unknown {what} {given!r}. {hint}")
