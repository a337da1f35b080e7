"""Each kernel against its torch reference, on any device.

The tests run these through Triton's interpreter, and `make gpu-check` runs them on a GPU.
"""

import numpy as np
import torch
from nimble_kernels.fill_runs import NO_INDEX, RUN
from nimble_moe.exchange.lists import Sorter

from nimble_kernels import TORCH, TRITON
from nimble_kernels.copy_segments import GRAINS, SEGMENT, Segments
from nimble_kernels.fp8 import FP8_DTYPES, fp8_row_bytes, quantise
from nimble_kernels.reduce_rows import SUM_DTYPES, accumulator
from nimble_kernels.tables import RowTree, Step
from nimble_moe import Topology
from nimble_moe.planning.fabric import Fabric
from ranks import assert_same_bits

HIDDEN_AND_TOP_K = ((1, 1), (7, 3), (128, 8), (1030, 1), (2048, 3))


def assert_same_numbers(ours, got, want):
    interpreted = ours is TRITON and not got.is_cuda
    if got.dtype == torch.bfloat16 and interpreted:  # the interpreter truncates to bf16
        torch.testing.assert_close(got, want, rtol=2**-7, atol=1e-37, equal_nan=True)
    elif got.is_floating_point() and got.element_size() > 1:  # a NaN's payload may differ
        assert torch.equal(got.isnan(), want.isnan())
        assert_same_bits(got.masked_fill(got.isnan(), 0), want.masked_fill(got.isnan(), 0))
    else:
        assert_same_bits(got, want)


def check_in_place(ours, name, tensors, *rest):
    """Both implementations leave the same in `tensors`, and they do change them."""
    got, want = ([tensor.clone() for tensor in tensors] for _ in range(2))
    getattr(ours, name)(*got, *rest)
    getattr(TORCH, name)(*want, *rest)
    for a, b in zip(got, want, strict=True):
        assert_same_numbers(ours, a, b)
    pairs = zip(got, tensors, strict=True)
    assert any(not torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def copy_segments(ours, device):
    rng, span = np.random.default_rng(0), 20_000 * 16
    for grain in GRAINS:
        buffers = [torch.randint(256, (2 * span,), dtype=torch.uint8, device=device) for _ in "abc"]
        lengths = np.array([1, 0, 3, 512, 513, 1700, 8, 1]) * grain
        writes = span + lengths.cumsum() - lengths
        table = [
            (i % 2, rng.integers(2), rng.integers(99) * grain, rng.integers(2), writes[i], length)
            for i, length in enumerate(lengths)
        ]
        for step in range(2):
            segments = Segments(np.array(table, SEGMENT), 2, device)
            check_in_place(ours, "copy_segments", buffers, segments, step)


def fill_runs(ours, device):
    table = torch.full((4000,), -1, dtype=torch.int32, device=device)
    indices = torch.randperm(900, device=device).int()
    runs = [(1, 5, 0, 1, NO_INDEX), (0, 9, 9, 1, 0), (700, 3, 1, 3, NO_INDEX), (600, 8, 3000, 0, 7)]
    check_in_place(ours, "fill_runs", [table, indices], np.array(runs, RUN))


def routes(ours, device):
    """count_routes, place_routes and link_routes, each fed by the one before."""
    fabric = Fabric(Topology.load("paper:3"))
    for tokens, top_k, experts, dedup in (
        (0, 2, 12, True),
        (1, 1, 12, True),
        (200, 3, 24, False),
        (70, 8, 48, True),
        (9, 16, 12, True),
    ):
        lists = Sorter.of(fabric, 5, experts, dedup, device).lists
        ids = torch.randint(-1, experts, (tokens, top_k), device=device)
        results = []
        for kernels in (ours, TORCH):
            counts = kernels.count_routes(ids, lists, 2)
            places = kernels.place_routes(ids, lists, counts)
            parents, choices = kernels.link_routes(ids, lists, places)
            used = (parents[: counts.sum()], choices[: (ids >= 0).sum()])
            results.append((counts, places, *used, kernels.count_routes(3 * ids, lists, 2)))
        for got, want in zip(*results, strict=True):
            assert_same_bits(got, want)


def random_tree(top_k, device):
    """Three tokens, three relayed rows and three landing rows. No slot is used twice."""
    slots = torch.randperm(9 * top_k).view(9, top_k) + 6
    slots[torch.rand(9, top_k) < 0.3] = -1
    entry, address = torch.randperm(9), torch.cat([torch.randperm(3), torch.randperm(6)])
    tree = RowTree(*(each.int().to(device) for each in (address, entry, slots)))
    return tree, Step(0, 3, 6, 9), (3, 6 + 9 * top_k, 6 + 9 * top_k)


def random_rows(count, hidden, dtype, device):
    """Numbers of many sizes, with a few that are not finite."""
    rows = torch.randn(count, hidden) * 10 ** torch.randint(-3, 3, (count, 1)).float()
    for value in (torch.nan, torch.inf, -torch.inf, 0.0, -0.0):
        rows[torch.rand(count, hidden) < 0.002] = value
    return rows.to(dtype).to(device)


def shapes(dtypes):
    return [(dtype, *shape) for dtype in dtypes for shape in HIDDEN_AND_TOP_K]


def scatter_rows(ours, device):
    for dtype, hidden, top_k in shapes((torch.bfloat16, torch.float8_e4m3fn, torch.float64)):
        tree, step, counts = random_tree(top_k, device)
        tensors = [random_rows(count, hidden, dtype, device) for count in counts]
        check_in_place(ours, "scatter_rows", tensors, tree, step)


def scatter_fp8(ours, device):
    for dtype, hidden, top_k in shapes(FP8_DTYPES):
        tree, step, counts = random_tree(top_k, device)
        tokens, wire, rows = (random_rows(count, hidden, dtype, device) for count in counts)
        tokens[0, 0], tokens[1, -1] = torch.finfo(dtype).max, torch.finfo(dtype).tiny
        arena = quantise(wire.abs())
        assert arena.shape[1] == fp8_row_bytes(hidden)
        check_in_place(ours, "scatter_fp8", [tokens, arena, rows], tree, step)


def reduce_rows(ours, device):
    for dtype, hidden, top_k in shapes(SUM_DTYPES):
        tree, step, counts = random_tree(top_k, device)
        tensors = [random_rows(count, hidden, dtype, device) for count in counts]
        for weights in (None, torch.rand(counts[2], device=device).to(accumulator(dtype))):
            check_in_place(ours, "reduce_rows", tensors, tree, step, weights)


def weight_grads(ours, device):
    for dtype, hidden, _ in shapes(SUM_DTYPES):
        got, rows = (torch.randn(5, hidden, device=device).to(dtype) for _ in range(2))
        want, weights = got.clone(), torch.rand(5, device=device).to(accumulator(dtype))
        dots = ours.weight_grads(got, rows, weights), TORCH.weight_grads(want, rows, weights)
        torch.testing.assert_close(*dots, rtol=1e-4, atol=1e-4)
        assert_same_numbers(ours, got, want)


def offsets_past_32_bits(ours, device):
    """One row, to the far end of 9 GB and back. On a CPU, memory that is not touched is free."""
    hidden, far = 4096, 1_100_000
    arena = torch.empty(far + 1, hidden, dtype=torch.float16, device=device)
    token = torch.randint(-8, 8, (1, hidden), device=device).half()
    zero = torch.zeros(1, dtype=torch.int32, device=device)
    tree, back = RowTree(zero, zero, zero[None] + far), torch.zeros_like(token)
    ours.scatter_rows(token, arena, back, tree, Step(0, 1, 1, 1))
    ours.reduce_rows(back, arena, back, tree, Step(0, 1, 1, 1), None)
    assert torch.equal(arena[far:], token) and torch.equal(back, token)

    flat, target = arena.view(torch.uint8).view(-1), back.zero_().view(torch.uint8).view(-1)
    segment = np.array([(0, 0, far * hidden * 2, 1, 0, hidden * 2)], SEGMENT)
    ours.copy_segments(flat, flat, target, Segments(segment, 1, device), 0)
    assert torch.equal(back, token)

    wire = flat[: (far + 1) * fp8_row_bytes(hidden)].view(far + 1, -1)
    ours.scatter_fp8(token, wire, back, tree, Step(0, 1, 1, 1))
    assert torch.equal(wire[far:], quantise(token))


CASES = (
    copy_segments,
    fill_runs,
    routes,
    scatter_rows,
    scatter_fp8,
    reduce_rows,
    weight_grads,
    offsets_past_32_bits,
)


def run_case(case, device, ours=TRITON):
    torch.manual_seed(0)
    case(ours, torch.device(device))
