"""What this rank sees for itself: its counters, and the operator's switch.

Each is read by a thread of its own, so that a driver or a file system that hangs costs one signal.
"""

import logging
import os
import socket
import time

import numpy as np

from nimble_moe.config import Config
from nimble_moe.health.controller import own_cables
from nimble_moe.health.symptoms import CounterSymptoms, CounterWindow, nic_sources, nvlink_sources
from nimble_moe.planning.fabric import Fabric
from nimble_moe.telemetry.periodic_thread import PeriodicThread
from nimble_moe.transport.collectives import Transport

log = logging.getLogger("nimble_moe")
_SAMPLE_SECONDS, _STALE_SECONDS = 0.5, 10.0
_NO_SYMPTOMS = CounterSymptoms()
_forced = [False]


def force_direct(on: bool = True) -> None:
    """Take direct routes until `force_direct(False)`. One rank of a group is enough."""
    _forced[0] = bool(on)


class _Device:
    """`ours[peer]` weighs our bytes with each peer, as far as they cross this device."""

    def __init__(
        self, transport: Transport, gauge: CounterWindow, ours: np.ndarray, pxn: bool
    ) -> None:
        self.gauge, self._transport, self._ours, self._pxn = gauge, transport, ours, pxn
        self._latest = _NO_SYMPTOMS, 0.0
        PeriodicThread("counters", self._sample, _SAMPLE_SECONDS)

    def symptoms(self, now: float) -> CounterSymptoms:
        symptoms, then = self._latest
        return symptoms if now - then < _STALE_SECONDS else _NO_SYMPTOMS

    def _sample(self) -> bool:
        (sent, received), now = (
            (self._transport.bytes_moved() @ self._ours).tolist(),
            time.monotonic(),
        )
        # Under PXN it also sends for other ranks, and we do not know how much.
        symptoms = self.gauge.sample(now, None if self._pxn else sent, received)
        if symptoms.is_down and not self._latest[0].is_down:  # the group may never hear of it
            names = "+".join(source.name for source in self.gauge.sources)
            log.error("nimble-moe: %s on %s has gone down.", names, socket.gethostname())
        self._latest = symptoms, now
        return self._transport.is_alive()


class LocalMonitor:
    """Without a fabric, it reads no counters."""

    def __init__(self, transport: Transport, config: Config, fabric: Fabric | None) -> None:
        self.file_exists, self._file = False, os.path.abspath(config.direct_file)
        self._transport, self._devices = transport, list[_Device | None]([None, None])
        if config.direct_file:
            PeriodicThread("switch", self._look, _SAMPLE_SECONDS)
        if fabric is None or not config.counters:
            return
        rank, uuid, pxn = transport.rank, transport.own_gpu(), fabric.topology.network.pxn
        near = fabric.node_of == fabric.node_of[rank]
        sharing = np.count_nonzero(fabric.nic_of == fabric.nic_of[rank])
        sources = nic_sources(fabric.topology, fabric.ranks[rank], uuid), nvlink_sources(uuid)
        weights = ~near * sharing, near & (np.arange(fabric.size) != rank)
        for i, cables in enumerate(own_cables(fabric, rank)):
            if sources[i] and cables:
                gauge = CounterWindow(sources[i], sum(cables.values()))
                self._devices[i] = _Device(transport, gauge, weights[i], pxn)

    @property
    def nic(self) -> str:
        device = self._devices[0]
        return "+".join(port.name for port in device.gauge.sources) if device else ""

    @property
    def forced(self) -> bool:
        return _forced[0] or self.file_exists

    def symptoms(self) -> tuple[int, ...]:
        """Of the NIC, and of the NVLinks."""
        now = time.monotonic()
        nic, nvlinks = (
            device.symptoms(now) if device else _NO_SYMPTOMS for device in self._devices
        )
        return nic + nvlinks

    def _look(self) -> bool:
        self.file_exists = os.path.exists(self._file)
        return self._transport.is_alive()
