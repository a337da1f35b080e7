"""From expert ids to tables: count_routes, place_routes, link_routes and fill_runs."""

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.count_routes import EXPERT, GPU, NODE, Lists
from nimble_kernels.host.arrays import borrow
from nimble_kernels.host.jit import compiled
from nimble_kernels.tables import as_matrix


@compiled
def _key(expert: int, keys: np.ndarray) -> int:
    return keys[expert] if 0 <= expert < len(keys) else len(keys) + (expert == -1)


@compiled
def _fill_lists(
    ids: np.ndarray, keys: np.ndarray, ranges: np.ndarray, ends: np.ndarray, places: np.ndarray
) -> None:
    """Each choice takes the place `ends[list, block]`, and moves that on by one."""
    list_of = np.full((3, len(keys) + 2), -1)
    for i in range(len(ranges)):
        for key in range(ranges[i, 0], ranges[i, 1]):
            list_of[ranges[i, 2], key] = i
    last_token, count = np.full(len(ranges), -1), len(ids)
    for token in range(count):
        block = ((token + 1) * ends.shape[1] - 1) // count
        for k in range(ids.shape[1]):
            key = _key(ids[token, k], keys)
            for level in range(3):
                i = list_of[level, key]
                if i >= 0:
                    ends[i, block] += not (ranges[i, 3] and last_token[i] == token)
                    places[level, token, k], last_token[i] = ends[i, block] - 1, token


def _walk(expert_ids: Tensor, lists: Lists, ends: np.ndarray) -> np.ndarray:
    places = np.full((3, *expert_ids.shape), -1, np.int32)
    _fill_lists(
        borrow(expert_ids, np.int64), lists.keys.numpy(), lists.ranges.numpy(), ends, places
    )
    return places


def count_routes(expert_ids: Tensor, lists: Lists, blocks: int) -> Tensor:
    counts = np.zeros((len(lists.ranges), blocks), np.int32)
    _walk(expert_ids, lists, counts)
    return torch.from_numpy(counts)


def place_routes(expert_ids: Tensor, lists: Lists, counts: Tensor) -> Tensor:
    starts = counts.numpy().cumsum(dtype=np.int32).reshape(counts.shape) - counts.numpy()
    return torch.from_numpy(_walk(expert_ids, lists, starts))


@compiled
def _link(ids: np.ndarray, keys: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, top_k = ids.shape
    parents, choices = np.empty(3 * count * top_k, np.int32), np.empty(count * top_k, np.int32)
    order = np.empty(top_k, np.int64)
    for token in range(count):
        for k in range(top_k):  # an insertion sort by key
            slot = k
            while slot and _key(ids[token, order[slot - 1]], keys) > _key(ids[token, k], keys):
                order[slot] = order[slot - 1]
                slot -= 1
            order[slot] = k
        for slot in range(top_k - 1, -1, -1):  # backwards, so that a shared place keeps its first
            k = order[slot]
            expert, gpu = places[EXPERT, token, k], places[GPU, token, k]
            node = places[NODE, token, k]
            if gpu >= 0:
                choices[expert], parents[expert] = token * top_k + k, gpu * top_k + slot
                parents[gpu] = (node if node >= 0 else token) * top_k + slot
            if node >= 0:
                parents[node] = token * top_k + slot
    return parents, choices


def link_routes(expert_ids: Tensor, lists: Lists, places: Tensor) -> tuple[Tensor, Tensor]:
    parents, choices = _link(borrow(expert_ids, np.int64), lists.keys.numpy(), places.numpy())
    return torch.from_numpy(parents), torch.from_numpy(choices)


@compiled
def _fill(table: np.ndarray, indices: np.ndarray, runs: np.ndarray) -> None:
    for run in range(len(runs)):
        length, value, at = runs[run, 0], runs[run, 1], runs[run, 2]
        stride, index = runs[run, 3], runs[run, 4]
        for i in range(length):
            table[at + i * stride + (indices[index + i] if index >= 0 else 0)] = value + i


def fill_runs(table: Tensor, indices: Tensor, runs: np.ndarray) -> None:
    _fill(table.numpy(), indices.numpy(), as_matrix(runs))
