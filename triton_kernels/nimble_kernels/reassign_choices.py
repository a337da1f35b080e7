"""Sends some of a lent expert's tokens to its borrowers, by giving their choices another id.

While experts are lent, each rank's spare slots count as further experts that follow its own. With
L local experts and S spare slots, expert e gets the id `e // L * (L + S) + e % L`, and slot s of
rank r has the id `r * (L + S) + L + s`. The other kernels then need to know nothing of loans.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, next_power_of_2, tl, triton
from nimble_kernels.count_routes import token_stride

# The columns of a range: the choices of one expert, between two positions of the shuffled order,
# that go to one spare slot.
RANGE_COLUMNS = 4
RANGE_EXPERT, FIRST_POSITION, END_POSITION, SLOT_ID = range(RANGE_COLUMNS)
_TILE_CHOICES = 512  # the choices that one program takes


@triton.jit(do_not_specialize=["num_tokens", "stride", "num_ranges"])
def _reassign_choices(
    expert_ids: tl.tensor,  # [T, K] int64
    ranges: tl.tensor,  # [num_ranges, 4] int32
    new_ids: tl.tensor,  # [T, K] int64, written
    num_tokens: tl.tensor,
    stride: tl.tensor,  # of the shuffled order
    num_ranges: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    LOCAL_EXPERTS: tl.constexpr,
    SPARE_EXPERTS: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
) -> None:
    """Write the new ids of one tile of positions. The grid is (tiles,)."""
    position = (tl.program_id(0).to(tl.int64) * TOKEN_TILE + tl.arange(0, TOKEN_TILE))[:, None]
    k = tl.arange(0, PADDED_K)[None, :]
    choice = position * stride % num_tokens * K + k
    mask = (position < num_tokens) & (k < K)
    ids = tl.load(expert_ids + choice, mask=mask, other=-1)
    result = ids + tl.maximum(ids, 0) // LOCAL_EXPERTS * SPARE_EXPERTS
    i = 0
    while i < num_ranges:
        row = ranges + i * 4
        is_lent = (ids == tl.load(row)) & (position >= tl.load(row + 1))
        is_lent &= position < tl.load(row + 2)
        result = tl.where(is_lent, tl.load(row + 3).to(tl.int64), result)
        i += 1
    tl.store(new_ids + choice, result, mask=mask)


def reassign_choices(
    expert_ids: Tensor, ranges: Tensor, local_experts: int, spare_experts: int
) -> Tensor:
    """Give each choice the id of the expert or the spare slot that will compute it.

    Args:
        expert_ids: [T, K] int64, each an expert's id or -1.
        ranges: [any, 4] int32, with the columns RANGE_EXPERT to SLOT_ID. They do not overlap.
        local_experts: The experts of one rank.
        spare_experts: The spare slots of one rank.

    Returns:
        [T, K] int64. An id of -1 stays -1.
    """
    num_tokens, top_k = expert_ids.shape
    new_ids = torch.empty_like(expert_ids)
    padded_k = next_power_of_2(top_k)
    token_tile = max(_TILE_CHOICES // padded_k, 1)
    if num_tokens:
        _reassign_choices[cdiv(num_tokens, token_tile),](
            expert_ids,
            ranges,
            new_ids,
            num_tokens,
            token_stride(num_tokens),
            len(ranges),
            top_k,
            padded_k,
            local_experts,
            spare_experts,
            token_tile,
        )
    return new_ids


def reassign_choices_reference(
    expert_ids: Tensor, ranges: Tensor, local_experts: int, spare_experts: int
) -> Tensor:
    """Do what `reassign_choices` does, in plain torch."""
    num_tokens = len(expert_ids)
    positions = torch.arange(num_tokens, device=expert_ids.device)
    position = (positions * token_stride(num_tokens) % max(num_tokens, 1)).argsort()[:, None]
    new_ids = expert_ids + expert_ids.clamp(min=0) // local_experts * spare_experts
    for expert, first, end, slot_id in ranges:
        is_lent = (expert_ids == expert) & (position >= first) & (position < end)
        new_ids = torch.where(is_lent, slot_id, new_ids)
    return new_ids
