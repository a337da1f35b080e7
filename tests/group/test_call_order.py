"""Ranks that skip or reorder a pass get an error or NaNs, never wrong but plausible numbers."""

import pytest
import torch
import torch.distributed as dist

from nimble_moe import Config, Dispatcher, NimbleError, all_to_all
from nimble_moe.group.registry import drop_contexts, transport_for
from tests.dispatch.test_routes import ONE_HOP, RAILS, pinned
from tests.group.test_bad_input import expect_everywhere
from tests.support.oracle import make_batches, make_gains, oracle, run_experts
from tests.support.ranks import run_ranks, topology_file

IDS = torch.tensor([[0, 7], [3, 5], [2, 6], [1, 4]])  # every rank sends to every rank


def two_dispatches(dispatcher, dtype=torch.float32):
    """Their messages have the same sizes, so that no backend can tell them apart."""
    tokens = [torch.full((4, 6), value, dtype=dtype, requires_grad=True) for value in (1, 2)]
    routed = [dispatcher.dispatch(each, IDS, torch.ones(4, 2)) for each in tokens]
    return tokens, routed


def swapped_on_rank_2(pair):
    return pair[::-1] if dist.get_rank() == 2 else pair


def with_debug(path):
    config, rank = Config(topology=path, debug=True), dist.get_rank()
    dispatcher = Dispatcher(8, config=config)
    _, routed = two_dispatches(dispatcher)
    first = swapped_on_rank_2(routed)[0]
    swap = "which dispatch is combined: dispatch 1 on ranks 0, 1, 3; dispatch 2 on rank 2"
    messages = [expect_everywhere(swap, dispatcher.combine, first.tokens, first)]

    def skip_a_combine():
        if rank == 2:
            two_dispatches(dispatcher)
        dispatcher.combine(routed[0].tokens, routed[0])

    skip = "a combine on ranks 0, 1, 3; a dispatch on rank 2"
    messages.append(expect_everywhere(skip, skip_a_combine))
    outputs = [dispatcher.combine(each.tokens, each).sum() for each in routed]
    backward = swapped_on_rank_2(outputs)[0].backward
    messages.append(expect_everywhere("combine_backward of dispatch 2 on rank 2", backward))

    idle = dispatcher.dispatch(torch.ones(4, 6, requires_grad=True), IDS % 4, torch.ones(4, 2))
    rows = idle.tokens if rank < 2 else torch.zeros(0, 6)
    messages.append(expect_everywhere("even on one that got no", dispatcher.combine, rows, idle))

    sent = [all_to_all(torch.ones(4, requires_grad=True), config=config).sum() for _ in "ab"]
    backward = swapped_on_rank_2(sent)[0].backward
    return [*messages, expect_everywhere("of the all-to-all at count gather", backward)]


def without_debug(path):
    """Rank 2 swaps two passes. Each token that it sends or receives must come back as NaN."""
    rank, ids = dist.get_rank(), IDS.clone()
    for route, kernels, dtype in (
        (ONE_HOP, "auto", torch.bfloat16),
        (RAILS, "auto", torch.float32),
        (RAILS, "torch", torch.float16),
    ):
        with pinned(route, 2) as settings:
            drop_contexts(transport_for(None))
            dispatcher = Dispatcher(8, config=Config("dedup", path, kernels=kernels, **settings))
            _, routed = two_dispatches(dispatcher, dtype)
            for each in swapped_on_rank_2(routed):
                output = dispatcher.combine(each.tokens, each)
                right = (output == 2 * each.tokens[0, 0]).all(1)
                assert (right | output.isnan().all(1)).all()
                assert not (right & ((ids // 2 == 2).any(1) | (rank == 2))).any()
            order = "exchanges since the last count gather: .*combine_forward of dispatch"
            expect_everywhere(order, two_dispatches, dispatcher, dtype)

            tokens, routed = two_dispatches(dispatcher, dtype)
            outputs = [dispatcher.combine(each.tokens, each) for each in routed]
            assert [each.unique().tolist() for each in outputs] == [[2], [4]]
            for output, scale in swapped_on_rank_2([*zip(outputs, (1, 10), strict=True)]):
                (scale * output).sum().backward()
            for each, scale in zip(tokens, (1, 10), strict=True):
                assert ((each.grad == 2 * scale) | each.grad.isnan()).all()
                assert each.grad.isnan().any()
            expect_everywhere("dispatch_backward", two_dispatches, dispatcher, dtype)

    sent = [all_to_all(torch.ones(4, requires_grad=True), config=Config(debug=False)) for _ in "ab"]
    for each in swapped_on_rank_2(sent):
        each.sum().backward()
    with pytest.raises(NimbleError, match="Do not use their results"):
        all_to_all(torch.ones(4))


def idle_ranks(path):
    """Ranks 2 and 3 get no rows, and never call their experts."""
    dispatcher, rank = Dispatcher(8, config=Config(topology=path)), dist.get_rank()
    batches, gains = make_batches(0, [IDS % 4] * 4, 6, torch.float64), make_gains(8, 6, float)
    for weighted in (False, True):
        tokens, weights = (each.clone().requires_grad_() for each in batches[rank][:3:2])
        routed = dispatcher.dispatch(tokens, batches[rank].expert_ids, weights)
        rows = tokens.new_zeros(0, 6)
        if len(routed.tokens):
            rows = run_experts(routed, gains.chunk(4)[rank])
            rows = rows if weighted else rows * routed.weights[:, None]
        output = dispatcher.combine(rows, routed, weighted)
        output.backward(batches[rank].grad)
        got = [output, tokens.grad, weights.grad.double()]
        torch.testing.assert_close(got, oracle(batches, gains, rank, 4)[:3], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("program", [with_debug, without_debug, idle_ranks])
def test_ranks_that_skip_or_reorder_passes(program, tmp_path):
    first, *others = run_ranks(4, program, topology_file(2, 2, folder=tmp_path))
    assert others == [first] * 3
