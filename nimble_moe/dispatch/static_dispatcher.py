"""Tokens to their experts and back with fixed shapes and no host sync: the public class."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from nimble_kernels.reduce_rows import SUM_DTYPES
from nimble_kernels.row_map import MOST_ROWS
from nimble_moe.config import Config
from nimble_moe.dispatch.arguments import check_num_experts
from nimble_moe.dispatch.static_exchange import StaticShape
from nimble_moe.dispatch.static_ops import register, static_dispatch, static_reduce
from nimble_moe.errors import NimbleError, quoted
from nimble_moe.group.binding import GroupBinding
from nimble_moe.group.context import context_for, joining_group, transport_for
from nimble_moe.group.metadata_exchange import checksum_of

MOST_TOKENS = 1 << 20


class StaticRouted(NamedTuple):
    """What this rank's experts received. All tensors are on the tokens' device."""

    tokens: Tensor  # [capacity, H], ordered as in a Routed, and then zeros
    weights: Tensor  # [capacity]
    tokens_per_expert: Tensor  # [local experts] int64
    overflow: Tensor  # [] bool, the same on all ranks: some rank's rows did not fit, so none moved
    routes: list[Tensor]  # for `combine`
    num_tokens: int  # that this rank dispatched


class StaticDispatcher:
    """A Dispatcher for one NVLink domain, whose shapes are fixed and whose host never waits.

    A CUDA graph can capture its calls, and `torch.compile(fullgraph=True)` can trace them. It gives
    the bits of a Dispatcher in dedup mode. Building one and calling it are collective.

    If any rank's experts would get more than `capacity` rows, or any id is out of range, no row is
    sent. On every rank the combine and the gradients are then NaN, and `check` raises.

    Args:
        num_experts: the experts of the whole group, a multiple of its size.
        max_tokens: the most tokens that a rank dispatches at once. Fewer cost a copy.
        top_k: the expert ids of each token.
        hidden: the tokens' width.
        dtype: the tokens' dtype: bf16, fp16, fp32 or fp64.
        capacity: the rows that one rank's experts can receive, together.
        group: the expert-parallel group, or None for the default one.
        config: the settings, or None for the defaults and the environment's.

    Raises:
        NimbleError: on every rank, if any rank's arguments are bad, the ranks disagree, they span
            several NVLink domains, or their windows cannot be set up.
    """

    def __init__(
        self,
        num_experts: int,
        *,
        max_tokens: int,
        top_k: int,
        hidden: int,
        dtype: torch.dtype,
        capacity: int,
        group: dist.ProcessGroup | None = None,
        config: Config | None = None,
    ) -> None:
        transport = transport_for(group)
        shape = StaticShape(num_experts, max_tokens, top_k, hidden, dtype, capacity)
        with joining_group(transport, config, "building a StaticDispatcher") as facts:
            check_num_experts(num_experts, transport.size)
            self.shape = _checked(shape, context_for(transport, config).config)
            facts |= {name: str(value) for name, value in self.shape._asdict().items()}
        self._binding = GroupBinding(group, config)
        checksum = checksum_of(self._binding.context.facts)
        self._key = f"group {transport.group.group_name}, settings {checksum}, {self.shape}"
        self._registration = register(self._key, self._binding, self.shape)
        items = self._registration.exchange.schedule.rounds.items
        self._sizes = self.shape.num_experts // transport.size, items

    def dispatch(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> StaticRouted:
        """Send each token to its experts.

        Args:
            tokens: [T, H], where T is at most `max_tokens` and may differ between ranks.
            expert_ids: [T, K] integers. An id of -1 is no expert.
            weights: [T, K], which arrive beside their tokens.

        Returns:
            The rows and weights for this rank's experts, and each expert's number of rows.
        """
        count = tokens.shape[0]
        if count < self.shape.max_tokens and tokens.dim() == expert_ids.dim() == weights.dim() == 2:
            below = 0, 0, 0, self.shape.max_tokens - count
            tokens, weights = pad(tokens, below), pad(weights, below)
            expert_ids = pad(
                expert_ids.long() if expert_ids.dtype == torch.uint8 else expert_ids,
                below,
                value=-1,
            )
        rows, row_weights, per_expert, overflow, *routes = static_dispatch(
            tokens, expert_ids, weights, self._key, *self._sizes
        )
        return StaticRouted(rows, row_weights, per_expert, overflow, routes, count)

    def combine(self, rows: Tensor, routed: StaticRouted, weighted: bool = False) -> Tensor:
        """Send the experts' results back, and add up each token's.

        Args:
            rows: [capacity, H]. The padding is not read. H and the dtype may be others, if a row
                takes no more bytes than a token.
            routed: what `dispatch` returned.
            weighted: whether to multiply the rows by `routed.weights` first, in fp32.

        Returns:
            [T, H], in the dtype of `rows`.
        """
        scales = routed.weights if weighted else None
        (sums,) = static_reduce(rows, None, scales, routed.routes, self._key)
        return sums if routed.num_tokens == self.shape.max_tokens else sums[: routed.num_tokens]

    def check(self) -> None:
        """Wait for the device. Call it outside any graph, as before the optimizer's step.

        Raises:
            NimbleError: on every rank, if a call of any layer of this shape has failed since the
                last check. After an overflow it says what capacity would have been enough.
        """
        self._registration.exchange.check()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_registration"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._registration = register(self._key, self._binding, self.shape)


def _checked(shape: StaticShape, config: Config) -> StaticShape:
    """The same shape, with plain ints."""
    if config.mode != "dedup" or config.nvlink == "collective":
        raise NimbleError(
            "A StaticDispatcher sends each token once to a GPU, through windows. Set mode='dedup' "
            "and leave nvlink at 'auto', or use a Dispatcher."
        )
    if shape.dtype not in SUM_DTYPES:
        raise NimbleError(f"dtype is {quoted(shape.dtype)}. Use bf16, fp16, fp32 or fp64.")
    limits = {"max_tokens": MOST_TOKENS, "top_k": 256, "hidden": 1 << 20, "capacity": MOST_ROWS - 1}
    for name, most in limits.items():
        if not isinstance(value := getattr(shape, name), int | np.integer) or not 0 < value <= most:
            raise NimbleError(f"{name} is {quoted(value)}. Use a whole number from 1 to {most}.")
    return StaticShape._make(int(each) if isinstance(each, np.integer) else each for each in shape)
