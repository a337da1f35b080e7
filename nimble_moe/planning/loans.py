"""Decides which hot experts are lent to which of their owners' local peers in one dispatch.

Every rank has a few *spare slots* after its own experts. A *loan* puts a copy of one expert into a
spare slot of another GPU of the same node, together with some of that expert's rows.

The layer waits for the group's busiest rank. So loans are chosen to minimise that rank's rows plus
the time that moving the weights takes, which is counted in rows too. A node lends no more than it
needs to keep up with the slowest node.

Loans depend only on the counts, the shapes and the topology as described, and never on a measured
time or rate. So all ranks find the same loans, and so do a recompute and a second run of the job.

Example: four GPUs have one expert each, with 900, 300, 200 and 200 rows, and one spare slot. The
copies that one GPU sends share its links. So a borrower may take more than it has room for, and
lend its own expert in turn. With one copy from each GPU, the lowest target that can be met is 450:

    loan   expert   borrower   rows   the GPUs' rows afterwards
    0      0        2          450    450  300  650  200
    1      2        3          200    450  300  450  400

With three copies of expert 0, all GPUs would have 400 rows. That is chosen only if 50 rows take
longer than two more copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import int64

from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.token_planner import TokenPlanner

# The columns of a loan.
LOAN_COLUMNS = 4
EXPERT, BORROWER, SLOT, ROWS = range(LOAN_COLUMNS)

FLOPS_PER_PARAMETER = 6  # for one row: two in the forward pass, and four in the backward pass
# A lent expert crosses NVLink for the forward pass, again for the backward pass, and as a gradient.
MOVES_PER_LOAN = 3
_MIN_SAVING = 50  # loans must save at least one in this many of the mean rank's rows
_MAX_PRICE = 1 << 40  # in rows: more than any dispatch has, and far from overflowing
_SEARCH_STEPS = 1024  # a node's target is found to one part in this many


class ExpertShape(NamedTuple):
    """What the cost of lending depends on, besides the counts.

    Attributes:
        hidden: the hidden size.
        parameters: the number of parameters of one expert.
        itemsize: the bytes of one element, which tokens and weights are taken to share.
    """

    hidden: int
    parameters: int
    itemsize: int


def typical_parameters(hidden: int) -> int:
    """Return the size of a gated expert that is half as wide as the tokens, as a guess."""
    return max(3 * hidden * hidden // 2, 1)


class LoanCosts(NamedTuple):
    """The seconds that a layer's experts and its loans take, forward and backward together.

    Attributes:
        per_row: the experts' time for one row.
        per_copy: the time to move one expert's weights, for each copy that the busiest GPU moves.
        fixed: what a node with loans spends once, on launches and on the lenders' gradients.
        per_joined_row: a borrower's time to join its two groups of rows, for each of them.
    """

    per_row: float
    per_copy: float
    fixed: float
    per_joined_row: float


@dataclass(frozen=True, eq=False)
class Loans:
    """The loans of all nodes in one dispatch.

    Attributes:
        table: [loans, 4] int64, with the columns EXPERT to ROWS.
        rows_per_expert: [experts] int64, the rows that the router gave each expert.
        rows_per_rank: [ranks] int64, the rows that each rank has to compute under these loans.
        seconds: the predicted time of the slowest node's experts and loans, forward and backward.
        placed_seconds: that of the busiest rank's experts without any loan.
    """

    table: np.ndarray
    rows_per_expert: np.ndarray
    rows_per_rank: np.ndarray
    seconds: float
    placed_seconds: float


class LoanPlanner:
    """Plans the loans of one group's layers of one shape. It needs no torch, and keeps no state.

    Args:
        planner: the group's, which knows its nodes, its links, its costs and its settings.
        num_experts: the experts of the whole group.
        spare_experts: each rank's spare slots.
        shape: the size of an expert.

    Attributes:
        costs: what follows from the arguments for this shape.
    """

    def __init__(
        self,
        planner: TokenPlanner,
        num_experts: int,
        spare_experts: int,
        shape: ExpertShape,
    ) -> None:
        fabric, costs = planner.fabric, planner.costs
        matmul_rate = 1e12 * planner.config.matmul_tflops or costs.matmul_rate
        self.spare_experts = spare_experts
        self._members = planner.rails.members
        self._num_ranks = fabric.size
        expert_bytes = shape.parameters * shape.itemsize
        # A lender fills a gradient of all its experts with zeros, which autograd then adds.
        gradient_bytes = 2 * expert_bytes * (num_experts // fabric.size)
        self.costs = LoanCosts(
            per_row=FLOPS_PER_PARAMETER * shape.parameters / matmul_rate,
            per_copy=MOVES_PER_LOAN * expert_bytes * _seconds_per_byte(fabric) / costs.nvlink_share,
            fixed=costs.loan_seconds + gradient_bytes / costs.loan_copy_rate,
            per_joined_row=2 * shape.hidden * shape.itemsize / costs.loan_copy_rate,
        )

    def plan(self, rows_per_expert: np.ndarray) -> Loans:
        """Choose the loans of one dispatch.

        Args:
            rows_per_expert: [experts] int64, the rows that each expert gets from all ranks.

        Returns:
            The loans, which may be none.
        """
        per_row, per_copy, fixed, per_joined_row = self.costs
        mean_rows = int(rows_per_expert.sum()) // self._num_ranks
        overhead = fixed + mean_rows * per_joined_row
        node_price, copy_price = (int(min(x / per_row, _MAX_PRICE)) for x in (overhead, per_copy))
        prices = node_price, copy_price, mean_rows // _MIN_SAVING
        rows = rows_per_expert.reshape(self._num_ranks, -1)
        table, rows_per_rank, slowest = _plan(rows, self._members, self.spare_experts, prices)
        busiest = int(rows.sum(axis=1).max())
        return Loans(table, rows_per_expert, rows_per_rank, slowest * per_row, busiest * per_row)


def lending_figures(calls: Sequence[Loans]) -> dict[str, float]:
    """Average the loans of some calls that have rows, as plain JSON.

    Returns:
        The busiest rank's rows over the mean as "skew_before" and "skew_after", the experts' time
        forward and backward as "seconds_before" and "seconds_after", which includes moving the
        weights, and the number of "loans".
    """
    figures = []
    for loans in calls:
        placed = loans.rows_per_expert.reshape(len(loans.rows_per_rank), -1).sum(axis=1)
        if placed.any():
            skews = placed.max() / placed.mean(), loans.rows_per_rank.max() / placed.mean()
            figures.append([*skews, loans.placed_seconds, loans.seconds, len(loans.table)])
    means = np.mean(figures or [[1, 1, 0, 0, 0]], axis=0).tolist()
    keys = "skew_before", "skew_after", "seconds_before", "seconds_after", "loans"
    return dict(zip(keys, means, strict=True))


def describe_lending(figures: dict[str, float], spare_experts: int) -> str:
    """Say in one sentence what lending would save, given what `lending_figures` returned."""
    subject = f"Lending with spare_experts={spare_experts}"
    if not figures["loans"]:
        return (
            f"{subject} would save nothing: the busiest rank has {figures['skew_before']:.2f} "
            "times the mean rows, and no loan inside a node is worth moving its weights."
        )
    before, after = (1e3 * figures[f"seconds_{side}"] for side in ("before", "after"))
    return (
        f"{subject} would take the busiest rank from {figures['skew_before']:.2f} to "
        f"{figures['skew_after']:.2f} times the mean rows, which saves {before - after:.2f} ms of "
        f"the experts' {before:.2f} ms in a layer, after the time to move the weights."
    )


def _seconds_per_byte(fabric: Fabric) -> float:
    """Return the longest time for which each GPU could need to send a byte to one local peer."""
    seconds = 0.0
    for distance in range(1, max(map(len, fabric.members))):
        sent = np.zeros((fabric.size, fabric.size))
        for ranks in fabric.members:
            sent[ranks, np.roll(ranks, distance)] = 1
        seconds = max(seconds, float((fabric.loads(sent) / fabric.rates).max()))
    return seconds


class _Node(NamedTuple):
    """One node while loans are tried on it. Its GPUs and experts are numbered from 0."""

    placed: np.ndarray  # [GPUs, local experts]: the rows as the router placed them
    left: np.ndarray  # [GPUs, local experts]: the rows that their owners still have
    load: np.ndarray  # [GPUs]: each GPU's rows, with those of its spare slots
    lent: np.ndarray  # [GPUs]: the copies that each GPU sends
    borrowed: np.ndarray  # [GPUs]: the spare slots that each GPU has filled
    loans: np.ndarray  # [GPUs * spare slots, 4], of which the first `borrowed.sum()` are set


@compiled
def _plan(
    rows: np.ndarray, members: np.ndarray, spare_experts: int, prices: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the loans, each rank's rows under them, and the slowest node's time in rows.

    `rows` is [ranks, local experts]. `prices` are in rows: a node's overhead if it has any loan,
    the price of each copy that its busiest GPU moves, and the least saving that is worth having.
    """
    overhead, per_copy, min_saving = prices
    # The group takes as long as the best that its slowest node can do.
    slowest = 0
    best_terms = np.zeros((len(members), 2), np.int64)  # each node's target and its most copies
    for i in range(len(members)):
        node = _make_node(rows, members[i], spare_experts)
        best = node.load[_busiest(node.load)]
        to_beat, max_copies = best - min_saving, int64(1)
        while best > slowest and max_copies < 2 * len(node.load):
            price = overhead + max_copies * per_copy
            target = _lowest_target(node, to_beat - price, max_copies)
            if target + price < to_beat:
                best = to_beat = target + price
                best_terms[i, 0], best_terms[i, 1] = target, max_copies
            max_copies += 1 if max_copies < 4 else max_copies
        slowest = max(slowest, best)

    table = np.empty((len(rows) * spare_experts, LOAN_COLUMNS), np.int64)
    rows_per_rank = np.empty(len(rows), np.int64)
    count, num_local = 0, rows.shape[1]
    for i in range(len(members)):
        node = _make_node(rows, members[i], spare_experts)
        if node.load[_busiest(node.load)] > slowest:
            target, max_copies = best_terms[i, 0], best_terms[i, 1]
            just_enough = slowest - overhead - max_copies * per_copy
            if not _lend(node, just_enough, max_copies, int64(0)):
                _lend(node, target, max_copies, int64(1))
        num_loans = 0
        for gpu in range(len(node.load)):
            rows_per_rank[members[i, gpu]] = node.load[gpu]
            num_loans += node.borrowed[gpu]
        for loan in node.loans[:num_loans]:
            owner = members[i, loan[EXPERT] // num_local]
            table[count, EXPERT] = owner * num_local + loan[EXPERT] % num_local
            table[count, BORROWER] = members[i, loan[BORROWER]]
            table[count, SLOT], table[count, ROWS] = loan[SLOT], loan[ROWS]
            count += 1
    return table[:count], rows_per_rank, slowest


@compiled
def _make_node(rows: np.ndarray, ranks: np.ndarray, spare_experts: int) -> _Node:
    """Return the node of `ranks`, which are padded with -1, with no loans yet."""
    num_gpus = 0
    for rank in ranks:
        num_gpus += rank >= 0
    by_expert = np.empty((2, num_gpus, rows.shape[1]), np.int64)
    by_gpu = np.empty((3, num_gpus), np.int64)
    loans = np.empty((num_gpus * spare_experts, LOAN_COLUMNS), np.int64)
    node = _Node(by_expert[0], by_expert[1], by_gpu[0], by_gpu[1], by_gpu[2], loans)
    for gpu in range(num_gpus):
        for expert in range(rows.shape[1]):
            node.placed[gpu, expert] = rows[ranks[gpu], expert]
    _undo_loans(node)
    return node


@inner
def _lowest_target(node: _Node, too_high: int, max_copies: int) -> int:
    """Bisect for the fewest rows that loans leave on every GPU. Return `too_high` if no fewer."""
    total = 0
    for load in node.load:
        total += load
    too_low, lowest = (total - 1) // len(node.load), too_high
    while lowest - too_low > 1 + too_low // _SEARCH_STEPS:
        target = (too_low + lowest) // 2
        if _lend(node, target, max_copies, int64(1)):
            lowest = target
        else:
            too_low = target
    return lowest


@inner
def _lend(node: _Node, target: int, max_copies: int, fills: int) -> bool:
    """Make new loans until no GPU has more than `target` rows. Return whether that succeeded.

    The busiest GPU lends its hottest expert to the idlest GPU that has a spare slot. Its last copy
    takes all of its excess. If `fills`, a borrower takes all the rows that it has room for, even
    if that leaves the lender below the target: it may have no second slot, but the lender can
    borrow in turn.
    """
    _undo_loans(node)
    placed, left, load, lent, borrowed, loans = node
    max_borrowed = min(len(loans) // len(load), max_copies)
    for count in range(len(loans) + 1):
        lender = _busiest(load)
        if load[lender] <= target:
            return True
        borrower = -1
        for gpu in range(len(load)):
            is_free = borrowed[gpu] < max_borrowed and load[gpu] < target
            if is_free and (borrower < 0 or load[gpu] < load[borrower]):
                borrower = gpu
        expert = _busiest(left[lender])
        if borrower < 0 or lent[lender] == max_copies or not left[lender, expert]:
            break

        excess, room = load[lender] - target, target - load[borrower]
        num_rows = excess if lent[lender] == max_copies - 1 else min(excess, room)
        num_rows = min(max(num_rows, room * fills), left[lender, expert])
        loan = loans[count]
        loan[EXPERT], loan[BORROWER] = lender * placed.shape[1] + expert, borrower
        loan[SLOT], loan[ROWS] = borrowed[borrower], num_rows
        left[lender, expert] -= num_rows
        load[lender] -= num_rows
        load[borrower] += num_rows
        lent[lender] += 1
        borrowed[borrower] += 1
    return False


@inner
def _undo_loans(node: _Node) -> None:
    for gpu in range(len(node.load)):
        node.load[gpu] = node.lent[gpu] = node.borrowed[gpu] = 0
        for expert in range(node.placed.shape[1]):
            node.left[gpu, expert] = node.placed[gpu, expert]
            node.load[gpu] += node.placed[gpu, expert]


@inner
def _busiest(rows: np.ndarray) -> int:
    """Return the index of the first of the largest entries."""
    index = 0
    for i in range(len(rows)):
        if rows[i] > rows[index]:
            index = i
    return index
