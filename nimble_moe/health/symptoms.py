"""Turns one device's raw counters into symptoms. A device is a rank's NIC, or all its NVLinks.

Byte counters show use and not capacity: an idle link and a slow link both move few bytes. So only a
probe can show that a link is slow. Symptoms serve to cap a link at its negotiated rate, to start
probes, and to explain their result.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nimble_moe.health.counters import (
    CounterKind,
    CounterSample,
    CounterSource,
    NetworkInterface,
    NvLinks,
    RdmaPort,
)
from nimble_moe.topology import Topology, discovery, nvml, sysfs
from nimble_moe.topology.rates import format_bytes

_AVERAGED_SAMPLES = 6
_MAX_RISE_PER_SECOND = 4e12  # a counter that rose faster was replaced by another
_INT32_MAX = (1 << 31) - 1


class CounterSymptoms(NamedTuple):
    """What the counters of one device show. 0 means either no problem or no counter.

    The fields are integers, so that they fit a link report and all ranks conclude the same.

    Attributes:
        shortfall: How far the negotiated rate is below the nominal rate, in thousandths of it.
        other_traffic: The traffic that is not nimble-moe's, in thousandths of the nominal rate.
        errors: Drops and retransmits a second.
        congestion: Stalls, pause frames and congestion marks a second.
    """

    shortfall: int = 0
    other_traffic: int = 0
    errors: int = 0
    congestion: int = 0

    @property
    def is_down(self) -> bool:
        """Whether the device has no working port."""
        return self.shortfall == 1000

    def describe(self, nominal_rate: float) -> str:
        """Put the symptoms into words, for a device with this rate in bytes a second."""
        parts = []
        if self.is_down:
            parts.append("its port is down")
        elif self.shortfall:
            negotiated_rate = nominal_rate * (1 - self.shortfall / 1000)
            parts.append(f"it has negotiated {format_bytes(negotiated_rate)}/s")
        if self.other_traffic:
            other_rate = nominal_rate * self.other_traffic / 1000
            parts.append(f"other traffic takes {format_bytes(other_rate)}/s")
        if self.errors:
            parts.append(f"{self.errors} drops or retransmits a second")
        if self.congestion:
            parts.append(f"{self.congestion} stalls, pause frames or congestion marks a second")
        return "; ".join(parts)


# A symptom is unusual if it is above both a fixed floor and a multiple of the median over ranks.
_UNUSUAL_FLOOR = CounterSymptoms(shortfall=100, other_traffic=250, errors=5, congestion=100)
_UNUSUAL_MULTIPLE = CounterSymptoms(shortfall=0, other_traffic=2, errors=3, congestion=10)


def unusual_symptoms(symptoms: np.ndarray) -> Iterator[tuple[int, int, CounterSymptoms]]:
    """Find the devices that stand out from their group, since some congestion is normal.

    Args:
        symptoms: Integers [ranks, 2, 4]: the symptoms of each rank's NIC and of its NVLinks.

    Yields:
        A rank, its device (0 for the NIC, 1 for the NVLinks), and the device's symptoms with the
        ordinary ones set to 0.
    """
    median = np.sort(symptoms, axis=0)[(len(symptoms) - 1) // 2].astype(np.int64)
    is_unusual = symptoms > np.maximum(median * _UNUSUAL_MULTIPLE, _UNUSUAL_FLOOR)
    for rank, device in np.argwhere(is_unusual.any(axis=2)).tolist():
        values = np.where(is_unusual[rank, device], symptoms[rank, device], 0)
        yield rank, device, CounterSymptoms(*values.tolist())


class _Totals(NamedTuple):
    """A device's running totals at one time. Byte totals leave out nimble-moe's own bytes."""

    time: float
    other_bytes_sent: float
    other_bytes_received: float
    errors: float
    congestion: float


class SymptomTracker:
    """Samples the counters of one device, and averages them over the last few samples.

    Args:
        sources: The device's counters. Several sources are ports that traffic is striped over.
        rate: The nominal rate of the whole device, in bytes a second.
    """

    def __init__(self, sources: list[CounterSource], rate: float) -> None:
        self.sources = sources
        self.rate = rate
        # The time and the value of each counter's last reading, by port, kind and name.
        self._last_readings: dict[tuple[int, CounterKind, str], tuple[float, int]] = {}
        self._totals = dict.fromkeys(CounterKind, 0)  # the sums of all plausible rises
        self._other_bytes_sent = self._other_bytes_received = -float("inf")
        self._history: deque[_Totals] = deque(maxlen=_AVERAGED_SAMPLES + 1)

    def sample(self, now: float, sent: float | None, received: float) -> CounterSymptoms:
        """Read the counters once. A source that fails is treated as having no counters.

        Args:
            now: The time in seconds, on a monotonic clock.
            sent: The bytes that nimble-moe has sent through the device so far, or None if that is
                not known. Other traffic is then judged by received bytes alone.
            received: The bytes that nimble-moe has received through the device so far.

        Returns:
            The device's current symptoms.
        """
        samples = [_read_or_empty(source) for source in self.sources]
        self._add_rises(samples, now)

        # nimble-moe counts its bytes when it issues them, so these differences dip while the bytes
        # are in flight. A running maximum hides the dips.
        totals = self._totals
        self._other_bytes_sent = max(self._other_bytes_sent, totals[CounterKind.SENT] - (sent or 0))
        self._other_bytes_received = max(
            self._other_bytes_received, totals[CounterKind.RECEIVED] - received
        )
        newest = _Totals(
            time=now,
            other_bytes_sent=self._other_bytes_sent,
            other_bytes_received=self._other_bytes_received,
            errors=totals[CounterKind.ERRORS],
            congestion=totals[CounterKind.CONGESTION],
        )
        self._history.append(newest)
        oldest = self._history[0]
        seconds = newest.time - oldest.time

        def per_second(rise: float) -> float:
            return rise / seconds if seconds else 0

        other_bytes = newest.other_bytes_received - oldest.other_bytes_received
        if sent is not None:
            other_bytes = max(other_bytes, newest.other_bytes_sent - oldest.other_bytes_sent)
        return CounterSymptoms(
            shortfall=_to_int32(1000 * self._shortfall(samples)),
            other_traffic=_to_int32(1000 * (per_second(other_bytes) / self.rate)),
            errors=_to_int32(per_second(newest.errors - oldest.errors)),
            congestion=_to_int32(per_second(newest.congestion - oldest.congestion)),
        )

    def _add_rises(self, samples: list[CounterSample], now: float) -> None:
        """Add each counter's rise to the totals, unless it has wrapped, been reset or jumped."""
        for port, sample in enumerate(samples):
            for (kind, name), count in sample.counts.items():
                last_time, last_count = self._last_readings.get((port, kind, name), (now, count))
                self._last_readings[port, kind, name] = now, count
                rise = count - last_count
                if 0 <= rise <= _MAX_RISE_PER_SECOND * (now - last_time):
                    self._totals[kind] += rise

    def _shortfall(self, samples: list[CounterSample]) -> float:
        """The fraction of the nominal rate that is missing. The slowest port limits all ports."""
        rates = [sample.rate for sample in samples if sample.rate is not None]
        return max(1 - min(rates) * len(samples) / self.rate, 0) if rates else 0


def _to_int32(value: float) -> int:
    return min(round(value), _INT32_MAX)


def _read_or_empty(source: CounterSource) -> CounterSample:
    try:
        return source.read()
    except Exception:  # a driver may raise anything, and that must cost only this source's counters
        return CounterSample({}, None)


def nic_sources(topology: Topology, rank: int, uuid: str | None) -> list[CounterSource]:
    """Find the counters of the ports that this process sends through.

    Args:
        topology: The job's topology.
        rank: This process's rank in that topology.
        uuid: The UUID of its GPU, or None if it runs on a CPU.

    Returns:
        The RDMA ports that NCCL gives the GPU. If there are none, the interfaces named in
        NCCL_SOCKET_IFNAME, or on a CPU in GLOO_SOCKET_IFNAME. Empty if the ports are not known.
    """
    node = topology.node(topology.node_of(rank))
    nics = node.nics_of(topology.gpu_of(rank))
    if uuid is None:
        return _interfaces_named_in(os.environ.get("GLOO_SOCKET_IFNAME", ""))

    # NCCL's XML names the fused ports of one card "mlx5_0+mlx5_1".
    ports = [name for nic in nics for name in node.nic_name(nic).split("+")]
    if ports and all(os.path.exists(sysfs.port_folder(name)) for name in ports):
        return list(map(RdmaPort, ports))
    socket_ifname = ""
    with suppress(Exception):  # a driver may raise anything, and counters are optional
        if ports := discovery.nics_of(uuid):
            return list(map(RdmaPort, ports)) if len(ports) == len(nics) else []
        socket_ifname = sysfs.nccl_settings().text("NCCL_SOCKET_IFNAME")
    return _interfaces_named_in(socket_ifname)


def _interfaces_named_in(socket_ifname: str) -> list[CounterSource]:
    if "^" in socket_ifname:  # it lists only the interfaces that are not used
        return []
    names = socket_ifname.removeprefix("=").split(",")
    return [NetworkInterface(name) for name in names if name not in ("", "lo")]


def nvlink_sources(uuid: str | None) -> list[CounterSource]:
    """Find the counters of a GPU's NVLinks.

    Args:
        uuid: The UUID of the GPU, or None for a process that runs on a CPU.

    Returns:
        One source for all the GPU's NVLinks. Empty if there is no GPU, or NVML cannot read it.
    """
    if uuid is not None:
        with suppress(Exception):  # a driver may raise anything, and counters are optional
            return [NvLinks(nvml.handle_by_uuid(uuid))]
    return []
