"""The verdict that ends observing, against the simulator and on real processes."""

import re
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

import nimble_moe
from nimble_moe import Config, Dispatcher, Topology
from nimble_moe.group.local_monitor import LocalMonitor
from nimble_moe.group.verdict import LAYER, OBSERVED_CALLS, Verdict
from nimble_moe.health.symptoms import CounterSymptoms
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.loans import ExpertShape, LoanPlanner
from nimble_moe.planning.routing_counts import token_traffic
from nimble_moe.planning.simulator import Simulator
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.workloads.models import MODELS
from nimble_moe.workloads.routing import balanced, granite
from tests.support.ranks import run_ranks, topology_file


def gains_in(line):
    return [float(each) for each in re.findall(r"([\d.]+)x", line.partition("a gain of")[2])]


@pytest.mark.parametrize(
    ("name", "nodes", "tokens", "advice"),
    [
        ("mixtral-8x7b", 1, 4096, "leave it off. It would lose"),
        ("deepseek-v3", 2, 4096, "switch on. It would save"),
        ("qwen3-30b", 2, 512, "too close to call"),
    ],
)
def test_the_verdict_has_the_simulators_times(name, nodes, tokens, advice):
    model, topology, config = MODELS[name], Topology.load(f"h100:{nodes}"), Config()
    routing, row_bytes = model.routing(0, topology.ranks, tokens), 2 * model.hidden
    traffic = token_traffic(TokenPlanner(topology, None, config, GPU_COSTS), routing, row_bytes)
    rows = np.stack([np.bincount(ids.ravel(), None, model.experts) for ids in routing.expert_ids])
    log_once = Mock()
    shape = ExpertShape(model.hidden, model.hidden**2, 2)
    loans = LoanPlanner(traffic.planner, model.experts, 1, shape).plan(rows.sum(axis=0))
    Verdict(LAYER, topology, config, True, log_once).add_dispatch(traffic, rows, model.top_k, loans)
    (describe,) = log_once.defer.call_args.args
    line = describe()
    assert line.startswith(f"verdict: {advice}"), line
    assert "Lending with spare_experts=1 would save nothing" in line

    best_times = re.search(r"node\(s\): ([\d.]+) .* and ([\d.]+) ", line).groups()
    for milliseconds, settings in zip(best_times, (config, None), strict=True):
        step = Simulator(topology, GPU_COSTS, settings).step(routing, row_bytes)
        assert milliseconds == f"{1e3 * (step.seconds + step.backward_seconds):.2f}"


def observe_layers(topology, group_size, num_experts, top_k, num_calls):
    """Observe tokens that take no memory, with Mixtral's width, in one or several groups."""
    group, _ = dist.new_subgroups(group_size)
    dispatcher = Dispatcher(num_experts, group, Config(topology=topology, observe=True))
    tokens = torch.zeros(1, 4096, dtype=torch.bfloat16).expand(1024, -1)
    ids = torch.from_numpy(balanced(dist.get_rank(), [1024], num_experts, top_k).expert_ids[0])
    for _ in range(num_calls):
        dispatcher.observe(tokens, ids)
    print("the loop has ended", flush=True)


def verdict_in(printed):
    (line,) = [line for line in printed.splitlines() if line.startswith("nimble-moe: verdict")]
    return line


def test_two_short_groups_in_one_node_get_one_verdict_at_exit(tmp_path, capsys):
    topology = topology_file(1, 4, "switch", nvlink=450e6, nic=50e6, folder=tmp_path)
    run_ranks(4, observe_layers, topology, 2, 2, 2, 3)
    printed = capsys.readouterr().out
    line = verdict_in(printed)
    assert "leave it off" in line and "3 of 3 observed" in line and gains_in(line)[0] < 1
    assert f"the loop has ended\n{line}" in printed


def test_a_long_job_gets_one_verdict_while_it_runs(tmp_path, capsys):
    topology = topology_file(2, 2, "switch", nvlink=450e6, nic=12.5e6, folder=tmp_path)
    run_ranks(4, observe_layers, topology, 4, 32, 8, OBSERVED_CALLS + 2)
    printed = capsys.readouterr().out
    line = verdict_in(printed)
    assert "switch on" in line and "4 rank(s) on 2 node(s)" in line and gains_in(line)[0] > 2
    assert f"{line}\nthe loop has ended" in printed


def observe_granite(topology):
    dispatcher = Dispatcher(32, config=Config(topology=topology, observe=True, matmul_tflops=100))
    tokens = torch.zeros(1, 4096, dtype=torch.bfloat16).expand(4096, -1)
    dispatcher.observe(tokens, torch.from_numpy(granite(3, [4096] * 4).expert_ids[dist.get_rank()]))
    return nimble_moe.metrics()


def test_observing_says_what_lending_would_save(tmp_path, capsys):
    topology = topology_file(1, 4, "switch", nvlink=450e6, folder=tmp_path)
    metrics = run_ranks(4, observe_granite, topology)[0]
    before, after, saved = (
        metrics[f"nimble/{key}"]
        for key in ("skew/rank", "skew/rank_with_lending", "lending/saved_ms")
    )
    sentence = f"from {before:.2f} to {after:.2f} times the mean rows, which saves {saved:.2f} ms"
    assert before > after and saved > 0 and sentence in verdict_in(capsys.readouterr().out)


def observe_the_drop_in(is_skewed):
    rank, config = dist.get_rank(), Config(topology=topology_file(2, 2), observe=True, min_bytes=0)
    traffic = torch.full((4, 4), 0 if is_skewed else 64)
    traffic[0, 3] = 64
    sent, received = traffic[rank].tolist(), traffic[:, rank].tolist()
    for _ in range(3):
        output = torch.empty(sum(received), 64)
        nimble_moe.all_to_all_single(
            output, torch.ones(sum(sent), 64), received, sent, config=config
        )
    assert nimble_moe.metrics()["nimble/relayed_exchanges"] == 0


@pytest.mark.parametrize(("is_skewed", "advice"), [(True, "switch on"), (False, "leave it off")])
def test_the_drop_in_gets_a_verdict(is_skewed, advice, capsys):
    run_ranks(4, observe_the_drop_in, is_skewed)
    line = verdict_in(capsys.readouterr().out)
    assert advice in line and "an all-to-all" in line


def observe_alone():
    dispatcher = Dispatcher(4, config=Config(observe=True))
    dispatcher.observe(torch.ones(0, 8), torch.zeros(0, 2, dtype=torch.int64))
    dispatcher.dispatch(torch.ones(5, 8), torch.zeros(5, 2, dtype=torch.int64), torch.ones(5, 2))


def test_one_rank_with_an_assumed_topology_and_no_tokens(capsys):
    run_ranks(1, observe_alone)
    line = verdict_in(capsys.readouterr().out)
    assert "leave it off" in line and "set NIMBLE_TOPOLOGY" in line


def probes_with_a_congested_nic():
    """Rank 3's counters stand out. Return the number of probes after each kind of call."""
    symptoms = [*CounterSymptoms(congestion=10**5 * (dist.get_rank() == 3)), *CounterSymptoms()]
    settings = {"topology": topology_file(2, 2), "min_bytes": 0}
    inputs = torch.ones(8, 4), torch.arange(4).repeat(8, 1), torch.ones(8, 4)
    observing = Config(observe=True, **settings)
    observer, sender = Dispatcher(4, config=observing), Dispatcher(4, config=Config(**settings))
    calls = (
        lambda: observer.dispatch(*inputs),
        lambda: nimble_moe.all_to_all(torch.ones(4), config=observing),
        lambda: sender.observe(*inputs[:2]),
        lambda: sender.dispatch(*inputs),
    )
    probes = []
    with patch.object(LocalMonitor, "symptoms", lambda self: symptoms):
        for call in calls:
            for _ in range(3):
                call()
            probes.append(nimble_moe.metrics()["nimble/probe_rounds"])
    return probes


def test_links_are_scanned_only_once_a_group_sends():
    for *while_observing, after_sending in run_ranks(4, probes_with_a_congested_nic):
        assert while_observing == [0, 0, 0] and after_sending > 0
