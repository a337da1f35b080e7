"""The ranks that the labels of a matrix's rows and columns stand for."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from nimble_moe.errors import NimbleError, quoted

_DIGITS = re.compile(r"\d{1,18}")
_RANK = re.compile(r"(?<!local.)(?<![a-z])rank[ _:=-]?(\d{1,9})")
_GPU_WORD = r"(?<![a-z])(?:gpu|cuda|device|dev|local.?rank|g)[ _:=-]?(\d{1,9})(?!\d)"
# A host may be called gpu12 too. So it is a GPU only as the last number, or before a host.
_GPU = re.compile(rf"{_GPU_WORD}(?=\D*$|\W{{0,3}}(?:[@(]|on |_?node|_?host|n\d))")
_GPU_OR_HOST = re.compile(rf"{_GPU_WORD}\D*[a-z]\d+$")
_LAST_NUMBER = re.compile(r"(?<=[:/ _.-])(\d{1,9})$")


def normalized(label: str) -> str:
    """Without letter case or emphasis. R's column V3 and a float's 3.0 are 3."""
    label = " ".join(unicodedata.normalize("NFKC", label).casefold().strip("*`'").split())
    number = re.fullmatch(r"v?(\d{1,9}(\.0+|(\.\d{1,20})?e\+\d\d)?)", label)
    return f"{float(number[1]):.12g}" if number else label


def rank_orders(senders: list[str], receivers: list[str], size: int) -> tuple[list[int], list[int]]:
    """Where each rank's row is, and where its column is.

    Args:
        senders: The rows' normalized labels, or none.
        receivers: The same for the columns.
        size: The rows of the matrix.

    Returns:
        Two lists of positions [size], by rank.
    """
    by_srun = bool(senders) and all(re.fullmatch(r"\d+:", label) for label in senders)
    senders = [label.removesuffix(":") for label in senders]
    as_written = list(range(size))
    rows, columns = _order(senders, "row"), _order(receivers, "column")
    if senders and set(senders) == set(receivers):
        if rows is None and senders != receivers:
            raise NimbleError(
                "Its rows and columns are in different orders, and labels such as "
                f"{quoted(senders[0])} do not say which is that of the ranks. Number them, or "
                "put both in the ranks' order."
            )
        column_of = {label: column for column, label in enumerate(receivers)}
        rows = rows or as_written
        return rows, [column_of[senders[row]] for row in rows]

    # R and pandas number the rows or columns that have no names. Those numbers are not ranks.
    counts = [list(map(str, range(first, first + size))) for first in (0, 1)]
    rows = None if senders in counts and not by_srun else rows
    columns = None if receivers in counts or (by_srun and not receivers) else columns
    if by_srun and rows:  # each task printed its own row
        return rows, columns or as_written
    shared = set(senders) & set(receivers)
    if (shared or (rows and columns)) and not (rows is columns is None and senders in counts):
        _check_same_ranks(senders, receivers)
    if rows and columns:
        return rows, columns
    for order, labels, side, other in (
        (rows, senders, "rows", "columns"),
        (columns, receivers, "columns", "rows"),
    ):
        if order and order != as_written:
            raise NimbleError(
                f"Its {side} are not in the ranks' order: they run {quoted(labels[:4])}. Its "
                f"{other} do not name their ranks, so they may be in either order. Give rows and "
                "columns the same labels."
            )
    return as_written, as_written


def _check_same_ranks(senders: list[str], receivers: list[str]) -> None:
    """Labels may differ in their words, as "from 3" and "to 3" do, but not in their numbers."""
    key: Callable[[str], object] = _without_direction
    if _by_rank(senders) and _by_rank(receivers):
        key = _stated_rank
    elif all(len(set(map(_pattern, side))) == 1 for side in (senders, receivers)):
        if len(_numbers(senders[0])) != len(_numbers(receivers[0])):  # node1/gpu4 and rank12
            return
        key = _numbers if _numbers(senders[0]) else key
    columns = set(map(key, receivers))
    for label in senders:
        if key(label) not in columns:
            raise NimbleError(
                f"The row {quoted(label)} has no column with that label. Give every rank a row "
                "and a column, and label them alike."
            )


def _order(labels: list[str], side: str) -> list[int] | None:
    """The labels' positions by rank, or None if they carry no numbers to sort by."""
    if not labels:
        return None
    label, times = Counter(labels).most_common(1)[0]
    if times > 1:
        raise NimbleError(
            f"{times} {side}s have the label {quoted(label)}. Give each rank a label of its own, "
            "such as rank12 or node1/gpu4."
        )
    keys = _by_rank(labels) or _by_host(labels, _GPU) or _by_numbers(labels)
    if not (keys := keys or _by_host(labels, _LAST_NUMBER)):
        patterns = list(map(_pattern, labels))
        usual, times = Counter(patterns).most_common(1)[0]
        if 2 * times > len(labels):
            odd = next((each for each in labels if _pattern(each) != usual), labels[0])
            raise NimbleError(
                f"The {side} label {quoted(odd)} is not numbered like the others, so its rank is "
                "unknown. Label all ranks alike, such as rank12 or node1/gpu4."
            )
        return None
    return sorted(range(len(labels)), key=keys.__getitem__)


def _by_rank(labels: list[str]) -> list[tuple[int, ...]]:
    """For labels that state a rank of the group, whatever else they say."""
    return _if_distinct(list(filter(None, map(_stated_rank, labels))), labels)


def _by_numbers(labels: list[str]) -> list[tuple[int, ...]]:
    """For labels that differ in their numbers alone. The first number counts most."""
    if len(set(map(_pattern, labels))) > 1:
        return []
    keys = list(map(_numbers, labels))
    changing = sum(len(set(place)) > 1 for place in zip(*keys, strict=True))
    if changing > 1 and _GPU_OR_HOST.search(labels[0]):
        raise NimbleError(
            f"In the label {quoted(labels[0])}, either number may be the host's. Write labels "
            "like node1/gpu4, or rank12."
        )
    return _if_distinct(keys, labels)


def _by_host(labels: list[str], gpu_pattern: re.Pattern[str]) -> list[tuple[int, ...]]:
    """For a host and a GPU, in either order. Hosts with no numbers keep the file's order."""
    hosts, gpus = [], []
    for label in labels:
        if not (found := list(gpu_pattern.finditer(label))):
            return []
        hosts.append(label[: found[-1].start(1)] + label[found[-1].end(1) :])
        gpus.append(int(found[-1][1]))
    names = list(dict.fromkeys(hosts))
    places = _by_numbers(names)
    if not places and len(set(gpus)) == len(labels):  # numbered through the whole job
        return [(gpu,) for gpu in gpus] if gpu_pattern is _GPU else []
    places = places or [(place,) for place in range(len(names))]
    place_of = dict(zip(names, places, strict=True))
    keys = [(*place_of[host], gpu) for host, gpu in zip(hosts, gpus, strict=True)]
    return _if_distinct(keys, labels)


def _if_distinct(keys: list[tuple[int, ...]], labels: list[str]) -> list[tuple[int, ...]]:
    return keys if len(set(keys)) == len(labels) else []


def _pattern(label: str) -> str:
    return _DIGITS.sub("0", label)


def _stated_rank(label: str) -> tuple[int, ...]:
    return tuple(map(int, _RANK.findall(label)[:1]))


def _numbers(label: str) -> tuple[int, ...]:
    return tuple(map(int, _DIGITS.findall(label)))


def _without_direction(label: str) -> str:
    return re.sub(r"^(from|to|src|dst)[ _:]", "", label)
