"""NCCL's topology XML: a full dump, or the PCI skeleton that clouds give as NCCL_TOPO_FILE."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from nimble_moe.errors import NimbleError
from nimble_moe.topology.devices import (
    Gpu,
    Nic,
    Place,
    nvlink_rate,
    path_type,
    pcie_rate,
    place_below,
)
from nimble_moe.topology.survey import Survey, check_counts

MOST_DEPTH = 32  # of elements. A real machine has under ten.
_START = re.compile(r"<system[\s>]")
_GPU, _NIC, _NVSWITCH = "0x03", "0x02", "0x068000"
_Found = list[tuple[Element, Place]]


def recognises(text: str) -> bool:
    return bool(_START.search(text))


def read(text: str) -> Iterator[Survey]:
    """A survey for each host. NCCL puts several in one dump only if NVLink joins them."""
    for number, system in enumerate(_systems(text)):
        hosts: dict[str, list[Element]] = {}
        for cpu in system.findall("cpu"):
            hosts.setdefault(cpu.get("host_hash", ""), []).append(cpu)
        for cpus in hosts.values() or [[]]:
            try:
                survey = _survey(list(_devices(cpus)))
            except NimbleError:
                raise
            except ValueError as error:
                cause = str(error)[:100]
                raise NimbleError(f"A number in the XML cannot be read: {cause}.") from None
            yield replace(survey, domain=f"dump {number}" if len(hosts) > 1 else "")


def places(text: str) -> dict[str, Place]:
    """Where each PCI address is."""
    found = (each for system in _systems(text) for each in _devices(system.findall("cpu")))
    return {pci.get("busid", "").lower(): where for pci, where in found}


def _systems(text: str) -> Iterator[Element]:
    # Cutting the elements out drops prompts around them, and any entities that precede them.
    text = re.sub(r"<!--.*?(-->|\Z)", "", text, flags=re.DOTALL)
    parts = re.split(f"(?={_START.pattern})", text)[1:]
    if not parts:
        raise NimbleError("The XML's <system> is inside a comment. Close the comment with -->.")
    for part in parts:
        try:
            yield ElementTree.fromstring("".join(re.split(r"(</system\s*>)", part)[:2]))
        except ElementTree.ParseError as error:
            raise NimbleError(
                f"The XML is broken or cut short ({error}). Copy all of it."
            ) from None


def _devices(cpus: list[Element]) -> Iterator[tuple[Element, Place]]:
    """In the file's order. A CPU is among them, since a NIC with no PCI address is its child."""
    pending: list[tuple[Element, Place, dict[str, str], int]]
    pending = [(cpu, (f"cpu{number}",), {}, 0) for number, cpu in enumerate(cpus)]
    pending.reverse()
    while pending:
        element, place, above, depth = pending.pop()
        if depth > MOST_DEPTH:
            raise NimbleError(
                f"The XML nests PCI devices over {MOST_DEPTH} deep, which no machine does. "
                "Give the file that NCCL_TOPO_DUMP_FILE writes."
            )
        yield element, place
        if children := element.findall("pci"):
            below = place_below(place, element.attrib, above) if depth else place
            pending += [(pci, below, element.attrib, depth + 1) for pci in reversed(children)]


def _survey(found: _Found) -> Survey:
    def those(tag: str, kind: str) -> _Found:
        return [
            (pci, where)
            for pci, where in found
            if pci.find(tag) is not None or pci.get("class", "").startswith(kind)
        ]

    cards = those("gpu", _GPU)
    if not cards:
        raise NimbleError(
            "It lists no GPU. A cloud's NCCL_TOPO_FILE may hold only part of the PCI tree. Give "
            "the file that NCCL_TOPO_DUMP_FILE writes, the output of nvidia-smi topo -m, or a "
            "preset such as p5."
        )
    nets = [
        (net, pci, where)
        for pci, where in those("nic", _NIC)
        for net in pci.findall("nic/net") or [pci]
        if net.get("net") != "0"  # NCCL does not send through it
    ]
    check_counts(len(cards), len(nets))
    described = [gpu for pci, _ in cards for gpu in pci.findall("gpu")[:1]]
    numbers = list(range(len(cards)))
    if len(described) == len(cards):  # ranks fill a node in the order of these numbers
        numbers = [int(gpu.get("dev", i)) for i, gpu in enumerate(described)]
        cards = [cards[i] for i in sorted(range(len(cards)), key=numbers.__getitem__)]

    position = {pci.get("busid", "").lower(): i for i, (pci, _) in enumerate(cards)}
    gpus = []
    for number, (pci, where) in zip(sorted(numbers), cards, strict=True):
        links: Counter[int] = Counter()  # -1 for switches
        for link in pci.findall("gpu/nvlink"):
            target = link.get("target", "").lower()
            if link.get("tclass") == _NVSWITCH or target in position:
                links[position.get(target, -1)] += _count(link.get("count", "1"))
        paths = tuple(path_type(where, other) for _, _, other in nets)
        gpus.append(Gpu(number, paths, links.pop(-1, 0), dict(links)))

    gpu_direct = all(gpu.get("gdr") != "0" for gpu in described)
    nics = [
        Nic(
            net.get("name") or pci.get("busid", f"nic{i}"),
            _count(net.get("speed", "0")) * 1e6 / 8,
            card=pci.get("busid", "") if net is not pci else "",
            gpu_direct=gpu_direct and net.get("gdr") != "0",
        )
        for i, (net, pci, _) in enumerate(nets)
    ]
    link_rate = nvlink_rate(int(described[0].get("sm", 70))) if described else 0.0
    slot = _slot_rate(cards[0][0])
    # A NIC is usually as fast as its slot allows.
    nic_rate = 50e9 if slot > 50e9 else 25e9 if slot > 25e9 else 12.5e9
    c2c = any(gpu.find("c2c") is not None for gpu in described)
    return Survey(gpus, nics, link_rate, slot, nic_rate, c2c=c2c)


def _count(text: str) -> int:
    """NCCL writes -1 for what it does not know."""
    if not (number := float(text)) < 1e9:
        raise ValueError(f"{text} is too large")
    return int(max(number, 0))


def _slot_rate(pci: Element) -> float:
    speed = re.match(r"\d{1,3}(\.\d+)?", pci.get("link_speed", ""))
    return pcie_rate(float(speed[0]), _count(pci.get("link_width") or "0") or 16) if speed else 0.0
