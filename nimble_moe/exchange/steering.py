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
from nimble_moe.exchange.recorder import Recorder
from nimble_moe.exchange.sensors import Sensors
from nimble_moe.group.route_tuner import RouteTuner, Tuning
from nimble_moe.monitor import pilot
from nimble_moe.monitor.health import Health
from nimble_moe.monitor.metrics import totals
from nimble_moe.monitor.pilot import NOTES, Expected, Member, Pilot
from nimble_moe.monitor.probes import Probe
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.pipeline import Costs
from nimble_moe.planning.scheduler import AS_BUILT, Conditions
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.transport.clock import Stamp, note_time
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.streams import CommEvent

_PROBE_BYTES = 32 << 20
_UNHEARD = 2  # a GPU may still be busy with one call when the host reaches the next
_HEAD_START_CYCLES = 1_000_000  # for each probe: over half a millisecond
_DIRECT, _RECORDER_STOPPED = 1, 2  # the bits of the note FORCED

Span = tuple[Stamp, Stamp]


@dataclass(eq=False)
class Lap:
    """One call, from its count gather to the end of its first exchange."""

    arrival: tuple[Stamp, Stamp, Stamp]  # the last exchange's end; the gather's start and end
    began: Stamp
    probes: list[Probe] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)  # of the probes
    expected: Expected | None = None
    ended: Stamp | None = None
    tuned: tuple[Tuning, Candidate] | None = None  # whose time it is


class Steering:
    """For one group under one Config. Without a pilot, it serves the tuner and the switch."""

    def __init__(
        self,
        transport: Transport,
        config: Config,
        sensors: Sensors,
        health: Health,
        tuner: RouteTuner,
    ) -> None:
        self.transport, self.config, self.sensors = transport, config, sensors
        self.health, self._tuner = health, tuner
        self.pilot: Pilot | None = None
        self.recorder: Recorder | None = None  # until all ranks have heard that one stopped
        self._laps: deque[Lap] = deque()
        self.lap: Lap | None = None  # to end with this call's first exchange, if that is timed
        self._is_warm = False  # a group's first exchange also sets up its connections
        self._born, self._forced = time.monotonic(), False

    def take_off(self, fabric: Fabric, costs: Costs, members: list[Member]) -> None:
        probe_bytes = min(_PROBE_BYTES, self.config.relay_memory // 2)
        self.pilot = Pilot(fabric, costs, members, self.health, max(probe_bytes, 1))

    def notes(self, device: torch.device) -> list[int]:
        """Call it just before the gather."""
        notes = [0] * NOTES
        stopped = self.recorder is not None and self.recorder.has_stopped
        notes[pilot.FORCED] = _DIRECT * self.sensors.forced | _RECORDER_STOPPED * stopped
        arrived = Stamp(device)
        self._arrival = self.transport.finished or arrived, arrived
        lap = self._laps[0] if self._laps else None
        if self.pilot is not None:
            notes[pilot.SIGNS] = self.sensors.signs()
        if lap is not None and (lap.ended or lap.began).has_passed():
            left, entered, gathered = lap.arrival
            notes[pilot.READY] = left.has_passed()
        if lap is not None and notes[pilot.READY]:
            notes[pilot.CLOCK] = int((time.monotonic() - self._born) / pilot.CLOCK_TICK)
            notes[pilot.EXCHANGE] = _microseconds(lap.began, lap.ended) if lap.ended else 0
            notes[pilot.WAITED] = _microseconds(entered, gathered)
            notes[pilot.AWAY] = _microseconds(left, entered)
            for i, span in enumerate(lap.spans):
                notes[pilot.PROBES.start + i] = _microseconds(*span)
        return notes

    def hear(self, notes: np.ndarray, device: torch.device) -> None:
        """Every rank's notes, just after the gather. This may run probes."""
        some = notes[:, : pilot.EXCHANGE + 1]
        (forced, _, slowest), (_, ready, timed) = some.max(0).tolist(), some.min(0).tolist()
        self.lap = None
        note_time("count_gather", self._arrival[1], self.transport.finished or self._arrival[1])
        if self._laps and ready:
            self._hear_lap(self._laps.popleft(), notes, 1e-6 * slowest if timed else 0.0)
        if len(self._laps) < _UNHEARD and (self.pilot is not None or self._tuner.measures):
            self._laps.append(self._start_lap(device))
            self.lap = None if self.config.observe else self._laps[-1]
        if forced & _RECORDER_STOPPED and self.recorder is not None:
            self.recorder.end()
            self.recorder, forced = None, (notes[:, pilot.FORCED] & _DIRECT).any()
        self._forced, because = bool(forced), ""
        if self._forced:
            rank = self.transport.global_ranks[(notes[:, pilot.FORCED] & _DIRECT).argmax()]
            because = f"rank {rank} found {self.config.direct_file}, or called force_direct"
        self.health.set_direct(because)

    def conditions(self, fabric: Fabric) -> Conditions:
        if self.pilot is None or not self.pilot.shares:
            return Conditions(direct=True) if self._forced else AS_BUILT
        return Conditions(self.pilot.rates(fabric), self._forced, self.pilot.shunned(fabric))

    def expect(
        self, seconds: float, tuning: Tuning | None = None, candidate: Candidate | None = None
    ) -> None:
        """Give the predicted time of this call's first exchange, and whose time that will be."""
        if self.lap is not None:
            self.lap.expected = Expected(seconds, self.pilot.epoch if self.pilot else 0)
            self.lap.tuned = (tuning, candidate) if tuning and candidate else None

    @property
    def is_busy(self) -> bool:
        """Whether the next call must gather, since a probe is under way."""
        return any(lap.probes for lap in self._laps)

    def _hear_lap(self, lap: Lap, notes: np.ndarray, seconds: float) -> None:
        """`seconds` are the slowest rank's, or 0 if the exchange was not timed on all."""
        epoch, expected = self.pilot.epoch if self.pilot else 0, lap.expected
        if not (seconds and self._is_warm and expected and expected.epoch == epoch):
            expected = None
        self._is_warm |= seconds > 0
        if expected and lap.tuned:
            self._tuner.record(*lap.tuned, expected.seconds, seconds)
        if self.pilot is not None:
            self.pilot.hear(notes, expected, lap.probes)
            if self.pilot.epoch != epoch:
                self._tuner.reset()

    def _start_lap(self, device: torch.device) -> Lap:
        arrival = (*self._arrival, self.transport.finished or self._arrival[1])
        probes = [] if self.pilot is None or self.is_busy else self.pilot.next_probes()
        spans = run_probes(self.transport, probes, device) if probes else []
        return Lap(arrival, Stamp(device), probes, spans)


def run_probes(transport: Transport, probes: list[Probe], device: torch.device) -> list[Span]:
    """Collective. Each probe starts from a barrier, so that it neither waits nor overlaps."""
    spans, flight, ones = [], CommEvent(device), [1] * transport.size
    largest = max(transport.size, *(size for probe in probes for size in probe.bytes))
    doing, transport.doing = transport.doing, "a probe of the links"
    totals.probe_rounds += len(probes)
    with flight.issue():
        sent, received = torch.zeros(2, largest, dtype=torch.uint8, device=device)
        if device.type == "cuda":  # the host gets ahead, so that its launches are not timed
            torch.cuda._sleep(_HEAD_START_CYCLES * len(probes))
        for i, probe in enumerate(probes):
            splits, part = [0] * transport.size, f"round {i + 1} of {len(probes)}"
            for (a, b), size in zip(probe.pairs, probe.bytes, strict=True):
                if transport.rank in (a, b):
                    splits[a + b - transport.rank] = size
            transport.exchange(received[: len(ones)], sent[: len(ones)], ones, ones, part=part)
            began, size = Stamp(device), sum(splits)
            transport.exchange(received[:size], sent[:size], splits, splits, part=part, sparse=True)
            spans.append((began, Stamp(device)))
        # The last probe has its links to itself too.
        transport.exchange(received[: len(ones)], sent[: len(ones)], ones, ones, part=part)
    flight.wait()
    transport.doing = doing
    return spans


def _microseconds(began: Stamp, ended: Stamp) -> int:
    return min(max(round(ended.since(began) * 1e6), 1), (1 << 31) - 1)
