"""Adds rows of metrics to a W&B run whose step belongs to the user, without losing anyone's row.

A run has one row for each step, and its step only grows. W&B drops whatever is logged at an earlier
step, and a key that is logged twice in one row keeps its last value. So choosing a step can drop
the user's later rows, and leaving it out can overwrite our own. Which steps are safe is known only
once the user logs. Our rows therefore wait for that call, and never move the step further than the
call itself does. Rows for which there was no room are written when the run finishes.

`wandb.log` is bound to the run when the run starts, so wrapping `Run.log` would miss it. The
private `Run._log` and `Run._finish` are wrapped instead, on the one run that gets our metrics.
"""

import atexit
import json
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

log = logging.getLogger("nimble_moe")

Row = dict[str, Any]

_STEP_KEY = "nimble/step"
_WAITING_ROWS_BEFORE_WARNING = 100
_MAX_WAITING_ROWS = 10_000


def add_to_next_row(run: Any, row: Row, step: int) -> None:
    """Log `row` beside the next metrics that the user logs, however the user counts steps.

    Args:
        run: A W&B run, or another tracker's object with the same `log`.
        row: The metrics. Calls with the same `step` add to the same row.
        step: The caller's step. It is logged as "nimble/step", and it is also the row's step in
            W&B if the user's own steps leave room for that.
    """
    row = row | {_STEP_KEY: step}
    if not _is_live_wandb_run(run):
        run.log(row, step=step, commit=False)
    elif run in _queues:
        _queues[run].add(row)
    elif run.settings.mode == "shared" or sys.modules["wandb"].patched["tensorboard"]:
        run.log(row)  # W&B ignores everyone's steps, so a row of our own costs the user none
    else:
        _queues[run] = _RowQueue(run)
        _queues[run].add(row)


def add_at_step(run: Any, row: Row, step: int) -> None:
    """Do as `add_to_next_row` but without waiting, for a framework that logs at this same step."""
    add_to_next_row(run, row, step)
    if _is_live_wandb_run(run) and run in _queues:
        _queues[run].write_up_to(step)


def add_to_open_row(run: Any, row: Row, step: int) -> None:
    """Log `row` for a framework that commits the run's open row next, and adds its own step."""
    run.log(row, commit=False)


def _is_live_wandb_run(run: Any) -> bool:
    run_class = getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", ())
    return isinstance(run, run_class) and not run.disabled and not run._is_finished


class _RowQueue:
    """The rows that wait for a step of one run. It follows the run's step by seeing every call."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._stock_log = run._log
        self._stock_finish = run._finish
        self._open_step = run.step  # W&B's step of the uncommitted row
        self._file_name = f"nimble_metrics_{self._open_step}.jsonl"  # a new one after each resume
        self._our_step_in_open_row: int | None = None  # None until that row has metrics of ours
        self._user_passes_steps = False
        self._waiting: deque[Row] = deque()
        self._warnings: set[str] = set()
        self._lock = threading.RLock()
        run._log = self._log_for_user
        run._finish = self._finish_for_user
        atexit.register(self._close)  # it runs before W&B's own, which was registered earlier

    def add(self, row: Row) -> None:
        """Let the row wait, or add it to the earlier row of the same step."""
        step = row[_STEP_KEY]
        with self._lock:
            if self._waiting and self._waiting[-1][_STEP_KEY] == step:
                self._waiting[-1].update(row)
            elif step == self._our_step_in_open_row:
                self._write(row, self._open_step)
            else:
                self._waiting.append(row)
            if len(self._waiting) > _MAX_WAITING_ROWS:
                self._save_to_file([self._waiting.popleft()])
            if len(self._waiting) >= _WAITING_ROWS_BEFORE_WARNING:
                self._warn_once(
                    "its metrics are logged at more steps than the W&B run has rows. The rest are "
                    "written when the run finishes. To see all of them at once, call Reporter.log "
                    "only at steps at which you call wandb.log too."
                )

    def write_up_to(self, last_step: int) -> None:
        """Write the newest waiting rows that fit in the run's free steps, up to `last_step`."""
        with self._lock:
            num_rows = min(len(self._waiting), last_step + 1 - self._free_step)
            newest_first = [self._waiting.pop() for _ in range(num_rows)]
            while newest_first:
                row = newest_first.pop()
                latest = last_step - len(newest_first)  # this leaves a step for each newer row
                fits = self._free_step <= row[_STEP_KEY] <= latest
                self._write(row, row[_STEP_KEY] if fits else latest)

    @property
    def _free_step(self) -> int:
        """The run's first step that can still take a row of ours."""
        return self._open_step + (self._our_step_in_open_row is not None)

    def _write(self, row: Row, run_step: int) -> None:
        # Without a step, the row arrives even if another process has moved the run's step on.
        self._stock_log(row, step=None if run_step == self._open_step else run_step, commit=False)
        self._open_step = run_step
        self._our_step_in_open_row = row[_STEP_KEY]

    def _log_for_user(self, data: Any, step: Any = None, commit: bool | None = None) -> None:
        """Stand in for `Run._log`: write what the user's call makes room for, and then the call."""
        commits = step is None if commit is None else bool(commit)
        with self._lock:
            if step is not None or commits:
                with self._warn_on_failure():
                    self.write_up_to(self._open_step if step is None else int(step))
            self._stock_log(data, step=step, commit=commit)
            self._user_passes_steps |= step is not None
            next_step = (self._open_step if step is None else int(step)) + commits
            if next_step > self._open_step:  # never true of a call that W&B drops
                self._open_step = next_step
                self._our_step_in_open_row = None

    def _finish_for_user(self, *args: Any, **kwargs: Any) -> Any:
        self._close()
        return self._stock_finish(*args, **kwargs)

    def _close(self) -> None:
        """Unwrap the run, and write all waiting rows."""
        with self._lock, self._warn_on_failure():
            atexit.unregister(self._close)
            del _queues[self._run]
            self._run._log = self._stock_log
            self._run._finish = self._stock_finish
            if self._user_passes_steps and self._run.settings.resume in ("allow", "must", "auto"):
                # The user needs the later steps when the run is resumed.
                self.write_up_to(self._open_step)
                if self._waiting:
                    self._save_to_file(self._waiting)
            else:
                for row in self._waiting:
                    self._write(row, max(row[_STEP_KEY], self._free_step))

    def _save_to_file(self, rows: Iterable[Row]) -> None:
        """Append the rows' numbers, without their pictures, to a file that W&B uploads."""
        with Path(self._run.dir, self._file_name).open("a") as file:
            for row in rows:
                numbers = {key: value for key, value in row.items() if isinstance(value, Real)}
                print(json.dumps(numbers, default=float), file=file)
        self._warn_once(f"metrics that got no row in W&B are in the run's file {self._file_name}.")

    @contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        """Keep a failure of ours out of the user's own call."""
        try:
            yield
        except Exception as error:
            self._warn_once(f"logging to W&B failed ({type(error).__name__}). Training goes on.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("nimble-moe: %s", message)


_queues: dict[Any, _RowQueue] = {}  # by run, until it finishes
