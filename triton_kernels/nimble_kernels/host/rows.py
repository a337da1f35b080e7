"""Moving and summing rows: copy_segments, scatter_rows and reduce_rows."""

from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from nimble_kernels.copy_segments import Segments
from nimble_kernels.host.arrays import borrow
from nimble_kernels.host.jit import compiled
from nimble_kernels.host.links import link_rows
from nimble_kernels.host.windows import own_row, pointers_of
from nimble_kernels.link_rows import Links
from nimble_kernels.reduce_rows import reduce_rows_reference
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, RowMap, Rows, Step
from nimble_kernels.scatter_rows import Launch, copy_rows_reference, scatter_rows_reference
from nimble_kernels.windows import stamps_differ

# NumPy has no bf16, so its bits stand for it. Other dtypes take the torch references.
_NUMBERS = {torch.float32: np.float32, torch.bfloat16: np.uint16}


def _widen(number: Any) -> Any:
    """To fp32. Only compiled code calls this and `_narrow`, through their overloads."""


def _narrow(number: Any, like: np.ndarray) -> Any:
    """To the dtype of `like`, rounding to the nearest even."""


@overload(_widen)
def _(number):  # type: ignore[no-untyped-def]
    if number == numba.uint16:
        return lambda number: np.uint32(np.uint32(number) << 16).view(np.float32)
    return lambda number: number


@overload(_narrow)
def _(number, like):  # type: ignore[no-untyped-def]
    def to_bf16(number, like):  # type: ignore[no-untyped-def]
        bits = np.float32(number).view(np.uint32)
        return np.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if number == number else 0x7FC0)

    return to_bf16 if like.dtype == numba.uint16 else lambda number, like: number


@compiled
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(len(source)):  # several times quicker than numba's slice assignment
        target[i] = source[i]


@compiled
def _copy_all(source: np.ndarray, arena: np.ndarray, target: np.ndarray, table: np.ndarray) -> None:
    for i in range(len(table)):
        read, write, length = table[i, 2], table[i, 4], table[i, 5]
        out_of, into = source if table[i, 1] else arena, target if table[i, 3] else arena
        _copy(into[write : write + length], out_of[read : read + length])


def copy_segments(
    source: Tensor, arena: Tensor, target: Tensor, segments: Segments, step: int
) -> None:
    table = segments.table[segments.first[step] : segments.first[step + 1]]
    if len(table):
        _copy_all(*(borrow(each, np.uint8) for each in (source, arena, target)), table)


def _weights(rows: Rows, row_map: RowMap) -> tuple:
    """The first arguments of `_scatter_weights` and `_return_weights`."""
    assert rows.weights is not None and rows.expert_weights is not None
    size, (*_, at, _, choices) = rows.weights.element_size(), rows.wire
    weights = borrow(rows.weights, np.uint8).reshape(*rows.weights.shape, size)
    expert_weights = borrow(rows.expert_weights, np.uint8).reshape(-1, size)
    arena = borrow(rows.arena, np.uint8)
    return (
        weights,
        arena,
        expert_weights,
        pointers_of(rows),
        *map(Tensor.numpy, row_map),
        at,
        choices,
    )


@compiled
def _scatter_weights(
    weights: np.ndarray,
    arena: np.ndarray,
    expert_weights: np.ndarray,
    pointers: np.ndarray,
    slots: np.ndarray,
    order: np.ndarray,
    at: int,
    choices: int,
    first: int,
    count: int,
) -> None:
    top_k, size = weights.shape[1:]
    for item in range(first, first + count):
        own = slots[item, top_k]
        held = own_row(arena, pointers, max(own, 0))
        for k in range(top_k if own < 0 else choices):
            for byte in range(size):
                if own < 0:
                    value = weights[-1 - own, order[-1 - own, k], byte]
                else:
                    value = held[at + k * size + byte]
                if slots[item, k] >= 0 and slots[item, k] & TO_EXPERT:
                    expert_weights[slots[item, k] >> 2, byte] = value
                for j in range(top_k) if choices > 1 else range(k, k + 1):
                    if slots[item, j] >= 0 and not slots[item, j] & TO_EXPERT:
                        arena[slots[item, j] >> 2, at + k % choices * size + byte] = value


@compiled
def _scatter(
    tokens: np.ndarray,
    arena: np.ndarray,
    expert_rows: np.ndarray,
    pointers: np.ndarray,
    slots: np.ndarray,
    first: int,
    count: int,
) -> None:
    for item in range(first, first + count):
        own = slots[item, -1]
        row = tokens[-1 - own] if own < 0 else own_row(arena, pointers, own)[: tokens.shape[1]]
        for slot in slots[item, :-1]:
            if slot >= 0:
                _copy((expert_rows if slot & TO_EXPERT else arena)[slot >> 2], row)


def _tags(rows: Rows, row_map: RowMap) -> tuple:
    """The first arguments of `_copy_tags` and `_check_tags`."""
    arena, at = borrow(rows.arena, np.int32), rows.wire.routes_at // 4
    return arena, pointers_of(rows), at, rows.tag, row_map.slots.numpy()


@compiled
def _copy_tags(
    arena: np.ndarray,
    pointers: np.ndarray,
    at: int,
    tag: int,
    slots: np.ndarray,
    first: int,
    count: int,
) -> bool:
    """Returns whether all items with slots had the tag."""
    for item in range(first, first + count):
        own = slots[item, -1]
        foreign = own >= 0 and own_row(arena, pointers, own)[at] != tag
        for slot in slots[item, :-1]:
            if slot >= 0 and foreign:
                return False
            if slot >= 0 and not slot & TO_EXPERT:
                arena[slot >> 2, at] = tag
    return True


@compiled
def _check_tags(
    arena: np.ndarray,
    pointers: np.ndarray,
    at: int,
    tag: int,
    slots: np.ndarray,
    first: int,
    count: int,
) -> bool:
    """Returns whether all of the items' rows had the tag."""
    for item in range(first, first + count):
        for slot in slots[item, :-1]:
            if slot >= 0 and not slot & TO_EXPERT and arena[slot >> 2, at] != tag:
                return False
        if slots[item, -1] >= 0:
            own_row(arena, pointers, slots[item, -1])[at] = tag
    return True


def scatter_rows(rows: Rows, row_map: RowMap, links: Links | None, fp8: bool) -> Launch:
    if stamps_differ(rows.windows, rows.tag):
        return scatter_rows_reference(rows, row_map, links, fp8)
    link = None if links is None else link_rows(rows, row_map, links)
    tags = _tags(rows, row_map) if links is None else ()
    matrices = (
        *(borrow(each, np.uint8) for each in rows[:3]),
        pointers_of(rows),
        row_map.slots.numpy(),
    )
    weights = None if rows.weights is None else _weights(rows, row_map)

    def launch(step: Step) -> None:
        if link is not None:
            link(step)
        elif fp8 or not _copy_tags(*tags, *step[:2]):
            return scatter_rows_reference(rows, row_map, None, fp8)(step)
        if fp8:
            return copy_rows_reference(rows, row_map, step, fp8)
        if weights is not None:
            _scatter_weights(*weights, *step[:2])
        return _scatter(*matrices, *step[:2])

    return launch


@compiled
def _return_weights(
    weights: np.ndarray,
    arena: np.ndarray,
    expert_weights: np.ndarray,
    pointers: np.ndarray,
    slots: np.ndarray,
    order: np.ndarray,
    at: int,
    choices: int,
    first: int,
    count: int,
) -> None:
    top_k, size = weights.shape[1:]
    for item in range(first, first + count):
        own = slots[item, top_k]
        held = own_row(arena, pointers, max(own, 0))
        for k in range(top_k if own < 0 else choices):
            slot = slots[item, k]
            for byte in range(size):
                if slot == -1:
                    value = np.uint8(0)
                elif slot >= 0 and slot & TO_EXPERT:
                    value = expert_weights[slot >> 2, byte]
                else:
                    row = slot >> 2 if slot >= 0 else -2 - slot
                    value = arena[row, at + k % choices * size + byte]
                if own < 0:
                    weights[-1 - own, order[-1 - own, k], byte] = value
                else:
                    held[at + k * size + byte] = value


@compiled
def _reduce(
    tokens: np.ndarray,
    arena: np.ndarray,
    expert_rows: np.ndarray,
    pointers: np.ndarray,
    scales: np.ndarray,
    slots: np.ndarray,
    first: int,
    count: int,
) -> None:
    hidden = tokens.shape[1]
    total, part = np.zeros(hidden, np.float32), np.zeros(hidden, np.float32)
    for item in range(first, first + count):
        begun = False
        for slot in slots[item, :-1]:
            if slot < 0:
                continue
            if begun and slot & NEW_SUM:
                for i in range(hidden):
                    total[i], part[i] = total[i] + _widen(_narrow(part[i], tokens)), 0
            scale = scales[slot >> 2] if len(scales) and slot & TO_EXPERT else np.float32(1)
            term, begun = (expert_rows if slot & TO_EXPERT else arena)[slot >> 2], True
            for i in range(hidden):
                part[i] += _widen(term[i]) * scale
        own = slots[item, -1]
        row = tokens[-1 - own] if own < 0 else own_row(arena, pointers, own)
        for i in range(hidden):
            row[i] = _narrow(total[i] + _widen(_narrow(part[i], tokens)), tokens)
            total[i] = part[i] = 0


def reduce_rows(rows: Rows, row_map: RowMap, scales: Tensor | None) -> Launch:
    if rows.tokens.dtype not in _NUMBERS or stamps_differ(rows.windows, rows.tag):
        return reduce_rows_reference(rows, row_map, scales)
    matrices = [borrow(each, _NUMBERS[rows.tokens.dtype]) for each in rows[:3]]
    factors = np.empty(0, np.float32) if scales is None else borrow(scales, np.float32)
    weights, tags = None if rows.weights is None else _weights(rows, row_map), _tags(rows, row_map)

    def launch(step: Step) -> None:
        if not _check_tags(*tags, *step[:2]):
            return reduce_rows_reference(rows, row_map, scales)(step)
        _reduce(*matrices, pointers_of(rows), factors, row_map.slots.numpy(), *step[:2])
        if weights is not None:
            _return_weights(*weights, *step[:2])
        return None

    return launch
