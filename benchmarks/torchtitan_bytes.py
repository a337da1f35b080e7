"""Trains the torchtitan example with and without nimble-moe, and counts what the NICs send.

    nimble-moe testbed -- python -m benchmarks.torchtitan_bytes --compile.enable

The bytes come from the kernel's counters on the testbed. They cover whole steps, so they include
FSDP2's traffic and the packets' headers. Any option is torchtitan's.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from torchtitan.config import ConfigManager

import nimble_moe.torchtitan
from nimble_moe.bench.testbed import nic_bytes_sent
from torchtitan_train import build_trainer

_JOB = "--module torchtitan_train --config small_qwen3 --training.steps 8"
_JOB += " --training.local_batch_size 16"


def train(folder: str) -> tuple[list[float], float]:
    """Return each step's loss, and the bytes that all NICs sent in a mean step after the first."""
    arguments = [*_JOB.split(), "--dump_folder", folder, *sys.argv[1:]]
    trainer = build_trainer(ConfigManager().parse_args(arguments))
    losses, counters = [], []

    def record(step: int, loss: float, *unused: object, **more: object) -> None:
        losses.append(loss)
        counters.append(nic_bytes_sent())

    trainer.metrics_processor.log = record
    trainer.train()
    trainer.close()
    sent = torch.tensor(counters[-1] - counters[0])
    dist.all_reduce(sent)
    return losses, sent.item() / (len(counters) - 1)


def main() -> None:
    """Print both runs' losses and bytes."""
    with tempfile.TemporaryDirectory() as folder:
        stock_losses, stock_bytes = train(folder)
        nimble_moe.torchtitan.enable()
        losses, sent = train(folder)
    if dist.get_rank() == 0:
        print("step   stock  nimble-moe")
        for step, (stock_loss, loss) in enumerate(zip(stock_losses, losses, strict=True), 1):
            print(f"{step:4}  {stock_loss:.4f}      {loss:.4f}")
        print(
            f"NIC bytes in a step: stock {stock_bytes / 1e6:.1f} MB, "
            f"nimble-moe {sent / 1e6:.1f} MB, {stock_bytes / sent:.2f}x fewer"
        )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
