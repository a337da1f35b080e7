"""The lists that a rank sorts its tokens into, and every rank's counts of them.

In order, the lists are: one for each expert; one for each target of the planner, which is each GPU
and then each node; and one for ids that are out of range.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.count_routes import EXPERT, GPU, NODE, Lists
from nimble_kernels.tables import as_matrix, stack_records, upload
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import compiled
from nimble_moe.planning.routes import gateway_nodes, sends_per_node
from nimble_moe.planning.schedule import block_count

_RANGE = np.dtype([(name, np.int32) for name in ("low", "high", "level", "distinct")])


@dataclass(frozen=True, eq=False)
class Sorter:
    """How one rank counts its tokens. Every rank's record has the same length."""

    lists: Lists
    experts: int
    targets: int
    blocks: int

    @classmethod
    def of(
        cls, fabric: Fabric, rank: int, experts: int, dedup: bool, device: torch.device
    ) -> "Sorter":
        size, nodes, local = fabric.size, len(fabric.members), experts // fabric.size
        # Keys fix the order of sums: our own node's GPUs first, then the other nodes in order.
        order = np.where(fabric.node_of == fabric.node_of[rank], -1, fabric.node_of) * dedup
        first = np.argsort(np.argsort(order, kind="stable")) * local
        keys = (first[:, None] + np.arange(local)).ravel()
        parts = [(keys, keys + 1, EXPERT, False), (first, first + local, GPU, dedup)]
        targets = size
        if dedup and sends_per_node(fabric):
            low = np.array([first[ranks[0]] for ranks in fabric.members])
            span = np.array([len(ranks) * local for ranks in fabric.members])
            through_gateway = np.isin(np.arange(nodes), gateway_nodes(fabric, rank))
            parts.append((low, low + span * through_gateway, NODE, True))
            targets += nodes
        ranges = stack_records(_RANGE, [*parts, (experts, experts + 1, EXPERT, False)])
        lists = Lists(upload(keys.astype(np.int32), device), upload(as_matrix(ranges), device))
        return cls(lists, experts, targets, block_count(size, targets))

    def record(self, counts: Tensor) -> Tensor:
        return torch.cat(self.parts(counts))

    def parts(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """What other ranks need of count_routes' result: all totals, and the targets' blocks."""
        return counts.sum(1, dtype=torch.int32), counts[self.experts : -1].view(-1)

    def blank_record(self) -> Tensor:
        """What a rank with bad input sends."""
        length = len(self.lists.ranges) + self.targets * self.blocks
        return self.lists.keys.new_zeros(length)

    def census(self, records: np.ndarray) -> "Census":
        return Census(self.experts, *_unpack(records, self.experts, self.targets, self.blocks))


@dataclass(frozen=True, eq=False)
class Census:
    """All ranks' counts for one dispatch."""

    experts: int
    lengths: np.ndarray  # [sources, lists]
    ends: np.ndarray  # [sources, targets, blocks + 1]: a target's rows before each block

    @property
    def out_of_range(self) -> np.ndarray:
        return self.lengths[:, -1]

    @cached_property
    def choices(self) -> np.ndarray:
        """[sources, destinations, local experts]"""
        size = len(self.lengths)
        return self.lengths[:, : self.experts].reshape(size, size, -1)

    @cached_property
    def per_expert(self) -> np.ndarray:
        """[experts]: rows from all sources."""
        return self.lengths[:, : self.experts].sum(axis=0)


@compiled
def _unpack(
    records: np.ndarray, experts: int, targets: int, blocks: int
) -> tuple[np.ndarray, np.ndarray]:
    size, lists = len(records), experts + targets + 1
    lengths, ends = (
        np.empty((size, lists), np.int64),
        np.empty((size, targets, blocks + 1), np.int64),
    )
    for source in range(size):
        for i in range(lists):
            lengths[source, i] = records[source, i]
        for target in range(targets):
            total = ends[source, target, 0] = 0
            for block in range(blocks):
                total += records[source, lists + target * blocks + block]
                ends[source, target, block + 1] = total
    return lengths, ends
