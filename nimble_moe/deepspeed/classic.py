"""deepspeed.moe.layer.MoE. Stock pads every expert's rows to one capacity, and sends them all.

Exact mode builds the same padded buffers at both ends, so experts see stock's shapes and bits, but
sends only the slots in use. Dedup mode builds none, and its experts compute on real rows alone.
Either way ranks may hold unequal numbers of tokens, or none.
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

from nimble_kernels.tables import pad_rows, stretches, upload
from nimble_moe.alltoall.permuted_tokens import PermutedTokenExchange
from nimble_moe.config import Config
from nimble_moe.deepspeed.support import check_method
from nimble_moe.dispatch.dispatcher import Dispatcher
from nimble_moe.errors import NimbleError
from nimble_moe.group.context import transport_for
from nimble_moe.transport.custom_ops import graph_break

_STOCK_STEPS = {"_route_slots", "_sparse_encode", "_AllToAll", "_sparse_decode", "drop_tokens"}
_TIMERS = {
    "time_moe": sharded_moe.MOE_TIMER,
    "time_falltoall": sharded_moe.FIRST_ALLTOALL_TIMER,
    "time_salltoall": sharded_moe.SECOND_ALLTOALL_TIMER,
}


class Choices(NamedTuple):
    """The gate's verdict, each [K, T]."""

    experts: Tensor  # -1 where a token was dropped
    slots: Tensor  # the place among its expert's rows
    weights: Tensor


class Classic:
    def __init__(self, layer: Any) -> None:
        if layer.use_tutel:
            raise NimbleError('Tutel does its own dispatch. Set use_tutel=False, or drop "nimble".')
        check_method(layer, sharded_moe.MOELayer, "forward", _STOCK_STEPS)
        self.layer, self.ranks = layer, layer.ep_size
        self.num_experts = layer.ep_size * layer.num_local_experts
        plain = type(layer.experts).forward is Experts.forward
        self.why_not_dedup = "" if plain else f"{type(layer.experts).__name__} expects padded rows"

    @property
    def group(self) -> Any:
        return self.layer.ep_group

    def observe(self, config: Config, name: str) -> None:
        self._dispatcher = Dispatcher(self.num_experts, self.group, config, name)
        self.layer.gate.register_forward_hook(self._count)

    @graph_break
    def _count(self, gate: Any, inputs: tuple, outputs: tuple) -> None:
        peers, peer = _tensor_parallel()  # they hold the same tokens: each sends a share
        self._dispatcher.observe(inputs[0][peer::peers], outputs[3].T[peer::peers])

    def switch_over(self, config: Config, name: str) -> None:
        if config.mode == "exact":
            self._sorted = PermutedTokenExchange(self.num_experts, self.group, config, name)
            self._through_experts = self._exact
        else:
            self._dispatcher = Dispatcher(self.num_experts, self.group, config, name)
            self._through_experts = self._dedup
            self.layer.gate.ep_group = None  # it would all-reduce a capacity that nothing needs
        self.layer.forward = self._forward

    @graph_break
    def _forward(self, hidden: Tensor, used_token: Tensor | None = None, **_: Any) -> Tensor:
        with self._timed("time_moe"):
            tokens = hidden.reshape(-1, hidden.shape[-1])
            return self._through_experts(tokens, *self._gate(tokens, used_token)).view(hidden.shape)

    def _gate(self, tokens: Tensor, used_token: Tensor | None) -> tuple[Choices, Tensor]:
        layer, gate, least = self.layer, self.layer.gate, self.layer.gate.min_capacity
        if gate.k == 1:  # it refuses fewer tokens than that. With this capacity it drops none.
            gate.min_capacity = min(least, len(tokens))
        try:
            l_aux, capacity, _, *choices, layer.exp_counts = gate(tokens, used_token, True, False)
        finally:
            gate.min_capacity = least
        layer.l_aux = l_aux if len(tokens) else l_aux.nan_to_num()  # a mean of nothing
        return Choices(*choices), capacity

    def _exact(self, tokens: Tensor, choices: Choices, capacity: Tensor) -> Tensor:
        (count, hidden), experts, device = tokens.shape, self.num_experts, tokens.device
        peers, peer = _tensor_parallel()
        share = -(-int(capacity) // peers)  # tensor-parallel peers each send a share of the slots
        slots = sharded_moe._route_slots(choices.experts, choices.slots, experts, share * peers)
        padded = drop_tokens(sharded_moe._sparse_encode(tokens, slots, experts, share * peers), 1)

        with self._timed("time_falltoall"):
            ours = (_slots_in_use(choices, experts) - peer * share).clamp(0, share)
            route, sent, received, widest = self._sorted.count(tokens, ours, share)
            here = stretches(np.arange(experts) * share, sent, device)
            there = stretches(np.arange(experts) * widest, received, device)
            rows = route.there(padded.reshape(-1, hidden).index_select(0, here))
            padded = pad_rows(rows, there, experts * widest).view(experts, widest, hidden)

        padded = gather_tokens(padded, 1) if _experts_are_sharded() else padded
        padded = self.layer.experts(padded.unflatten(0, (self.ranks, -1))).flatten(0, 1)
        padded = drop_tokens(padded, 1) if _experts_are_sharded() else padded

        with self._timed("time_salltoall"):
            rows = route.back(padded.reshape(-1, hidden).index_select(0, there))
            padded = pad_rows(rows, here, experts * share).view(experts, share, hidden)
        rows = gather_tokens(padded, 1).view(-1, hidden)
        return sharded_moe._sparse_decode(rows, slots, choices.weights, count)

    def _dedup(self, tokens: Tensor, choices: Choices, capacity: Tensor) -> Tensor:
        count, ids, weights = len(tokens), choices.experts.T, choices.weights.T
        if (peers := _tensor_parallel()[0]) > 1:  # they hold the same tokens: each sends a share
            tokens, ids, weights = (
                drop_tokens(pad(each, (0, 0, 0, -count % peers), value=blank))
                for each, blank in ((tokens, 0), (ids, -1), (weights, 0))
            )
        with self._timed("time_falltoall"):
            routed = self._dispatcher.dispatch(tokens, ids, weights)
        rows = self._run_experts(routed.tokens, routed.tokens_per_expert.numpy())
        with self._timed("time_salltoall"):
            output = self._dispatcher.combine(rows, routed, weighted=True)
        return gather_tokens(output)[:count] if peers > 1 else output

    def _run_experts(self, rows: Tensor, counts: np.ndarray) -> Tensor:
        """Rows [R, H] in the order of their experts, through those experts."""
        lengths = counts.clip(1)  # an expert that has only known stock may fail on no rows
        if _tensor_parallel()[0] > 1:
            # Equal shapes let peers gather their rows, and keep their random numbers in step.
            transport = transport_for(bwc.bwc_tensor_model_parallel_group(groups.mpu))
            lengths = transport.gather(upload(lengths, rows.device)).cpu().numpy().max(0)
        if uneven := (lengths != counts).any():
            places = stretches(lengths.cumsum() - lengths, counts, rows.device)
            rows = pad_rows(rows, places, lengths.sum())
        rows = rows[None, None]  # experts take [sources, 1, rows, H]
        rows = gather_tokens(rows) if _experts_are_sharded() else rows
        parts = zip(self.layer.experts.deepspeed_experts, rows.split([*lengths], 2), strict=True)
        outputs = [expert(part) for expert, part in parts]
        rows = torch.cat([each[0] if isinstance(each, tuple) else each for each in outputs], 2)
        rows = (drop_tokens(rows) if _experts_are_sharded() else rows).flatten(0, 2)
        return rows.index_select(0, places) if uneven else rows

    @contextmanager
    def _timed(self, total: str) -> Iterator[None]:
        """For "wall_clock_breakdown"."""
        if not self.layer.wall_clock_breakdown:
            yield
            return
        timer = self.layer.timers(_TIMERS[total])
        timer.start()
        try:
            yield
        finally:
            timer.stop()
        setattr(self.layer, total, timer.elapsed(reset=False))


def _slots_in_use(choices: Choices, experts: int) -> Tensor:
    """[E]. The gate's own counts include dropped tokens, and a row of zeros may be a real one."""
    ends = choices.slots.new_zeros(1 + experts)
    return ends.scatter_reduce(
        0, choices.experts.flatten().long() + 1, choices.slots.flatten() + 1, "amax"
    )[1:]


def _tensor_parallel() -> tuple[int, int]:
    """How many ranks hold the same tokens, and which of them this is."""
    peers = bwc.bwc_tensor_model_parallel_world_size(groups.mpu)
    return peers, bwc.bwc_tensor_model_parallel_rank(groups.mpu) if peers > 1 else 0


def _experts_are_sharded() -> bool:
    return _tensor_parallel()[0] > 1 and groups._get_expert_model_parallel_world_size() > 1
