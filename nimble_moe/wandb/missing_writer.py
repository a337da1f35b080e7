"""Warns once in a job if nimble-moe's metrics reach no writer.

The writer may be on any rank, so ranks leave marks in the job's store. The check waits for the
second step. By then the ranks have trained one step together, and so the rank that logs has left
its mark. Nothing here is collective, and after the check a step costs no call to the store.
"""

import logging
from contextlib import suppress
from typing import Literal, get_args

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from nimble_moe.group.log_once import is_first_in_job
from nimble_moe.telemetry.job_store import job_store
from nimble_moe.telemetry.process_metrics import active_group_stats

log = logging.getLogger("nimble_moe")

# "writer": metrics have a destination. "reporter": the user has built a Reporter, which will warn
# for itself.
Mark = Literal["writer", "reporter"]

OWN_LOOP_ADVICE = (
    "In your own training loop, log them with nimble_moe.wandb.Reporter, unless you already read "
    "nimble_moe.metrics() there."
)

_marks: dict[Mark, bool] = {}  # this rank's marks, and whether each is in the store


def mark(name: Mark) -> None:
    """Leave a mark for all ranks. Without a process group yet, it is shared after the next step."""
    if not _marks.get(name):
        _marks[name] = dist.is_initialized()
        if _marks[name]:
            with suppress(RuntimeError):  # a store that has failed must not stop the training
                job_store("writers").set(name, "")


class WriterCheck:
    """Counts the steps of one source of metrics, and gives the warning at the second.

    Args:
        advice: Sentences that tell the user how to get a writer.
        is_users_reporter: Whether the source is a Reporter that the user has built. Any other
            source stays silent if the job has such a Reporter, or if this rank has no metrics.
        num_steps: The step at which to check, if not the second.
    """

    def __init__(self, advice: str, is_users_reporter: bool = False, num_steps: int = 2) -> None:
        self.advice = advice
        self._is_users_reporter = is_users_reporter
        self._steps_left = num_steps

    def count_step(self) -> None:
        """Note that a step has ended."""
        self._steps_left -= 1
        for name in list(_marks):
            mark(name)
        if self._steps_left == 0 and dist.is_initialized():
            with suppress(RuntimeError):
                if self._lacks_writer() and is_first_in_job("no writer"):
                    log.warning("nimble-moe: its metrics reach no writer. %s", self.advice)

    def _lacks_writer(self) -> bool:
        store = job_store("writers")
        if self._is_users_reporter:
            return not store.check(["writer"])
        return bool(active_group_stats()) and not any(store.check([m]) for m in get_args(Mark))


_optimizer_check: WriterCheck | None = None


def expect_writer(advice: str = OWN_LOOP_ADVICE, num_steps: int = 2) -> None:
    """Warn after the first optimizer steps, unless the metrics have a writer by then.

    It is for an integration that does not see the training loop. Call it on every rank. A job that
    does not train gets no warning.

    Args:
        advice: Sentences that tell the user how to get a writer. They replace earlier advice.
        num_steps: How many optimizer steps to wait for. The first call in a process sets it.
    """
    global _optimizer_check
    if _optimizer_check is None:
        _optimizer_check = WriterCheck(advice, num_steps=num_steps)
        # torch does not let a hook remove itself, so this one stays and only counts.
        register_optimizer_step_post_hook(_count_optimizer_step)
    _optimizer_check.advice = advice


def _count_optimizer_step(*_: object) -> None:
    if not torch.compiler.is_compiling() and _optimizer_check is not None:
        _optimizer_check.count_step()
