"""The simulator's counts of collectives, launches and passes over memory, against running code."""

from collections import Counter
from importlib.util import find_spec
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from nimble_moe import Config, Dispatcher, Topology
from nimble_moe.dispatch.handle import DispatchHandle
from nimble_moe.group.registry import transport_for
from nimble_moe.planning.costs import CPU_COSTS
from nimble_moe.planning.route_names import ONE_HOP, RAILS, SOURCE_RAIL, WINDOWS
from nimble_moe.planning.routing_counts import token_traffic
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.planning.work import route_work, stock_work
from nimble_moe.workloads.routing import balanced
from tests.dispatch.test_routes import pinned
from tests.support.ranks import run_ranks, topology_file

HIDDEN, CHUNKS = 12, [1, 2, 5]
EVEN, RAGGED = [256] * 4, [1000, 40] * 2
ROUTES = {ONE_HOP: EVEN, SOURCE_RAIL: EVEN, RAILS: RAGGED, WINDOWS: RAGGED}  # of one to four hops


def count_on_each_route(topology):
    """Count collectives and fences, launches, and rows read or written, in both directions."""
    found, transport, counted = {}, transport_for(None), Counter()
    issue_rounds = DispatchHandle._issue_rounds

    def rounds(handle, rows, launch, *more):
        def counting(step):
            launch(step)
            slots = handle.row_map.slots[step.first_item :][: step.items, :-1]
            counted.update(launches=1, touched=step.items + int((slots >= 0).sum()))

        counted.update(launches=2 * (rows.windows is not None and rows.windows.stamps is not None))
        return issue_rounds(handle, rows, counting, *more)

    def count(call, *arguments):
        counted.clear()
        with patch.object(transport, "post", wraps=transport.post) as post:
            result = call(*arguments)
        return result, (post.call_count, counted["launches"], counted["touched"])

    for (route, tokens), chunks in product(ROUTES.items(), CHUNKS):
        ids = torch.from_numpy(balanced(0, tokens, 8, 4).expert_ids[dist.get_rank()])
        with (
            pinned(route, chunks) as settings,
            patch.object(DispatchHandle, "_issue_rounds", rounds),
        ):
            config = Config(topology=topology, min_bytes=len(found), **settings)  # a new group
            dispatcher = Dispatcher(8, config=config)
            inputs = torch.ones(len(ids), HIDDEN), ids, torch.ones(ids.shape)
            routed, in_dispatch = count(dispatcher.dispatch, *inputs)
            found[route, chunks] = in_dispatch, count(dispatcher.combine, routed.tokens, routed)[1]
    return found


def test_each_route_runs_the_operations_that_the_simulator_counts():
    topology = topology_file(2, 2)
    found = run_ranks(4, count_on_each_route, topology)
    planner = TokenPlanner(Topology.load(topology), None, Config(), CPU_COSTS)
    for hops, (route, tokens) in enumerate(ROUTES.items(), 1):
        routing = balanced(0, tokens, 8, 4)
        traffic = token_traffic(planner, routing, 4 * HIDDEN)
        ends, is_spread = (np.array(tokens), routing.copies().sum(0)), tokens is RAGGED
        for chunks, trip in zip(CHUNKS, route_work(traffic, route, CHUNKS, *ends), strict=True):
            for direction, work in enumerate(trip):
                collectives, launches, touched = np.transpose(
                    [r[route, chunks][direction] for r in found]
                )
                assert len(work.sent) == hops
                # A dispatch also has the count gather.
                assert collectives.max() == work.collectives + work.fences + (direction == 0)
                # When rows are spread, no rank need have work in every step.
                assert 0 <= work.launches - launches.max() <= is_spread
                # The simulator cuts other blocks of tokens, so it spreads slightly other rows.
                assert touched == pytest.approx(work.touched, rel=0.02 * is_spread)


class RowOperations(TorchDispatchMode):
    """Counts collectives, and the operations that move rows. Fused kernels need no zero fill."""

    def __init__(self):
        super().__init__()
        self.collectives = self.launches = self.touched = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.name()
        moves = not (op.is_view or "empty" in name or "zeros" in name)
        if name.startswith("c10d"):
            self.collectives += 1
        elif getattr(result, "shape", ())[1:] == (HIDDEN,) and moves:
            inputs = args[0] if name == "aten::cat" else [args[-1 if "scatter" in name else 0]]
            self.launches += 1
            self.touched += sum(map(len, inputs)) + len(result)
        return result


def on_megatron():
    """Count the same for Megatron's dispatcher, with one and with three experts on a rank."""
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    from megatron_on_cpu import pretend_cpu_is_cuda
    from megatron_train import small_config

    pretend_cpu_is_cuda()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    found, rank = {}, dist.get_rank()
    for local in (1, 3):
        ids = torch.from_numpy(balanced(0, [40, 24], 2 * local, 2).expert_ids[rank])
        chosen = torch.zeros(len(ids), 2 * local, dtype=torch.bool).scatter_(1, ids, True)
        tokens = torch.ones(len(ids), HIDDEN)
        stock = MoEAlltoAllTokenDispatcher(
            local,
            list(range(rank * local, (rank + 1) * local)),
            small_config(num_moe_experts=2 * local, moe_router_topk=2),
            ProcessGroupCollection.use_mpu_process_groups(),
        )
        with RowOperations() as in_dispatch:
            sent = stock.token_dispatch(*stock.dispatch_preprocess(tokens, chosen, chosen.float()))
            rows = stock.dispatch_postprocess(*sent)[0]
        with RowOperations() as in_combine:
            stock.combine_postprocess(stock.token_combine(stock.combine_preprocess(rows)))
        found[2 * local] = [
            (direction.collectives, direction.launches, direction.touched)
            for direction in (in_dispatch, in_combine)
        ]
    return found


@pytest.mark.skipif(not find_spec("megatron"), reason="needs Megatron")
def test_megatron_runs_the_operations_that_the_simulator_counts_for_stock():
    for rank, found in enumerate(run_ranks(2, on_megatron)):
        for experts, counted in found.items():
            rows = balanced(0, [40, 24], experts, 2).copies()
            in_dispatch, in_combine = stock_work(rows, np.array([40, 24]), experts, 4 * HIDDEN)
            assert counted == [
                (
                    in_dispatch.collectives + 1,
                    in_dispatch.launches,
                    in_dispatch.touched[rank],
                ),  # and the gather
                (in_combine.collectives, in_combine.launches, in_combine.touched[rank]),
            ]
