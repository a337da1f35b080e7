"""Adds nimble-moe's metrics to DeepSpeed's monitors: W&B, TensorBoard, CSV and Comet.

It wraps the monitor's `write_events`, so the metrics appear at the same steps as the loss. For
DeepSpeed, a step of the monitors is the number of samples so far. Under Hugging Face's Trainer, the
Trainer's writers get the metrics too.
"""

import sys
from typing import Any

from nimble_moe.wandb import trainer
from nimble_moe.wandb.missing_writer import OWN_LOOP_ADVICE, expect_writer, mark
from nimble_moe.wandb.reporter import FrameworkReporter
from nimble_moe.wandb.rows import add_to_next_row

_LOSS_EVENT = "Train/Samples/train_loss"
_ADVICE = 'Enable "wandb", "tensorboard", "csv_monitor" or "comet" in the DeepSpeed config.'


def install(engine: Any) -> None:
    """Send the metrics to the engine's monitors and to a Trainer's writers. Call on every rank."""
    trainer.install()
    if not engine.monitor.enabled:
        expect_writer(f"{_ADVICE} {OWN_LOOP_ADVICE}")
    elif engine.global_rank == 0:
        mark("writer")
        _wrap_monitor(engine.monitor)


def _wrap_monitor(monitor: Any) -> None:
    # A script or a Trainer that logs to the same run may have moved its step past DeepSpeed's.
    reporter = FrameworkReporter(add_to_next_row)
    stock_write_events = monitor.write_events
    board = getattr(monitor.tb_monitor, "summary_writer", None)
    scalar_monitors = [
        backend for backend in (monitor.csv_monitor, monitor.comet_monitor) if backend is not None
    ]

    def report(step: int) -> None:
        def write_scalars(metrics: dict[str, float]) -> None:
            for backend in scalar_monitors:
                backend.write_events([(key, value, step) for key, value in metrics.items()])

        # Log straight to the run, because DeepSpeed's W&B monitor makes one call for each key.
        run = sys.modules["wandb"].run if monitor.wandb_monitor is not None else None
        reporter.log(step, run, board, write_scalars)

    def write_events(events: list[tuple[str, Any, int]]) -> None:
        for name, _, step in events:
            if name == _LOSS_EVENT:
                report(step)
        stock_write_events(events)

    monitor.write_events = write_events
