"""Adds nimble-moe's metrics to the W&B run and the TensorBoard of Hugging Face's Trainer.

The integrations never see the Trainer, so they cannot give it a callback. Two methods of its
CallbackHandler are wrapped instead. The Trainer's own logs, its console output and its saved state
stay as they are.
"""

import sys
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from nimble_moe.wandb.missing_writer import expect_writer, mark
from nimble_moe.wandb.reporter import FrameworkReporter
from nimble_moe.wandb.rows import add_to_open_row

_ADVICE = 'Set report_to to "wandb" or "tensorboard" in the TrainingArguments.'


def install() -> None:
    """Make every Trainer log nimble-moe's metrics, even one that has been built already.

    Call it on every rank, when the model is built. It is not collective, and a second call changes
    nothing. A job that then trains without any writer is warned once, with a Trainer or without.
    """
    expect_writer()
    callbacks = sys.modules.get("transformers.trainer_callback")  # imported with the Trainer
    if callbacks is not None and not hasattr(callbacks.CallbackHandler.on_log, "logs_nimble"):
        _wrap_handler(callbacks.CallbackHandler)


def _wrap_handler(handler_class: Any) -> None:
    stock_on_train_begin = handler_class.on_train_begin
    stock_on_log = handler_class.on_log
    reporter = FrameworkReporter(add_to_open_row)
    last_steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by handler

    @wraps(stock_on_train_begin)
    def on_train_begin(handler: Any, args: Any, state: Any, *more: Any, **kwargs: Any) -> Any:
        control = stock_on_train_begin(handler, args, state, *more, **kwargs)  # opens the writers
        last_steps.pop(handler, None)
        expect_writer(_ADVICE)
        if state.is_world_process_zero and any(_find_writers(handler)):
            mark("writer")  # the first log may be hundreds of steps away
        return control

    @wraps(stock_on_log)
    def on_log(handler: Any, args: Any, state: Any, *more: Any, **kwargs: Any) -> Any:
        # An evaluation and the final summary may be logged at the same step as the loss.
        if state.is_world_process_zero and last_steps.get(handler) != state.global_step:
            run, board = _find_writers(handler)
            if run or board:
                last_steps[handler] = state.global_step
                reporter.log(state.global_step, run, board)
        return stock_on_log(handler, args, state, *more, **kwargs)

    on_log.logs_nimble = True  # type: ignore[attr-defined]
    handler_class.on_train_begin = on_train_begin
    handler_class.on_log = on_log


def _find_writers(handler: Any) -> tuple[Any, Any]:
    """Return the W&B run and the SummaryWriter of the handler's callbacks. Each may be None."""
    run = board = None
    for callback in handler.callbacks:
        class_names = {base.__name__ for base in type(callback).__mro__}
        if "WandbCallback" in class_names:
            run = getattr(sys.modules.get("wandb"), "run", None)
        elif "TensorBoardCallback" in class_names:
            board = getattr(callback, "tb_writer", None)
    return run, board
