"""Lending experts under the installed megatron-core, against its own dispatcher."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.moe import experts as stock_experts

import nimble_moe
from megatron_train import small_config
from nimble_moe import NimbleError
from nimble_moe.megatron import disable, enable
from nimble_moe.megatron.lending import lend_experts
from tests.megatron import megatron_cases as cases
from tests.megatron import stand_ins
from tests.megatron.test_megatron import FULL_RECOMPUTE, PADDED_TO_CAPACITY, build_with, new_trainer
from tests.support.lending import lending_config, one_batch_at_a_time
from tests.support.ranks import run_ranks


def lending(**settings):
    enable(lending_config(1, 4, **{"spare_experts": 1} | settings))


def bytes_lent():
    total = torch.tensor(nimble_moe.metrics()["nimble/bytes_lent"])
    dist.all_reduce(total)
    return total


def compare(run, settings, **nimble_settings):
    want, layer = run(small_config(**settings))
    names, before = list(layer.state_dict()), bytes_lent()
    lending(**nimble_settings)
    got, layer = run(small_config(**settings))
    disable()
    assert bytes_lent() > before and list(layer.state_dict()) == names, settings
    for a, b in zip(got, want, strict=True):
        rounding = 0.02 if layer.config.params_dtype == torch.bfloat16 else 1e-5
        assert (a - b).float().norm() <= rounding * b.float().norm(), settings


def with_frozen_experts(config):
    stock_build = cases.build_layer

    def build(config):
        layer = stock_build(config)
        layer.experts.requires_grad_(False)
        return layer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cases, "build_layer", build)
        return cases.through_a_layer(config)


def layers():
    base = cases.start() | {"moe_router_topk": 2}
    with_bias = {"add_bias_linear": True, "gated_linear_unit": False}
    for settings in (*cases.LAYER_SETTINGS, with_bias):
        compare(cases.through_a_layer, base | settings)
    compare(partial(cases.through_a_layer, collapse=True), base, spare_experts=3)
    compare(with_frozen_experts, base)


def test_the_layer_equals_stock_with_gated_biased_and_frozen_experts():
    run_ranks(4, layers)


def order_of_gradients():
    """DDP starts a bucket's reduction from these hooks, and a replica may have other loans."""
    config, orders = small_config(**cases.start() | {"moe_router_topk": 2}), []
    for settings in ({"matmul_tflops": 1}, {}):
        lending(**settings)
        layer, before = cases.build_layer(config), bytes_lent()
        orders.append([])
        for name, parameter in layer.named_parameters():
            parameter.register_post_accumulate_grad_hook(lambda _, n=name: orders[-1].append(n))
        torch.manual_seed(dist.get_rank())
        layer(torch.randn(cases.TOKENS, 1, 16))[0].sum().backward()
        assert (bytes_lent() > before) == (not settings)
    return orders


def test_gradients_become_ready_in_one_order_whatever_the_loans():
    first, *others = [order for orders in run_ranks(4, order_of_gradients) for order in orders]
    assert len(first) == 5 and all(order == first for order in others)


def pipelined():
    one_batch_at_a_time()
    base = cases.start(pp=2, ep=2) | {"num_layers": 4, "pipeline_dtype": torch.float32}
    for settings in ({}, FULL_RECOMPUTE):
        compare(cases.through_a_schedule, base | settings)


def test_a_gpt_equals_stock_in_a_pipeline_with_and_without_recompute():
    run_ranks(4, pipelined)


def grouped_experts_under_ddp(config):
    """Two layers of TEGroupedMLP, whose weights are stale until DDP's forward pre-hook has run."""
    layers, linear = torch.nn.ModuleList(), stand_ins.GroupedLinear
    for number in range(2):
        layer = cases.build_layer(config)
        torch.manual_seed(10 * dist.get_rank() + number)
        submodules = SimpleNamespace(linear_fc1=linear, linear_fc2=linear, activation_func=None)
        groups = SimpleNamespace(ep=layer.experts.ep_group, expt_tp=layer.experts.tp_group)
        layer.experts = stock_experts.TEGroupedMLP(2, config, submodules, groups)
        if type(layer.token_dispatcher).__name__ == "DedupDispatcher":
            lend_experts(layer.experts, layer.token_dispatcher)
        layers.append(layer)
    ddp = DistributedDataParallel(config, DistributedDataParallelConfig(), layers)

    stale = {x: x.detach().clone() for layer in layers for x in layer.experts.parameters()}
    for parameter in stale:
        parameter.data.fill_(torch.nan)

    def finish_gather(module, *_):
        for parameter in stale.keys() & set(module.parameters(recurse=False)):
            parameter.data.copy_(stale.pop(parameter))

    for module in layers.modules():
        module.register_forward_pre_hook(finish_gather)

    results, generator = [], torch.Generator().manual_seed(dist.get_rank())
    for hidden in torch.randn(2, cases.TOKENS, 1, 16, generator=generator).unbind():
        output = layers[1](layers[0](hidden.requires_grad_() * 1)[0])[0]
        output.sin().sum().backward()
        results += [output.detach(), hidden.grad]
    return [*results, *(each.main_grad for each in ddp.parameters())], layer


def grouped_experts():
    base = cases.start() | {"moe_router_topk": 2, "bias_dropout_fusion": False}
    stand_ins.fake_norm_recompute()
    recompute = {"recompute_granularity": "selective", "recompute_modules": ["moe_act"]}

    def recomputing(config):
        vars(config).update(recompute)  # Megatron's check wants Transformer Engine
        return grouped_experts_under_ddp(config)

    compare(grouped_experts_under_ddp, base | {"add_bias_linear": True}, spare_experts=3)
    compare(recomputing, base)


def test_grouped_experts_with_fused_main_grad_and_a_late_parameter_gather():
    run_ranks(4, grouped_experts)


def resumed():
    """Lending, then stock from its checkpoint, then lending from that one."""
    settings = cases.start()
    throughout, previous = new_trainer(settings), None
    for switch in (lending, disable, lending):
        switch()
        trainer, before = new_trainer(settings), bytes_lent()
        if previous:
            trainer.model.load_state_dict(previous.model.state_dict())
            trainer.optimizer.load_state_dict(previous.optimizer.state_dict())
            trainer.sampler = previous.sampler
        losses = [trainer.step(), trainer.step()]
        assert losses == pytest.approx([throughout.step(), throughout.step()], rel=1e-5)
        assert (bytes_lent() > before) == (switch is lending)
        previous = trainer


def test_a_job_resumes_with_lending_on_or_off(capsys):
    run_ranks(4, resumed)
    assert "dedup mode, lending experts to 1 spare slot(s) on each rank" in capsys.readouterr().out


def refusals():
    settings = cases.start()
    lending()
    for changes, cause in (
        ({"fp8": "hybrid"}, "--fp8-format keeps scaling state"),
        ({"delay_wgrad_compute": True}, "--delay-wgrad-compute"),
        ({"overlap_moe_expert_parallel_comm": True}, "cuts autograd's graph"),
        ({"expert_tensor_parallel_size": 2}, "--expert-tensor-parallel-size"),
        (PADDED_TO_CAPACITY, "--moe-pad-expert-input-to-capacity"),
    ):
        with pytest.raises(NimbleError, match=f"cannot be lent, because .*{cause}"):
            build_with(settings, **changes)
    layer = build_with(settings)
    with pytest.raises(NimbleError, match="not a Linear"):
        lend_experts(torch.nn.Linear(1, 1), layer.token_dispatcher)
    layer.experts.local_experts[0].linear_fc1.lora = torch.nn.Linear(1, 1)
    with pytest.raises(NimbleError, match=r"linear_fc1\.lora\.weight, which cannot be lent"):
        layer(torch.randn(8, 1, 16))


def test_what_cannot_be_lent_is_refused_by_name():
    run_ranks(4, refusals)
