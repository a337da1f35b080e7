"""Adds nimble-moe's metrics to Megatron's W&B run and TensorBoard.

It wraps Megatron's `training_log`, so the metrics appear at the same iterations as the loss.
"""

import inspect
import sys
from functools import wraps
from typing import Any

from nimble_moe.wandb import Reporter

_TRAINING_MODULE = "megatron.training.training"


def install() -> None:
    """Wrap `training_log`, unless it is wrapped already.

    A program with its own training loop has not imported Megatron's, and is left to log for itself.
    """
    training: Any = sys.modules.get(_TRAINING_MODULE)
    stock_log = getattr(training, "training_log", None)
    if stock_log is None or hasattr(stock_log, "without_nimble"):
        return
    parameter_names = list(inspect.signature(stock_log).parameters)
    if "iteration" not in parameter_names:
        return
    reporter = Reporter()

    @wraps(stock_log)
    def training_log(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
        iteration = arguments["iteration"]
        wandb = training.get_wandb_writer()  # usually the wandb module, and not its run
        board = training.get_tensorboard_writer()
        if (wandb or board) and iteration % training.get_args().tensorboard_log_interval == 0:
            reporter.log(iteration, getattr(wandb, "run", wandb), board)
        return stock_log(*args, **kwargs)

    training_log.without_nimble = stock_log  # type: ignore[attr-defined]
    training.training_log = training_log


def uninstall() -> None:
    """Restore Megatron's own `training_log`, if `install` has wrapped it."""
    training: Any = sys.modules.get(_TRAINING_MODULE)
    current_log = getattr(training, "training_log", None)
    if stock_log := getattr(current_log, "without_nimble", None):
        training.training_log = stock_log
