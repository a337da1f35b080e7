"""Works out which rank each row and column label of a CSV stands for.

A table's rows are often sorted as text, which puts rank10 before rank2, so the order in the file
cannot be trusted. Each scheme of labels ("rank12", "node1/gpu4", "7") has a function that turns the
labels into sort keys, and the first scheme that gives every label a different key is used.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from nimble_moe.errors import NimbleError, quoted

# Patterns for the words in a normalized label or corner that give a direction.
SENDER_WORD = r"(from|src|source|send(er)?)s?(?![a-z])"
RECEIVER_WORD = r"(to|dst|dest(ination)?|recv|receiver|target)s?(?![a-z])"

_DIGITS = re.compile(r"\d{1,18}")
_RANK = re.compile(r"(?<!local.)(?<![a-z])rank[ _:=-]?(\d{1,9})")
_GPU_WORD = r"(?<![a-z])(?:gpu|cuda|device|dev|local.?rank|g)[ _:=-]?(\d{1,9})(?!\d)"
# A host may be called gpu12 too. So that is a GPU only as the last number, or before a host's name.
_GPU = re.compile(rf"{_GPU_WORD}(?=\D*$|\W{{0,3}}(?:[@(]|on |_?node|_?host|n\d))")
_GPU_OR_HOST = re.compile(rf"{_GPU_WORD}\D*[a-z]\d+$")  # such as "gpu0-x1"
_LAST_NUMBER = re.compile(r"(?<=[:/ _.-])(\d{1,9})$")

_SortKey = tuple[int, ...]


class RankOrders(NamedTuple):
    """Where each rank is in a table. Both lists are indexed by rank."""

    rows: list[int]
    columns: list[int]


def normalize_label(label: str) -> str:
    """Drop letter case, extra spaces and Markdown emphasis. R's "V3" and "3.0" become "3"."""
    label = " ".join(unicodedata.normalize("NFKC", label).casefold().strip("*`'").split())
    number = re.fullmatch(r"v?(\d{1,9}(\.0+|(\.\d{1,20})?e\+\d\d)?)", label)
    return f"{float(number[1]):.12g}" if number else label


def is_numbering(labels: list[str]) -> bool:
    """Return whether normalized labels are consecutive numbers from 0 or 1, in any order."""
    return any(set(labels) == set(numbers) for numbers in _numberings(len(labels)))


def _numberings(size: int) -> list[list[str]]:
    return [[str(number) for number in range(first, first + size)] for first in (0, 1)]


def rank_orders(row_labels: list[str], column_labels: list[str], size: int) -> RankOrders:
    """Find each rank's row and column.

    Args:
        row_labels: The normalized label of each row, or [] if rows have none.
        column_labels: The same for the columns.
        size: The number of rows, and of columns.

    Returns:
        The positions by rank. Without labels that say otherwise, they are the file's order.

    Raises:
        NimbleError: If labels repeat, do not match between rows and columns, or leave the order
            ambiguous.
    """
    # Under `srun -l`, each task may print its own row after its number: "3: ...".
    are_task_numbers = bool(row_labels) and all(re.fullmatch(r"\d+:", x) for x in row_labels)
    row_labels = [label.removesuffix(":") for label in row_labels]
    file_order = list(range(size))
    rows = _sort_by_rank(row_labels, "row")
    columns = _sort_by_rank(column_labels, "column")

    if row_labels and set(row_labels) == set(column_labels):
        if rows is None and row_labels != column_labels:
            raise NimbleError(
                "The table's rows and columns are in different orders, and labels such as "
                f"{quoted(row_labels[0])} do not show which is the rank order. Put rank numbers in "
                "the labels, or sort both rows and columns by rank."
            )
        column_of = {label: column for column, label in enumerate(column_labels)}
        rows = rows or file_order
        return RankOrders(rows, [column_of[row_labels[row]] for row in rows])

    # R and pandas number rows or columns that have no names. Such numbers are not ranks.
    rows_are_numbered = row_labels in _numberings(size)
    if rows_are_numbered and not are_task_numbers:
        rows = None
    if column_labels in _numberings(size):
        columns = None
    if are_task_numbers and rows:
        return RankOrders(rows, columns or file_order)

    have_common_label = bool(set(row_labels) & set(column_labels))
    are_only_numbered = rows_are_numbered and rows is None and columns is None
    if (have_common_label or (rows and columns)) and not are_only_numbered:
        _check_same_ranks(row_labels, column_labels)
    if rows and columns:
        return RankOrders(rows, columns)
    if rows and rows != file_order:
        raise _one_sided_order_error(row_labels, side="rows", other_side="columns")
    if columns and columns != file_order:
        raise _one_sided_order_error(column_labels, side="columns", other_side="rows")
    return RankOrders(file_order, file_order)


def _one_sided_order_error(labels: list[str], side: str, other_side: str) -> NimbleError:
    return NimbleError(
        f"The table's {side} are not in the ranks' order: they run {quoted(labels[:4])}. Its "
        f"{other_side} do not name their ranks, so they could follow either the {side} or the "
        "ranks. Give rows and columns the same labels."
    )


def _check_same_ranks(row_labels: list[str], column_labels: list[str]) -> None:
    """Check that each row has a column. Their words may differ, as in "from 3" and "to 3"."""
    identity: Callable[[str], object] = _strip_direction
    if _keys_from_ranks(row_labels) and _keys_from_ranks(column_labels):
        identity = _stated_rank
    elif _share_template(row_labels) and _share_template(column_labels):
        num_numbers = len(_numbers(row_labels[0]))
        if num_numbers != len(_numbers(column_labels[0])):
            return  # schemes such as node1/gpu4 and rank12 cannot be compared
        if num_numbers:
            identity = _numbers
    columns = set(map(identity, column_labels))
    for label in row_labels:
        if identity(label) not in columns:
            raise NimbleError(
                f"The row {quoted(label)} has no column with that label. Give every rank a row "
                "and a column, both with the same label."
            )


def _sort_by_rank(labels: list[str], side: str) -> list[int] | None:
    """Return the labels' positions in rank order, or None if they have no numbers to sort by.

    `side` is "row" or "column", for error messages.
    """
    if not labels:
        return None
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise NimbleError(
            f"{count} {side}s have the label {quoted(label)}. Give each rank a different label, "
            "such as rank12 or node1/gpu4."
        )
    keys = (
        _keys_from_ranks(labels)
        or _keys_from_host_and_gpu(labels, _GPU)
        or _keys_from_numbers(labels)
        or _keys_from_host_and_gpu(labels, _LAST_NUMBER)
    )
    if keys:
        return sorted(range(len(labels)), key=keys.__getitem__)

    # If most labels follow one template, the others are probably mistyped.
    usual, count = Counter(map(_template, labels)).most_common(1)[0]
    if 2 * count > len(labels):
        outlier = next((label for label in labels if _template(label) != usual), labels[0])
        raise NimbleError(
            f"The {side} label {quoted(outlier)} is not numbered like the others, so its rank is "
            "unknown. Write all labels in one form, such as rank12 or node1/gpu4."
        )
    return None


# Each _keys_from function returns a sort key for each label, or [] if its scheme does not apply.


def _keys_from_ranks(labels: list[str]) -> list[_SortKey]:
    """Handle labels that state a rank, such as "rank 12 (host-3)", whatever else they say."""
    keys = [key for key in map(_stated_rank, labels) if key]
    return _if_distinct(keys, labels)


def _keys_from_numbers(labels: list[str]) -> list[_SortKey]:
    """Handle labels that differ only in their numbers. The first number is the most significant."""
    if not _share_template(labels):
        return []
    keys = list(map(_numbers, labels))
    num_varying = sum(len(set(values)) > 1 for values in zip(*keys, strict=True))
    if num_varying > 1 and _GPU_OR_HOST.search(labels[0]):
        raise NimbleError(
            f"In the label {quoted(labels[0])}, either number may be the host's, and the other the "
            "GPU's. Write labels like node1/gpu4, or rank12."
        )
    return _if_distinct(keys, labels)


def _keys_from_host_and_gpu(labels: list[str], gpu_pattern: re.Pattern[str]) -> list[_SortKey]:
    """Handle labels with a host and a GPU's number, in either order.

    The last match of `gpu_pattern` is the GPU, and the rest of the label is the host. Hosts are
    sorted by their numbers, or stay in the file's order if they have none.
    """
    hosts = []
    gpus = []
    for label in labels:
        matches = list(gpu_pattern.finditer(label))
        if not matches:
            return []
        start, end = matches[-1].span(1)
        hosts.append(label[:start] + label[end:])
        gpus.append(int(label[start:end]))
    distinct_hosts = list(dict.fromkeys(hosts))
    host_keys = _keys_from_numbers(distinct_hosts)
    if not host_keys and len(set(gpus)) == len(labels):  # GPUs are numbered across the whole job
        return [(gpu,) for gpu in gpus] if gpu_pattern is _GPU else []
    host_keys = host_keys or [(position,) for position in range(len(distinct_hosts))]
    key_of_host = dict(zip(distinct_hosts, host_keys, strict=True))
    keys = [(*key_of_host[host], gpu) for host, gpu in zip(hosts, gpus, strict=True)]
    return _if_distinct(keys, labels)


def _if_distinct(keys: list[_SortKey], labels: list[str]) -> list[_SortKey]:
    """Return the keys if there is a different one for each label, and otherwise []."""
    return keys if len(set(keys)) == len(labels) else []


def _template(label: str) -> str:
    """Return the label with every number replaced by 0."""
    return _DIGITS.sub("0", label)


def _share_template(labels: list[str]) -> bool:
    return len(set(map(_template, labels))) == 1


def _stated_rank(label: str) -> _SortKey:
    """Return (12,) for a label that contains "rank12", or () for a label that states no rank."""
    match = _RANK.search(label)
    return (int(match[1]),) if match else ()


def _numbers(label: str) -> _SortKey:
    return tuple(map(int, _DIGITS.findall(label)))


def _strip_direction(label: str) -> str:
    return re.sub(r"^(from|to|src|dst)[ _:]", "", label)
