"""Our metrics in DeepSpeed's own monitors, at each sample count at which it logs its loss."""

import sys
from typing import Any

from nimble_moe.wandb import Reporter

_LOSS = "Train/Samples/train_loss"


def install(engine: Any) -> None:
    monitor, reporter = engine.monitor, Reporter()
    if not monitor.enabled or engine.global_rank != 0:
        return
    stock = monitor.write_events
    board = getattr(monitor.tb_monitor, "summary_writer", None)
    others = [each for each in (monitor.csv_monitor, monitor.comet_monitor) if each is not None]

    def report(step: int) -> None:
        def write(numbers: dict[str, float]) -> None:
            for other in others:
                other.write_events([(key, value, step) for key, value in numbers.items()])

        # Straight to the run: DeepSpeed's W&B monitor would make one call for each key.
        run = sys.modules["wandb"].run if monitor.wandb_monitor is not None else None
        reporter.log(step, run, board, write)

    def write_events(events: list[tuple[str, Any, int]]) -> None:
        for step in [step for name, _, step in events if name == _LOSS]:
            report(step)
        stock(events)

    monitor.write_events = write_events
