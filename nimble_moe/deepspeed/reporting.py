"""Adds nimble-moe's metrics to DeepSpeed's monitors: W&B, TensorBoard, CSV and Comet.

It wraps the monitor's `write_events`, so the metrics appear at the same steps as the loss. For
DeepSpeed, a step of the monitors is the number of samples so far.
"""

import sys
from typing import Any

from nimble_moe.wandb import Reporter

_LOSS_EVENT = "Train/Samples/train_loss"


def install(engine: Any) -> None:
    """Wrap the engine's monitor, if it has one enabled and this is the rank that logs."""
    monitor = engine.monitor
    if not monitor.enabled or engine.global_rank != 0:
        return
    reporter = Reporter()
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
