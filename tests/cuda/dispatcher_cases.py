"""The dispatcher on four ranks under the model of CUDA.

Inputs are passed as temporaries, as a model's activations are, so that only nimble-moe keeps them.
"""

import tempfile
import weakref
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import checkpoint

import nimble_moe
from nimble_moe import Config, Dispatcher, NimbleError, StaticDispatcher
from nimble_moe.group import measurement
from nimble_moe.health.controller import LinkHealthController
from nimble_moe.planning.route_names import ONE_HOP, RAILS, ROUTES, WINDOWS
from nimble_moe.telemetry import recorder
from nimble_moe.transport.streams import CommEvent
from nimble_moe.workloads.recording import read_recording
from nimble_moe.workloads.routing import balanced, skewed
from tests.cuda import cuda_model
from tests.dispatch.test_routes import pinned
from tests.support import lending
from tests.support.oracle import Batch, make_batches
from tests.support.ranks import topology_file

RANKS, EXPERTS, HIDDEN = 4, 8, 8
RAGGED, EVEN = [48, 4, 0, 9], [16] * RANKS


def config_for(**settings):
    """Return a Config with a new topology file, so that it gets a new group context."""
    return Config(**{"topology": topology_file(2, 2), "min_bytes": 0, "counters": False} | settings)


def growth_of(metric):
    """Return a function that gives the growth of a metric since this call."""
    before = nimble_moe.metrics()[f"nimble/{metric}"]
    return lambda: nimble_moe.metrics()[f"nimble/{metric}"] - before


def no_wait_in_destructors():
    """Disable the wait in a CommEvent's destructor, which would hide a missing wait."""
    return patch.object(CommEvent, "__del__", lambda _: None)


def batch_on_device(tokens=RAGGED, seed=0):
    ids = balanced(seed, np.array(tokens), EXPERTS, 3).expert_ids
    batch = make_batches(seed, ids, HIDDEN, torch.float32)[dist.get_rank()]
    return Batch(*(each.cuda().requires_grad_(each.is_floating_point()) for each in batch))


def temporaries(batch):
    """Return copies of a dispatch's inputs, to which the caller keeps no reference."""
    return batch.tokens * 1, batch.expert_ids.int(), batch.weights * 1


def layer(dispatcher, batch, overlap=None):
    """Run a layer whose experts all compute the sine."""
    routed = dispatcher.dispatch(*temporaries(batch), overlap=overlap)
    return dispatcher.combine(routed.tokens.sin(), routed, weighted=True, overlap=overlap) * 1


def with_gradients(output, batch):
    return output, *torch.autograd.grad(output, (batch.tokens, batch.weights), batch.grad)


def check(results, batch, tolerance=1e-5):
    """Compare a layer's output and gradients with the same computed without a dispatcher."""
    want = with_gradients(batch.tokens.sin() * batch.weights.sum(1, keepdim=True), batch)
    for a, b in zip(results, want, strict=True):
        assert a.is_cuda and torch.allclose(a.cpu(), b.cpu(), atol=tolerance)


def train_once(dispatcher, batch, overlap=None, tolerance=1e-5, syncs=1):
    """Run a layer forward and backward, and check its results and its number of host syncs."""
    with cuda_model.host_syncs(allowed=syncs) as places:
        results = with_gradients(layer(dispatcher, batch, overlap), batch)
    assert len(places) == syncs, places
    check(results, batch, tolerance)


def every_route():
    """The first call gathers all counts. The second does not, and pauses for other work."""
    cuda_model.recorded_streams.clear()
    for route, chunks, tokens in [(each, 3, RAGGED) for each in ROUTES] + [(ONE_HOP, 2, EVEN)]:
        with pinned(route, chunks) as settings, no_wait_in_destructors():
            dispatcher = Dispatcher(EXPERTS, config=config_for(**settings))
            batch, rounds = batch_on_device(tokens), growth_of("rounds")
            train_once(dispatcher, batch)
            train_once(dispatcher, batch, overlap=lambda _, batch=batch: batch.tokens.cos())
        assert rounds() >= 8 * chunks or tokens[dist.get_rank()] < 16
    assert not cuda_model.recorded_streams, "record_stream delays the reuse of round buffers"


def other_settings():
    batch = batch_on_device()
    with pinned(RAILS, 1) as settings, cuda_model.torch_before_2_8():
        train_once(Dispatcher(EXPERTS, config=config_for(mode="exact", **settings)), batch)
        train_once(Dispatcher(EXPERTS, config=config_for(fp8=True, **settings)), batch, tolerance=1)
        checking = Dispatcher(EXPERTS, config=config_for(debug=True, **settings))
        train_once(checking, batch, syncs=5)  # every pass gathers, and the combine twice
    with pinned(RAILS, 2) as settings:  # no room for overlap, so the rounds share their buffers
        train_once(Dispatcher(EXPERTS, config=config_for(relay_memory=8192, **settings)), batch)


def dispatches_in_flight(route=RAILS):
    batches = [batch_on_device(seed=seed) for seed in range(3)]
    with pinned(route, 2) as settings:
        dispatcher = Dispatcher(EXPERTS, config=config_for(**settings))
        with cuda_model.host_syncs(allowed=len(batches)):
            pending = [dispatcher.start_dispatch(*temporaries(each)) for each in batches]
            routed = [each.wait() for each in pending[::-1]][::-1]
            pending = [dispatcher.start_combine(each.tokens.sin(), each, True) for each in routed]
            results = [with_gradients(a.wait(), b) for a, b in zip(pending, batches, strict=True)]
    for each, batch in zip(results, batches, strict=True):
        check(each, batch)


def windows_in_flight_and_growing():
    dispatches_in_flight(WINDOWS)
    batch = batch_on_device()
    dispatcher = Dispatcher(EXPERTS, config=config_for(nvlink="window", relay_memory=1 << 16))
    routed = dispatcher.dispatch(*temporaries(batch))
    pending = dispatcher.start_combine(routed.tokens * 1, routed)
    wide = dispatcher.combine(routed.tokens.repeat(1, 512), routed)
    assert dispatcher._context.window.size > 1 << 15
    assert torch.equal(wide[:, :HIDDEN].cpu(), pending.wait().cpu())


def a_static_dispatcher_in_a_graph():
    batch, config = batch_on_device(), config_for(topology=topology_file(1, RANKS), rounds=3)
    shape = {"max_tokens": max(RAGGED), "top_k": 3, "hidden": HIDDEN, "dtype": torch.float32}
    dispatcher = StaticDispatcher(EXPERTS, **shape, capacity=100, config=config)
    for context in (cuda_model.host_syncs(allowed=0), cuda_model.graph_capture()):
        with context, no_wait_in_destructors():
            routed = dispatcher.dispatch(*temporaries(batch))
            rows = routed.tokens_per_expert.sum() + routed.overflow
            results = with_gradients(dispatcher.combine(routed.tokens.sin(), routed, True), batch)
        check(results, batch)
        assert rows.is_cuda and rows.item() > 0
        dispatcher.check()


def results_that_the_callers_stream_never_waits_for():
    """It runs without gradients, since an autograd graph would keep some tensors alive."""
    batch, side = batch_on_device(), torch.cuda.Stream()
    with pinned(RAILS, 2) as settings, torch.no_grad():
        dispatcher = Dispatcher(EXPERTS, config=config_for(**settings))
        dispatcher.start_dispatch(*temporaries(batch))
        routed = dispatcher.dispatch(*temporaries(batch))
        dispatcher.start_combine(routed.tokens.sin(), routed)
        pending = dispatcher.start_dispatch(tokens := batch.tokens * 1, *temporaries(batch)[1:])
        memory, tokens = weakref.ref(tokens.untyped_storage()), None
        with torch.cuda.stream(side):
            rows = pending.wait().tokens
            assert memory() is None, "an input outlives the wait"
            rows.record_stream(side)
            rows.sum()
        half = dispatcher.dispatch(batch.tokens * 1, batch.expert_ids, batch.weights.bfloat16())
        dispatcher.start_combine(half.tokens.sin(), half, weighted=True)  # it widens the weights


def selective_checkpointing():
    """Under a dispatch mode, each exchange runs as a custom op."""
    batch, seen = batch_on_device(), set()

    def saves_dispatches(context, op, *args, **kwargs):
        seen.add(str(op))
        return op is torch.ops.nimble_moe.dispatch.default

    with pinned(RAILS, 2) as settings, cuda_model.host_syncs(allowed=4):
        output = checkpoint.checkpoint(
            partial(layer, Dispatcher(EXPERTS, config=config_for(**settings)), batch, id),
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=partial(checkpoint.create_selective_checkpoint_contexts, saves_dispatches),
        )
        results = with_gradients(output, batch)
    assert {"nimble_moe.dispatch.default", "nimble_moe.combine.default"} <= seen
    check(results, batch)


def errors_leave_the_group_usable():
    dispatcher, batch = Dispatcher(EXPERTS, config=config_for()), batch_on_device()
    tokens, ids, weights = temporaries(batch)
    with pytest.raises(NimbleError, match="out of range"):
        dispatcher.dispatch(tokens, ids + EXPERTS * (dist.get_rank() == 1), weights)
    with pytest.raises(NimbleError, match="On rank 1: The group cannot carry cpu tensors"):
        dispatcher.dispatch(*(a.cpu() if dist.get_rank() == 1 else a for a in temporaries(batch)))
    with pytest.raises(ZeroDivisionError):
        layer(dispatcher, batch, overlap=lambda _: 1 / 0)
    with pytest.raises(NimbleError, match="CUDA graph"), cuda_model.graph_capture():
        layer(dispatcher, batch)
    train_once(dispatcher, batch)


def probing_at(call):
    """Make the link health controller probe all links in that call, of those that may probe."""
    calls = count()
    return patch.object(
        LinkHealthController,
        "next_probes",
        lambda self: self._prober.full_scan * (next(calls) == call),
    )


def probes_and_trials():
    """Rank 0 syncs after each call, so its times are ready earlier than the other ranks'."""
    batch, rounds = batch_on_device(), growth_of("probe_rounds")
    dispatcher = Dispatcher(EXPERTS, config=config_for())
    with torch.no_grad(), probing_at(call=0):
        pending = []
        for _ in range(4):
            with cuda_model.host_syncs(allowed=1):
                pending.append(dispatcher.start_dispatch(*temporaries(batch)))
            if dist.get_rank() == 0:
                torch.cuda.synchronize()
        for _ in range(3):
            layer(dispatcher, batch)
    assert rounds() > 0
    train_once(dispatcher, batch)


def timings_still_pending_in_observed_calls():
    """An observed call sends nothing, so earlier probes and combines may outlast its sync."""
    batch, rounds = batch_on_device(), growth_of("probe_rounds")
    with torch.no_grad(), pinned(RAILS, 1) as settings, probing_at(call=0):
        dispatcher = Dispatcher(EXPERTS, config=config_for(**settings))
        observe = partial(dispatcher.observe, batch.tokens, batch.expert_ids)
        routed = dispatcher.dispatch(*temporaries(batch))
        observe(), observe()
        pending = dispatcher.start_combine(routed.tokens, routed)
        observe(), observe(), observe()
        pending.wait()
    assert rounds() > 0


def recording_and_observing():
    batch = batch_on_device()
    for observe in (False, True):
        folder = Path(tempfile.gettempdir(), f"recording-{observe}")
        dispatcher = Dispatcher(EXPERTS, config=config_for(record=str(folder), observe=observe))
        train_once(dispatcher, batch, syncs=1 + observe)
        with cuda_model.host_syncs(allowed=1):
            dispatcher.observe(*temporaries(batch)[:2])
        torch.cuda.synchronize()
        recorder.close_all()
        dist.barrier()
        recorded = [call.workload.expert_ids[dist.get_rank()] for call in read_recording(folder)]
        assert [ids.tolist() for ids in recorded] == [batch.expert_ids.tolist()] * 2


def measuring_two_calls():
    """Make `Config.measure` take the first two calls that it may take."""
    return patch.multiple(measurement, SETTLING_CALLS=0, MEASURED_CALLS=2)


def measuring_the_gain():
    """Calls are measured while others are in flight, and later calls have one sync again."""
    batches = [batch_on_device(seed=seed) for seed in range(2)]
    for route in (RAILS, WINDOWS):
        with pinned(route, 2) as settings, measuring_two_calls(), no_wait_in_destructors():
            dispatcher = Dispatcher(EXPERTS, config=config_for(measure=True, **settings))
            train_once(dispatcher, batches[0])  # it chooses the route, and so is not measured
            routed = dispatcher.dispatch(*temporaries(batches[0]), overlap=id)
            combining = dispatcher.start_combine(routed.tokens.sin(), routed, weighted=True)
            routed = dispatcher.start_dispatch(*temporaries(batches[1])).wait()
            outputs = combining.wait(), dispatcher.combine(routed.tokens.sin(), routed, True)
            for output, batch in zip(outputs, batches, strict=True):
                check(with_gradients(output, batch), batch)
            train_once(dispatcher, batches[0])
        figures = dispatcher._context.stats.summary()["numbers"]
        assert figures["measured/calls"] == 2
        assert figures["measured/stock_ms"] > 0 < figures["measured/nimble_ms"]


def lending_experts():
    """Three layers of temporary weights. Those of the first two are freed, and come again."""
    layers = lending.framework_layer, lending.overlapping_layer, lending.concatenating_layer
    ids = skewed(0, [40] * RANKS, np.array([9, 3, 1, 1, 1, 1, 3, 9.0]), 2).expert_ids
    batches = make_batches(0, ids, HIDDEN, torch.float64, torch.float64)
    experts, rank = lending.make_experts(EXPERTS, HIDDEN), dist.get_rank()
    batch = Batch(*(each.cuda() for each in batches[rank]))
    for route in (ONE_HOP, RAILS, WINDOWS):
        with pinned(route, 2) as settings, no_wait_in_destructors():
            config = config_for(spare_experts=1, **settings, **lending.FREE_WEIGHTS)
            dispatcher, lent = Dispatcher(EXPERTS, config=config), growth_of("bytes_lent")
            own = lending.own_part([each.cuda() for each in experts])
            for syncs in (4, 3):  # one for each dispatch, and at first one to compare the borrows
                tokens, weights = inputs = lending.leaves(batch)
                with cuda_model.host_syncs(allowed=syncs):
                    for layer in layers:
                        casts = [each * 1 for each in own]
                        tokens, _ = layer(dispatcher, tokens, batch.expert_ids, weights, casts)
                    got = [tokens, *torch.autograd.grad(tokens, [*inputs, *own], batch.grad)]
        want = lending.oracle(batches, experts, rank, depth=3)
        torch.testing.assert_close([each.cpu() for each in got], want)
        assert lent() > 0


CASES = (
    every_route,
    other_settings,
    dispatches_in_flight,
    windows_in_flight_and_growing,
    a_static_dispatcher_in_a_graph,
    results_that_the_callers_stream_never_waits_for,
    selective_checkpointing,
    errors_leave_the_group_usable,
    probes_and_trials,
    timings_still_pending_in_observed_calls,
    recording_and_observing,
    measuring_the_gain,
    lending_experts,
)
