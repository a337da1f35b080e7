"""Train a small Megatron MoE on real text, on CPUs or GPUs, with one expert group of all ranks.

    torchrun --nproc-per-node 4 examples/megatron_train.py --moe-dispatcher nimble

Leave the flag out for the stock dispatcher. Tokens are bytes, and the text is the language
reference that comes with Python, unless --text names a file.
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

import nimble_moe.megatron
from megatron_on_cpu import pretend_cpu_is_cuda
from text import LENGTH, add_text_option


def join() -> torch.device:
    """Initialize the process groups under torchrun or the testbed, and return the device."""
    on_gpu = torch.cuda.is_available() and "NIMBLE_TESTBED" not in os.environ
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        pretend_cpu_is_cuda()
    dist.init_process_group("nccl" if on_gpu else "gloo")
    parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
    model_parallel_cuda_manual_seed(0)
    return torch.device(torch.cuda.current_device())


def small_config(**changes: object) -> TransformerConfig:
    """Return the config of a two-layer MoE with four experts on each rank, with any `changes`."""
    settings = {
        "num_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "moe_ffn_hidden_size": 64,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "num_moe_experts": 4 * dist.get_world_size(),
        "expert_model_parallel_size": dist.get_world_size(),
        "moe_router_topk": 4,
        "moe_aux_loss_coeff": 0.01,
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": False,
        "add_bias_linear": False,
        "use_cpu_initialization": True,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    return TransformerConfig(**settings | changes)


def is_expert(name: str) -> bool:
    """Return whether the parameter with this name belongs to an expert."""
    return ".experts." in f".{name}"


def seed_experts_apart(model: torch.nn.Module, seed: int) -> None:
    """Give each rank's experts their own weights, which initialization on the CPU does not do."""
    generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    for name, weight in model.named_parameters():
        if is_expert(name):
            weight.data.normal_(std=model.config.init_method_std, generator=generator)


class Trainer:
    """A GPT over bytes, with its optimizer and this rank's stream of batches.

    Args:
        config: The model's config.
        text: The text to train on.
        shape: The number of sequences in a rank's batch, and their length.
        seed: Decides the initial weights and the batches.
        device: Where to train.
    """

    def __init__(
        self,
        config: TransformerConfig,
        text: bytes,
        shape: tuple[int, int],
        seed: int,
        device: torch.device,
    ) -> None:
        torch.manual_seed(seed)
        spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
        self.model = GPTModel(config, spec, vocab_size=256, max_sequence_length=shape[1])
        seed_experts_apart(self.model, seed)
        self.optimizer = torch.optim.AdamW(self.model.to(device).parameters(), lr=3e-3)
        self.text = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
        self.sampler = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
        self.shape = shape

    def step(self) -> float:
        """Train on one batch, and return the mean loss of all ranks. Collective."""
        batch_size, length = self.shape
        device = self.text.device
        starts = torch.randint(len(self.text) - length, (batch_size, 1), generator=self.sampler)
        batch = self.text[starts + torch.arange(length + 1)].long()
        positions = torch.arange(length, device=device).expand(batch_size, length)
        is_future = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)
        loss = self.model(batch[:, :-1], positions, is_future, labels=batch[:, 1:]).mean()
        self.optimizer.zero_grad()
        loss.backward()

        # An expert has seen the tokens of all ranks, so its gradients need no all-reduce.
        parameters = self.model.named_parameters()
        dense_grads = [weight.grad for name, weight in parameters if not is_expert(name)]
        loss = loss.detach()
        _sum_over_ranks([*dense_grads, loss])
        self.optimizer.step()
        return loss.item() / dist.get_world_size()


def _sum_over_ranks(tensors: list[Tensor]) -> None:
    """Sum the tensors over all ranks in place, with one all-reduce."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view_as(tensor))


def main() -> None:
    """Train for --steps steps, and print the loss of each."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    add_text_option(parser)
    options = nimble_moe.megatron.add_arguments(parser).parse_args()

    device = join()
    trainer = Trainer(small_config(), options.text, (4, LENGTH), options.seed, device)
    for step in range(1, options.steps + 1):
        loss = trainer.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss!r}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
