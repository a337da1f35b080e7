"""From one device's running totals to signs of trouble.

Byte counters show use and not capacity: an idle link and a slow one both move little. So signs cap
a link at its negotiated rate, prompt a probe and explain its result. Only a probe calls it slow.
"""

import os
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from nimble_moe.health.counters import Interface, Kind, NvLinks, RdmaPort, Sample, Source
from nimble_moe.topology import Topology, discovery, nvml, sysfs

_WINDOW = 6  # samples
_FASTEST = 4e12  # bytes a second: a counter that rose faster was replaced
_MOST = (1 << 31) - 1


class CounterSymptoms(NamedTuple):
    """Integers, so that all ranks draw the same conclusions. Zeros say nothing."""

    shortfall: int = 0  # thousandths of the expected rate that were not negotiated
    others: int = 0  # thousandths of it that traffic other than ours takes
    errors: int = 0  # a second
    congestion: int = 0  # events a second

    @property
    def is_down(self) -> bool:
        return self.shortfall == 1000


class CounterWindow:
    """One rank's NIC, or its NVLinks. Several sources are ports that it stripes over."""

    def __init__(self, sources: list[Source], rate: float) -> None:
        self.sources, self.rate = sources, rate
        self._last: dict[tuple[int, Kind, str], tuple[float, int]] = {}
        self._totals = dict.fromkeys(Kind, 0)
        self._others = [-float("inf")] * 2
        self._history: deque[tuple[float, ...]] = deque(maxlen=_WINDOW + 1)

    def sample(self, now: float, sent: float | None, received: float) -> CounterSymptoms:
        """`sent` and `received` are our own bytes so far. The first is None if it is not known."""
        samples = [_read(source) for source in self.sources]
        for port, each in enumerate(samples):
            for (kind, name), count in each.counts.items():
                then, before = self._last.get((port, kind, name), (now, count))
                self._last[port, kind, name] = now, count
                if 0 <= count - before <= _FASTEST * (now - then):  # or it wrapped, or was reset
                    self._totals[kind] += count - before
        # Ours are counted as they are issued, so the difference is too low while they travel.
        surplus = self._totals[Kind.SENT] - (sent or 0), self._totals[Kind.RECEIVED] - received
        self._others = [max(pair) for pair in zip(self._others, surplus, strict=True)]
        events = self._totals[Kind.ERRORS], self._totals[Kind.CONGESTION]
        self._history.append((now, *self._others, *events))

        span, *rises = (b - a for a, b in zip(self._history[0], self._history[-1], strict=True))
        out, into, errors, congestion = (rise / span if span else 0 for rise in rises)
        others = max(into, 0 if sent is None else out) / self.rate
        rates = [each.rate for each in samples if each.rate is not None]
        shortfall = max(1 - min(rates) * len(samples) / self.rate, 0) if rates else 0
        figures = 1000 * shortfall, 1000 * others, errors, congestion
        return CounterSymptoms(*(min(round(figure), _MOST) for figure in figures))


def _read(source: Source) -> Sample:
    try:
        return source.read()
    except Exception:  # whatever a driver does, it costs this signal alone
        return Sample({}, None)


def nic_sources(topology: Topology, rank: int, uuid: str | None) -> list[Source]:
    """The ports that this process, which is `rank` of the topology, sends through."""
    node = topology.node(topology.node_of(rank))
    nics = node.nics_of(topology.gpu_of(rank))
    setting = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if uuid is not None:
        # NCCL's XML names the fused ports of one card "mlx5_0+mlx5_1".
        ports = [name for nic in nics for name in node.nic_name(nic).split("+")]
        if ports and all(os.path.exists(sysfs.port_folder(name)) for name in ports):
            return list(map(RdmaPort, ports))
        setting = ""
        with suppress(Exception):  # as in _read
            if ports := discovery.nics_of(uuid):
                return list(map(RdmaPort, ports)) if len(ports) == len(nics) else []
            setting = sysfs.nccl_settings().text("NCCL_SOCKET_IFNAME")
    names = setting.removeprefix("=").split(",")
    return [Interface(name) for name in names if name not in ("", "lo") and "^" not in setting]


def nvlink_sources(uuid: str | None) -> list[Source]:
    with suppress(Exception):  # as in _read
        return [NvLinks(nvml.handle_of(uuid))] if uuid is not None else []
    return []
