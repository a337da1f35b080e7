"""CPU stand-ins for what needs a GPU: CUDA graphs, DeepEP and Transformer Engine's grouped GEMM.

Megatron's code around them runs.
"""

import os
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from megatron.core import tensor_parallel, utils
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron.core.transformer import cuda_graphs, enums
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode


def graphs(*parts, impl="transformer_engine"):
    """The config fields that capture these parts of a layer in CUDA graphs."""
    kind = getattr(enums, "CudaGraphModule", enums.CudaGraphScope)
    name = "cuda_graph_scope" if kind is enums.CudaGraphScope else "cuda_graph_modules"
    return {"cuda_graph_impl": impl, name: [kind[part] for part in parts]}


@contextmanager
def for_config_checks(world_size=4):
    """Answer Megatron's checks that only ask whether a GPU and Transformer Engine are there."""
    fused = [name for name in vars(moe_utils) if name.startswith("fused_")]
    env = {"WORLD_SIZE": str(world_size), "NCCL_GRAPH_REGISTER": "0", "NVTE_CPU_OFFLOAD_V1": "1"}
    gpu = SimpleNamespace(major=10, minor=0)
    with (
        patch.object(utils, "get_te_version", lambda: Version("2.19")),
        patch.object(torch.cuda, "get_device_properties", lambda *_: gpu),
        patch.dict(vars(moe_utils), dict.fromkeys(fused, object())),
        patch.dict(os.environ, env),
    ):
        yield


class Capturable(TorchDispatchMode):
    """Fails on a host sync, a shape that depends on values, or a collective."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.namespace not in ("c10d", "nimble_moe"), op
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        return op(*args, **kwargs or {})


@contextmanager
def as_a_replay(dispatcher):
    """A replay runs no Python, so the tensors that the block leaves in the dispatcher are lost."""
    before = vars(dispatcher).copy()
    yield
    for name, value in vars(dispatcher).items():
        if torch.is_tensor(value) and value is not before.get(name):
            setattr(dispatcher, name, "left by the capture")


def fake_transformer_engine_graph(layer):
    """Give a TransformerLayer a "graph" that runs Megatron's capture function at every replay."""
    dispatcher = layer.mlp.token_dispatcher
    integer_outputs = []

    def graph(*args, **kwargs):
        cuda_graphs._set_capture_start()
        with as_a_replay(dispatcher):
            outputs = layer._te_cuda_graph_capture(*args, **kwargs)
        cuda_graphs._set_capture_end()
        # Another micro-batch may reuse a graph's outputs before this one's backward pass.
        while integer_outputs:
            integer_outputs.pop().data.fill_(-7)
        if type(dispatcher).__name__ == "DedupDispatcher":
            integer_outputs.extend(each for each in outputs if each.dtype == torch.int64)
        return outputs

    setattr(layer, "te_cuda_graphs" if hasattr(layer, "te_cuda_graphs") else "cuda_graphs", [graph])
    layer._get_te_cuda_graph_replay_args = lambda *args, **kwargs: (args, kwargs)
    if type(dispatcher).__name__ == "DedupDispatcher":
        dispatcher.dispatch_preprocess = partial(_capturable, dispatcher.dispatch_preprocess)


def _capturable(method, *args):
    with Capturable():
        return method(*args)


def fake_local_graphs():
    """Replace the CudaGraphManager of `--cuda-graph-impl local`, which wraps a layer's methods."""

    def wrap(config, layer, function_name):
        method = getattr(layer, function_name)

        def graph(*args, **kwargs):
            with as_a_replay(layer.mlp.token_dispatcher):
                return method(*args, **kwargs)

        setattr(layer, function_name, graph)

    cuda_graphs.CudaGraphManager = wrap


def fake_norm_recompute():
    """Recomputing a layer norm calls Transformer Engine, and in newer releases a C++ extension."""

    def share_storage(target, source):
        target.untyped_storage().resize_(source.untyped_storage().size())
        target.untyped_storage().copy_(source.untyped_storage())

    module = sys.modules[tensor_parallel.CheckpointWithoutOutput.__module__]
    module.FP8GlobalStateManager = SimpleNamespace(is_fp8_enabled=lambda: False)
    module.activation_recompute_forward = module.fp8_autocast = lambda **_: nullcontext()
    module._get_share_storage = lambda: share_storage


def fake_deepep():
    """Give the flex dispatcher DeepEP's two calls, for ranks with equally many tokens."""

    def dispatch(tokens, expert_ids, probs, num_experts, group, **options):
        tokens, expert_ids, probs = (
            gather_from_sequence_parallel_region(each, group=group)
            for each in (tokens, expert_ids, probs)
        )
        num_local = num_experts // group.size()
        is_local = expert_ids // num_local == group.rank()
        local_ids, arrives = torch.where(is_local, expert_ids % num_local, -1), is_local.any(1)
        counts = local_ids[is_local].bincount(minlength=num_local)
        return tokens[arrives], local_ids[arrives], probs[arrives], counts, arrives

    def combine(rows, group, arrives, **options):
        tokens = rows.new_zeros(len(arrives), rows.shape[1]).index_put((arrives,), rows)
        return reduce_scatter_to_sequence_parallel_region(tokens, group=group), None

    token_dispatcher.fused_dispatch, token_dispatcher.fused_combine = dispatch, combine
    token_dispatcher.set_deepep_num_sms = lambda count: None


class _FusedWeightGradient(torch.autograd.Function):
    """A linear layer's backward pass under gradient_accumulation_fusion, in Transformer Engine."""

    @staticmethod
    def forward(ctx, rows, weight, overwrites):
        ctx.save_for_backward(rows)
        ctx.weight, ctx.overwrites = weight, overwrites
        return rows @ weight.T

    @staticmethod
    def backward(ctx, grad):
        weight = ctx.weight
        if ctx.overwrites:
            weight.main_grad.zero_()
        weight.main_grad += grad.T @ ctx.saved_tensors[0]
        weight.grad_added_to_main_grad = True
        return grad @ weight, torch.full_like(weight, torch.nan), None  # DDP must ignore it


class GroupedLinear(torch.nn.Module):
    """TEGroupedLinear's parameters and results. A first micro-batch overwrites `main_grad`."""

    def __init__(self, num_gemms, inputs, outputs, *, bias, skip_bias_add, **_):
        super().__init__()
        self.te_return_bias, self.is_first_microbatch = skip_bias_add and bias, True
        for i in range(num_gemms):
            for kind, shape in (("weight", (outputs, inputs)), ("bias", (outputs,)))[: 1 + bias]:
                self.register_parameter(f"{kind}{i}", torch.nn.Parameter(torch.randn(shape) / 3))
                getattr(self, f"{kind}{i}").allreduce = False

    def forward(self, rows, counts):
        biases, outputs = [getattr(self, f"bias{i}", None) for i in range(len(counts))], []
        for i, (part, bias) in enumerate(zip(rows.split(counts), biases, strict=True)):
            weight = getattr(self, f"weight{i}")
            output = _FusedWeightGradient.apply(part, weight, self.is_first_microbatch)
            outputs.append(output if bias is None or self.te_return_bias else output + bias)
        self.is_first_microbatch = False
        return torch.cat(outputs), biases if self.te_return_bias else None
