"""One end of a cable, as the kernel's traffic control sees it: a rate, a rival, and losses."""

from contextlib import suppress

from pyroute2 import IPRoute, NetlinkError

MTU = 9000
_SHAPER, _LINK, _DATA = 0x10000, 0x10001, 0x10002
RIVAL = 0x10003  # the class of others' traffic, which is served first
_INGRESS = 0xFFFF0000
_SIGNAL = "0x0000/0xff80+2"  # an IP packet under 128 bytes
_IP = 0x0800
_LOSS_BITS = 10


def shape(netlink: IPRoute, index: int, rate: float) -> None:
    netlink.tc("add", "htb", index, _SHAPER, default=_DATA & 0xFFFF)
    set_rate(netlink, index, rate, "add-class")
    # The queue is deep enough to drop nothing.
    netlink.tc("add", "pfifo", index, 0x20000, parent=_DATA, limit=100_000)
    netlink.tc("add", "pfifo", index, 0x30000, parent=RIVAL, limit=16)
    # TCP's acknowledgements and gloo's "ready to receive" skip the queue. Otherwise traffic in one
    # direction would stall behind that in the other. HTB lets pass what goes to its own handle.
    _filter(netlink, index, _SHAPER, 1, _SIGNAL)


def set_rate(netlink: IPRoute, index: int, rate: float, command: str = "change-class") -> None:
    burst = int(MTU + rate * 0.002)  # two milliseconds ride out late timers
    whole = f"{round(rate * 8)}bit"
    limits = {"ceil": whole, "cburst": burst, "quantum": 65536}
    netlink.tc(command, "htb", index, _LINK, parent=_SHAPER, rate=whole, burst=burst, **limits)
    for priority, leaf in enumerate((RIVAL, _DATA)):  # they borrow all that they send
        own = {"rate": "800bit", "burst": 1, "prio": priority}
        netlink.tc(command, "htb", index, leaf, parent=_LINK, **own, **limits)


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


def _filter(netlink: IPRoute, index: int, parent: int, order: int, key: str, **more: dict) -> None:
    match = {"prio": order, "protocol": _IP, "keys": [key]}
    netlink.tc("add-filter", "u32", index, parent=parent, target=_SHAPER, **match, **more)
