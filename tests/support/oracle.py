"""A whole MoE layer in one process, written plainly, and the same layer through a Dispatcher."""

from typing import NamedTuple

import torch
import torch.distributed as dist


class Batch(NamedTuple):
    """One rank's input, and the gradient that comes back to its output."""

    tokens: torch.Tensor
    expert_ids: torch.Tensor
    weights: torch.Tensor
    grad: torch.Tensor


def make_batches(seed, expert_ids, hidden, dtype, weight_dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    return [
        Batch(
            normal(len(ids), hidden).to(dtype),
            torch.as_tensor(ids),
            normal(*ids.shape).sigmoid().to(weight_dtype),
            normal(len(ids), hidden).to(dtype),
        )
        for ids in expert_ids
    ]


def make_gains(experts, hidden, dtype):
    """Each expert multiplies by its own vector, so that a misrouted token shows."""
    return torch.randn(experts, hidden, generator=torch.Generator().manual_seed(7)).to(dtype)


def oracle(batches, gains, rank, size):
    """In fp64: this rank's output, and the gradients of its tokens, weights and experts."""
    gains = gains.double().requires_grad_()
    results = []
    for batch in batches:
        tokens, weights = (
            each.double().clone().requires_grad_() for each in (batch.tokens, batch.weights)
        )
        rows = (tokens[:, None] * gains[batch.expert_ids]).sin()
        output = (rows * (weights * (batch.expert_ids >= 0))[:, :, None]).sum(1)
        output.backward(batch.grad.double())
        results.append([output.detach(), tokens.grad, weights.grad])
    return [*results[rank], gains.grad.chunk(size)[rank]]


def expected_rows(batches, experts, rank):
    """The rows and weights that a rank must receive: by expert, then source, then position."""
    local = experts // len(batches)
    rows, weights, counts = [], [], []
    for expert in range(rank * local, (rank + 1) * local):
        picks = [(batch, batch.expert_ids == expert) for batch in batches]
        rows += [batch.tokens.index_select(0, picked.nonzero()[:, 0]) for batch, picked in picks]
        weights += [batch.weights[picked] for batch, picked in picks]
        counts.append(sum(int(picked.sum()) for _, picked in picks))
    return torch.cat(rows), torch.cat(weights), counts


def run_experts(routed, gains):
    counts = routed.tokens_per_expert.to(gains.device)
    return (routed.tokens * gains.repeat_interleave(counts, dim=0)).sin()


def run_layer(dispatcher, batch, gains, group=None, weighted=True):
    """What `oracle` returns, and what was routed."""
    mine = gains.chunk(dist.get_world_size(group))[dist.get_rank(group)]
    tokens, weights, mine = (
        each.detach().clone().requires_grad_() for each in (batch.tokens, batch.weights, mine)
    )
    routed = dispatcher.dispatch(tokens, batch.expert_ids, weights)
    rows = run_experts(routed, mine)
    if not weighted:
        rows = (rows * routed.weights[:, None]).to(rows.dtype)
    output = dispatcher.combine(rows, routed, weighted=weighted)
    output.backward(batch.grad)
    return [output.detach(), tokens.grad, weights.grad, mine.grad], routed


def random_ids(rng, size, experts, top_k, most=40):
    """Routing of many shapes, with the cases that broke other dispatchers among them."""
    tokens = rng.integers(1, most, size) * (rng.random(size) < 0.8)
    hot = rng.dirichlet([rng.choice([0.1, 1, 10])] * experts)
    ids = [rng.choice(experts, (count, top_k), p=hot) for count in tokens]  # with repeats
    dropped = rng.choice([0, 0.3])
    for each in ids:
        each[rng.random(each.shape) < dropped] = -1
    return ids
