"""This rank's part in steering: it takes notes, runs probes, and passes on the pilot's orders.

Only the exchange that follows a count gather is timed. The gather has just lined the ranks up, so
a late rank cannot pass for a slow link. Times are read a call or two later, when they have passed.
"""

import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch

from nimble_moe.config import Config
from nimble_moe.group.local_monitor import LocalMonitor
from nimble_moe.group.route_tuner import RouteTuner, Tuning
from nimble_moe.health.controller import (
    AWAY,
    CLOCK,
    CLOCK_TICK,
    EXCHANGE,
    FORCED,
    NOTES,
    PROBES,
    READY,
    SYMPTOMS,
    WAITED,
    Expected,
    LinkHealthController,
    Member,
)
from nimble_moe.health.probes import Probe
from nimble_moe.health.status import GroupHealth
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.scheduler import NOMINAL_LINKS, LinkConditions
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.telemetry.metrics import totals
from nimble_moe.telemetry.recorder import Recorder
from nimble_moe.telemetry.timestamps import Timestamp, record_duration
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.streams import CommEvent

_PROBE_BYTES = 32 << 20
_UNHEARD = 2  # a GPU may still be busy with one call when the host reaches the next
_HEAD_START_CYCLES = 1_000_000  # for each probe: over half a millisecond
_DIRECT, _RECORDER_STOPPED = 1, 2  # the bits of the note FORCED

Span = tuple[Timestamp, Timestamp]


@dataclass(eq=False)
class CallTiming:
    """One call, from its count gather to the end of its first exchange."""

    arrival: tuple[
        Timestamp, Timestamp, Timestamp
    ]  # the last exchange's end; the gather's start and end
    began: Timestamp
    probes: list[Probe] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)  # of the probes
    expected: Expected | None = None
    ended: Timestamp | None = None
    tuned: tuple[Tuning, Candidate] | None = None  # whose time it is


class LinkSteering:
    """For one group under one Config. Without a pilot, it serves the tuner and the switch."""

    def __init__(
        self,
        transport: Transport,
        config: Config,
        local_monitor: LocalMonitor,
        health: GroupHealth,
        tuner: RouteTuner,
    ) -> None:
        self.transport, self.config, self.local_monitor = transport, config, local_monitor
        self.health, self._tuner = health, tuner
        self.controller: LinkHealthController | None = None
        self.recorder: Recorder | None = None  # until all ranks have heard that one stopped
        self._timings: deque[CallTiming] = deque()
        self.timing: CallTiming | None = (
            None  # to end with this call's first exchange, if that is timed
        )
        self._is_warm = False  # a group's first exchange also sets up its connections
        self._born, self._forced = time.monotonic(), False

    def start_controller(self, fabric: Fabric, costs: Costs, members: list[Member]) -> None:
        probe_bytes = min(_PROBE_BYTES, self.config.relay_memory // 2)
        self.controller = LinkHealthController(
            fabric, costs, members, self.health, max(probe_bytes, 1)
        )

    def notes(self, device: torch.device) -> list[int]:
        """Call it just before the gather."""
        notes = [0] * NOTES
        stopped = self.recorder is not None and self.recorder.has_stopped
        notes[FORCED] = _DIRECT * self.local_monitor.forced | _RECORDER_STOPPED * stopped
        arrived = Timestamp(device)
        self._arrival = self.transport.finished or arrived, arrived
        timing = self._timings[0] if self._timings else None
        if self.controller is not None:
            notes[SYMPTOMS] = self.local_monitor.symptoms()
        if timing is not None and (timing.ended or timing.began).has_passed():
            left, entered, gathered = timing.arrival
            notes[READY] = left.has_passed()
        if timing is not None and notes[READY]:
            notes[CLOCK] = int((time.monotonic() - self._born) / CLOCK_TICK)
            notes[EXCHANGE] = _microseconds(timing.began, timing.ended) if timing.ended else 0
            notes[WAITED] = _microseconds(entered, gathered)
            notes[AWAY] = _microseconds(left, entered)
            for i, span in enumerate(timing.spans):
                notes[PROBES.start + i] = _microseconds(*span)
        return notes

    def hear(self, notes: np.ndarray, device: torch.device) -> None:
        """Every rank's notes, just after the gather. This may run probes."""
        some = notes[:, : EXCHANGE + 1]
        (forced, _, slowest), (_, ready, timed) = some.max(0).tolist(), some.min(0).tolist()
        self.timing = None
        record_duration(
            "count_gather", self._arrival[1], self.transport.finished or self._arrival[1]
        )
        if self._timings and ready:
            self._hear_timing(self._timings.popleft(), notes, 1e-6 * slowest if timed else 0.0)
        if len(self._timings) < _UNHEARD and (self.controller is not None or self._tuner.measures):
            self._timings.append(self._start_timing(device))
            self.timing = None if self.config.observe else self._timings[-1]
        if forced & _RECORDER_STOPPED and self.recorder is not None:
            self.recorder.end()
            self.recorder, forced = None, (notes[:, FORCED] & _DIRECT).any()
        self._forced, because = bool(forced), ""
        if self._forced:
            rank = self.transport.global_ranks[(notes[:, FORCED] & _DIRECT).argmax()]
            because = f"rank {rank} found {self.config.direct_file}, or called force_direct"
        self.health.set_direct(because)

    def conditions(self, fabric: Fabric) -> LinkConditions:
        if self.controller is None or not self.controller.shares:
            return LinkConditions(direct=True) if self._forced else NOMINAL_LINKS
        return LinkConditions(
            self.controller.rates(fabric), self._forced, self.controller.avoided(fabric)
        )

    def expect(
        self, seconds: float, tuning: Tuning | None = None, candidate: Candidate | None = None
    ) -> None:
        """Give the predicted time of this call's first exchange, and whose time that will be."""
        if self.timing is not None:
            self.timing.expected = Expected(
                seconds, self.controller.epoch if self.controller else 0
            )
            self.timing.tuned = (tuning, candidate) if tuning and candidate else None

    @property
    def is_busy(self) -> bool:
        """Whether the next call must gather, since a probe is under way."""
        return any(timing.probes for timing in self._timings)

    def _hear_timing(self, timing: CallTiming, notes: np.ndarray, seconds: float) -> None:
        """`seconds` are the slowest rank's, or 0 if the exchange was not timed on all."""
        epoch, expected = self.controller.epoch if self.controller else 0, timing.expected
        if not (seconds and self._is_warm and expected and expected.epoch == epoch):
            expected = None
        self._is_warm |= seconds > 0
        if expected and timing.tuned:
            self._tuner.record(*timing.tuned, expected.seconds, seconds)
        if self.controller is not None:
            self.controller.hear(notes, expected, timing.probes)
            if self.controller.epoch != epoch:
                self._tuner.reset()

    def _start_timing(self, device: torch.device) -> CallTiming:
        arrival = (*self._arrival, self.transport.finished or self._arrival[1])
        probes = [] if self.controller is None or self.is_busy else self.controller.next_probes()
        spans = run_probes(self.transport, probes, device) if probes else []
        return CallTiming(arrival, Timestamp(device), probes, spans)


def run_probes(transport: Transport, probes: list[Probe], device: torch.device) -> list[Span]:
    """Collective. Each probe starts from a barrier, so that it neither waits nor overlaps."""
    spans, event, ones = [], CommEvent(device), [1] * transport.size
    largest = max(transport.size, *(size for probe in probes for size in probe.bytes))
    doing, transport.doing = transport.doing, "a probe of the links"
    totals.probe_rounds += len(probes)
    with event.issue():
        sent, received = torch.zeros(2, largest, dtype=torch.uint8, device=device)
        if device.type == "cuda":  # the host gets ahead, so that its launches are not timed
            torch.cuda._sleep(_HEAD_START_CYCLES * len(probes))
        for i, probe in enumerate(probes):
            splits, part = [0] * transport.size, f"round {i + 1} of {len(probes)}"
            for (a, b), size in zip(probe.pairs, probe.bytes, strict=True):
                if transport.rank in (a, b):
                    splits[a + b - transport.rank] = size
            transport.exchange(received[: len(ones)], sent[: len(ones)], ones, ones, part=part)
            began, size = Timestamp(device), sum(splits)
            transport.exchange(received[:size], sent[:size], splits, splits, part=part, sparse=True)
            spans.append((began, Timestamp(device)))
        # The last probe has its links to itself too.
        transport.exchange(received[: len(ones)], sent[: len(ones)], ones, ones, part=part)
    event.wait()
    transport.doing = doing
    return spans


def _microseconds(began: Timestamp, ended: Timestamp) -> int:
    return min(max(round(ended.since(began) * 1e6), 1), (1 << 31) - 1)
