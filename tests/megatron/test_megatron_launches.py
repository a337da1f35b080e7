"""What published launch lines add to a job: flex, allgather, partial CUDA graphs and multi-LoRA.

The tests of Megatron-Bridge's own code need MEGATRON_BRIDGE to name its `megatron/bridge` folder.
"""

import contextlib
import dataclasses
import io
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer import transformer_layer
from megatron.core.transformer.moe import token_dispatcher

import nimble_moe
from megatron_train import seed_experts_apart, small_config
from nimble_moe import NimbleError
from nimble_moe.megatron import dedup, disable, enable
from tests.megatron import megatron_cases as cases
from tests.megatron import stand_ins
from tests.megatron.stand_ins import graphs
from tests.support.ranks import assert_same_bits, run_ranks

FLEX = {"moe_token_dispatcher_type": "flex", "moe_router_dtype": "fp32"}
ALLGATHER = {"moe_token_dispatcher_type": "allgather"}
PREPROCESS = "moe_router", "moe_preprocess"
needs_bridge = pytest.mark.skipif(
    "MEGATRON_BRIDGE" not in os.environ, reason="MEGATRON_BRIDGE names no folder"
)


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        assert (a - b).norm() <= 1e-5 * b.norm()


def taken_over():
    base = cases.start()
    want, _ = cases.through_a_layer(small_config(**base))
    older_than_enable = small_config(**base | FLEX, moe_flex_dispatcher_backend="hybridep")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for mode, make_config in (
            ("dedup", lambda: older_than_enable),
            ("dedup", lambda: small_config(**base | FLEX, moe_enable_deepep=True)),
            ("dedup", lambda: small_config(**base, moe_enable_deepep=True)),  # stock refuses this
            ("exact", lambda: small_config(**base | ALLGATHER)),
        ):
            enable(cases.config_for(mode))
            got, layer = cases.through_a_layer(make_config())
            assert type(layer.token_dispatcher).__name__ == f"{mode.title()}Dispatcher"
            assert layer.config.moe_token_dispatcher_type == "alltoall"
            assert_close(got, want)
            cases.build_layer(layer.config)  # a second layer prints nothing

    alone = small_config(**base | ALLGATHER | {"expert_model_parallel_size": 1})
    assert alone.moe_token_dispatcher_type == "allgather"
    with pytest.raises(NimbleError, match="Set expert_model_parallel_size"):
        cases.build_layer(alone)
    disable()
    assert small_config(**base | FLEX).moe_token_dispatcher_type == "flex"
    return printed.getvalue()


def test_flex_and_allgather_are_taken_over_with_one_line():
    lines = "".join(run_ranks(4, taken_over)).splitlines()
    flex = "nimble-moe: dedup mode (overrides --moe-token-dispatcher-type flex, "
    assert [line.partition(";")[0] for line in lines] == [
        f"{flex}--moe-flex-dispatcher-backend hybridep)",
        f"{flex}--moe-enable-deepep)",
        "nimble-moe: dedup mode (overrides --moe-enable-deepep)",
        "nimble-moe: exact mode (overrides --moe-token-dispatcher-type allgather)",
    ]


def through_a_transformer_layer(config):
    """Two forward passes and then their backward passes, as in a pipeline."""
    torch.manual_seed(0)
    is_local = config.cuda_graph_impl == "local"
    kind = transformer_layer.MoETransformerLayer if is_local else transformer_layer.TransformerLayer
    layer = kind(config, cases.layer_spec(config).submodules)
    seed_experts_apart(layer, 0)
    if config.cuda_graph_impl == "transformer_engine":
        stand_ins.fake_transformer_engine_graph(layer)
    generator = torch.Generator().manual_seed(dist.get_rank())
    hidden, grad = torch.randn(2, 2, 16, 1, 16, generator=generator)
    hidden.requires_grad_()
    future = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
    outputs = [layer(each * 1, attention_mask=future)[0] for each in hidden]
    for output, each in zip(outputs, grad, strict=True):
        output.backward(each)
    weights = cases.gradients(layer.mlp, layer.pre_mlp_layernorm)
    return [*map(torch.detach, outputs), hidden.grad, *weights], layer.mlp


def observed():
    base, predictions = cases.start(), []
    stand_ins.fake_deepep()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for settings in ({}, ALLGATHER, FLEX, FLEX | graphs(*PREPROCESS)):
            disable()
            want, stock = through_a_transformer_layer(small_config(**base | settings))
            enable(cases.config_for("dedup", observe=True))
            got, layer = through_a_transformer_layer(small_config(**base | settings))
            assert isinstance(layer.token_dispatcher, type(stock.token_dispatcher))
            for each in zip(got, want, strict=True):
                assert_same_bits(*each)
            metrics = nimble_moe.metrics()
            assert metrics["nimble/exchanges"] == 0
            predictions.append(metrics["nimble/expert_skew/layer1"])
    assert predictions[0] > 1 and predictions == [predictions[0]] * 4

    # With a fused router, newer releases give flex the expert ids instead of a mask.
    expert_ids = torch.tensor([[0, 1, 2, -1]] * 8, dtype=torch.int16)
    token_dispatcher.MoEFlexTokenDispatcher.dispatch_preprocess = lambda *args: None
    token_dispatcher.MoEFlexTokenDispatcher.token_dispatch = lambda *args: None
    layer.token_dispatcher.dispatch_preprocess(torch.ones(8, 16), expert_ids, None)
    layer.token_dispatcher.token_dispatch(torch.ones(8, 16))
    assert nimble_moe.metrics()["nimble/expert_skew/layer1"] > predictions[0]
    return printed.getvalue()


def test_any_dispatcher_can_be_observed():
    printed = "".join(run_ranks(4, observed))
    assert "overrides" not in printed
    assert printed.count("(flex runs, but savings are counted against alltoall)") == 1


def under_partial_graphs():
    base = cases.start() | {"moe_router_dtype": "fp32"}
    stand_ins.fake_local_graphs()
    stand_ins.fake_norm_recompute()
    norm = {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}
    overlapped = cases.SHARED | {"moe_shared_expert_overlap": True, "moe_shared_expert_gate": True}
    for settings, captured in (
        (cases.SHARED, graphs("moe_router")),
        (cases.SHARED | norm, graphs("attn", *PREPROCESS)),
        (overlapped, graphs(*PREPROCESS)),
        ({"moe_expert_capacity_factor": 0.7}, graphs(*PREPROCESS)),
        (cases.SHARED, graphs(*PREPROCESS, impl="local")),
    ):
        disable()
        want, _ = through_a_transformer_layer(small_config(**base | settings))
        enable(cases.config_for("dedup"))
        got, layer = through_a_transformer_layer(small_config(**base | settings | captured | FLEX))
        assert isinstance(layer.token_dispatcher, dedup.DedupDispatcher)
        assert_close(got, want)

    padded = base | graphs(*PREPROCESS) | {"fp8": "e4m3", "moe_router_padding_for_fp8": True}
    disable()
    want, _ = through_a_transformer_layer(small_config(**base))
    with stand_ins.for_config_checks():
        with pytest.raises(AssertionError, match="moe_preprocess cuda graph is not supported"):
            small_config(**padded)
        enable(cases.config_for("dedup"))
        config = dataclasses.replace(small_config(**padded | FLEX))  # which runs the checks again
    assert config.moe_router_padding_for_fp8 and config.moe_router_padding_for_quantization
    config.fp8 = None  # real fp8 needs Transformer Engine, so only the padding runs
    dedup.get_align_size_for_quantization = lambda config: 16
    assert_close(through_a_transformer_layer(config)[0], want)
    enable(cases.config_for("exact"))
    with pytest.raises(NimbleError, match="Use dedup mode, or leave moe_preprocess out"):
        cases.build_layer(config)


def test_dedup_mode_equals_stock_under_partial_cuda_graphs():
    run_ranks(4, under_partial_graphs)


def permutation_state(layer, rows, tokens_per_expert):
    """The attributes that multi-LoRA reads, and the rows to which it applies them."""
    names = [*dedup.StockPermutation._fields, "hidden_shape_before_permute"]
    return [rows, *(torch.as_tensor(getattr(layer.token_dispatcher, name)) for name in names)]


def bridge_module(path):
    return runpy.run_path(Path(os.environ["MEGATRON_BRIDGE"], path))


def bridges_slot_routing(layer, rows, tokens_per_expert):
    """What Megatron-Bridge's hook gives its adapters. Its package needs a GPU's libraries."""
    for name in ("", ".peft", ".peft.utils"):
        sys.modules[f"megatron.bridge{name}"] = MagicMock()
    sys.modules["megatron.bridge.peft.adapter_wrapper"] = SimpleNamespace(AdapterWrapper=object)
    bridge = bridge_module("peft/multi_lora_layers.py")
    num_tokens, first = layer.token_dispatcher.hidden_shape[0], 1 + dist.get_rank()
    adapter = SimpleNamespace(
        _adapter_enabled=True,
        tokens_per_adapter=torch.tensor([first, 2, num_tokens - first - 2]),
        n_adapters=3,
        num_local_experts=layer.num_local_experts,
    )
    bridge["_make_slot_routing_hook"](layer, [adapter])(layer.experts, (rows, tokens_per_expert))
    routing = adapter.expert_slot_routing
    return [rows[routing.sort_idx], routing.group_offsets, routing.slot_token_counts]


def read_among_the_experts(read):
    base = cases.start()
    for settings in ({}, {"moe_expert_capacity_factor": 0.7}):
        seen = []
        for switch in (disable, lambda: enable(cases.config_for("dedup"))):
            switch()
            layer = cases.build_layer(small_config(**base | settings))
            layer.experts.register_forward_pre_hook(
                lambda _, inputs, layer=layer, seen=seen: seen.append(read(layer, *inputs[:2]))
            )
            generator = torch.Generator().manual_seed(dist.get_rank())
            for count in (24, 8 + dist.get_rank()):
                layer(torch.randn(count, 1, 16, generator=generator))
        assert len(seen) == 4
        for got, want in zip(seen[2:], seen[:2], strict=True):
            assert [each.tolist() for each in got] == [each.tolist() for each in want]
    with pytest.raises(AttributeError, match="only between a dispatch and its combine"):
        _ = layer.token_dispatcher.input_splits


def test_dedup_mode_has_stocks_permutation_state():
    run_ranks(4, read_among_the_experts, permutation_state)


@needs_bridge
def test_bridges_multi_lora_gets_stocks_routing():
    run_ranks(4, read_among_the_experts, bridges_slot_routing)


def finalized_by_bridge():
    """Bridge's recipes set fields one by one, and run Megatron's checks later."""
    base = cases.start()
    config = bridge_module("models/transformer_config.py")["TransformerConfig"](
        num_layers=1, num_attention_heads=4, add_bias_linear=False, use_cpu_initialization=True
    )
    vars(config).update(base | FLEX, moe_grouped_gemm=False, moe_hybridep_num_sms=16)
    enable(cases.config_for("dedup"))
    config.finalize()
    assert config.moe_token_dispatcher_type == "alltoall"  # which its multi-LoRA requires
    assert isinstance(cases.through_a_layer(config)[1].token_dispatcher, dedup.DedupDispatcher)


@needs_bridge
def test_bridges_config_is_taken_over():
    run_ranks(4, finalized_by_bridge)
