"""torchtitan's own Trainer, under FSDP2, with and without nimble-moe.

The ranks import torchtitan and this process does not, since importing it patches torch.
"""

import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist

import nimble_moe.torchtitan
from nimble_moe import Config, NimbleError
from tests.support.lending import lending_config, one_batch_at_a_time
from tests.support.ranks import run_ranks, topology_file
from tests.wandb.wandb_files import offline, read_run

needs_titan = pytest.mark.skipif(not find_spec("torchtitan"), reason="torchtitan is not installed")
outside_ci = pytest.mark.skipif(
    "NIMBLE_TESTS_ALL_SHAPES" not in os.environ, reason="run by make test-torchtitan"
)


def modes_and_settings():
    from torchtitan.distributed.activation_checkpoint import FullAC
    from torchtitan.models.common import token_dispatcher as titan

    from tests.torchtitan.titan_cases import (
        assert_close,
        assert_same,
        job_config,
        train,
        with_dispatchers,
    )

    stock = train(job_config())
    assert stock.exchanges == 0 and stock.losses[-1] < stock.losses[0]
    dedup = train(job_config(metrics={"enable_wandb": True}), Config())
    assert_close(dedup, stock)
    assert dedup.exchanges == 3 * 2 * 4  # steps, layers and passes: selective recompute sends none
    assert_same(train(job_config(), Config(mode="exact")), stock)
    observed = train(job_config(), Config(observe=True))
    assert_same(observed, stock)
    assert observed.exchanges == 0

    recomputed = train(job_config(activation_checkpoint=FullAC.Config()), Config())
    assert_same(recomputed, dedup)
    assert recomputed.exchanges == 3 * 2 * 6
    crowded = train(job_config(), crowded=True)  # rank 1 gets no rows
    assert_close(train(job_config(), Config(), crowded=True), crowded)
    padded = with_dispatchers(job_config(), titan.TorchAOTokenDispatcher, pad_multiple=16)
    assert_close(train(padded, Config(), crowded=True), crowded)

    # DeepEP needs a GPU even to be imported. None of it may be called.
    deepep = sys.modules["torchtitan.distributed.deepep"] = MagicMock()
    assert_same(train(with_dispatchers(job_config(), titan.DeepEPTokenDispatcher), Config()), dedup)
    assert not deepep.mock_calls

    graphed = with_dispatchers(
        job_config(), titan.HybridEPTokenDispatcher, non_blocking_capacity_factor=1.0
    )
    with pytest.raises(NimbleError, match="HybridEPTokenDispatcher is set up for CUDA graphs"):
        train(graphed, Config())
    with pytest.raises(NimbleError, match="cannot replace a LocalTokenDispatcher"):
        train(with_dispatchers(job_config(), titan.LocalTokenDispatcher), Config())


@needs_titan
def test_it_trains_as_stock_does_and_logs_beside_the_loss(tmp_path, capsys):
    env = offline(tmp_path) | {"NIMBLE_TOPOLOGY": topology_file(2, 1, folder=tmp_path)}
    run_ranks(2, modes_and_settings, env=env)
    printed = capsys.readouterr().out
    assert printed.count("nimble-moe: dedup mode (in place of AllToAllTokenDispatcher)") == 1
    assert printed.count("reach no writer") == 1 and "nimble-moe: off" not in printed
    rows, _ = read_run(tmp_path)
    assert [row["_step"] for row in rows] == [1, 2, 3]
    assert all("loss_metrics/global_avg_loss" in row and "nimble/groups" in row for row in rows)


def lending():
    from torchtitan.distributed.activation_checkpoint import FullAC
    from torchtitan.models.common.token_dispatcher import TorchAOTokenDispatcher

    from tests.torchtitan.titan_cases import (
        assert_close,
        assert_same,
        job_config,
        train,
        with_dispatchers,
    )

    one_batch_at_a_time()
    config = lending_config(1, 2, spare_experts=2)
    stock = train(job_config(), crowded=True)  # rank 1 has rows only in its spare slots
    selective = train(job_config(), config, crowded=True)
    assert_close(selective, stock)
    assert selective.exchanges == 3 * 2 * 4 and nimble_moe.metrics()["nimble/bytes_lent"] > 0
    for policy in (None, FullAC.Config()):
        assert_same(train(job_config(activation_checkpoint=policy), config, True), selective)
    padded = with_dispatchers(job_config(), TorchAOTokenDispatcher, pad_multiple=16)
    assert_close(train(padded, config, crowded=True), stock)

    zero_bubble = {"pipeline_parallel_schedule": "ZBVZeroBubble", "pipeline_parallel_degree": 2}
    with pytest.raises(NimbleError, match="cannot be lent under ScheduleZBVZeroBubble"):
        train(job_config(parallelism=zero_bubble | {"expert_parallel_degree": 1}), config)
    with pytest.raises(Exception, match="Leave the model out of --compile"):
        train(job_config(compile={"enable": True, "backend": "eager"}), config)


@needs_titan
def test_lending_trains_as_stock_does_under_each_checkpoint_policy():
    run_ranks(2, lending)


def no_effect():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from tests.torchtitan.titan_cases import job_config, train

    assert train(job_config(1), Config()).exchanges == 0  # with one rank in the expert group
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)  # a dry run
    assert train(job_config(1), Config()).exchanges == 0


@needs_titan
def test_it_warns_once_where_it_has_no_effect(capsys):
    run_ranks(1, no_effect)
    assert capsys.readouterr().out.count("nimble-moe: off") == 2  # once in each job


def compiled():
    from torch._dynamo.utils import counters

    from tests.torchtitan.titan_cases import assert_close, job_config, train

    compile = {"enable": True, "backend": "aot_eager", "components": ["model"]}
    ours = train(job_config(compile=compile), Config())
    assert_close(ours, train(job_config()))
    assert ours.exchanges == 3 * 2 * 4
    assert counters["stats"]["unique_graphs"] == 1  # for both layers and all numbers of rows


@needs_titan
def test_it_compiles_without_a_graph_break(tmp_path):
    run_ranks(2, compiled, env={"NIMBLE_TOPOLOGY": topology_file(2, 1, folder=tmp_path)})


def compiled_with_inductor(case):
    from torchtitan.distributed.activation_checkpoint import FullAC, MemoryBudgetAC
    from torchtitan.models.common.token_dispatcher import TorchAOTokenDispatcher

    from tests.torchtitan.titan_cases import assert_close, job_config, train, with_dispatchers

    policies = {"full": FullAC.Config(), "budget": MemoryBudgetAC.Config(), "none": None}
    config = job_config(
        activation_checkpoint=policies.get(case, "default"),
        compile={"enable": True, "components": ["model"]},
    )
    if case == "padded":
        with_dispatchers(config, TorchAOTokenDispatcher, pad_multiple=16)
    nimble = Config(mode="exact" if case == "exact" else "dedup", observe=case == "observe")
    crowded = case == "crowded"
    assert_close(train(config, nimble, crowded), train(job_config(), crowded=crowded), 0.03)
    assert nimble_moe.metrics()["nimble/bytes/network"] > 0


@needs_titan
@outside_ci
@pytest.mark.parametrize(
    "case", ["crowded", "full", "budget", "none", "padded", "exact", "observe"]
)
def test_inductor(case, tmp_path):
    if case == "budget" and torch.__version__ < "2.14":
        pytest.skip("stock torchtitan fails with this policy before torch 2.14")
    env = {"NIMBLE_TOPOLOGY": topology_file(2, 1, folder=tmp_path)}
    run_ranks(2, compiled_with_inductor, case, env=env, timeout=280)


def parallel_layouts():
    from tests.torchtitan.titan_cases import assert_close, assert_same, job_config, train

    layouts = [
        {},
        {"expert_parallel_degree": 2},
        {"expert_parallel_degree": 2, "data_parallel_replicate_degree": 2},
        {"tensor_parallel_degree": 2},
    ]
    if torch.__version__ >= "2.14":  # on 2.13, stock torchtitan fails in these
        layouts += [
            {"tensor_parallel_degree": 2, "enable_sequence_parallel": False},
            {"expert_parallel_degree": 2, "pipeline_parallel_degree": 2},
        ]
    for layout in layouts:
        if dist.get_rank() == 0:
            print(layout, flush=True)
        stock = train(job_config(parallelism=layout))
        dedup = train(job_config(parallelism=layout), Config())
        assert_close(dedup, stock)
        assert dedup.exchanges > 0
        assert_same(train(job_config(parallelism=layout), Config(mode="exact")), stock)


@needs_titan
@outside_ci
def test_parallel_layouts(tmp_path):
    run_ranks(4, parallel_layouts, env={"NIMBLE_TOPOLOGY": topology_file(2, 2, folder=tmp_path)})


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "torchtitan is missing"),
        (SimpleNamespace(__version__="0.4.0"), "torchtitan 0.4.0 is not supported"),
        (SimpleNamespace(__version__="0.2.2"), "torchtitan 0.2.2 is not supported"),
    ],
)
def test_other_releases_are_refused(module, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchtitan", module)
    with pytest.raises(NimbleError, match=message):
        nimble_moe.torchtitan.enable()
    with pytest.raises(NimbleError, match="config is a dict"):
        nimble_moe.torchtitan.enable({"mode": "exact"})
