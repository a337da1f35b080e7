"""Detects rows that belong to a different pass, and turns whatever is made from them into NaN.

A forward dispatch follows a count gather, which proves that all ranks are in the same call. The
other three passes have no such check. If ranks ran them in different orders, a rank could take the
rows of one pass for those of another. So in those passes every arena row carries an int32 *tag*
that names its pass. An item that is made from a row with the wrong tag becomes NaN. If it travels
further, it carries the inverted tag, so that the next rank rejects it too.

On the window route, ranks in different passes could overwrite parts of each other's rows and leave
the tags intact. So each rank also writes its tag into its window, as a *stamp*. If any stamp
differs, every item becomes NaN.

The Triton functions here are inlined into scatter_rows and reduce_rows. They return a `nan_mask`:
an int32 that is 0 if all is well and -1 otherwise. A value that is ORed with -1 has all bits set,
which is NaN.
"""

from functools import partial

import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton
from nimble_kernels.routing_weights import weights_as_bytes
from nimble_kernels.row_map import TO_EXPERT, PassTensors
from nimble_kernels.views import as_bytes, bytes_per_row
from nimble_kernels.windows import MappedWindows, load_rows, store_rows

_NAN_BYTE = 0xFF


@triton.jit
def tag_pointer(row: tl.tensor, TAG_OFFSET: tl.constexpr) -> tl.tensor:
    """Return an int32 pointer to the tag of the row that begins at the uint8 pointer `row`."""
    return (row + TAG_OFFSET).to(tl.pointer_type(tl.int32))


@triton.jit
def check_stamps(
    stamps: tl.tensor,  # [NUM_WINDOWS] int32
    tag: tl.tensor,
    NUM_WINDOWS: tl.constexpr,
) -> tl.tensor:
    """Return a `nan_mask` that is set if any window's stamp is not `tag`."""
    i = tl.arange(0, 32 if NUM_WINDOWS <= 32 else 256)
    return tl.min(tl.where(tl.load(stamps + i, mask=i < NUM_WINDOWS, other=tag) == tag, 0, -1))


@triton.jit
def scatter_tag(
    tag: tl.tensor,
    item_row: tl.tensor,  # [ROW_BYTES] uint8, read unless the item is a token
    arena: tl.tensor,  # [any, ROW_BYTES] uint8, written
    item_slots: tl.tensor,  # [K + 1] int32
    nan_mask: tl.tensor,  # from check_stamps, or 0
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    TAG_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> tl.tensor:
    """Check one item's tag and tag its copies in the arena. Return the item's `nan_mask`."""
    k = tl.arange(0, PADDED_K)
    location = tl.load(item_slots + K).to(tl.int64)
    slot = tl.load(item_slots + k, mask=k < K, other=-1).to(tl.int64)
    found = tl.load(tag_pointer(item_row, TAG_OFFSET), mask=location >= 0, other=tag)
    nan_mask = tl.where(found == tag, nan_mask, -1)
    to_arena = (slot >= 0) & ((slot & 1) == 0)  # not TO_EXPERT
    copy_tags = tag_pointer(arena + (slot >> 2) * ROW_BYTES, TAG_OFFSET)
    tl.store(copy_tags, tag ^ nan_mask, mask=to_arena)
    return nan_mask


@triton.jit
def check_slot_tags(
    tag: tl.tensor,
    arena: tl.tensor,  # [any, ROW_BYTES] uint8
    item_slots: tl.tensor,  # [K + 1] int32
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    TAG_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> tl.tensor:
    """Return a `nan_mask` that is set if any arena row in the item's slots has the wrong tag."""
    k = tl.arange(0, PADDED_K)
    slot = tl.load(item_slots + k, mask=k < K, other=-1).to(tl.int64)
    in_arena = (slot >= 0) & ((slot & 1) == 0)  # not TO_EXPERT
    slot_tags = tag_pointer(arena + (slot >> 2) * ROW_BYTES, TAG_OFFSET)
    found = tl.load(slot_tags, mask=in_arena, other=tag)
    return tl.min(tl.where(found == tag, 0, -1))


def stamps_differ(windows: MappedWindows | None, tag: int) -> bool:
    """Return whether any window's stamp is not `tag`. On a GPU this makes the host wait."""
    if windows is None or windows.stamps is None:
        return False
    return bool((windows.stamps != tag).any())


def scatter_tags_reference(tensors: PassTensors, items: Tensor) -> None:
    """After a scatter: tag the copies, and overwrite those of items with a wrong tag with NaN.

    Args:
        tensors: The tensors of the pass.
        items: [N, K + 1] int64, the step's rows of `RowMap.slots`.
    """
    wire, tag = tensors.wire, tensors.tag
    slots, location = items[:, :-1], items[:, -1:]
    columns = slice(wire.routes_offset, wire.routes_offset + 4)
    found = load_rows(tensors.arena, tensors.windows, location[:, 0].clamp(min=0), columns)
    has_wrong_tag = (location >= 0) & (found.view(torch.int32) != tag)
    is_invalid = (slots >= 0) & (has_wrong_tag | stamps_differ(tensors.windows, tag))
    to_expert = (slots >= 0) & (slots & TO_EXPERT != 0)
    to_arena = (slots >= 0) & (slots & TO_EXPERT == 0)
    _arena_tags(tensors)[slots[to_arena] >> 2] = torch.where(is_invalid[to_arena], ~tag, tag).int()

    invalid_expert_rows = slots[is_invalid & to_expert] >> 2
    invalid_arena_rows = slots[is_invalid & to_arena] >> 2
    expert_bytes = as_bytes(tensors.expert_rows).view(-1, bytes_per_row(tensors.expert_rows))
    expert_bytes[invalid_expert_rows] = _NAN_BYTE
    tensors.arena[invalid_arena_rows, : wire.payload] = _NAN_BYTE
    if tensors.weights is not None:
        _, arena_weights, expert_weights = weights_as_bytes(tensors)
        expert_weights[invalid_expert_rows] = _NAN_BYTE
        arena_weights[invalid_arena_rows] = _NAN_BYTE


def reduce_tags_reference(tensors: PassTensors, items: Tensor) -> None:
    """After a reduction: tag the sums, and overwrite those that met a wrong tag with NaN.

    Args:
        tensors: The tensors of the pass.
        items: [N, K + 1] int64, the step's rows of `RowMap.slots`.
    """
    wire, tag = tensors.wire, tensors.tag
    slots, location = items[:, :-1], items[:, -1]
    in_arena = (slots >= 0) & (slots & TO_EXPERT == 0)
    is_invalid = (in_arena & (_arena_tags(tensors)[(slots >> 2) * in_arena] != tag)).any(1)
    is_invalid |= stamps_differ(tensors.windows, tag)
    is_row = location >= 0
    store = partial(store_rows, tensors.arena, tensors.windows)
    store(location[is_row], wire.routes_offset, torch.where(is_invalid[is_row], ~tag, tag).int())

    invalid_tokens = -1 - location[is_invalid & ~is_row]
    invalid_rows = location[is_invalid & is_row]
    as_bytes(tensors.tokens).view(-1, wire.payload)[invalid_tokens] = _NAN_BYTE
    store(invalid_rows, 0, tensors.arena.new_full((len(invalid_rows), wire.payload), _NAN_BYTE))
    if tensors.weights is not None:
        token_weights, arena_weights, _ = weights_as_bytes(tensors)
        token_weights[invalid_tokens] = _NAN_BYTE
        nans = arena_weights.new_full((len(invalid_rows), *arena_weights.shape[1:]), _NAN_BYTE)
        store(invalid_rows, wire.weights_offset, nans)


def _arena_tags(tensors: PassTensors) -> Tensor:
    """View each arena row's tag, as [rows] int32."""
    return tensors.arena.view(torch.int32)[:, tensors.wire.routes_offset // 4]
