"""Reads what only this rank can see: its hardware counters, and the switch for direct routes.

Each source is polled by a separate thread. So if a driver or a file system hangs, only that source
is lost. The readings affect routes only after the count gather has carried them to all ranks.
"""

import logging
import os
import socket
import time

import numpy as np

from nimble_moe.config import Config
from nimble_moe.health.controller import cables_of_rank
from nimble_moe.health.symptoms import CounterSymptoms, SymptomTracker, nic_sources, nvlink_sources
from nimble_moe.planning.fabric import Fabric
from nimble_moe.telemetry.periodic_thread import PeriodicThread
from nimble_moe.transport.collectives import Transport

log = logging.getLogger("nimble_moe")
_POLL_SECONDS = 0.5
_STALE_SECONDS = 10.0  # an older sample is ignored, since its thread must be stuck
_NO_SYMPTOMS = CounterSymptoms()
_force_direct_is_on = False


def force_direct(on: bool = True) -> None:
    """Force direct routes for all groups of this rank, from their next count gather.

    It is not collective. If one rank of a group calls it, the whole group takes direct routes.

    Args:
        on: False lets the groups plan their routes again.
    """
    global _force_direct_is_on
    _force_direct_is_on = bool(on)


class _CounterPoller:
    """Samples the counters of this rank's NIC, or of its NVLinks, in a background thread.

    Args:
        transport: The group. Its bytes are subtracted from the counters, to find other traffic.
        counters: The counters to sample.
        peer_weights: [ranks]: how many bytes cross this device for each byte that this rank
            exchanges with that peer.
        pxn: Whether NCCL's PXN is on.
    """

    def __init__(
        self, transport: Transport, counters: SymptomTracker, peer_weights: np.ndarray, pxn: bool
    ) -> None:
        self.counters = counters
        self._transport = transport
        self._peer_weights = peer_weights
        self._pxn = pxn
        self._latest = _NO_SYMPTOMS, 0.0  # with its time. Two threads use it, so it is one value.
        PeriodicThread("counters", self._sample, _POLL_SECONDS)

    def symptoms(self, now: float) -> CounterSymptoms:
        """Return the latest sample's symptoms, or none if that sample is stale."""
        symptoms, sampled_at = self._latest
        return symptoms if now - sampled_at < _STALE_SECONDS else _NO_SYMPTOMS

    def _sample(self) -> bool:
        """Read the counters once. Return whether the thread should go on."""
        sent, received = (self._transport.bytes_moved() @ self._peer_weights).tolist()
        now = time.monotonic()
        # Under PXN the device also sends an unknown number of bytes for other ranks of the job.
        symptoms = self.counters.sample(now, None if self._pxn else sent, received)
        previous, _ = self._latest
        if symptoms.is_down and not previous.is_down:
            # Logged here, because the next count gather may never finish without this port.
            names = "+".join(source.name for source in self.counters.sources)
            log.error("nimble-moe: %s on %s has gone down.", names, socket.gethostname())
        self._latest = symptoms, now
        return self._transport.is_alive()


class LocalMonitor:
    """Starts this rank's polling threads for one group, and holds their latest readings.

    Args:
        transport: The group. The threads end when it is destroyed.
        config: Gives the file that forces direct routes, and whether to read counters.
        fabric: The group's links, or None to read no counters.

    Attributes:
        file_exists: Whether `Config.direct_file` existed at the last poll.
    """

    def __init__(self, transport: Transport, config: Config, fabric: Fabric | None) -> None:
        self.file_exists = False
        self._file = os.path.abspath(config.direct_file)
        self._transport = transport
        self._nic: _CounterPoller | None = None
        self._nvlinks: _CounterPoller | None = None
        if config.direct_file:
            PeriodicThread("switch", self._poll_file, _POLL_SECONDS)
        if fabric is not None and config.counters:
            self._start_counter_pollers(fabric)

    @property
    def nic(self) -> str:
        """The ports whose counters are read, such as "mlx5_0+mlx5_1", or "" if there are none."""
        return "+".join(port.name for port in self._nic.counters.sources) if self._nic else ""

    @property
    def forces_direct(self) -> bool:
        """Whether this rank asks for direct routes, by `force_direct` or by the file."""
        return _force_direct_is_on or self.file_exists

    def symptoms(self) -> tuple[int, ...]:
        """Return the fields of the NIC's CounterSymptoms, followed by those of the NVLinks'."""
        now = time.monotonic()
        nic = self._nic.symptoms(now) if self._nic else _NO_SYMPTOMS
        nvlinks = self._nvlinks.symptoms(now) if self._nvlinks else _NO_SYMPTOMS
        return nic + nvlinks

    def _start_counter_pollers(self, fabric: Fabric) -> None:
        transport, rank = self._transport, self._transport.rank
        uuid = transport.own_gpu_uuid()
        pxn = fabric.topology.network.pxn
        on_this_node = fabric.node_of == fabric.node_of[rank]
        nic_cables, nvlink_cables = cables_of_rank(fabric, rank)

        ports = nic_sources(fabric.topology, fabric.ranks[rank], uuid)
        if ports and nic_cables:
            # Ranks that share the NIC are assumed to move as many bytes as this rank does.
            num_sharing = np.count_nonzero(fabric.nic_of == fabric.nic_of[rank])
            counters = SymptomTracker(ports, sum(nic_cables.values()))
            self._nic = _CounterPoller(transport, counters, ~on_this_node * num_sharing, pxn)

        nvlinks = nvlink_sources(uuid)
        if nvlinks and nvlink_cables:
            is_local_peer = on_this_node & (np.arange(fabric.size) != rank)
            counters = SymptomTracker(nvlinks, sum(nvlink_cables.values()))
            self._nvlinks = _CounterPoller(transport, counters, is_local_peer, pxn)

    def _poll_file(self) -> bool:
        """Look for the file once. Return whether the thread should go on."""
        self.file_exists = os.path.exists(self._file)
        return self._transport.is_alive()
