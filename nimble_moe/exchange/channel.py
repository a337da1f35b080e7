"""What a group keeps between calls: its topology, its planner, and whether it is worth planning."""

import hashlib
import logging
from collections import Counter
from dataclasses import asdict, replace
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nimble_kernels import Kernels, choose_kernels
from nimble_moe import __version__
from nimble_moe.config import Config, default_config
from nimble_moe.errors import NimbleError
from nimble_moe.exchange.transport import Transport
from nimble_moe.planning.pipeline import CPU_COSTS, GPU_COSTS
from nimble_moe.planning.scheduler import Scheduler, warm_up
from nimble_moe.topology import Topology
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
    """One group under one Config."""

    def __init__(self, transport: Transport, config: Config) -> None:
        self.transport, self.config = transport, config
        self.topology = self._load_topology()
        self.probe = Probe()
        self._schedulers: dict[str, Scheduler] = {}
        self._warned: set[str] = set()
        settings = asdict(config)
        del settings["topology"], settings["kernels"], settings["startup_seconds"]  # may differ
        digest = hashlib.sha256(repr(self.topology).encode()).hexdigest()[:6]
        known = digest if config.topology else "assumed"
        self.facts = {
            "nimble-moe's version": __version__,
            "the topology": f"({known}) {self.topology}",
            **{f"Config.{name}": repr(value) for name, value in settings.items()},
        }
        if not config.topology and transport.size > 1:
            self.warn_once(
                f"NIMBLE_TOPOLOGY is not set. Assuming {self.topology.nodes} node(s) of "
                f"{self.topology.gpus_per_node} ranks, and spreading nothing over other links."
            )
        warm_up()

    def scheduler(self, device: torch.device) -> Scheduler:
        if device.type not in self._schedulers:
            config = self.config if self.config.topology else replace(self.config, routes="direct")
            costs = CPU_COSTS if device.type == "cpu" else GPU_COSTS
            ranks = self.transport.global_ranks
            self._schedulers[device.type] = Scheduler(self.topology, ranks, config, costs)
        return self._schedulers[device.type]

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
        ranks = self.transport.global_ranks
        counts = Counter(map(self.topology.node_of, ranks))
        fewest, most = min(counts.values()), max(counts.values())
        each = str(most) if fewest == most else f"{fewest} to {most}"
        known = "topology" if self.config.topology else "assumed topology"
        return (
            f"{len(ranks)} ranks in an expert group, {each} on each of {len(counts)} node(s); "
            f"{known}: {self.topology}"
        )

    def _load_topology(self) -> Topology:
        ranks = dist.get_world_size()
        source = self.config.topology
        return Topology.load(source, ranks) if source else assumed_topology(ranks)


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
