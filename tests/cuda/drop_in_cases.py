"""The drop-in all-to-all on four ranks under the model of CUDA."""

from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

import nimble_moe
from nimble_moe.alltoall.functional import _start_all_to_all
from nimble_moe.alltoall.list_form import all_to_all_list
from nimble_moe.group import gather_backoff, metadata_exchange
from nimble_moe.workloads.traffic import hotspot
from tests.cuda import cuda_model
from tests.cuda.dispatcher_cases import (
    RANKS,
    config_for,
    growth_of,
    measuring_two_calls,
    no_wait_in_destructors,
)
from tests.support.ranks import assert_same_bits


class Exchange:
    """An all-to-all in which every row holds its sender's rank plus 1."""

    gather_timeout = 60  # seconds, so that a busy machine does not change the route

    def __init__(self, traffic, config, memory_format=torch.contiguous_format):
        rank, self.config, self.format = dist.get_rank(), config, memory_format
        self.splits = traffic[:, rank].tolist(), traffic[rank].tolist()
        self.input = torch.full((sum(self.splits[1]), 2, 2, 2), rank + 1.0, device="cuda")
        sources = torch.arange(1.0, RANKS + 1).repeat_interleave(torch.tensor(self.splits[0]))
        self.want = sources.view(-1, 1, 1, 1).expand(-1, 2, 2, 2)

    def start(self, async_op, syncs=1):
        output = torch.empty(self.want.shape, device="cuda", memory_format=self.format)
        # An asynchronous call polls its gather, reads it, and asks whether any rank gave up.
        with (
            cuda_model.host_syncs(allowed=syncs * (3 if async_op else 1)),
            patch.object(metadata_exchange, "ASYNC_WAIT_SECONDS", self.gather_timeout),
        ):
            work = nimble_moe.all_to_all_single(
                output, self.input * 1, *self.splits, async_op=async_op, config=self.config
            )
        return output, work

    def check_every_kind_of_wait(self, syncs=1):
        with no_wait_in_destructors():
            assert_same_bits(self.start(False, syncs)[0].cpu(), self.want)
        pending = [self.start(True, syncs) for _ in range(3)]
        for output, work in pending[::-1]:
            work.wait()
            assert_same_bits(output.cpu(), self.want)
        output, work = self.start(True, syncs)
        with torch.cuda.stream(torch.cuda.Stream()):
            work.get_future().wait()
            del work  # and with it the input, whose memory is the first stream's to reuse
            assert_same_bits(output.cpu(), self.want)
        output, work = self.start(True, syncs)
        if work.is_completed():
            output.sum()
        del output, work  # nobody waits


def drop_in():
    one_pair = np.zeros((RANKS, RANKS), np.int64)
    one_pair[0, 3] = 200
    for traffic, settings in (
        (one_pair, {"rounds": 3}),
        (one_pair, {"routes": "direct"}),
        (hotspot(RANKS, 40, 0.5), {"routes": "direct"}),
    ):
        exchange = Exchange(traffic, config_for(**settings))
        relayed = growth_of("relayed_exchanges")
        exchange.start(False, syncs=3)  # the first call connects
        exchange.check_every_kind_of_wait()
        cuda_model.recorded_streams.clear()
        leaf = exchange.input.clone().requires_grad_()
        with cuda_model.host_syncs(allowed=1):
            output = nimble_moe.all_to_all(leaf * 1, *exchange.splits, config=exchange.config)
            (grad,) = torch.autograd.grad(output, leaf, output * 2)
        assert_same_bits(grad.cpu(), leaf.cpu() * 2)
        assert bool(relayed()) == ("rounds" in settings)
        assert not (relayed() and cuda_model.recorded_streams), "record_stream got a round buffer"


def drop_in_that_gives_up_on_its_gather():
    exchange = Exchange(hotspot(RANKS, 40, 0.9), config_for())
    exchange.start(False, syncs=3)
    if dist.get_rank() == 1:
        exchange.gather_timeout = -1
    exchange.check_every_kind_of_wait()


def drop_in_with_a_channels_last_output():
    """Rows arrive in a temporary, and are copied from there."""
    for settings in ({"rounds": 2}, {"routes": "direct", "guard": False, "monitor": False}):
        exchange = Exchange(hotspot(RANKS, 40, 0.9), config_for(**settings), torch.channels_last)
        exchange.start(False, syncs=3)
        exchange.check_every_kind_of_wait()


def tiny_drop_in_calls():
    """Once the group has stopped gathering, they need no sync and can be captured."""
    with patch.object(gather_backoff, "DIRECT_CALLS_BEFORE_PAUSE", 2):
        exchange = Exchange(np.ones((RANKS, RANKS), np.int64), config_for(min_bytes=1 << 20))
        for _ in range(2):
            exchange.start(False, syncs=3)
    exchange.check_every_kind_of_wait(syncs=0)
    with cuda_model.torch_before_2_8():
        exchange.check_every_kind_of_wait(syncs=0)
    with cuda_model.graph_capture():
        exchange.start(False, syncs=0)
        nimble_moe.all_to_all(exchange.input, config=exchange.config)
    exchange.start(False, syncs=0)


def measuring_the_drop_in():
    """Both measured calls are asynchronous. A captured call is neither measured nor counted."""
    exchange = Exchange(hotspot(RANKS, 40, 0.9), config_for(rounds=3, measure=True))
    with measuring_two_calls():
        pending = [exchange.start(True, syncs=5)]
        with cuda_model.graph_capture():
            nimble_moe.all_to_all(exchange.input, *exchange.splits, config=exchange.config)
        assert nimble_moe.metrics()["nimble/measured/calls"] == 1
        pending.append(exchange.start(True, syncs=5))
        for output, work in pending:
            work.wait()
            assert_same_bits(output.cpu(), exchange.want)
        exchange.check_every_kind_of_wait()
    assert nimble_moe.metrics()["nimble/measured/calls"] == 2


def lists_and_functional_collectives():
    """The lists are copied into one buffer, and out of another."""
    for settings in ({"rounds": 2}, {"routes": "direct", "guard": False, "monitor": False}):
        exchange = Exchange(hotspot(RANKS, 40, 0.9), config_for(min_bytes=1, **settings))
        exchange.start(False, syncs=3)
        received, sent = exchange.splits
        for async_op in False, True:
            inputs = [part * 1 for part in exchange.input.split(sent)]
            outputs = [exchange.input.new_empty(rows, 2, 2, 2) for rows in received]
            with cuda_model.host_syncs(allowed=3 if async_op else 1):
                work = all_to_all_list(outputs, inputs, None, async_op, config=exchange.config)
            exchange.input.clone()  # it would reuse the send buffer, if that had been freed
            if work:
                work.wait()
            assert_same_bits(torch.cat(outputs).cpu(), exchange.want)
        work = all_to_all_list(outputs, inputs, None, True, config=exchange.config)
        outputs.clear()  # the exchange must keep these tensors until it has written them
        work.wait()
        send = partial(nimble_moe.all_to_all_single, config=exchange.config)
        output = _start_all_to_all(send, exchange.input * 1, received, sent, dist.group.WORLD)
        torch.ops._c10d_functional.wait_tensor(output)
        assert_same_bits(output.cpu(), exchange.want)


CASES = (
    lists_and_functional_collectives,
    drop_in,
    tiny_drop_in_calls,
    drop_in_that_gives_up_on_its_gather,
    drop_in_with_a_channels_last_output,
    measuring_the_drop_in,
)
