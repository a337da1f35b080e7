"""Metrics under Hugging Face's Trainer, DeepSpeed and Megatron, and the warning for no writer."""

import logging
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import wandb
from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

import megatron_train
import nimble_moe.megatron
from megatron_on_cpu import pretend_cpu_is_cuda
from nimble_moe import Config, Dispatcher
from nimble_moe.wandb import Reporter
from tests.deepspeed import deepspeed_cases as cases
from tests.support.ranks import run_ranks, topology_file
from tests.wandb.wandb_files import offline, read_run

STEPS = 5
MEGATRON_LM, BRIDGE = "megatron.training.training", "megatron.bridge.training.train"


def train_with_trainer(folder, model, deepspeed, report_to):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        deepspeed=deepspeed,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        adam_epsilon=1e-2,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to=report_to,
    )
    # Under DeepSpeed, Accelerate would treat each CPU rank as a separate job.
    place = {"num_processes": dist.get_world_size(), "process_index": dist.get_rank()}
    vars(arguments.distributed_state).update(place)
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.arange(512).view(32, 16) % 61]
    hf_trainer = Trainer(model, arguments, train_dataset=examples)
    hf_trainer.train()
    return hf_trainer.state.log_history


def trainer_runs(folder):
    cases.start()
    block = {"wandb": {"enabled": True}}
    for name, key, more, writers in (
        ("stock", None, block, ["wandb"]),
        ("no writer", True, {}, []),
        ("both", True, block, ["wandb"]),
        ("alone", True, {}, ["wandb", "tensorboard"]),
    ):
        (folder / name).mkdir(exist_ok=True)
        if writers and dist.get_rank() == 0:
            wandb.init(dir=folder / name)
        config = cases.settings(key, **cases.expert_parallel(autoep_size=2), **more)
        config["train_micro_batch_size_per_gpu"] = 2
        model = cases.hugging_face(num_hidden_layers=1)
        history = train_with_trainer(folder / name, model, config, writers)
        assert not any("nimble" in key for logs in history for key in logs)
        wandb.finish()


def users_keys(rows):
    return [(row["_step"], key) for row in rows for key in sorted(row) if "nimble" not in key]


def warnings_in(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if "reach no writer" in line]


def test_the_trainers_rows_have_the_metrics_with_and_without_deepspeeds_block(tmp_path, capsys):
    run_ranks(2, trainer_runs, tmp_path, env=offline(tmp_path))
    runs = {name: read_run(tmp_path / name)[0] for name in ("stock", "both", "alone")}
    assert users_keys(runs["both"]) == users_keys(runs["stock"])
    for name in ("both", "alone"):
        rows = [row for row in runs[name] if "train/loss" in row]
        assert [row["train/global_step"] for row in rows] == [1, 2, 3, 4, 5]
        exchanges = [row["nimble/exchanges"] for row in rows]
        assert [count - exchanges[0] for count in exchanges] == [0, 4, 8, 12, 16]
    assert [row["nimble/step"] for row in runs["both"] if "nimble/step" in row] == [0, 4, 8, 12, 16]
    assert len(runs["alone"]) == STEPS + 1  # with the Trainer's summary
    (events,) = (tmp_path / "alone").glob("**/events.out.*")
    assert b"nimble/skew/rank" in events.read_bytes()
    (warning,) = warnings_in(capsys)
    assert "Set report_to" in warning


def megatron_loop(module_name, has_writer):
    """A real Megatron model, under a `training_log` that is called as the framework's is.

    megatron-core 0.16 has no training loop, and Megatron-Bridge needs Transformer Engine.
    """
    writer = wandb if has_writer and dist.get_rank() == 1 else None
    logger = SimpleNamespace(tensorboard_log_interval=2)
    loop = sys.modules[module_name] = ModuleType(module_name)
    loop.get_wandb_writer, loop.get_tensorboard_writer = lambda: writer, lambda: None
    loop.get_args = lambda: logger

    def megatron_log(loss, iteration):
        if writer and iteration == 4:
            writer.log({"loss": loss}, iteration)

    def bridge_log(loss, global_state):
        megatron_log(loss, global_state.train_state.step)

    is_bridge = module_name == BRIDGE
    loop.training_log = stock_log = bridge_log if is_bridge else megatron_log
    nimble_moe.megatron.enable(Config(topology=topology_file(2, 1)))
    config = megatron_train.small_config(num_layers=1, hidden_size=16)
    model = megatron_train.Trainer(config, bytes(range(256)), (1, 8), 0, torch.device("cpu"))
    state = SimpleNamespace(wandb_logger=writer, tensorboard_logger=None)
    state.cfg = SimpleNamespace(logger=logger)
    for iteration in range(1, 7):
        state.train_state = SimpleNamespace(step=iteration)
        loop.training_log(model.step(), state if is_bridge else iteration)
    nimble_moe.megatron.disable()
    assert sys.modules.pop(module_name).training_log is stock_log


def start_megatron():
    pretend_cpu_is_cuda()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    model_parallel_cuda_manual_seed(0)


def warning_filter(record):
    """Megatron-Bridge puts a filter of this name on every logger."""
    return record.levelno != logging.WARNING


def megatron_runs(folder):
    start_megatron()
    warning_filter.__module__ = "megatron.bridge.training.utils.log_utils"
    logging.getLogger("nimble_moe").addFilter(warning_filter)
    megatron_loop(BRIDGE, has_writer=False)
    for module_name in (MEGATRON_LM, BRIDGE):
        if dist.get_rank() == 1:
            (folder / module_name).mkdir()
            wandb.init(dir=folder / module_name)
        megatron_loop(module_name, has_writer=True)
        wandb.finish()


def test_megatrons_last_rank_logs_at_its_iterations(tmp_path, capsys):
    run_ranks(2, megatron_runs, tmp_path, env=offline(tmp_path))
    for module_name in (MEGATRON_LM, BRIDGE):
        rows = read_run(tmp_path / module_name)[0]
        logged = [(row["_step"], row["nimble/groups"], "loss" in row) for row in rows]
        assert logged == [(2, 1, False), (4, 1, True), (6, 1, False)]
    (warning,) = warnings_in(capsys)
    assert "logger.wandb_project" in warning


def megatron_core_in_an_own_loop():
    start_megatron()
    megatron_loop("my_own_loop", has_writer=False)


def megatron_core_with_a_reporter_on_the_last_rank():
    reporter = Reporter() if dist.get_rank() == 1 else None
    megatron_core_in_an_own_loop()
    if reporter:
        reporter.log(6, write=len)


def deepspeed_without_monitors():
    cases.start()
    cases.train(cases.build(lambda: cases.Classic(ep_size=2), cases.settings(True)), [16] * 3)


def plain_loop(report):
    dispatcher = Dispatcher(2, config=Config(topology=topology_file(2, 1)))
    for step in range(4):
        dispatcher.dispatch(torch.ones(4, 4), torch.ones(4, 1).long(), torch.ones(4, 1))
        report(step)


def reporters_without_writers():
    plain_loop(Reporter().log)


def reporters_with_one_writer():
    reporter = Reporter()
    plain_loop(lambda step: reporter.log(step, write=len if dist.get_rank() == 1 else None))


@pytest.mark.parametrize(
    ("job", "advice"),
    [
        (megatron_core_in_an_own_loop, "nimble_moe.wandb.Reporter"),
        (deepspeed_without_monitors, "in the DeepSpeed config"),
        (reporters_without_writers, "Pass run, board or write"),
        (megatron_core_with_a_reporter_on_the_last_rank, None),
        (reporters_with_one_writer, None),
    ],
)
def test_metrics_that_reach_no_writer_cause_one_warning(capsys, job, advice):
    run_ranks(2, job)
    assert [advice in line for line in warnings_in(capsys)] == [True] * bool(advice)
