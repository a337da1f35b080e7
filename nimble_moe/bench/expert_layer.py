"""A small real MoE layer, forward and backward, which the demo times and the doctor checks."""

import torch
from torch import Tensor

from nimble_moe.bench.case import Case
from nimble_moe.bench.entrants import Entrants
from nimble_moe.bench.job import Job
from nimble_moe.bench.steps import Step, StepFactory, make_dispatchers, random_tensor
from nimble_moe.planning.simulator import Workload
from nimble_moe.workloads.routing import Routing

HIDDEN_SIZE = 1024  # of float32 tokens
_EXPERT_WIDTH = 32  # Granite's experts are 512 wide, which two CPU cores cannot keep up with


class Experts(torch.nn.Module):
    """This rank's SwiGLU experts. Each stacks its down, gate and up matrices, in that order."""

    def __init__(self, job: Job, num_local_experts: int) -> None:
        super().__init__()
        shape = num_local_experts, 3 * _EXPERT_WIDTH, HIDDEN_SIZE
        matrices = random_tensor(job, *shape, dtype=torch.float32)
        self.matrices = torch.nn.Parameter(matrices / HIDDEN_SIZE**0.5)

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, router_weights: Tensor) -> Tensor:
        """Apply each expert to its part of `rows` [R, H], scaled by `router_weights` [R]."""
        splits = tokens_per_expert.tolist()
        outputs = []
        for inputs, scales, matrix in zip(
            rows.split(splits), router_weights.split(splits), self.matrices, strict=True
        ):
            gate, up = (inputs @ matrix[_EXPERT_WIDTH:].T).chunk(2, dim=1)
            activations = torch.nn.functional.silu(gate) * up * scales[:, None]
            outputs.append(activations @ matrix[:_EXPERT_WIDTH])
        return torch.cat(outputs)


def expert_layer_steps(job: Job, case: Case, entrants: Entrants) -> StepFactory:
    """Make steps of a whole layer, forward and backward. This call is collective.

    Args:
        job: The ranks.
        case: A case of dispatches. Its row size is ignored, since tokens have HIDDEN_SIZE values.
        entrants: The dispatchers to build.

    Returns:
        A factory of steps. A step returns four float32 tensors: the layer's output [T, H], and the
        gradients of the tokens [T, H], of the router's weights [T, K] and of the experts' matrices.
    """
    dispatchers: dict = make_dispatchers(case, entrants)

    def make_step(entrant: str, routing: Workload) -> Step:
        assert isinstance(routing, Routing)
        ids = torch.from_numpy(routing.expert_ids[job.rank]).to(job.device)
        tokens, output_grad = random_tensor(job, 2, len(ids), HIDDEN_SIZE, dtype=torch.float32)
        weights = random_tensor(job, *ids.shape, dtype=torch.float32).softmax(1)
        experts = Experts(job, routing.num_experts // job.transport.size)
        leaves = [tokens.requires_grad_(), weights.requires_grad_(), experts.matrices]

        def step() -> list[Tensor]:
            routed = dispatchers[entrant].dispatch(tokens, ids, weights)
            rows = experts(routed.tokens, routed.tokens_per_expert, routed.weights)
            output = dispatchers[entrant].combine(rows, routed)
            return [output.detach(), *torch.autograd.grad(output, leaves, output_grad)]

        return step

    return make_step
