"""One end of a cable, as the kernel's traffic control sees it: a rate, a rival, and losses."""

from contextlib import suppress

from pyroute2 import IPRoute, NetlinkError

MTU = 9000
_SHAPER, _LINK, _DATA = 0x10000, 0x10001, 0x10010
RIVAL = 0x10003  # the class of others' traffic, which is served first
_INGRESS = 0xFFFF0000
_SIGNAL = "0x0000/0xff80+2"  # an IP packet under 128 bytes
_IP = 0x0800
_LOSS_BITS = 10
_MOST_QUEUES = 16
SOURCE, DESTINATION = 15, 19  # where an IP header has each address's last byte


def shape(netlink: IPRoute, index: int, rate: float, peers: int = 1, by: int = DESTINATION) -> None:
    """Peers take turns, as a NIC's queue pairs do. They are told apart `by` one of the addresses.

    In one queue, shares would follow TCP's windows, and an all-to-all would leave links idle.
    """
    queues = min(1 << (peers - 1).bit_length(), _MOST_QUEUES)
    netlink.tc("add", "htb", index, _SHAPER, default=_DATA & 0xFFFF)
    set_rate(netlink, index, rate, "add-class")
    _add_queue(netlink, index, RIVAL, priority=0, packets=16)
    # TCP's acknowledgements and gloo's "ready to receive" skip the queue. Otherwise traffic in one
    # direction would stall behind that in the other. HTB lets pass what goes to its own handle.
    _filter(netlink, index, _SHAPER, 1, _SIGNAL)
    for queue in range(queues):
        _add_queue(netlink, index, _DATA + queue, priority=1, packets=100_000)  # drops nothing
        if queue:
            _filter(netlink, index, _SHAPER, 2, f"{queue:#x}/{queues - 1:#x}+{by}", _DATA + queue)


def set_rate(netlink: IPRoute, index: int, rate: float, command: str = "change-class") -> None:
    burst = int(MTU + rate * 0.002)  # two milliseconds ride out late timers
    whole = f"{round(rate * 8)}bit"
    limits = {"rate": whole, "ceil": whole, "burst": burst, "cburst": burst, "quantum": 65536}
    netlink.tc(command, "htb", index, _LINK, parent=_SHAPER, **limits)


def _add_queue(netlink: IPRoute, index: int, leaf: int, priority: int, packets: int) -> None:
    """It borrows all that it sends from the link, a packet at a turn."""
    limits = {"rate": "800bit", "burst": 1, "ceil": "16gbit", "cburst": 1 << 24, "quantum": MTU}
    netlink.tc("add-class", "htb", index, leaf, parent=_LINK, prio=priority, **limits)
    netlink.tc("add", "pfifo", index, (leaf & 0xFFFF) << 16, parent=leaf, limit=packets)


def set_loss(netlink: IPRoute, index: int, share: float) -> None:
    """Lose that share of the data packets that arrive. A sender would notice its own drops.

    Few kernels have netem, so packets are picked by the low bits of their IP id: one filter for
    each binary digit of the share. They are sent on to an interface that is down.
    """
    with suppress(NetlinkError):
        netlink.tc("del", "ingress", index, _INGRESS)
    if not share:
        return
    if not netlink.link_lookup(ifname="sink"):
        netlink.link("add", ifname="sink", kind="bridge")
    sink = netlink.link_lookup(ifname="sink")[0]
    lose = {"kind": "mirred", "direction": "egress", "action": "redirect", "ifindex": sink}
    netlink.tc("add", "ingress", index, _INGRESS)
    _filter(netlink, index, _INGRESS, 1, _SIGNAL)
    digits = min(max(round(share * 2**_LOSS_BITS), 1), 2**_LOSS_BITS - 1)
    for bit in range(_LOSS_BITS):
        if digits >> (_LOSS_BITS - 1 - bit) & 1:
            key = f"{(1 << bit) - 1:#06x}/{(2 << bit) - 1:#06x}+4"
            _filter(netlink, index, _INGRESS, 2 + bit, key, action=lose)


def _filter(
    netlink: IPRoute, index: int, parent: int, order: int, key: str, target: int = _SHAPER,
    **more: dict,
) -> None:  # fmt: skip
    match = {"prio": order, "protocol": _IP, "keys": [key]}
    netlink.tc("add-filter", "u32", index, parent=parent, target=target, **match, **more)
