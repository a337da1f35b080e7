"""A layer of gated experts with a bias, in one process and through a Dispatcher that lends."""

from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist

from nimble_moe import Config
from nimble_moe.dispatch.spare_slots import SpareSlots
from nimble_moe.dispatch.weight_transfer import MessageBatch
from tests.support.ranks import topology_file

WIDTH = 3  # of an expert
FREE_WEIGHTS = {"matmul_tflops": 1e-15}  # experts this slow make every loan worth its weights


def lending_config(nodes, gpus, **settings):
    return Config(topology=topology_file(nodes, gpus), min_bytes=0, **FREE_WEIGHTS | settings)


def one_batch_at_a_time():
    """Finish each batch of messages as it is posted, for the rest of this process.

    NCCL runs a communicator's batches in order. So two ranks that post theirs in different orders
    deadlock there, and without this they would not on gloo.
    """
    post = MessageBatch.__init__

    def post_and_wait(batch, *arguments):
        post(batch, *arguments)
        batch.wait()

    patch.object(MessageBatch, "__init__", post_and_wait).start()


def make_experts(num_experts, hidden, dtype=torch.float64, seed=7):
    """Return all experts' gate and up matrices, their down matrices, and their biases."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (2 * WIDTH, hidden), (hidden, WIDTH), (hidden,)
    return [torch.randn(num_experts, *shape, generator=generator).to(dtype) for shape in shapes]


def own_part(experts, group=None):
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    return [each.chunk(size)[rank].detach().clone().requires_grad_() for each in experts]


def expert(rows, gate_up, down, bias):
    gate, up = (rows @ gate_up.T).chunk(2, dim=1)
    return (gate.sigmoid() * up) @ down.T + bias


def run_experts(rows, counts, weights):
    parts = rows.split(counts.tolist())
    return torch.cat([expert(part, *(w[i] for w in weights)) for i, part in enumerate(parts)])


def plain_layer(tokens, expert_ids, weights, experts):
    """The oracle: every expert on every token, with no dispatch."""
    outputs = torch.stack([expert(tokens, *each) for each in zip(*experts, strict=True)], dim=1)
    chosen = outputs[torch.arange(len(tokens))[:, None], expert_ids]
    return (chosen * (weights * (expert_ids >= 0))[:, :, None]).sum(1)


def concatenating_layer(dispatcher, tokens, expert_ids, weights, own):
    """The design's interface as written: each weight is borrowed, and joined to the own one."""
    routed = dispatcher.dispatch(tokens, expert_ids, weights)
    joined = [torch.cat([each, dispatcher.borrow(each, routed)]) for each in own]
    rows = run_experts(routed.tokens, routed.tokens_per_expert, joined)
    return dispatcher.combine(rows, routed, weighted=True), routed


def overlapping_layer(dispatcher, tokens, expert_ids, weights, own, starts_late=False):
    """The own experts run during the borrow. A rank whose slots are empty never uses its result."""
    routed = dispatcher.dispatch(tokens, expert_ids, weights)
    own_counts, spare_counts = routed.tokens_per_expert.tensor_split([len(own[0])])
    sizes = [int(own_counts.sum()), int(spare_counts.sum())]
    (own_rows, spare_rows), scales = (
        routed.tokens.split(sizes),
        routed.weights[:, None].split(sizes),
    )
    pending = None if starts_late else dispatcher.start_borrow(own, routed)
    rows = [run_experts(own_rows, own_counts, own) * scales[0]]
    pending = pending or dispatcher.start_borrow(own, routed)
    if sizes[1]:
        rows.append(run_experts(spare_rows, spare_counts, pending.wait()) * scales[1])
    return dispatcher.combine(torch.cat(rows).to(tokens.dtype), routed), routed


def framework_layer(dispatcher, tokens, expert_ids, weights, own):
    """As the frameworks' adapters run a layer, and as AutoEP's does under ZeRO-3."""
    routed = dispatcher.dispatch(tokens, expert_ids, weights)
    slots = SpareSlots(dispatcher, routed, own)
    own_rows, spare_rows = slots.split(routed.tokens)
    own_output = run_experts(own_rows, slots.own_counts, own)
    rows = slots.append_output(own_output, partial(run_experts, spare_rows, slots.spare_counts))
    return dispatcher.combine(slots.refilling_at(rows), routed, weighted=True), routed


def leaves(batch):
    return [each.detach().clone().requires_grad_() for each in (batch.tokens, batch.weights)]


def oracle(batches, experts, rank, depth=1):
    """In fp64: one rank's output, and the gradients of its tokens, weights and experts."""
    experts, results = [each.double().clone().requires_grad_() for each in experts], []
    for batch in batches:
        wide = batch._replace(tokens=batch.tokens.double(), weights=batch.weights.double())
        output, weights = inputs = leaves(wide)
        for _ in range(depth):
            output = plain_layer(output, batch.expert_ids, weights, experts)
        output.backward(batch.grad.double())
        results.append([output.detach(), *(each.grad for each in inputs)])
    return [*results[rank], *(each.grad.chunk(len(batches))[rank] for each in experts)]


def train_once(layer, dispatcher, batch, experts, group=None):
    """Return what `oracle` does, and the Routed."""
    (tokens, weights), own = leaves(batch), own_part(experts, group)
    output, routed = layer(dispatcher, tokens, batch.expert_ids, weights, own)
    output.backward(batch.grad)
    return [output.detach(), tokens.grad, weights.grad, *(each.grad for each in own)], routed
