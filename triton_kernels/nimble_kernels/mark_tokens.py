"""Writes a bitmap of each expert's tokens, for a count gather after which experts may be lent.

A token goes to a GPU once, however many of its experts are there. When loans move experts between
GPUs, the new number of rows therefore depends on which tokens those experts have in common. Counts
cannot tell that, but bitmaps can, at one bit for each token and expert.

Bit i of word w stands for position 32 * w + i of the shuffled order (see count_routes.py), so each
block of tokens is a range of bits.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, tl, triton
from nimble_kernels.count_routes import token_stride

WORD_BITS = 32
_EXPERT_TILE = 32  # the experts that one program marks


@triton.jit(do_not_specialize=["num_tokens", "stride", "num_words"])
def _mark_tokens(
    expert_ids: tl.tensor,  # [T, K] int64
    bitmaps: tl.tensor,  # [E, num_words] int32, written
    num_tokens: tl.tensor,
    stride: tl.tensor,  # of the shuffled order
    num_words: tl.tensor,
    K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
) -> None:
    """Write one word of one tile of experts. The grid is (words, tiles)."""
    word = tl.program_id(0).to(tl.int64)
    experts = tl.program_id(1) * EXPERT_TILE + tl.arange(0, EXPERT_TILE)
    bit = tl.arange(0, 32)  # WORD_BITS
    position = word * 32 + bit
    first_choice = position * stride % tl.maximum(num_tokens, 1) * K
    is_chosen = tl.zeros([32, EXPERT_TILE], tl.int32)
    for k in range(K):
        ids = tl.load(expert_ids + first_choice + k, mask=position < num_tokens, other=-1)
        is_chosen |= (ids[:, None] == experts[None, :]).to(tl.int32)
    words = tl.sum(is_chosen << bit[:, None], axis=0)
    tl.store(bitmaps + experts.to(tl.int64) * num_words + word, words, mask=experts < NUM_EXPERTS)


def mark_tokens(expert_ids: Tensor, num_experts: int, num_words: int) -> Tensor:
    """Mark the tokens that chose each expert.

    Args:
        expert_ids: [T, K] int64. Ids that name no expert are ignored.
        num_experts: E.
        num_words: The length of a bitmap, at least 1. Positions beyond it are left out.

    Returns:
        [E, num_words] int32.
    """
    num_tokens, top_k = expert_ids.shape
    bitmaps = expert_ids.new_empty((num_experts, num_words), dtype=torch.int32)
    _mark_tokens[num_words, cdiv(num_experts, _EXPERT_TILE)](
        expert_ids,
        bitmaps,
        num_tokens,
        token_stride(num_tokens),
        num_words,
        top_k,
        num_experts,
        _EXPERT_TILE,
    )
    return bitmaps


def mark_tokens_reference(expert_ids: Tensor, num_experts: int, num_words: int) -> Tensor:
    """Do what `mark_tokens` does, in plain torch."""
    num_tokens, device = len(expert_ids), expert_ids.device
    position = torch.arange(min(num_tokens, num_words * WORD_BITS), device=device)
    ids = expert_ids[position * token_stride(num_tokens) % max(num_tokens, 1)]
    is_chosen = ids.new_zeros(num_experts + 1, num_words * WORD_BITS)
    is_chosen[ids.where((ids >= 0) & (ids < num_experts), num_experts), position[:, None]] = 1
    bits = is_chosen[:-1].view(num_experts, num_words, WORD_BITS)
    return (bits << torch.arange(WORD_BITS, device=device)).sum(2).int()
