"""Train a small Qwen3-MoE on real text with transformers' expert parallelism, on CPUs or GPUs.

    torchrun --nproc-per-node 4 examples/huggingface_train.py --compile

FSDP2 shards the dense weights, and the experts are spread over all ranks. The one line that
concerns nimble-moe is the call of `enable`. Run with --stock to compare the losses.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig

import nimble_moe.huggingface
from text import LENGTH, add_text_option

BATCH_SIZE = 4  # on each rank


def save_small_qwen(folder: str, hidden: int, experts: int, top_k: int) -> None:
    """Save a two-layer model over bytes, in place of a pretrained one. It is alike on all ranks."""
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=hidden,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=experts,
        num_experts_per_tok=top_k,
        use_cache=False,
    )
    Qwen3MoeForCausalLM(config).save_pretrained(folder)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> float:
    """Train on a batch of token ids [sequences, length], and return this rank's loss."""
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main() -> None:
    """Train for --steps steps, and print rank 0's loss in each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action="store_true", help="use torch.compile on each layer")
    parser.add_argument("--stock", action="store_true", help="train without nimble-moe")
    add_text_option(parser)
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("Start this script with torchrun.")
    ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])

    if not options.stock:
        nimble_moe.huggingface.enable()
    with tempfile.TemporaryDirectory() as folder:
        save_small_qwen(folder, hidden=64, experts=8 * ranks, top_k=8)
        layout = DistributedConfig(fsdp_size=ranks, ep_size=ranks)
        model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=layout).train()
    if options.compile:
        for layer in model.model.layers:
            layer.compile()

    # The experts and the dense weights are on different meshes, which one foreach call cannot mix.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    text = torch.frombuffer(bytearray(options.text), dtype=torch.uint8).long()
    sampler = torch.Generator().manual_seed(rank)
    for step in range(options.steps):
        starts = torch.randint(len(text) - LENGTH, (BATCH_SIZE, 1), generator=sampler)
        loss = train_step(model, optimizer, text[starts + torch.arange(LENGTH)].to(model.device))
        if rank == 0:
            print(f"step {step}: loss {loss:.5f}", flush=True)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
