"""`Config(measure=True)`: times a few of the job's calls on the stock path and with nimble-moe.

The job's call runs as usual. Then both sides repeat it into scratch buffers, so no result changes,
and the route tuner sees none of it. Before each repeat the ranks line up and the stream drains, so
neither side is charged for a late rank or for work that was already in flight.

Calls are chosen by counting them and by the tuner's state, which are the same on all ranks.
"""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from nimble_kernels.tables import download, upload
from nimble_moe.group.layers import is_recomputing
from nimble_moe.group.log_once import LogOnce
from nimble_moe.telemetry.group_stats import GroupStats
from nimble_moe.telemetry.timestamps import Timestamp
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.custom_ops import hidden_from_modes

# Calls in a row that must be outside the tuner's trials before any is measured. One would not do,
# since a layer's calls differ, and some kinds have no trial.
SETTLING_CALLS = 4
MEASURED_CALLS = 16  # they are consecutive, so that they cover all of a layer's kinds of call
PASS_NAME = "measurement"  # what profilers, the watchdog and the metrics call a repeat


class Repeats(NamedTuple):
    """The functions that repeat one call. They are collective, and their results are dropped.

    Attributes:
        stock: Takes the stock path.
        nimble: Takes the route that the job's call took.
        stock_all_to_alls: Runs only the token all-to-alls of `stock`, if that also permutes rows.
            No fused permutation can make the stock path quicker than this.
        remark: A sentence that the summary ends with, if all measured calls give it.
    """

    stock: Callable[[], object]
    nimble: Callable[[], object]
    stock_all_to_alls: Callable[[], object] | None = None
    remark: str = ""


class _Sample(NamedTuple):
    """One measured call."""

    seconds: dict[str, float]  # by the name of the repeat
    remark: str


class GainMeasurement:
    """Measures one kind of a group's calls, and reports the means in the metrics and the log.

    Args:
        subject: One call in words, such as "an all-to-all among 8 rank(s) on 2 node(s)".
        transport: The group.
        stats: Gets the mean times.
        log_once: Logs the summary: after the last measured call, or at exit if that comes first.
    """

    def __init__(
        self, subject: str, transport: Transport, stats: GroupStats, log_once: LogOnce
    ) -> None:
        self._subject = subject
        self._transport = transport
        self._stats = stats
        self._num_settled_calls = 0
        self._samples: list[_Sample] = []
        describe = partial(_describe, subject, self._samples)
        self._log_summary = log_once.defer(describe, about=f"measurement of {subject}")

    def is_due(self, is_on_trial: bool) -> bool:
        """Count a call, and return whether to `measure` it. All ranks must count the same calls.

        Args:
            is_on_trial: Whether the route tuner has yet to settle the route of such calls.
        """
        if len(self._samples) >= MEASURED_CALLS or is_recomputing():
            return False
        self._num_settled_calls = 0 if is_on_trial else self._num_settled_calls + 1
        return self._num_settled_calls > SETTLING_CALLS

    def measure(
        self, repeats: Repeats, device: torch.device, planning_seconds: float = 0.0
    ) -> None:
        """Time the repeats of one call. Collective, and it syncs with the host.

        Each repeat runs twice, and its quicker run counts, since a first run may have to open
        connections and allocate memory. A run lasts as long as it does on the slowest rank.

        Args:
            repeats: The call's repeats.
            device: The device of their tensors.
            planning_seconds: This rank's time to plan the call, if `repeats.nimble` does not plan.
        """
        runs = {name: run for name, run in repeats._asdict().items() if callable(run)}
        order = [*runs, *reversed(runs)]
        with torch.no_grad(), hidden_from_modes():
            spans = [self._run_timed(runs[name], device) for name in order]
            self._gather([0.0], device)  # after this sync, all timestamps have passed
            own_seconds = [
                ended.seconds_since(began) + (planning_seconds if name == "nimble" else 0.0)
                for name, (began, ended) in zip(order, spans, strict=True)
            ]
            slowest = self._gather(own_seconds, device).max(axis=0)
        quicker_run = np.minimum(slowest, slowest[::-1])[: len(runs)]
        seconds = dict(zip(runs, quicker_run.tolist(), strict=True))
        self._samples.append(_Sample(seconds, repeats.remark))

        means = _mean_milliseconds(self._samples)
        figures = {f"measured/{name}_ms": value for name, value in means.items()}
        self._stats.set_measured(self._subject, figures | {"measured/calls": len(self._samples)})
        if len(self._samples) == MEASURED_CALLS and self._log_summary:
            self._log_summary()

    def _run_timed(
        self, run: Callable[[], object], device: torch.device
    ) -> tuple[Timestamp, Timestamp]:
        self._gather([0.0], device)  # lines up the ranks, and each host with its device
        began = Timestamp(device)
        run()
        return began, Timestamp(device)

    def _gather(self, numbers: list[float], device: torch.device) -> np.ndarray:
        """Return all ranks' numbers, [ranks, n] float64. Collective, with a host sync."""
        self._transport.current_call = PASS_NAME
        return download(self._transport.gather(upload(np.array(numbers), device)))


def _mean_milliseconds(samples: list[_Sample]) -> dict[str, float]:
    return {
        name: 1e3 * fmean(each.seconds[name] for each in samples) for name in samples[0].seconds
    }


def _describe(subject: str, samples: list[_Sample]) -> str:
    """Word the summary. It may run at exit, so it uses nothing but its arguments."""
    if not samples:
        return (
            f"the job ended before {subject} could be measured. Measuring starts once the routes "
            "have been chosen, so let the job make about 40 such calls."
        )
    means = _mean_milliseconds(samples)
    stock, nimble = means["stock"], means["nimble"]
    summary = (
        f"measured gain: {stock / nimble:.2f}x. Over {len(samples)} call(s), {subject} took a mean "
        f"of {nimble:.3f} ms with nimble-moe, and {stock:.3f} ms on the stock path."
    )
    if "stock_all_to_alls" in means:
        alone = means["stock_all_to_alls"]
        summary += (
            f" That path permutes in plain torch. Its two token all-to-alls alone took {alone:.3f} "
            f"ms, so over fused permutations the gain is at least {alone / nimble:.2f}x."
        )
    if all(each.remark for each in samples):
        summary += f" {samples[0].remark}"
    return summary
