"""Adds nimble-moe's metrics to the W&B run and TensorBoard of Megatron-LM and Megatron-Bridge.

It wraps their `training_log`, so the metrics appear at the same iterations as the loss.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from nimble_moe.wandb.missing_writer import WriterCheck, expect_writer, mark
from nimble_moe.wandb.reporter import FrameworkReporter
from nimble_moe.wandb.rows import add_at_step

# A program may import a training loop and still run its own. That shows after this many optimizer
# steps without a call of `training_log`, which is far more than one iteration takes.
_OPTIMIZER_STEPS_WITHOUT_LOG = 50


class _LogCall(NamedTuple):
    """What one call of `training_log` logs to. A writer is None on ranks that do not log."""

    iteration: int
    interval: int  # the writers get every iteration that is a multiple of this
    wandb: Any  # the wandb module, or a run
    board: Any


class _TrainingLoop(NamedTuple):
    """How to follow one framework's `training_log`."""

    modules: tuple[str, ...]  # that call it by its bare name, or from which a script imports it
    parameter: str  # that it must have
    read_call: Callable[[Any, Any], _LogCall]  # from the module, and that parameter's value
    advice: str


def _read_megatron_call(training: Any, iteration: int) -> _LogCall:
    interval = training.get_args().tensorboard_log_interval
    writers = training.get_wandb_writer(), training.get_tensorboard_writer()
    return _LogCall(iteration, interval, *writers)


def _read_bridge_call(_: Any, state: Any) -> _LogCall:
    interval = state.cfg.logger.tensorboard_log_interval
    return _LogCall(state.train_state.step, interval, state.wandb_logger, state.tensorboard_logger)


_LOOPS = (
    _TrainingLoop(
        ("megatron.training.training",),
        "iteration",
        _read_megatron_call,
        "Add --tensorboard-dir, or --wandb-project and --wandb-exp-name.",
    ),
    _TrainingLoop(
        (
            "megatron.bridge.training.train",
            "megatron.bridge.training.train_megatron_mimo",
            "megatron.bridge.training.utils.train_utils",
        ),
        "global_state",
        _read_bridge_call,
        "Set logger.tensorboard_dir, or logger.wandb_project and logger.wandb_exp_name.",
    ),
)


def install() -> None:
    """Wrap `training_log` in the training loops that have been imported, unless it is wrapped.

    A program with its own training loop logs for itself, and is warned once if it does not.
    """
    _show_warnings()
    has_loop = False
    for loop in _LOOPS:
        for module in map(sys.modules.get, loop.modules):
            has_loop |= _wrap_training_log(module, loop)
    if has_loop:
        expect_writer(num_steps=_OPTIMIZER_STEPS_WITHOUT_LOG)
    else:
        expect_writer()


def uninstall() -> None:
    """Restore each `training_log` that `install` has wrapped."""
    for loop in _LOOPS:
        for name in loop.modules:
            module: Any = sys.modules.get(name)
            if stock_log := getattr(getattr(module, "training_log", None), "without_nimble", None):
                module.training_log = stock_log


def _show_warnings() -> None:
    """Take off our logger the filter with which Megatron-Bridge hides all warnings by default."""
    log = logging.getLogger("nimble_moe")
    for log_filter in list(log.filters):
        name = getattr(log_filter, "__name__", None)
        if name == "warning_filter" and log_filter.__module__.startswith("megatron."):
            log.removeFilter(log_filter)


def _wrap_training_log(module: Any, loop: _TrainingLoop) -> bool:
    """Wrap the module's `training_log`, if it has one of the known form. Return whether it has."""
    stock_log = getattr(module, "training_log", None)
    if stock_log is None:
        return False
    if hasattr(stock_log, "without_nimble"):
        return True
    parameter_names = list(inspect.signature(stock_log).parameters)
    if loop.parameter not in parameter_names:
        return False
    reporter = FrameworkReporter(add_at_step)
    writer_check = WriterCheck(loop.advice)

    @wraps(stock_log)
    def training_log(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
        call = loop.read_call(module, arguments[loop.parameter])
        if call.wandb or call.board:
            mark("writer")
            if call.iteration % call.interval == 0:
                reporter.log(call.iteration, call.wandb, call.board)
        writer_check.count_step()
        return stock_log(*args, **kwargs)

    training_log.without_nimble = stock_log  # type: ignore[attr-defined]
    module.training_log = training_log
    return True
