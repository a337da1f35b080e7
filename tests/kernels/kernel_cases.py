"""Each kernel against its torch reference, on any device.

Each case takes the implementation under test and a device. The tests run the cases with numba and
through Triton's interpreter, and `make gpu-check` runs them on a GPU.
"""

import numpy as np
import torch

from nimble_kernels import TORCH, TRITON
from nimble_kernels.copy_segments import ALIGNMENTS, BYTE_SEGMENT, ByteSegments
from nimble_kernels.fp8 import FP8_DTYPES, fp8_row_bytes, quantise
from nimble_kernels.reduce_rows import SUM_DTYPES, accumulator_dtype
from nimble_kernels.row_map import ItemRange, PassTensors, RowMap, wire_format
from nimble_moe import Config, Topology
from nimble_moe.dispatch.counts import TokenCounter
from nimble_moe.dispatch.schedule import build_schedule
from nimble_moe.dispatch.schedule_tables import ScheduleSpec
from nimble_moe.group.metadata_exchange import HEADER_LENGTH
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.route_names import DESTINATION_RAIL, ONE_HOP, RAILS, ROUTES
from nimble_moe.planning.token_blocks import BlockCounts, chunk_edges
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.planning.token_split import split
from tests.support.ranks import assert_same_bits

HIDDEN_AND_TOP_K = ((1, 1), (7, 3), (128, 8), (1030, 1), (2200, 3))
TAG = 2**31 - 2


def assert_same_numbers(tested, got, want):
    """Compare bit for bit, except for the payload of a NaN and the interpreter's bf16."""
    interpreted = tested is TRITON and not got.is_cuda
    if got.dtype == torch.bfloat16 and interpreted:  # the interpreter truncates to bf16
        torch.testing.assert_close(got, want, rtol=2**-7, atol=1e-37, equal_nan=True)
    elif got.is_floating_point() and got.element_size() > 1:  # a NaN's payload may differ
        assert torch.equal(got.isnan(), want.isnan())
        assert_same_bits(got.masked_fill(got.isnan(), 0), want.masked_fill(got.isnan(), 0))
    else:
        assert_same_bits(got, want)


def check_in_place(tested, name, tensors, *rest):
    """Check that a kernel changes `tensors`, and in the same way as its reference."""
    got, want = ([tensor.clone() for tensor in tensors] for _ in range(2))
    getattr(tested, name)(*got, *rest)
    getattr(TORCH, name)(*want, *rest)
    for a, b in zip(got, want, strict=True):
        assert_same_numbers(tested, a, b)
    pairs = zip(got, tensors, strict=True)
    assert any(not torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def copy_segments(tested, device):
    """Two steps of copies at each alignment, from empty ones to several tiles."""
    rng, span = np.random.default_rng(0), 20_000 * 16
    for alignment in ALIGNMENTS:
        buffers = [torch.randint(256, (2 * span,), dtype=torch.uint8, device=device) for _ in "abc"]
        lengths = np.array([1, 0, 3, 512, 513, 1700, 8, 1]) * alignment
        writes = span + lengths.cumsum() - lengths
        table = []
        for i, length in enumerate(lengths):
            from_source, read = rng.integers(2), rng.integers(99) * alignment
            table.append((i % 2, from_source, read, rng.integers(2), writes[i], length))
        for step in range(2):
            segments = ByteSegments(np.array(table, BYTE_SEGMENT), 2, device)
            check_in_place(tested, "copy_segments", buffers, segments, step)


def token_planner(mode, blocks, topology="paper:3"):
    planner = TokenPlanner(Topology.load(topology), None, Config(mode), GPU_COSTS)
    planner.blocks = blocks  # fewer than usual, because the interpreter is slow
    return planner


def counts(tested, device):
    """count_routes, and pack_counts on its result."""
    for tokens, top_k, experts, mode in (
        (0, 2, 12, "dedup"),
        (1, 1, 12, "dedup"),
        (200, 3, 24, "exact"),
        (70, 8, 48, "dedup"),
        (9, 22, 12, "dedup"),
    ):
        counter = TokenCounter(token_planner(mode, 2), 5, experts, device)
        ids, results = torch.randint(-1, experts, (tokens, top_k), device=device), []
        on_own_node = ids // (experts // 3) == 1
        # A place is set only where the choice joins a list of that level.
        joins = torch.stack([ids >= 0, ids >= 0, (ids >= 0) & ~on_own_node])
        for kernels in (tested, TORCH):
            packed, places, before = counter.count(kernels, ids, list(range(HEADER_LENGTH)), False)
            with_bad_ids = counter.count(kernels, 3 * ids, [7] * HEADER_LENGTH, True)[0]
            results.append((packed, places[joins], before, with_bad_ids))
        for got, want in zip(*results, strict=True):
            assert_same_bits(got, want)


def lending(tested, device):
    """mark_tokens and reassign_choices."""
    for tokens, top_k, experts, words in (
        (0, 2, 4, 1),
        (1, 1, 4, 2),
        (70, 3, 36, 3),
        (70, 8, 8, 2),
    ):
        ids = torch.randint(-1, experts, (tokens, top_k), device=device)
        with_bad_ids = 2 * ids
        want = TORCH.mark_tokens(with_bad_ids, experts, words)
        assert_same_bits(tested.mark_tokens(with_bad_ids, experts, words), want)
        ranges = [[0, 0, tokens // 3, 5], [0, tokens // 3, tokens, 8], [3, 1, tokens // 2, 2]]
        arguments = ids, torch.tensor(ranges, dtype=torch.int32, device=device), 2, 1
        want = TORCH.reassign_choices(*arguments)
        assert_same_bits(tested.reassign_choices(*arguments), want)
        assert torch.equal(want < 0, ids < 0) and torch.isin(want[ids == 0], ids.new([5, 8])).all()


def dispatch_in_one_process(kernels, device, mode, route, ids):
    """Run a forward dispatch for all ranks of 2 x 2 GPUs, with plain copies for the collectives.

    Returns each rank's slots, order, expert rows and expert weights.
    """
    planner = token_planner(mode, 4, "testbed-dragonfly:2")
    ranks, top_k = range(4), ids[0].shape[1]
    counters = [TokenCounter(planner, rank, 8, device) for rank in ranks]
    counted = [
        each.count(TORCH, ids[r], [0] * HEADER_LENGTH, True) for r, each in enumerate(counters)
    ]
    records = torch.stack([packed for packed, _, _ in counted]).cpu().numpy()
    summary, choices = np.hsplit(records[:, HEADER_LENGTH + 2 :], [15, 23])[:2]
    at = counters[0]._layouts[True].list_starts
    known = BlockCounts(records.ravel(), at, summary.reshape(4, 3, 5).copy(), 4)
    edges, shares = chunk_edges(4, 4, 3), planner.rail_pair_shares()[0]
    wire, states = wire_format(6, top_k if mode == "dedup" else 1, 4, True), []
    for rank in ranks:
        received = choices[:, 2 * rank : 2 * rank + 2].T  # [local expert, source]
        first_rows = (received.cumsum().reshape(2, 4) - received).T.ravel().astype(np.int32)
        pieces = split(planner.rails, known, edges, ROUTES.index(route), shares, 0.0, rank)
        share = ScheduleSpec(rank, len(ids[rank]), edges[rank], 5, 1000 * (rank % 2))
        schedule, table = build_schedule(pieces, known, planner.rails, first_rows, share)
        table = torch.from_numpy(table).to(device)
        links = counters[rank].make_slot_inputs(
            ids[rank], *counted[rank][1:], table, route == RAILS
        )
        weights = torch.arange(ids[rank].numel(), device=device).view_as(ids[rank]) + rank / 4
        tokens, count = weights[:, :1].repeat(1, 3).half(), int(received.sum())
        arena = table.new_zeros(schedule.arena_rows + 1, wire.row_bytes, dtype=torch.uint8)
        rows = PassTensors(
            tokens, arena, tokens.new_zeros(count, 3), wire, weights, weights.new_zeros(count)
        )
        row_map = RowMap(
            table.new_zeros(schedule.items, top_k + 1), torch.zeros_like(weights).int()
        )
        states.append((schedule, rows, row_map, kernels.scatter_rows(rows, row_map, links, False)))
    # A round overlaps one step, so it may run before or after that step. The reference tries one
    # order, and the kernels under test try the other.
    for step in range(11):
        for schedule, _, _, launch in states:
            if schedule.steps[step].items:
                launch(schedule.steps[step])
        for a, b in np.ndindex(4, 4) if step < 10 and step % 2 == (kernels is TORCH) else ():
            out, into = states[a][0].sends[step // 2], states[b][0].receives[step // 2]
            message = states[a][1].arena[out.start : out.end].split(out.splits)[b]
            states[b][1].arena[into.start : into.end].split(into.splits)[a].copy_(message)
    return [(*row_map, rows.expert_rows, rows.expert_weights) for _, rows, row_map, _ in states]


def fill_slots(tested, device):
    """The slots of tokens, and of rows that are relayed, fanned out and delivered."""
    for mode, route, top_k in (
        ("dedup", RAILS, 5),
        ("dedup", ONE_HOP, 3),
        ("dedup", DESTINATION_RAIL, 1),
        ("exact", RAILS, 3),
    ):
        ids = [torch.randint(-1, 8, (count, top_k), device=device) for count in (9, 1, 0, 4)]
        got, want = (
            dispatch_in_one_process(each, device, mode, route, ids) for each in (tested, TORCH)
        )
        assert sum(len(rows) for _, _, rows, _ in want) == sum((each >= 0).sum() for each in ids)
        for a, b in zip(got, want, strict=True):
            for pair in zip(a, b, strict=True):
                assert_same_bits(*pair)


def random_row_map(top_k, choices, device):
    """Three tokens and four arena rows, with slots of every kind. No two write the same row."""
    slots = (torch.randperm(7 * top_k).view(7, top_k) + 4) * 4 + torch.randint(4, (7, top_k))
    repeats = (torch.rand(7, top_k) < 0.2) & (choices > 1)
    slots = torch.where(repeats, -2 - (slots >> 2), slots)
    slots[torch.rand(7, top_k) < 0.2] = -1
    slots[3:, choices:] = -1
    own = torch.cat([-1 - torch.randperm(3), torch.randperm(4)])
    tables = torch.cat([slots, own[:, None]], dim=1), torch.rand(3, top_k).argsort(1)
    return RowMap(*(each.int().to(device) for each in tables))


def random_rows(count, hidden, dtype, device):
    """Numbers of many sizes, with a few that are not finite."""
    rows = torch.randn(count, hidden) * 10 ** torch.randint(-3, 3, (count, 1)).float()
    for value in (torch.nan, torch.inf, -torch.inf, 0.0, -0.0):
        rows[torch.rand(count, hidden) < 0.002] = value
    return rows.to(dtype).to(device)


def shapes(dtypes):
    return [(dtype, *shape) for dtype in dtypes for shape in HIDDEN_AND_TOP_K]


def check_pass(tested, name, dtype, shape, device, fp8=False, scaled=False):
    """Check one launch of a row kernel, with no weights, K weights and one weight in each row."""
    (hidden, top_k), count = shape, 4 + 7 * shape[1]
    for weight_dtype, choices in ((None, top_k), (torch.float32, top_k), (torch.bfloat16, 1)):
        tokens, arena_rows, expert_rows = (
            random_rows(n, hidden, dtype, device) for n in (3, count, count)
        )
        if fp8:
            tokens[0, 0], tokens[1, -1] = torch.finfo(dtype).max, torch.finfo(dtype).tiny
        payload = quantise(arena_rows.abs()) if fp8 else arena_rows.view(torch.uint8)
        wire = wire_format(payload.shape[1], choices, getattr(weight_dtype, "itemsize", 0), False)
        arena = torch.randint(256, (count, wire.row_bytes), dtype=torch.uint8, device=device)
        arena[:, : payload.shape[1]] = payload
        arena[:, hidden + -(-hidden // 128) if fp8 else wire.routes_offset : wire.routes_offset] = 0
        # In the variant with fp32 weights, some arena rows carry the tag of a different pass.
        has_wrong_tag = torch.rand(count, device=device) < 0.1 * (
            weight_dtype is torch.float32 and not fp8
        )
        arena.view(torch.int32)[:, wire.routes_offset // 4] = TAG + has_wrong_tag
        tensors = [tokens, arena, expert_rows]
        if weight_dtype:
            tensors += [
                torch.rand(*n, device=device).to(weight_dtype) for n in ((3, top_k), (count,))
            ]
        scales = torch.rand(count, device=device).to(accumulator_dtype(dtype)) if scaled else None
        rest = (scales,) if name == "reduce_rows" else (None, fp8)
        row_map, results = random_row_map(top_k, choices, device), []
        for kernels in (tested, TORCH):
            copies = [each.clone() for each in tensors]
            pass_tensors = PassTensors(*copies[:3], wire, *copies[3:], tag=TAG)
            launch = getattr(kernels, name)(pass_tensors, row_map, *rest)
            launch(ItemRange(0, 7, 0, 0))
            numbers, rest_of_row = copies.pop(1).tensor_split([payload.shape[1]], dim=1)
            results.append(
                [*copies, numbers if fp8 else numbers.contiguous().view(dtype), rest_of_row]
            )
        for got, want in zip(*results, strict=True):
            assert_same_numbers(tested, got, want)
        new_tokens, new_expert_rows = results[0][:2]
        changed = (new_tokens, tokens) if name == "reduce_rows" else (new_expert_rows, expert_rows)
        assert top_k == 1 or not torch.equal(*(each.view(torch.uint8) for each in changed))


def scatter_rows(tested, device):
    """Plain copies, of rows that move as int32 and as int8."""
    for dtype, *shape in shapes((torch.bfloat16, torch.float8_e4m3fn, torch.float64)):
        check_pass(tested, "scatter_rows", dtype, shape, device)


def scatter_rows_as_fp8(tested, device):
    """Copies that quantise tokens and restore them for the experts."""
    for dtype, *shape in shapes(FP8_DTYPES):
        check_pass(tested, "scatter_rows", dtype, shape, device, fp8=True)


def reduce_rows(tested, device):
    """Sums with and without scales."""
    # The interpreter rounds bf16 its own way, and the errors of partial sums would add up.
    interpreted = tested is TRITON and device.type == "cpu"
    for dtype, *shape in shapes(SUM_DTYPES[interpreted:]):
        for scaled in (False, True):
            check_pass(tested, "reduce_rows", dtype, shape, device, scaled=scaled)


def weight_grads(tested, device):
    """The dot products may differ by rounding, and the rows' gradients may not."""
    for dtype, hidden, _ in shapes(SUM_DTYPES):
        got, rows = (torch.randn(5, hidden, device=device).to(dtype) for _ in range(2))
        want, weights = got.clone(), torch.rand(5, device=device).to(accumulator_dtype(dtype))
        dots = tested.weight_grads(got, rows, weights), TORCH.weight_grads(want, rows, weights)
        torch.testing.assert_close(*dots, rtol=1e-4, atol=1e-4)
        assert_same_numbers(tested, got, want)


def offsets_past_32_bits(tested, device):
    """Copy one row to the end of a 9 GB arena and back. Untouched CPU memory costs nothing."""
    hidden, far = 4096, 1_100_000
    arena = torch.empty(far + 1, hidden + 8, dtype=torch.float16, device=device)
    token = torch.randint(-8, 8, (1, hidden), device=device).half()
    slots, back = torch.tensor([[4 * far, -1]], device=device).int(), torch.zeros_like(token)
    row_map, step = RowMap(slots, slots.new_zeros(1, 1)), ItemRange(0, 1, 0, 0)
    rows = PassTensors(token, arena.view(torch.uint8), back, wire_format(2 * hidden, 1, 0, False))
    tested.scatter_rows(rows, row_map, None, False)(step)
    tested.reduce_rows(rows._replace(tokens=back), row_map, None)(step)
    assert torch.equal(arena[far:, :hidden], token) and torch.equal(back, token)

    flat, target = arena.view(torch.uint8).view(-1), back.zero_().view(torch.uint8).view(-1)
    segment = np.array([(0, 0, far * arena.stride(0) * 2, 1, 0, hidden * 2)], BYTE_SEGMENT)
    tested.copy_segments(flat, flat, target, ByteSegments(segment, 1, device), 0)
    assert torch.equal(back, token)

    wire = wire_format(fp8_row_bytes(hidden), 1, 0, False)
    arena = flat[: (far + 1) * wire.row_bytes].view(far + 1, -1)
    tested.scatter_rows(PassTensors(token, arena, back, wire), row_map, None, True)(step)
    assert torch.equal(arena[far:, : wire.payload], quantise(token))


CASES = (
    copy_segments,
    counts,
    fill_slots,
    scatter_rows,
    scatter_rows_as_fp8,
    reduce_rows,
    weight_grads,
    lending,
    offsets_past_32_bits,
)


def run_case(case, device, tested=TRITON):
    """Run one of `CASES` with a fixed seed."""
    torch.manual_seed(0)
    case(tested, torch.device(device))
