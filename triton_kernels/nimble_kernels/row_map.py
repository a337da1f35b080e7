"""The index map of one dispatch, and the format of a row between GPUs.

An *item* is a row that this rank handles: one of its tokens, or a row that has arrived in the
*arena*, which holds the send and receive buffers. Each item has a *slot* for each of its token's K
choices, in the order of their keys. A slot says where the row goes next for that choice:

    address * 4 + flags    to this row of the arena or, with TO_EXPERT, of the experts' input
    -2 - address           to this row of the arena, where an earlier slot already puts it
    -1                     nowhere

scatter_rows copies each item to its slots, and reduce_rows sums the slots into the item. The slots
from one NEW_SUM to the next are added and rounded before they join the item's total. Those groups
are a GPU's experts or a node's GPUs, so a sum has the same bits wherever its parts are added.
"""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from nimble_kernels.windows import Windows

TO_EXPERT, NEW_SUM = 1, 2
MOST_ROWS = 1 << 29  # what a slot can address


class RowMap(NamedTuple):
    # [items, K + 1] int32: the slots, then the item's own arena row, or -1 - t for token t.
    slots: Tensor
    order: Tensor  # [T, K] int32: the choice k behind each slot of a token


class WireFormat(NamedTuple):
    """An arena row is its payload, then its routes, then its weights. Offsets are in bytes.

    The routes are three int32 arrays with an entry for each choice that the row carries: the
    expert, the token's place in that expert's list, and its place in the list of that expert's GPU.

    Only a forward dispatch carries routes. The other passes follow no count gather that would line
    the ranks up, so in their place a row has an int32 *tag*, which names the pass. Whatever is made
    from a row with another tag has all bits set, which is NaN, and goes on with the tag inverted.
    """

    payload: int
    routes_at: int
    weights_at: int
    row_bytes: int
    choices: int  # K if a token is sent once for all of them, and otherwise 1


@lru_cache(maxsize=256)
def wire_format(payload: int, choices: int, weight_bytes: int, routes: bool) -> WireFormat:
    """The format for `payload` bytes, with routes or else a tag. `weight_bytes` may be 0."""
    routes_at = _padded(payload)
    weights_at = _padded(routes_at + (12 * choices if routes else 4), weight_bytes or 1)
    return WireFormat(
        payload, routes_at, weights_at, _padded(weights_at + choices * weight_bytes), choices
    )


class Rows(NamedTuple):
    """The tensors of one pass. All are contiguous and start on a 16-byte boundary."""

    tokens: Tensor  # [T, H]
    arena: Tensor  # [any, wire.row_bytes] uint8
    expert_rows: Tensor  # [R, H]
    wire: WireFormat
    weights: Tensor | None = None  # [T, K]. If given, they travel inside the rows.
    expert_weights: Tensor | None = None  # [R]
    tag: int = 0  # as in a WireFormat: under 2**31
    windows: Windows | None = None  # if given, the arena is the start of the first of them


class Step(NamedTuple):
    """The items of one launch, and the segments that describe them to link_rows."""

    first_item: int
    items: int
    first_segment: int
    end_segment: int


def _padded(length: int, multiple: int = 16) -> int:
    return length + -length % multiple
