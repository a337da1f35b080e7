"""Every route of the Dispatcher on real processes: its bits, its collectives and its overlap."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

import nimble_moe
from nimble_moe import Config, Dispatcher
from nimble_moe.dispatch import handle
from nimble_moe.group.registry import transport_for
from nimble_moe.planning.route_names import (
    DESTINATION_RAIL,
    ONE_HOP,
    PLANNER,
    RAILS,
    ROUTES,
    WINDOWS,
)
from nimble_moe.planning.token_planner import Candidate, TokenPlanner, TokenTraffic
from nimble_moe.transport import collectives
from nimble_moe.workloads.routing import balanced
from tests.alltoall.test_fabrics import FABRICS
from tests.dispatch import released_bits
from tests.dispatch.test_dispatcher import check_against_oracle
from tests.support.ranks import run_ranks, topology_file

# What released_bits.digests() gives at 5a46ca7.
RELEASED = {
    "3 x 2, bf16": "7849a666261aa51d",
    "3 x 2, fp8": "85c010499cb6973a",
    "shuffled, fp16": "fecf60701178b087",
    "one node, fp32": "9fccd97b140f68b0",
    "shuffled, exact": "e9e74570abfde36b",
}


@contextmanager
def pinned(route, chunks):
    """Force a route and a number of chunks. Yields the Config settings that the route needs."""
    with (
        patch.object(TokenTraffic, "candidates", lambda *_: [Candidate(route, chunks)]),
        patch.object(TokenPlanner, "routes", lambda _: [route]),
    ):
        yield {
            "guard": False,
            "routes": "destination_rail" if route == DESTINATION_RAIL else "planned",
            "nvlink": "window" if route == WINDOWS else "auto",
        }


def last_route():
    """Return the route and the number of chunks of the last dispatch, from the metrics."""
    metrics = nimble_moe.metrics()
    return ROUTES[metrics["nimble/route/chosen"]], metrics["nimble/route/chunks"]


def on_every_route():
    found = {}
    for i, (case, (shape, *_)) in enumerate(released_bits.CASES.items()):
        for route in ROUTES if shape["nodes"] > 1 else (ONE_HOP, PLANNER, WINDOWS):
            for chunks in [(1, 3), (2,), (4,), (3,), (2,)][i]:
                with pinned(route, chunks) as settings:
                    dispatcher = released_bits.dispatcher_for(case, **settings)
                    for _ in range(2):  # only the first call gathers all counts
                        found.setdefault(case, set()).add(released_bits.digest(dispatcher, case))
                assert dispatcher._context.stats.route == (ROUTES.index(route), chunks)
    return found


def test_every_route_gives_the_bits_of_the_last_release():
    assert run_ranks(6, on_every_route)[0] == {case: {bits} for case, bits in RELEASED.items()}


def fixed_by_the_setting():
    case, taken = next(iter(released_bits.CASES)), {}
    for route in ROUTES:
        setting = {"nvlink": "window"} if route == WINDOWS else {"routes": route.replace(" ", "_")}
        dispatcher = released_bits.dispatcher_for(case, rounds=6, **setting)
        for _ in range(3):
            assert released_bits.digest(dispatcher, case) == RELEASED[case]
            taken.setdefault(route, set()).add(ROUTES[dispatcher._context.stats.route[0]])
    return taken


def test_a_setting_fixes_each_route():
    assert run_ranks(6, fixed_by_the_setting)[0] == {route: {route} for route in ROUTES}


def on_every_fabric():
    rng, longest = np.random.default_rng(0), 0
    for shape in FABRICS.values():
        for route in ROUTES if shape["gpus"] > 1 else (ONE_HOP, PLANNER):
            chunks = 140 if route == RAILS and not longest // 140 else int(rng.choice([1, 2, 5]))
            with pinned(route, chunks) as settings:
                mode = str(rng.choice(["dedup", "dedup", "exact"]))
                config = Config(mode, topology_file(**shape), min_bytes=0, **settings)
                dispatcher = Dispatcher(12, config=config)
                for _ in range(2):
                    tokens = rng.permutation([160, 30, 9, 9, 1, 0])
                    check_against_oracle(dispatcher, [rng.integers(-1, 12, (n, 3)) for n in tokens])
                    longest = max(longest, dispatcher._context.stats.route[1])
    return longest


def test_every_route_on_every_fabric_from_one_nodes_counts():
    assert run_ranks(6, on_every_fabric) == [140] * 6


class Batches:
    """A gloo group that takes sends and receives as NCCL's does: in batches, with one Work each."""

    def __init__(self, group):
        self._group, self._works, self.batches, self.group_name = group, None, [], group.group_name

    def _start_coalescing(self, device):
        assert self._works is None
        self._works = []
        self.batches.append([])

    def _post(self, call, tensors, peer, tag):
        self.batches[-1].append((peer, tensors[0].numel()))
        self._works.append(call(tensors, peer, tag))

    def send(self, *args):
        self._post(self._group.send, *args)

    def recv(self, *args):
        self._post(self._group.recv, *args)

    def _end_coalescing(self, device):
        works, self._works = self._works, None
        return SimpleNamespace(wait=lambda: [work.wait() for work in works])


@contextmanager
def as_on_nccl():
    """Issue rounds as on NCCL. Yields the batches issued, and each all-to-all's received size."""
    transport, group, dense = transport_for(None), Batches(dist.group.WORLD), []

    def all_to_all(received, sent, receive_splits, send_splits, _, async_op):
        dense.append(received.numel())
        return dist.all_to_all_single(received, sent, receive_splits, send_splits, None, async_op)

    with (
        patch.object(transport, "cpu_uses_gloo", False),
        patch.object(transport, "can_skip_peers", lambda device: True),
        patch.object(collectives.Transport, "group", group),
        patch.object(collectives, "stock_all_to_all_single", all_to_all),
        patch.object(
            collectives,
            "_all_gather",
            lambda *two, **_: dist.all_gather(list(two[0].chunk(transport.size)), two[1]),
        ),
    ):
        yield group.batches, dense


def count_collectives():
    found, topology = {}, topology_file(2, 2)
    even, ragged = (balanced(0, tokens, 8, 7).expert_ids for tokens in ([256] * 4, [400, 5] * 2))
    one_pair = [np.full((64 * (rank == 0), 1), 7) for rank in range(4)]
    for name, route, ids in (
        ("even", RAILS, even),
        ("ragged", RAILS, ragged),
        ("dense", ONE_HOP, even),
        ("one pair", ONE_HOP, one_pair),
    ):
        for chunks in (1, 2, 3):
            with pinned(route, chunks) as settings:
                config = Config(
                    topology=topology, min_bytes=chunks, hysteresis=len(name) / 200, **settings
                )
                dispatcher = Dispatcher(8, config=config)
                own_ids = torch.from_numpy(ids[dist.get_rank()])
                inputs = torch.ones(len(own_ids), 4), own_ids, torch.ones(own_ids.shape)
                dispatcher.dispatch(*inputs)
                before = nimble_moe.metrics()["nimble/count_gathers"]
                with as_on_nccl() as (batches, dense):
                    dispatcher.dispatch(*inputs)
                    found[name, chunks] = len(dense), len(batches)
                    assert nimble_moe.metrics()["nimble/count_gathers"] == before + 1
                    check_against_oracle(dispatcher, ids)
                assert all(size for batch in batches for _, size in batch)
                peers = {peer for batch in batches for peer, _ in batch}
                assert name != "one pair" or peers == [{3}, set(), set(), {0}][dist.get_rank()]
    return found


def test_a_chunk_costs_one_collective_and_an_empty_peer_nothing():
    results = run_ranks(4, count_collectives)
    for chunks in (1, 2, 3):
        busiest = {name: max(each[name, chunks] for each in results) for name, _ in results[0]}
        # All-to-alls, of which the count exchange is one, and batches of sends and receives.
        assert busiest == {
            "even": (1, chunks + 1),
            "ragged": (1, chunks + 2),
            "dense": (1 + chunks, 0),
            "one pair": (1, chunks),
        }


def sparse_drop_in():
    config, rank = Config(topology=topology_file(2, 2), routes="direct"), dist.get_rank()
    sent, received = [3 * (rank == 0), 0, 5 * (rank == 0), 0], [[3, 0, 5, 0][rank], 0, 0, 0]
    nimble_moe.all_to_all(torch.ones(4), config=config)
    with as_on_nccl() as (batches, dense):
        output = nimble_moe.all_to_all(torch.arange(sum(sent)), received, sent, config=config)
    return output.tolist(), batches, dense


def test_the_drop_in_skips_empty_peers_too():
    assert run_ranks(4, sparse_drop_in) == [
        ([0, 1, 2], [[(2, 40)]], []),
        ([], [], []),
        ([3, 4, 5, 6, 7], [[(0, 40)]], []),
        ([], [], []),
    ]


def order_of_work(relay_memory):
    """Return the order of launches, posts and waits in a round trip, and the arena's bytes."""
    events, transport = [], transport_for(None)
    ids = torch.from_numpy(balanced(0, [256] * 4, 8, 7).expert_ids[dist.get_rank()])

    def logged(name, call):
        return lambda *args: (events.append(name), call(*args))[1]

    def rounds(self, rows, launch, *more, issue_rounds=handle.DispatchHandle._issue_rounds):
        return issue_rounds(self, rows, logged("kernel", launch), *more)

    with pinned(RAILS, 2) as settings, patch.object(TokenTraffic, "min_chunks", lambda *_: 1):
        config = Config(topology=topology_file(2, 2), relay_memory=relay_memory, **settings)
        dispatcher, tokens = Dispatcher(8, config=config), torch.randn(256, 4, requires_grad=True)
        transport.post = logged("post", transport.post)
        transport.wait = logged("wait", transport.wait)
        with patch.object(handle.DispatchHandle, "_issue_rounds", rounds):
            routed = dispatcher.dispatch(
                tokens, ids, torch.ones(256, 7), overlap=logged("shared", id)
            )
            output = dispatcher.combine(routed.tokens, routed, overlap=logged("shared", id))
    torch.testing.assert_close(output, 7 * tokens)
    output.sum().backward()
    assert torch.equal(tokens.grad, torch.full((256, 4), 7.0))
    return " ".join(events[2:]), nimble_moe.metrics()["nimble/peak_buffer_bytes"]


def test_packing_delivery_and_shared_experts_overlap_the_rounds():
    (events, arena), *_ = run_ranks(4, order_of_work, 1 << 20)
    one_pass = (
        "kernel post shared kernel wait kernel post kernel wait kernel post kernel wait kernel"
    )
    assert events.startswith(f"{one_pass} {one_pass}")
    # A rank that is short of memory gives up the overlap, and keeps within the limit.
    (events, smaller), *_ = run_ranks(4, order_of_work, arena * 3 // 4)
    assert (
        events.startswith("kernel post shared wait kernel post wait") and smaller <= arena * 3 // 4
    )


def bytes_at_each_round():
    transport, seen = transport_for(None), []
    with pinned(RAILS, 3) as settings:
        dispatcher = Dispatcher(8, config=Config(topology=topology_file(2, 2), **settings))
        ids, post = torch.arange(8).repeat(64, 1), transport.post
        routed = dispatcher.dispatch(torch.ones(64, 8), ids, ids)
    before = transport.bytes_moved().sum()
    with patch.object(
        transport, "post", lambda *a: seen.append(transport.bytes_moved()) or post(*a)
    ):
        dispatcher.combine(routed.tokens, routed)
    assert len(seen) > 2 and seen[0].sum() == transport.bytes_moved().sum() > before


def test_sent_bytes_are_counted_before_the_nics_counters_can_see_them():
    run_ranks(4, bytes_at_each_round)


def while_it_tunes():
    """On loopback the topology's rates are far off, so every route gets its trial."""
    case, routes = "3 x 2, bf16", Counter()
    dispatcher = released_bits.dispatcher_for(case, monitor=False)  # a probe could reset tuning
    for _ in range(30):
        assert released_bits.digest(dispatcher, case) == RELEASED[case]
        routes[last_route()] += 1
    (tuning,) = dispatcher._context.tuner._tunings.values()
    return routes, tuning.winner, nimble_moe.metrics()


def test_ranks_time_the_routes_agree_on_one_and_log_it_once(capsys):
    (routes, (winner, _), metrics), *others = run_ranks(6, while_it_tunes)
    assert all(each[0] == routes for each in others) and {ONE_HOP, RAILS} <= {r for r, _ in routes}
    assert all(metrics[f"nimble/route/{route.replace(' ', '_')}_ms"] > 0 for route, _ in routes)
    lines = [line for line in capsys.readouterr().out.splitlines() if "take the route" in line]
    assert (
        1 <= len(lines) == len(set(lines)) and "rails in" in lines[0] and "one hop in" in lines[0]
    )
    assert any(f"take the route '{winner}'" in line for line in lines)


def two_shapes():
    dispatcher = Dispatcher(8, config=Config(topology=topology_file(1, 4, "switch"), min_bytes=0))
    ids, gathers_all = torch.arange(8).repeat(8, 1), []
    for call in range(120):
        dispatcher.dispatch(torch.ones(8, 400 if call % 5 == 0 else 4), ids, torch.ones(8, 8))
        (dispatch_context,) = dispatcher._context.dispatch_contexts.values()
        gathers_all.append(dispatch_context.selector.wants_all_counts)
    return gathers_all, [each.winner for each in dispatcher._context.tuner._tunings.values()]


def test_alternating_shapes_each_find_a_winner_and_then_stop_gathering_all_counts():
    first, *others = run_ranks(4, two_shapes)
    gathers_all, winners = first
    assert others == [first] * 3 and len(winners) == 2 and all(winners)
    assert sum(gathers_all[60:]) < 50


def nothing_to_gain(guard):
    config = Config(topology=topology_file(1, 4, "switch"), min_bytes=0, guard=guard)
    layers, rank = [Dispatcher(4, config=config) for _ in range(2)], dist.get_rank()
    for step in range(12):
        ids = torch.from_numpy(balanced(step, [40] * 4, 4, 2).expert_ids[rank])
        layers[step % 2].dispatch(torch.ones(40, 8), ids, torch.ones(40, 2))
    return last_route()[0], nimble_moe.metrics()


@pytest.mark.parametrize("guard", [True, False])
def test_a_group_that_cannot_gain_logs_that_once(guard, capsys):
    for route, metrics in run_ranks(4, nothing_to_gain, guard):
        assert (route, metrics["nimble/routed_rows"]) == (ONE_HOP, 12 * 4 * 80)
        assert ("nimble/route/one_hop_ms" in metrics) == guard
    assert capsys.readouterr().out.count("no gain is expected for this group's dispatches") == 1


def loads_between_full_gathers():
    config = Config(topology=topology_file(2, 2), guard=False)
    first, second = (Dispatcher(8, config=config, name=name) for name in ("first", "second"))
    for _ in range(3):
        first.dispatch(torch.ones(8, 2), torch.arange(8)[:, None], torch.ones(8, 1))
        second.dispatch(torch.ones(8, 2), torch.tensor([[2, 3]] * 8), torch.ones(8, 2))
    metrics = nimble_moe.metrics()
    return [
        metrics[f"nimble/{kind}_skew/{name}"]
        for name in ("first", "second")
        for kind in ("expert", "rank")
    ]


def test_every_layers_skew_is_known_without_gathering_all_counts():
    assert run_ranks(4, loads_between_full_gathers) == [[1, 1, 4, 4]] * 4
