"""all_to_all_single and its differentiable form, against the stock call, on real processes."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

import nimble_moe
from nimble_moe import Config
from nimble_moe.group import gather_backoff
from nimble_moe.group.registry import transport_for
from nimble_moe.workloads.traffic import hotspot, one_pair, uniform
from tests.support.ranks import assert_same_bits, random_topology, run_ranks, topology_file

DTYPES = (
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float32,
    torch.float64,
    torch.int16,
    torch.uint8,
    torch.complex64,
)
SHAPES = ((), (1,), (7,), (3, 5), (64,), (129,))


def random_traffic(rng, size):
    dense = rng.integers(0, 40, (size, size))
    source, destination = rng.integers(size, size=2)
    traffic = (
        dense,
        dense * (rng.random((size, size)) < 0.25),
        dense * (rng.random(size) < 0.5) * (rng.random((size, 1)) < 0.5),  # empty ranks
        hotspot(size, 90, 0.9, destination),
        one_pair(size, source, destination, 200),
        one_pair(size, source, destination, 1),
        dense * 0,
    )
    return traffic[rng.choice(len(traffic), p=(0.2, 0.2, 0.15, 0.2, 0.15, 0.07, 0.03))]


def random_bits(rows, shape, dtype):
    count = rows * int(np.prod(shape)) * dtype.itemsize
    data = torch.randint(256, (count + 8,), dtype=torch.uint8)[:count]
    return data.view(dtype).view(rows, *shape)


def stock(tensor, received, sent, group=None):
    """Run torch's all-to-all on the tensor's bytes, because gloo rejects several dtypes."""
    output = tensor.new_empty(sum(received), *tensor.shape[1:])
    row = int(np.prod(tensor.shape[1:])) * tensor.element_size()
    into, out_of = (
        each.detach().as_strided((each.numel(),), (1,)).view(torch.uint8)
        for each in (output, tensor)
    )
    dist.all_to_all_single(
        into, out_of, [n * row for n in received], [n * row for n in sent], group
    )
    return output


def check_case(rng, group, config):
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    traffic = random_traffic(rng, size)
    dtype, shape = DTYPES[rng.integers(len(DTYPES))], SHAPES[rng.integers(len(SHAPES))]
    sent, received = traffic[rank].tolist(), traffic[:, rank].tolist()
    tensor = random_bits(sum(sent), shape, dtype)
    want = stock(tensor, received, sent, group)

    output, async_op = random_bits(len(want), shape, dtype), bool(rng.integers(2))
    splits = (traffic[:, rank], traffic[rank])
    work = nimble_moe.all_to_all_single(output, tensor, *splits, group, async_op, config=config)
    assert (work.wait() and work.is_completed()) if async_op else work is None
    assert_same_bits(output, want)

    if dtype.is_floating_point:
        output = nimble_moe.all_to_all(tensor.requires_grad_(), *splits, group, config=config)
        assert_same_bits(output, want)
        grad = random_bits(len(want), shape, dtype)
        assert_same_bits(
            torch.autograd.grad(output, tensor, grad)[0], stock(grad, sent, received, group)
        )


def random_cases(seed, cases, stride, point_to_point=True):
    size, rank = dist.get_world_size(), dist.get_rank()
    groups = [dist.new_group(list(range(first, size, stride))) for first in range(stride)]
    group = groups[rank % stride]
    transport_for(group).cpu_uses_gloo = point_to_point
    torch.manual_seed(rank)
    for case in range(cases):
        rng = np.random.default_rng([seed, case])
        config = Config(
            topology=random_topology(rng, size),
            routes=str(rng.choice(["planned"] * 4 + ["source_rail", "destination_rail"])),
            rounds=int(rng.choice([0, 0, 1, 2, 5])),
            min_bytes=0,
        )
        check_case(rng, group, config)
    return nimble_moe.metrics()


@pytest.mark.parametrize(
    ("size", "stride"), [(3, 1), (4, 1), (6, 1), (8, 1), (8, 2), (12, 3), (12, 2)]
)
def test_equals_stock_bit_for_bit(size, stride):
    cases = 40 if size > 3 else 120  # three ranks can relay only when they share a mesh
    metrics = run_ranks(size, random_cases, size + stride, cases, stride)
    assert metrics[0]["nimble/relayed_exchanges"] >= 10
    assert sum(each["nimble/bytes_relayed"] for each in metrics) > 0


def test_one_collective_a_round_as_on_nccl():
    metrics = run_ranks(8, random_cases, 0, 25, 1, False)
    assert metrics[0]["nimble/relayed_exchanges"] >= 10


@pytest.mark.parametrize("size", [1, 2])
def test_groups_too_small_to_relay(size):
    assert run_ranks(size, random_cases, 1, 10, 1)[0]["nimble/relayed_exchanges"] == 0


def unusual_arguments():
    rank = dist.get_rank()
    config = Config(
        topology=topology_file(2, 2, links={"node0.nic0": "1 kB/s"}), min_bytes=0, guard=False
    )
    tensor = torch.randn(4, 300, 7)  # equal splits: one row is a whole message
    want = stock(tensor, [1] * 4, [1] * 4)

    def sent(output, input, *splits):
        before = nimble_moe.metrics()["nimble/relayed_exchanges"]
        nimble_moe.all_to_all_single(output, input, *splits, config=config)
        assert nimble_moe.metrics()["nimble/relayed_exchanges"] == before + 1
        return output

    assert_same_bits(sent(torch.empty_like(tensor), tensor), want)
    assert_same_bits(sent(torch.empty_like(tensor), tensor, [], []), want)
    assert_same_bits(sent(torch.empty_like(tensor), tensor, torch.ones(4).long(), (1,) * 4), want)
    assert_same_bits(sent(torch.empty(tensor.numel()), tensor), want.flatten())
    strided = tensor.transpose(1, 2).contiguous().transpose(1, 2)
    assert_same_bits(sent(torch.empty_like(tensor), strided), want)
    in_place = tensor.clone()
    assert_same_bits(sent(in_place, in_place), want)
    assert_same_bits(sent(torch.empty_like(tensor).bool(), tensor > 0), want > 0)

    output = torch.empty_like(tensor)
    work = nimble_moe.all_to_all_single(output, tensor, async_op=True, config=config)
    assert isinstance(work, dist.Work)
    assert_same_bits(work.get_future().wait()[0], want)

    pair = dist.new_group([0, 1])
    if rank > 1:
        with pytest.warns(UserWarning, match="does not belong"):
            assert nimble_moe.all_to_all_single(output, tensor, group=pair) is None

    leaf = tensor.clone().requires_grad_()
    cubes = nimble_moe.all_to_all(leaf, config=config).pow(3).sum()
    (slope,) = torch.autograd.grad(cubes, leaf, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), leaf)[0], 6 * tensor)


def test_unusual_arguments():
    run_ranks(4, unusual_arguments)


def send(traffic, config):
    """Run one all-to-all, and return whether it gathered counts and whether it relayed."""
    rank, before = dist.get_rank(), nimble_moe.metrics()
    sent, received = traffic[rank].tolist(), traffic[:, rank].tolist()
    tensor = torch.randn(sum(sent), 16)
    output = nimble_moe.all_to_all(tensor, received, sent, config=config)
    assert_same_bits(output, stock(tensor, received, sent))
    after = nimble_moe.metrics()
    return tuple(
        after[key] - before[key] for key in ("nimble/count_gathers", "nimble/relayed_exchanges")
    )


def balanced_then_skewed(debug, rows=30):
    topology = topology_file(2, 2, nvlink=2400, nic=900)
    config = Config(topology=topology, min_bytes=0, debug=debug, guard=False)
    balanced = [send(uniform(4, rows), config) for _ in range(200 if rows < 100 else 45)]
    return balanced, [send(one_pair(4, 0, 3, 2000), config) for _ in range(110 * (rows < 100))]


def test_a_balanced_group_stops_gathering_until_a_recheck_finds_skew():
    balanced, skewed = run_ranks(4, balanced_then_skewed, False)[0]
    assert (
        sum(gathered for gathered, _ in balanced)
        == gather_backoff.DIRECT_CALLS_BEFORE_PAUSE + gather_backoff.RECHECK_CALLS
    )
    assert not any(relayed for _, relayed in balanced)
    found = skewed.index((1, 1))
    assert 0 < found <= gather_backoff.MAX_PAUSE_CALLS
    assert set(skewed[found:]) == {(1, 1)}


def tiny_calls():
    """A rank whose arguments miss the shortcut for tiny calls still matches the other ranks."""
    config, rank = Config(topology=topology_file(2, 2, nvlink=24e6, nic=9e6)), dist.get_rank()
    for step in range(gather_backoff.DIRECT_CALLS_BEFORE_PAUSE + 12):
        tensor, splits = torch.randn(3, 8).T, [None, [2] * 4, np.full(4, 2)][(rank + step) % 3]
        tensor = tensor if rank == step % 4 else tensor.contiguous()
        want = stock(tensor.contiguous(), [2] * 4, [2] * 4)
        output = tensor if rank == 1 and tensor.is_contiguous() else torch.empty(8, 3)
        nimble_moe.all_to_all_single(output, tensor, splits, splits, config=config)
        assert_same_bits(output, want)
    with pytest.raises(nimble_moe.NimbleError, match="add up to 4"):
        nimble_moe.all_to_all_single(want, want.clone(), None, [1] * 4, config=config)
    return [nimble_moe.metrics()[f"nimble/{key}"] for key in ("count_gathers", "bytes_sent")]


def test_tiny_calls_become_the_stock_call():
    assert (
        run_ranks(4, tiny_calls)
        == [
            [
                gather_backoff.DIRECT_CALLS_BEFORE_PAUSE,
                (gather_backoff.DIRECT_CALLS_BEFORE_PAUSE + 12) * 72,
            ]
        ]
        * 4
    )


def test_long_exchanges_keep_gathering():
    balanced, _ = run_ranks(4, balanced_then_skewed, False, 30_000)[0]
    assert set(balanced) == {(1, 0)}


def test_debug_checks_every_call():
    balanced, skewed = run_ranks(4, balanced_then_skewed, True)[0]
    assert (set(balanced), set(skewed)) == ({(1, 0)}, {(1, 1)})


def send_with_relay_memory(cap):
    config = Config(topology=topology_file(2, 2), min_bytes=0, relay_memory=cap)
    _, relayed = send(one_pair(4, 0, 3, 4000), config)
    return relayed, nimble_moe.metrics()["nimble/peak_buffer_bytes"]


@pytest.mark.parametrize(("cap", "relays"), [(4096, 1), (10, 0)])
def test_the_arena_stays_within_relay_memory(cap, relays):
    results = run_ranks(4, send_with_relay_memory, cap)
    assert all(relayed == relays and peak <= cap for relayed, peak in results)


def install_and_send():
    original = dist.all_to_all_single
    tensor, rank = torch.randn(400 * (dist.get_rank() == 0), 8), dist.get_rank()
    splits = [400 * (rank == 1), 0, 0, 0], [0, len(tensor), 0, 0]
    want = stock(tensor, *splits)
    nimble_moe.install()
    nimble_moe.install()
    output = torch.empty_like(want)
    dist.all_to_all_single(
        output, tensor, output_split_sizes=splits[0], input_split_sizes=splits[1]
    )
    assert_same_bits(output, want)
    nimble_moe.uninstall()
    assert dist.all_to_all_single is original
    nimble_moe.uninstall()
    return nimble_moe.metrics()["nimble/relayed_exchanges"]


def test_install_and_uninstall(tmp_path):
    env = {"NIMBLE_TOPOLOGY": topology_file(1, 4, folder=tmp_path), "NIMBLE_MIN_BYTES": "0"}
    assert run_ranks(4, install_and_send, env=env) == [1] * 4


def test_without_a_topology_nothing_is_relayed():
    assert run_ranks(4, install_and_send, env={"NIMBLE_MIN_BYTES": "0"}) == [0] * 4


def use_and_destroy_a_group():
    group = dist.new_group([0, 1])
    nimble_moe.all_to_all(torch.ones(2), group=group)
    dispatcher, alive = nimble_moe.Dispatcher(2, group), weakref.ref(group)
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert alive() is None
    with pytest.raises(nimble_moe.NimbleError, match="destroyed"):
        dispatcher.dispatch(torch.ones(1, 1), torch.zeros(1, 1).long(), torch.ones(1, 1))


def test_a_destroyed_group_is_freed():
    run_ranks(2, use_and_destroy_a_group)
