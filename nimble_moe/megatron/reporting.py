"""Our metrics in Megatron's own W&B run and TensorBoard, at its iteration and its interval."""

import inspect
import sys
from functools import wraps
from typing import Any

from nimble_moe.wandb import Reporter

_TRAINING = "megatron.training.training"


def install() -> None:
    """A loop that is not Megatron's has no such module, and logs for itself."""
    training: Any = sys.modules.get(_TRAINING)
    if not hasattr(training, "training_log") or hasattr(training.training_log, "without_nimble"):
        return
    stock, reporter = training.training_log, Reporter()
    if "iteration" not in (names := list(inspect.signature(stock).parameters)):
        return

    @wraps(stock)
    def training_log(*args: Any, **kwargs: Any) -> Any:
        iteration = (dict(zip(names, args, strict=False)) | kwargs)["iteration"]
        wandb, board = training.get_wandb_writer(), training.get_tensorboard_writer()
        if (wandb or board) and iteration % training.get_args().tensorboard_log_interval == 0:
            reporter.log(iteration, getattr(wandb, "run", wandb), board)
        return stock(*args, **kwargs)

    training_log.without_nimble = stock  # type: ignore[attr-defined]
    training.training_log = training_log


def uninstall() -> None:
    training: Any = sys.modules.get(_TRAINING)
    if stock := getattr(getattr(training, "training_log", None), "without_nimble", None):
        training.training_log = stock
