"""The adapter for AutoEP, DeepSpeed's replacement for the MoE blocks of a Hugging Face model.

AutoEP's own forward pass still runs in both modes. Exact mode stands in for its count exchange and
its two all-to-alls. Dedup mode steers it into the branch that is meant for DeepEP, because that
branch gets the tokens before they are copied for each expert, and returns their sums.
"""

import logging
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from deepspeed.module_inject import auto_ep_layer
from deepspeed.module_inject.auto_ep_comm import COMM_BACKEND, DEEPEP_BACKEND
from torch import Tensor

from nimble_kernels.tables import upload
from nimble_moe.alltoall.permuted_tokens import PermutedTokenExchange
from nimble_moe.config import Config
from nimble_moe.deepspeed.support import check_stock_method, unsupported_release_error
from nimble_moe.dispatch.dispatcher import Dispatcher, Routed
from nimble_moe.dispatch.spare_slots import (
    SpareSlots,
    holding_borrowed,
    parameters_per_expert,
    stacked_parameters,
)
from nimble_moe.errors import NimbleError
from nimble_moe.group.log_once import is_first_in_job
from nimble_moe.patching import patch_attribute
from nimble_moe.transport.custom_ops import graph_break

log = logging.getLogger("nimble_moe")

# The adapter relies on AutoEPMoELayer._forward using these names.
_NAMES_IN_STOCK_FORWARD = {"compute_split_plan", "_AllToAllV", "DEEPEP_BACKEND", "_deepep_route"}


class AutoEPAdapter:
    """The LayerAdapter for an AutoEPMoELayer.

    Args:
        layer: The layer, from an engine that has been built.

    Raises:
        NimbleError: If the layer overrides its forward pass, or comes from an unsupported release.
    """

    def __init__(self, layer: Any) -> None:
        check_stock_method(layer, auto_ep_layer.AutoEPMoELayer, "_forward", _NAMES_IN_STOCK_FORWARD)
        if "_split_plan_from_expert_counts" not in vars(auto_ep_layer):
            raise unsupported_release_error("AutoEP exchanges its counts in another way")
        self.layer = layer
        self.ep_size = layer.ep_size
        self.why_not_dedup = self.why_not_lend = ""
        if getattr(layer, "dw_staging", None) is not None:
            self.why_not_lend = "the layer defers its weight gradients to a later backward pass"
        folding = layer.folding_group_handles
        if folding is not None and folding.spec.tp_size > 1:
            self.why_not_dedup = "AutoTP folding splits a token's copies over tensor-parallel ranks"

    @property
    def group(self) -> Any:
        """The layer's expert group."""
        return self.layer.ep_group

    def observe(self, config: Config, name: str) -> None:
        """Count the router's choices in every forward pass. See LayerAdapter."""
        self._dispatcher = self._build_dispatcher(config, name)
        self.layer.router.register_forward_hook(self._observe_router)
        backend = self.layer.comm_backend
        if backend != COMM_BACKEND and is_first_in_job(f"deepspeed/observing/{backend}"):
            log.warning(
                'nimble-moe: "%s" runs, but savings are counted against "comm_backend": "%s".',
                backend,
                COMM_BACKEND,
            )

    @graph_break
    def _observe_router(self, router: Any, inputs: tuple, outputs: tuple) -> None:
        self._dispatcher.observe(inputs[0], auto_ep_layer.RouterOutput(*outputs).selected_experts)

    def take_over(self, config: Config, name: str) -> None:
        """Wrap the layer's forward pass for the config's mode. See LayerAdapter."""
        layer = self.layer
        if layer.comm_backend != COMM_BACKEND:
            raise NimbleError(
                f'"comm_backend": "{layer.comm_backend}" does its own dispatch. Remove it from '
                '"expert_parallel", or only observe it, with "nimble": {"observe": true}.'
            )
        layer.async_split_plan = False  # the count gather replaces the exchange that this overlaps
        if config.mode == "exact":
            self._exchange = PermutedTokenExchange(layer.num_experts, self.group, config, name)
            layer._forward = self._exact_forward
        else:
            self._dispatcher = self._build_dispatcher(config, name)
            layer._deepep_route = self._dispatch_and_combine
            layer._forward = self._dedup_forward

    def _build_dispatcher(self, config: Config, name: str) -> Dispatcher:
        layer = self.layer
        expert_size = parameters_per_expert(layer.experts, layer.num_local_experts)
        return Dispatcher(layer.num_experts, self.group, config, name, expert_size=expert_size)

    def _stock_forward(self, hidden_states: Tensor) -> Any:
        return type(self.layer)._forward(self.layer, hidden_states)

    @graph_break
    def _exact_forward(self, hidden_states: Tensor) -> Any:
        """Run the stock forward pass with its count exchange and its all-to-alls replaced."""
        pending_exchanges = []  # what its two all-to-alls will run: the dispatch, then the combine

        def exchange_counts(counts: Tensor, *layout: Any) -> Any:
            route, sent, received, _ = self._exchange.gather_counts(hidden_states, counts)
            pending_exchanges.extend([route.dispatch, route.combine])
            input_splits = sent.sum(1).tolist()
            output_splits = received.sum(1).tolist()
            counts_by_source = upload(received, counts.device).to(counts.dtype)
            return auto_ep_layer.SplitPlan(input_splits, output_splits, counts_by_source)

        def all_to_all(group: Any, rows: Tensor, *splits: Any) -> Tensor:
            return pending_exchanges.pop(0)(rows)

        with (
            patch_attribute(auto_ep_layer, "_split_plan_from_expert_counts", exchange_counts),
            patch_attribute(auto_ep_layer, "_AllToAllV", SimpleNamespace(apply=all_to_all)),
        ):
            return self._stock_forward(hidden_states)

    @graph_break
    def _dedup_forward(self, hidden_states: Tensor) -> Any:
        """Run the stock forward pass on its DeepEP branch, which calls `_dispatch_and_combine`."""
        with patch_attribute(self.layer, "comm_backend", DEEPEP_BACKEND):
            return self._stock_forward(hidden_states)

    def _dispatch_and_combine(self, tokens: Tensor, router_output: Any) -> Tensor:
        """Take tokens [T, H] through their experts, and return the weighted sums [T, H]."""
        score_apply = self.layer.score_apply  # whether weights apply "pre" or "post" the experts
        routed = self._dispatcher.dispatch(
            tokens, router_output.selected_experts, router_output.top_scores
        )
        rows = auto_ep_layer.apply_scores_before_experts_if_enabled(
            routed.tokens, routed.weights, score_apply
        )
        if self._dispatcher.spare_experts:
            # Inside the module's call, since ZeRO-3 gathers its parameters only for that.
            experts = self.layer.experts
            with patch_attribute(experts, "forward", partial(self._run_with_spare_slots, routed)):
                rows = experts(rows)
        else:
            rows = _run_grouped(self._run_experts, rows, routed.tokens_per_expert)
        return self._dispatcher.combine(rows, routed, weighted=score_apply == "post")

    def _run_with_spare_slots(self, routed: Routed, rows: Tensor) -> Tensor:
        """Take rows [R, H] through the own experts, and then through the borrowed ones."""
        experts = self.layer.experts
        weights = [*stacked_parameters(experts).values()]
        slots = SpareSlots(self._dispatcher, routed, weights)
        own_rows, spare_rows = slots.split(rows)

        def run_experts(rows: Tensor, padded_counts: Tensor, counts: Tensor) -> Tensor:
            return type(experts).forward(experts, rows, padded_counts)

        def run_spare_slots(borrowed: list[Tensor]) -> Tensor:
            with holding_borrowed(experts, borrowed):
                return _run_grouped(run_experts, spare_rows, slots.spare_counts)

        own_output = _run_grouped(run_experts, own_rows, slots.own_counts)
        output = slots.append_output(own_output, run_spare_slots)
        is_zero_3 = hasattr(weights[0], "ds_id")
        return slots.refilling_at(output) if is_zero_3 else output

    def _run_experts(self, rows: Tensor, padded_counts: Tensor, counts: Tensor) -> Tensor:
        if hasattr(self.layer, "_run_experts"):  # from DeepSpeed 0.20
            return self.layer._run_experts(rows, padded_counts, counts)
        return self.layer.experts(rows, padded_counts)


def _run_grouped(
    run_experts: Callable[[Tensor, Tensor, Tensor], Tensor], rows: Tensor, host_counts: Tensor
) -> Tensor:
    """Take rows [R, H] through grouped experts, given each expert's number of rows on the CPU."""
    counts = upload(host_counts.int().numpy(), rows.device)
    if host_counts.all():
        return run_experts(rows, counts, counts)
    # Not every grouped GEMM accepts an expert without rows, so pad as stock does.
    padded, positions, padded_counts, num_rows = auto_ep_layer.permute_by_local_expert(rows, counts)
    padded = run_experts(padded, padded_counts, counts)
    return auto_ep_layer.unpermute_by_local_expert(padded, positions, num_rows)
