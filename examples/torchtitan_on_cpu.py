"""Lets torchtitan's Trainer run without a GPU, for the example, the benchmark and the tests."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch._functorch import partitioners
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components import metrics
from torchtitan.distributed import parallel_dims
from torchtitan.distributed import utils as distributed_utils
from torchtitan.tools import utils
from torchtitan.trainer import Trainer


def build_on_cpu(config: Trainer.Config) -> Trainer:
    """Do as `config.build()`, on the CPU and gloo."""
    _use_cpu()
    _clear_sharding_prop_cache()  # it may hold the meshes of an earlier Trainer in this process
    if torch.__version__ < "2.14":  # whose FSDP2 cannot shard what the default backend builds
        config.parallelism.spmd_backend = "partial_dtensor"
    trainer = config.build()
    for part in trainer.model_parts:
        _prepare_model(part, config.debug.seed)
    return trainer


def _use_cpu() -> None:
    """Point torchtitan at the CPU and gloo. It assumes a GPU, and asks that about its memory."""
    cpu = SimpleNamespace(
        **vars(torch.cpu),
        get_device_name=lambda device: "CPU",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1 << 40),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
    for module in (utils, distributed_utils, parallel_dims, metrics):
        module.device_type, module.device_module = "cpu", cpu
    utils.get_local_device = distributed_utils.get_local_device = lambda: torch.device("cpu")
    distributed_utils.set_pg_timeouts = lambda **unused: None  # its barrier names a GPU
    dist.all_to_all = _all_to_all
    # The compiler would save a random state for the CPU's attention, and then confuse that with a
    # DeviceMesh. No model here has dropout.
    partitioners.has_recomputable_rng_ops = lambda graph: False


def _all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: dist.ProcessGroup) -> None:
    """Do as `dist.all_to_all`, which on gloo takes only tensors of one size."""
    output_splits = [each.numel() for each in outputs]
    received = inputs[0].new_empty(sum(output_splits))
    sent = torch.cat([each.flatten() for each in inputs])
    dist.all_to_all_single(received, sent, output_splits, [each.numel() for each in inputs], group)
    for output, piece in zip(outputs, received.split(output_splits), strict=True):
        output.copy_(piece.view_as(output))


def _prepare_model(model: torch.nn.Module, seed: int) -> None:
    """Keep FSDP2 to what gloo can do, and give the shards different weights, as a GPU would."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.ndim > 1:
            whole = 0.02 * torch.randn(weight.shape, generator=generator)
            layout = weight.device_mesh, weight.placements
            weight.detach().copy_(distribute_tensor(whole, *layout, src_data_rank=None))
