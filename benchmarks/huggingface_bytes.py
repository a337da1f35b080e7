"""Trains a small Qwen3-MoE on the testbed's 2 x 4 ranks, and compares losses and NIC bytes.

    python -m benchmarks.huggingface_bytes --compile

The model of examples/huggingface_train.py is trained twice from the same weights, under FSDP2: with
transformers' stock exchange, and with nimble-moe in its default settings. Its own router chooses 8
of 64 experts. The bytes are those that the kernel counted on the testbed's NICs. FSDP2's part of
them is measured with a batch of two tokens, and is subtracted to give the bytes for tokens.
"""

import argparse
import os
import sys
import tempfile
from functools import partial

from nimble_moe import Topology
from nimble_moe.bench import testbed

HIDDEN_SIZE = 256  # of float32 tokens
SEQUENCE_LENGTH = 256  # on each rank


def run_as_rank(options: argparse.Namespace, folder: str) -> None:
    """Train both models in turn. Rank 0 prints each step."""
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    import nimble_moe.huggingface
    from huggingface_train import save_small_qwen, train_step
    from nimble_moe.bench.job import join_job
    from text import python_reference

    # Once there is a process group, only rank 0 would save.
    save_small_qwen(folder, HIDDEN_SIZE, experts=64, top_k=8)
    source = os.environ["NIMBLE_TOPOLOGY"]
    with join_job(source) as job:
        layout = DistributedConfig(fsdp_size=8, ep_size=8)
        load = partial(AutoModelForCausalLM.from_pretrained, folder, distributed_config=layout)

        def step_for(model: torch.nn.Module) -> partial:
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
            return partial(train_step, model.train(), optimizer)

        fsdp_bytes = job.time(partial(step_for(load()), torch.ones(1, 2).long()))[0].nic_bytes
        # All ranks had the same 2 tokens, so 4 ranks sent each of the 16 rows over the network, in
        # 4 passes of 2 layers.
        fsdp_bytes -= 4 * 16 * 4 * 2 * HIDDEN_SIZE * 4
        models = [load()]
        nimble_moe.huggingface.enable()
        models.append(load())
        if options.compile:
            for layer in (layer for model in models for layer in model.model.layers):
                layer.compile()
        steps = [step_for(model) for model in models]

        text = torch.frombuffer(bytearray(python_reference()), dtype=torch.uint8).long()
        batches = text.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)[job.rank :: 8]
        for number, batch in enumerate(batches[: options.steps].split(1)):
            (stock, stock_loss), (ours, our_loss) = (job.time(partial(s, batch)) for s in steps)
            stock_bytes, our_bytes = stock.nic_bytes - fsdp_bytes, ours.nic_bytes - fsdp_bytes
            if job.rank == 0:
                print(
                    f"step {number}: loss {stock_loss:.6f} stock, {our_loss:.6f} nimble-moe; "
                    f"NIC bytes for tokens {stock_bytes / 1e6:.1f} MB stock, "
                    f"{our_bytes / 1e6:.1f} MB nimble-moe, {stock_bytes / our_bytes:.2f}x fewer; "
                    f"{fsdp_bytes / 1e6:.1f} MB for FSDP2",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10, help="training steps (default: 10)")
    parser.add_argument("--compile", action="store_true", help="use torch.compile on each layer")
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        with tempfile.TemporaryDirectory() as folder:
            run_as_rank(options, folder)
    else:
        # Unlike sys.argv, sys.orig_argv keeps the `-m benchmarks.NAME`.
        command = [sys.executable, "-W", "ignore", *sys.orig_argv[1:], "--rank"]
        sys.exit(testbed.run(Topology.load("testbed"), command))
