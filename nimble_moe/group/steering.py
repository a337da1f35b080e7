"""Times a group's exchanges, and feeds the times to the route tuner and the link health controller.

To each count gather, this rank adds its *link report*: the times of an earlier call, the symptoms
of its counters, and whether it asks for direct routes. health/link_report.py defines the columns.
Every rank then has the reports of all ranks, so all draw the same conclusions.

Only the exchange that follows a count gather is timed. The gather has just lined the ranks up, so a
late rank cannot be mistaken for a slow link. Times are read one or two calls later, when the device
has got that far, so they cost no host sync. If the group records, they go into the recording too.
"""

import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from nimble_moe.config import Config
from nimble_moe.group.local_monitor import LocalMonitor
from nimble_moe.group.probes import Span, run_probes
from nimble_moe.group.route_tuner import RouteTuner, Tuning
from nimble_moe.health.controller import ExchangePrediction, LinkHealthController, RankInfo
from nimble_moe.health.link_report import (
    CLOCK_TICK_SECONDS,
    LINK_REPORT_LENGTH,
    REPORT_CLOCK,
    REPORT_COMPUTE_US,
    REPORT_EXCHANGE_US,
    REPORT_FLAGS,
    REPORT_GATHER_US,
    REPORT_HAS_TIMES,
    REPORT_PROBE_US,
    REPORT_SYMPTOMS,
)
from nimble_moe.health.probes import Probe
from nimble_moe.health.status import GroupHealth
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.scheduler import NOMINAL_LINKS, LinkConditions
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.telemetry.recorder import Recorder
from nimble_moe.telemetry.timestamps import Timestamp, record_duration
from nimble_moe.transport.collectives import Transport

_MAX_PROBE_BYTES = 32 << 20
_MAX_PENDING_TIMINGS = 2  # a GPU may still be busy with one call when the host reaches the next
_MAX_MICROSECONDS = (1 << 31) - 1  # each column of a link report must fit an int32
_WANTS_DIRECT, _RECORDER_STOPPED = 1, 2  # the bits in the column `REPORT_FLAGS`


@dataclass(eq=False)
class CallTiming:
    """The timestamps of one call on this rank, from before its count gather to its first exchange.

    Attributes:
        previous_ended: The end of the group's last collective before this call.
        gather_began: This rank's arrival at the count gather.
        gather_ended: The end of the count gather.
        probes: The probes that ran right after the gather. Usually there are none.
        probe_spans: The start and the end of each probe.
        began: The start of the timed part, which covers planning and the first exchange.
        ended: The end of the first exchange. It stays None if that exchange is not timed.
        expected: The predicted time from `began` to `ended`, if it is fair to compare them.
        tuning: The tuning that gets this call's time, if any.
        candidate: The candidate that the time is credited to.
        recorded_as: The call's number in the recording, or None if it is not recorded.
    """

    previous_ended: Timestamp
    gather_began: Timestamp
    gather_ended: Timestamp
    probes: list[Probe]
    probe_spans: list[Span]
    began: Timestamp
    ended: Timestamp | None = None
    expected: ExchangePrediction | None = None
    tuning: Tuning | None = None
    candidate: Candidate | None = None
    recorded_as: int | None = None


class LinkSteering:
    """This rank's part in steering one group under one Config.

    Until `start_controller` is called, links are not watched. It then serves only the route tuner
    and the switch for direct routes.

    Args:
        transport: The group.
        config: The settings.
        local_monitor: Supplies this rank's counters, and its switch for direct routes.
        health: Where conclusions are stored and logged.
        tuner: Gets the measured times.

    Attributes:
        controller: The link health controller, or None if links are not watched.
        recorder: The writer of this rank's recording. When any rank's writer stops, all ranks end
            their recording at the same gather, and this becomes None.
        timing: The timing that the current call's first exchange must end, or None.
    """

    def __init__(
        self,
        transport: Transport,
        config: Config,
        local_monitor: LocalMonitor,
        health: GroupHealth,
        tuner: RouteTuner,
    ) -> None:
        self.transport = transport
        self.config = config
        self.local_monitor = local_monitor
        self.health = health
        self.controller: LinkHealthController | None = None
        self.recorder: Recorder | None = None
        self.timing: CallTiming | None = None
        self._tuner = tuner
        self._pending: deque[CallTiming] = deque()  # timings not yet shared, the oldest first
        self._is_warm = False  # the first timed exchange is ignored: it also sets up connections
        self._direct_is_forced = False
        self._start_time = time.monotonic()
        # `before_gather` sets these for the CallTiming that `after_gather` starts.
        self._previous_ended: Timestamp
        self._gather_began: Timestamp

    def start_controller(self, fabric: Fabric, costs: Costs, members: list[RankInfo]) -> None:
        """Start to watch the links of `fabric`. `members` describes each rank, for log lines."""
        probe_bytes = min(_MAX_PROBE_BYTES, self.config.relay_memory // 2)
        self.controller = LinkHealthController(
            fabric, costs, members, self.health, max(probe_bytes, 1)
        )

    def before_gather(self, device: torch.device) -> list[int]:
        """Mark this rank's arrival at a count gather, and return its link report."""
        report = [0] * LINK_REPORT_LENGTH
        if self.local_monitor.forces_direct:
            report[REPORT_FLAGS] |= _WANTS_DIRECT
        if self.recorder is not None and self.recorder.has_stopped:
            report[REPORT_FLAGS] |= _RECORDER_STOPPED
        self._gather_began = Timestamp(device)
        self._previous_ended = self.transport.last_collective_end or self._gather_began
        if self.controller is not None:
            report[REPORT_SYMPTOMS] = self.local_monitor.symptoms()
        if not self._pending:
            return report

        timing = self._pending[0]
        if (timing.ended or timing.began).has_passed() and timing.previous_ended.has_passed():
            report[REPORT_HAS_TIMES] = 1
            report[REPORT_CLOCK] = int((time.monotonic() - self._start_time) / CLOCK_TICK_SECONDS)
            report[REPORT_EXCHANGE_US] = (
                _microseconds(timing.began, timing.ended) if timing.ended else 0
            )
            report[REPORT_GATHER_US] = _microseconds(timing.gather_began, timing.gather_ended)
            report[REPORT_COMPUTE_US] = _microseconds(timing.previous_ended, timing.gather_began)
            for i, span in enumerate(timing.probe_spans):
                report[REPORT_PROBE_US.start + i] = _microseconds(span.began, span.ended)
        return report

    def after_gather(self, reports: np.ndarray, device: torch.device) -> None:
        """Act on all ranks' link reports, and start to time this call.

        All ranks must call it right after the gather, since it may run probes.

        Args:
            reports: [ranks, LINK_REPORT_LENGTH]: what `before_gather` returned on each rank.
            device: The device of the call's tensors.
        """
        leading_columns = reports[:, : REPORT_EXCHANGE_US + 1]
        highest = leading_columns.max(0).tolist()
        lowest = leading_columns.min(0).tolist()
        gather_ended = self.transport.last_collective_end or self._gather_began
        record_duration("count_gather", self._gather_began, gather_ended)

        # Only now is it known whether the previous call was recorded. A recompute is not.
        recorded_as = self.recorder.pop_added_call() if self.recorder else None
        if self.timing is not None:
            self.timing.recorded_as = recorded_as
        self.timing = None
        if self._pending and lowest[REPORT_HAS_TIMES]:
            slowest_seconds = (
                1e-6 * highest[REPORT_EXCHANGE_US] if lowest[REPORT_EXCHANGE_US] else 0.0
            )
            self._finish_timing(self._pending.popleft(), reports, slowest_seconds)
        needs_times = self.controller or self._tuner.runs_trials or self.recorder
        if needs_times and len(self._pending) < _MAX_PENDING_TIMINGS:
            self._pending.append(self._start_timing(gather_ended, device))
            self.timing = None if self.config.observe else self._pending[-1]

        self._direct_is_forced = False
        self.health.set_direct(
            self._apply_flags(reports[:, REPORT_FLAGS]) if highest[REPORT_FLAGS] else ""
        )

    def conditions(self, fabric: Fabric) -> LinkConditions:
        """Return the current rates of the links of `fabric`, and whether routes must be direct."""
        if self.controller is None or not self.controller.shares:
            return LinkConditions(direct=True) if self._direct_is_forced else NOMINAL_LINKS
        return LinkConditions(
            self.controller.rates(fabric), self._direct_is_forced, self.controller.avoided(fabric)
        )

    def set_prediction(
        self, seconds: float, tuning: Tuning | None = None, candidate: Candidate | None = None
    ) -> None:
        """Give the predicted time of the current call. Without one, its time is not judged.

        Args:
            seconds: The predicted time from the count gather to the end of the first exchange.
            tuning: The tuning that should get the measured time, if any.
            candidate: The candidate of that tuning which the call takes.
        """
        if self.timing is not None:
            epoch = self.controller.epoch if self.controller else 0
            self.timing.expected = ExchangePrediction(seconds, epoch)
            self.timing.tuning = tuning
            self.timing.candidate = candidate

    @property
    def has_pending_probes(self) -> bool:
        """Whether probes have run whose times are not yet shared, so the next call must gather."""
        return any(timing.probes for timing in self._pending)

    def _apply_flags(self, flags: np.ndarray) -> str:
        """Act on all ranks' flags. Return the reason why routes must be direct, or ""."""
        if self.recorder is not None and (flags & _RECORDER_STOPPED).any():
            self.recorder.end()
            self.recorder = None
        wants_direct = flags & _WANTS_DIRECT
        if not wants_direct.any():
            return ""
        self._direct_is_forced = True
        rank = self.transport.global_ranks[wants_direct.argmax()]
        return f"rank {rank} found {self.config.direct_file}, or called force_direct"

    def _start_timing(self, gather_ended: Timestamp, device: torch.device) -> CallTiming:
        """Run the probes that the controller asks for, and then start the clock for this call."""
        probes: list[Probe] = []
        # A group that only observes never times an exchange, and so it never sends a probe.
        if self.controller is not None and self._is_warm and not self.has_pending_probes:
            probes = self.controller.next_probes()
        spans = run_probes(self.transport, probes, device) if probes else []
        return CallTiming(
            self._previous_ended, self._gather_began, gather_ended, probes, spans, Timestamp(device)
        )

    def _finish_timing(self, timing: CallTiming, reports: np.ndarray, seconds: float) -> None:
        """Pass an earlier call's times to the recording, the tuner and the controller.

        `seconds` is the slowest rank's time for the exchange, or 0 if some rank did not time it.
        """
        if self.recorder and timing.recorded_as and seconds and self._is_warm:
            predicted = timing.expected.seconds if timing.expected else None
            self.recorder.add_times(timing.recorded_as, seconds, predicted)
        # The epoch changes with the links' rates. A prediction from an older epoch is void.
        epoch = self.controller.epoch if self.controller else 0
        expected = timing.expected
        if not (seconds and self._is_warm and expected and expected.epoch == epoch):
            expected = None
        self._is_warm |= seconds > 0
        if expected and timing.tuning and timing.candidate:
            self._tuner.record(timing.tuning, timing.candidate, expected.seconds, seconds)
        if self.controller is not None:
            self.controller.process_reports(reports, expected, timing.probes)
            if self.controller.epoch != epoch:
                self._tuner.reset()


def _microseconds(began: Timestamp, ended: Timestamp) -> int:
    """Return a duration for a link report. It is at least 1, since 0 means "not timed"."""
    return min(max(round(ended.seconds_since(began) * 1e6), 1), _MAX_MICROSECONDS)
