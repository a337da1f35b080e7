"""Lending experts on real processes, against a single-process fp64 oracle."""

import gc
import weakref
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import checkpoint

import nimble_moe
from nimble_moe import Config, Dispatcher, NimbleError
from nimble_moe.group.registry import transport_for
from nimble_moe.planning.route_names import ROUTES, SOURCE_RAIL
from nimble_moe.workloads.routing import balanced, granite, skewed, zipf
from tests.dispatch.test_dispatcher import strided_group
from tests.dispatch.test_routes import pinned
from tests.support.lending import (
    FREE_WEIGHTS,
    concatenating_layer,
    leaves,
    lending_config,
    make_experts,
    one_batch_at_a_time,
    oracle,
    overlapping_layer,
    own_part,
    train_once,
)
from tests.support.oracle import make_batches, random_ids
from tests.support.ranks import assert_same_bits, random_topology, run_ranks

HIDDEN = 4
assert_close = partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)


def metric(name):
    return nimble_moe.metrics()[f"nimble/{name}"]


def batches_of(ids, dtype=torch.float64):
    return make_batches(0, ids, HIDDEN, dtype, dtype)


def hot_ids(tokens=40):
    """Routing for 4 ranks and 8 experts, under which both nodes of two have something to lend."""
    popularity = np.array([9, 3, 1, 1, 1, 1, 3, 9.0])
    return skewed(0, [tokens] * 4, popularity, 2).expert_ids


def check_against_oracle(dispatcher, ids, layer, group=None):
    """Return all ranks' rows in each expert and slot."""
    rank, batches = dist.get_rank(group), batches_of(ids)
    experts = make_experts(dispatcher.num_experts, HIDDEN)
    got, routed = train_once(layer, dispatcher, batches[rank], experts, group)
    assert_close(got, oracle(batches, experts, rank))
    assert len(routed.tokens) == routed.tokens_per_expert.sum()
    return transport_for(group).gather(routed.tokens_per_expert)


def random_cases(gpus, cases, stride, point_to_point):
    world, group = dist.get_world_size(), strided_group(stride)
    transport_for(group).cpu_uses_gloo = point_to_point
    cases_with_loans = 0
    for case in range(cases):
        rng = np.random.default_rng([world, gpus, case])
        topology, rounds = random_topology(rng, world, gpus), int(rng.choice([0, 1, 4]))
        config = Config(topology=topology, rounds=rounds, min_bytes=0, **FREE_WEIGHTS)
        size, spare = world // stride, int(rng.integers(1, 4))
        experts = size * int(rng.integers(1, 4))
        dispatcher = Dispatcher(experts, group, config, spare_experts=spare)
        # The first call gathers all counts, and the second outgrows its bitmaps.
        for layer, most in ((concatenating_layer, 40), (overlapping_layer, 200)):
            ids = random_ids(rng, size, experts, int(rng.integers(1, 6)), most)
            if case % 2:  # without repeats, so that a source's rows can be divided
                ids = [np.where(np.diff(np.sort(x), prepend=-1) > 0, np.sort(x), -1) for x in ids]
            counts = check_against_oracle(dispatcher, ids, layer, group)
            assert counts.shape[1] == experts // size + spare
            cases_with_loans += bool(counts[:, -spare:].any())
    return cases_with_loans


@pytest.mark.parametrize(
    ("world", "gpus", "stride", "point_to_point"),
    [(5, 5, 1, True), (8, 4, 1, True), (6, 3, 1, False), (8, 4, 2, True), (6, 3, 2, True)],
    ids=["1 x 5", "2 x 4", "one collective a round", "strided", "nodes of unequal size"],
)
def test_outputs_and_gradients_match_the_oracle(world, gpus, stride, point_to_point):
    assert min(run_ranks(world, random_cases, gpus, 6, stride, point_to_point)) >= 4


def edge_cases():
    dispatcher = Dispatcher(8, config=lending_config(1, 4), spare_experts=1)
    for layer in (concatenating_layer, overlapping_layer):
        for tokens in ([12] * 4, [48, 0, 0, 0], [0, 1, 2, 45]):  # all of them on one expert
            counts = check_against_oracle(dispatcher, [np.full((n, 1), 2) for n in tokens], layer)
            assert counts.tolist() == [[0, 0, 12], [12, 0, 0], [0, 0, 12], [0, 0, 12]]
        for ids in (
            [np.full((0, 2), 0)] * 4,
            [np.full((3, 2), -1)] * 4,
            [np.full((30, 2), 5)] + [np.full((0, 2), 0)] * 3,  # one expert twice: not divisible
            [np.array([[5, -1], [-1, -1], [5, 4], [5, 5], [0, 5]])] * 4,
        ):
            check_against_oracle(dispatcher, ids, layer)


def test_all_tokens_on_one_expert_and_ranks_without_tokens():
    run_ranks(4, edge_cases)


def on_every_route():
    ids = skewed(1, [70, 5, 0, 33, 20, 20], zipf(1, 12, 1.5), 4).expert_ids
    batch = batches_of(ids, torch.bfloat16)[dist.get_rank()]
    experts, results = make_experts(12, HIDDEN, torch.bfloat16), []
    for route in ROUTES:
        with pinned(route, 1 + len(results) % 3) as settings:
            dispatcher = Dispatcher(12, config=lending_config(2, 3, **settings), spare_experts=1)
            for _ in range(2):  # with all counts, and with those of an ordinary call
                tokens, weights = inputs = leaves(batch)
                own = own_part(experts)
                for _ in range(2):  # the first layer's weights are freed, and come again
                    tokens, routed = overlapping_layer(
                        dispatcher, tokens, batch.expert_ids, weights, own
                    )
                grads = torch.autograd.grad(tokens, [*inputs, *own], batch.grad)
                results.append([tokens.detach(), routed.tokens_per_expert, *grads])
        assert ROUTES[metric("route/chosen")] == route
    for result in results:
        for got, want in zip(result, results[0], strict=True):
            assert_same_bits(got, want)
    return int(routed.tokens_per_expert[-1])


def test_every_route_and_every_repeat_gives_the_same_bits():
    assert any(run_ranks(6, on_every_route))


def granite_loads():
    """Return the rows of each layer, and the tokens that came from each rank or each node."""
    rank, size = dist.get_rank(), dist.get_world_size()
    config = Config(topology="h100:1", routes="one_hop")
    dispatcher, loads = Dispatcher(32, config=config, spare_experts=1), []
    for layer in range(0, 24, 3):
        ids = torch.from_numpy(granite(layer, [1024] * size).expert_ids[rank])
        tokens = torch.arange(1024.0)[:, None] + 1024 * rank
        sent, gathers = metric("bytes_sent"), metric("count_gathers")
        routed = dispatcher.dispatch(tokens, ids, torch.ones(1024, 8))
        assert metric("count_gathers") == gathers + 1 + (layer == 0)  # the bitmaps grow once
        from_others = routed.tokens[routed.tokens // 1024 != rank].unique()
        loads.append([len(routed.tokens), len(from_others), (metric("bytes_sent") - sent) // 4])
    return loads, metric("skew/rank"), metric("skew/rank_with_lending")


def test_granite_is_balanced_on_one_node_and_a_token_reaches_a_gpu_once():
    loads, before, after = zip(*run_ranks(8, granite_loads), strict=True)
    rows, distinct_tokens, rows_sent = np.transpose(loads, (2, 0, 1))
    skew = (rows.max(axis=0) / rows.mean(axis=0)).mean()
    assert skew <= 1.05 and after[0] == pytest.approx(skew) and before[0] > 1.4
    assert (rows_sent.sum(axis=0) == distinct_tokens.sum(axis=0)).all()


def without_loans():
    """Balanced routing, and weights that are too slow to move."""
    even = [np.arange(16).reshape(8, 2) % 8] * 4
    for ids, settings in (
        (even, {}),
        (hot_ids(), {"matmul_tflops": 1}),
        (hot_ids(), {"observe": True}),
    ):
        batch, experts = batches_of(ids, torch.float32)[dist.get_rank()], make_experts(8, HIDDEN)
        config, results = lending_config(2, 2, **settings), []
        for spare in (0, 2):
            dispatcher = Dispatcher(8, config=config, spare_experts=spare)
            got, routed = train_once(
                concatenating_layer, dispatcher, batch, [x.float() for x in experts]
            )
            assert routed.tokens_per_expert.tolist()[2:] == [0] * spare
            results.append(got)
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert not dispatcher.borrow(torch.ones(2, 3), routed).any()
    assert metric("bytes_lent") == 0 < metric("lending/loans")  # which observing predicts


def test_nothing_changes_where_nothing_is_worth_lending():
    run_ranks(4, without_loans)


def stack_of_layers(dispatcher, batch, own, wrap, **options):
    tokens, weights = inputs = leaves(batch)

    def layer(tokens):
        return overlapping_layer(dispatcher, tokens, batch.expert_ids, weights, own, **options)[0]

    for _ in range(3):
        tokens = wrap(layer, tokens)
    return tokens, inputs


def saving_exchanges():
    saved = [torch.ops.nimble_moe.dispatch.default, torch.ops.nimble_moe.combine.default]
    return checkpoint.create_selective_checkpoint_contexts(saved)


RECOMPUTES = {  # each with the times that a lent expert's weights move in three layers
    "none": (lambda layer, tokens: layer(tokens), 3 * 3 - 1),
    "reentrant": (partial(checkpoint.checkpoint, use_reentrant=True), 3 * 3),
    "non-reentrant": (partial(checkpoint.checkpoint, use_reentrant=False), 3 * 3),
    "selective": (
        partial(checkpoint.checkpoint, use_reentrant=False, context_fn=saving_exchanges),
        3 * 3,
    ),
}


def recomputed_frozen_and_accumulated():
    one_batch_at_a_time()
    rank, batches, experts = dist.get_rank(), batches_of(hot_ids()), make_experts(8, HIDDEN)
    dispatcher = Dispatcher(8, config=lending_config(2, 2), spare_experts=1)
    want = oracle(batches, experts, rank, depth=3)
    expert_bytes = sum(each[0].nbytes for each in experts)
    for name, (wrap, moves) in RECOMPUTES.items():
        own, lent = own_part(experts), metric("bytes_lent")
        passes = [stack_of_layers(dispatcher, batches[rank], own, wrap) for _ in range(2)]
        for output, inputs in passes:  # two micro-batches in flight, whose gradients accumulate
            output.backward(batches[rank].grad)
            assert_close([output, *(each.grad for each in inputs)], want[:3])
        assert_close([each.grad / 2 for each in own], want[3:])
        total = transport_for(None).gather(torch.tensor([metric("bytes_lent") - lent])).sum()
        if hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
            assert total == metric("lending/loans") * expert_bytes * (moves + 9), name

        # With a late start and nothing to save, a lender's recompute could end before its borrow.
        for frozen in ([0], [0, 1, 2]):
            own = [each.requires_grad_(i not in frozen) for i, each in enumerate(own_part(experts))]
            output, inputs = stack_of_layers(dispatcher, batches[rank], own, wrap, starts_late=True)
            output.backward(batches[rank].grad)
            expected = [None if i in frozen else grad for i, grad in enumerate(want[3:])]
            assert_close([each.grad for each in (*inputs, *own)], [*want[1:3], *expected])


def test_recompute_frozen_experts_and_gradient_accumulation():
    run_ranks(4, recomputed_frozen_and_accumulated)


def separate_parameters():
    """Each expert has its own tensors. Some are frozen, and the others have a `main_grad`."""
    rank, batches, experts = dist.get_rank(), batches_of(hot_ids()), make_experts(8, HIDDEN)
    dispatcher = Dispatcher(8, config=lending_config(1, 4), spare_experts=2)
    own = [[torch.nn.Parameter(x.detach()) for x in weight] for weight in own_part(experts)]
    own[1][0].requires_grad_(False)
    for parameter in own[0]:
        parameter.main_grad = torch.zeros_like(parameter)
    output, _ = stack_of_layers(dispatcher, batches[rank], own, lambda layer, x: layer(x))
    output.backward(batches[rank].grad)
    gate_up, down, bias = oracle(batches, experts, rank, depth=3)[3:]
    assert_close(torch.stack([each.grad + each.main_grad for each in own[0]]), gate_up)
    assert_close([each.grad for each in (*own[1], *own[2])], [None, down[1], *bias])
    return any(each.main_grad.any() for each in own[0])


def test_a_list_of_parameters_and_main_grad():
    assert any(run_ranks(4, separate_parameters))


def freed_between_the_passes():
    rank, batches, experts = dist.get_rank(), batches_of(hot_ids()), make_experts(8, HIDDEN)
    with pinned(SOURCE_RAIL, 1) as settings:
        dispatcher = Dispatcher(8, config=lending_config(2, 2, **settings), spare_experts=1)
        stock_borrow, borrowed = dispatcher.start_borrow, []

        def keeping_borrow(*arguments):
            pending = stock_borrow(*arguments)
            borrowed.append(pending.wait()[0])
            return pending

        gc.disable()
        own = own_part(experts)
        with patch.object(dispatcher, "start_borrow", keeping_borrow):
            output, _ = stack_of_layers(dispatcher, batches[rank], own, lambda f, x: f(x))
    assert [each.untyped_storage().nbytes() > 0 for each in borrowed] == [False, False, True]
    with pytest.raises(NimbleError, match="freed until its layer's backward pass"):
        borrowed[0].sum()

    transport = transport_for(None)
    with patch.object(transport, "post", wraps=transport.post) as post:
        output.backward(batches[rank].grad)
    # The weights come again in the batch of the round that crosses the network.
    with_weights = [call.args for call in post.call_args_list if call.args[-1]]
    assert len(with_weights) == 2 and all(args[3][(rank + 2) % 4] for args in with_weights)
    assert_same_bits(borrowed[0], borrowed[2])
    storages = [weakref.ref(each.untyped_storage()) for each in borrowed]
    for references in (borrowed, with_weights, post.call_args_list, post.mock_calls):
        references.clear()
    assert [each() for each in storages] == [None] * 3  # although `output` keeps its graph


def test_borrowed_weights_are_freed_until_the_backward_pass():
    run_ranks(4, freed_between_the_passes)


def bad_input():
    rank, config = dist.get_rank(), lending_config(2, 2)
    for arguments, message in (
        ({"spare_experts": 1 + (rank == 2)}, "disagree on spare_experts"),
        ({"spare_experts": 1, "expert_size": 5 + rank}, "disagree on expert_size"),
        ({"spare_experts": -1 if rank == 1 else 1}, "rank 1: spare_experts is -1"),
        ({"spare_experts": 10**6}, "from 0 to 64"),
        ({"spare_experts": 1, "expert_size": 0.5}, "number of parameters of one expert"),
        ({"spare_experts": 1, "config": Config(mode="exact")}, "cannot be exact"),
    ):
        with pytest.raises(NimbleError, match=message):
            Dispatcher(8, **{"config": config} | arguments)

    dispatcher = Dispatcher(8, config=lending_config(2, 2, spare_experts=1))
    batch, good = batches_of(hot_ids())[rank], torch.ones(2, 3)
    routed = dispatcher.dispatch(batch.tokens, batch.expert_ids, batch.weights)
    for weight, message in (
        (torch.ones(8, 3), r"rank 3: .*shape \[8, 3\].* this rank's 2 local expert"),
        (torch.ones(()), r"shape \[\]"),
        ([good[0]], r"shape \[1\]"),
        ([good[0], good], "differ in shape"),
        (good.numpy(), "got a ndarray"),
        (good.to_sparse(), "Pass a dense tensor"),
        (torch.ones(2, 4), "disagree on one expert's part of the weight"),
        (good.clone().requires_grad_(), "disagree on whether the weight needs a gradient"),
    ):
        with pytest.raises(NimbleError, match=message):
            dispatcher.borrow(weight if rank == 3 else good, routed)
    with pytest.raises(NimbleError, match="takes a list"):
        dispatcher.start_borrow(good, routed)
    with pytest.raises(NimbleError, match="Pass what dispatch returned"):
        dispatcher.borrow(good, routed.tokens)
    with pytest.raises(NimbleError, match="other experts or spare slots"):
        Dispatcher(8, config=config).borrow(good, routed)
    with pytest.raises(NimbleError, match="out of range"):
        dispatcher.dispatch(batch.tokens, batch.expert_ids + (rank == 0), batch.weights)
    check_against_oracle(dispatcher, hot_ids(), concatenating_layer)  # the group still works

    own = own_part(make_experts(8, HIDDEN))
    output, _ = concatenating_layer(dispatcher, batch.tokens, batch.expert_ids, batch.weights, own)
    with pytest.raises(NimbleError, match="only once"):
        torch.autograd.grad(output.sum(), own, create_graph=True)
    for reentrant in (True, False):  # the combine is outside the checkpoint
        routed = dispatcher.dispatch(batch.tokens, batch.expert_ids, batch.weights)

        def experts(bias, routed=routed):
            return routed.tokens * (bias.sum(0) + dispatcher.borrow(bias, routed).sum(0)).sin()

        output = dispatcher.combine(
            checkpoint.checkpoint(experts, own[2], use_reentrant=reentrant), routed
        )
        with pytest.raises(NimbleError, match="Checkpoint the combine too"):
            output.sum().backward()

    casts = [each * 1 for each in own]
    output, _ = concatenating_layer(
        dispatcher, batch.tokens, batch.expert_ids, batch.weights, casts
    )
    dispatcher.dispatch(batch.tokens, batch.expert_ids, batch.weights)
    casts[0].untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(NimbleError, match="shard a module that includes combine"):
        output.sum().backward()
    check_against_oracle(dispatcher, balanced(0, [9] * 4, 8, 2).expert_ids, overlapping_layer)


def test_bad_input_is_an_error_on_every_rank():
    run_ranks(4, bad_input)
