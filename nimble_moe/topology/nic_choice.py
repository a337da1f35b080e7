"""Which NICs NCCL gives each GPU, after ncclTopoGetLocalNet and ncclTopoComputePaths.

A GPU takes the NICs with the widest path, and of those the nearest. So it leaves a NIC that has
trained down, even one under its own PCIe switch.
"""

from collections import Counter
from typing import NamedTuple

from nimble_moe.topology.devices import Gpu, Nic, PathType
from nimble_moe.topology.nccl_settings import NicRules
from nimble_moe.topology.node import deal

_BETWEEN_CPUS = 16e9  # NCCL takes 6 to 40 GB/s by the CPU's model, and this for AMD's
_NCCL_PCIE_SHARE = 15 / 16  # NCCL's rate for a slot against ours: 24 GB/s, and not 25.6


class _Path(NamedTuple):
    """The least is the best."""

    minus_rate: float
    type: int


class NicChoice(NamedTuple):
    by_nccl: list[tuple[int, ...]]  # for each GPU, the NICs that NCCL stripes it over
    rails: list[tuple[int, ...]]  # the same, cut down so that no two overlap unless they are equal
    pxn: bool  # whether a send moves to the receiver's rail first


def choose_nics(
    gpus: list[Gpu], nics: list[Nic], rules: NicRules, pcie_rate: float, c2c: bool
) -> NicChoice:
    """Each GPU's NICs, as positions in `nics`.

    Args:
        gpus: those of one host that are in the group.
        nics: all of the host's in PCI order, with rates. At least one is usable.
        rules: NCCL's settings.
        pcie_rate: of a GPU's slot, or 0 if it is not known.
        c2c: whether GPUs reach their CPU by NVLink-C2C, and so past that slot.
    """
    devices = _devices(gpus, nics, rules)
    slot = pcie_rate * _NCCL_PCIE_SHARE if pcie_rate and not c2c else float("inf")

    def path(gpu: Gpu, ports: tuple[int, ...]) -> _Path:
        kind = gpu.paths[ports[0]]
        kind = PathType.P2C if c2c and kind == PathType.PHB else kind
        if kind > rules.gpu_direct_level or not nics[ports[0]].gpu_direct:
            kind = max(kind, PathType.PHB)
        most = 0 if kind == PathType.DIS else _BETWEEN_CPUS if kind == PathType.SYS else slot
        return _Path(-min(sum(nics[port].rate for port in ports), slot, most), kind)

    direct = [[path(gpu, ports) for ports in devices] for gpu in gpus]
    nearest_gpus = [_least(list(column)) for column in zip(*direct, strict=True)]

    def stripes(paths: list[list[_Path]]) -> list[list[int]]:
        best = map(_least, paths)
        return [
            _stripe(gpu.index, own, len(nearest_gpus[own[0]]), rules)
            for gpu, own in zip(gpus, best, strict=True)
        ]

    # Under PXN, other GPUs reach a NIC through the GPU next to it that uses it.
    first, paths, proxies = stripes(direct), [list(row) for row in direct], set()
    for device, near in enumerate(nearest_gpus):
        users = [(first[gpu].index(device), gpu) for gpu in near if device in first[gpu]]
        if users and (best := direct[proxy := min(users)[1]][device]).type <= rules.pxn_level:
            proxies.add(device)
            for gpu, row in zip(gpus, paths, strict=True):
                if rules.pxn and gpu.has_nvlink_to(proxy) and row[device].type != PathType.DIS:
                    row[device] = min(row[device], best._replace(type=PathType.PXN))

    chosen = stripes(paths)
    rails = _without_overlaps(chosen, [min(row).type for row in paths])
    joined = len(gpus) == 1 or any(gpu.switch_links or gpu.peer_links for gpu in gpus)

    def ports_of(lists: list[list[int]]) -> list[tuple[int, ...]]:
        return [tuple(sorted(port for device in own for port in devices[device])) for own in lists]

    pxn = rules.pxn_to_receivers_rail and joined and proxies >= set().union(*rails)
    return NicChoice(ports_of(chosen), ports_of(rails), pxn)


def _devices(gpus: list[Gpu], nics: list[Nic], rules: NicRules) -> list[tuple[int, ...]]:
    """The usable NICs, grouped into what NCCL sees as one.

    NCCL fuses the ports of a card. The EFA plugin shares NICs out among the GPUs nearest to them.
    """
    fused: dict[object, list[int]] = {}
    efa: dict[tuple[int, ...], list[int]] = {}
    for i, nic in enumerate(nics):
        if nic.unused_because:
            continue
        if nic.link_layer == "EFA":
            efa.setdefault(tuple(_least([gpu.paths[i] for gpu in gpus])), []).append(i)
        else:
            fused.setdefault(nic.card if nic.card and rules.merge_ports else i, []).append(i)
    shared = {share for near, ports in efa.items() for share in deal(len(near), ports)}
    return sorted([*map(tuple, fused.values()), *shared])


def _least(values: list[_Path] | list[int]) -> list[int]:
    """Where the least value is."""
    least = min(values)
    return [i for i, value in enumerate(values) if value == least]


def _stripe(index: int, devices: list[int], sharers: int, rules: NicRules) -> list[int]:
    """Of a GPU's best devices, those that its channels take in turn.

    It starts at the GPU's index, with the bits reversed if there are 2, 4, 8... devices. So four
    GPUs that share four NICs take 0, 2, 1 and 3.
    """
    count = len(devices)
    start = index % sharers if rules.version >= 23007 else index
    if count.bit_count() == 1:
        start = int(f"{start % count:0{count.bit_length() - 1}b}"[::-1], 2)
    width = min(rules.most_per_gpu or -(-count // sharers), count)
    return [devices[(start + channel) % count] for channel in range(width)]


def _without_overlaps(stripes: list[list[int]], path_types: list[int]) -> list[list[int]]:
    """Planning needs GPUs that share one device to share all.

    The nearest GPUs choose first. One whose stripe overlaps another's keeps only the part of it
    that has the fewest GPUs so far.
    """
    rails: dict[int, list[int]] = {}
    rail_of: dict[int, list[int]] = {}  # by device
    load: Counter[int] = Counter()
    for kind in sorted(set(path_types)):
        peers = [gpu for gpu, own in enumerate(path_types) if own == kind]
        claims = Counter(d for own in {frozenset(stripes[gpu]) for gpu in peers} for d in own)
        for gpu in peers:
            own = stripes[gpu]
            if any(claims[device] > 1 or device in rail_of for device in own):
                device = min(own, key=lambda each: load[each] / len(rail_of.get(each, [each])))
                own = rail_of.get(device, [device])
            rails[gpu] = own
            rail_of |= dict.fromkeys(own, own)
            load.update(own)
    return [rails[gpu] for gpu in range(len(stripes))]
