"""Metrics, and how they are logged to real offline W&B runs and TensorBoard."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import wandb
from deepspeed.pipe import PipelineModule
from torch import nn
from torch.utils.checkpoint import checkpoint

import nimble_moe
from nimble_moe import Config, Dispatcher
from nimble_moe.telemetry.metrics import flatten_metrics
from nimble_moe.telemetry.publisher import job_pictures
from nimble_moe.wandb import Reporter
from tests.deepspeed import deepspeed_cases as cases
from tests.support.commands import NIMBLE, need_testbed, run
from tests.support.lending import lending_config
from tests.support.ranks import run_ranks, topology_file
from tests.wandb.wandb_files import dashboard_keys, offline, read_run

_LENDING_NAMES = "skew/rank_with_lending", "pictures/ranks", "lending/loans", "lending/saved_ms"
LENDING_KEYS = {f"nimble/{name}" for name in _LENDING_NAMES}


def deepspeed_run(folder, pipeline):
    """In the pipeline, rank 0 logs and has no MoE layer."""
    cases.start()
    writers = {
        "wandb": {"enabled": True},
        "tensorboard": {"enabled": True, "output_path": str(folder)},
        "csv_monitor": {"enabled": True, "output_path": str(folder)},
    }
    if pipeline:

        def make():
            ends = (
                nn.Embedding(cases.VOCABULARY, cases.HIDDEN),
                nn.Linear(cases.HIDDEN, cases.VOCABULARY),
            )
            layers = [ends[0], nn.LayerNorm(cases.HIDDEN), cases.Block(ep_size=2), ends[1]]
            return PipelineModule(layers, 2, loss_fn=cases.loss_of, partition_method="uniform")

        writers["gradient_clipping"] = 0  # stock can clip only if every stage has experts
        engine = cases.build(make, cases.settings({"mode": "exact"}, **writers))
        for batch in cases.batches(engine, [48] * 4):
            engine.train_batch(iter([(batch, batch)]))
            time.sleep(0.7)  # the other stage publishes its metrics with a delay
    else:
        engine = cases.build(cases.Classic, cases.settings(True, **writers))
        for step in range(4):
            cases.train(engine, [48])
            if dist.get_rank() == 0:  # the script logs to DeepSpeed's run too
                sys.modules["wandb"].log({f"mine{step}": step}, commit=step == 2)
    if dist.get_rank() == 0:
        sys.modules["wandb"].finish()


@pytest.mark.parametrize("pipeline", [False, True])
def test_deepspeed_logs_the_metrics_beside_its_loss(tmp_path, capsys, pipeline):
    run_ranks(4, deepspeed_run, tmp_path, pipeline, env=offline(tmp_path))
    assert "reach no writer" not in capsys.readouterr().out
    history = read_run(tmp_path)[0]
    rows = [row for row in history if "nimble/groups" in row]
    # The script's commit makes W&B drop DeepSpeed's last loss, with nimble-moe or without.
    assert ["Train/Samples/train_loss" in row for row in rows] == [True, True, True, pipeline]
    assert sum(key.startswith("mine") for row in history for key in row) == 4 * (not pipeline)
    assert all(row["nimble/groups"] == 1 and row["nimble/predicted/gain"] > 0 for row in rows)
    assert dashboard_keys() - {key for row in rows for key in row} == LENDING_KEYS
    assert any(key.startswith("nimble/expert_skew/") for key in rows[0])
    (events,) = tmp_path.glob("*/events.out.*")
    assert b"nimble/skew/rank" in events.read_bytes() and b"pictures/links" in events.read_bytes()
    assert len(next(tmp_path.glob("*/nimble_predicted_gain.csv")).read_text().splitlines()) == 5


def test_a_slow_nic_in_another_group_raises_one_alert_with_its_host(tmp_path, monkeypatch):
    need_testbed()
    hosts = ["a", "b", "c", '<b>&"x']
    topology = topology_file(4, 2, nvlink=12_000, nic=3000, folder=tmp_path, version=2, hosts=hosts)
    for name, value in offline(tmp_path).items():
        monkeypatch.setenv(name, value)
    run(
        *NIMBLE,
        "testbed",
        "--topology",
        topology,
        sys.executable,
        Path(__file__).with_name("two_groups.py"),
    )
    rows, (alert,) = read_run(tmp_path)
    assert 'node3.nic1 (nic on <b>&"x)' in alert.text
    assert all("loss" in row and row["nimble/groups"] == 2 for row in rows)
    assert rows[-1]["nimble/link/_b___x/node3.nic1/nic/measured_rate"] < 0.7 * 3e6


def one_layer(config, wrap=lambda layer, tokens: layer(tokens)):
    """Every token picks experts 0 and 1 of 8, which are both on rank 0."""
    dispatcher = Dispatcher(8, config=config, name="first")

    def layer(tokens):
        routed = dispatcher.dispatch(tokens, torch.tensor([[0, 1]] * 50), torch.ones(50, 2))
        return dispatcher.combine(routed.tokens.sin(), routed)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        wrap(layer, torch.ones(50, 16, requires_grad=True)).sum().backward()
    return nimble_moe.metrics(), {event.name for event in profile.events()}


def checkpointed(reentrant, observe):
    config = Config(topology=topology_file(2, 2), observe=observe)
    return one_layer(
        config, lambda layer, tokens: checkpoint(layer, tokens, use_reentrant=reentrant)
    )


@pytest.mark.parametrize(("reentrant", "observe"), [(True, False), (False, False), (True, True)])
def test_figures_are_those_of_the_routing_and_count_it_once(reentrant, observe):
    metrics, ranges = run_ranks(4, checkpointed, reentrant, observe)[3]
    figures = {key.removeprefix("nimble/"): value for key, value in metrics.items()}
    row = 16 * 4
    assert (figures["routed_rows"], figures["observing"], figures["groups"]) == (400, observe, 1)
    assert (figures["expert_skew/first"], figures["rank_skew/first"]) == (4, 4)
    assert figures["bytes/network"] == figures["bytes/saved_on_network"] == 100 * row
    assert figures["busiest_link/direct_ms"] == pytest.approx(200 * row / 9)
    assert figures["predicted/gain"] > 2
    assert bool(figures["bytes_relayed"] or figures["relayed_exchanges"]) <= (not observe)
    for name in ("dispatch_forward", "dispatch_backward", "combine_forward", "combine_backward"):
        assert 0 < figures[f"time/{name}_ms"] <= figures[f"time/{name}_p99_ms"]
        assert f"nimble::{name}" in ranges


def with_failing_writers():
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    config = Config(topology=topology_file(2, 1), record="/dev/full/recordings")
    dispatcher, reporter, written = Dispatcher(2, config=config), Reporter(), []
    for step in range(3):
        dispatcher.dispatch(torch.ones(4, 4), torch.ones(4, 1).long(), torch.ones(4, 1))
        broken = SimpleNamespace(log=full, add_scalar=full, add_image=full)
        if dist.get_rank() == 0:
            reporter.log(step, broken, broken, written.append)
    nimble_moe.telemetry.recorder.close_all()
    return sum("nimble/groups" in each for each in written)


def test_failing_writers_are_reported_once_and_stop_nothing(capsys):
    assert run_ranks(2, with_failing_writers)[0] == 3
    printed = capsys.readouterr().out
    assert printed.count("W&B failed") == printed.count("TensorBoard failed") == 1
    assert printed.count("ends here") == 2


def test_series_are_bounded_when_a_thousand_ranks_have_slow_links(monkeypatch):
    monkeypatch.setattr(sys.modules[flatten_metrics.__module__], "_named_series", {})

    def process_metrics(turn, group):
        links = [[f"host{turn}-{group}", "mlx5_0", f"node{i}.nic0", 9, 1, ""] for i in range(8)]
        layers = {f"layer{group % 8 * 40 + i}": [2, 1.5] for i in range(40)}
        summary = {"numbers": {"bytes/network": 1}, "layers": layers, "links": links}
        return {"times": {}, "groups": {str(group): summary | {"late": [[group, "h", 1]]}}}

    flat = [
        flatten_metrics(json.loads(json.dumps([process_metrics(turn, g) for g in range(128)])))
        for turn in range(3)
    ]
    assert max(map(len, flat)) < 320 and any("host2-" in key for key in flat[2])
    assert (flat[0]["nimble/health/slow_links"], flat[0]["nimble/bytes/network"]) == (1024, 128)
    assert np.isfinite(list(flat[0].values())).all()


def lending_run():
    dispatcher = Dispatcher(8, config=lending_config(1, 2), spare_experts=1)
    dispatcher.dispatch(torch.ones(8, 2), torch.zeros(8, 1, dtype=torch.int64), torch.ones(8, 1))
    if dist.get_rank() == 0:
        with wandb.init() as wandb_run:
            Reporter().log(1, run=wandb_run)
        return job_pictures()["rank_loads"]


def test_a_job_that_lends_logs_each_ranks_load_before_and_after(tmp_path):
    loads = run_ranks(2, lending_run, env=offline(tmp_path))[0]
    assert [[*side.values()] for side in loads.values()] == [[[2, 0]], [[1, 1]]]
    logged = {key: value for row in read_run(tmp_path)[0] for key, value in row.items()}
    assert logged.keys() >= LENDING_KEYS
    assert (logged["nimble/skew/rank"], logged["nimble/skew/rank_with_lending"]) == (2, 1)


def test_the_dashboard_is_shown_offline(tmp_path, monkeypatch):
    for name, value in offline(tmp_path).items():
        monkeypatch.setenv(name, value)
    printed = run(*NIMBLE, "dashboard", "team/moe", "--dry-run")
    assert all(key in printed for key in dashboard_keys()) and "team/moe" in printed
    assert "ENTITY/PROJECT" in run(*NIMBLE, "dashboard", "moe", code=2)
