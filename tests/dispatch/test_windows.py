"""The window route on real processes: its bits, its collectives, its memory and its set-up."""

import os
import re
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

import nimble_moe
from nimble_moe import Config, Dispatcher, NimbleError
from nimble_moe.dispatch import window_setup
from nimble_moe.dispatch.window_handle import WindowHandle
from nimble_moe.planning import scheduler
from nimble_moe.planning.route_names import ONE_HOP, WINDOWS
from nimble_moe.telemetry import recorder
from nimble_moe.transport import shared_files
from nimble_moe.workloads.recording import read_recording
from nimble_moe.workloads.routing import balanced
from tests.dispatch import test_dispatcher
from tests.dispatch.test_routes import as_on_nccl, last_route, pinned
from tests.support.oracle import make_batches, make_gains, random_ids, run_layer
from tests.support.ranks import assert_same_bits, random_topology, run_ranks, topology_file

ON_WINDOWS = {"NIMBLE_NVLINK": "window", "NIMBLE_ROUNDS": "6"}


@contextmanager
def delayed(seconds):
    """Before each step on the window route, this rank sleeps for `seconds()`."""
    step = WindowHandle._run_step
    with patch.object(
        WindowHandle, "_run_step", lambda *args: (time.sleep(seconds()), step(*args))
    ):
        yield


def random_delays():
    """Delay one step in ten by up to 4 ms, differently on each rank."""
    rng = np.random.default_rng(dist.get_rank())
    return delayed(lambda: 0.004 * rng.random() * (rng.random() < 0.1))


def same_bits_as_collectives(gpus, cases, stride=1):
    world, group = dist.get_world_size(), test_dispatcher.strided_group(stride)
    size, rank, routes = dist.get_world_size(group), dist.get_rank(group), set()
    for case in range(cases):
        rng = np.random.default_rng([world, gpus, case])
        dtype = (torch.bfloat16, torch.float32, torch.float16, torch.float64)[case % 4]
        settings = {
            "mode": "exact" if case % 3 == 2 else "dedup",
            "topology": random_topology(rng, world, gpus),
            "rounds": int(rng.choice([0, 1, 5, 7])),
            "fp8": case % 12 == 4,
        }
        experts, hidden = size * int(rng.integers(1, 6)), int(rng.choice([1, 7, 136]))
        ids = random_ids(rng, size, experts, 16 - case * 5 % 16)
        batch = make_batches(case, ids, hidden, dtype)[rank]
        results = []
        for nvlink in ("collective", "window"):
            layer = Dispatcher(experts, group, Config(nvlink=nvlink, min_bytes=0, **settings))
            with random_delays():
                got, routed = run_layer(
                    layer, batch, make_gains(experts, hidden, dtype), group, case % 2
                )
            results.append([*got, routed.tokens, routed.weights])
        routes.add(type(routed._handle))
        for got, want in zip(*results, strict=True):
            assert_same_bits(got, want)
    assert routes == {WindowHandle}


def on_many_shapes(*shapes):
    for shape in shapes:
        same_bits_as_collectives(*shape)


def test_windows_give_the_bits_of_collectives_with_ranks_delayed_at_random():
    run_ranks(8, on_many_shapes, (8, 3), (4, 5), (2, 2), (4, 2, 2))


@pytest.mark.skipif(not os.environ.get("NIMBLE_TESTS_ALL_SHAPES"), reason="for make test-windows")
@pytest.mark.parametrize(
    ("world", "shape"),
    [(nodes * gpus, (gpus, cases)) for nodes, gpus, cases in test_dispatcher.SHAPES if gpus > 1]
    + [(world, (gpus, 8, stride)) for world, gpus, stride in test_dispatcher.STRIDED],
)
def test_windows_give_the_bits_of_collectives_on_every_shape_of_group(world, shape):
    run_ranks(world, same_bits_as_collectives, *shape, timeout=280)


def the_dispatchers_other_tests():
    with random_delays():
        for mode in test_dispatcher.MODES:
            test_dispatcher.edge_cases(mode)
            test_dispatcher.other_dtypes(mode)
        test_dispatcher.with_nan_and_inf("dedup", True)
        test_dispatcher.in_flight()
        test_dispatcher.freed_inputs()
        test_dispatcher.recomputed(reentrant=False)
    return last_route()[0]


def test_the_dispatchers_hard_cases_pass_on_windows():
    assert run_ranks(4, the_dispatchers_other_tests, env=ON_WINDOWS) == [WINDOWS] * 4


def count_collectives():
    found = {}
    for nodes in (1, 2):
        ids = torch.from_numpy(balanced(0, [400, 5] * 2, 8, 7).expert_ids[dist.get_rank()])
        with pinned(WINDOWS, 3) as settings:
            config = Config(topology=topology_file(nodes, 4 // nodes), monitor=False, **settings)
            dispatcher = Dispatcher(8, config=config)
            inputs = torch.ones(len(ids), 4), ids, torch.ones(ids.shape)
            dispatcher.dispatch(*inputs)
            with as_on_nccl() as (batches, dense):
                routed = dispatcher.dispatch(*inputs)
                # On gloo a fence is one byte for each local peer. On a GPU it is no collective.
                rounds = [each for each in batches if any(size > 1 for _, size in each)]
                found[nodes] = len(dense), len(rounds)
                assert torch.equal(dispatcher.combine(routed.tokens, routed), 7 * inputs[0])
            peers = {peer for each in batches for peer, size in each if size > 1}
            assert all(peer * nodes // 4 != dist.get_rank() * nodes // 4 for peer in peers)
    return found


def test_three_chunks_take_four_collectives_and_no_token_crosses_one_inside_a_node():
    assert run_ranks(4, count_collectives) == [{1: (1, 0), 2: (1, 3)}] * 4


def bytes_over_each_nic():
    """Return this rank's bytes to the other node: at full rates, and with one NIC at a quarter."""
    dispatcher = Dispatcher(8, config=Config(topology=topology_file(2, 2), nvlink="window"))
    context, rank, sent = dispatcher._context, dist.get_rank(), []
    planner = context.token_planner(torch.device("cpu"))
    slow = [link.cable == "node0.nic0" for link in planner.fabric.links]
    for rates in (None, planner.fabric.rates / np.where(slow, 4, 1)):
        planner.conditions = Mock(return_value=scheduler.LinkConditions(rates))
        before = context.transport.bytes_to.copy()
        test_dispatcher.check_against_oracle(dispatcher, balanced(0, [400] * 4, 8, 4).expert_ids)
        sent.append((context.transport.bytes_to - before)[np.arange(4) // 2 != rank // 2].sum())
    return sent


def test_windows_move_traffic_off_a_slow_nic():
    slow, healthy, *_ = run_ranks(4, bytes_over_each_nic)
    assert slow[0] / healthy[0] == pytest.approx(1, rel=0.1)
    assert slow[1] / healthy[1] == pytest.approx(1 / 4, rel=0.2)


def mismatched_combines():
    """Both dispatches have the same sizes, so only the stamps and tags tell them apart."""
    for nodes in (1, 2):
        config = Config(topology=topology_file(nodes, 4 // nodes), nvlink="window", rounds=5)
        dispatcher, ids = Dispatcher(4, config=config), torch.arange(4).repeat(9, 1)
        both = [dispatcher.dispatch(torch.full((9, 4), i + 1.0), ids, ids) for i in range(2)]
        for routed in both[:: -1 if dist.get_rank() == 1 else 1]:
            assert dispatcher.combine(routed.tokens, routed).isnan().all()
        with pytest.raises(NimbleError, match=r"dispatch \d+ with rows.* on rank 1"):
            dispatcher.dispatch(torch.ones(9, 4), ids, ids)
        test_dispatcher.check_against_oracle(dispatcher, [ids] * 4)


def test_a_mismatched_combine_gives_nan_and_the_next_dispatch_names_the_rank():
    run_ranks(4, mismatched_combines)


def windows_of(dispatcher):
    return dispatcher._context.window


def shared_and_reused(folder):
    settings = {"nvlink": "window", "relay_memory": 400_000, "record": folder}
    config = Config(topology=topology_file(2, 2), **settings)
    layers, rank = [Dispatcher(8, config=config, name=name) for name in "ab"], dist.get_rank()
    window, ids = windows_of(layers[0]), balanced(0, [512] * 4, 8, 4).expert_ids
    for layer in layers:
        test_dispatcher.check_against_oracle(layer, ids, hidden=128)  # 2 MB of rows for each rank
    metrics = nimble_moe.metrics()
    assert windows_of(layers[1]) is window and window.size == 200_000
    mapped = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "nimble-moe-" in line
    ]
    # Files that have no name are gone with their last process, however that ends.
    assert len(mapped) == 2 and all(re.search(r"/memfd:\S+ \(deleted\)", line) for line in mapped)
    assert last_route()[0] == WINDOWS and last_route()[1] > 4
    assert metrics["nimble/peak_buffer_bytes"] <= 200_000 and metrics["nimble/bytes_sent"] > 4e6
    recorder.close_all()
    dist.barrier()
    assert [each.workload.expert_ids[rank].tolist() for each in read_recording(folder)] == [
        ids[rank].tolist()
    ] * 2

    # A row of this combine is larger than the window, and a rank is later than the timeout
    # for opening windows.
    routed = layers[0].dispatch(torch.ones(2, 1), torch.tensor([[0, 3], [5, 6]]), torch.ones(2, 2))
    window._seconds = 0.5
    time.sleep(1.0 * (rank == 1))
    sums = layers[0].combine(routed.tokens.expand(-1, 60_000), routed)
    assert torch.equal(sums, torch.full((2, 60_000), 2.0)) and window.size > 240_000
    test_dispatcher.check_against_oracle(layers[1], ids)


def test_layers_share_one_window_that_chunks_reuse_and_that_grows_if_it_must(tmp_path):
    run_ranks(4, shared_and_reused, tmp_path)


@contextmanager
def failing(how):
    """Make the window setup of rank 2 fail with the message `how`."""

    def no_memory(name):
        raise OSError("no memory is left")

    def late(name, create=os.memfd_create):
        time.sleep(1.5)
        return create(name)

    def wrong_bits(self, call, wire, reverse, begin_pass=WindowHandle._begin_pass):
        arena, windows = begin_pass(self, call, wire, reverse)
        if windows.stamps is not None:
            windows = windows._replace(stamps=~windows.stamps)
        return arena, windows

    target = {
        "could not allocate": (shared_files.os, "memfd_create", no_memory),
        "did not allocate its window within 1 s": (shared_files.os, "memfd_create", late),
        "got other bits": (WindowHandle, "_begin_pass", wrong_bits),
    }[how]
    if dist.get_rank() != 2:
        target = *target[:2], getattr(*target[:2])
    with patch.object(*target):
        yield


FAILURES = "could not allocate", "did not allocate its window within 1 s", "got other bits"


def failing_and_working_setups():
    ids = balanced(0, [40] * 4, 8, 3).expert_ids

    def build(nvlink):
        settings = {"topology": topology_file(2, 2), "startup_seconds": 1, "min_bytes": 0}
        return Dispatcher(8, config=Config(nvlink=nvlink, **settings))

    with patch.object(scheduler, "AUTO_TAKES_WINDOWS", True):
        assert windows_of(build("auto")) is None, "auto took windows on a CPU"
        with patch.object(window_setup, "_AUTO_DEVICE", "cpu"):
            for how in FAILURES:
                with failing(how):
                    with pytest.raises(NimbleError, match=f"rank.* {how}.*nvlink='collective'"):
                        build("window")
                    dispatcher = build("auto")
                assert windows_of(dispatcher) is None
                test_dispatcher.check_against_oracle(dispatcher, ids)
            dispatcher, routes = build("auto"), set()
            for _ in range(16):
                test_dispatcher.check_against_oracle(dispatcher, ids)
                routes.add(last_route()[0])
    assert {ONE_HOP, WINDOWS} <= routes and nimble_moe.metrics()["nimble/route/windows_ms"] > 0


def test_auto_goes_on_without_windows_that_fail_and_times_those_that_work(capsys):
    run_ranks(4, failing_and_working_setups)
    lines = [each for each in capsys.readouterr().out.splitlines() if "stay collectives" in each]
    assert len(lines) == 3 and all(how in line for how, line in zip(FAILURES, lines, strict=True))
