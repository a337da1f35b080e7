"""Train a small Mixtral on real text with the Hugging Face Trainer and AutoEP, on CPUs or GPUs.

    torchrun --nproc-per-node 4 examples/deepspeed_hugging_face.py

This script never mentions nimble-moe. `"nimble": true` in deepspeed_config.json switches it on.
With `--report_to wandb`, its metrics appear beside the loss.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments

from deepspeed_classic import join
from text import LENGTH, add_text_option


def small_mixtral(hidden: int, width: int, experts: int, top_k: int) -> MixtralForCausalLM:
    """Build a two-layer Mixtral over bytes, whose experts have an inner size of `width`."""
    config = MixtralConfig(
        vocab_size=256,
        hidden_size=hidden,
        intermediate_size=width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        use_cache=False,
    )
    return MixtralForCausalLM(config)


def expert_parallel(ranks: int) -> dict:
    """Return the section of a DeepSpeed config that spreads the experts over `ranks` ranks."""
    return {"expert_parallel": {"enabled": True, "autoep_size": ranks, "preset_model": "mixtral"}}


def main() -> None:
    """Train for --steps steps. The Trainer prints the loss of each."""
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).with_name("deepspeed_config.json")
    parser.add_argument("--deepspeed_config", type=Path, default=default)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
    parser.add_argument("--report_to", default="none", help="wandb, tensorboard or none")
    add_text_option(parser)
    options = parser.parse_args()

    join()
    torch.manual_seed(0)
    ranks = dist.get_world_size()
    on_gpu = torch.cuda.is_available()
    config = json.loads(options.deepspeed_config.read_text()) | expert_parallel(ranks)
    config["bf16"] = {"enabled": on_gpu}
    text = torch.frombuffer(bytearray(options.text), dtype=torch.uint8).long()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            deepspeed=config,
            bf16=on_gpu,
            max_steps=options.steps,
            per_device_train_batch_size=config["train_micro_batch_size_per_gpu"],
            learning_rate=config["optimizer"]["params"]["lr"],
            logging_steps=1,
            save_strategy="no",
            report_to=options.report_to,
            disable_tqdm=True,
            dataloader_pin_memory=on_gpu,
        )
        if not on_gpu:  # under DeepSpeed, Accelerate would treat each CPU rank as a separate job
            vars(arguments.distributed_state).update(
                num_processes=ranks, process_index=dist.get_rank()
            )
        examples = [{"input_ids": ids, "labels": ids} for ids in text.unfold(0, LENGTH, LENGTH)]
        model = small_mixtral(hidden=64, width=64, experts=4 * ranks, top_k=4)
        Trainer(model, arguments, train_dataset=examples).train()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
