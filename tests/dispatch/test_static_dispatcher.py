"""The StaticDispatcher on real processes, with the Dispatcher as its oracle."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

from nimble_moe import Config, Dispatcher, NimbleError, StaticDispatcher
from nimble_moe.group.registry import drop_contexts, transport_for
from tests.dispatch.test_windows import random_delays
from tests.support.oracle import make_batches, random_ids
from tests.support.ranks import assert_same_bits, run_ranks, topology_file

SHAPE = {"max_tokens": 12, "top_k": 2, "hidden": 4, "dtype": torch.float32, "capacity": 30}


def one_node(**settings):
    return Config(topology=topology_file(1, dist.get_world_size(), "switch"), **settings)


def layer(dispatcher, tokens, ids, weights, weighted=True):
    routed = dispatcher.dispatch(tokens, ids, weights)
    rows = routed.tokens * routed.tokens
    if not weighted:
        rows = rows * routed.weights[:, None].to(rows.dtype)
    return dispatcher.combine(rows, routed, weighted), routed


def train(run, dispatcher, batch, *arguments):
    tokens, weights = (each.clone().requires_grad_() for each in (batch.tokens, batch.weights))
    output, routed = run(dispatcher, tokens, batch.expert_ids, weights, *arguments)
    return [output, *torch.autograd.grad(output, (tokens, weights), batch.grad)], routed


def against_the_dispatcher(cases, device="cpu"):
    size, rank = dist.get_world_size(), dist.get_rank()
    for case in range(cases):
        rng, dtype = np.random.default_rng(case), (torch.float32, torch.bfloat16)[case % 2]
        experts, top_k, hidden = size * (1 + case % 3), (3, 8, 1)[case % 3], (8, 136, 7)[case % 3]
        config, max_tokens = one_node(rounds=(4, 0, 2, 7)[case % 4], fp8=case == 1), 12 * cases
        shape = {"max_tokens": max_tokens, "top_k": top_k, "hidden": hidden, "dtype": dtype}
        static = StaticDispatcher(
            experts, **shape, capacity=max_tokens * size * top_k, config=config
        )
        for step in range(2):  # the second step must not see the first step's rows
            ids = random_ids(rng, size, experts, top_k, max_tokens + 1)
            batch = make_batches(step, ids, hidden, dtype)[rank]
            batch = batch._make(each.to(device) for each in batch)
            want, wanted = train(layer, Dispatcher(experts, config=config), batch, step)
            with random_delays():
                got, routed = train(layer, static, batch, step)
            for padded, unpadded in zip(routed[:2], (wanted.tokens, wanted.weights), strict=True):
                assert_same_bits(padded[: len(unpadded)], unpadded)
                assert not padded[len(unpadded) :].any()
            assert routed.tokens_per_expert.tolist() == wanted.tokens_per_expert.tolist()
            for pair in zip(got, want, strict=True):
                assert_same_bits(*pair)
            assert not routed.overflow
        static.check()


@pytest.mark.parametrize(("ranks", "cases"), [(1, 2), (5, 6)])
def test_results_equal_the_dispatchers_bit_for_bit(ranks, cases):
    run_ranks(ranks, against_the_dispatcher, cases)


def batch_for(ids, dtype=torch.float32):
    return make_batches(0, [np.array(each) for each in ids], 4, dtype, dtype)[dist.get_rank()]


def failures():
    dispatcher, rank = StaticDispatcher(3, **SHAPE, config=one_node(rounds=3)), dist.get_rank()
    full = [[[0, 1]] * 10] * 3  # exactly the capacity
    for ids, overflow, message in (
        ([*full[:2], [[2, 1]] * 11], True, "were to get 31 rows, but the capacity is 30"),
        ([*full[:2], [[2, 3], [-2, 0]]], False, r"2 expert id\(s\) were out of range"),
    ):
        results, routed = train(layer, dispatcher, batch_for(ids))
        assert all(each.isnan().all() for each in results) and routed.overflow == overflow
        assert not routed.tokens_per_expert.any() and not routed.tokens.any()
        assert all(each.isfinite().all() for each in train(layer, dispatcher, batch_for(full))[0])
        with pytest.raises(NimbleError, match=message):
            dispatcher.check()
        dispatcher.check()

    inputs = batch_for(full)[:3]
    both = [dispatcher.dispatch(*inputs) for _ in range(2)]
    for routed in both[:: -1 if rank == 1 else 1]:
        assert dispatcher.combine(routed.tokens, routed).isnan().all()
    if rank == 1:  # this rank dispatches while the others combine
        assert not dispatcher.dispatch(*inputs).tokens_per_expert.any()
    else:
        assert dispatcher.combine(both[0].tokens, both[0]).isnan().all()
    with pytest.raises(NimbleError, match="different passes"):
        dispatcher.check()
    assert layer(dispatcher, *inputs)[0].isfinite().all(), "check() did not bring them into step"


def test_an_overflow_a_bad_id_and_a_mismatch_give_nan_and_an_error_on_every_rank():
    run_ranks(3, failures)


def bad_arguments():
    rank, config = dist.get_rank(), one_node(debug=True)
    for changes, message in (
        ({"capacity": 30 + rank}, "disagree on capacity: 30 on rank 0; 31 on rank 1"),
        ({"max_tokens": 12 * rank}, "On rank 0: max_tokens is 0"),
        ({"hidden": 4.0}, "hidden is 4.0. Use a whole number"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"config": one_node(mode="exact")}, "Set mode='dedup'"),
        ({"config": Config(topology=topology_file(2, 1))}, "one NVLink domain, but they are in 2"),
    ):
        with pytest.raises(NimbleError, match=message):
            StaticDispatcher(2, **{"config": config} | SHAPE | changes)
    dispatcher = StaticDispatcher(2, **SHAPE, config=config)
    with pytest.raises(NimbleError, match=r"On rank 1: dispatch got 13 tokens .* at most 12"):
        dispatcher.dispatch(*batch_for([[[0, 1]] * 12, [[0, 1]] * 13])[:3])
    routed = dispatcher.dispatch(*batch_for([[[0, 1]]] * 2)[:3])
    with pytest.raises(NimbleError, match=r"On rank 1: Rows of 4 torch\.float64 are wider"):
        dispatcher.combine(routed.tokens.double() if rank else routed.tokens, routed)
    assert dispatcher.combine(routed.tokens[:, :3].half(), routed).shape == (1, 3)


def compiled_and_copied():
    config, batch = one_node(), batch_for([[[0, 3], [1, -1]] * 6] * 2)
    first, second = (StaticDispatcher(4, **SHAPE, config=config) for _ in range(2))
    want, counter = train(layer, first, batch)[0], CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    saved, copied = pickle.dumps(first), copy.deepcopy(first)
    for dispatcher in (first, second, copied):
        for pair in zip(train(compiled, dispatcher, batch)[0], want, strict=True):
            assert_same_bits(*pair)
    assert counter.frame_count == 1
    drop_contexts(transport_for(None))
    for pair in zip(train(layer, pickle.loads(saved), batch)[0], want, strict=True):
        assert_same_bits(*pair)


def second_order():
    config, found = one_node(), []
    tokens, ids, weights, grad = batch_for([[[0, 3], [1, -1]] * 3] * 2, torch.float64)
    inputs = tokens.requires_grad_(), weights.requires_grad_()
    static = StaticDispatcher(4, **SHAPE | {"dtype": torch.float64}, config=config)
    for dispatcher in (static, Dispatcher(4, config=config)):
        output = layer(dispatcher, tokens, ids, weights)[0]
        grads = torch.autograd.grad(output.sin(), inputs, grad, create_graph=True)
        found.append(torch.autograd.grad(sum(each.square().sum() for each in grads), inputs))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("case", [bad_arguments, compiled_and_copied, second_order])
def test_on_two_ranks(case):
    run_ranks(2, case)
