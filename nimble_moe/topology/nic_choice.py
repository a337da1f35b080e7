"""Predicts which NICs NCCL gives each GPU, following ncclTopoGetLocalNet and ncclTopoComputePaths.

A GPU takes the NICs to which it has the most bandwidth, and among them the nearest. So it avoids a
NIC whose link has trained down to a lower rate, even a NIC under its own PCIe switch.

In this module a *port* is a position in `HostInfo.nics`, and a *device* is a group of ports that
NCCL treats as one NIC. A GPU's *stripe* is the list of devices that its NCCL channels use in turn.
"""

from collections import Counter
from typing import NamedTuple

from nimble_moe.topology.devices import Gpu, PathType
from nimble_moe.topology.host import HostInfo
from nimble_moe.topology.nccl_settings import NicRules
from nimble_moe.topology.node import distribute_nics

_INTER_CPU_RATE = 16e9  # NCCL assumes 6 to 40 GB/s, by the CPU's model. This is AMD's figure.
_NCCL_PCIE_FACTOR = 15 / 16  # NCCL rates a slot at 24 GB/s where devices.pcie_rate gives 25.6


class _Path(NamedTuple):
    """A path from a GPU to a device. The smallest is the best: the fastest, then the nearest."""

    negative_rate: float
    type: int  # a PathType


class NicChoice(NamedTuple):
    """The ports of each GPU of a host."""

    by_nccl: list[tuple[int, ...]]  # for each GPU, the ports that NCCL stripes its traffic over
    rails: list[tuple[int, ...]]  # the same, trimmed so that two GPUs share all ports or none
    pxn: bool  # whether a send moves to the receiver's rail first


def choose_nics(host: HostInfo) -> NicChoice:
    """Choose each GPU's NICs as NCCL would.

    Args:
        host: A host with only the GPUs that are in the group. At least one of its NICs must be
            usable, and all must have a rate.
    """
    devices = _group_ports(host)
    direct = [[_direct_path(host, gpu, ports) for ports in devices] for gpu in host.gpus]
    nearest_gpus = [_positions_of_min(list(column)) for column in zip(*direct, strict=True)]

    paths, devices_with_proxy = _add_pxn_paths(host, direct, nearest_gpus)
    stripes = _choose_stripes(host, paths, nearest_gpus)
    rails = _remove_overlaps(stripes, [min(row).type for row in paths])

    has_nvlink = len(host.gpus) == 1 or any(gpu.switch_links or gpu.peer_links for gpu in host.gpus)
    all_have_proxies = devices_with_proxy >= set().union(*rails)

    def ports_in(stripe: list[int]) -> tuple[int, ...]:
        return tuple(sorted(port for device in stripe for port in devices[device]))

    return NicChoice(
        by_nccl=[ports_in(stripe) for stripe in stripes],
        rails=[ports_in(rail) for rail in rails],
        pxn=host.rules.pxn_to_receivers_rail and has_nvlink and all_have_proxies,
    )


def _group_ports(host: HostInfo) -> list[tuple[int, ...]]:
    """Group the usable ports into devices.

    NCCL merges the ports of one adapter. The EFA plugin divides ports among their nearest GPUs.
    """
    merged: dict[object, list[int]] = {}
    efa_by_nearest_gpus: dict[tuple[int, ...], list[int]] = {}
    for port, nic in enumerate(host.nics):
        if nic.unused_because:
            continue
        if nic.link_layer == "EFA":
            nearest = _positions_of_min([gpu.nic_paths[port] for gpu in host.gpus])
            efa_by_nearest_gpus.setdefault(tuple(nearest), []).append(port)
        else:
            key = nic.adapter if nic.adapter and host.rules.merge_ports else port
            merged.setdefault(key, []).append(port)
    efa_devices = {
        device
        for gpus, ports in efa_by_nearest_gpus.items()
        for device in distribute_nics(len(gpus), ports)
    }
    return sorted([*map(tuple, merged.values()), *efa_devices])


def _direct_path(host: HostInfo, gpu: Gpu, ports: tuple[int, ...]) -> _Path:
    """Return the path from a GPU to the device with these ports, without PXN."""
    kind = gpu.nic_paths[ports[0]]
    if host.c2c and kind == PathType.PHB:
        kind = PathType.P2C
    if kind > host.rules.gpu_direct_level or not host.nics[ports[0]].gpu_direct:
        kind = max(kind, PathType.PHB)  # without GPUDirect RDMA, data go through the CPU

    rate = sum(host.nics[port].rate for port in ports)
    if host.pcie_rate and not host.c2c:
        rate = min(rate, host.pcie_rate * _NCCL_PCIE_FACTOR)
    if kind == PathType.SYS:
        rate = min(rate, _INTER_CPU_RATE)
    elif kind == PathType.DIS:
        rate = 0
    return _Path(-rate, kind)


def _add_pxn_paths(
    host: HostInfo, direct: list[list[_Path]], nearest_gpus: list[list[int]]
) -> tuple[list[list[_Path]], set[int]]:
    """Let GPUs reach a device over NVLink through its *proxy*, a nearest GPU that uses it.

    Args:
        host: The host.
        direct: The paths without PXN, [GPUs][devices].
        nearest_gpus: For each device, the GPUs with the best direct path to it.

    Returns:
        The better of the direct path and the PXN path, [GPUs][devices], and the devices that have
        a proxy near enough for PXN.
    """
    stripes = _choose_stripes(host, direct, nearest_gpus)
    paths = [list(row) for row in direct]
    devices_with_proxy = set()
    for device, nearest in enumerate(nearest_gpus):
        # The proxy is the GPU that has the device earliest in its stripe.
        users = [(stripes[gpu].index(device), gpu) for gpu in nearest if device in stripes[gpu]]
        if not users:
            continue
        _, proxy = min(users)
        if direct[proxy][device].type > host.rules.pxn_level:
            continue
        devices_with_proxy.add(device)
        through_proxy = direct[proxy][device]._replace(type=PathType.PXN)
        for gpu, row in zip(host.gpus, paths, strict=True):
            if host.rules.pxn and gpu.has_nvlink_to(proxy) and row[device].type != PathType.DIS:
                row[device] = min(row[device], through_proxy)
    return paths, devices_with_proxy


def _choose_stripes(
    host: HostInfo, paths: list[list[_Path]], nearest_gpus: list[list[int]]
) -> list[list[int]]:
    """Return each GPU's stripe, given its path to each device."""
    stripes = []
    for gpu, row in zip(host.gpus, paths, strict=True):
        best = _positions_of_min(row)
        stripes.append(_stripe(gpu.index, best, len(nearest_gpus[best[0]]), host.rules))
    return stripes


def _stripe(gpu_index: int, devices: list[int], num_sharers: int, rules: NicRules) -> list[int]:
    """Pick one GPU's stripe from its best `devices`, which are nearest to `num_sharers` GPUs.

    The stripe starts at the GPU's index, with the bits reversed if the number of devices is a
    power of two. So four GPUs that share four NICs take 0, 2, 1 and 3.
    """
    count = len(devices)
    start = gpu_index % num_sharers if rules.version >= 23007 else gpu_index
    if count.bit_count() == 1:
        bits = f"{start % count:0{count.bit_length() - 1}b}"
        start = int(bits[::-1], 2)
    width = min(rules.max_nics_per_gpu or -(-count // num_sharers), count)
    return [devices[(start + channel) % count] for channel in range(width)]


def _remove_overlaps(stripes: list[list[int]], path_types: list[int]) -> list[list[int]]:
    """Trim stripes into rails: the planner needs GPUs that share one device to share them all.

    GPUs with nearer devices choose first. A GPU whose stripe overlaps a different stripe keeps only
    the device, or the existing rail, that has the fewest GPUs for each device so far.

    Args:
        stripes: Each GPU's stripe.
        path_types: The PathType of each GPU's best path.
    """
    rail_of_gpu: dict[int, list[int]] = {}
    rail_of_device: dict[int, list[int]] = {}
    num_gpus_on: Counter[int] = Counter()

    def load(device: int) -> float:
        return num_gpus_on[device] / len(rail_of_device.get(device, [device]))

    for kind in sorted(set(path_types)):
        gpus = [gpu for gpu, path_type in enumerate(path_types) if path_type == kind]
        distinct_stripes = {frozenset(stripes[gpu]) for gpu in gpus}
        num_stripes_with = Counter(device for stripe in distinct_stripes for device in stripe)
        for gpu in gpus:
            rail = stripes[gpu]
            if any(num_stripes_with[device] > 1 or device in rail_of_device for device in rail):
                least_loaded = min(rail, key=load)
                rail = rail_of_device.get(least_loaded, [least_loaded])
            rail_of_gpu[gpu] = rail
            rail_of_device |= dict.fromkeys(rail, rail)
            num_gpus_on.update(rail)
    return [rail_of_gpu[gpu] for gpu in range(len(stripes))]


def _positions_of_min(values: list[_Path] | list[int]) -> list[int]:
    smallest = min(values)
    return [i for i, value in enumerate(values) if value == smallest]
