"""The types that describe a benchmark case: its size, and the workload of each of its steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.simulator import Workload, stock_rows
from nimble_moe.workloads.routing import Routing

TRANSFER_ROW_BYTES = 512  # of the rows that a generated all-to-all sends


class Size(NamedTuple):
    """How large and how skewed generated cases are. Each field is a flag of the command line.

    Attributes:
        megabytes: What the busiest rank of an all-to-all sends or receives.
        hot_share: The fraction of each rank's data that goes to the hot rank of a hotspot.
        tokens: The tokens on the average rank of a dispatch.
        hidden: The hidden size of those tokens, which are bf16.
    """

    megabytes: float = 48
    hot_share: float = 0.9
    tokens: int = 1024
    hidden: int = 1024


class Call(NamedTuple):
    """One step of a case.

    Attributes:
        workload: A Routing for a dispatch and its combine, or else an integer matrix
            [senders, receivers] of the rows in one all-to-all.
        row_bytes: The size of each row.
    """

    workload: Workload
    row_bytes: int

    @property
    def is_dispatch(self) -> bool:
        """Whether the step is a dispatch and its combine, rather than one all-to-all."""
        return isinstance(self.workload, Routing)

    @property
    def busiest_rank_bytes(self) -> int:
        """The most bytes that one rank sends or receives on the stock path."""
        return busiest_rank_rows(self.workload) * self.row_bytes

    @property
    def shape(self) -> tuple[int, ...]:
        """The bytes of a row and, for a dispatch, the number of experts and top-k."""
        if not isinstance(self.workload, Routing):
            return (self.row_bytes,)
        return self.row_bytes, self.workload.num_experts, self.workload.expert_ids[0].shape[1]


class Case(NamedTuple):
    """A workload for every step number, made on demand and the same on every rank.

    Attributes:
        title: The heading of the case in tables and reports.
        row_bytes: The size of a row in every step, unless there is a `recorded_call`.
        workload: Gives a step's workload, as in a Call.
        num_file_steps: The steps in the case's file, after which it starts again. It is 0 for a
            generated case.
        layer_name: Gives a step's label in the picture of the experts' loads.
        recorded_call: Gives a step of a recording, whose calls differ in kind and in shape.
    """

    title: str
    row_bytes: int
    workload: Callable[[int], Workload]
    num_file_steps: int = 0
    layer_name: Callable[[int], str] = "step {}".format
    recorded_call: Callable[[int], Call] | None = None

    def call(self, step: int) -> Call:
        """Return the workload and the row size of a step."""
        if self.recorded_call:
            return self.recorded_call(step)
        return Call(self.workload(step), self.row_bytes)

    def last_steps(self, num_steps: int) -> "Case":
        """Return a case of only the last `num_steps` steps of this case's file."""
        first = max(self.num_file_steps - num_steps, 0)
        return self._replace(
            workload=lambda step: self.workload(first + step),
            num_file_steps=self.num_file_steps - first,
            layer_name=lambda step: self.layer_name(first + step),
            recorded_call=lambda step: self.call(first + step),
        )


def busiest_rank_rows(workload: Workload) -> int:
    """Return the most rows that one rank sends or receives on the stock path."""
    rows = stock_rows(workload)
    return int(max(rows.sum(0).max(), rows.sum(1).max()))


def median_index(values: Sequence[float]) -> int:
    """Return the index of the median. If two values are in the middle, take the larger."""
    return int(np.argsort(values, kind="stable")[len(values) // 2])
