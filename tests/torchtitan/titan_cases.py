"""Jobs of torchtitan's own Trainer, each of which runs on every rank of a test."""

import os
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist

import nimble_moe
import nimble_moe.torchtitan

if "datasets" not in sys.modules and not find_spec("datasets"):
    # The Trainer imports it for a data loader that is not used here. It would bring in pandas.
    sys.modules.update(dict.fromkeys(["datasets", "datasets.distributed"], MagicMock()))

from torchtitan.models.common.moe import MoE

from torchtitan_on_cpu import build_on_cpu
from torchtitan_train import small_qwen3


@dataclass
class Result:
    losses: list
    grads: dict  # this rank's shards, in the first step
    exchanges: int  # that nimble-moe made


def job_config(num_layers=2, activation_checkpoint="default", **sections):
    """The example's job, made tiny. Each section is a dict of the settings to change."""
    os.environ.update(WORLD_SIZE=str(dist.get_world_size()), RANK=str(dist.get_rank()))
    config = small_qwen3(dim=32, num_layers=num_layers, num_experts=16)
    config.dump_folder = os.environ.get("WANDB_DIR", tempfile.gettempdir())
    config.training.steps, config.training.seq_len, config.training.local_batch_size = 3, 16, 2
    config.training.mixed_precision_param = "float32"
    if activation_checkpoint != "default":
        config.activation_checkpoint = activation_checkpoint
    for section, settings in sections.items():
        for name, value in settings.items():
            setattr(getattr(config, section), name, value)
    return config


def with_dispatchers(config, dispatcher_class, **settings):
    for layer in config.model_spec.model.layers:
        experts = layer.moe.routed_experts
        old = experts.token_dispatcher
        experts.token_dispatcher = dispatcher_class.Config(
            num_experts=old.num_experts, top_k=old.top_k, **settings
        )
    return config


def train(config, nimble=None, crowded=False):
    """Run a job, with nimble-moe if that is a Config. `crowded` leaves half the experts idle."""
    nimble_moe.torchtitan.disable()
    if nimble is not None:
        nimble_moe.torchtitan.enable(nimble)
    exchanges_before = nimble_moe.metrics()["nimble/exchanges"]
    trainer = build_on_cpu(config)
    trainer.gc_handler.run = lambda step: None
    model = torch.nn.ModuleList(trainer.model_parts)
    for module in model.modules():
        if crowded and isinstance(module, MoE):
            module.expert_bias_E = 10.0 * (torch.arange(16) < 8)
    result = Result([], {}, 0)
    log = trainer.metrics_processor.log

    def record(step, loss, *args, **kwargs):
        result.losses.append(loss)
        if step == 1:
            for name, weight in model.named_parameters():
                name = name.replace("_checkpoint_wrapped_module.", "")
                result.grads[name] = weight.grad.to_local().clone()
        log(step, loss, *args, **kwargs)

    trainer.metrics_processor.log = record
    with patch("torchtitan.trainer.time", wraps=time, sleep=lambda seconds: None):  # at its end
        trainer.train()
    trainer.close()
    result.exchanges = nimble_moe.metrics()["nimble/exchanges"] - exchanges_before
    return result


def assert_same(got, want):
    assert got.losses == want.losses
    torch.testing.assert_close(got.grads, want.grads, rtol=0, atol=0)


def assert_close(got, want, tolerance=0.01):
    """torchtitan's experts always compute in bf16, whose step is 0.8%."""
    torch.testing.assert_close(got.losses, want.losses, rtol=tolerance / 10, atol=0)
    assert got.grads.keys() == want.grads.keys()
    for name, grad in want.grads.items():
        # The router's gradient for idle experts is zero, but for rounding errors of about 1e-11.
        assert (got.grads[name] - grad).norm() <= tolerance * grad.norm() + 1e-9, name
