"""What a group keeps between calls: its topology, its planner, and whether it is worth planning."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nimble_kernels import Kernels, choose_kernels
from nimble_moe import __version__
from nimble_moe.config import Config, default_config
from nimble_moe.errors import NimbleError
from nimble_moe.exchange.agreement import Agreement, gather_reports
from nimble_moe.exchange.transport import Transport
from nimble_moe.planning.pipeline import CPU_COSTS, GPU_COSTS
from nimble_moe.planning.scheduler import Scheduler, warm_up
from nimble_moe.topology import Topology, discovery
from nimble_moe.topology.assumed import assumed_topology

log = logging.getLogger("nimble_moe")

PATIENCE = 32  # direct calls in a row, after which a group stops gathering counts
QUIET_CALLS = 100  # the calls that it then leaves unplanned
PROBE_CALLS = 4  # several, since a layer's calls differ: tokens, probabilities, combine


class Probe:
    """Decides which all-to-alls gather counts. It moves only on what all ranks have seen."""

    def __init__(self) -> None:
        self._direct_left, self._quiet_left = PATIENCE, 0

    def is_due(self) -> bool:
        """Ask once for each call."""
        self._quiet_left -= 1
        return self._quiet_left < 0

    def saw(self, planned: bool) -> None:
        self._direct_left = PATIENCE if planned else self._direct_left - 1
        if self._direct_left == 0:
            self._direct_left, self._quiet_left = PROBE_CALLS, QUIET_CALLS


class Channel:
    """One group under one Config. Building one is local; `settle` is collective."""

    def __init__(self, transport: Transport, config: Config) -> None:
        self.transport, self.config = transport, config
        source, world = config.topology, dist.get_world_size()
        self.topology = Topology.load(source, world) if source else assumed_topology(world)
        self.ranks = transport.global_ranks  # the group's, in that topology
        self.origin = "topology" if source else "assumed topology"
        self.probe = Probe()
        self._settled = False
        self._schedulers: dict[tuple[str, bool], Scheduler] = {}
        self._warned: set[str] = set()
        settings = asdict(config)
        del settings["topology"], settings["kernels"], settings["startup_seconds"]  # may differ
        digest = hashlib.sha256(repr(self.topology).encode()).hexdigest()[:6]
        self.facts = {
            "nimble-moe's version": __version__,
            "the topology": f"({digest}) {self.topology}" if source else "none named",
            **{f"Config.{name}": repr(value) for name, value in settings.items()},
        }
        warm_up()

    @property
    def knows_links(self) -> bool:
        return self.origin != "assumed topology"

    def settle(self) -> None:
        """Find the topology if none is named, and build its routes. First agree on `facts`."""
        if self._settled:
            return
        if not self.config.topology and self.transport.size > 1:
            self._discover()
        for round_trip in (False, True):
            self.scheduler(torch.device("cuda" if _is_nccl(self.transport) else "cpu"), round_trip)
        self._settled = True

    def _discover(self) -> None:
        uuid = own_gpu(self.transport)
        report: discovery.Report = (
            {"failure": "the group does not use NCCL"} if uuid is None else discovery.report(uuid)
        )
        # Launchers may give each rank another idea of the nodes, so the first rank's stands.
        report["gpus_per_node"] = self.topology.gpus_per_node
        reports = gather_reports(self.transport, report, self.transport.device_for())
        try:
            self.topology, self.origin = discovery.assemble(reports), "discovered topology"
        except NimbleError as error:
            gpus = reports[0].get("gpus_per_node", 1)
            self.topology = assumed_topology(dist.get_world_size(), gpus)
            self.warn_once(
                f"The topology was not discovered: {error}. Assuming {self.topology.nodes} "
                f"node(s) of {gpus} ranks, and spreading nothing. Set NIMBLE_TOPOLOGY."
            )
            return
        self.ranks = list(range(self.transport.size))
        for note in self.topology.notes:
            self.warn_once(note)

    def scheduler(self, device: torch.device, round_trip: bool = True) -> Scheduler:
        key = device.type, round_trip and self.topology.network.pxn
        if key not in self._schedulers:
            topology = self.topology.for_round_trips() if key[1] else self.topology
            config = self.config if self.knows_links else replace(self.config, routes="direct")
            costs, rank = CPU_COSTS if device.type == "cpu" else GPU_COSTS, self.transport.rank
            self._schedulers[key] = Scheduler(topology, self.ranks, config, costs, rank)
        return self._schedulers[key]

    def kernels(self, device: torch.device) -> Kernels:
        if device.type not in self.transport.backends:
            raise NimbleError(
                f"The group cannot carry {device.type} tensors. "
                f"Move them to {' or '.join(self.transport.backends)}."
            )
        try:
            return choose_kernels(self.config.kernels, device)
        except RuntimeError as error:
            raise NimbleError(str(error)) from error

    def warn_once(self, message: str, about: str = "") -> None:
        """One line in the whole job, for each subject."""
        subject = about or message
        if subject not in self._warned and self.transport.rank == 0:
            self._warned.add(subject)
            if is_first(subject):
                log.warning("nimble-moe: %s", message)

    def describe(self) -> str:
        """The topology, and where the group lies in it."""
        counts = Counter(map(self.topology.node_of, self.ranks))
        fewest, most = min(counts.values()), max(counts.values())
        each = str(most) if fewest == most else f"{fewest} to {most}"
        return (
            f"{len(self.ranks)} ranks in an expert group, {each} on each of {len(counts)} node(s); "
            f"{self.origin}: {self.topology}"
        )


def own_gpu(transport: Transport) -> str | None:
    """The UUID of this rank's GPU, if the group sends over that GPU's links."""
    if not _is_nccl(transport):
        return None
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


def _is_nccl(transport: Transport) -> bool:
    return transport.backends.get("cuda") == "nccl"


def is_first(subject: str) -> bool:
    """True once in a job. It is no collective, since some pipeline stages have no MoE layer."""
    return c10d._get_default_store().add(f"nimble-moe/{subject}", 1) == 1


_transports: WeakKeyDictionary[dist.ProcessGroup, Transport] = WeakKeyDictionary()
_channels: WeakKeyDictionary[dist.ProcessGroup, dict[Config, Channel]] = WeakKeyDictionary()


def transport_for(group: dist.ProcessGroup | None) -> Transport:
    if not dist.is_initialized():
        raise NimbleError("There is no process group. Call torch.distributed.init_process_group.")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise NimbleError(f"Rank {dist.get_rank()} is not in this group. Only members may use it.")
    if group not in _transports:
        _transports[group] = Transport(group)
    return _transports[group]


def forget(transport: Transport) -> None:
    """Drop what the group has learnt from its traffic. Call it on every rank."""
    _channels.pop(transport.group, None)


def channel_for(transport: Transport, config: Config | None) -> Channel:
    config = default_config() if config is None else config
    if not isinstance(config, Config):
        raise NimbleError(f"config is a {type(config).__name__}. Pass a nimble_moe.Config.")
    channels = _channels.setdefault(transport.group, {})
    if config not in channels:
        channels[config] = Channel(transport, config)
    return channels[config]


@contextmanager
def connecting(transport: Transport, config: Config | None, call: str) -> Iterator[dict[str, str]]:
    """Check a layer's arguments and add its facts inside. Then all ranks agree, or all raise."""
    agreement = Agreement(transport, call, transport.device_for())
    with agreement.checking() as facts:
        yield facts
        channel = channel_for(transport, config)
        facts |= channel.facts
    agreement.handshake()
    channel.settle()
