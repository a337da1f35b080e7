"""The index map that tells the row kernels where each row goes, and the format of a row in transit.

Terms
-----
The *arena* is one 2-D tensor that holds a rank's temporary send and receive buffers. A *choice* is
one of a token's K (expert, weight) pairs. A *pass* is one of a layer's four exchanges: dispatch,
combine, or the backward of either.

An *item* is a row that this rank handles: one of the rank's tokens, or a row that has arrived in
its arena. One Triton program handles one item.

A *slot* is an int32 that says where an item goes next for one choice. An item has K slots, in the
order of their experts' keys (see count_routes.py):

    row * 4 + flags   Go to this row of the arena or, with TO_EXPERT, of the experts' input.
    -2 - row          Go to this row of the arena, where an earlier slot already puts the item.
    -1                Go nowhere: the choice has no expert, or another rank takes care of it.

After its slots, an item has its *location*: -1 - t if it is token t, and otherwise its arena row.

A *segment* is a run of consecutive items that come from one source rank and are treated alike. The
host knows only counts, so it describes the items as a few segments. In a forward dispatch the
kernel expands the segments into slots (fill_slots.py), and the other three passes reuse the slots.

scatter_rows copies each item to its slots. reduce_rows sums the slots back into the item. The slots
from one NEW_SUM flag to the next form a *partial sum*, which is added and rounded before it joins
the item's total. A partial sum covers one GPU's experts or one node's GPUs, so the total has the
same bits whichever rank adds each part.

Example
-------
Node 0 has ranks 0 and 1, node 1 has ranks 2 and 3, and rank r holds experts 2r and 2r + 1. Token 0
of rank 0 chooses experts 1, 5 and 6. It stays on its source's rail, with no relay: it crosses the
network once, to rank 2, which passes it on to rank 3. So it is an item on three ranks. With made-up
row numbers:

    rank  segment  the item is   for expert 1   for expert 5   for expert 6   slots, location
    0     TOKENS   token 0       expert row 7   arena row 2    the same row   31, 10, -4,  -1
    2     FAN_OUT  arena row 9   nowhere        expert row 3   arena row 4    -1, 15, 18,   9
    3     DELIVER  arena row 6   nowhere        nowhere        expert row 0   -1, -1,  3,   6

Here 31 is 7 * 4 + TO_EXPERT + NEW_SUM, 10 is 2 * 4 + NEW_SUM, and -4 is -2 - 2. Between the
launches, collectives move rank 0's arena row 2 to rank 2's row 9, and rank 2's row 4 to rank 3's
row 6. Combine reads the table upwards. Rank 3 writes expert row 0 to arena row 6, rank 2 adds
expert row 3 and arena row 4 into arena row 9, and rank 0 adds expert row 7 and arena row 2 into
token 0.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from nimble_kernels.windows import MappedWindows

# The flags of a slot. Triton code writes them as literals and names them in a comment, because
# Triton compares every global that a kernel reads at each launch.
TO_EXPERT = 1
NEW_SUM = 2
MAX_SLOT_ROWS = 1 << 29  # the number of rows that a slot can address


class RowMap(NamedTuple):
    """The index map of one dispatch on one rank. The forward dispatch fills it.

    Attributes:
        slots: [items, K + 1] int32, each item's slots and then its location.
        order: [T, K] int32. Slot j of token t belongs to the token's choice `order[t, j]`.
    """

    slots: Tensor
    order: Tensor


class WireFormat(NamedTuple):
    """The layout of an arena row: its payload, then its routes or its tag, then its weights.

    A row's "routes" are its router's choices, and have nothing to do with the route of a dispatch.
    Only a forward dispatch carries them. They are three int32 arrays of `choices` entries: the
    expert, the token's place in that expert's list, and its place in the list of that expert's GPU.
    The other passes carry one int32 tag at the same offset (see tags.py).

    Attributes:
        payload: The bytes of the token's vector, with which the row begins.
        routes_offset: The byte at which the routes or the tag begin.
        weights_offset: The byte at which the routing weights begin, if the pass carries them.
        row_bytes: The length of the whole row, a multiple of 16.
        choices: How many choices a row carries: K if a token is sent once for all of its choices
            (dedup mode), and otherwise 1.
    """

    payload: int
    routes_offset: int
    weights_offset: int
    row_bytes: int
    choices: int


@lru_cache(maxsize=256)
def wire_format(payload: int, choices: int, weight_bytes: int, routes: bool) -> WireFormat:
    """Lay out the arena rows of one pass.

    Args:
        payload: The bytes of one token's vector on the wire.
        choices: How many choices a row carries, K or 1.
        weight_bytes: The size of one routing weight, or 0 if the pass carries none.
        routes: True for a forward dispatch, whose rows carry routes instead of a tag.

    Returns:
        The offsets of a row's parts, and its length.
    """
    routes_offset = _round_up(payload, 16)
    routes_bytes = 12 * choices if routes else 4
    weights_offset = _round_up(routes_offset + routes_bytes, weight_bytes or 1)
    row_bytes = _round_up(weights_offset + choices * weight_bytes, 16)
    return WireFormat(payload, routes_offset, weights_offset, row_bytes, choices)


class PassTensors(NamedTuple):
    """What the row kernels read and write in one pass.

    scatter_rows reads the tokens' side and writes the experts' side. reduce_rows does the opposite.
    Every tensor is contiguous and starts on a 16-byte boundary.

    Attributes:
        tokens: [T, H], any dtype.
        arena: [any, wire.row_bytes] uint8.
        expert_rows: [R, H], in the dtype of `tokens`, sorted by local expert.
        wire: The layout of an arena row.
        weights: [T, K], any dtype. If given, the weights travel inside the rows.
        expert_weights: [R], in the dtype of `weights`, and given together with them.
        tag: The number, under 2**31, that names this pass (see tags.py).
        windows: Given on the window route. The arena is then the start of the first window.
    """

    tokens: Tensor
    arena: Tensor
    expert_rows: Tensor
    wire: WireFormat
    weights: Tensor | None = None
    expert_weights: Tensor | None = None
    tag: int = 0
    windows: MappedWindows | None = None


class ItemRange(NamedTuple):
    """The consecutive items that one launch of a row kernel handles: one step of an exchange.

    Attributes:
        first_item: The index of the first item in `RowMap.slots`.
        items: The number of items.
        first_segment: The first of the segments that describe the items. Only a forward dispatch
            reads segments.
        end_segment: One past the last of those segments.
    """

    first_item: int
    items: int
    first_segment: int
    end_segment: int


# What scatter_rows and reduce_rows return: a function that runs the kernel on one step's items.
Launch = Callable[[ItemRange], None]


def _round_up(length: int, multiple: int) -> int:
    return length + -length % multiple
