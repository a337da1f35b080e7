"""Train a small Qwen3 MoE with torchtitan's own Trainer on real text, on CPUs or GPUs.

    torchrun --nproc-per-node 4 examples/torchtitan_train.py --compile.enable

All ranks form one expert group, and FSDP2 shards the rest. Add --stock for torchtitan's own
dispatcher. Any other option is torchtitan's, such as --training.steps 50 or --metrics.enable_wandb.
Tokens are bytes of the language reference that comes with Python.
It is written for torchtitan 0.3, which needs torch 2.14 on GPUs.
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchtitan.components import metrics
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optimizer import default_adamw
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import ConfigManager, ParallelismConfig, TrainingConfig
from torchtitan.models import qwen3
from torchtitan.models.common import CosSinRoPE
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.tools.logging import init_logger
from torchtitan.trainer import Trainer

import nimble_moe.torchtitan
from text import LENGTH, python_reference
from torchtitan_on_cpu import build_on_cpu

VOCAB_SIZE = 256


class ByteTokenizer(BaseTokenizer):
    """Each byte is one token."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        """It has no settings."""

    def __init__(self, config: Config, **unused: Any) -> None:
        super().__init__()

    def encode(self, text: str) -> list[int]:
        """Return the bytes of a text."""
        return list(text.encode())

    def decode(self, tokens: list[int]) -> str:
        """Return the text with these bytes."""
        return bytes(tokens).decode(errors="replace")

    def get_vocab_size(self) -> int:
        """Return the number of different tokens."""
        return VOCAB_SIZE


class TextLoader(BaseDataLoader):
    """Random pieces of the text, which differ between data-parallel ranks."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """It has no settings."""

    def __init__(
        self, config: Config, dp_rank: int, seq_len: int, local_batch_size: int, **unused: Any
    ) -> None:
        self.text = torch.frombuffer(bytearray(python_reference()), dtype=torch.uint8)
        self.sampler = torch.Generator().manual_seed(dp_rank)
        self.shape = local_batch_size, seq_len

    def __iter__(self) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
        batch_size, length = self.shape
        while True:
            starts = torch.randint(len(self.text) - length, (batch_size, 1), generator=self.sampler)
            batch = self.text[starts + torch.arange(length + 1)].long()
            positions = torch.arange(length).repeat(batch_size, 1)
            inputs = {"input": batch[:, :-1].contiguous(), "positions": positions}
            yield inputs, batch[:, 1:].contiguous()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's place in its stream of batches, for a checkpoint."""
        return {f"rank{dist.get_rank()}": self.sampler.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint."""
        self.sampler.set_state(state[f"rank{dist.get_rank()}"])


def small_qwen3(dim: int = 256, num_layers: int = 2, num_experts: int = 32) -> Trainer.Config:
    """Return the config of a job that trains a Qwen3 MoE with top-8 routing."""
    spec = qwen3.model_registry("debugmodel_moe")
    layers = qwen3._build_qwen3_moe_layers(
        n_layers=num_layers,
        dim=dim,
        n_heads=4,
        n_kv_heads=4,
        head_dim=16,
        moe_hidden_dim=16,
        num_experts=num_experts,
        top_k=8,
        attn_backend="flex",
        moe_comm_backend="standard",
        rope=CosSinRoPE.Config(dim=16, max_seq_len=4096),
    )
    for layer in layers:  # FlexAttention has no backward pass on CPUs
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    model = spec.model
    model = replace(
        model,
        vocab_size=VOCAB_SIZE,
        dim=dim,
        layers=layers,
        norm=replace(model.norm, normalized_shape=dim),
        tok_embeddings=replace(model.tok_embeddings, num_embeddings=VOCAB_SIZE, embedding_dim=dim),
        lm_head=replace(model.lm_head, in_features=dim, out_features=VOCAB_SIZE),
    )
    config = Trainer.Config(
        model_spec=replace(spec, model=model),
        tokenizer=ByteTokenizer.Config(),
        dataloader=TextLoader.Config(),
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCAB_SIZE),
        optimizer=default_adamw(lr=3e-3),
        training=TrainingConfig(
            local_batch_size=4, seq_len=LENGTH, steps=20, disable_cuda_graphs=True
        ),
        parallelism=ParallelismConfig(expert_parallel_degree=int(os.environ["WORLD_SIZE"])),
        metrics=metrics.MetricsProcessor.Config(log_freq=1),
    )
    config.lr_scheduler.warmup_steps = 2
    config.debug.seed = 0
    return config


def build_trainer(config: Trainer.Config) -> Trainer:
    """Build torchtitan's Trainer. Without a GPU, and on the testbed, it runs on the CPU."""
    if torch.cuda.is_available() and "NIMBLE_TESTBED" not in os.environ:
        return config.build()
    return build_on_cpu(config)


def main() -> None:
    """Train, while torchtitan prints the loss of each step."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--stock", action="store_true", help="use torchtitan's own dispatcher")
    options, titan_arguments = parser.parse_known_args()
    if os.environ["RANK"] == "0":
        init_logger()

    if not options.stock:
        nimble_moe.torchtitan.enable()  # this line is all that a job of your own needs

    arguments = ["--module", __name__, "--config", "small_qwen3", *titan_arguments]
    trainer = build_trainer(ConfigManager().parse_args(arguments))
    trainer.train()
    trainer.close()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
