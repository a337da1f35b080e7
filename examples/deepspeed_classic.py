"""Train a small model with DeepSpeed's MoE layer on real text, on CPUs or GPUs.

    torchrun --nproc-per-node 4 examples/deepspeed_classic.py

This script never mentions nimble-moe. `"nimble": true` in deepspeed_config.json switches it on.
"""

import argparse
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from text import LENGTH, add_text_option


class Block(nn.Module):
    """A transformer block with an MoE layer. `moe` holds the arguments of DeepSpeed's MoE."""

    def __init__(self, hidden: int, width: int, **moe: Any) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(2))
        self.attention = nn.MultiheadAttention(hidden, 4, batch_first=True)
        expert = nn.Sequential(nn.Linear(hidden, width), nn.GELU(), nn.Linear(width, hidden))
        self.moe = MoE(hidden, expert, **moe)
        # MoE fills every expert with a copy of `expert`. Give each one its own weights instead.
        generator = torch.Generator().manual_seed(dist.get_rank() % self.moe.ep_size)
        for weight in self.moe.deepspeed_moe.experts.parameters():
            weight.data.normal_(std=0.05, generator=generator)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, shaped like `x`, and the gate's load-balancing loss."""
        is_future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        normed = self.norms[0](x)
        x = x + self.attention(normed, normed, normed, attn_mask=is_future, need_weights=False)[0]
        moe_output, aux_loss, _ = self.moe(self.norms[1](x))
        return x + moe_output, aux_loss


class Model(nn.Module):
    """A language model over bytes, with two blocks whose experts have an inner size of `width`."""

    def __init__(self, hidden: int, width: int, length: int, **moe: Any) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, hidden)
        self.head = nn.Linear(hidden, 256)
        self.positions = nn.Parameter(torch.zeros(length, hidden))
        self.blocks = nn.ModuleList(Block(hidden, width, **moe) for _ in range(2))

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the loss of predicting each next byte. Both inputs are [batch, length]."""
        x = self.embed(input_ids) + self.positions[: input_ids.shape[1]]
        loss = 0
        for block in self.blocks:
            x, aux_loss = block(x)
            loss = loss + 0.01 * aux_loss
        logits = self.head(x[:, :-1]).float().flatten(0, 1)
        return {"loss": loss + nn.functional.cross_entropy(logits, labels[:, 1:].flatten())}


def join() -> None:
    """Initialize torch.distributed among the ranks that the launcher started."""
    # On CPUs DeepSpeed would first compile a shared-memory all-reduce, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()


def train_step(engine: Any, text: Tensor, length: int, sampler: torch.Generator) -> float:
    """Train on one batch of random passages of `text`, and return this rank's loss."""
    batch_size = engine.train_micro_batch_size_per_gpu()
    starts = torch.randint(len(text) - length, (batch_size, 1), generator=sampler)
    batch = text[starts + torch.arange(length)].long().to(engine.device)
    loss = engine(input_ids=batch, labels=batch)["loss"]
    engine.backward(loss)
    engine.step()
    return loss.item()


def main() -> None:
    """Train for --steps steps, and print the loss of each."""
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser(description=__doc__))
    parser.set_defaults(deepspeed_config=str(Path(__file__).with_name("deepspeed_config.json")))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    add_text_option(parser)
    options = parser.parse_args()

    join()
    torch.manual_seed(0)
    ranks = dist.get_world_size()
    model = Model(64, 128, LENGTH, num_experts=4 * ranks, ep_size=ranks, k=4, drop_tokens=False)
    engine = deepspeed.initialize(options, model)[0]
    text = torch.frombuffer(bytearray(options.text), dtype=torch.uint8)
    sampler = torch.Generator().manual_seed(dist.get_rank())
    for step in range(1, options.steps + 1):
        loss = train_step(engine, text, LENGTH, sampler)
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss!r}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
