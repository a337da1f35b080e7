"""The state that a process group keeps between calls, under one Config.

A context is set up in two steps. Building it is local, so that a bad setting on one rank can still
be reported on all. `initialize` is collective, and runs once the ranks have agreed on the settings.
"""

import hashlib
import socket
import zlib
from collections import Counter
from dataclasses import asdict, replace
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from nimble_kernels import Kernels, choose_kernels
from nimble_moe import __version__
from nimble_moe.config import SPREADING_ROUTES, Config
from nimble_moe.errors import NimbleError
from nimble_moe.group.gather_backoff import GatherBackoff
from nimble_moe.group.local_monitor import LocalMonitor
from nimble_moe.group.log_once import LogOnce
from nimble_moe.group.measurement import GainMeasurement
from nimble_moe.group.metadata_exchange import MetadataExchange, check_same_call
from nimble_moe.group.recording import GroupRecording, new_run_name
from nimble_moe.group.reports import gather_reports
from nimble_moe.group.route_tuner import RouteTuner
from nimble_moe.group.steering import CallTiming, LinkSteering
from nimble_moe.group.traffic_class import check_service_level, warn_if_ignored
from nimble_moe.group.verdict import Verdict, describe_group
from nimble_moe.health.controller import RankInfo
from nimble_moe.planning.costs import CPU_COSTS, GPU_COSTS, Costs
from nimble_moe.planning.scheduler import (
    NOMINAL_LINKS,
    LinkConditions,
    Scheduler,
    window_size,
)
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.telemetry.group_stats import GroupStats
from nimble_moe.telemetry.process_metrics import register_group_stats
from nimble_moe.telemetry.publisher import start_publisher
from nimble_moe.topology import Topology, discovery
from nimble_moe.topology.assumed import assumed_topology
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.windows import Window

# Where the topology came from, as log lines say it.
_NAMED, _DISCOVERED, _ASSUMED = "topology", "discovered topology", "assumed topology"

# Fields of Config on which ranks may differ. The topology is compared by content, not by its path.
_LOCAL_SETTINGS = (
    "topology",
    "kernels",
    "startup_seconds",
    "counters",
    "direct_file",
    "stall_seconds",
)


class GroupContext:
    """One group under one Config. Get it from `context_for`, so that all layers share it.

    Args:
        transport: The group.
        config: The settings.

    Attributes:
        topology: The topology that `config` names, or else a discovered or an assumed one.
        ranks: The positions of the group's ranks in `topology`.
        topology_origin: Where `topology` came from, as a log line says it.
        facts: The settings on which all ranks must agree, as text by name.
        is_initialized: Whether `initialize` has run.
        dense_pair_threshold: Half of the ordered pairs of ranks. A one-hop exchange in which fewer
            pairs have rows is sent point to point. With more, it is one all-to-all.
        stats: What the metrics report for this group.
        recording: The recording of the group's routing. It is active only with `Config.record`.
        log_once: Logs the group's warnings.
        tuner: Chooses routes by measurement.
        backoff: Decides which of the drop-in's calls gather counts.
        steering: Times exchanges and follows the links' health. It is None before `initialize`,
            and in a group of one rank.
        dispatch_contexts: The state that Dispatchers share, by their experts and device.
        borrowed_weights: Those of the layers since the last dispatch, which the next one frees.
        static_exchanges: The state that StaticDispatchers share, by their shape.
        window: This rank's window on `device`, if a Dispatcher has opened one.
        has_tried_windows: Whether a Dispatcher has already tried to open that window.

    Raises:
        NimbleError: On this rank only, if the topology or the traffic class is invalid.
    """

    def __init__(self, transport: Transport, config: Config) -> None:
        check_service_level(config.traffic_class)
        self.transport = transport
        self.config = config
        if config.topology:
            self.topology = Topology.load(config.topology, dist.get_world_size())
            self.topology_origin = _NAMED
        else:
            self.topology = assumed_topology(dist.get_world_size())
            self.topology_origin = _ASSUMED
        self.ranks = transport.global_ranks
        self.facts = _shared_facts(config, self.topology)
        self.is_initialized = False
        self.dense_pair_threshold = transport.size * (transport.size - 1) // 2
        transport.watchdog.warn_after_seconds = min(
            config.stall_seconds, transport.watchdog.timeout / 2
        )

        self.stats = self._start_stats()
        self.recording = GroupRecording(transport, config, self.stats.health)
        self.log_once = LogOnce(is_logging_rank=transport.rank == 0)
        runs_trials = config.guard and not (config.rounds or config.observe) and transport.size > 1
        self.tuner = RouteTuner(runs_trials, self.stats, self.log_once)
        self.backoff = GatherBackoff()
        self.steering: LinkSteering | None = None
        self._schedulers: dict[tuple[str, bool], Scheduler] = {}
        self._token_planners: dict[str, TokenPlanner] = {}
        self._verdicts: dict[str, Verdict] = {}
        self._measurements: dict[str, GainMeasurement] = {}

        # dispatch/ fills these in. Its types cannot be named here, since it imports this folder.
        self.dispatch_contexts: dict[tuple, Any] = {}
        self.borrowed_weights: WeakSet[Any] = WeakSet()
        self.static_exchanges: dict[tuple, Any] = {}
        self.window: Window | None = None
        self.has_tried_windows = False

    def __deepcopy__(self, memo: dict) -> "GroupContext":
        return self

    @property
    def knows_links(self) -> bool:
        """Whether the topology was named or discovered. On an assumed one, nothing is spread."""
        return self.topology_origin != _ASSUMED

    @property
    def device(self) -> torch.device:
        """This rank's GPU if the group uses NCCL, and otherwise the CPU."""
        if _is_nccl(self.transport):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    @property
    def timing(self) -> CallTiming | None:
        """The timing that the current call's first exchange must end, or None if it is untimed."""
        return self.steering.timing if self.steering else None

    def initialize(self) -> None:
        """Discover the topology if none is named, build the schedulers, and start monitoring.

        The first call is collective, and the ranks must have agreed on `facts` before it. Later
        calls do nothing.
        """
        if self.is_initialized:
            return
        if not self.config.topology and self.transport.size > 1:
            self._discover_topology()
        one_way = self.scheduler(self.device, round_trip=False)
        self.scheduler(self.device, round_trip=True)  # built now, so that no step waits for it
        if self.transport.size > 1:
            self._start_monitoring(one_way)
            group, traffic_class = self.transport.group, self.config.traffic_class
            warn_if_ignored(group, traffic_class, self.topology, self.ranks, self.log_once)
        self.is_initialized = True

    def dispatch_metadata(
        self, device: torch.device, steering: LinkSteering | None
    ) -> MetadataExchange:
        """Begin the count gather of a dispatch. It is collective if `Config.debug` is set.

        A dispatch's gather has a different length from that of other calls, so it cannot notice a
        rank that is making another call. With `debug`, a handshake checks for that first.

        Args:
            device: Where the gather's tensors will be.
            steering: `self.steering`, or None to leave the dispatch untimed.

        Returns:
            The metadata exchange, to which the caller adds its facts before it gathers.

        Raises:
            NimbleError: On every rank, if that check finds a rank in another call.
        """
        if self.config.debug:
            check_same_call(self.transport, "a dispatch", device)
        return MetadataExchange(self.transport, "a dispatch", device, steering)

    def scheduler(self, device: torch.device, round_trip: bool = True) -> Scheduler:
        """Return the scheduler for all-to-alls of plain bytes.

        Args:
            device: Where the tensors are. Its type selects the cost model.
            round_trip: Whether schedules will also run transposed, as in a backward pass. That
                matters only under NCCL's PXN, where the two directions take different links.
        """
        plans_both_directions = round_trip and self.topology.network.pxn
        key = device.type, plans_both_directions
        if key not in self._schedulers:
            topology = self.topology.for_round_trips() if plans_both_directions else self.topology
            config = self.config if self.knows_links else replace(self.config, routes="direct")
            self._schedulers[key] = Scheduler(
                topology, self.ranks, config, _costs_for(device), self.transport.rank
            )
        return self._schedulers[key]

    def token_planner(self, device: torch.device) -> TokenPlanner:
        """Return the planner for dispatches of tokens that are on `device`."""
        if device.type not in self._token_planners:
            planner = TokenPlanner(
                self.topology, self.ranks, self.config, _costs_for(device), self.knows_links
            )
            if self.steering:
                planner.conditions = self.steering.conditions
            self._token_planners[device.type] = planner
        return self._token_planners[device.type]

    def conditions(self, scheduler: Scheduler) -> LinkConditions:
        """Return the current rates of the scheduler's links, and whether routes must be direct."""
        return self.steering.conditions(scheduler.fabric) if self.steering else NOMINAL_LINKS

    def kernels(self, device: torch.device) -> Kernels:
        """Return the kernels that `Config.kernels` selects for tensors on `device`.

        Raises:
            NimbleError: If the group has no backend for the device, or the kernels cannot run.
        """
        if device.type not in self.transport.backends:
            raise NimbleError(
                f"The group cannot carry {device.type} tensors. "
                f"Move them to {' or '.join(self.transport.backends)}."
            )
        try:
            return choose_kernels(self.config.kernels, device)
        except RuntimeError as error:
            raise NimbleError(str(error)) from error

    def verdict(self, kind: str) -> Verdict:
        """Return the verdict on one kind of observed call, to which the caller must add its call.

        Args:
            kind: As for a Verdict.
        """
        if kind not in self._verdicts:
            topology = self.topology.of_ranks(self.ranks)
            self._verdicts[kind] = Verdict(
                kind, topology, self.config, self.knows_links, self.log_once
            )
        return self._verdicts[kind]

    def measurement(self, kind: str) -> GainMeasurement:
        """Return the measurement of one kind of call, for `Config.measure`.

        Args:
            kind: One call as the summary says it, such as "an all-to-all".
        """
        if kind not in self._measurements:
            subject = f"{kind} {describe_group(self.topology.of_ranks(self.ranks))}"
            self._measurements[kind] = GainMeasurement(
                subject, self.transport, self.stats, self.log_once
            )
        return self._measurements[kind]

    def describe(self, mode_note: str = "") -> str:
        """Return the line that frameworks print at startup: the mode, the group and the topology.

        Args:
            mode_note: Text to put after the mode, such as the reason why it is not dedup.
        """
        ranks_on_node = Counter(map(self.topology.node_of, self.ranks))
        fewest, most = min(ranks_on_node.values()), max(ranks_on_node.values())
        per_node = str(most) if fewest == most else f"{fewest} to {most}"
        observing = "only observing, for " if self.config.observe else ""
        if spare := self.config.spare_experts:
            mode_note += f", lending experts to {spare} spare slot(s) on each rank"
        return (
            f"{observing}{self.config.mode} mode{mode_note}; {len(self.ranks)} ranks in an expert "
            f"group, {per_node} on each of {len(ranks_on_node)} node(s); "
            f"{self.topology_origin}: {self.topology}{self._window_hint(has_local_peers=most > 1)}"
        )

    def _window_hint(self, has_local_peers: bool) -> str:
        """Return what the startup line says about NVLink windows, which may be nothing."""
        config = self.config
        if config.nvlink == "window" and config.mode == "exact":
            return "; NVLink windows are for dedup mode only"
        if config.nvlink == "window":
            return "; NVLink windows"
        could_help = _is_nccl(self.transport) and has_local_peers and config.mode == "dedup"
        if could_help and config.nvlink == "auto" and not window_size(config):
            return "; to try NVLink windows, which are untested on GPUs, set NIMBLE_NVLINK=window"
        return ""

    def _start_stats(self) -> GroupStats:
        """Build the group stats, and make them a part of the metrics."""
        transport = self.transport
        is_logging_rank = transport.rank == 0
        stats = GroupStats(transport.global_ranks, is_logging_rank, self.config.observe)
        settings_checksum = zlib.crc32(repr(self.facts).encode())
        name = f"{transport.global_ranks[0]}/{transport.group.group_name}/{settings_checksum}"
        register_group_stats(name, stats)
        if is_logging_rank:
            start_publisher()
        return stats

    def _discover_topology(self) -> None:
        """Assemble the topology from what each rank sees, or else assume one. Collective."""
        uuid = self.transport.own_gpu_uuid()
        report: discovery.Report = (
            {"failure": "the group does not use NCCL"} if uuid is None else discovery.report(uuid)
        )
        # Launchers may tell each rank a different node size, so the first rank's value is used.
        report["gpus_per_node"] = self.topology.gpus_per_node
        reports = gather_reports(self.transport, report, self.transport.device_for())
        try:
            self.topology = discovery.assemble(reports)
        except NimbleError as error:
            gpus_per_node = reports[0].get("gpus_per_node", 1)
            self.topology = assumed_topology(dist.get_world_size(), gpus_per_node)
            self.log_once.warn_once(
                f"The topology was not discovered: {error}. Assuming {self.topology.nodes} "
                f"node(s) of {gpus_per_node} ranks, and spreading nothing. Set NIMBLE_TOPOLOGY."
            )
            return
        self.topology_origin = _DISCOVERED
        self.ranks = list(range(self.transport.size))  # a discovered topology has only the group
        for note in self.topology.notes:
            self.log_once.warn_once(note)

    def _start_monitoring(self, scheduler: Scheduler) -> None:
        """Start steering, and the link health controller and recording if wanted. Collective."""
        transport, config, topology = self.transport, self.config, self.topology
        watches_links = self.knows_links and config.monitor and config.routes in SPREADING_ROUTES
        monitor = LocalMonitor(transport, config, scheduler.fabric if watches_links else None)
        self.steering = LinkSteering(transport, config, monitor, self.stats.health, self.tuner)
        if not (watches_links or config.record):
            return

        report = {"host": socket.gethostname(), "nic": monitor.nic, "run": new_run_name(transport)}
        reports = gather_reports(transport, report, transport.device_for())
        nodes = [topology.node_of(rank) for rank in self.ranks]
        host_of = {node: report["host"] for node, report in zip(nodes, reports, strict=True)}
        host_of |= enumerate(topology.hosts)  # the topology's names take precedence
        if watches_links:
            members = [
                RankInfo(rank, host_of[node], report["nic"])
                for rank, node, report in zip(transport.global_ranks, nodes, reports, strict=True)
            ]
            self.steering.start_controller(scheduler.fabric, scheduler.costs, members)
        if config.record:
            hosts = tuple(host_of.get(node, f"node{node}") for node in range(topology.nodes))
            group_topology = replace(topology, hosts=hosts).of_ranks(self.ranks)
            self.steering.recorder = self.recording.start(reports[0]["run"], group_topology)


def _shared_facts(config: Config, topology: Topology) -> dict[str, str]:
    """Return the settings on which all ranks must agree, under the names that errors give them."""
    settings = {
        name: value for name, value in asdict(config).items() if name not in _LOCAL_SETTINGS
    }
    settings["record"] = bool(config.record)  # all ranks record or none, but folders may differ
    digest = hashlib.sha256(repr(topology).encode()).hexdigest()[:6]
    return {
        "nimble-moe's version": __version__,
        "the topology": f"({digest}) {topology}" if config.topology else "none named",
        **{f"Config.{name}": repr(value) for name, value in settings.items()},
    }


def _is_nccl(transport: Transport) -> bool:
    return transport.backends.get("cuda") == "nccl"


def _costs_for(device: torch.device) -> Costs:
    return CPU_COSTS if device.type == "cpu" else GPU_COSTS
