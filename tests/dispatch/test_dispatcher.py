"""The Dispatcher on real processes, against a single-process fp64 oracle and the stock path."""

import gc
import logging
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import nimble_moe
from nimble_moe import Config, Dispatcher
from nimble_moe.dispatch.stock import StockDispatcher
from nimble_moe.group.registry import transport_for
from nimble_moe.workloads.routing import granite
from tests.support.oracle import (
    expected_rows,
    make_batches,
    make_gains,
    oracle,
    random_ids,
    run_experts,
    run_layer,
)
from tests.support.ranks import assert_same_bits, random_topology, run_ranks, topology_file

MODES = ["exact", "dedup"]


def check_against_oracle(dispatcher, ids, hidden=5, group=None, weighted=True):
    """Run one layer forward and backward on all ranks' `ids`, and compare with the oracle."""
    size, rank, experts = dist.get_world_size(group), dist.get_rank(group), dispatcher.num_experts
    batches = make_batches(0, ids, hidden, torch.float64, torch.float64)
    gains = make_gains(experts, hidden, torch.float64)
    got, routed = run_layer(dispatcher, batches[rank], gains, group, weighted)
    rows, weights, counts = expected_rows(batches, experts, rank)
    assert_same_bits(routed.tokens, rows)
    assert_same_bits(routed.weights, weights)
    assert routed.tokens_per_expert.tolist() == counts
    torch.testing.assert_close(got, oracle(batches, gains, rank, size), rtol=1e-11, atol=1e-11)


def strided_group(stride):
    """Return this rank's group of every `stride`-th rank, or None for the whole job."""
    if stride == 1:
        return None
    world = dist.get_world_size()
    groups = [dist.new_group(list(range(i, world, stride))) for i in range(stride)]
    return groups[dist.get_rank() % stride]


def random_cases(gpus, cases, stride=1, point_to_point=True):
    world, group = dist.get_world_size(), strided_group(stride)
    transport_for(group).cpu_uses_gloo = point_to_point
    for case in range(cases):
        rng = np.random.default_rng([world, gpus, case])
        config = Config(
            mode="exact" if case % 4 == 3 else "dedup",
            topology=random_topology(rng, world, gpus),
            rounds=int(rng.choice([0, 1, 4])),
            min_bytes=0,
        )
        size, top_k = world // stride, 16 - case * 5 % 16  # each of 1 to 16 in 16 cases
        experts = size * int(rng.integers(1, 6))
        ids = random_ids(rng, size, experts, top_k)
        hidden, weighted = int(rng.choice([1, 7, 32])), bool(rng.integers(2))
        check_against_oracle(Dispatcher(experts, group, config), ids, hidden, group, weighted)
    return nimble_moe.metrics()


SHAPES = [  # nodes, GPUs of a node, and the number of random cases
    *[(1, gpus, 16) for gpus in (1, 2, 5, 8)],
    (2, 1, 16),
    (4, 1, 16),
    (2, 2, 16),
    (3, 3, 16),
    (2, 4, 32),
    (4, 2, 16),
    (2, 6, 4),
    (2, 7, 4),
    (4, 4, 4),
    (4, 8, 4),
]
STRIDED = [(8, 4, 2), (12, 4, 3), (12, 3, 2)]  # ranks, GPUs of a node, and the groups' stride


@pytest.mark.parametrize(("nodes", "gpus", "cases"), SHAPES)
def test_outputs_and_gradients_match_the_oracle(nodes, gpus, cases):
    metrics = run_ranks(nodes * gpus, random_cases, gpus, cases)
    if nodes > 1 and gpus > 1:
        assert metrics[0]["nimble/relayed_exchanges"] > 0


@pytest.mark.parametrize(("world", "gpus", "stride"), STRIDED)
def test_strided_groups(world, gpus, stride):
    assert run_ranks(world, random_cases, gpus, 8, stride)[0]["nimble/relayed_exchanges"] > 0


def test_one_collective_a_round_as_on_nccl():
    assert run_ranks(6, random_cases, 3, 12, 1, False)[0]["nimble/relayed_exchanges"] > 0


def edge_cases(mode):
    dispatcher = Dispatcher(8, config=Config(mode=mode, topology=topology_file(2, 2), min_bytes=0))
    rng = np.random.default_rng(0)

    def spread(*tokens):
        return [rng.random((count, 8)).argsort(1)[:, :2] for count in tokens]

    for ids in (
        [np.tile([0, 1], (12, 1))] * 4,  # most ranks receive nothing
        [np.array([[5, -1], [-1, -1], [-1, 2], [7, 7], [0, 0]])] * 4,  # too few, or one twice
        spread(8, 8, 8, 8),
        spread(64, 64, 64, 64),
        spread(8, 16, 8, 16),
        spread(0, 4, 0, 4),
        spread(0, 0, 0, 0),
        [np.full((3, 2), -1)] * 4,
    ):
        check_against_oracle(dispatcher, ids)


@pytest.mark.parametrize("mode", MODES)
def test_cases_that_broke_other_dispatchers(mode):
    run_ranks(4, edge_cases, mode)


def torch_all_to_all(transport, input, received, sent):
    output = input.new_empty(sum(received), *input.shape[1:])
    dist.all_to_all_single(output, input.contiguous(), received, sent)
    return output


class TorchGather:
    """Stands in for a Transport, so that the stock dispatcher uses no code of nimble-moe's."""

    def __init__(self, group):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def gather(self, record):
        records = [torch.empty_like(record) for _ in range(self.size)]
        dist.all_gather(records, record)
        return torch.stack(records)


@patch("nimble_moe.dispatch.stock.direct_all_to_all", torch_all_to_all)
@patch("nimble_moe.dispatch.stock.transport_for", TorchGather)
def exact_against_stock():
    rank = dist.get_rank()
    for case, dtype in enumerate([torch.float32, torch.bfloat16, torch.float16, torch.float64] * 3):
        rng = np.random.default_rng(case)
        config = Config(mode="exact", topology=random_topology(rng, 6), min_bytes=0)
        batch = make_batches(case, random_ids(rng, 6, 12, 4), 33, dtype)[rank]
        gains = make_gains(12, 33, dtype)
        got, _ = run_layer(Dispatcher(12, config=config), batch, gains, weighted=case % 3 == 0)
        want, _ = run_layer(StockDispatcher(12), batch, gains, weighted=case % 3 == 0)
        for nimble, stock in zip(got, want, strict=True):
            assert_same_bits(nimble, stock)
    return nimble_moe.metrics()["nimble/relayed_exchanges"]


def test_exact_mode_is_stock_bit_for_bit():
    assert run_ranks(6, exact_against_stock)[0] > 0


def other_dtypes(mode):
    dispatcher = Dispatcher(8, config=Config(mode=mode, topology=topology_file(2, 2), min_bytes=0))
    ids, rank = random_ids(np.random.default_rng(1), 4, 8, 2), dist.get_rank()
    for dtype, id_dtype in ((torch.float8_e4m3fn, torch.int8), (torch.int16, torch.int32)):
        batches = make_batches(0, ids, 7, torch.float32, torch.bfloat16)
        batches = [batch._replace(tokens=batch.tokens.round().to(dtype)) for batch in batches]
        tokens, expert_ids, weights, _ = batches[rank]
        routed = dispatcher.dispatch(tokens.T.contiguous().T, expert_ids.to(id_dtype), weights)
        assert_same_bits(routed.tokens, expected_rows(batches, 8, rank)[0])
        sums = tokens.float() * (expert_ids >= 0).sum(1, keepdim=True)
        assert torch.equal(dispatcher.combine(routed.tokens, routed).float(), sums)
        narrower = dispatcher.combine(routed.tokens.double()[:, :3], routed)
        assert torch.equal(narrower, sums[:, :3].double())


@pytest.mark.parametrize("mode", MODES)
def test_any_dtype_and_rows_of_another_width(mode):
    run_ranks(4, other_dtypes, mode)


def bf16_errors():
    """Return the mean squared errors of the Dispatcher, and those of the stock path."""
    rank = dist.get_rank()
    batches = make_batches(0, granite(3, [128] * 8).expert_ids, 64, torch.bfloat16)
    gains = make_gains(32, 64, torch.bfloat16)
    want, errors = oracle(batches, gains, rank, 8), []
    for dispatcher in (Dispatcher(32, config=Config(topology="testbed")), StockDispatcher(32)):
        got, _ = run_layer(dispatcher, batches[rank], gains)
        errors.append([float((a - b).square().mean()) for a, b in zip(got, want, strict=True)])
    # With experts that round nothing, all of the error is the dispatcher's own.
    tokens, ids, weights, _ = batches[rank]
    exact = tokens.double() * weights.double().sum(1, keepdim=True)
    for found, dispatcher in zip(
        errors,
        (Dispatcher(32, config=Config(topology="testbed")), StockDispatcher(32)),
        strict=True,
    ):
        routed = dispatcher.dispatch(tokens, ids, weights)
        output = dispatcher.combine(routed.tokens, routed, weighted=True)
        found.append(float((output - exact).square().mean()))
    return errors


def test_bf16_error_is_at_most_twice_that_of_stock():
    nimble, stock = np.sqrt(np.mean(run_ranks(8, bf16_errors), axis=0))
    print(
        "RMS error over stock's (output; token, weight, expert gradients; combine):", nimble / stock
    )
    assert (stock > 0).all() and (nimble <= 2 * stock).all()


def under_many_plans(mode, fp8):
    """Check that six setups give the same bits. Return how many differed in their traffic."""
    rank, tokens = dist.get_rank(), [300, 20, 0, 45, 10, 200, 31, 7, 90]
    ids = [np.random.default_rng(count).integers(-1, 27, (count, 6)) for count in tokens]
    batch = make_batches(0, ids, 40, torch.bfloat16)[rank]
    gains = make_gains(27, 40, torch.bfloat16)
    slow = {"node0.nic0": "1 kB/s", "node1.gpu0-gpu2": "2 kB/s"}
    first, moved = None, set()
    for links, settings in (
        ({}, {"routes": "direct"}),
        ({}, {"rounds": 3}),
        ({}, {"rounds": 11}),
        ({"links": slow}, {}),
        ({"kind": "switch", "nics": 2}, {"rounds": 5}),
        ({"nvlink": 3}, {"relay_memory": 12000}),
    ):
        config = Config(mode, topology_file(3, 3, **links), min_bytes=0, fp8=fp8, **settings)
        before = nimble_moe.metrics()
        got, _ = run_layer(Dispatcher(27, config=config), batch, gains)
        after = nimble_moe.metrics()
        moved.add(tuple(after[key] - before[key] for key in ("nimble/rounds", "nimble/bytes_sent")))
        first = first or got
        for a, b in zip(got, first, strict=True):
            assert_same_bits(a, b)
    return len(moved)


@pytest.mark.parametrize(("mode", "fp8"), [("exact", False), ("dedup", False), ("dedup", True)])
def test_plans_rounds_and_link_speeds_change_no_bit(mode, fp8):
    assert max(run_ranks(9, under_many_plans, mode, fp8)) == 6


def order_of_sums():
    """Dedup mode's documented order and roundings, written out for one rank's tokens."""
    rank = dist.get_rank()
    ids = [np.random.default_rng(r).random((50, 18)).argsort(1)[:, :7] for r in range(6)]
    tokens, expert_ids, weights, _ = make_batches(0, ids, 16, torch.bfloat16)[rank]
    dispatcher = Dispatcher(18, config=Config(topology=topology_file(3, 2), min_bytes=0))
    routed = dispatcher.dispatch(tokens, expert_ids, weights)

    def on_gpu(gpu):
        experts = range(3 * gpu, 3 * gpu + 3)
        terms = [tokens.float() * (weights * (expert_ids == e)).sum(1, True) for e in experts]
        return sum(terms).bfloat16().float()

    nodes = [on_gpu(2 * node) + on_gpu(2 * node + 1) for node in range(3)]
    own_node = nodes.pop(rank // 2)
    want = sum((node.bfloat16().float() for node in nodes), own_node).bfloat16()
    assert_same_bits(dispatcher.combine(routed.tokens, routed, weighted=True), want)


def test_sums_follow_the_documented_order():
    run_ranks(6, order_of_sums)


def with_nan_and_inf(mode, fp8):
    rank = dist.get_rank()
    batches = make_batches(0, granite(0, [24] * 4).expert_ids, 200, torch.bfloat16)
    for batch in batches:
        batch.tokens[3, 5] = torch.nan
        batch.tokens[4, 150] = torch.inf
        batch.tokens[9, 0] = -torch.inf
        batch.grad[11, 8] = torch.nan
    config = Config(mode=mode, topology=topology_file(2, 2), min_bytes=0, fp8=fp8)
    dispatcher, (tokens, ids, weights, grad) = Dispatcher(32, config=config), batches[rank]
    routed = dispatcher.dispatch(tokens.requires_grad_(), ids, weights)
    output = dispatcher.combine(routed.tokens, routed, weighted=True)
    output.backward(grad)
    close = {"rtol": 0.08, "atol": 1e-3, "equal_nan": True}  # e4m3 keeps three bits
    want = expected_rows(batches, 32, rank)[0]
    torch.testing.assert_close(routed.tokens, want, **close)
    assert torch.equal(routed.tokens.nan_to_num(), want.nan_to_num()) != fp8
    total = weights.sum(1, keepdim=True)
    torch.testing.assert_close(output.float(), tokens * total, **close)
    torch.testing.assert_close(tokens.grad.float(), grad * total, **close | {"rtol": 0.02})


@pytest.mark.parametrize(("mode", "fp8"), [("exact", False), ("dedup", False), ("dedup", True)])
def test_nan_and_inf_arrive_and_stay_in_their_token(mode, fp8):
    run_ranks(4, with_nan_and_inf, mode, fp8)


def in_flight():
    """Two layers and three micro-batches, all started before any is waited for."""
    rank, rng = dist.get_rank(), np.random.default_rng(0)
    config = Config(topology=topology_file(2, 2), min_bytes=0)
    layers = [Dispatcher(8, config=config) for _ in range(2)]
    gains = make_gains(8, 6, torch.float32)
    jobs = [
        (layers[i % 2], make_batches(i, random_ids(rng, 4, 8, 3), 6, torch.float32)[rank])
        for i in range(6)
    ]
    before = nimble_moe.metrics()["nimble/count_gathers"]
    want = [run_layer(layer, batch, gains)[0] for layer, batch in jobs]
    started = [
        layer.start_dispatch(
            batch.tokens.requires_grad_(), batch.expert_ids, batch.weights.requires_grad_()
        )
        for layer, batch in jobs
    ]
    combines = [
        layer.start_combine(run_experts(pending.wait(), gains.chunk(4)[rank]), pending.wait(), True)
        for (layer, _), pending in zip(jobs, started, strict=True)
    ]
    gathers = nimble_moe.metrics()["nimble/count_gathers"]
    for i in (4, 0, 5, 2, 1, 3):
        batch, output = jobs[i][1], combines[i].wait()
        output.backward(batch.grad)
        for a, b in zip((output, batch.tokens.grad, batch.weights.grad), want[i], strict=False):
            assert_same_bits(a, b)
    assert nimble_moe.metrics()["nimble/count_gathers"] == gathers == before + 6 + 6


def test_many_dispatches_in_flight_take_one_count_gather_each():
    run_ranks(4, in_flight)


def recomputed(reentrant):
    rank = dist.get_rank()
    dispatcher = Dispatcher(8, config=Config(topology=topology_file(2, 2), min_bytes=0))
    batch = make_batches(0, random_ids(np.random.default_rng(3), 4, 8, 3), 6, torch.float32)[rank]
    gains, seen = make_gains(8, 6, torch.float32), []
    want = run_layer(dispatcher, batch, gains)[0]

    def layer(tokens, weights):
        routed = dispatcher.dispatch(tokens, batch.expert_ids, weights)
        seen.extend(map(weakref.ref, (routed.tokens, routed.weights, routed._handle)))
        return dispatcher.combine(run_experts(routed, gains.chunk(4)[rank]), routed, weighted=True)

    gc.disable()  # nothing may wait for the cycle collector
    tokens, weights = batch.tokens.requires_grad_(), batch.weights.requires_grad_()
    checkpoint(layer, tokens, weights, use_reentrant=reentrant).backward(batch.grad)
    assert_same_bits(tokens.grad, want[1])
    assert_same_bits(weights.grad, want[2])
    assert [each() for each in seen] == [None] * 6


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_keeps_nothing_after_backward(reentrant):
    run_ranks(4, recomputed, reentrant)


def freed_inputs():
    dispatcher = Dispatcher(4, config=Config(topology=topology_file(2, 2)))
    leaf, ids = torch.randn(9, 4, requires_grad=True), torch.tensor([[0, 3]] * 9)
    tokens = leaf + 1
    routed = dispatcher.dispatch(tokens, ids, torch.ones(9, 2))
    assert not routed.weights.requires_grad
    for tensor in (tokens, ids):
        tensor.untyped_storage().resize_(0)
    dispatcher.combine(routed.tokens, routed).sum().backward()
    assert torch.equal(leaf.grad, torch.full((9, 4), 2.0))
    with torch.inference_mode():
        routed = dispatcher.dispatch(leaf, torch.tensor([[1, 2]] * 9), torch.ones(9, 2))
        assert torch.equal(dispatcher.combine(routed.tokens, routed), 2 * leaf)


def test_inputs_may_be_freed_after_forward():
    run_ranks(4, freed_inputs)


def sorted_by_expert(cap):
    """If chunks were consecutive tokens, each chunk of these would go to a single rank."""
    config = Config(topology=topology_file(2, 4), relay_memory=cap)
    check_against_oracle(Dispatcher(8, config=config), [np.arange(512)[:, None] // 64] * 8, 128)
    return nimble_moe.metrics()["nimble/peak_buffer_bytes"]


def test_relay_memory_holds_when_tokens_are_sorted_by_expert():
    assert 0 < max(run_ranks(8, sorted_by_expert, 200_000)) <= 200_000


def test_the_import_path_of_the_last_release_works():
    from nimble_moe.exchange import dispatcher

    assert (dispatcher.Dispatcher, dispatcher.Routed) == (Dispatcher, nimble_moe.Routed)


def collapsed_router(mode, cap):
    """Send every token to one expert. Return the peak buffer bytes and the warnings."""
    warnings = []
    logging.getLogger("nimble_moe").addFilter(lambda record: warnings.append(record.getMessage()))
    config = Config(mode=mode, topology=topology_file(2, 4), relay_memory=cap)
    ids = [np.full((256, 1), 5)] * 8
    check_against_oracle(Dispatcher(8, config=config), ids, hidden=128)  # 2 MiB to one rank
    return nimble_moe.metrics()["nimble/peak_buffer_bytes"], warnings


@pytest.mark.parametrize("mode", MODES)
def test_relay_memory_holds_when_the_router_collapses(mode):
    results = run_ranks(8, collapsed_router, mode, 40_000)
    assert all(0 < peak <= 40_000 and not warnings for peak, warnings in results)


def test_a_cap_below_one_block_is_reported():
    (_, warnings), *others = run_ranks(8, collapsed_router, "dedup", 100)
    assert len(warnings) == 1 and "relay_memory" in warnings[0]
    assert not any(warnings for _, warnings in others)
