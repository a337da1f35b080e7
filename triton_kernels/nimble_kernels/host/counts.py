"""From expert ids to counts: count_routes and pack_counts."""

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.count_routes import EXPERT, Lists, token_stride
from nimble_kernels.host.arrays import borrow
from nimble_kernels.host.jit import compiled
from nimble_kernels.pack_counts import SETS, SUMMARY, Records


@compiled
def key_of(expert: int, keys: np.ndarray) -> int:
    return keys[expert] if 0 <= expert < len(keys) else len(keys) + (expert == -1)


@compiled
def _count(
    ids: np.ndarray, keys: np.ndarray, ranges: np.ndarray, blocks: int, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    count, top_k = ids.shape
    counts, places = np.zeros((len(ranges), blocks), np.int32), np.empty((3, *ids.shape), np.int32)
    list_of, last_turn = np.full((3, len(keys) + 2), -1), np.full(len(ranges), -1)
    for i in range(len(ranges)):
        for key in range(ranges[i, 0], ranges[i, 1]):
            list_of[ranges[i, 2], key] = i
    for turn in range(count):
        block = ((turn + 1) * blocks - 1) // count
        for level in range(3):
            token = turn if level == EXPERT else turn * stride % count
            for k in range(top_k):
                i = list_of[level, key_of(ids[token, k], keys)]
                if i >= 0:
                    counts[i, block] += not (ranges[i, 3] and last_turn[i] == turn)
                    places[level, token, k], last_turn[i] = counts[i, block] - 1, turn
    return counts, places


def count_routes(expert_ids: Tensor, lists: Lists, blocks: int) -> tuple[Tensor, Tensor]:
    ids, stride = borrow(expert_ids, np.int64), token_stride(len(expert_ids))
    counts, places = _count(ids, *map(Tensor.numpy, lists), blocks, stride)
    return torch.from_numpy(counts), torch.from_numpy(places)


@compiled
def _pack(
    counts: np.ndarray,
    header: np.ndarray,
    starts: np.ndarray,
    lists: np.ndarray,
    sets: np.ndarray,
    experts: int,
    length: int,
) -> tuple[np.ndarray, np.ndarray]:
    packed, before = np.empty(length, np.int32), np.empty(counts.shape, np.int32)
    totals, summary = np.zeros(len(counts), np.int32), np.zeros(SUMMARY, np.int32)
    for i in range(len(counts)):
        for block in range(counts.shape[1]):
            before[i, block] = totals[i]
            totals[i] += counts[i, block]
        for bit in range(SETS):
            rows = totals[i] * (sets[i] >> bit & 1)
            summary[bit] += rows
            summary[SETS + bit] = max(summary[SETS + bit], rows)
            summary[2 * SETS + bit] += rows > 0
    at = 0
    for record in range(len(starts) - 1):
        for part in (header, summary, totals[starts[record, 2] : starts[record, 2] + experts]):
            for number in part:
                packed[at], at = number, at + 1
        for i in lists[starts[record, 1] : starts[record + 1, 1]]:
            for block in range(counts.shape[1]):
                packed[at], at = before[i, block] + counts[i, block], at + 1
    return packed, before


def pack_counts(counts: Tensor, header: Tensor, records: Records) -> tuple[Tensor, Tensor]:
    packed, before = _pack(*map(Tensor.numpy, (counts, header, *records[:3])), *records[3:])
    return torch.from_numpy(packed), torch.from_numpy(before)
