"""Exchanges under torch.compile, selective checkpointing and double backward."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import nimble_moe
from nimble_moe import Config, Dispatcher
from nimble_moe.dispatch.stock import StockDispatcher
from tests.support.ranks import assert_same_bits, run_ranks, topology_file


class Layer:
    """An MoE layer as in the README, followed by a plain all-to-all."""

    def __init__(self, **settings):
        self.config = Config(topology=topology_file(2, 2), min_bytes=0, **settings)
        self.dispatcher, self.handles = Dispatcher(8, config=self.config), []

    def __call__(self, tokens, router, overlap=None):
        weights, ids = (tokens @ router).softmax(1).topk(3)
        routed = self.dispatcher.dispatch(tokens.cos(), ids, weights, overlap=overlap)
        self.handles.append(weakref.ref(routed._handle))
        rows = torch.cat(
            [each.sin() for each in routed.tokens.split(routed.tokens_per_expert.tolist())]
        )
        output = self.dispatcher.start_combine(rows, routed, weighted=True).wait()
        return nimble_moe.all_to_all(output[:8].tanh(), config=self.config).exp() + output.sum()


def results(call, step=0):
    """Return the output and both gradients, for inputs that depend on the rank and the step."""
    generator, rank = torch.Generator().manual_seed(dist.get_rank() + 10 * step), dist.get_rank()
    shapes = ((8 + 50 * (rank == step % 4), 6), (6, 8))
    leaves = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    output = call(*leaves)
    return [output, *torch.autograd.grad(output.square().sum(), leaves)]


def compiled():
    layer = Layer()
    call = torch.compile(layer.__call__, backend="aot_eager")
    for step in range(3):
        torch.testing.assert_close(results(call, step), results(layer, step))
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_torch_compile_breaks_its_graph_at_each_exchange():
    assert min(run_ranks(4, compiled)) >= 3


def under_policies(folder):
    """Return how many exchanges the recomputation repeats under each checkpointing policy."""
    ops = torch.ops.nimble_moe
    exchanges = [ops.dispatch.default, ops.combine.default, ops.all_to_all.default]
    rng, layer, repeated = np.random.default_rng(0), Layer(debug=True, record=folder), {}
    policies = {
        "nothing": [],
        "everything": lambda *_, **__: True,
        "all but exchanges": lambda _, op, *args, **kwargs: op not in exchanges,
        "exchanges": exchanges,
        **{str(op): [op] for op in exchanges},
    }
    for salt in rng.integers(1, 1 << 30, 6).tolist():
        policies[salt] = lambda _, op, *a, salt=salt, **k: sum(map(ord, str(op))) * salt % 11 < 5
    gc.disable()
    for step, (name, policy) in enumerate(policies.items()):
        contexts = partial(create_selective_checkpoint_contexts, policy)
        overlap = (lambda routed: torch.ones(3).sin()) if step % 2 else None
        before = nimble_moe.metrics()["nimble/exchanges"]
        got = results(
            partial(checkpoint, layer, use_reentrant=False, context_fn=contexts, overlap=overlap),
            step,
        )
        repeated[name] = nimble_moe.metrics()["nimble/exchanges"] - before - 6
        for a, b in zip(got, results(layer, step), strict=True):
            assert_same_bits(a, b)
    del got, a, b
    gc.collect()  # torch's checkpoint contexts contain reference cycles
    assert not any(handle() for handle in layer.handles)
    return repeated


def test_selective_checkpointing_is_right_under_any_policy_and_can_keep_exchanges(tmp_path):
    repeated = run_ranks(4, under_policies, tmp_path)[0]
    assert [repeated[name] for name in ("nothing", "all but exchanges")] == [3, 3]
    assert [repeated[name] for name in ("everything", "exchanges")] == [0, 0]
    assert repeated["nimble_moe.dispatch.default"] == repeated["nimble_moe.combine.default"] == 2


class OpRecorder(TorchDispatchMode):
    """Lists the ops that reach a dispatch mode."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(str(op))
        return op(*args, **kwargs or {})


def what_a_mode_sees(observe):
    dispatcher = Dispatcher(8, config=Config(topology=topology_file(2, 2), observe=observe))
    inputs = torch.ones(4, 4), torch.ones(4, 2, dtype=torch.int32), torch.ones(4, 2)
    with OpRecorder() as recorder:
        routed = dispatcher.dispatch(*inputs)
        dispatcher.observe(*inputs[:2])
        nimble_moe.all_to_all(dispatcher.combine(routed.tokens, routed, weighted=True))
    return recorder.ops


@pytest.mark.parametrize("observe", [False, True])
def test_a_dispatch_mode_sees_one_op_for_each_exchange(observe):
    names = [f"nimble_moe.{name}.default" for name in ("dispatch", "combine", "all_to_all")]
    assert run_ranks(4, what_a_mode_sees, observe) == [names] * 4


def second_order(mode):
    config = Config(mode, topology_file(2, 2), min_bytes=0)
    generator, found = torch.Generator().manual_seed(dist.get_rank()), []
    count = 5 + 40 * (dist.get_rank() == 1)
    ids = torch.randint(-1, 8, (count, 3), generator=generator)
    leaves = [torch.randn(count, n, generator=generator).double().requires_grad_() for n in (4, 3)]
    for dispatcher in (Dispatcher(8, config=config), StockDispatcher(8)):
        routed = dispatcher.dispatch(leaves[0], ids, leaves[1])
        output = dispatcher.combine(routed.tokens.sin(), routed, weighted=True)
        slopes = torch.autograd.grad(output.pow(3).sum(), leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(each.square().sum() for each in slopes), leaves))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("mode", ["dedup", "exact"])
def test_gradients_can_be_differentiated_again(mode):
    run_ranks(4, second_order, mode)


def only_weights_need_a_gradient():
    dispatcher = Dispatcher(8, config=Config(topology=topology_file(2, 2), min_bytes=0))
    ids, weights = torch.tensor([[7, -1, 0, 1]] * 9), torch.ones(9, 4, requires_grad=True)
    routed = dispatcher.dispatch(torch.ones(9, 5, dtype=torch.int16), ids, weights)
    routed.weights.backward(torch.full_like(routed.weights, 1 + dist.get_rank()))
    return weights.grad.unique(dim=0).tolist()


def test_weights_get_their_gradient_when_tokens_need_none():
    assert run_ranks(4, only_weights_need_a_gradient) == [[[4, 0, 1, 1]]] * 4
