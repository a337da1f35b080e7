"""What a dispatch costs the host, beside Megatron's stock dispatcher on the same routing.

    python examples/host_cost.py

The testbed's slow links hide this time, and real ones do not. One process plays one rank with
DeepSeek-V3's shapes, and is told the others' counts. The two dispatchers take turns.

What a GPU would do is left out. Ours runs its Triton launchers, but not their kernels. Stock gets
the full counts but only a few tokens of its own, since its host time does not depend on them.
Neither pays for a real launch or collective, so those are counted.
"""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import triton
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import token_dispatcher
from nimble_moe.exchange.lists import Sorter
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import nimble_moe
from megatron_on_cpu import pretend_cpu_is_cuda
from megatron_train import small_config
from nimble_kernels import HOST, TRITON
from nimble_moe.exchange import channel, transport
from nimble_moe.planning.pipeline import GPU_COSTS
from nimble_moe.workloads.routing import Routing, skewed, zipf

TOKENS, HIDDEN, TOP_K, RANK = 4096, 7168, 8, 1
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

    def time(self, step: Step, rows_leave: int) -> tuple[float, float]:
        """In all, and from the count gather to the collective in which the first rows leave."""
        self.marks, self._stopped, began = [], 0.0, time.perf_counter()
        step()
        return time.perf_counter() - began - self._stopped, self.marks[rows_leave] - self.marks[0]


@contextmanager
def patched(*changes: tuple[object, str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield


class Ours:
    ROWS_LEAVE = 3  # after the counts, the manifests and the weights

    def __init__(self, meter: Meter, ranks: int, experts: int) -> None:
        self.meter, self.counts, cpu = meter, np.zeros((ranks, 0)), torch.device("cpu")
        with self.without_a_device():
            config = nimble_moe.Config(topology="paper" if ranks == 8 else "h100")
            self.dispatcher = nimble_moe.Dispatcher(experts, config=config)
        fabric = self.dispatcher._channel.scheduler(cpu).fabric
        self.sorters = [Sorter.of(fabric, rank, experts, True, cpu) for rank in range(ranks)]

    def without_a_device(self) -> object:
        one, select, fill = torch.zeros(1, dtype=torch.int32), torch.index_select, Tensor.new_full

        def gather(flat: Tensor, own: Tensor, group: object) -> None:
            records = flat.numpy().reshape(len(self.counts), -1)
            header = records.shape[1] - self.counts.shape[1]
            records[:, :header], records[:, header:] = own.numpy()[:header], self.counts

        # These two would do much work here. They do it on one number instead.
        def new_full(like: Tensor, shape: tuple, value: int) -> Tensor:
            fill(one, (1,), value)
            return like.new_empty(shape)

        def index_select(rows: Tensor, dim: int, index: Tensor, out: object = None) -> Tensor:
            select(one, dim, one)
            return rows.new_empty(index.shape)

        return patched(
            (transport, "_all_gather", partial(self.meter.collective, gather)),
            (transport, "stock_all_to_all_single", partial(self.meter.collective, lambda *_: None)),
            (triton.JITFunction, "run", lambda *_, **__: self.meter.counts.update(["launches"])),
            (Tensor, "new_full", new_full),
            (Tensor, "index_select", index_select),
            (torch, "index_select", index_select),
            (channel, "choose_kernels", lambda *_: TRITON),
            (channel, "CPU_COSTS", GPU_COSTS),
        )

    def prepare(self, routing: Routing) -> Step:
        ids = [torch.from_numpy(each) for each in routing.expert_ids]
        pairs = zip(self.sorters, ids, strict=True)
        records = [each.record(HOST.count_routes(i, each.lists, each.blocks)) for each, i in pairs]
        self.counts = torch.stack(records).numpy()
        tokens = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16)
        return partial(self.dispatcher.dispatch, tokens, ids[RANK], torch.rand(TOKENS, TOP_K))


class Stock:
    ROWS_LEAVE = 1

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

        gather = partial(self.meter.collective, lambda *_, **__: self.counts)
        return patched(
            (token_dispatcher, "gather_from_sequence_parallel_region", gather),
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


def measure(ranks: int, experts: int, steps: int) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=ranks)
    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=ranks, create_gloo_process_groups=False
    )
    meter = Meter()
    entrants = {"stock": Stock(meter, ranks, experts), "nimble-moe": Ours(meter, ranks, experts)}
    seconds, counts = {name: [] for name in entrants}, {}
    for seed in range(4):
        routing = skewed(seed, [TOKENS] * ranks, zipf(seed, experts, 0.5), TOP_K)
        calls = {name: entrant.prepare(routing) for name, entrant in entrants.items()}
        for step in range(1 + steps):
            for name, entrant in entrants.items():
                with entrant.without_a_device():
                    if step:
                        seconds[name].append(meter.time(calls[name], entrant.ROWS_LEAVE))
                        continue
                    with meter:
                        meter.counts = counts[name] = Counter()
                        calls[name]()
                    meter.counts = Counter()
    for name in entrants:
        (whole, ahead), (stock, _) = (np.median(seconds[n], axis=0) for n in (name, "stock"))
        figures = f"{whole * 1e3:8.2f} ms{whole / stock:7.2f}x{ahead * 1e3:16.2f} ms"
        print(
            f"{ranks:5}  {name:12}{figures}"
            f"{counts[name]['launches']:10}{counts[name]['collectives']:13}"
        )
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20, help="for each of four routings")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    pretend_cpu_is_cuda()
    torch.set_num_threads(1)
    print(f"ranks{'host':>25}   ratio  before rows leave  launches  collectives")
    for ranks in options.ranks:
        measure(ranks, options.experts, options.steps)


if __name__ == "__main__":
    main()
