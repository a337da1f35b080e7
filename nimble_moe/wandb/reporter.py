"""Logs the whole job's metrics from one rank. Whatever a writer does, training goes on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nimble_moe.health.status import SlowLink
from nimble_moe.telemetry.metrics import flatten, slow_links
from nimble_moe.telemetry.publisher import job_metrics, job_pictures
from nimble_moe.telemetry.time_budget import TimeBudget

log = logging.getLogger("nimble_moe")
_PER_LAYER = ("nimble/expert_skew/", "nimble/rank_skew/")


class Reporter:
    """Call `log` on one rank, just before the step's own metrics are logged.

    Series of single layers, and pictures, are logged as often as their share of the time allows.
    """

    def __init__(self) -> None:
        self._layers, self._pictures = TimeBudget(0.002), TimeBudget(0.002)
        self._alerted: set[str] = set()
        self._failed: set[str] = set()

    def log(
        self, step: int, run: Any = None, board: Any = None,
        write: Callable[[dict[str, float]], object] | None = None,
    ) -> None:  # fmt: skip
        """`run` is W&B's, `board` is a TensorBoard SummaryWriter, and `write` takes the numbers."""
        with self._guarded("gathering metrics"):
            news = job_metrics()
            numbers = flatten(news)
            layers = {key: numbers.pop(key) for key in [*numbers] if key.startswith(_PER_LAYER)}
            self._write(numbers, step, run, board, write)
            if layers and self._layers.is_due():
                with self._layers.spending():
                    self._write(layers, step, run, board, write)
            if run is not None:
                self._alert(run, slow_links(news))
            if numbers["nimble/groups"] and (run or board) and self._pictures.is_due():
                self._show(step, run, board)

    def _write(
        self, numbers: dict[str, float], step: int, run: Any, board: Any, write: Any
    ) -> None:
        if run is not None:
            with self._guarded("logging to W&B"):
                run.log(numbers, step=step, commit=False)  # or W&B drops the step's other metrics
        if board is not None:
            with self._guarded("logging to TensorBoard"):
                for key, value in numbers.items():
                    board.add_scalar(key, value, step)
        if write is not None:
            with self._guarded("logging"):
                write(numbers)

    def _alert(self, run: Any, links: list[SlowLink]) -> None:
        """Once for each link, until it has recovered."""
        new = [link for link in links if link.name not in self._alerted]
        self._alerted = {link.name for link in links}
        if new:
            text = "\n".join(str(link).replace("`", "'") for link in new[:10])
            with self._guarded("alerting"):  # a code block keeps names from being read as markup
                title = f"nimble-moe: {new[0].link} is degraded"[:64]
                run.alert(title=title, text=f"```\n{text}\n```", level="WARN")

    def _show(self, step: int, run: Any, board: Any) -> None:
        with self._guarded("logging pictures"):
            from nimble_moe.wandb.pictures import draw, pixels

            if "traffic" not in (snapshots := job_pictures()):
                return
            with self._pictures.spending():
                images: dict[str, np.ndarray] = {
                    f"nimble/pictures/{name}": pixels(figure)
                    for name, figure in draw(snapshots).items()
                }
                for key, image in images.items() if board is not None else ():
                    board.add_image(key, image, step, dataformats="HWC")
                if run is not None:
                    from wandb import Image

                    run.log(
                        {k: Image(image) for k, image in images.items()}, step=step, commit=False
                    )

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._failed:
                self._failed.add(what)
                log.warning("nimble-moe: %s failed (%r). Training goes on.", what, error)
