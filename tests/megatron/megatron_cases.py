"""Megatron's real layers and schedules under many settings: stock, exact and dedup."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.torch_norm import WrappedTorchNorm

import nimble_moe
import nimble_moe.megatron
from megatron_on_cpu import pretend_cpu_is_cuda
from megatron_train import seed_experts_apart, small_config
from tests.support.ranks import assert_same_bits, topology_file

TOKENS = 48


def start(tp=1, pp=1, ep=4, etp=1, vp=None, cp=1):
    """Initialize Megatron's groups on the CPU, and return the config fields for that layout."""
    pretend_cpu_is_cuda()
    # Without Apex, Megatron refuses a norm under sequence parallelism. torch's LayerNorm will do.
    WrappedTorchNorm.__new__ = lambda _, config, hidden_size, **rest: torch.nn.LayerNorm(
        hidden_size
    )
    # Newer releases ask this about a class that only Transformer Engine defines.
    multi_token_prediction.is_inference_column_parallel_linear = lambda layer: False
    layout = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
        "context_parallel_size": cp,
    }
    parallel_state.initialize_model_parallel(**layout)
    model_parallel_cuda_manual_seed(0)
    shapes = {"hidden_size": 16, "moe_ffn_hidden_size": 16, "num_moe_experts": 8}
    return layout | shapes | {"sequence_parallel": tp > 1, "init_method_std": 0.3}


def layer_spec(config):
    return get_gpt_layer_local_spec(config.num_moe_experts, config.moe_grouped_gemm)


def build_layer(config):
    torch.manual_seed(0)
    spec = layer_spec(config).submodules.mlp
    layer = spec.module(config, spec.submodules) if hasattr(spec, "module") else spec(config=config)
    layer.set_layer_number(1)
    seed_experts_apart(layer, 0)
    return layer


def gradients(*modules):
    return [
        each.grad for module in modules for each in module.parameters() if each.grad is not None
    ]


def through_a_layer(config, tokens=(TOKENS, 8), collapse=False):
    """Two micro-batches whose gradients accumulate, and then an evaluation."""
    layer, results = build_layer(config), []
    generator = torch.Generator().manual_seed(dist.get_rank())
    if collapse:  # every token picks the first experts, so that most ranks get nothing
        layer.router.weight.data = torch.linspace(1, 0, 8)[:, None].repeat(1, 16) / 16
    for count in tokens:
        hidden, grad = torch.randn(2, count, 1, 16, generator=generator).to(config.params_dtype)
        hidden = (hidden.abs() if collapse else hidden).requires_grad_()
        output, _ = layer(hidden * 1)
        output.backward(grad)
        results += [output.detach(), hidden.grad]
    with torch.no_grad():
        results.append(layer.eval()(hidden)[0])
    assert layer.router.weight.grad.any()
    return [*results, *gradients(layer)], layer


def through_a_schedule(config, steps=1, prepare_layer=None):
    """A GPT, through Megatron's own pipeline schedule, with four micro-batches in each step."""
    torch.manual_seed(0)
    chunks, virtual = [], config.virtual_pipeline_model_parallel_size
    for stage in range(virtual) if virtual else [None]:
        where = {"ignore_virtual": False, "vp_stage": stage}
        spec, last = layer_spec(config), parallel_state.is_pipeline_last_stage(**where)
        mtp = get_gpt_mtp_block_spec(config, spec, False) if config.mtp_num_layers else None
        first = parallel_state.is_pipeline_first_stage(**where)
        placement = {"vp_stage": stage, "pre_process": first, "post_process": last}
        model = GPTModel(config, spec, 64, TOKENS, mtp_block_spec=mtp, **placement)
        chunks.append(model.to(config.params_dtype))
        chunks[-1].model_type = ModelType.encoder_or_decoder
        seed_experts_apart(chunks[-1], 0)
        for layer in model.decoder.layers if prepare_layer else ():
            prepare_layer(layer)

    def forward(batches, model, return_schedule_plan=False):
        text, future = next(batches), torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
        call = model.build_schedule_plan if return_schedule_plan else model
        output = call(text[:, :-1], torch.arange(TOKENS)[None], future, labels=text[:, 1:])
        return output, lambda losses: (losses.mean(), losses.detach().mean())

    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    optimizer = torch.optim.SGD(torch.nn.ModuleList(chunks).parameters(), lr=0.1)
    losses = []
    for texts in torch.randint(64, (steps, 4, 1, TOKENS + 1), generator=generator):
        optimizer.zero_grad()
        losses += get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(texts) for _ in chunks],
            model=chunks,
            num_microbatches=4,
            seq_length=TOKENS,
            micro_batch_size=1,
            forward_only=False,
        )
        optimizer.step()
    return [*losses, *gradients(*chunks)], chunks[0].decoder.layers[0].mlp


def config_for(mode, **more):
    """Two nodes, and a slow NIC, so that even balanced traffic is worth relaying."""
    path = topology_file(2, dist.get_world_size() // 2, links={"node0.nic0": "1 kB/s"})
    return nimble_moe.Config(mode, path, min_bytes=0, **more)


def compare(run, settings, served_by="DedupDispatcher"):
    """Exact mode must be stock bit for bit, and dedup mode within rounding."""
    want, layer = run(small_config(**settings))
    assert type(layer.token_dispatcher).__name__ == "MoEAlltoAllTokenDispatcher"
    names = list(layer.state_dict())
    for mode, kind in (("exact", "ExactDispatcher"), ("dedup", served_by)):
        nimble_moe.megatron.enable(config_for(mode))
        before = nimble_moe.metrics()["nimble/exchanges"]
        got, layer = run(small_config(**settings))
        nimble_moe.megatron.disable()
        assert nimble_moe.metrics()["nimble/exchanges"] > before
        assert (type(layer.token_dispatcher).__name__, list(layer.state_dict())) == (kind, names)
        for a, b in zip(got, want, strict=True):
            if kind == "ExactDispatcher":
                assert_same_bits(a, b)
            else:
                rounding = 0.02 if layer.config.params_dtype == torch.bfloat16 else 1e-5
                assert (a - b).float().norm() <= rounding * b.float().norm(), settings


BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
SHARED = {"moe_shared_expert_intermediate_size": 16}
LAYER_SETTINGS = (
    {},
    {"num_moe_experts": 4, "moe_router_topk": 2},
    {"moe_router_topk": 1, "moe_router_pre_softmax": True, "moe_apply_probs_on_input": True},
    {
        "moe_router_score_function": "sigmoid",
        "moe_router_num_groups": 2,
        "moe_router_group_topk": 1,
    },
    SHARED,
    SHARED | {"moe_shared_expert_overlap": True},
    SHARED | {"moe_shared_expert_overlap": True, "moe_shared_expert_gate": True},
    {"moe_expert_capacity_factor": 0.7},
    {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    BF16,
    BF16 | {"moe_router_dtype": "fp32"},
    {"moe_router_dtype": "fp64"},
)


def padded_for_fp8(config):
    """Real fp8 needs Transformer Engine, so only the padding is switched on."""
    from megatron.core.transformer.moe import token_dispatcher

    from nimble_moe.megatron import dedup

    config.moe_router_padding_for_quantization = True
    for module in (token_dispatcher, dedup):
        module.get_align_size_for_quantization = lambda config: 8
    seen = []

    def check(module, inputs):
        if type(module).__name__ == "SequentialMLP":
            seen.extend(inputs[1].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(check):
        results = through_a_layer(config, tokens=(TOKENS, 16))
    assert seen and not any(count % 8 for count in seen)
    return results


def layers(layout):
    base = start(**layout)
    for settings in LAYER_SETTINGS:
        compare(through_a_layer, base | settings)
    padded = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
    compare(through_a_layer, base | padded, served_by="ExactDispatcher")
    compare(partial(through_a_layer, collapse=True), base | {"moe_router_topk": 2})
    if not base["sequence_parallel"]:
        compare(partial(through_a_layer, tokens=(8 << dist.get_rank() % 2,)), base)
    compare(padded_for_fp8, base)
    return nimble_moe.metrics()["nimble/bytes_relayed"]


def grouped_experts():
    """Megatron's GroupedMLP, with plain torch in the place of its CUDA-only grouped GEMM."""
    from megatron.core.transformer.moe import experts

    def gmm(rows, weights, counts, trans_b):
        assert counts.dtype == torch.int64
        return torch.cat([a @ b for a, b in zip(rows.split(counts.tolist()), weights, strict=True)])

    experts.gg = SimpleNamespace(ops=SimpleNamespace(gmm=gmm), assert_grouped_gemm_is_available=int)
    settings = start() | BF16 | {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}
    assert type(build_layer(small_config(**settings)).experts) is experts.GroupedMLP
    compare(through_a_layer, settings)


def context_parallel():
    compare(through_a_layer, start(cp=2))


def schedules(layout, settings):
    base = start(**layout) | {"num_layers": 4, "pipeline_dtype": torch.float32}

    def run(config):
        # Megatron allows overlap only in 16 bits, where rounding would change the routing.
        config.overlap_moe_expert_parallel_comm = overlap
        return through_a_schedule(config)

    overlap = settings.pop("overlap_moe_expert_parallel_comm", False)
    compare(run, base | settings)


def nothing_outlives_backward():
    settings = start() | {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
    nimble_moe.megatron.enable(config_for("dedup"))
    layer, seen = build_layer(small_config(**settings)), []
    layer.experts.register_forward_pre_hook(lambda _, inputs: seen.extend(map(weakref.ref, inputs)))
    gc.disable()
    layer(torch.randn(8, 1, 16, requires_grad=True))[0].sum().backward()
    assert [each() for each in seen] == [None] * 6
