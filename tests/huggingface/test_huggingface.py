"""transformers' expert parallelism under FSDP2, with the stock exchange as the oracle."""

import atexit
import logging
import os
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import wandb
from transformers import AutoModelForCausalLM, GptOssConfig
from transformers.distributed import DistributedConfig, expert_parallel

import nimble_moe
import nimble_moe.huggingface
from huggingface_train import save_small_qwen
from nimble_moe import Config, NimbleError
from nimble_moe.group import registry
from tests.support.lending import lending_config, one_batch_at_a_time
from tests.support.ranks import run_ranks, topology_file
from tests.wandb.wandb_files import offline, read_run

HIDDEN = 128


def load(folder, config=None, options=None, **layout):
    """Load the model with nimble-moe under `config`, or stock's if that is None."""
    if config:
        nimble_moe.huggingface.enable(config)
    ranks = dist.get_world_size()
    layout = DistributedConfig(**{"fsdp_size": ranks, "ep_size": ranks} | layout)
    with patch("torch._C._get_accelerator", lambda: torch.device("cpu")):  # even on a CUDA build
        model = AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=layout, **options or {}
        )
    nimble_moe.huggingface.disable()
    return model.train()


def train(model, steps=2, length=16):
    """Return every step's loss, and then this rank's part of each of the last gradients."""
    tp_size = model.config.distributed_config.tp_size
    sampler = torch.Generator().manual_seed(dist.get_rank() // tp_size)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses = torch.optim.SGD(trained, lr=0.5, foreach=False), []
    for _ in range(steps):
        optimizer.zero_grad()
        batch = torch.randint(256, (1, length), generator=sampler)
        losses.append(model(input_ids=batch, labels=batch).loss)
        losses[-1].backward()
        optimizer.step()
    grads = [each.grad for each in trained]
    return [torch.stack(losses), *(getattr(grad, "_local_tensor", grad) for grad in grads)]


def assert_close(got, want, tolerance=1e-5):
    for one, other in zip(got, want, strict=True):
        assert (one - other).norm() <= tolerance * other.norm(), (one, other)


def bytes_to_each_rank():
    return sum(transport.bytes_to for transport in registry._transports.values())


def two_nodes_of_four(folder, path):
    stock_all_to_all, stock_bytes = expert_parallel.all_to_all_single_autograd, np.zeros(8, int)

    def counting_all_to_all(rows, received, sent, group):
        stock_bytes[:] += np.add(received, sent) * HIDDEN * 4  # forward and backward
        return stock_all_to_all(rows, received, sent, group)

    with patch.object(expert_parallel, "all_to_all_single_autograd", counting_all_to_all):
        want = train(load(folder))
    assert_close(train(load(folder, Config(topology=path, guard=False, monitor=False))), want)
    is_remote = np.arange(8) // 4 != dist.get_rank() // 4
    return stock_bytes[is_remote].sum(), bytes_to_each_rank()[is_remote].sum()


def test_top_8_on_two_nodes_of_four_sends_a_third_of_the_bytes(tmp_path, capsys):
    save_small_qwen(tmp_path / "model", HIDDEN, experts=32, top_k=8)
    results = run_ranks(
        8, two_nodes_of_four, tmp_path / "model", topology_file(2, 4, folder=tmp_path)
    )
    stock_bytes, our_bytes = np.sum(results, axis=0)
    assert stock_bytes >= 3 * our_bytes > 0
    assert capsys.readouterr().out.count("nimble-moe: dedup mode; 8 ranks in an expert group") == 1


def recompute(model):
    model.activation_checkpointing_enable()


def train_only_the_routers(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("mlp.gate.weight"))


def check_modes(folder, path, change=None, length=15, tolerance=1e-5, observe=False, **layout):
    """Compare one step in each mode with stock's, and return stock's results."""

    def results(config):
        model = load(folder, config, **layout)
        if change:
            change(model)
        before = nimble_moe.metrics().get("nimble/routed_rows", 0)
        trained = train(model, 1, length)
        if config and dist.get_rank() == 0:
            assert nimble_moe.metrics()["nimble/routed_rows"] > before
        return trained

    want = results(None)
    assert_close(results(Config(topology=path)), want, tolerance)
    assert_close(results(Config(topology=path, mode="exact", min_bytes=0)), want, tolerance=0)
    if observe:
        assert_close(results(Config(topology=path, observe=True)), want, tolerance=0)
    return want


def freeze_experts(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." not in name)


def lending(qwen, gpt_oss):
    one_batch_at_a_time()
    for folder, change, options, layout in (
        (qwen, None, {"experts_implementation": "eager"}, {"ep_size": 2}),
        (qwen, recompute, {}, {"fsdp_size": 2, "tp_size": 2}),
        (qwen, freeze_experts, {}, {}),
        (gpt_oss, None, {}, {}),  # its experts have biases
    ):
        results, lent = [], torch.tensor(-nimble_moe.metrics()["nimble/bytes_lent"])
        for config in (None, lending_config(1, 4, spare_experts=2)):
            model = load(folder, config, options, **layout)
            if change:
                change(model)
            results.append(train(model, 1))
        assert_close(*results)
        dist.all_reduce(lent.add_(nimble_moe.metrics()["nimble/bytes_lent"]))
        assert lent > 0, (folder, change)


def test_lending_with_biased_and_frozen_experts_and_recompute(tmp_path):
    save_small_qwen(tmp_path / "qwen", 32, experts=8, top_k=2)
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2}
    config = GptOssConfig(num_local_experts=8, num_experts_per_tok=2, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(tmp_path / "gpt-oss")
    run_ranks(4, lending, tmp_path / "qwen", tmp_path / "gpt-oss")


def layouts(folder, path):
    check_modes(folder, path, recompute, observe=True, fsdp_size=2, tp_size=2)
    check_modes(folder, path, train_only_the_routers, ep_size=2, ep_implementation="all_to_all")
    # Two of the four ranks hold no token, and some receive no row.
    check_modes(folder, path, length=2, fsdp_size=1, tp_size=4)
    # Every token takes every expert here, or rounding could change the router's choices.
    bf16 = {"dtype": torch.bfloat16, "num_experts_per_tok": 8}
    want = check_modes(folder, path, tolerance=0.05, options=bf16)

    nimble_moe.install(Config(topology=path, min_bytes=0))  # in place of `enable`
    before = nimble_moe.metrics()["nimble/exchanges"]
    assert_close(train(load(folder, options=bf16), 1, 15), want, tolerance=0)
    assert nimble_moe.metrics()["nimble/exchanges"] - before == 2 * 4  # layers and passes


def test_every_mode_equals_stock(tmp_path):
    save_small_qwen(tmp_path / "model", HIDDEN, experts=8, top_k=2)
    run_ranks(4, layouts, tmp_path / "model", topology_file(2, 2, folder=tmp_path))


def compiled(folder, path):
    want = train(load(folder))
    modes = [Config(topology=path, mode=mode) for mode in ("dedup", "exact")]
    for config in (*modes, lending_config(1, 2, spare_experts=1)):
        model = load(folder, config)
        for layer in model.model.layers:
            layer.compile(backend="aot_eager")
        before = nimble_moe.metrics()["nimble/exchanges"]
        assert_close(train(model), want)
        assert nimble_moe.metrics()["nimble/exchanges"] - before == 2 * 2 * 4
    assert nimble_moe.metrics()["nimble/bytes_lent"] > 0
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_under_torch_compile(tmp_path):
    save_small_qwen(tmp_path / "model", HIDDEN, experts=8, top_k=4)
    run_ranks(2, compiled, tmp_path / "model", topology_file(2, 1, folder=tmp_path))


def under_the_trainer(folder, path):
    from transformers import Trainer, TrainingArguments

    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    options = {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments(folder / "run", report_to="wandb", disable_tqdm=True, **options)
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.arange(768).view(48, 16) % 61]
    model = load(folder / "model", Config(topology=path))
    Trainer(model, arguments, train_dataset=examples).train()
    wandb.finish()


def test_the_trainer_logs_the_metrics_beside_its_loss(tmp_path, capsys):
    save_small_qwen(tmp_path / "model", HIDDEN, experts=4, top_k=2)
    path = topology_file(2, 1, folder=tmp_path)
    run_ranks(2, under_the_trainer, tmp_path, path, env=offline(tmp_path))
    rows = [row for row in read_run(tmp_path)[0] if "train/loss" in row]
    assert [row["nimble/exchanges"] for row in rows] == [8, 16, 24]  # two layers of four passes
    assert "reach no writer" not in capsys.readouterr().out


def models_that_are_not_reached(folder, path):
    logging.basicConfig()
    with pytest.raises(NimbleError, match=r"Ranks disagree on Config\.mode"):
        load(folder, Config(topology=path, mode=["dedup", "exact"][dist.get_rank()]))
    nimble_moe.huggingface.enable()
    for _ in range(2):
        AutoModelForCausalLM.from_pretrained(folder)
    load(folder, Config(), fsdp_size=1, tp_size=2, ep_implementation="all_reduce")
    with patch.object(atexit, "register") as register:
        nimble_moe.huggingface.enable()
    register.call_args.args[0]()  # no model has been loaded by the exit
    nimble_moe.huggingface.disable()
    earlier = load(folder)
    nimble_moe.huggingface.enable()
    assert earlier.ep_plan


def test_a_model_that_is_not_reached_gets_one_warning(tmp_path, capsys):
    save_small_qwen(tmp_path / "model", HIDDEN, experts=4, top_k=2)
    run_ranks(
        2, models_that_are_not_reached, tmp_path / "model", topology_file(2, 1, folder=tmp_path)
    )
    printed = capsys.readouterr().out
    assert printed.count("no effect on a model that was loaded before") == 1
    assert printed.count("no effect on a model whose tokens do not travel by all-to-all") == 1
    assert printed.count("no effect on a model whose experts transformers has not spread") == 2


def test_enable_refuses_what_it_cannot_patch(monkeypatch):
    with pytest.raises(NimbleError, match="config is a dict"):
        nimble_moe.huggingface.enable({"mode": "exact"})
    monkeypatch.setattr(expert_parallel.AllToAllEP, "_combine_tokens", lambda *arguments: None)
    with pytest.raises(NimbleError, match=r"have moved: AllToAllEP\._combine_tokens does not use"):
        nimble_moe.huggingface.enable()
    monkeypatch.delattr(nimble_moe.huggingface, "hook")
    monkeypatch.delitem(sys.modules, "nimble_moe.huggingface.hook")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(NimbleError, match="transformers is missing"):
        nimble_moe.huggingface.enable()
