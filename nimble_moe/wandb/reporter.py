"""Logs the whole job's metrics from one rank. A writer that fails never stops the training."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from nimble_moe.health.status import SlowLink
from nimble_moe.telemetry.metrics import flatten_metrics, slow_links
from nimble_moe.telemetry.publisher import job_metrics, job_pictures
from nimble_moe.telemetry.time_budget import TimeBudget
from nimble_moe.wandb.missing_writer import WriterCheck, mark
from nimble_moe.wandb.rows import Row, add_to_next_row

log = logging.getLogger("nimble_moe")

_PER_LAYER_PREFIXES = ("nimble/expert_skew/", "nimble/rank_skew/")
_MAX_TIME_FRACTION = 0.002  # of the job's time, for per-layer metrics and again for pictures
_MAX_LINKS_PER_ALERT = 10
_MAX_ALERT_TITLE_LENGTH = 64  # W&B's limit
_NO_WRITER_ADVICE = "Pass run, board or write to Reporter.log."


class _Writers(NamedTuple):
    """The destinations that were passed to `Reporter.log`. Each may be None."""

    run: Any
    board: Any
    write: Callable[[dict[str, float]], object] | None


class Reporter:
    """Logs nimble-moe's metrics, pictures and alerts for the whole job.

    Build one on the rank that logs, and keep it for the whole run. The integrations with Megatron,
    DeepSpeed and Hugging Face's Trainer do that themselves.

    The main metrics are logged in every call of `log`. Per-layer metrics and pictures cost more, so
    each is logged only as often as fits in 0.2% of the time.
    """

    _is_built_by_user = True

    def __init__(self) -> None:
        if self._is_built_by_user:
            mark("reporter")
        self._writer_check = WriterCheck(_NO_WRITER_ADVICE, self._is_built_by_user)
        self._add_row: Callable[[Any, Row, int], None] = add_to_next_row
        self._per_layer_budget = TimeBudget(_MAX_TIME_FRACTION)
        self._picture_budget = TimeBudget(_MAX_TIME_FRACTION)
        self._alerted_links: set[str] = set()
        self._failed_actions: set[str] = set()

    def log(
        self,
        step: int,
        run: Any = None,
        board: Any = None,
        write: Callable[[dict[str, float]], object] | None = None,
    ) -> None:
        """Log the current metrics. Call it on one rank, before the step's other metrics are logged.

        It is not collective, and it does not raise: a writer that fails causes one warning, and so
        does a job in which no rank passes a writer.

        Args:
            step: The step to log at. W&B gets it as "nimble/step", and keeps the caller's own step.
            run: A W&B run. It gets metrics, pictures, and an alert when a link degrades. The first
                two join the caller's next row, whether `wandb.log` is given a step or not.
            board: A TensorBoard SummaryWriter. It gets metrics and pictures.
            write: A function for any other destination. It gets a flat dict of metrics, and may be
                called a second time with the per-layer metrics.
        """
        if isinstance(run, ModuleType):  # the wandb module stands for its current run
            run = getattr(run, "run", None)
        writers = _Writers(run, board, write)
        if all(writer is None for writer in writers):
            self._writer_check.count_step()
            return
        mark("writer")
        with self._warn_on_failure("gathering metrics"):
            by_process = job_metrics()
            metrics = flatten_metrics(by_process)
            per_layer_keys = [key for key in metrics if key.startswith(_PER_LAYER_PREFIXES)]
            per_layer = {key: metrics.pop(key) for key in per_layer_keys}
            self._log_metrics(metrics, step, writers)
            if per_layer and self._per_layer_budget.is_due():
                with self._per_layer_budget.spending():
                    self._log_metrics(per_layer, step, writers)
            if run is not None:
                self._alert(run, slow_links(by_process))
            if metrics["nimble/groups"] and (run or board) and self._picture_budget.is_due():
                with self._warn_on_failure("logging pictures"):
                    self._log_pictures(step, writers)

    def _log_metrics(self, metrics: dict[str, float], step: int, writers: _Writers) -> None:
        if writers.run is not None:
            with self._warn_on_failure("logging to W&B"):
                self._add_row(writers.run, metrics, int(step))
        if writers.board is not None:
            with self._warn_on_failure("logging to TensorBoard"):
                for key, value in metrics.items():
                    writers.board.add_scalar(key, value, step)
        if writers.write is not None:
            with self._warn_on_failure("logging"):
                writers.write(metrics)

    def _alert(self, run: Any, links: list[SlowLink]) -> None:
        """Send one W&B alert for the links that were not yet slow in the previous call."""
        new_links = [link for link in links if link.name not in self._alerted_links]
        self._alerted_links = {link.name for link in links}
        if not new_links:
            return
        title = f"nimble-moe: {new_links[0].link} is degraded"[:_MAX_ALERT_TITLE_LENGTH]
        # The text goes in a code block, so that names of hosts are not read as markup.
        text = "\n".join(str(link).replace("`", "'") for link in new_links[:_MAX_LINKS_PER_ALERT])
        with self._warn_on_failure("alerting"):
            run.alert(title=title, text=f"```\n{text}\n```", level="WARN")

    def _log_pictures(self, step: int, writers: _Writers) -> None:
        # Importing matplotlib is slow, so it waits until here and is not charged to the budget.
        from nimble_moe.wandb.pictures import draw, render_rgb

        data = job_pictures()
        if "traffic" not in data:
            return
        with self._picture_budget.spending():
            images = {
                f"nimble/pictures/{name}": render_rgb(figure) for name, figure in draw(data).items()
            }
            if writers.board is not None:
                for key, image in images.items():
                    writers.board.add_image(key, image, step, dataformats="HWC")
            if writers.run is not None:
                from wandb import Image

                wandb_images = {key: Image(image) for key, image in images.items()}
                self._add_row(writers.run, wandb_images, int(step))

    @contextmanager
    def _warn_on_failure(self, action: str) -> Iterator[None]:
        """Swallow any exception, and log a warning the first time that `action` fails."""
        try:
            yield
        except Exception as error:
            if action not in self._failed_actions:
                self._failed_actions.add(action)
                log.warning("nimble-moe: %s failed (%r). Training goes on.", action, error)


class FrameworkReporter(Reporter):
    """The Reporter of an integration, which knows how its framework treats W&B's step.

    Args:
        add_row: The function of `nimble_moe.wandb.rows` that suits the framework.
    """

    _is_built_by_user = False

    def __init__(self, add_row: Callable[[Any, Row, int], None]) -> None:
        super().__init__()
        self._add_row = add_row
