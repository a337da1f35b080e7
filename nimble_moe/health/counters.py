"""Where link counters come from: NVML, the RDMA ports in sysfs, and ordinary interfaces.

Any counter may be missing. Each is read on its own, so that it costs no other its signal.
"""

import itertools
from contextlib import closing, suppress
from enum import Enum
from typing import Any, NamedTuple, Protocol

import pynvml

from nimble_moe.topology import nvml, sysfs


class Kind(Enum):
    SENT = "bytes sent"
    RECEIVED = "bytes received"
    ERRORS = "drops and retransmits"
    CONGESTION = "stalls, pause frames and congestion marks"


class Sample(NamedTuple):
    counts: dict[tuple[Kind, str], int]  # running totals, which may stick, wrap or be reset
    rate: float | None  # negotiated, in bytes a second. 0 if the port is down.


class Source(Protocol):
    name: str

    def read(self) -> Sample: ...


_RDMA = {
    Kind.SENT: {"counters/port_xmit_data": 4, "hw_counters/tx_bytes": 1},
    Kind.RECEIVED: {"counters/port_rcv_data": 4, "hw_counters/rx_bytes": 1},
    Kind.ERRORS: {
        "counters/port_xmit_discards": 1,
        "counters/port_rcv_errors": 1,
        "hw_counters/out_of_sequence": 1,
        "hw_counters/packet_seq_err": 1,
        "hw_counters/local_ack_timeout_err": 1,
        "hw_counters/roce_adp_retrans": 1,
        "hw_counters/retrans_pkts": 1,
        "hw_counters/rx_drops": 1,
    },
    Kind.CONGESTION: {
        "counters/port_xmit_wait": 1,
        "hw_counters/np_cnp_sent": 1,
        "hw_counters/rp_cnp_handled": 1,
    },
}


class RdmaPort:
    """InfiniBand, RoCE or EFA. `name` is "mlx5_0", or "mlx4_0:2" on a device with several ports."""

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, sysfs.port_folder(name)
        self._pauses = _PauseFrames(sysfs.read(self._folder / "gid_attrs/ndevs/0"))

    def read(self) -> Sample:
        counts = {}
        for kind, files in _RDMA.items():
            for file, unit in files.items():
                if (text := sysfs.read(self._folder / file)).isdecimal():  # or "N/A (no PMA)"
                    counts[kind, file] = int(text) * unit
                    if kind in (Kind.SENT, Kind.RECEIVED):  # the other file counts the same bytes
                        break
        counts |= self._pauses.read()
        state = sysfs.read(self._folder / "state")
        is_down = state and "ACTIVE" not in state  # it still shows a rate
        return Sample(counts, 0 if is_down else sysfs.port_rate(self._folder) or None)


class Interface:
    """What gloo and NCCL's sockets use. /proc follows a network namespace, and sysfs may not."""

    def __init__(self, name: str) -> None:
        self.name, self._pauses = name, _PauseFrames(name)

    def read(self) -> Sample:
        counts = self._pauses.read()
        for line in sysfs.read(sysfs.ROOT / "proc/net/dev").splitlines():
            name, _, rest = line.partition(":")
            if name.strip() == self.name:
                numbers = list(map(int, rest.split()))
                counts |= {(Kind.RECEIVED, "rx"): numbers[0], (Kind.SENT, "tx"): numbers[8]}
                counts[Kind.ERRORS, "errs and drop"] = sum(numbers[2:4] + numbers[10:12])
        lines = sysfs.read(sysfs.ROOT / "proc/net/snmp").splitlines()
        tcp = dict(zip(*(line.split() for line in lines if line.startswith("Tcp:")), strict=True))
        if "RetransSegs" in tcp:
            counts[Kind.ERRORS, "RetransSegs"] = int(tcp["RetransSegs"])
        folder = sysfs.ROOT / "sys/class/net" / self.name
        if sysfs.read(folder / "operstate") == "down":
            return Sample(counts, 0)
        megabits = sysfs.read(folder / "speed")
        return Sample(counts, int(megabits) * 1e6 / 8 or None if megabits.isdecimal() else None)


class _PauseFrames:
    """Only the driver counts them, among thousands of others. So they are read seldom."""

    _NAMES = ("_pause", "_pause_ctrl_phy", "_pause_frames", "_xoff")
    _EVERY = 6  # samples

    def __init__(self, interface: str) -> None:
        self._interface, self._samples = interface, itertools.count()
        self._names: list[str] | None = None  # which take milliseconds to ask for

    def read(self) -> dict[tuple[Kind, str], int]:
        is_real = (
            self._interface and (sysfs.ROOT / "sys/class/net" / self._interface / "device").exists()
        )
        if next(self._samples) % self._EVERY or not is_real:
            return {}
        from pyroute2.ethtool.ioctl import ETH_SS_STATS, IoctlEthtool

        with suppress(Exception), closing(IoctlEthtool(self._interface)) as driver:
            if len(self._names or ()) == driver.get_stringset_length(ETH_SS_STATS):
                driver.stat_names = self._names
            counts, self._names = driver.get_statistics(), driver.stat_names
            return {(Kind.CONGESTION, name): n for name, n in counts if name.endswith(self._NAMES)}
        return {}


# NVML's field ids, with the unit of each. NVLink 5 has the second of each pair, and not the first.
_NVLINK = {
    Kind.SENT: {138: 1024, 202: 1},
    Kind.RECEIVED: {139: 1024, 204: 1},
    Kind.ERRORS: {161: 1, 208: 1},  # replays, and receive errors
}
_LINK_STATE, _ALL_LINKS = 165, 0xFFFFFFFF


class NvLinks:
    """All NVLinks of one GPU. Its rate is that of the links that are up.

    Steering uses only totals. So it finds once which fields the driver has, and which of them the
    driver adds up itself, and each sample is then one call for those.
    """

    name = "NVLink"

    def __init__(self, handle: Any) -> None:
        self._handle, self._links = handle, list(nvml.far_ends(handle))
        self._link_rate = nvml.read_card(handle).link_rate
        self._counters: list[tuple[Kind, int, int, int]] = []  # with a unit, a field and a link
        for kind, units in _NVLINK.items():
            for field, links in itertools.product(units, ([_ALL_LINKS], self._links)):
                if known := self._supported(field, links):
                    self._counters += [(kind, units[field], field, link) for link in known]
                    break
        has_states = self._supported(_LINK_STATE, self._links) == self._links  # since Hopper
        self._fields = [(field, link) for _, _, field, link in self._counters]
        self._fields += [(_LINK_STATE, link) for link in self._links if has_states]

    def _supported(self, field: int, links: list[int]) -> list[int]:
        values = nvml.field_values(self._handle, [(field, link) for link in links])
        return [link for link, value in zip(links, values, strict=True) if value is not None]

    def read(self) -> Sample:
        values = nvml.field_values(self._handle, self._fields)
        counts = {
            (kind, f"link {link}"): value * unit
            for (kind, unit, _, link), value in zip(self._counters, values, strict=False)
            if value is not None
        }
        states = values[len(self._counters) :] or [
            nvml.ask(pynvml.nvmlDeviceGetNvLinkState, self._handle, link) for link in self._links
        ]
        known = states and None not in states
        # A link that sleeps to save power has a state of its own, and is not down.
        return Sample(counts, sum(map(bool, states)) * self._link_rate if known else None)
