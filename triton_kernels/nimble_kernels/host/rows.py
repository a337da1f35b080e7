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
from nimble_kernels.reduce_rows import reduce_rows_reference
from nimble_kernels.tables import RowTree, Step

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


@compiled
def _scatter(
    tokens: np.ndarray, arena: np.ndarray, rows: np.ndarray, address: np.ndarray,
    entry: np.ndarray, slots: np.ndarray, start: int, relays: int, landings: int, stop: int,
) -> None:  # fmt: skip
    for item in range(start, stop):
        row = (tokens if item < relays else arena)[address[item]]
        target = arena if item < landings else rows
        for slot in slots[entry[item]]:
            if slot >= 0:
                _copy(target[slot], row)


def scatter_rows(tokens: Tensor, arena: Tensor, rows: Tensor, tree: RowTree, step: Step) -> None:
    if step.start < step.stop:
        matrices = (borrow(each, np.uint8) for each in (tokens, arena, rows))
        _scatter(*matrices, *map(Tensor.numpy, tree), *step)


@compiled
def _reduce(
    tokens: np.ndarray, arena: np.ndarray, rows: np.ndarray, weights: np.ndarray,
    address: np.ndarray, entry: np.ndarray, slots: np.ndarray,
    start: int, relays: int, landings: int, stop: int,
) -> None:  # fmt: skip
    total = np.zeros(rows.shape[1], np.float32)
    for item in range(start, stop):
        source = arena if item < landings else rows
        for slot in slots[entry[item]]:
            if slot >= 0:
                weight = weights[slot] if len(weights) and item >= landings else np.float32(1)
                copy = source[slot]
                for i in range(len(total)):
                    total[i] += _widen(copy[i]) * weight
        row = (tokens if item < relays else arena)[address[item]]
        for i in range(len(total)):
            row[i], total[i] = _narrow(total[i], row), 0


def reduce_rows(
    tokens: Tensor, arena: Tensor, rows: Tensor, tree: RowTree, step: Step, weights: Tensor | None
) -> None:
    if rows.dtype not in _NUMBERS:
        reduce_rows_reference(tokens, arena, rows, tree, step, weights)
    elif step.start < step.stop:
        matrices = (borrow(each, _NUMBERS[rows.dtype]) for each in (tokens, arena, rows))
        scales = np.empty(0, np.float32) if weights is None else borrow(weights, np.float32)
        _reduce(*matrices, scales, *map(Tensor.numpy, tree), *step)
