"""Linux traffic control (tc) on one end of a cable: its rate, its queues and its packet loss.

What leaves an interface passes this tree of HTB classes:

    root                 lets small control packets through unshaped
      link               has the cable's rate
        background       another job's traffic, which is served first
        data, data, ...  one queue for each peer, served in turns

Peers take turns as a NIC's queue pairs do. In a single queue their shares would follow TCP's
windows, and an all-to-all would leave links idle. Throughout, `index` is the interface's number.
"""

from contextlib import suppress

from pyroute2 import IPRoute, NetlinkError

MTU = 9000
# Where an IP header has the last byte of each address.
SOURCE_OFFSET = 15
DESTINATION_OFFSET = 19

# tc handles. The upper 16 bits are the major number, and the lower 16 the minor.
_ROOT = 0x10000
_LINK_CLASS = 0x10001
BACKGROUND_CLASS = 0x10003
_FIRST_DATA_CLASS = 0x10010
_INGRESS = 0xFFFF0000

_CONTROL_PACKET_KEY = "0x0000/0xff80+2"  # a u32 key, value/mask+offset: IP packets under 128 bytes
_ETH_P_IP = 0x0800
_LOSS_BITS = 10  # a loss is rounded to this many binary digits
_MAX_DATA_QUEUES = 16


def add_shaper(
    netlink: IPRoute, index: int, rate: float, num_peers: int, address_offset: int
) -> None:
    """Limit an interface to `rate` bytes a second, with a queue for each peer.

    A packet's queue is picked by the low bits of the address at `address_offset` in its IP header.
    """
    num_queues = min(1 << (num_peers - 1).bit_length(), _MAX_DATA_QUEUES)
    netlink.tc("add", "htb", index, _ROOT, default=_FIRST_DATA_CLASS & 0xFFFF)
    set_rate(netlink, index, rate, "add-class")
    _add_queue(netlink, index, BACKGROUND_CLASS, priority=0, max_packets=16)
    # TCP's acknowledgements and gloo's "ready to receive" skip the queues. Otherwise traffic in one
    # direction would stall behind that in the other. HTB does not shape what goes to its root.
    _add_filter(netlink, index, _ROOT, 1, _CONTROL_PACKET_KEY)
    for queue in range(num_queues):
        data_class = _FIRST_DATA_CLASS + queue
        _add_queue(netlink, index, data_class, priority=1, max_packets=100_000)  # drops nothing
        if queue:  # the first is the default
            key = f"{queue:#x}/{num_queues - 1:#x}+{address_offset}"
            _add_filter(netlink, index, _ROOT, 2, key, target=data_class)


def set_rate(netlink: IPRoute, index: int, rate: float, command: str = "change-class") -> None:
    """Give the link's class a rate, in bytes a second."""
    burst = int(MTU + rate * 0.002)  # two milliseconds' worth makes up for late timers
    bits = f"{round(rate * 8)}bit"
    limits = {"rate": bits, "ceil": bits, "burst": burst, "cburst": burst, "quantum": 65536}
    netlink.tc(command, "htb", index, _LINK_CLASS, parent=_ROOT, **limits)


def set_loss(netlink: IPRoute, index: int, share: float) -> None:
    """Drop that fraction of the data packets as they arrive, since a sender notices its own drops.

    Few kernels have netem, so packets are picked by the low bits of their IP id, with one filter
    for each binary digit of the fraction. They are redirected to an interface that is down.
    """
    with suppress(NetlinkError):
        netlink.tc("del", "ingress", index, _INGRESS)
    if not share:
        return
    if not netlink.link_lookup(ifname="sink"):
        netlink.link("add", ifname="sink", kind="bridge")
    sink = netlink.link_lookup(ifname="sink")[0]
    drop = {"kind": "mirred", "direction": "egress", "action": "redirect", "ifindex": sink}
    netlink.tc("add", "ingress", index, _INGRESS)
    _add_filter(netlink, index, _INGRESS, 1, _CONTROL_PACKET_KEY)
    digits = min(max(round(share * 2**_LOSS_BITS), 1), 2**_LOSS_BITS - 1)
    for bit in range(_LOSS_BITS):
        if digits >> (_LOSS_BITS - 1 - bit) & 1:
            # Ids that end in a zero and then `bit` ones: one packet in 2 ** (bit + 1).
            key = f"{(1 << bit) - 1:#06x}/{(2 << bit) - 1:#06x}+4"
            _add_filter(netlink, index, _INGRESS, 2 + bit, key, action=drop)


def _add_queue(netlink: IPRoute, index: int, handle: int, priority: int, max_packets: int) -> None:
    """Add a leaf class that borrows all of its rate from the link, one packet at each turn."""
    limits = {"rate": "800bit", "burst": 1, "ceil": "16gbit", "cburst": 1 << 24, "quantum": MTU}
    netlink.tc("add-class", "htb", index, handle, parent=_LINK_CLASS, prio=priority, **limits)
    netlink.tc("add", "pfifo", index, (handle & 0xFFFF) << 16, parent=handle, limit=max_packets)


def _add_filter(
    netlink: IPRoute, index: int, parent: int, priority: int, key: str, **outcome: object
) -> None:
    """Add a u32 filter for IP packets. Its `outcome` may name a target class, or an action."""
    settings = {"prio": priority, "protocol": _ETH_P_IP, "keys": [key], "target": _ROOT, **outcome}
    netlink.tc("add-filter", "u32", index, parent=parent, **settings)
