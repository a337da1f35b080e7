"""The public StaticDispatcher: dispatch and combine with fixed shapes and no host sync.

This module pads the inputs and calls the custom ops of static_ops.py, so `torch.compile` can trace
all of it. The exchange itself is in static_exchange.py.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nimble_kernels.reduce_rows import SUM_DTYPES
from nimble_kernels.row_map import MAX_SLOT_ROWS
from nimble_moe.config import Config
from nimble_moe.dispatch.arguments import check_num_experts
from nimble_moe.dispatch.static_exchange import StaticShape
from nimble_moe.dispatch.static_ops import register, static_dispatch, static_reduce
from nimble_moe.errors import NimbleError, quoted
from nimble_moe.group.binding import GroupBinding
from nimble_moe.group.metadata_exchange import facts_checksum
from nimble_moe.group.registry import context_for, joining_group, transport_for
from nimble_moe.transport.groups import GroupArgument

_MAX_SIZES = {"max_tokens": 1 << 20, "top_k": 256, "hidden": 1 << 20, "capacity": MAX_SLOT_ROWS - 1}


class StaticRouted(NamedTuple):
    """What this rank's experts received. All tensors are on the tokens' device.

    Attributes:
        tokens: [capacity, H]. The rows are ordered as in a Routed, and zeros follow them.
        weights: [capacity], the router's weight for each row.
        tokens_per_expert: [local experts] int64.
        overflow: a bool scalar, the same on all ranks. If it is true, some rank's rows exceeded
            the capacity, and so no row was sent.
        tables: the index tables that `combine` needs.
        num_tokens: T, the tokens that this rank dispatched.
    """

    tokens: Tensor
    weights: Tensor
    tokens_per_expert: Tensor
    overflow: Tensor
    tables: list[Tensor]
    num_tokens: int


class StaticDispatcher:
    """A dispatcher for one NVLink domain, with fixed shapes and no host sync.

    A CUDA graph can capture its calls, and `torch.compile(fullgraph=True)` can trace them. It gives
    the same bits as a Dispatcher in dedup mode. Building one and calling it are collective.

    If any rank's experts would get more than `capacity` rows, or any id is out of range, no row is
    sent. On every rank the combine and the gradients are then NaN, and `check` raises.

    Args:
        num_experts: the experts of the whole group, a multiple of its size.
        max_tokens: the most tokens that a rank dispatches at once. A call with fewer tokens
            copies its inputs in order to pad them.
        top_k: the number of expert ids for each token.
        hidden: the tokens' width.
        dtype: the tokens' dtype: bf16, fp16, fp32 or fp64.
        capacity: the rows that all of one rank's experts can receive together.
        group: the expert-parallel group or one-dimensional DeviceMesh. None is the default group.
        config: the settings, or None for the defaults with any NIMBLE_* environment variables.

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
        group: GroupArgument = None,
        config: Config | None = None,
    ) -> None:
        transport = transport_for(group)
        shape = StaticShape(num_experts, max_tokens, top_k, hidden, dtype, capacity)
        with joining_group(transport, config, "building a StaticDispatcher") as facts:
            check_num_experts(num_experts, transport.size)
            self.shape = _check_shape(shape, context_for(transport, config).config)
            facts |= {name: str(value) for name, value in self.shape._asdict().items()}
        self._binding = GroupBinding(group, config)
        context = self._binding.context
        if context.config.measure or context.config.observe:
            context.log_once.warn_once(
                "measure and observe have no effect on a StaticDispatcher, because they need a "
                "host sync. Use a Dispatcher for them."
            )
        if context.config.spare_experts:
            context.log_once.warn_once(
                "spare_experts has no effect on a StaticDispatcher, because loans are planned on "
                "the host. Use a Dispatcher for it."
            )
        checksum = facts_checksum(context.facts)
        self._key = f"group {transport.group.group_name}, settings {checksum}, {self.shape}"
        self._registration = register(self._key, self._binding, self.shape)
        self._num_local_experts = self.shape.num_experts // transport.size
        self._num_items = self._registration.exchange.schedule.base.items

    def dispatch(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> StaticRouted:
        """Send each token to its experts. Collective and differentiable.

        Args:
            tokens: [T, H], where T is at most `max_tokens` and may differ between ranks.
            expert_ids: [T, K] integers. An id of -1 means no expert.
            weights: [T, K] floats, the router's weights. They arrive with their tokens, unapplied.

        Returns:
            The rows and weights for this rank's experts, and each expert's number of rows.

        Raises:
            NimbleError: if the inputs do not fit this dispatcher's shape. Only the rank at fault
                raises it, unless `Config.debug` is set.
        """
        num_tokens = tokens.shape[0]
        is_short = num_tokens < self.shape.max_tokens
        if is_short and tokens.dim() == expert_ids.dim() == weights.dim() == 2:  # or the op raises
            rows_below = 0, 0, 0, self.shape.max_tokens - num_tokens
            tokens, weights = pad(tokens, rows_below), pad(weights, rows_below)
            if expert_ids.dtype == torch.uint8:  # it cannot hold -1
                expert_ids = expert_ids.long()
            expert_ids = pad(expert_ids, rows_below, value=-1)
        rows, row_weights, tokens_per_expert, overflow, *tables = static_dispatch(
            tokens, expert_ids, weights, self._key, self._num_local_experts, self._num_items
        )
        return StaticRouted(rows, row_weights, tokens_per_expert, overflow, tables, num_tokens)

    def combine(self, rows: Tensor, routed: StaticRouted, weighted: bool = False) -> Tensor:
        """Send the experts' results back, and sum each token's rows. Collective, differentiable.

        Args:
            rows: [capacity, H]. The padding is not read. H and the dtype may differ from the
                tokens', as long as a row takes no more bytes than a token.
            routed: what `dispatch` returned.
            weighted: whether to multiply the rows by `routed.weights` first, in fp32.

        Returns:
            [T, H], in the dtype of `rows`.

        Raises:
            NimbleError: if `rows` have the wrong shape or are too wide. Only the rank at fault
                raises it, unless `Config.debug` is set.
        """
        scales = routed.weights if weighted else None
        (sums,) = static_reduce(rows, None, scales, routed.tables, self._key)
        return sums if routed.num_tokens == self.shape.max_tokens else sums[: routed.num_tokens]

    def check(self) -> None:
        """Wait for the device, and report any call that has failed.

        Call it outside any graph, for example before the optimizer's step.

        Raises:
            NimbleError: on every rank, if a call of any layer of this shape has failed since the
                last check. After an overflow it says what capacity would have been enough.
        """
        self._registration.exchange.check()

    def __getstate__(self) -> dict[str, Any]:
        # A copy registers again, so that it shares this process's exchange for its shape.
        return {name: value for name, value in vars(self).items() if name != "_registration"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._registration = register(self._key, self._binding, self.shape)


def _check_shape(shape: StaticShape, config: Config) -> StaticShape:
    """Raise unless a StaticDispatcher can have this shape. Return it with plain Python ints."""
    if config.mode != "dedup" or config.nvlink == "collective":
        raise NimbleError(
            "A StaticDispatcher sends each token once to a GPU, through windows. Set mode='dedup' "
            "and leave nvlink at 'auto', or use a Dispatcher."
        )
    if shape.dtype not in SUM_DTYPES:
        raise NimbleError(f"dtype is {quoted(shape.dtype)}. Use bf16, fp16, fp32 or fp64.")
    for name, limit in _MAX_SIZES.items():
        value = getattr(shape, name)
        if not isinstance(value, int | np.integer) or not 0 < value <= limit:
            raise NimbleError(f"{name} is {quoted(value)}. Use a whole number from 1 to {limit}.")
    return StaticShape._make(int(each) if isinstance(each, np.integer) else each for each in shape)
