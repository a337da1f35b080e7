"""Tensors in every form that torch's own all-to-all takes, with that call as the oracle."""

import time
import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode

import nimble_moe
from nimble_moe import Config, Dispatcher, NimbleError, all_to_all, all_to_all_single
from nimble_moe.group import gather_backoff, metadata_exchange
from tests.group.test_bad_input import expect_everywhere
from tests.support.ranks import assert_same_bits, bits, run_ranks, topology_file

DTYPES = (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.complex64)


def pending(tensor):
    """The same values, as the result of a functional collective that nobody has waited for."""
    lazy = functional.AsyncCollectiveTensor(tensor.clone())
    assert type(lazy) is not torch.Tensor and not lazy.completed
    return lazy


def offset(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


# Each function returns a tensor with the same values, in a form that suits inputs and outputs.
OUTPUT_FORMS = (
    torch.clone,
    offset,
    pending,
    lambda each: each.contiguous(memory_format=torch.channels_last),
    lambda each: torch.nn.Parameter(each, requires_grad=False),
    lambda each: torch.view_as_real(each) if each.is_complex() else each,
    lambda each: each.conj().resolve_conj().conj(),
    lambda each: torch._neg_view(-each),
)
INPUT_FORMS = (*OUTPUT_FORMS, lambda each: each.transpose(0, 3).contiguous().transpose(0, 3))


def random_forms(path):
    """Ranks agree on the dtype and the splits, but each picks its tensor forms and async_op."""
    rank = dist.get_rank()
    shared, own = np.random.default_rng(0), np.random.default_rng(1 + rank)
    warnings.simplefilter("ignore")  # casts drop imaginary parts
    torch.manual_seed(rank)
    relaying = Config(topology=path, min_bytes=0, guard=False)
    for case in range(160):
        # The last two soon pause their gathers. One then uses torch's call, and one a direct round.
        config = [relaying, Config(), Config(min_bytes=0)][case % 3]
        dtype, rows = DTYPES[shared.integers(len(DTYPES))], shared.integers(0, 4, (4, 4))
        rows[0, 3] *= 40
        splits = rows[:, rank].tolist(), rows[rank].tolist()
        tensor = (9 * torch.randn(sum(splits[1]), 3, 2, 4, dtype=torch.complex64)).to(dtype) + 99
        want = tensor.new_empty(sum(splits[0]), 3, 2, 4)
        dist.all_to_all_single(want, tensor, *splits)
        output = own.choice(OUTPUT_FORMS)(torch.zeros_like(want))
        input, async_op = own.choice(INPUT_FORMS)(tensor), bool(own.integers(2))
        work = all_to_all_single(output, input, *splits, None, async_op, config=config)
        assert work.wait() if async_op else work is None
        got = (output + 0).contiguous()
        assert_same_bits(got if got.dtype == dtype else torch.view_as_complex(got), want)
    return nimble_moe.metrics()


def test_the_drop_in_equals_torch_on_random_forms(tmp_path):
    metrics = run_ranks(4, random_forms, topology_file(2, 2, folder=tmp_path))[0]
    assert metrics["nimble/relayed_exchanges"] > 10 and metrics["nimble/count_gathers"] < 140


def without_values():
    for mode in (FakeTensorMode(), torch.device("meta")):
        with mode:
            tensor = torch.ones(8, 3, requires_grad=True)
            assert all_to_all_single(torch.empty(8, 3), tensor.detach()) is None
            output = all_to_all(tensor, [1] * 4, [2] * 4)
            assert output.shape == (4, 3) and output.requires_grad
    dispatcher, ids = Dispatcher(4), torch.zeros(2, 1).long()
    tokens = torch.ones(2, 3, device="meta" if dist.get_rank() == 1 else "cpu")
    expect_everywhere("rank 1: tokens is a meta tensor", dispatcher.dispatch, tokens, ids, ids)
    for call in (all_to_all, lambda each: dispatcher.dispatch(each[:2], ids, ids).tokens):
        slope = torch.func.grad(lambda each, call=call: call(each).sum())
        expect_everywhere("Use torch.autograd.grad", slope, torch.ones(4, 3))


def dispatch_forms():
    """Two experts return each token as it is, so a combine doubles it."""
    dispatcher, ids = Dispatcher(4), torch.tensor([[0, 3], [1, 2], [2, 0]])
    values = torch.arange(12.0).view(3, 4) + dist.get_rank()
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    for dtype in sorted(dtypes, key=str):
        check_dtype(dispatcher, ids, values % 4 + 1, dtype)
    for form in (offset, pending, *INPUT_FORMS[-3:-1]):
        leaf = (values * (1 + 2j)).requires_grad_()
        tokens = leaf.detach() if form is pending else leaf
        routed = dispatcher.dispatch(form(tokens), form(ids), form(values[:, :2]))
        output = dispatcher.combine(form(routed.tokens), routed)
        assert torch.equal(output, 2 * leaf)
        assert torch.equal(routed.weights, dispatcher.dispatch(ids, ids, values[:, :2]).weights)
        if tokens.requires_grad:
            output.backward(form(leaf.detach()))
            assert torch.equal(leaf.grad, 2 * leaf)
    leaf = values.clone().requires_grad_()
    routed = dispatcher.dispatch(leaf, ids, ids)
    dispatcher.combine(routed.tokens, routed).sgn().sum().backward()  # a gradient with no memory
    assert not leaf.grad.any()


def check_dtype(dispatcher, ids, values, dtype):
    """Rows of every dtype are added correctly, or refused on every rank."""
    routed = dispatcher.dispatch(values, ids, ids)
    try:
        rows, want = routed.tokens.to(dtype), (2 * values.to(dtype).to(values.dtype)).to(dtype)
    except RuntimeError:  # torch itself has no numbers of this dtype
        if "q" not in str(dtype):
            rows = torch.zeros(len(routed.tokens), 4 * dtype.itemsize).byte().view(dtype)
            with pytest.raises(NimbleError, match="cannot be added"):
                dispatcher.combine(rows, routed)
    else:
        assert torch.equal(bits(dispatcher.combine(rows, routed)), bits(want)), dtype


def other_forms():
    warnings.simplefilter("ignore")  # casts drop imaginary parts, and some dtypes are experimental
    without_values()
    dispatch_forms()


def test_fake_meta_and_func_tensors_and_every_form_and_dtype_in_a_dispatch():
    run_ranks(4, other_forms)


def late_peer():
    """Rank 1 calls only once rank 0's call has returned, which stock allows."""
    rank, side = dist.get_rank(), dist.new_group()
    tensor, waited = torch.arange(4.0) + 10 * rank, 0
    want = torch.empty(4)
    dist.all_to_all_single(want, tensor)
    for config in (Config(), Config(min_bytes=0, debug=True)):
        for step in range(12 if config.debug else 2 * gather_backoff.DIRECT_CALLS_BEFORE_PAUSE):
            output, began = torch.empty(4), time.monotonic()
            if rank == 1:
                dist.barrier(side)
            with patch.object(metadata_exchange, "ASYNC_WAIT_SECONDS", 0.05):
                work = all_to_all_single(
                    output, tensor, async_op=rank == 0 or step % 2 == 1, config=config
                )
            if rank == 0:
                assert not work.is_completed()
                waited += not config.debug and time.monotonic() - began > 0.05
                dist.barrier(side)
            if work is not None:
                assert work.wait() and work.is_completed()
            assert torch.equal(output, want)
    assert torch.equal(all_to_all(tensor, config=config), want)
    return waited


def test_an_asynchronous_call_returns_before_its_peers_have_called():
    assert (
        6 <= run_ranks(2, late_peer)[0] < gather_backoff.DIRECT_CALLS_BEFORE_PAUSE
    )  # timeouts become rarer
