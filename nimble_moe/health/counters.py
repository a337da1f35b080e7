"""Reads raw link counters: RDMA ports from sysfs, other interfaces from /proc, NVLinks from NVML.

Which counters exist depends on the hardware and the driver. Each is read separately, so a missing
counter does not affect the others.
"""

import itertools
from contextlib import closing, suppress
from enum import Enum
from typing import Any, NamedTuple, Protocol

import pynvml

from nimble_moe.topology import nvml, sysfs


class CounterKind(Enum):
    """What a counter counts. The values are the words that `nimble-moe doctor` prints."""

    SENT = "bytes sent"
    RECEIVED = "bytes received"
    ERRORS = "drops and retransmits"
    CONGESTION = "stalls, pause frames and congestion marks"


class CounterSample(NamedTuple):
    """One reading of all the counters of a source.

    Attributes:
        counts: Running totals, by kind and name. A total may stick, wrap around or be reset.
        rate: The negotiated rate in bytes a second. 0 if the port is down, and None if not known.
    """

    counts: dict[tuple[CounterKind, str], int]
    rate: float | None


class CounterSource(Protocol):
    """A port, an interface or a GPU's NVLinks, whose counters can be read.

    Attributes:
        name: What messages call it.
    """

    name: str

    def read(self) -> CounterSample:
        """Read the counters that exist, and the negotiated rate."""


# The files in an RDMA port's sysfs folder, each with the factor that turns it into bytes or events.
# Of bytes, the first readable file counts. Events are summed, and only compared between ranks and
# with a small floor, so their unit matters little: port_xmit_wait counts clock ticks.
_RDMA_FILES = {
    CounterKind.SENT: {"counters/port_xmit_data": 4, "hw_counters/tx_bytes": 1},
    CounterKind.RECEIVED: {"counters/port_rcv_data": 4, "hw_counters/rx_bytes": 1},
    CounterKind.ERRORS: {
        "counters/port_xmit_discards": 1,
        "counters/port_rcv_errors": 1,
        "hw_counters/out_of_sequence": 1,
        "hw_counters/packet_seq_err": 1,
        "hw_counters/local_ack_timeout_err": 1,
        "hw_counters/roce_adp_retrans": 1,
        "hw_counters/retrans_pkts": 1,
        "hw_counters/rx_drops": 1,
    },
    CounterKind.CONGESTION: {
        "counters/port_xmit_wait": 1,
        "hw_counters/np_cnp_sent": 1,
        "hw_counters/rp_cnp_handled": 1,
    },
}


class RdmaPort:
    """The counters of an InfiniBand, RoCE or EFA port.

    Args:
        name: Such as "mlx5_0", or "mlx4_0:2" on a device with several ports.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = sysfs.port_folder(name)
        self._pause_frames = _PauseFrames(sysfs.read(self._folder / "gid_attrs/ndevs/0"))

    def read(self) -> CounterSample:
        """Read the port's counters and its negotiated rate."""
        counts = {}
        for kind, files in _RDMA_FILES.items():
            for file, unit in files.items():
                text = sysfs.read(self._folder / file)
                if not text.isdecimal():  # the file is missing, or says "N/A (no PMA)"
                    continue
                counts[kind, file] = int(text) * unit
                if kind in (
                    CounterKind.SENT,
                    CounterKind.RECEIVED,
                ):  # the other file counts the same bytes
                    break
        counts |= self._pause_frames.read()
        state = sysfs.read(self._folder / "state")
        if state and "ACTIVE" not in state:  # a port that is down still shows a rate
            return CounterSample(counts, 0)
        return CounterSample(counts, sysfs.port_rate(self._folder) or None)


class NetworkInterface:
    """The counters of an ordinary network interface, as gloo and NCCL's sockets use.

    They come from /proc, which follows the process's network namespace, whereas sysfs may not.

    Args:
        name: Such as "eth0".
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._pause_frames = _PauseFrames(name)

    def read(self) -> CounterSample:
        """Read the interface's counters and speed, and the namespace's TCP retransmits."""
        counts = self._pause_frames.read()
        for line in sysfs.read(sysfs.ROOT / "proc/net/dev").splitlines():
            name, _, columns = line.partition(":")
            if name.strip() == self.name:
                # Each direction has eight columns, which start with bytes, packets, errs and drop.
                numbers = list(map(int, columns.split()))
                received, sent = numbers[:8], numbers[8:]
                counts[CounterKind.RECEIVED, "rx"] = received[0]
                counts[CounterKind.SENT, "tx"] = sent[0]
                counts[CounterKind.ERRORS, "errs and drop"] = sum(received[2:4] + sent[2:4])

        # Two lines start with "Tcp:". The first has the names, and the second has the values.
        lines = sysfs.read(sysfs.ROOT / "proc/net/snmp").splitlines()
        tcp = dict(zip(*(line.split() for line in lines if line.startswith("Tcp:")), strict=True))
        if "RetransSegs" in tcp:
            counts[CounterKind.ERRORS, "RetransSegs"] = int(tcp["RetransSegs"])
        return CounterSample(counts, self._negotiated_rate())

    def _negotiated_rate(self) -> float | None:
        folder = sysfs.ROOT / "sys/class/net" / self.name
        if sysfs.read(folder / "operstate") == "down":
            return 0
        megabits = sysfs.read(folder / "speed")
        if not megabits.isdecimal() or int(megabits) == 0:
            return None
        return int(megabits) * 1e6 / 8


class _PauseFrames:
    """The pause-frame counters of an Ethernet interface, as `ethtool -S` shows them.

    The driver returns them only among thousands of other counters, so they are read less often.
    """

    _NAME_SUFFIXES = ("_pause", "_pause_ctrl_phy", "_pause_frames", "_xoff")
    _SAMPLES_PER_READ = 6

    def __init__(self, interface: str) -> None:
        self._interface = interface
        self._sample_numbers = itertools.count()
        self._cached_names: list[str] | None = None  # asking the driver for them takes milliseconds

    def read(self) -> dict[tuple[CounterKind, str], int]:
        """Return the counters, or none if this sample is skipped or the driver has none."""
        if next(self._sample_numbers) % self._SAMPLES_PER_READ or not self._is_physical():
            return {}
        from pyroute2.ethtool.ioctl import ETH_SS_STATS, IoctlEthtool

        with suppress(Exception), closing(IoctlEthtool(self._interface)) as driver:
            if len(self._cached_names or ()) == driver.get_stringset_length(ETH_SS_STATS):
                driver.stat_names = self._cached_names
            statistics = driver.get_statistics()
            self._cached_names = driver.stat_names
            return {
                (CounterKind.CONGESTION, name): count
                for name, count in statistics
                if name.endswith(self._NAME_SUFFIXES)
            }
        return {}

    def _is_physical(self) -> bool:
        device = sysfs.ROOT / "sys/class/net" / self._interface / "device"
        return bool(self._interface) and device.exists()


# NVML's field ids, each with the factor that turns it into bytes or events. NVLink 5 has only the
# second field of each kind.
_NVML_FIELDS = {
    CounterKind.SENT: {138: 1024, 202: 1},
    CounterKind.RECEIVED: {139: 1024, 204: 1},
    CounterKind.ERRORS: {161: 1, 208: 1},  # replays, and receive errors
}
_NVML_LINK_STATE_FIELD = 165
_NVML_ALL_LINKS = 0xFFFFFFFF  # in place of a link's number, it asks for the sum over all links


class _NvmlCounter(NamedTuple):
    """One value that each sample asks NVML for."""

    kind: CounterKind
    unit: int  # the factor that turns the value into bytes or events
    field: int
    link: int  # a link's number, or _NVML_ALL_LINKS


class NvLinks:
    """The counters of all NVLinks of one GPU. The negotiated rate is that of the links that are up.

    Only totals are needed. So the constructor finds which fields the driver has, and which of them
    it can sum over all links itself. Each sample is then one NVML call for exactly those fields.

    Args:
        handle: NVML's handle of the GPU.
    """

    name = "NVLink"

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._links = list(nvml.nvlink_remotes(handle))
        self._link_rate = nvml.read_gpu_info(handle).link_rate
        self._counters = [counter for kind in _NVML_FIELDS for counter in self._find_counters(kind)]
        self._queries = [(counter.field, counter.link) for counter in self._counters]
        # From Hopper on, the links' states are fields too, so they need no calls of their own.
        if self._links_with_field(_NVML_LINK_STATE_FIELD, self._links) == self._links:
            self._queries += [(_NVML_LINK_STATE_FIELD, link) for link in self._links]

    def _find_counters(self, kind: CounterKind) -> list[_NvmlCounter]:
        """Take the first field that the driver has: as a sum if possible, or else link by link."""
        for field, unit in _NVML_FIELDS[kind].items():
            for links in ([_NVML_ALL_LINKS], self._links):
                if supported := self._links_with_field(field, links):
                    return [_NvmlCounter(kind, unit, field, link) for link in supported]
        return []

    def _links_with_field(self, field: int, links: list[int]) -> list[int]:
        values = nvml.field_values(self._handle, [(field, link) for link in links])
        return [link for link, value in zip(links, values, strict=True) if value is not None]

    def read(self) -> CounterSample:
        """Read the GPU's NVLink counters, and the total rate of the links that are up."""
        values = nvml.field_values(self._handle, self._queries)
        counts = {
            (counter.kind, f"link {counter.link}"): value * counter.unit
            for counter, value in zip(self._counters, values, strict=False)
            if value is not None
        }
        states = values[len(self._counters) :] or [
            nvml.try_call(pynvml.nvmlDeviceGetNvLinkState, self._handle, link)
            for link in self._links
        ]
        if not states or None in states:
            return CounterSample(counts, None)
        # Only state 0 is down. A link that sleeps to save power has another state.
        num_links_up = sum(map(bool, states))
        return CounterSample(counts, num_links_up * self._link_rate)
