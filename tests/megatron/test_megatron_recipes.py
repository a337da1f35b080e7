"""Published recipes, with `--moe-dispatcher nimble` added, under Megatron's own parser and checks.

They need `megatron.training`, which the wheel has from megatron-core 0.17.1, and skip otherwise.
"""

import dataclasses
import importlib.util
import sys
from unittest.mock import patch

import pytest
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.transformer_config import TransformerConfig

import nimble_moe.megatron
from megatron_train import small_config
from nimble_moe.megatron import dedup, hook, support
from tests.megatron import megatron_cases as cases
from tests.megatron import stand_ins
from tests.megatron.recipes import RECIPES
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("megatron.training"), reason="needs megatron.training"
)

REST_OF_A_JOB = """
    --hidden-size 4096 --num-attention-heads 32 --seq-length 4096 --max-position-embeddings 4096
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear --bf16
    --micro-batch-size 1 --train-iters 10 --lr 1e-4 --hidden-dropout 0 --attention-dropout 0
    --mock-data --tokenizer-type NullTokenizer --vocab-size 1024 --no-rope-fusion
    --use-distributed-optimizer --expert-tensor-parallel-size 1
"""


def parse_and_check(name):
    """Run Megatron's parser, its checks of the flags and its checks of the config."""
    from megatron.training import arguments

    ep_size, flags = RECIPES[name]
    command = f"train {REST_OF_A_JOB} {flags} --expert-model-parallel-size {ep_size}"
    argv = [*command.split(), "--moe-dispatcher", "nimble"]
    with stand_ins.for_config_checks(ep_size), patch.object(sys, "argv", argv):
        args = arguments.validate_args(arguments.parse_args(nimble_moe.megatron.add_arguments))
        return args, arguments.core_transformer_config_from_args(args)


# What needs Transformer Engine's kernels, and so cannot train on a CPU.
GPU_ONLY_FIELDS = {"moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion"}
GPU_ONLY_FIELDS |= {"moe_router_aux_loss_fusion"}
GPU_ONLY_RECOMPUTE = {"moe_act", "mla_up_proj"}


def small_version(args):
    """A recipe's settings for a narrow model of two MoE layers, with all of its experts."""
    kept = ("moe_", "mtp_num", "recompute_", "cuda_graph_impl", "cuda_graph_modules", "overlap_moe")
    settings = {
        field.name: False if field.name in GPU_ONLY_FIELDS else getattr(args, field.name)
        for field in dataclasses.fields(TransformerConfig)
        if field.name.startswith(kept) and hasattr(args, field.name)
    }
    settings |= {
        "num_moe_experts": args.num_experts,
        "fp8": args.fp8,
        "fp8_recipe": args.fp8_recipe,
    }
    settings |= {"moe_ffn_hidden_size": 16, "moe_layer_freq": 1}
    if args.moe_shared_expert_intermediate_size:
        settings["moe_shared_expert_intermediate_size"] = 16
    if args.recompute_modules:
        settings["recompute_modules"] = sorted({*args.recompute_modules} - GPU_ONLY_RECOMPUTE)
    return settings


def check_at_full_size():
    """For each recipe, the class that its layers get and the settings of its small version."""
    cases.start(ep=1)
    results = {}
    for name in RECIPES:
        args, config = parse_and_check(name)
        support.check_supported(config)
        assert not support.why_not_dedup(config), name
        results[name] = hook._dispatcher_class(nimble_moe.Config(), config), small_version(args)
    return results


@pytest.fixture(scope="module")
def checked():
    return run_ranks(1, check_at_full_size)[0]


def test_megatrons_checks_accept_every_recipe_in_dedup_mode(checked):
    assert [kind for kind, _ in checked.values()] == [dedup.DedupDispatcher] * len(RECIPES)


def trained(settings, steps=2):
    """Train in dedup mode, and then under stock alltoall without graphs, in fp32."""
    base = cases.start()
    stand_ins.fake_norm_recompute()
    for module in (token_dispatcher, dedup):
        module.get_align_size_for_quantization = lambda config: 4
    nimble_moe.megatron.enable(cases.config_for("dedup"))
    # Megatron allows overlap only in 16 bits, where rounding would change the routing.
    overlap = settings.pop("overlap_moe_expert_parallel_comm")
    with stand_ins.for_config_checks():
        config = small_config(**base | settings)
    config.overlap_moe_expert_parallel_comm = overlap
    config.fp8 = None  # its padding stays
    graph = stand_ins.fake_transformer_engine_graph if config.cuda_graph_impl != "none" else None
    got, layer = cases.through_a_schedule(config, steps, graph)
    assert isinstance(layer.token_dispatcher, dedup.DedupDispatcher)

    nimble_moe.megatron.disable()
    config.cuda_graph_impl, config.cuda_graph_modules = "none", []
    config.moe_router_padding_for_quantization = False  # which only adds rows of weight 0
    want, layer = cases.through_a_schedule(config, steps)
    assert type(layer.token_dispatcher) is token_dispatcher.MoEAlltoAllTokenDispatcher
    for a, b in zip(got, want, strict=True):
        assert (a - b).norm() <= 1e-4 * b.norm()
    return max(float(abs(got[i] / want[i] - 1)) for i in range(4 * steps))


@pytest.mark.parametrize("name", RECIPES)
def test_a_small_version_of_the_recipe_trains_as_under_stock(checked, name):
    differences = run_ranks(4, trained, checked[name][1])
    print(f"{name}: the losses differ from stock's by at most {max(differences):.1e}")
