"""Lets a MoELayer's experts compute the rows of the spare slots too.

The stock forward pass runs once for the rank's own experts, and once more for each filled slot, as
if the slot were the only expert. In those calls its two linear layers are plain `F.linear`s of the
borrowed weights. So Megatron still does everything between them, and Transformer Engine never sees
a borrowed weight, for which it would expect a `main_grad`.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from torch import Tensor, nn

from nimble_moe.errors import NimbleError
from nimble_moe.megatron.dedup import DedupDispatcher
from nimble_moe.patching import patch_attribute

_LINEARS = "linear_fc1", "linear_fc2"


class _ExpertParameter(NamedTuple):
    """One weight or bias of all local experts."""

    linear: str  # one of _LINEARS
    kind: str  # "weight" or "bias"
    tensors: list[Tensor]  # one for each local expert


def lend_experts(experts: nn.Module, dispatcher: DedupDispatcher) -> None:
    """Replace the forward pass of a layer's experts. Their class and parameters stay as they are.

    Args:
        experts: The layer's `experts`.
        dispatcher: Its `token_dispatcher`, which has spare slots.

    Raises:
        NimbleError: If the experts are of another class than the two that are known.
    """
    if type(experts).forward not in (SequentialMLP.forward, TEGroupedMLP.forward):
        raise NimbleError(
            f"Only a TEGroupedMLP or a SequentialMLP can lend experts, not a "
            f"{type(experts).__name__}. Use one of those, or drop --nimble-spare-experts."
        )
    experts.forward = partial(_forward, experts, dispatcher)


def _forward(
    experts: Any,
    dispatcher: DedupDispatcher,
    rows: Tensor,
    counts: Tensor,
    probs: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """Take rows [R, H] with their probabilities [R] through the own experts and the spare slots."""
    stock_forward = partial(type(experts).forward, experts)
    if len(counts) == experts.num_local_experts:  # an inference dispatcher has taken over
        return stock_forward(rows, counts, probs, **options)
    parameters = _parameters_of(experts)
    _finish_parameter_gather(experts)
    slots = dispatcher.spare_slots([each.tensors for each in parameters])
    (own_rows, spare_rows), (own_probs, spare_probs) = slots.split(rows), slots.split(probs)
    own_output, _ = stock_forward(own_rows, slots.own_counts, own_probs, **options)

    def run_spare_slots(borrowed: list[Tensor]) -> Tensor:
        sizes, outputs = slots.spare_counts.tolist(), []
        inputs = spare_rows.split(sizes), slots.spare_counts.split(1), spare_probs.split(sizes)
        for slot_inputs, weights in zip(zip(*inputs), zip(*borrowed), strict=True):  # noqa: B905
            with _as_only_expert(experts, parameters, weights):
                outputs.append(stock_forward(*slot_inputs)[0])
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    return slots.append_output(own_output, run_spare_slots), None


def _parameters_of(experts: Any) -> list[_ExpertParameter]:
    """List the experts' parameters, or raise NimbleError if they have any that cannot be lent."""
    is_grouped = isinstance(experts, TEGroupedMLP)
    template = "{linear}.{kind}{i}" if is_grouped else "local_experts.{i}.{linear}.{kind}"
    unclaimed, parameters = dict(experts.named_parameters()), []
    for linear in _LINEARS:
        for kind in ("weight", "bias"):
            numbers = range(experts.num_local_experts)
            names = [template.format(linear=linear, kind=kind, i=i) for i in numbers]
            if unclaimed.keys() >= set(names):
                parameters.append(_ExpertParameter(linear, kind, [*map(unclaimed.pop, names)]))
    if unclaimed:
        raise NimbleError(
            f"The experts have a parameter {next(iter(unclaimed))}, which cannot be lent. Only "
            "each expert's own weights and biases can, so not LoRA's or a single grouped weight. "
            "Drop --nimble-spare-experts."
        )
    if hasattr(parameters[0].tensors[0], "__fsdp_param__"):
        raise NimbleError(
            "Experts cannot be lent under Megatron-FSDP, which allocates their gradients late. "
            "Drop --nimble-spare-experts."
        )
    return parameters


def _finish_parameter_gather(experts: nn.Module) -> None:
    """Run the linear layers' forward pre-hooks, as Megatron's own fused experts do.

    With --overlap-param-gather, a parameter is out of date until DDP's hook has run.
    """
    for module in experts.modules():
        if module is not experts and module._parameters:
            for key, hook in module._forward_pre_hooks.items():
                keywords: list[dict] = [{}] if key in module._forward_pre_hooks_with_kwargs else []
                hook(module, (), *keywords)


def _as_only_expert(
    experts: Any, parameters: list[_ExpertParameter], weights: tuple[Tensor, ...]
) -> ExitStack:
    """Return a context in which `experts` has one expert, whose parameters are `weights`."""
    is_grouped = isinstance(experts, TEGroupedMLP)
    patches = ExitStack()
    patches.enter_context(patch_attribute(experts, "num_local_experts", 1))
    for name in _LINEARS:
        linear = getattr(experts if is_grouped else experts.local_experts[0], name)
        pairs = zip(parameters, weights, strict=True)
        own = {each.kind: weight for each, weight in pairs if each.linear == name}
        forward = (
            partial(_grouped_linear, returns_bias=linear.te_return_bias, **own)
            if is_grouped
            else partial(_linear, **own)
        )
        patches.enter_context(patch_attribute(linear, "forward", forward))
    return patches


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple:
    """Act as a linear layer of an MLP, which leaves adding the bias to its caller."""
    return nn.functional.linear(rows, weight), bias


def _grouped_linear(
    rows: Tensor, counts: Any, weight: Tensor, returns_bias: bool, bias: Tensor | None = None
) -> tuple:
    """Act as a TEGroupedLinear of one expert."""
    if returns_bias:
        return nn.functional.linear(rows, weight), [bias]
    return nn.functional.linear(rows, weight, bias), None
