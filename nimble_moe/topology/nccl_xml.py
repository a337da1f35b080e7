"""NCCL's topology XML: a full dump, or the PCI skeleton that clouds give as NCCL_TOPO_FILE."""

import re
from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from nimble_moe.errors import NimbleError
from nimble_moe.topology.survey import Gpu, Nic, Survey, nearness, nvlink_rate, pcie_rate

Place = tuple[str, ...]
_START = re.compile(r"<system[\s>]")
_GPU, _NIC, _NVSWITCH = "0x03", "0x02", "0x068000"


def recognises(text: str) -> bool:
    return bool(_START.search(text))


def read(text: str) -> Survey:
    found = list(_devices(text))
    try:
        return _survey(found)
    except ValueError as error:
        raise NimbleError(f"A number in the XML cannot be read: {error}.") from None


def places(text: str) -> dict[str, Place]:
    """Where each PCI address is."""
    return {pci.get("busid", "").lower(): place for pci, place in _devices(text)}


def _devices(text: str) -> Iterator[tuple[Element, Place]]:
    # Cutting the element out drops a prompt around it, and any entities that precede it.
    text = re.sub(r"<!--.*?(-->|\Z)", "", text, flags=re.DOTALL)
    start, end = _START.search(text), text.rfind("</system>")
    try:
        root = ElementTree.fromstring(text[start.start() if start else 0 : end] + "</system>")
    except ElementTree.ParseError as error:
        raise NimbleError(f"The XML is broken or cut short ({error}). Copy all of it.") from None
    if len({cpu.get("host_hash") for cpu in root.iter("cpu")}) > 1:
        raise NimbleError("The XML holds several hosts. Use the preset gb200, or write JSON.")
    cpus = reversed(list(enumerate(root.findall("cpu"))))
    pending: list[tuple[Element, Place]] = [(cpu, (f"cpu{i}", "bridge")) for i, cpu in cpus]
    while pending:
        element, place = pending.pop()
        yield element, place
        below = [(pci, (*place, pci.get("busid", ""))) for pci in element.findall("pci")]
        pending += below[::-1]


def _survey(found: list[tuple[Element, Place]]) -> Survey:
    def is_a(element: Element, tag: str, kind: str) -> bool:
        return element.find(tag) is not None or element.get("class", "").startswith(kind)

    cards = [(pci, place) for pci, place in found if is_a(pci, "gpu", _GPU)]
    nics: list[Nic] = []
    nic_places = []
    for pci, place in found:
        if is_a(pci, "nic", _NIC):
            for net in pci.findall("nic/net") or [pci]:
                name = net.get("name") or pci.get("busid", f"nic{len(nics)}")
                nics.append(Nic(name, max(float(net.get("speed", 0)), 0) * 1e6 / 8))
                nic_places.append(place)

    index = {pci.get("busid", "").lower(): i for i, (pci, _) in enumerate(cards)}
    gpus = []
    for pci, place in cards:
        links: Counter[int] = Counter()  # -1 for switches
        for link in pci.findall("gpu/nvlink"):
            target = link.get("target", "").lower()
            if link.get("tclass") == _NVSWITCH or target in index:
                links[index.get(target, -1)] += int(link.get("count", 1))
        near = tuple(nearness(place, other) for other in nic_places)
        gpus.append(Gpu(near, links.pop(-1, 0), dict(links)))

    described = [gpu for pci, _ in cards for gpu in pci.findall("gpu")]
    link_rate = nvlink_rate(int(described[0].get("sm", 70))) if described else 0.0
    slot = _slot_rate(cards[0][0]) if cards else 0.0
    # A NIC is usually as fast as its slot allows.
    nic_rate = 50e9 if slot > 50e9 else 25e9 if slot > 25e9 else 12.5e9
    return Survey(gpus, nics, link_rate, slot, nic_rate)


def _slot_rate(pci: Element) -> float:
    speed = re.match(r"\d+(\.\d+)?", pci.get("link_speed", ""))
    return pcie_rate(float(speed[0]), int(pci.get("link_width") or 16)) if speed else 0.0
