"""count_routes and pack_counts for CPU tensors."""

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.count_routes import EXPERT, TokenLists, token_stride
from nimble_kernels.host.arrays import as_array
from nimble_kernels.host.jit import compiled
from nimble_kernels.pack_counts import SUMMARY_LENGTH, SUMMARY_SETS, RecordSpec

_FIRST_KEY, _END_KEY, _LEVEL, _DISTINCT = range(4)  # the columns of `TokenLists.ranges`
_FIRST_ENTRY, _FIRST_EXPERT = 1, 2  # columns of `RecordSpec.starts`


@compiled
def key_of(expert: int, keys: np.ndarray) -> int:
    """Return the key of an expert id, as described at `TokenLists.keys`."""
    return keys[expert] if 0 <= expert < len(keys) else len(keys) + (expert == -1)


@compiled
def _count_routes(
    expert_ids: np.ndarray,  # [T, K] int64
    keys: np.ndarray,  # [E] int32
    ranges: np.ndarray,  # [lists, 4] int32
    num_blocks: int,
    stride: int,
) -> tuple[np.ndarray, np.ndarray]:
    num_tokens, top_k = expert_ids.shape
    counts = np.zeros((len(ranges), num_blocks), np.int32)
    places = np.empty((3, num_tokens, top_k), np.int32)
    list_of_key = np.full((3, len(keys) + 2), -1)
    for i in range(len(ranges)):
        for key in range(ranges[i, _FIRST_KEY], ranges[i, _END_KEY]):
            list_of_key[ranges[i, _LEVEL], key] = i

    last_position = np.full(len(ranges), -1)  # of the latest token that joined each list
    for position in range(num_tokens):
        block = ((position + 1) * num_blocks - 1) // num_tokens
        for level in range(3):
            token = position if level == EXPERT else position * stride % num_tokens
            for k in range(top_k):
                i = list_of_key[level, key_of(expert_ids[token, k], keys)]
                if i >= 0:
                    is_duplicate = ranges[i, _DISTINCT] and last_position[i] == position
                    counts[i, block] += not is_duplicate
                    places[level, token, k] = counts[i, block] - 1
                    last_position[i] = position
    return counts, places


def count_routes(expert_ids: Tensor, lists: TokenLists, blocks: int) -> tuple[Tensor, Tensor]:
    """Count the rows of each list, and return `counts` and `places`."""
    counts, places = _count_routes(
        as_array(expert_ids, np.int64),
        lists.keys.numpy(),
        lists.ranges.numpy(),
        blocks,
        token_stride(len(expert_ids)),
    )
    return torch.from_numpy(counts), torch.from_numpy(places)


@compiled
def _pack_counts(
    counts: np.ndarray,  # [all lists, blocks] int32
    header: np.ndarray,  # [any] int32
    starts: np.ndarray,  # [records + 1, 3] int32
    lists: np.ndarray,  # [any] int32
    sets: np.ndarray,  # [all lists] int32
    record_experts: int,
    length: int,
) -> tuple[np.ndarray, np.ndarray]:
    rows_before = np.empty(counts.shape, np.int32)
    totals = np.zeros(len(counts), np.int32)
    summary = np.zeros(SUMMARY_LENGTH, np.int32)
    for i in range(len(counts)):
        for block in range(counts.shape[1]):
            rows_before[i, block] = totals[i]
            totals[i] += counts[i, block]
        for set_id in range(SUMMARY_SETS):
            rows = totals[i] * (sets[i] >> set_id & 1)
            summary[set_id] += rows
            summary[SUMMARY_SETS + set_id] = max(summary[SUMMARY_SETS + set_id], rows)
            summary[2 * SUMMARY_SETS + set_id] += rows > 0

    packed = np.empty(length, np.int32)
    written = 0
    for record in range(len(starts) - 1):
        first_expert = starts[record, _FIRST_EXPERT]
        for part in (header, summary, totals[first_expert : first_expert + record_experts]):
            for number in part:
                packed[written] = number
                written += 1
        for i in lists[starts[record, _FIRST_ENTRY] : starts[record + 1, _FIRST_ENTRY]]:
            for block in range(counts.shape[1]):
                packed[written] = rows_before[i, block] + counts[i, block]
                written += 1
    return packed, rows_before


def pack_counts(counts: Tensor, header: Tensor, records: RecordSpec) -> tuple[Tensor, Tensor]:
    """Write the records of the count gather, and return `packed` and `rows_before`."""
    packed, rows_before = _pack_counts(
        counts.numpy(),
        header.numpy(),
        records.starts.numpy(),
        records.lists.numpy(),
        records.sets.numpy(),
        records.experts,
        records.length,
    )
    return torch.from_numpy(packed), torch.from_numpy(rows_before)
