"""Observing only, and the traffic class, in real Megatron layers and DeepSpeed engines."""

import tempfile
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch.distributed as dist
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer
from deepspeed.utils import groups
from megatron.core import parallel_state

import nimble_moe
from megatron_train import small_config
from nimble_moe import Config, NimbleError
from nimble_moe.megatron import disable, enable
from tests.deepspeed import deepspeed_cases
from tests.megatron import megatron_cases
from tests.support.ranks import assert_same_bits, run_ranks
from tests.topology.machines import Machine, table


def check_observed(got, want, layer):
    for each in zip(got, want, strict=True):
        assert_same_bits(*each)
    metrics = nimble_moe.metrics()
    assert (metrics["nimble/exchanges"], metrics["nimble/observing"]) == (0, 1)
    assert metrics["nimble/bytes/saved_on_network"] > 0 < metrics["nimble/predicted/gain"]
    assert metrics[f"nimble/expert_skew/{layer}"] > 1


def observe_megatron():
    config = small_config(**megatron_cases.start())
    want, _ = megatron_cases.through_a_layer(config)
    enable(megatron_cases.config_for("dedup", observe=True))
    got, _layer = megatron_cases.through_a_layer(config)
    check_observed(got, want, "layer1")


def observe_deepspeed(make, more, layer):
    deepspeed_cases.start()
    keys = None, {"observe": True}
    engines = [deepspeed_cases.build(make, deepspeed_cases.settings(key, **more)) for key in keys]
    results = []
    for engine in engines:
        deepspeed_cases.torch.manual_seed(0)  # the classic gate draws noise
        results.append(deepspeed_cases.train(engine))
    check_observed(*results, layer)


@pytest.mark.parametrize(
    "case",
    [
        (observe_megatron,),
        (observe_deepspeed, partial(deepspeed_cases.Classic, k=4), {}, "1.moe"),
        (
            observe_deepspeed,
            deepspeed_cases.hugging_face,
            deepspeed_cases.expert_parallel(),
            "model.layers.1.mlp",
        ),
    ],
    ids=["megatron", "classic", "autoep"],
)
def test_observing_runs_stock_and_reports_savings(case):
    run_ranks(4, *case)


def observe_deepep():
    """DeepEP needs a GPU, so a scaling of the tokens stands in for its branch."""
    deepspeed_cases.start()
    calls = []

    def deepep_route(layer, tokens, router_output):
        calls.append(layer.comm_backend)
        return tokens * router_output.top_scores[:, :1].to(tokens.dtype)

    deepep = deepspeed_cases.expert_parallel(comm_backend="deepep", comm_max_tokens_per_rank=64)
    results = []
    with patch.object(AutoEPMoELayer, "_deepep_route", deepep_route):
        for key in (None, {"observe": True}):
            config = deepspeed_cases.settings(key, **deepep, **deepspeed_cases.BF16)
            engine = deepspeed_cases.build(deepspeed_cases.hugging_face, config)
            results.append([engine(text).logits for text in deepspeed_cases.batches(engine)])
    assert calls == ["deepep"] * 12
    check_observed(*results, "model.layers.1.mlp")


def test_autoeps_deepep_can_be_observed(capfd):
    run_ranks(4, observe_deepep)
    assert capfd.readouterr().out.count('"deepep" runs, but savings are counted against') == 1


def groups_given_a_class(create):
    """Run `create` with fake NCCL options, and list each group's ranks with its traffic class."""
    found, stock = [], dist.new_group

    def new_group(ranks=None, *args, pg_options=None, **kwargs):
        if pg_options is not None:
            found.append((list(ranks), pg_options.config.traffic_class))
        return stock(ranks, *args, **kwargs)

    nccl = SimpleNamespace(
        Options=lambda: SimpleNamespace(config=SimpleNamespace(traffic_class=-1))
    )
    fake = SimpleNamespace(
        get_backend_config=lambda group=None: "cpu:gloo" if group else "cuda:nccl",
        ProcessGroupNCCL=nccl,
    )
    with (
        patch.object(dist, "new_group", new_group),
        patch("nimble_moe.group.traffic_class.dist", fake),
    ):
        create()
    return found


def refused_on_all_ranks(create):
    """Only rank 3 sees InfiniBand."""
    with pytest.MonkeyPatch.context() as patch:
        Machine(tempfile.mkdtemp(), table(nics=dist.get_rank() == 3)).install(patch)
        with pytest.raises(NimbleError, match=r"rank 3.* are InfiniBand"):
            create()


def megatron_groups():
    enable(Config(traffic_class=16))
    refused_on_all_ranks(parallel_state.initialize_model_parallel)
    parallel_state.destroy_model_parallel()
    enable(Config(traffic_class=5))
    found = groups_given_a_class(
        lambda: parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    )
    disable()
    with pytest.raises(NimbleError, match="comes too late"):
        enable(Config(traffic_class=5))
    return found


def deepspeed_groups():
    deepspeed_cases.start()
    make, config = (
        partial(deepspeed_cases.Classic, ep_size=2),
        deepspeed_cases.settings({"traffic_class": 5}),
    )
    too_large = deepspeed_cases.settings({"traffic_class": 16})
    refused_on_all_ranks(lambda: deepspeed_cases.build(make, too_large))
    found = groups_given_a_class(lambda: deepspeed_cases.train(deepspeed_cases.build(make, config)))
    assert groups._get_expert_data_parallel_group("ep_size_2").size() == 2
    return found


def groups_of_the_users_own():
    refused_on_all_ranks(lambda: nimble_moe.Dispatcher(4, config=Config(traffic_class=16)))
    for group in (None, dist.new_group()):
        nimble_moe.Dispatcher(4, group, config=Config(traffic_class=5))


def test_a_group_that_has_no_traffic_class_gets_one_warning(capfd):
    run_ranks(4, groups_of_the_users_own)
    assert capfd.readouterr().out.count("traffic_class=5 has no effect") == 1


@pytest.mark.parametrize("framework", [megatron_groups, deepspeed_groups])
def test_expert_groups_alone_get_the_traffic_class(framework):
    assert run_ranks(4, framework) == [[([0, 1], 5), ([2, 3], 5)]] * 4
