"""What a dispatch costs the host, beside Megatron's stock dispatcher on the same routing.

    python -m benchmarks.host_cost

The testbed's slow links hide this time, and real ones do not. One process plays one rank with
DeepSeek-V3's shapes, and is told the others' counts. The two dispatchers take turns.

What a GPU would do is left out. Ours runs its Triton launchers, and is charged 10 µs for each
launch that they ask for. Stock gets the full counts but only a few tokens of its own, since its
host time does not depend on them. Neither pays for the backend's side of a collective, so those are
counted. Ours is timed on the cost model's route in one chunk, in four, and in as many as it picks.
"""

import argparse
import ctypes
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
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
from nimble_moe.group import context
from nimble_moe.group.metadata_exchange import HEADER
from nimble_moe.planning import token_planner
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.token_planner import TokenTraffic
from nimble_moe.planning.token_split import ROUTES
from nimble_moe.transport import collectives
from nimble_moe.workloads.routing import Routing, skewed, zipf

TOKENS, HIDDEN, TOP_K, RANK = 4096, 7168, 8, 1
TRITON_LAUNCH = 10e-6
COUNTED = "launches", "collectives", "counts"
CPU = torch.device("cpu")
Step = Callable[[], object]


class Meter(TorchDispatchMode):
    """Counts torch's launches while it is entered, and stops the clock for stand-ins."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self.marks, self._stopped, self._paused = Counter(), [], 0.0, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        allocates = "empty" in op.name() or "lift" in op.name()
        self.counts["launches"] += not (op.is_view or allocates or self._paused)
        return op(*args, **kwargs or {})

    def collective(self, stand_in: Callable, *args: object, **kwargs: object) -> object:
        self._paused, began = True, time.perf_counter()
        self.counts["collectives"] += 1
        self.marks.append(began - self._stopped)
        result = stand_in(*args, **kwargs)
        self._paused, self._stopped = False, self._stopped + time.perf_counter() - began
        return result

    def launch(self, *args: object, **kwargs: object) -> None:
        self.counts["launches"] += 1
        self._stopped -= TRITON_LAUNCH

    def count(self, step: Step) -> Counter:
        self.counts = counted = Counter()
        with self, patch.object(torch._C, "_len_torch_dispatch_stack", int):
            step()  # with the stack of modes taken for empty, the meter sees inside our ops
        self.counts = Counter()
        return counted

    def time(self, step: Step) -> tuple[float, float]:
        """In all, and from the count gather to the collective in which the first rows leave."""
        self.marks, self._stopped, began = [], 0.0, time.perf_counter()
        step()
        return time.perf_counter() - began - self._stopped, self.marks[1] - self.marks[0]


@contextmanager
def patched(*changes: tuple[object, str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield


class Peers:
    """The records that the other ranks would send in the count exchange."""

    def __init__(self, planner: token_planner.TokenPlanner, experts: int) -> None:
        ranks = range(planner.fabric.size)
        self._counters = [TokenCounter(planner, rank, experts, CPU) for rank in ranks]

    def count(self, routing: Routing) -> None:
        records = [], []  # of an ordinary call, and of one that gathers all counts
        for counter, ids in zip(self._counters, routing.expert_ids, strict=True):
            ours, everything = (
                counter.count(HOST, torch.from_numpy(ids), [0] * HEADER, each)[0].numpy()
                for each in (False, True)
            )
            records[0].append(np.split(ours, np.cumsum(counter._layouts[False].send_splits))[RANK])
            records[1].append(everything)
        self._records = [np.concatenate(each) for each in records]
        self._headers = [
            layout.starts[:, None] + np.arange(HEADER) for layout in self._counters[RANK]._layouts
        ]

    def answer(self, received: Tensor, header: np.ndarray, everything: bool) -> None:
        flat = received.numpy()
        flat[:] = self._records[everything]
        flat[self._headers[everything]] = header[:HEADER]


class Ours:
    def __init__(self, meter: Meter, ranks: int, experts: int, chunks: int) -> None:
        """With 0 `chunks`, the cost model and the memory budget choose."""
        self.meter, self._chunks = meter, chunks
        # The times of stand-ins say nothing of routes. Each entrant's Config gives it a channel.
        topology, memory = "paper" if ranks == 8 else "h100", (512 << 20) * (1 + 100 * chunks)
        config = nimble_moe.Config(topology=topology, guard=False, relay_memory=memory)
        with patched((context, "CPU_COSTS", GPU_COSTS)):
            self.dispatcher = nimble_moe.Dispatcher(experts, config=config)
            self.group = self.dispatcher._dispatch_context(self.dispatcher._context, torch.ones(1))

    def without_a_device(self, peers: Peers) -> object:
        meter, ranked = self.meter, TokenTraffic.candidates
        done = SimpleNamespace(wait=bool, is_completed=lambda: True)

        def gather(received: Tensor, *args: object, **kwargs: object) -> None:
            peers.answer(received, self.group.counter._header, everything=True)

        def all_to_all(received: Tensor, *args: object) -> object:
            if received.dtype is torch.uint8:
                return done
            meter.counts["counts"] = len(received)
            return peers.answer(received, self.group.counter._header, everything=False)

        def candidates(traffic: TokenTraffic, routes: list[str]) -> list:
            return [ranked(traffic, routes)[0]._replace(chunks=self._chunks)]

        batch = SimpleNamespace(send=slice, recv=slice, _start_coalescing=id)  # these do nothing
        batch._end_coalescing = partial(meter.collective, lambda device: done)
        fixed_chunks = (
            (TokenTraffic, "candidates", candidates),
            (token_planner, "buffer_budget", lambda config, stock: config.relay_memory),
        )
        return patched(
            (collectives, "_all_gather", partial(meter.collective, gather)),
            (collectives, "stock_all_to_all_single", partial(meter.collective, all_to_all)),
            (collectives.Transport, "group", batch),
            (collectives.Transport, "can_skip_peers", lambda *_: True),
            (triton.JITFunction, "run", meter.launch),
            (context, "choose_kernels", lambda *_: TRITON),
            *(fixed_chunks if self._chunks else ()),
        )

    def prepare(self, routing: Routing) -> Step:
        tokens = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16)
        ids = torch.from_numpy(routing.expert_ids[RANK])
        return partial(self.dispatcher.dispatch, tokens, ids, torch.rand(TOKENS, TOP_K))

    def __str__(self) -> str:
        route, chunks = self.dispatcher._context.accounts.stats.route
        return str(token_planner.Candidate(ROUTES[route], chunks))


class Stock:
    def __init__(self, meter: Meter, ranks: int, experts: int) -> None:
        self.meter, self.experts, local = meter, experts, experts // ranks
        config = small_config(num_moe_experts=experts, moe_router_topk=TOP_K)
        own, groups = [*range(RANK * local, (RANK + 1) * local)], ProcessGroupCollection
        self.dispatcher = token_dispatcher.MoEAlltoAllTokenDispatcher(
            local, own, config, groups.use_mpu_process_groups()
        )

    def without_a_device(self) -> object:
        def exchange(group: object, rows: Tensor, received: np.ndarray, sent: object) -> Tensor:
            return rows.new_empty(received.sum(), *rows.shape[1:])

        def gather(*args: object, **kwargs: object) -> Tensor:
            self.meter.counts["counts"] = len(self.counts)
            return self.counts

        return patched(
            (
                token_dispatcher,
                "gather_from_sequence_parallel_region",
                partial(self.meter.collective, gather),
            ),
            (token_dispatcher, "all_to_all", partial(self.meter.collective, exchange)),
        )

    def prepare(self, routing: Routing) -> Step:
        listed = [np.bincount(ids.ravel(), minlength=self.experts) for ids in routing.expert_ids]
        self.counts, stock = torch.from_numpy(np.concatenate(listed)), self.dispatcher
        ids = torch.from_numpy(routing.expert_ids[RANK][:TOP_K])
        chosen = torch.zeros(len(ids), self.experts, dtype=torch.bool).scatter_(1, ids, True)
        inputs = torch.empty(len(ids), 1), chosen, chosen.float()
        return lambda: stock.dispatch_postprocess(
            *stock.token_dispatch(*stock.dispatch_preprocess(*inputs))
        )

    def __str__(self) -> str:
        return "stock"


def measure(ranks: int, experts: int, steps: int) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=ranks)
    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=ranks, create_gloo_process_groups=False
    )
    meter = Meter()
    stock, ours = Stock(meter, ranks, experts), [Ours(meter, ranks, experts, n) for n in (1, 4, 0)]
    peers, seconds, counts = Peers(ours[0].group.planner, experts), defaultdict(list), {}
    for seed in range(4):
        routing = skewed(seed, [TOKENS] * ranks, zipf(seed, experts, 0.5), TOP_K)
        peers.count(routing)
        for entrant in ours:
            calls = {each: each.prepare(routing) for each in (stock, entrant)}
            with stock.without_a_device(), entrant.without_a_device(peers):
                for _, (each, call) in product(range(steps), calls.items()):
                    seconds[entrant, each].append(meter.time(call))
                counts |= {each: meter.count(call) for each, call in calls.items()}
    medians = {pair: np.median(each, axis=0) for pair, each in seconds.items()}
    ratios = {each: medians[each, each][0] / medians[each, stock][0] for each in ours} | {stock: 1}
    for pair in (ours[0], stock), *zip(ours, ours, strict=True):
        (whole, ahead), mean = medians[pair], np.mean(seconds[pair][1:], axis=0)[0]
        times = "".join(f"{each * 1e3:7.2f} ms" for each in (whole, mean, ahead))
        numbers = "".join(f"{counts[pair[1]][name]:12}" for name in COUNTED)
        print(f"{ranks:5}  {pair[1]!s:22}{ratios[pair[1]]:6.2f}x{times}{numbers}")
    further = (ratios[ours[1]] - ratios[ours[0]]) / 3 * medians[ours[0], stock][0]
    print(f"{ranks:5}  {'each further chunk':29}{further * 1e3:7.2f} ms")
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def keep_freed_memory() -> None:
    """As the CUDA allocator does. Otherwise each large tensor would cost two system calls."""
    trim_threshold, most_mappings = -1, -4
    for setting, value in ((trim_threshold, -1), (most_mappings, 0)):
        ctypes.CDLL(None).mallopt(setting, value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--steps", type=int, default=80, help="for each of four routings")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    pretend_cpu_is_cuda()
    torch.set_num_threads(1)
    keep_freed_memory()
    counted = "".join(f"{name:>12}" for name in COUNTED)
    print(f"ranks{'ratio':>31}{'median':>10}{'mean':>10}{'to rows':>10}{counted}")
    for ranks in options.ranks:
        measure(ranks, options.experts, options.steps)


if __name__ == "__main__":
    main()
