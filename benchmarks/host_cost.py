"""Measures the host's time in a dispatch, for nimble-moe and for Megatron's stock dispatcher.

    python -m benchmarks.host_cost

The testbed's slow links hide this time, and real links do not. One process acts as one rank with
DeepSeek-V3's shapes, and mocks give it the other ranks' counts. Calls of the two dispatchers
alternate, on the same routing.

The work of a GPU is left out. nimble-moe runs its Triton launchers, and is charged 10 µs for each
launch that they request. Stock gets the full counts but only a few tokens, since its host time does
not depend on their number. Neither pays for the backend's side of a collective, so collectives are
counted instead. nimble-moe is timed on the cost model's route: in one chunk, in four chunks, and in
as many as the model picks. "lending" is one chunk with a spare slot, whether or not it is filled.
"""

import argparse
import ctypes
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import triton
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import nimble_moe
from megatron_on_cpu import pretend_cpu_is_cuda
from megatron_train import small_config
from nimble_kernels import HOST, TRITON
from nimble_moe.dispatch.counts import TokenCounter
from nimble_moe.dispatch.lending_counts import LendingCounter
from nimble_moe.group import context
from nimble_moe.group.metadata_exchange import HEADER_LENGTH
from nimble_moe.planning import token_planner
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.route_names import ROUTES
from nimble_moe.planning.token_planner import TokenTraffic
from nimble_moe.transport import collectives
from nimble_moe.workloads.routing import Routing, skewed, zipf

TOKENS = 4096
HIDDEN = 7168
TOP_K = 8
EXPERT_SIZE = 3 * HIDDEN * 2048
RANK = 1  # the rank that this process acts as
TRITON_LAUNCH_SECONDS = 10e-6
COUNTED = "launches", "collectives", "counts"  # "counts" are the numbers in the count gather
CPU = torch.device("cpu")

DispatchCall = Callable[[], object]


class Meter(TorchDispatchMode):
    """A clock that leaves out mocked collectives, and a counter of launches and collectives.

    Attributes:
        counts: the totals of COUNTED. torch's launches count only while this mode is entered.
        collective_times: the clock's reading at each collective since `restart`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.collective_times: list[float] = []
        self._excluded_seconds = 0.0
        self._is_in_mock = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        only_allocates = "empty" in op.name() or "lift" in op.name()
        if not (op.is_view or only_allocates or self._is_in_mock):
            self.counts["launches"] += 1
        return op(*args, **kwargs or {})

    def restart(self) -> float:
        """Begin a measurement, and return the clock's reading."""
        self.collective_times = []
        self._excluded_seconds = 0.0
        return self.now()

    def now(self) -> float:
        """Read the clock, in seconds."""
        return time.perf_counter() - self._excluded_seconds

    def collective(self, mock: Callable, *args: object, **kwargs: object) -> object:
        """Count a collective, and call its mock with the clock stopped."""
        self._is_in_mock = True
        began = time.perf_counter()
        self.counts["collectives"] += 1
        self.collective_times.append(began - self._excluded_seconds)
        result = mock(*args, **kwargs)
        self._is_in_mock = False
        self._excluded_seconds += time.perf_counter() - began
        return result

    def launch(self, *args: object, **kwargs: object) -> None:
        """Count a Triton launch, and advance the clock by its cost."""
        self.counts["launches"] += 1
        self._excluded_seconds -= TRITON_LAUNCH_SECONDS

    def count(self, dispatch: DispatchCall) -> Counter:
        """Return the totals of COUNTED in one call."""
        self.counts = counted = Counter()
        # nimble-moe hides its insides from dispatch modes, unless it sees an empty stack of them.
        with self, patch.object(torch._C, "_len_torch_dispatch_stack", int):
            dispatch()
        self.counts = Counter()
        return counted

    def time(self, dispatch: DispatchCall) -> tuple[float, float]:
        """Return one call's seconds: in total, and from the count gather to the first round."""
        began = self.restart()
        dispatch()
        return self.now() - began, self.collective_times[1] - self.collective_times[0]


@contextmanager
def patched(*changes: tuple[object, str, object]) -> Iterator[None]:
    """Apply several patches, each given as (object, attribute, new value)."""
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield


@contextmanager
def fake_job(num_ranks: int) -> Iterator[None]:
    """Make this process one rank of an expert-parallel group whose other ranks do not exist."""
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=num_ranks)
    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=num_ranks, create_gloo_process_groups=False
    )
    yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


class MockPeers:
    """Supplies the records that the other ranks would send in the count gather."""

    def __init__(
        self, planner: token_planner.TokenPlanner, num_experts: int, spare: int = 0
    ) -> None:
        ranks = range(planner.fabric.size)
        make_counter = partial(LendingCounter, spare_experts=spare) if spare else TokenCounter
        self._counters = [make_counter(planner, rank, num_experts, CPU) for rank in ranks]
        for counter in self._counters if spare else ():
            counter._resize_bitmaps(TOKENS // 32)
        # Both are keyed by whether a call gathers all counts.
        self._records: dict[bool, np.ndarray] = {}
        self._header_indices = {
            gather_all: layout.record_starts[:, None] + np.arange(HEADER_LENGTH)
            for gather_all, layout in self._counters[RANK]._layouts.items()
        }

    def count(self, routing: Routing) -> None:
        """Count every rank's tokens, and keep the records that RANK would receive."""
        for gather_all in (False, True):
            records = []
            for counter, ids in zip(self._counters, routing.expert_ids, strict=True):
                packed, _, _ = counter.count(
                    HOST, torch.from_numpy(ids), [0] * HEADER_LENGTH, gather_all
                )
                if not gather_all:
                    packed = packed.split(counter._layouts[False].send_splits)[RANK]
                records.append(packed.numpy())
            self._records[gather_all] = np.concatenate(records)

    def answer(self, received: Tensor, prefix: np.ndarray, gather_all: bool) -> None:
        """Fill a count gather's output. All ranks get the header in `prefix`, and so they agree."""
        flat = received.numpy()
        flat[:] = self._records[gather_all]
        flat[self._header_indices[gather_all]] = prefix[:HEADER_LENGTH]


class NimbleRunner:
    """Runs nimble-moe's Dispatcher in `chunks` chunks, or in as many as it picks if that is 0."""

    def __init__(
        self, meter: Meter, num_ranks: int, num_experts: int, chunks: int, spare: int = 0
    ) -> None:
        self.meter = meter
        self._chunks = chunks
        self.spare = spare
        # Each runner has another relay_memory, and so gets a group context of its own. The route
        # tuner is off, because the times of mocks say nothing about routes.
        config = nimble_moe.Config(
            topology="paper" if num_ranks == 8 else "h100",
            guard=False,
            relay_memory=(512 << 20) * (1 + 100 * chunks),
        )
        with patched((context, "CPU_COSTS", GPU_COSTS)):
            self.dispatcher = dispatcher = nimble_moe.Dispatcher(
                num_experts, config=config, spare_experts=spare, expert_size=EXPERT_SIZE
            )
            self.dispatch_context = dispatcher._dispatch_context(dispatcher._context, torch.ones(1))
        if spare:
            self.dispatch_context.counter._resize_bitmaps(TOKENS // 32)

    def mock_device(self, peers: MockPeers) -> AbstractContextManager:
        """Return a context in which the collectives and the Triton launches are mocks."""
        meter, counter = self.meter, self.dispatch_context.counter
        rank_candidates = TokenTraffic.candidates
        finished_work = SimpleNamespace(wait=bool, is_completed=lambda: True)

        def gather(received: Tensor, *args: object, **kwargs: object) -> None:
            peers.answer(received, counter._prefix, gather_all=True)

        def all_to_all(received: Tensor, *args: object) -> object:
            if received.dtype is torch.uint8:  # a round of rows
                return finished_work
            meter.counts["counts"] = len(received)
            return peers.answer(received, counter._prefix, gather_all=False)

        def candidates(traffic: TokenTraffic, routes: list[str]) -> list:
            return [rank_candidates(traffic, routes)[0]._replace(chunks=self._chunks)]

        # These builtins are the quickest functions that take the right arguments and do nothing.
        group = SimpleNamespace(send=slice, recv=slice, _start_coalescing=id)
        group._end_coalescing = partial(meter.collective, lambda device: finished_work)
        fixed_chunks = (
            (TokenTraffic, "candidates", candidates),
            (token_planner, "buffer_budget", lambda config, stock: config.relay_memory),
        )
        return patched(
            (collectives, "_all_gather", partial(meter.collective, gather)),
            (collectives, "stock_all_to_all_single", partial(meter.collective, all_to_all)),
            (collectives.Transport, "group", group),
            (collectives.Transport, "can_skip_peers", lambda *_: True),
            (triton.JITFunction, "run", meter.launch),
            (context, "choose_kernels", lambda *_: TRITON),
            *(fixed_chunks if self._chunks else ()),
        )

    def prepare(self, routing: Routing) -> DispatchCall:
        """Return a function that makes RANK's dispatch of `routing`."""
        tokens = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16)
        ids = torch.from_numpy(routing.expert_ids[RANK])
        return partial(self.dispatcher.dispatch, tokens, ids, torch.rand(TOKENS, TOP_K))

    def combine(self, routed: nimble_moe.Routed) -> Tensor:
        """Combine what a dispatch returned."""
        return self.dispatcher.combine(routed.tokens, routed)

    def __str__(self) -> str:
        if self.spare:
            return f"lending, {nimble_moe.metrics()['nimble/lending/loans']:.0f} loans"
        route, chunks = self.dispatcher._context.stats.route
        return str(token_planner.Candidate(ROUTES[route], chunks))


class StockRunner:
    """Runs Megatron's unfused all-to-all dispatcher."""

    def __init__(self, meter: Meter, num_ranks: int, num_experts: int) -> None:
        self.meter = meter
        self._num_experts = num_experts
        num_local = num_experts // num_ranks
        local_experts = list(range(RANK * num_local, (RANK + 1) * num_local))
        config = small_config(num_moe_experts=num_experts, moe_router_topk=TOP_K)
        self.dispatcher = token_dispatcher.MoEAlltoAllTokenDispatcher(
            num_local, local_experts, config, ProcessGroupCollection.use_mpu_process_groups()
        )

    def mock_device(self) -> AbstractContextManager:
        """Return a context in which the collectives are mocks."""

        def all_to_all(group: object, rows: Tensor, received: np.ndarray, sent: object) -> Tensor:
            return rows.new_empty(received.sum(), *rows.shape[1:])

        def gather(*args: object, **kwargs: object) -> Tensor:
            self.meter.counts["counts"] = len(self._all_counts)
            return self._all_counts

        collective = self.meter.collective
        return patched(
            (token_dispatcher, "gather_from_sequence_parallel_region", partial(collective, gather)),
            (token_dispatcher, "all_to_all", partial(collective, all_to_all)),
        )

    def prepare(self, routing: Routing) -> DispatchCall:
        """Return a function that dispatches a few of RANK's tokens, with `routing`'s counts."""
        stock, num_experts = self.dispatcher, self._num_experts
        counts = [np.bincount(ids.ravel(), minlength=num_experts) for ids in routing.expert_ids]
        self._all_counts = torch.from_numpy(np.concatenate(counts))
        ids = torch.from_numpy(routing.expert_ids[RANK][:TOP_K])
        routing_map = torch.zeros(len(ids), num_experts, dtype=torch.bool).scatter_(1, ids, True)
        inputs = torch.empty(len(ids), 1), routing_map, routing_map.float()
        return lambda: stock.dispatch_postprocess(
            *stock.token_dispatch(*stock.dispatch_preprocess(*inputs))
        )

    def combine(self, dispatched: tuple) -> Tensor:
        """Combine what a dispatch returned."""
        stock = self.dispatcher
        rows = stock.token_combine(stock.combine_preprocess(dispatched[0]))
        return stock.combine_postprocess(rows)

    def __str__(self) -> str:
        return "stock"


def measure(num_ranks: int, num_experts: int, steps: int) -> None:
    """Time all runners on four routings, and print a line for each. Call it in a `fake_job`."""
    meter = Meter()
    stock = StockRunner(meter, num_ranks, num_experts)
    runners = [NimbleRunner(meter, num_ranks, num_experts, chunks) for chunks in (1, 4, 0)]
    one_chunk, four_chunks, _ = runners
    runners.append(NimbleRunner(meter, num_ranks, num_experts, chunks=1, spare=1))
    peers = [MockPeers(one_chunk.dispatch_context.planner, num_experts, spare) for spare in (0, 1)]
    # Stock is timed again beside each runner, so `samples` is keyed by (runner, runner or stock).
    samples = defaultdict(list)
    counts = {}
    for seed in range(4):
        routing = skewed(seed, [TOKENS] * num_ranks, zipf(seed, num_experts, 0.5), TOP_K)
        for each in peers:
            each.count(routing)
        for runner in runners:
            calls = {timed: timed.prepare(routing) for timed in (stock, runner)}
            with stock.mock_device(), runner.mock_device(peers[runner.spare]):
                for _ in range(steps):
                    for timed, call in calls.items():
                        samples[runner, timed].append(meter.time(call))
                counts |= {timed: meter.count(call) for timed, call in calls.items()}

    medians = {pair: np.median(each, axis=0) for pair, each in samples.items()}
    ratios = {each: medians[each, each][0] / medians[each, stock][0] for each in runners}
    ratios[stock] = 1
    for runner, timed in [(one_chunk, stock)] + [(each, each) for each in runners]:
        median, to_first_round = medians[runner, timed]
        mean = np.mean(samples[runner, timed][1:], axis=0)[0]  # the first call warms up
        times = "".join(f"{each * 1e3:7.2f} ms" for each in (median, mean, to_first_round))
        numbers = "".join(f"{counts[timed][name]:12}" for name in COUNTED)
        print(f"{num_ranks:5}  {timed!s:22}{ratios[timed]:6.2f}x{times}{numbers}")
    per_chunk = (ratios[four_chunks] - ratios[one_chunk]) / 3 * medians[one_chunk, stock][0]
    print(f"{num_ranks:5}  {'each further chunk':29}{per_chunk * 1e3:7.2f} ms")


def set_up_process() -> None:
    """Make this CPU process resemble the host side of a GPU job."""
    warnings.simplefilter("ignore")
    pretend_cpu_is_cuda()
    torch.set_num_threads(1)
    # Keep freed memory, as the CUDA allocator does. Otherwise each large tensor would cost two
    # system calls.
    m_trim_threshold, m_mmap_max = -1, -4  # from glibc's malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, -1)
    libc.mallopt(m_mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[8, 64, 256], help="The group sizes to measure."
    )
    parser.add_argument("--experts", type=int, default=256, help="The experts of the whole group.")
    parser.add_argument(
        "--steps", type=int, default=80, help="The calls to time on each of four routings."
    )
    options = parser.parse_args()
    set_up_process()
    counted = "".join(f"{name:>12}" for name in COUNTED)
    print(f"ranks{'ratio':>31}{'median':>10}{'mean':>10}{'to rows':>10}{counted}")
    for num_ranks in options.ranks:
        with fake_job(num_ranks):
            measure(num_ranks, options.experts, options.steps)


if __name__ == "__main__":
    main()
