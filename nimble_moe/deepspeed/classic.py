"""The adapter for DeepSpeed's classic layer, deepspeed.moe.layer.MoE. It replaces the forward pass.

The stock layer pads every expert's rows to one *capacity*, and sends all of those slots. Exact mode
builds the same padded buffers at both ends, so experts see the stock shapes and bits, but it sends
only the slots in use. Dedup mode builds no such buffers, and its experts compute on real rows only.
In both modes ranks may hold unequal numbers of tokens, or none.

Under tensor parallelism the ranks of a tensor-parallel group hold the same tokens. Each of them
sends a part, and the parts are gathered again afterwards.

Shapes: T tokens on this rank, hidden size H, E experts, top-k K, and R rows for the local experts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from deepspeed.moe import sharded_moe
from deepspeed.moe.experts import Experts
from deepspeed.moe.mappings import drop_tokens, gather_tokens
from deepspeed.utils import bwc, groups
from torch import Tensor
from torch.nn.functional import pad

from nimble_kernels.tables import concat_ranges, pad_rows, upload
from nimble_moe.alltoall.permuted_tokens import PermutedTokenExchange
from nimble_moe.config import Config
from nimble_moe.deepspeed.support import check_stock_method
from nimble_moe.dispatch.dispatcher import Dispatcher
from nimble_moe.errors import NimbleError
from nimble_moe.group.registry import transport_for
from nimble_moe.transport.custom_ops import graph_break

# The adapter mirrors MOELayer.forward, and relies on it using these names.
_NAMES_IN_STOCK_FORWARD = {
    "_route_slots",
    "_sparse_encode",
    "_AllToAll",
    "_sparse_decode",
    "drop_tokens",
}
# The layer's attributes that "wall_clock_breakdown" reads, each with the name of its timer.
_TIMER_NAMES = {
    "time_moe": sharded_moe.MOE_TIMER,
    "time_falltoall": sharded_moe.FIRST_ALLTOALL_TIMER,
    "time_salltoall": sharded_moe.SECOND_ALLTOALL_TIMER,
}


class GateOutput(NamedTuple):
    """Where DeepSpeed's gate sends each of a token's K copies.

    Attributes:
        expert_ids: Integers [K, T]. -1 marks a copy that was dropped.
        slots: Integers [K, T]: the copy's position among its expert's rows.
        weights: [K, T].
        capacity: A scalar: how many slots each expert has for this rank's tokens.
    """

    expert_ids: Tensor
    slots: Tensor
    weights: Tensor
    capacity: Tensor


class ClassicAdapter:
    """The LayerAdapter for the MOELayer inside a deepspeed.moe.layer.MoE.

    Args:
        layer: The MOELayer, from an engine that has been built.

    Raises:
        NimbleError: If the layer uses Tutel, overrides its forward pass, or comes from an
            unsupported release.
    """

    def __init__(self, layer: Any) -> None:
        if layer.use_tutel:
            raise NimbleError('Tutel does its own dispatch. Set use_tutel=False, or drop "nimble".')
        check_stock_method(layer, sharded_moe.MOELayer, "forward", _NAMES_IN_STOCK_FORWARD)
        self.layer = layer
        self.ep_size = layer.ep_size
        self.num_experts = layer.ep_size * layer.num_local_experts
        self.why_not_lend = "only AutoEP's layers can lend experts, and not deepspeed.moe's"
        self.why_not_dedup = ""
        if type(layer.experts).forward is not Experts.forward:
            self.why_not_dedup = f"{type(layer.experts).__name__} expects padded rows"

    @property
    def group(self) -> Any:
        """The layer's expert group."""
        return self.layer.ep_group

    def observe(self, config: Config, name: str) -> None:
        """Count the gate's choices in every forward pass. See LayerAdapter."""
        self._dispatcher = Dispatcher(self.num_experts, self.group, config, name)
        self.layer.gate.register_forward_hook(self._observe_gate)

    @graph_break
    def _observe_gate(self, gate: Any, inputs: tuple, outputs: tuple) -> None:
        tokens, expert_ids = inputs[0], outputs[3].T
        own_part = slice(_tp_rank(), None, _tp_size())
        self._dispatcher.observe(tokens[own_part], expert_ids[own_part])

    def take_over(self, config: Config, name: str) -> None:
        """Replace the layer's forward pass by the one for the config's mode. See LayerAdapter."""
        if config.mode == "exact":
            self._exchange = PermutedTokenExchange(self.num_experts, self.group, config, name)
            self._dispatch_and_combine = self._exact_dispatch_and_combine
        else:
            self._dispatcher = Dispatcher(self.num_experts, self.group, config, name)
            self._dispatch_and_combine = self._dedup_dispatch_and_combine
            # With a group, the gate would all-reduce its capacity, which dedup mode does not use.
            self.layer.gate.ep_group = None
        self.layer.forward = self._forward

    @graph_break
    def _forward(self, hidden: Tensor, used_token: Tensor | None = None, **_: Any) -> Tensor:
        """Stand in for MOELayer.forward. The output has the shape of `hidden`, [..., H]."""
        with self._timed("time_moe"):
            tokens = hidden.reshape(-1, hidden.shape[-1])
            gating = self._run_gate(tokens, used_token)
            return self._dispatch_and_combine(tokens, gating).view(hidden.shape)

    def _run_gate(self, tokens: Tensor, used_token: Tensor | None) -> GateOutput:
        """Run the gate, and set the layer's `l_aux` and `exp_counts` as the stock layer does."""
        gate = self.layer.gate
        min_capacity = gate.min_capacity
        if gate.k == 1:
            # The top-1 gate fails on fewer tokens than min_capacity. A capacity of all the tokens
            # drops none of them, so lowering it that far does not change the routing.
            gate.min_capacity = min(min_capacity, len(tokens))
        try:
            outputs = gate(tokens, used_token, True, False)  # sparse routes, and no Tutel
        finally:
            gate.min_capacity = min_capacity
        l_aux, capacity, _, expert_ids, slots, weights, self.layer.exp_counts = outputs
        # Without tokens, the auxiliary loss is the mean of nothing.
        self.layer.l_aux = l_aux if len(tokens) else l_aux.nan_to_num()
        return GateOutput(expert_ids, slots, weights, capacity)

    def _exact_dispatch_and_combine(self, tokens: Tensor, gating: GateOutput) -> Tensor:
        """Take tokens [T, H] through their experts in the stock layer's padded buffers."""
        num_tokens, hidden_size = tokens.shape
        num_experts = self.num_experts
        tp_size = _tp_size()
        # Each tensor-parallel rank sends an equal part of every expert's slots.
        send_capacity = (int(gating.capacity) + tp_size - 1) // tp_size
        capacity = send_capacity * tp_size
        slots = sharded_moe._route_slots(gating.expert_ids, gating.slots, num_experts, capacity)
        padded = drop_tokens(sharded_moe._sparse_encode(tokens, slots, num_experts, capacity), 1)

        with self._timed("time_falltoall"):
            in_use = _slots_in_use(gating, num_experts) - _tp_rank() * send_capacity
            route, sent, received, receive_capacity = self._exchange.gather_counts(
                tokens, in_use.clamp(0, send_capacity), send_capacity
            )
            # Where the real rows are in the padded buffers. The receiver's buffer has a section for
            # each source and local expert, which makes E sections too.
            sections = np.arange(num_experts)
            send_positions = concat_ranges(sections * send_capacity, sent, tokens.device)
            receive_positions = concat_ranges(sections * receive_capacity, received, tokens.device)
            rows = route.dispatch(padded.reshape(-1, hidden_size).index_select(0, send_positions))
            padded = _pad_sections(rows, receive_positions, num_experts, receive_capacity)

        padded = self._run_experts_on_padded_rows(padded)

        with self._timed("time_salltoall"):
            rows = route.combine(padded.reshape(-1, hidden_size).index_select(0, receive_positions))
            padded = _pad_sections(rows, send_positions, num_experts, send_capacity)
        rows = gather_tokens(padded, 1).view(-1, hidden_size)
        return sharded_moe._sparse_decode(rows, slots, gating.weights, num_tokens)

    def _run_experts_on_padded_rows(self, padded: Tensor) -> Tensor:
        """Run the local experts on [sources × local experts, capacity, H], as stock does."""
        is_sharded = _experts_are_sharded()
        if is_sharded:
            padded = gather_tokens(padded, 1)
        padded = self.layer.experts(padded.unflatten(0, (self.ep_size, -1))).flatten(0, 1)
        return drop_tokens(padded, 1) if is_sharded else padded

    def _dedup_dispatch_and_combine(self, tokens: Tensor, gating: GateOutput) -> Tensor:
        """Take tokens [T, H] through their experts, sending each once to each node and GPU."""
        num_tokens = len(tokens)
        expert_ids, weights = gating.expert_ids.T, gating.weights.T
        tp_size = _tp_size()
        if tp_size > 1:
            tokens = _own_tp_part(tokens, tp_size, fill=0)
            expert_ids = _own_tp_part(expert_ids, tp_size, fill=-1)
            weights = _own_tp_part(weights, tp_size, fill=0)
        with self._timed("time_falltoall"):
            routed = self._dispatcher.dispatch(tokens, expert_ids, weights)
        rows = self._run_experts_on_real_rows(routed.tokens, routed.tokens_per_expert.numpy())
        with self._timed("time_salltoall"):
            output = self._dispatcher.combine(rows, routed, weighted=True)
        return gather_tokens(output)[:num_tokens] if tp_size > 1 else output

    def _run_experts_on_real_rows(self, rows: Tensor, counts: np.ndarray) -> Tensor:
        """Run the local experts on rows [R, H], of which expert e takes the next `counts[e]`."""
        # The stock layer never calls an expert without rows, so a user's expert may fail on none.
        padded_counts = counts.clip(1)
        if _tp_size() > 1:
            # With equal shapes, tensor-parallel ranks can gather each other's rows, and they draw
            # equally many random numbers.
            transport = transport_for(bwc.bwc_tensor_model_parallel_group(groups.mpu))
            counts_by_rank = transport.gather(upload(padded_counts, rows.device))
            padded_counts = counts_by_rank.cpu().numpy().max(0)
        if (padded_counts == counts).all():
            return self._run_each_expert(rows, counts)
        positions = concat_ranges(padded_counts.cumsum() - padded_counts, counts, rows.device)
        padded = pad_rows(rows, positions, padded_counts.sum())
        return self._run_each_expert(padded, padded_counts).index_select(0, positions)

    def _run_each_expert(self, rows: Tensor, counts: np.ndarray) -> Tensor:
        """Do what Experts.forward does, but with another number of rows for each expert."""
        is_sharded = _experts_are_sharded()
        rows = rows[None, None]  # an expert takes [sources, 1, rows, H]
        if is_sharded:
            rows = gather_tokens(rows)
        outputs = []
        experts = self.layer.experts.deepspeed_experts
        for expert, expert_rows in zip(experts, rows.split([*counts], 2), strict=True):
            output = expert(expert_rows)
            outputs.append(output[0] if isinstance(output, tuple) else output)  # without its bias
        rows = torch.cat(outputs, 2)
        if is_sharded:
            rows = drop_tokens(rows)
        return rows.flatten(0, 2)

    @contextmanager
    def _timed(self, attribute: str) -> Iterator[None]:
        """Under "wall_clock_breakdown", time the block and store the total on the layer."""
        if not self.layer.wall_clock_breakdown:
            yield
            return
        timer = self.layer.timers(_TIMER_NAMES[attribute])
        timer.start()
        try:
            yield
        finally:
            timer.stop()
        setattr(self.layer, attribute, timer.elapsed(reset=False))


def _slots_in_use(gating: GateOutput, num_experts: int) -> Tensor:
    """For each expert, the highest slot that a token takes, plus one. The shape is [E].

    The gate's own counts cannot serve, since they include dropped tokens. Nor can the padded
    buffer, since a row of zeros may be a real token.
    """
    ends = gating.slots.new_zeros(1 + num_experts)  # the first entry collects the dropped copies
    entries = gating.expert_ids.flatten().long() + 1
    return ends.scatter_reduce(0, entries, gating.slots.flatten() + 1, "amax")[1:]


def _pad_sections(rows: Tensor, positions: Tensor, num_sections: int, capacity: int) -> Tensor:
    """Scatter rows to their flat `positions` in zeros of shape [num_sections, capacity, H]."""
    padded = pad_rows(rows, positions, num_sections * capacity)
    return padded.view(num_sections, capacity, rows.shape[1])


def _own_tp_part(tensor: Tensor, tp_size: int, fill: int) -> Tensor:
    """This tensor-parallel rank's part of `tensor` [T, *], after padding T to a multiple."""
    return drop_tokens(pad(tensor, (0, 0, 0, -len(tensor) % tp_size), value=fill))


def _tp_size() -> int:
    return bwc.bwc_tensor_model_parallel_world_size(groups.mpu)


def _tp_rank() -> int:
    return bwc.bwc_tensor_model_parallel_rank(groups.mpu) if _tp_size() > 1 else 0


def _experts_are_sharded() -> bool:
    """Whether each expert's weights are split over the tensor-parallel ranks."""
    return _tp_size() > 1 and groups._get_expert_model_parallel_world_size() > 1
