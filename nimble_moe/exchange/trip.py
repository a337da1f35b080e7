"""One dispatch's way to the experts and back, as tables on the device.

Going out copies rows along the tree; coming back sums along it. Each is the other's backward pass,
so a trip serves all four with no new plan and no sync. It holds no activation and no buffer, so
any number of trips can wait between forward and backward.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nimble_kernels import Kernels
from nimble_kernels.copy_segments import Segments
from nimble_kernels.scatter_fp8 import fp8_row_bytes
from nimble_kernels.tables import RowTree, Step, aligned, as_bytes, as_copied
from nimble_moe.exchange.lists import Census
from nimble_moe.exchange.rounds import run_rounds
from nimble_moe.exchange.streams import Flight
from nimble_moe.exchange.tables import Blueprint
from nimble_moe.exchange.transport import Transport
from nimble_moe.planning.layout import Layout


@dataclass(frozen=True, eq=False)
class Trip:
    transport: Transport
    kernels: Kernels
    layout: Layout
    tree: RowTree
    steps: list[Step]
    tokens: int
    # Weights are one number a row, so they go straight to their experts' ranks.
    choices: Tensor  # the choice t * K + k behind each weight that we send
    by_source: Tensor  # [R]: each expert row's place among the weights that we receive
    weights_sent: list[int]
    weights_received: list[int]

    @classmethod
    def build(
        cls,
        transport: Transport,
        kernels: Kernels,
        layout: Layout,
        blueprint: Blueprint,
        census: Census,
        parents: Tensor,
        choices: Tensor,
        shape: torch.Size,
    ) -> "Trip":
        """Swap manifests and fill the tables. `shape` is that of the expert ids."""
        sent = parents.new_empty(sum(blueprint.manifest_sent))
        received = parents.new_empty(sum(blueprint.manifest_received))
        segments, packed = Segments(blueprint.manifest, 1, parents.device), as_bytes(sent)
        kernels.copy_segments(as_bytes(parents), packed, packed, segments, 0)
        splits = blueprint.manifest_received, blueprint.manifest_sent
        transport.exchange(received, sent, *splits, part="the manifests")
        table = parents.new_full((blueprint.sections[-1].stop,), -1)
        kernels.fill_runs(table, received, blueprint.runs)
        slots, address, entry, by_source = (table[section] for section in blueprint.sections)
        tokens, top_k = shape
        tree = RowTree(address, entry, slots.view(-1, top_k))
        ours = census.choices[transport.rank], census.choices[:, transport.rank]
        out, into = (each.sum(axis=1).tolist() for each in ours)
        return cls(
            transport, kernels, layout, tree, blueprint.steps, tokens,
            choices[: sum(out)], by_source, out, into,
        )  # fmt: skip

    @property
    def rows(self) -> int:
        return self.by_source.shape[0]

    def spread(self, flight: Flight, tokens: Tensor, fp8: bool = False) -> Tensor:
        """Tokens [T, H] to the experts' rows [R, H]."""
        tokens, hidden = aligned(tokens), tokens.shape[1]
        rows = tokens.new_empty(self.rows, hidden)
        scatter = self.kernels.scatter_fp8 if fp8 else self.kernels.scatter_rows
        width, dtype = (fp8_row_bytes(hidden), torch.uint8) if fp8 else (hidden, tokens.dtype)
        with flight.issue(tokens, rows):
            arena = tokens.new_empty(self.layout.arena_rows, width, dtype=dtype)
            matrices = [each if fp8 else as_copied(each) for each in (tokens, arena, rows)]

            def launch(t: int) -> None:
                scatter(*matrices, self.tree, self.steps[t])

            run_rounds(self.transport, self.layout, arena, launch, transposed=False)
        return rows

    def collect(self, flight: Flight, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """The experts' rows [R, H], times `weights` if given, summed into tokens [T, H]."""
        rows, hidden = aligned(rows), rows.shape[1]
        tokens = rows.new_empty(self.tokens, hidden)
        with flight.issue(tokens, rows, *([] if weights is None else [weights])):
            arena = rows.new_empty(self.layout.arena_rows, hidden)

            def launch(t: int) -> None:
                self.kernels.reduce_rows(tokens, arena, rows, self.tree, self.steps[t], weights)

            run_rounds(self.transport, self.layout, arena, launch, transposed=True)
        return tokens

    def send_weights(self, flight: Flight, weights: Tensor) -> Tensor:
        """[T, K] to [R]."""
        routed = weights.new_empty(self.rows)
        with flight.issue(weights, routed):
            sent = weights.flatten().index_select(0, self.choices)
            received = self._swap(sent, self.weights_received, self.weights_sent)
            torch.index_select(received, 0, self.by_source, out=routed)
        return routed

    def return_weights(self, flight: Flight, routed: Tensor) -> Tensor:
        """[R] to [T, K], with zeros where a choice was no expert."""
        weights = routed.new_zeros(self.tokens, self.tree.slots.shape[1])
        with flight.issue(weights, routed):
            sent = routed.new_empty(self.rows)
            sent[self.by_source] = routed
            weights.view(-1)[self.choices] = self._swap(
                sent, self.weights_sent, self.weights_received
            )
        return weights

    def _swap(self, sent: Tensor, receive_splits: list[int], send_splits: list[int]) -> Tensor:
        received = sent.new_empty(sum(receive_splits))
        into, out_of = (as_bytes(each).view(-1, sent.element_size()) for each in (received, sent))
        self.transport.exchange(into, out_of, receive_splits, send_splits, part="the weights")
        return received
