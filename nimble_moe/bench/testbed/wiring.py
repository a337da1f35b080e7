"""Builds a topology out of virtual links.

Each rank has a network namespace, and one more namespace, the *hub*, holds all bridges. A mesh
NVLink is a veth pair between two ranks. An NVSwitch is a bridge, and so is each network switch,
with a veth pair for each port or NIC. Both ends of each pair are shaped, so a cable is full duplex.
GPUs that share a NIC meet on a small bridge in front of it. Addresses come from 198.18.0.0/15, the
range that is reserved for benchmarks, and no route leads out.
"""

from contextlib import suppress
from itertools import combinations, permutations
from pathlib import Path
from typing import NamedTuple

from pyroute2 import IPRoute

from nimble_moe.bench.testbed.namespaces import in_network, new_network
from nimble_moe.bench.testbed.shaping import DESTINATION_OFFSET, MTU, SOURCE_OFFSET, add_shaper
from nimble_moe.topology import Link, Topology

NIC_INTERFACE = "nic"  # its name in every rank's namespace
_IPV4_SYSCTLS = {
    "tcp_slow_start_after_idle": "0",
    "tcp_congestion_control": "reno",  # no pacing and no probing: the shaper alone sets the rate
    # For PXN, where a local peer forwards packets, and the answers come back on another path.
    "ip_forward": "1",
    "conf/all/rp_filter": "0",
    "conf/default/rp_filter": "0",
}


class CableEnd(NamedTuple):
    """One interface of a veth pair."""

    namespace: int  # the file descriptor of its network namespace
    name: str
    ifindex: int  # its number in that namespace


class Cable(NamedTuple):
    """A shaped veth pair."""

    rate: float  # bytes a second in each direction, without a fault
    ends: tuple[CableEnd, CableEnd]


def build_links(topology: Topology) -> tuple[list[int], dict[str, Cable]]:
    """Build the links, and return each rank's network namespace and the shaped cables by name."""
    wiring = _Wiring(topology)
    for host in (wiring.hub, *wiring.ranks):
        host.netlink.close()
    return [host.namespace for host in wiring.ranks], wiring.cables


def rank_address(rank: int) -> str:
    """Return a rank's IPv4 address."""
    return f"198.18.{rank // 250}.{rank % 250 + 1}"


def nic_bytes_sent() -> int:
    """Read the kernel's counter of this rank's NIC. Call it on a rank of the shaped testbed.

    Returns:
        The bytes that have left through the NIC since the start, with their packets' headers.
    """
    lines = Path("/proc/net/dev").read_text().splitlines()
    interfaces = (line.replace(":", " ").split() for line in lines)
    return next(int(fields[9]) for fields in interfaces if fields[0] == NIC_INTERFACE)


class _Host:
    """A new network namespace, and the netlink socket that configures it."""

    def __init__(self) -> None:
        self.namespace = new_network()
        with in_network(self.namespace):
            self.netlink = IPRoute()
            # This brings up lo. As the first request, it also opens the socket in this namespace.
            self.netlink.link("set", index=1, state="up")
            for name, value in _IPV4_SYSCTLS.items():
                with suppress(OSError):  # they only tune
                    Path("/proc/sys/net/ipv4", name).write_text(value)
            with suppress(OSError):
                Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")

    def ifindex(self, name: str) -> int:
        """Return the number of the interface with that name."""
        return self.netlink.link("get", ifname=name)[0]["index"]

    def add_bridge(self, name: str) -> int:
        """Create a bridge, and return its number."""
        self.netlink.link("add", ifname=name, kind="bridge", state="up")
        return self.ifindex(name)


class _Port(NamedTuple):
    """Where one end of a new cable goes."""

    host: _Host
    name: str  # for the new interface
    bridge: int = 0  # the number of the bridge that it joins, or 0 for none

    def bring_up(self, link: Link | None, num_peers: int, address_offset: int) -> CableEnd:
        """Configure the interface, and shape it to the link's rate if there is a link."""
        netlink = self.host.netlink
        ifindex = self.host.ifindex(self.name)
        # One packet at a time: bursts of 64 kB collide at the receivers' NICs and leave gaps.
        netlink.link("set", index=ifindex, state="up", mtu=MTU, gso_max_segs=1, master=self.bridge)
        if link:
            add_shaper(netlink, ifindex, link.rate, num_peers, address_offset)
        return CableEnd(self.host.namespace, self.name, ifindex)


class _Wiring:
    """Builds all namespaces, bridges, cables and routes of a topology when it is constructed."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.hub = _Host()
        self.ranks = [_Host() for _ in range(topology.ranks)]
        self.cables: dict[str, Cable] = {}
        self._nvlink_to: dict[tuple[int, int], int] = {}  # (rank, local peer): the rank's interface
        leaf_of_rank = self._wire_switches()
        for node in range(topology.nodes):
            self._wire_nics(topology.ranks_on(node), leaf_of_rank)
            self._wire_nvlinks(topology.ranks_on(node))
        if topology.network.pxn:
            self._add_pxn_routes()

    def _wire_switches(self) -> list[int]:
        """Build the network's switches, and return the bridge that each rank's NIC plugs into."""
        topology, hub = self.topology, self.hub
        kind = topology.network.kind
        name_of = topology.rail_of if kind == "rail" else topology.leaf_of
        names = [str(name_of(rank)) for rank in range(topology.ranks)]
        leaves = {name: hub.add_bridge(f"leaf{i}") for i, name in enumerate(dict.fromkeys(names))}
        if kind == "dragonfly":
            for i, (a, b) in enumerate(combinations(leaves, 2)):
                ports = _Port(hub, f"global{i}a", leaves[a]), _Port(hub, f"global{i}b", leaves[b])
                for ifindex in self._connect(topology.between(a, b)[0], *ports):
                    # What came over one global link takes no second one, so there are no loops.
                    hub.netlink.brport("set", index=ifindex, isolated=1)
        elif kind != "rail" and len(leaves) > 1:
            spine = hub.add_bridge("spine")
            for i, (name, leaf) in enumerate(leaves.items()):
                ports = _Port(hub, f"up{i}", leaf), _Port(hub, f"down{i}", spine)
                self._connect(topology.uplink(name, "up"), *ports)
        return [leaves[name] for name in names]

    def _wire_nics(self, node_ranks: list[int], leaf_of_rank: list[int]) -> None:
        topology, hub = self.topology, self.hub
        for rail in sorted({topology.rail_of(rank) for rank in node_ranks}):
            sharing = [rank for rank in node_ranks if topology.rail_of(rank) == rail]
            link = topology.nic(sharing[0], "out") if topology.nodes > 1 else None
            bridge = leaf = leaf_of_rank[sharing[0]]
            if len(sharing) > 1:
                # The shared cable to the leaf has the NIC's rate, and the ranks' cables have none.
                name = f"rail{sharing[0]}"
                bridge = hub.add_bridge(name)
                ports = _Port(hub, f"{name}.out", bridge), _Port(hub, f"{name}.in", leaf)
                self._connect(link, *ports)
                link = None
            for rank in sharing:
                host = self.ranks[rank]
                ports = _Port(host, NIC_INTERFACE), _Port(hub, f"nic{rank}", bridge)
                nic, _ = self._connect(link, *ports)
                host.netlink.addr("add", index=nic, address=rank_address(rank), prefixlen=16)

    def _wire_nvlinks(self, node_ranks: list[int]) -> None:
        topology, nvlink_to = self.topology, self._nvlink_to
        if topology.nvlink_kind == "mesh":
            for a, b in combinations(node_ranks, 2):
                ports = _Port(self.ranks[a], f"nvlink{b}"), _Port(self.ranks[b], f"nvlink{a}")
                nvlink_to[a, b], nvlink_to[b, a] = self._connect(topology.links(a, b)[0], *ports)
        elif len(node_ranks) > 1:
            switch = self.hub.add_bridge(f"switch{node_ranks[0]}")
            for rank in node_ranks:
                peers = [peer for peer in node_ranks if peer != rank]
                ports = _Port(self.ranks[rank], "nvlink"), _Port(self.hub, f"port{rank}", switch)
                ifindex, _ = self._connect(topology.links(rank, peers[0])[0], *ports)
                nvlink_to |= {(rank, peer): ifindex for peer in peers}
        for rank, peer in permutations(node_ranks, 2):
            self._add_route(rank, peer, oif=nvlink_to[rank, peer], scope="link")

    def _add_pxn_routes(self) -> None:
        """Send to another rail through the local peer on that rail, as NCCL's PXN would."""
        topology = self.topology
        for rank, peer in permutations(range(topology.ranks), 2):
            node_ranks = topology.ranks_on(topology.node_of(rank))
            proxy = topology.proxy(rank, topology.rail_of(peer), node_ranks)
            if peer not in node_ranks and proxy != rank:
                interface = self._nvlink_to[rank, proxy]
                self._add_route(rank, peer, oif=interface, gateway=rank_address(proxy))

    def _add_route(self, rank: int, peer: int, **next_hop: object) -> None:
        self.ranks[rank].netlink.route(
            "add", dst=f"{rank_address(peer)}/32", prefsrc=rank_address(rank), **next_hop
        )

    def _connect(self, link: Link | None, near: _Port, far: _Port) -> tuple[int, int]:
        """Join two ports by a veth pair, and return the numbers of its two interfaces.

        `near` is the end nearer to the ranks. Without a `link`, the pair has no limit on its rate.
        """
        peer = {"ifname": far.name, "net_ns_fd": far.host.namespace}
        near.host.netlink.link("add", ifname=near.name, kind="veth", peer=peer)
        num_peers = self.topology.ranks if far.host is self.hub else 1
        ends = (
            near.bring_up(link, num_peers, DESTINATION_OFFSET),
            far.bring_up(link, num_peers, SOURCE_OFFSET),
        )
        if link:
            self.cables[link.cable] = Cable(link.rate, ends)
        return ends[0].ifindex, ends[1].ifindex
