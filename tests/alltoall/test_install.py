"""What `install` does to functional collectives and to the list form, against the stock calls."""

import gc
import logging
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch._inductor import cudagraph_trees
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import nimble_moe
from nimble_moe import Config, NimbleError
from nimble_moe.group import gather_backoff, metadata_exchange
from nimble_moe.group.registry import transport_for
from nimble_moe.workloads.traffic import one_pair
from tests.alltoall.test_drop_in import random_bits, stock
from tests.cuda.dispatcher_cases import growth_of
from tests.support.ranks import assert_same_bits, run_ranks, topology_file

RANKS = 4
TRAFFIC = one_pair(RANKS, 0, 3, 300) + one_pair(RANKS, 1, 0, 2)  # rank 2 has nothing


def splits():
    """The rows that this rank receives, and those that it sends."""
    return TRAFFIC[:, dist.get_rank()].tolist(), TRAFFIC[dist.get_rank()].tolist()


def stock_rows(tensor, received, sent):
    with patch.object(dist, "all_to_all_single", dist.distributed_c10d.all_to_all_single):
        return stock(tensor, received, sent)


def functional_collectives():
    """The name was imported before `install`, as transformers and torchtitan import it."""
    received, sent = splits()

    def send(tensor):
        return all_to_all_single_autograd(tensor * 2, received, sent, dist.group.WORLD) * 2

    def send_and_save(tensor):
        saved = [torch.ops._c10d_functional.all_to_all_single.default]
        contexts = create_selective_checkpoint_contexts(saved)
        return checkpoint(send, tensor, use_reentrant=False, context_fn=lambda: contexts)

    for function in send, send_and_save, torch.compile(send, backend="aot_eager", fullgraph=True):
        tensor, grad = torch.randn(sum(sent), 8, requires_grad=True), torch.randn(sum(received), 8)
        relayed = growth_of("relayed_exchanges")
        output = function(tensor)
        output.backward(grad)
        assert relayed() == 2
        assert_same_bits(output, 4 * stock_rows(tensor, received, sent))
        assert_same_bits(tensor.grad, 4 * stock_rows(grad, sent, received))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def send_in_place(output, tensor):
        dist.all_to_all_single(output, tensor, received, sent)

    tensor, relayed = tensor.detach(), growth_of("relayed_exchanges")
    send_in_place(grad, tensor)
    assert relayed() == 1
    assert_same_bits(grad, stock_rows(tensor, received, sent))

    output = wait_tensor(all_to_all_single_autograd(tensor, received, sent, dist.group.WORLD).elem)
    storage = weakref.ref(output.untyped_storage())
    del output
    gc.collect()
    assert storage() is None, "the Work keeps the output alive"
    with pytest.raises(NimbleError, match="add up to"):  # on every rank
        wrong = [sent[0] + (dist.get_rank() == 1), *sent[1:]]
        all_to_all_single_autograd(tensor, received, wrong, dist.group.WORLD)


def lists():
    received, sent = splits()
    for dtype in torch.bfloat16, torch.complex64:
        for copy in None, torch.clone, lambda part: part.T.contiguous().T:
            for async_op in False, True:
                tensor = random_bits(sum(sent), (5,), dtype)
                inputs = list(tensor.split(sent))
                outputs = list(tensor.new_empty(sum(received), 5).split(received))
                if copy:
                    inputs, outputs = list(map(copy, inputs)), list(map(copy, outputs))
                relayed = growth_of("relayed_exchanges")
                work = dist.all_to_all(outputs, inputs, async_op=async_op)
                assert work.get_future().wait() is outputs if async_op else work is None
                assert relayed() == 1
                assert_same_bits(torch.cat(outputs), stock_rows(tensor, received, sent))

    for message, bad_inputs in (
        ("has 3 tensors", inputs[1:]),
        ("must be a list", tensor),
        ("same dtype", [each.real.double() for each in inputs]),
    ):
        with pytest.raises(NimbleError, match=message):  # on every rank
            dist.all_to_all(outputs, bad_inputs if dist.get_rank() == 1 else inputs)


def lists_that_gain_nothing():
    """As on NCCL, they become torch's call."""
    inputs = [torch.full((3,), dist.get_rank() * 10 + peer) for peer in range(RANKS)]
    exchanges = growth_of("exchanges")
    with patch.object(transport_for(None), "cpu_uses_gloo", False):
        for _ in range(gather_backoff.DIRECT_CALLS_BEFORE_PAUSE + 3):
            outputs = [torch.empty_like(each) for each in inputs]
            dist.all_to_all(outputs, inputs)
            assert [each[0] for each in outputs] == [*range(dist.get_rank(), RANKS * 10, 10)]
    assert exchanges() == gather_backoff.DIRECT_CALLS_BEFORE_PAUSE


def exchanges_in_two_functional_calls():
    received, sent = splits()
    exchanges = growth_of("exchanges")
    for tensor in torch.randn(2, sum(sent), 8):
        output = all_to_all_single_autograd(tensor, received, sent, dist.group.WORLD)
        assert_same_bits(output + 0, stock_rows(tensor, received, sent))
    return exchanges()


def installed(path):
    logging.basicConfig()
    torch.manual_seed(dist.get_rank())
    metadata_exchange.ASYNC_WAIT_SECONDS = 60  # so that a busy machine does not change the route
    stock_list_form = dist.all_to_all
    nimble_moe.install(Config(topology=path, min_bytes=0, guard=False))
    functional_collectives()
    lists()

    nimble_moe.uninstall()
    assert dist.all_to_all is stock_list_form
    assert exchanges_in_two_functional_calls() == 0

    nimble_moe.install(Config(topology=path, min_bytes=1 << 20))
    if torch.__version__ >= "2.13":  # in 2.6, gloo has no all-to-all of lists
        lists_that_gain_nothing()
    assert exchanges_in_two_functional_calls() == 2
    with patch.object(cudagraph_trees, "get_manager"):  # as under mode="reduce-overhead"
        assert exchanges_in_two_functional_calls() == 0


def test_functional_collectives_and_lists_equal_stock(tmp_path, capsys):
    run_ranks(RANKS, installed, topology_file(2, 2, folder=tmp_path))
    assert capsys.readouterr().out.count("leaves some functional all-to-alls to torch") == 1
