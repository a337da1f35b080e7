"""What a group keeps between calls: its topology, its planner, and whether it is worth planning."""

import hashlib
import socket
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from nimble_kernels import Kernels, choose_kernels
from nimble_moe import __version__
from nimble_moe.config import SPREADING, Config, default_config
from nimble_moe.errors import NimbleError
from nimble_moe.group.accounts import Accounts, new_run_name
from nimble_moe.group.gather_backoff import GatherBackoff
from nimble_moe.group.local_monitor import LocalMonitor
from nimble_moe.group.log_once import LogOnce
from nimble_moe.group.metadata_exchange import MetadataExchange, gather_reports
from nimble_moe.group.route_tuner import RouteTuner
from nimble_moe.group.steering import CallTiming, LinkSteering
from nimble_moe.group.traffic_class import check_service_level, warn_if_ignored
from nimble_moe.health.controller import Member
from nimble_moe.planning.costs import CPU_COSTS, GPU_COSTS, Costs
from nimble_moe.planning.planner import Plan
from nimble_moe.planning.scheduler import (
    NOMINAL_LINKS,
    LinkConditions,
    RouteDecision,
    Scheduler,
    warm_up,
    window_size,
)
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.topology import Topology, discovery
from nimble_moe.topology.assumed import assumed_topology
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.windows import Window

_TRY_WINDOWS = "; to try NVLink windows, which are untested on GPUs, set NIMBLE_NVLINK=window"
_MAY_DIFFER = ("topology", "kernels", "startup_seconds", "counters", "direct_file", "stall_seconds")


class GroupContext:
    """One group under one Config. Building one is local; `initialize` is collective."""

    def __init__(self, transport: Transport, config: Config) -> None:
        self.transport, self.config = transport, config
        check_service_level(config.traffic_class)
        source, world = config.topology, dist.get_world_size()
        self.topology = Topology.load(source, world) if source else assumed_topology(world)
        self.ranks = transport.global_ranks  # the group's, in that topology
        self.origin = "topology" if source else "assumed topology"
        self.backoff = GatherBackoff()
        self.is_initialized = False
        self._schedulers: dict[tuple[str, bool], Scheduler] = {}
        self._token_planners: dict[str, TokenPlanner] = {}
        self.dispatch_contexts: dict[
            tuple[int, torch.device], Any
        ] = {}  # the Dispatchers keep these
        self.static_exchanges: dict[tuple, Any] = {}  # and the StaticDispatchers these
        self.window: Window | None = None  # on `device`
        self.has_tried_windows = False
        self.log_once = LogOnce(transport.rank == 0)
        self.steering: LinkSteering | None = None  # until it has settled
        transport.watchdog.patience = min(config.stall_seconds, transport.watchdog.timeout / 2)
        settings = {
            name: value for name, value in asdict(config).items() if name not in _MAY_DIFFER
        }
        settings["record"] = bool(config.record)
        digest = hashlib.sha256(repr(self.topology).encode()).hexdigest()[:6]
        self.facts = {
            "nimble-moe's version": __version__,
            "the topology": f"({digest}) {self.topology}" if source else "none named",
            **{f"Config.{name}": repr(value) for name, value in settings.items()},
        }
        self.accounts = Accounts(transport, config, str(zlib.crc32(repr(self.facts).encode())))
        measures = config.guard and not (config.rounds or config.observe) and transport.size > 1
        self.tuner = RouteTuner(measures, self.accounts.stats, self.log_once)
        warm_up()

    def __deepcopy__(self, memo: dict) -> "GroupContext":
        return self

    @property
    def knows_links(self) -> bool:
        return self.origin != "assumed topology"

    @property
    def device(self) -> torch.device:
        """This rank's GPU if the group uses NCCL, and otherwise the CPU."""
        if _is_nccl(self.transport):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def initialize(self) -> None:
        """Find the topology if none is named, and build its routes. First agree on `facts`."""
        if self.is_initialized:
            return
        if not self.config.topology and self.transport.size > 1:
            self._discover()
        one_way, _ = (self.scheduler(self.device, round_trip) for round_trip in (False, True))
        if self.transport.size > 1:
            self._start_monitoring(one_way)
            group, traffic_class = self.transport.group, self.config.traffic_class
            warn_if_ignored(group, traffic_class, self.topology, self.ranks, self.log_once)
        self.is_initialized = True

    def _start_monitoring(self, scheduler: Scheduler) -> None:
        transport, config, topology = self.transport, self.config, self.topology
        steered = self.knows_links and config.monitor and config.routes in SPREADING
        local_monitor = LocalMonitor(transport, config, scheduler.fabric if steered else None)
        self.steering = LinkSteering(
            transport, config, local_monitor, self.accounts.stats.health, self.tuner
        )
        if not (steered or config.record):
            return
        own = {
            "host": socket.gethostname(),
            "nic": local_monitor.nic,
            "run": new_run_name(transport),
        }
        reports = gather_reports(transport, own, transport.device_for())
        hosts = {
            topology.node_of(r): each["host"] for r, each in zip(self.ranks, reports, strict=True)
        }
        hosts |= enumerate(topology.hosts)
        if steered:
            members = [
                Member(rank, hosts[topology.node_of(place)], each["nic"])
                for rank, place, each in zip(
                    transport.global_ranks, self.ranks, reports, strict=True
                )
            ]
            self.steering.start_controller(scheduler.fabric, scheduler.costs, members)
        if config.record:
            names = tuple(hosts.get(node, f"node{node}") for node in range(topology.nodes))
            ours = replace(topology, hosts=names).of_ranks(self.ranks)
            self.steering.recorder = self.accounts.start_recording(reports[0]["run"], ours)

    def conditions(self, scheduler: Scheduler) -> LinkConditions:
        return self.steering.conditions(scheduler.fabric) if self.steering else NOMINAL_LINKS

    @property
    def timing(self) -> CallTiming | None:
        """The lap to end with this call's first exchange, if that is timed."""
        return self.steering.timing if self.steering else None

    def enter(
        self, decision: RouteDecision, stock: Callable[[], np.ndarray], row_bytes: int, passes: int,
        device: torch.device,
    ) -> None:  # fmt: skip
        """Put a call in the ledger. `stock` gives the stock path's bytes [s, d]."""

        def on_stock_path() -> tuple[Plan, float]:
            one_way = self.scheduler(device, round_trip=False)
            plan = one_way.planner.direct(stock(), rates=self.conditions(one_way).rates)
            counting = one_way.costs.gather_seconds * (passes > 1)
            return plan, counting + passes * (plan.seconds + one_way.costs.round_seconds)

        self.accounts.enter(decision, on_stock_path, row_bytes, passes)

    def _discover(self) -> None:
        uuid = self.transport.own_gpu()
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
            self.log_once.warn_once(
                f"The topology was not discovered: {error}. Assuming {self.topology.nodes} "
                f"node(s) of {gpus} ranks, and spreading nothing. Set NIMBLE_TOPOLOGY."
            )
            return
        self.ranks = list(range(self.transport.size))
        for note in self.topology.notes:
            self.log_once.warn_once(note)

    def scheduler(self, device: torch.device, round_trip: bool = True) -> Scheduler:
        key = device.type, round_trip and self.topology.network.pxn
        if key not in self._schedulers:
            topology = self.topology.for_round_trips() if key[1] else self.topology
            config = self.config if self.knows_links else replace(self.config, routes="direct")
            costs, rank = _costs(device), self.transport.rank
            self._schedulers[key] = Scheduler(topology, self.ranks, config, costs, rank)
        return self._schedulers[key]

    def token_planner(self, device: torch.device) -> TokenPlanner:
        if device.type not in self._token_planners:
            planner = TokenPlanner(
                self.topology, self.ranks, self.config, _costs(device), self.knows_links
            )
            if self.steering:
                planner.conditions = self.steering.conditions
            self._token_planners[device.type] = planner
        return self._token_planners[device.type]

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

    def describe(self, because: str = "") -> str:
        """The mode, the topology, and where the group lies in it."""
        counts = Counter(map(self.topology.node_of, self.ranks))
        fewest, most = min(counts.values()), max(counts.values())
        could_try = _is_nccl(self.transport) and most > 1 and self.config.mode == "dedup"
        could_try &= self.config.nvlink == "auto" and not window_size(self.config)
        hint = _TRY_WINDOWS * could_try
        if self.config.nvlink == "window":
            hint = "; NVLink windows" + " are for dedup mode only" * (self.config.mode == "exact")
        each = str(most) if fewest == most else f"{fewest} to {most}"
        return (
            f"{'only observing, for ' * self.config.observe}{self.config.mode} mode{because}; "
            f"{len(self.ranks)} ranks in an expert group, {each} on each of {len(counts)} node(s); "
            f"{self.origin}: {self.topology}{hint}"
        )


def _is_nccl(transport: Transport) -> bool:
    return transport.backends.get("cuda") == "nccl"


def _costs(device: torch.device) -> Costs:
    return CPU_COSTS if device.type == "cpu" else GPU_COSTS


_transports: WeakKeyDictionary[dist.ProcessGroup, Transport] = WeakKeyDictionary()
_contexts: WeakKeyDictionary[dist.ProcessGroup, dict[Config, GroupContext]] = WeakKeyDictionary()


def transport_for(group: dist.ProcessGroup | None) -> Transport:
    if not dist.is_initialized():
        raise NimbleError("There is no process group. Call torch.distributed.init_process_group.")
    group = dist.group.WORLD if group is None else group
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise NimbleError(f"Rank {dist.get_rank()} is not in this group. Only members may use it.")
    if group is None or not hasattr(group, "rank"):
        raise NimbleError(f"group is a {type(group).__name__}. Pass a ProcessGroup, or None.")
    if group not in _transports:
        _transports[group] = Transport(group)
    return _transports[group]


def forget(transport: Transport) -> None:
    """Drop what the group has learnt from its traffic. Call it on every rank."""
    for context in _contexts.pop(transport.given(), {}).values():
        context.backoff = GatherBackoff()


def context_for(transport: Transport, config: Config | None) -> GroupContext:
    config = default_config() if config is None else config
    if not isinstance(config, Config):
        raise NimbleError(f"config is a {type(config).__name__}. Pass a nimble_moe.Config.")
    contexts = _contexts.setdefault(transport.given(), {})
    if config not in contexts:
        contexts[config] = GroupContext(transport, config)
    return contexts[config]


@contextmanager
def joining_group(
    transport: Transport, config: Config | None, call: str
) -> Iterator[dict[str, str]]:
    """Check a layer's arguments and add its facts inside. Then all ranks agree, or all raise."""
    metadata = MetadataExchange(transport, call, transport.device_for())
    with metadata.checking() as facts:
        yield facts
        context = context_for(transport, config)
        facts |= context.facts
    metadata.handshake()
    context.initialize()
