"""A topology as virtual links. Bridges live in the current namespace, and each rank has its own.

A mesh NVLink is a veth pair between two ranks. An NVSwitch is a bridge, and so is each network
switch, with a veth pair for each port or NIC. Both ends of each pair are shaped, so a link is full
duplex. GPUs that share a NIC meet on a small bridge in front of it. Addresses come from
198.18.0.0/15, the range for benchmarks, and no route leads out.
"""

from contextlib import suppress
from itertools import combinations, permutations
from pathlib import Path
from typing import NamedTuple

from pyroute2 import IPRoute

from nimble_moe.bench.testbed.namespaces import inside, new_network
from nimble_moe.bench.testbed.shaping import DESTINATION, MTU, SOURCE, shape
from nimble_moe.topology import Link, Topology

NIC = "nic"
_SETTINGS = {
    "tcp_slow_start_after_idle": "0",
    "tcp_congestion_control": "reno",  # no pacing and no probing: the shaper alone sets the rate
    "ip_forward": "1",  # for PXN, whose answers come back another way
    "conf/all/rp_filter": "0",
    "conf/default/rp_filter": "0",
}


class End(NamedTuple):
    network: int
    name: str
    index: int  # type: ignore[assignment]


class Cable(NamedTuple):
    rate: float
    ends: tuple[End, End]


def address(rank: int) -> str:
    return f"198.18.{rank // 250}.{rank % 250 + 1}"


def nic_bytes_sent() -> int:
    """On a rank: what the kernel has counted leaving through its NIC, headers included."""
    lines = (
        line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()
    )
    return next(int(fields[9]) for fields in lines if fields[0] == NIC)


class _Host:
    """One network namespace, and the netlink socket that configures it."""

    def __init__(self, network: int) -> None:
        self.network = network
        with inside(network):
            self.netlink = IPRoute()
            self.netlink.link("set", index=1, state="up")  # lo; this also opens the socket here
            for name, value in _SETTINGS.items():
                with suppress(OSError):  # tuning only
                    Path("/proc/sys/net/ipv4", name).write_text(value)
            with suppress(OSError):
                Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")

    def index(self, name: str) -> int:
        return self.netlink.link("get", ifname=name)[0]["index"]

    def bridge(self, name: str) -> int:
        self.netlink.link("add", ifname=name, kind="bridge", state="up")
        return self.index(name)

    def raise_end(
        self, name: str, rate: float | None, bridge: int | None, peers: int, by: int
    ) -> End:
        index = self.index(name)
        # One packet at a time: bursts of 64 kB collide at the receivers' NICs and leave gaps.
        settings = {"mtu": MTU, "gso_max_segs": 1, "master": bridge or 0}
        self.netlink.link("set", index=index, state="up", **settings)
        if rate is not None:
            shape(self.netlink, index, rate, peers, by)
        return End(self.network, name, index)


class _Wiring:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.hub = _Host(new_network())
        self.ranks = [_Host(new_network()) for _ in range(topology.ranks)]
        self._nvlink_to: dict[tuple[int, int], int] = {}  # a rank's interface towards another
        self.cables: dict[str, Cable] = {}
        switches = self._wire_switches()
        for node in range(topology.nodes):
            self._wire_nics(topology.ranks_on(node), switches)
            self._wire_nvlinks(topology.ranks_on(node))
        if topology.network.pxn:
            self._route_through_proxies()

    def _wire_switches(self) -> list[int]:
        """Returns the bridge that each rank's NIC plugs into."""
        topology, hub, kind = self.topology, self.hub, self.topology.network.kind
        name_of = topology.rail_of if kind == "rail" else topology.leaf_of
        names = [str(name_of(rank)) for rank in range(topology.ranks)]
        leaves = {name: hub.bridge(f"leaf{i}") for i, name in enumerate(dict.fromkeys(names))}
        if kind == "dragonfly":
            for i, (a, b) in enumerate(combinations(leaves, 2)):
                link, ends = topology.between(a, b)[0], (hub, f"global{i}a", hub, f"global{i}b")
                for end in self._cable(link, *ends, leaves[a], leaves[b]):
                    # What came over one global link takes no second, so there are no loops.
                    hub.netlink.brport("set", index=end, isolated=1)
        elif kind != "rail" and len(leaves) > 1:
            spine = hub.bridge("spine")
            for i, (name, leaf) in enumerate(leaves.items()):
                link = topology.uplink(name, "up")
                self._cable(link, hub, f"up{i}", hub, f"down{i}", leaf, spine)
        return [leaves[name] for name in names]

    def _wire_nics(self, members: list[int], switches: list[int]) -> None:
        topology, hub = self.topology, self.hub
        for rail in sorted({topology.rail_of(rank) for rank in members}):
            sharing = [rank for rank in members if topology.rail_of(rank) == rail]
            link = topology.nic(sharing[0], "out") if topology.nodes > 1 else None
            uplink = switch = switches[sharing[0]]
            if len(sharing) > 1:
                name = f"rail{sharing[0]}"
                uplink = hub.bridge(name)
                self._cable(link, hub, f"{name}.out", hub, f"{name}.in", uplink, switch)
                link = None
            for rank in sharing:
                nic, _ = self._cable(link, self.ranks[rank], NIC, hub, f"nic{rank}", None, uplink)
                self.ranks[rank].netlink.addr("add", index=nic, address=address(rank), prefixlen=16)

    def _wire_nvlinks(self, members: list[int]) -> None:
        topology, ranks, towards = self.topology, self.ranks, self._nvlink_to
        if topology.nvlink_kind == "mesh":
            for a, b in combinations(members, 2):
                link, ends = (
                    topology.links(a, b)[0],
                    (ranks[a], f"nvlink{b}", ranks[b], f"nvlink{a}"),
                )
                towards[a, b], towards[b, a] = self._cable(link, *ends, None, None)
        elif len(members) > 1:
            switch = self.hub.bridge(f"switch{members[0]}")
            for rank in members:
                peers = [peer for peer in members if peer != rank]
                ends = ranks[rank], "nvlink", self.hub, f"port{rank}"
                port, _ = self._cable(topology.links(rank, peers[0])[0], *ends, None, switch)
                towards |= {(rank, peer): port for peer in peers}
        for rank, peer in permutations(members, 2):
            self._route(rank, peer, oif=towards[rank, peer], scope="link")

    def _route_through_proxies(self) -> None:
        """The kernel forwards a send to another rail, as NCCL's PXN would."""
        topology = self.topology
        for rank, peer in permutations(range(topology.ranks), 2):
            neighbours = topology.ranks_on(topology.node_of(rank))
            proxy = topology.proxy(rank, topology.rail_of(peer), neighbours)
            if peer not in neighbours and proxy != rank:
                self._route(rank, peer, oif=self._nvlink_to[rank, proxy], gateway=address(proxy))

    def _route(self, rank: int, peer: int, **how: object) -> None:
        self.ranks[rank].netlink.route(
            "add", dst=f"{address(peer)}/32", prefsrc=address(rank), **how
        )

    def _cable(
        self, link: Link | None, a: _Host, a_name: str, b: _Host, b_name: str, *bridges: int | None
    ) -> tuple[int, int]:
        """Join two hosts, at the link's rate or with none. Returns the interfaces' numbers.

        `a` is the end nearer to the ranks.
        """
        peer, rate = {"ifname": b_name, "net_ns_fd": b.network}, link.rate if link else None
        a.netlink.link("add", ifname=a_name, kind="veth", peer=peer)
        peers = self.topology.ranks if b is self.hub else 1
        ends = (
            a.raise_end(a_name, rate, bridges[0], peers, DESTINATION),
            b.raise_end(b_name, rate, bridges[1], peers, SOURCE),
        )
        if link:
            self.cables[link.cable] = Cable(link.rate, ends)
        return ends[0].index, ends[1].index


def wire(topology: Topology) -> tuple[list[int], dict[str, Cable]]:
    """Build the links. Returns each rank's network namespace, and the shaped cables by name."""
    wiring = _Wiring(topology)
    for host in (wiring.hub, *wiring.ranks):
        host.netlink.close()
    return [host.network for host in wiring.ranks], wiring.cables
