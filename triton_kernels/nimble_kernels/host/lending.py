"""mark_tokens and reassign_choices for CPU tensors."""

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.count_routes import token_stride
from nimble_kernels.host.arrays import as_array
from nimble_kernels.host.jit import compiled
from nimble_kernels.mark_tokens import WORD_BITS
from nimble_kernels.reassign_choices import END_POSITION, FIRST_POSITION, RANGE_EXPERT, SLOT_ID


@compiled
def _mark_tokens(expert_ids: np.ndarray, bitmaps: np.ndarray, stride: int) -> None:
    num_tokens = len(expert_ids)
    for position in range(min(num_tokens, bitmaps.shape[1] * WORD_BITS)):
        for expert in expert_ids[position * stride % num_tokens]:
            if 0 <= expert < len(bitmaps):
                bitmaps[expert, position // WORD_BITS] |= 1 << position % WORD_BITS


def mark_tokens(expert_ids: Tensor, num_experts: int, num_words: int) -> Tensor:
    """Return each expert's bitmap, [E, num_words] int32."""
    bitmaps = np.zeros((num_experts, num_words), np.int32)
    _mark_tokens(as_array(expert_ids, np.int64), bitmaps, token_stride(len(expert_ids)))
    return torch.from_numpy(bitmaps)


@compiled
def _reassign_choices(
    expert_ids: np.ndarray, ranges: np.ndarray, local_experts: int, spare_experts: int, stride: int
) -> np.ndarray:
    num_tokens, top_k = expert_ids.shape
    new_ids = np.empty((num_tokens, top_k), np.int64)
    for token in range(num_tokens):
        for k in range(top_k):
            expert = expert_ids[token, k]
            new_ids[token, k] = expert + max(expert, 0) // local_experts * spare_experts
    for row in ranges:
        for position in range(row[FIRST_POSITION], min(row[END_POSITION], num_tokens)):
            token = position * stride % num_tokens
            for k in range(top_k):
                if expert_ids[token, k] == row[RANGE_EXPERT]:
                    new_ids[token, k] = row[SLOT_ID]
    return new_ids


def reassign_choices(
    expert_ids: Tensor, ranges: Tensor, local_experts: int, spare_experts: int
) -> Tensor:
    """Return each choice's new id, [T, K] int64."""
    ids, stride = as_array(expert_ids, np.int64), token_stride(len(expert_ids))
    return torch.from_numpy(
        _reassign_choices(ids, ranges.numpy(), local_experts, spare_experts, stride)
    )
