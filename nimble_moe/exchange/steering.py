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
from nimble_moe.exchange.clock import Stamp, note_time
from nimble_moe.exchange.sensors import Sensors
from nimble_moe.exchange.streams import Flight
from nimble_moe.exchange.transport import Transport
from nimble_moe.monitor import pilot
from nimble_moe.monitor.health import Health
from nimble_moe.monitor.metrics import totals
from nimble_moe.monitor.pilot import NOTES, Expected, Member, Pilot
from nimble_moe.monitor.probes import Probe
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.pipeline import Costs
from nimble_moe.planning.scheduler import Conditions, Decision

_PROBE_BYTES = 32 << 20
_UNHEARD = 2  # a GPU may still be busy with one call when the host reaches the next
_HEAD_START_CYCLES = 1_000_000  # for each probe: over half a millisecond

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


class Steering:
    """For one group under one Config. Without a pilot, it serves the operator's switch alone."""

    def __init__(
        self, transport: Transport, config: Config, sensors: Sensors, health: Health
    ) -> None:
        self.transport, self.config, self.sensors = transport, config, sensors
        self.health = health
        self.pilot: Pilot | None = None
        self._laps: deque[Lap] = deque()
        self._lap: Lap | None = None
        self._born, self._forced = time.monotonic(), False

    def take_off(self, fabric: Fabric, costs: Costs, members: list[Member]) -> None:
        probe_bytes = min(_PROBE_BYTES, self.config.relay_memory // 2)
        self.pilot = Pilot(fabric, costs, members, self.health, max(probe_bytes, 1))

    def notes(self, device: torch.device) -> list[int]:
        """Call it just before the gather."""
        notes = [0] * NOTES
        notes[pilot.FORCED] = self.sensors.forced
        arrived = Stamp(device)
        self._arrival = self.transport.finished or arrived, arrived
        if self.pilot is None:
            return notes
        lap = self._laps[0] if self._laps else None
        notes[pilot.SIGNS] = self.sensors.signs()
        if lap is not None and lap.began.has_passed() and (lap.ended or lap.began).has_passed():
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
        forced, ready = notes[:, : pilot.READY + 1].T.tolist()
        self._lap = None
        note_time("count_gather", self._arrival[1], self.transport.finished or self._arrival[1])
        if self.pilot is not None:
            if self._laps and all(ready):
                heard = self._laps.popleft()
                self.pilot.hear(notes, heard.expected, heard.probes)
            if len(self._laps) < _UNHEARD:
                self._laps.append(self._start_lap(self.pilot, device))
                self._lap = self._laps[-1]
        self._forced, because = any(forced), ""
        if self._forced:
            rank = self.transport.global_ranks[forced.index(1)]
            because = f"rank {rank} found {self.config.direct_file}, or called force_direct"
        elif self.pilot is not None and self.pilot.guard.fallen_back:
            because = "they were measured to be quicker. Planned ones are tried again now and then"
        self.health.set_direct(because)

    def conditions(self, fabric: Fabric) -> Conditions:
        if self.pilot is None:
            return Conditions(direct=self._forced)
        direct = self._forced or self._on_trial
        return Conditions(self.pilot.rates(fabric), direct, self.pilot.shunned(fabric))

    def expect(self, decision: Decision) -> Lap | None:
        """The lap to end with this call's first exchange, if it is timed."""
        if self.pilot is not None and self._lap is not None:
            direct = decision.direct.seconds + self.pilot.costs.round_seconds
            self._lap.expected = Expected(
                decision.seconds, direct, decision.relays, self._on_trial, self.pilot.epoch
            )
        return self._lap

    @property
    def is_busy(self) -> bool:
        """Whether the next call must gather, since a probe or a trial is under way."""
        trying = self.pilot is not None and self.pilot.guard.is_trying and self._on_trial
        return trying or any(lap.probes for lap in self._laps)

    def skipped(self, calls: int) -> None:
        if self.pilot is not None:
            self.pilot.guard.skipped(calls)

    @property
    def _on_trial(self) -> bool:
        guarded = self.pilot is not None and self.config.guard and not self.config.rounds
        return guarded and not self._forced and self.pilot.guard.wants_direct  # type: ignore[union-attr]

    def _start_lap(self, pilot: Pilot, device: torch.device) -> Lap:
        arrival = (*self._arrival, self.transport.finished or self._arrival[1])
        probes = [] if any(lap.probes for lap in self._laps) else pilot.next_probes()
        spans = run_probes(self.transport, probes, device) if probes else []
        return Lap(arrival, Stamp(device), probes, spans)


def run_probes(transport: Transport, probes: list[Probe], device: torch.device) -> list[Span]:
    """Collective. Each probe starts from a barrier, so that it neither waits nor overlaps."""
    spans, flight, ones = [], Flight(device), [1] * transport.size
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
            transport.exchange(received[:size], sent[:size], splits, splits, part=part)
            spans.append((began, Stamp(device)))
        # The last probe has its links to itself too.
        transport.exchange(received[: len(ones)], sent[: len(ones)], ones, ones, part=part)
    flight.wait()
    transport.doing = doing
    return spans


def _microseconds(began: Stamp, ended: Stamp) -> int:
    return min(max(round(ended.since(began) * 1e6), 1), (1 << 31) - 1)
