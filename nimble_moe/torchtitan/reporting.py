"""Adds nimble-moe's metrics to torchtitan's W&B run and TensorBoard.

It wraps `MetricsProcessor.log`, so the metrics appear at the same steps as the loss, and come from
the rank that logs the loss.
"""

import logging
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any

import torch.distributed as dist
from torchtitan.components.metrics import MetricsProcessor, TensorBoardLogger, WandBLogger

from nimble_moe.group.log_once import is_first_in_job
from nimble_moe.patching import patch_attribute
from nimble_moe.wandb.reporter import FrameworkReporter
from nimble_moe.wandb.rows import add_at_step

log = logging.getLogger("nimble_moe")


def patch_log() -> AbstractContextManager:
    """Return a context in which torchtitan logs nimble-moe's metrics too."""
    stock_log = MetricsProcessor.log
    reporter = FrameworkReporter(add_at_step)
    warn_once = cache(_warn_of_no_writer)

    @wraps(stock_log)
    def log_step(processor: Any, step: int, *args: Any, **kwargs: Any) -> Any:
        if not (processor.config.enable_wandb or processor.config.enable_tensorboard):
            warn_once()
        run = board = None
        for logger in getattr(processor.logger, "_loggers", ()):  # only the logging rank has any
            if isinstance(logger, WandBLogger):
                run = logger.wandb.run
            elif isinstance(logger, TensorBoardLogger):
                board = logger.writer
        if run is not None or board is not None:
            reporter.log(step, run, board)
        return stock_log(processor, step, *args, **kwargs)

    return patch_attribute(MetricsProcessor, "log", log_step)


def is_first_to_say(subject: str) -> bool:
    """Do as `is_first_in_job`, also in a dry run on the fake backend, whose store is a dummy."""
    return not dist.is_initialized() or dist.get_backend() == "fake" or is_first_in_job(subject)


def _warn_of_no_writer() -> None:
    if is_first_to_say("no writer"):
        log.warning(
            "nimble-moe: its metrics reach no writer. "
            "Add --metrics.enable_wandb or --metrics.enable_tensorboard."
        )
