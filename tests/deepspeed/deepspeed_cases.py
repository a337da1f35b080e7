"""Real DeepSpeed engines under many settings: stock, exact and dedup.

Like a user's script, this never imports nimble_moe. The key alone must switch it on.
"""

import copy
import os
import sys
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule
from deepspeed.utils import groups
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed_classic import join
from tests.support.ranks import assert_same_bits, topology_file

HIDDEN, EXPERTS, VOCABULARY, TOKENS = 16, 8, 64, 48


def start():
    """Set this rank up as a launcher would, on a topology of two nodes."""
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()))
    os.environ.update(WORLD_SIZE=str(dist.get_world_size()), NIMBLE_MIN_BYTES="0")
    os.environ["NIMBLE_TOPOLOGY"] = topology_file(2, dist.get_world_size() // 2, nic=1)
    join()


def metric(name):
    return sys.modules["nimble_moe"].metrics()[f"nimble/{name}"]


def settings(nimble, zero=0, **more):
    """A DeepSpeed config with this value of "nimble", or without the key for None."""
    # Adam would blow the rounding of a gradient near zero up into a whole step.
    optimizer = {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-2, "torch_adam": True}}
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": optimizer, "steps_per_print": 99}
    key = {} if nimble is None else {"nimble": nimble}
    return config | {"zero_optimization": {"stage": zero}} | key | more


class TensorParallel:
    """The part of Megatron's mpu that DeepSpeed asks for."""

    def __init__(self, size):
        grid = torch.arange(dist.get_world_size()).view(-1, size)
        for kind, members in (("model", grid), ("data", grid.T)):
            group = dist.new_subgroups_by_enumeration(members.tolist())[0]
            setattr(self, f"get_{kind}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{kind}_parallel_rank", group.rank)
            setattr(self, f"get_{kind}_parallel_world_size", group.size)


class _SumOfShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_forward):
        ctx.in_forward = in_forward
        return _SumOfShards.summed(x) if in_forward else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.in_forward else _SumOfShards.summed(grad), None

    @staticmethod
    def summed(x):
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=groups.mpu.get_model_parallel_group())
        return x


class ShardedExpert(nn.Sequential):
    """As Megatron's: it returns a bias too, and is wrong unless its peers see the same rows."""

    def forward(self, x):
        return _SumOfShards.apply(super().forward(_SumOfShards.apply(x, False)), True), None


class Block(nn.Module):
    def __init__(self, ep_size=4, recompute=None, mask=False, **moe):
        super().__init__()
        sharded = moe.get("enable_expert_tensor_parallelism", False)
        layers = nn.Linear(HIDDEN, 24), nn.GELU(), nn.Linear(24, HIDDEN)
        expert = (ShardedExpert if sharded else nn.Sequential)(*layers)
        self.moe = MoE(HIDDEN, expert, EXPERTS, ep_size, **moe)
        self.recompute, self.mask = recompute, mask
        # Equal experts would hide a misrouted token. Replicas are made equal by the engine.
        generator = torch.Generator().manual_seed(dist.get_rank())
        for weight in self.moe.deepspeed_moe.experts.parameters():
            weight.data.normal_(std=0.3, generator=generator)
        self.moe.deepspeed_moe.gate.wg.weight.data[0] += 0.3  # a hot expert, for dropping

    def forward(self, x):
        if self.recompute is None:
            return self._forward(x)
        return checkpoint(self._forward, x, use_reentrant=self.recompute)

    def _forward(self, x):
        used = (torch.arange(x.shape[1]) % 3 > 0).long() if self.mask else None
        routed, imbalance, _ = self.moe(x, used)
        return x + routed + (0.01 * imbalance).to(x.dtype)


def loss_of(logits, labels):
    loss = nn.functional.cross_entropy(logits.float()[0], labels[0], reduction="sum")
    return loss / TOKENS


class Classic(nn.Sequential):
    def __init__(self, **block):
        embed, head = nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, VOCABULARY)
        embed.weight.data[0] = 0  # a row of zeros is a real token
        super().__init__(embed, Block(**block), Block(**block), head)

    def forward(self, input_ids, labels):
        return {"loss": loss_of(super().forward(input_ids), labels)}


def hugging_face(kind="mixtral", recompute=None, **sizes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 3,
        "use_cache": False,
        "initializer_range": 0.3,
    } | sizes
    if kind == "mixtral":
        config = transformers.MixtralConfig(num_local_experts=EXPERTS, **sizes)
    else:
        config = transformers.Qwen3MoeConfig(num_experts=EXPERTS, moe_intermediate_size=16, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if recompute is not None:
        model.gradient_checkpointing_enable({"use_reentrant": recompute})
    return model


def expert_parallel(kind="mixtral", **more):
    return {"expert_parallel": {"enabled": True, "autoep_size": 4, "preset_model": kind} | more}


def build(make, config, mpu=None):
    torch.manual_seed(0)
    return deepspeed.initialize(model=make(), config=copy.deepcopy(config), mpu=mpu)[0]


def batches(engine, tokens=(TOKENS, TOKENS, 16)):
    generator = torch.Generator().manual_seed(engine.data_parallel_group.rank())
    return [torch.randint(VOCABULARY, (1, count), generator=generator) for count in tokens]


def weights(engine):
    return [getattr(each, "ds_tensor", each).detach().clone() for each in engine.parameters()]


def train(engine, tokens=(TOKENS, TOKENS, 16)):
    """The loss of each step and of an evaluation, and then the weights."""
    losses = []
    for batch in batches(engine, tokens):
        losses.append(engine(input_ids=batch, labels=batch)["loss"])
        engine.backward(losses[-1])
        engine.step()
    engine.eval()
    with torch.no_grad():
        losses.append(engine(input_ids=batch, labels=batch)["loss"])
    engine.train()
    return [*map(torch.Tensor.detach, losses), *weights(engine)]


def train_pipeline(engine):
    data = iter((batch, batch) for batch in batches(engine, [TOKENS] * 4))
    return [engine.train_batch(data), engine.train_batch(data), *weights(engine)]


def compare(name, make, config, mpu=None, run=train):
    """Exact mode gives stock's bits, and dedup mode stock's numbers."""
    results = {}
    for mode in ("stock", "exact", "dedup"):
        before = metric("exchanges")
        key = None if mode == "stock" else {"mode": mode}
        engine = build(make, settings(key, **config), mpu)
        results[mode] = run(engine)
        assert (metric("exchanges") > before) == (mode != "stock" and engine.has_moe_layers), name
    tolerance = 3e-2 if "bf16" in config else 2e-5
    for stock, exact, dedup in zip(*results.values(), strict=True):
        try:
            assert stock.isfinite().all()
            assert_same_bits(exact, stock)
            torch.testing.assert_close(dedup, stock, rtol=tolerance, atol=tolerance)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from error


BF16 = {"bf16": {"enabled": True}}
# For each case: the arguments of Block, and those of `settings`.
CLASSIC = {
    "top-1, dropping True, ZeRO 0": ({"k": 1, "drop_tokens": True}, {"zero": 0}),
    "top-1, dropping False, ZeRO 1": ({"k": 1, "drop_tokens": False}, {"zero": 1}),
    "top-2, dropping True, ZeRO 2": ({"k": 2, "drop_tokens": True}, {"zero": 2}),
    "top-2, dropping False, ZeRO 0": ({"k": 2, "drop_tokens": False}, {"zero": 0}),
    "top-4, dropping True, ZeRO 1": ({"k": 4, "drop_tokens": True}, {"zero": 1}),
    "top-4, dropping False, ZeRO 2": ({"k": 4, "drop_tokens": False}, {"zero": 2}),
    "residual": ({"k": 2, "use_residual": True}, {"zero": 1}),
    "experts with replicas": ({"k": 3, "ep_size": 2}, {"zero": 2}),
    "masked and noisy": ({"mask": True, "noisy_gate_policy": "RSample"}, {}),
    "bf16": ({"k": 3, "drop_tokens": False}, {"zero": 2} | BF16),
    "reentrant recompute": ({"k": 2, "recompute": True}, {"gradient_accumulation_steps": 2}),
    "recompute": ({"k": 2, "recompute": False}, {}),
    "timers": ({}, {"wall_clock_breakdown": True}),
}


def classic():
    start()
    for name, (block, config) in CLASSIC.items():
        compare(name, partial(Classic, **block), config)
    return metric("relayed_exchanges")


def tensor_parallel(sharded):
    start()
    mpu, gather = TensorParallel(2), deepspeed.comm.all_gather_into_tensor
    # Stock gathers a tensor into a flat one, which NCCL takes and gloo does not.
    deepspeed.comm.all_gather_into_tensor = lambda into, x, group: gather(into, x.flatten(), group)
    for k, drop in ((1, True), (2, sharded), (3, True)):
        block = {"k": k, "drop_tokens": drop, "enable_expert_tensor_parallelism": sharded}
        block["ep_size"] = 2 if sharded else 4
        compare(f"top-{k}", partial(Classic, **block), {}, mpu)
    # Stock cannot share an odd capacity between two peers.
    block["drop_tokens"] = False
    for mode in ("exact", "dedup"):
        engine = build(partial(Classic, **block), settings({"mode": mode}), mpu)
        assert all(each.isfinite().all() for each in train(engine, (13, 1)))


def pipeline():
    start()

    def make(bare_stage):
        layers = [*Classic(ep_size=2, k=2)]
        layers[3:3] = [nn.Tanh(), nn.Linear(HIDDEN, HIDDEN)] * bare_stage
        return PipelineModule(layers, 2, loss_fn=loss_of, partition_method="uniform")

    config = {"gradient_accumulation_steps": 2}
    compare("pipeline", partial(make, False), config | {"zero": 1}, run=train_pipeline)
    # Stock can clip gradients only if every stage has experts.
    config["gradient_clipping"] = 0
    compare("a stage without experts", partial(make, True), config, run=train_pipeline)


# For each case: the arguments of `hugging_face`, of `expert_parallel` and of `settings`.
AUTOEP = {
    **{f"Mixtral, ZeRO {zero}": ({}, {}, {"zero": zero}) for zero in range(4)},
    "Qwen3, replicas, ZeRO 3": ({"kind": "qwen3_moe"}, {"autoep_size": 2}, {"zero": 3}),
    "Qwen3, bf16": ({"kind": "qwen3_moe"}, {}, {"zero": 2} | BF16),
    "weights before the experts": ({}, {"score_apply": "pre", "use_grouped_mm": False}, {}),
    "idle experts": ({"num_experts_per_tok": 1, "initializer_range": 0.0}, {}, {}),
    "recompute": ({"recompute": False, "output_router_logits": True}, {}, {"zero": 1}),
    "reentrant recompute": ({"recompute": True}, {}, {}),
}


def autoep():
    start()
    for name, (model, more, config) in AUTOEP.items():
        config = config | expert_parallel(model.get("kind", "mixtral"), **more)
        compare(name, partial(hugging_face, **model), config)
    return metric("relayed_exchanges")


def folded():
    start()
    plan = {"patterns": [r".*o_proj\.weight$"], "partition_type": "skip"}
    partition = {"use_default_specs": False, "layer_specs": [plan]}
    autotp = {"tensor_parallel": {"autotp_size": 2, "partition_config": partition}}
    compare("folded", hugging_face, expert_parallel() | autotp)
