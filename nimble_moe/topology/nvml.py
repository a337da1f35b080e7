"""What NVML says of one GPU. A call that it does not support costs that fact alone."""

import ctypes
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from nimble_moe.errors import NimbleError
from nimble_moe.topology.devices import nvlink_rate, pcie_rate

SWITCH = "switch"
_FABRIC_STATE_COMPLETED = 3
_C2C_LINK_COUNT = 170  # a field's id
_GIGATRANSFERS = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}


class Card(NamedTuple):
    bus: str
    links: dict[str, int]  # active NVLinks, by the bus id at their far end, or SWITCH
    link_rate: float
    pcie_rate: float
    cluster: str  # of NVLink switches that span hosts, or ""
    clique: int  # the part of that cluster that this GPU may reach
    number: int  # NVML's index
    c2c: bool  # it reaches a Grace CPU by NVLink


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t. Several releases of pynvml declare such structures wrongly."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("clusterUuid", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("cliqueId", ctypes.c_uint32),
        ("state", ctypes.c_uint8),
        ("healthMask", ctypes.c_uint32),
    )


def ask(call: Callable[..., Any], *arguments: Any, otherwise: Any = None) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return otherwise


def handle_of(uuid: str) -> Any:
    """Never by index: NVML numbers GPUs its own way, and knows no CUDA_VISIBLE_DEVICES."""
    _start()
    for prefix in ("", "GPU-", "MIG-"):
        if (handle := ask(pynvml.nvmlDeviceGetHandleByUUID, prefix + uuid)) is not None:
            return handle
    raise NimbleError(f"NVML does not know the GPU {uuid}")


def all_handles() -> list[Any]:
    """This machine's GPUs by index, with None for one that may not be opened."""
    _start()
    count = ask(pynvml.nvmlDeviceGetCount, otherwise=0)
    return [ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]


def visible_handles() -> list[Any]:
    """This machine's GPUs, as far as CUDA_VISIBLE_DEVICES shows them."""
    count = len(handles := all_handles())
    uuids = [ask(pynvml.nvmlDeviceGetUUID, each, otherwise="") if each else "" for each in handles]
    visible = []
    for name in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(","):
        name = name.strip()
        named = [i for i in range(count) if name == str(i) or (name and uuids[i].startswith(name))]
        if len(named) != 1:  # CUDA too stops at the first entry that names no GPU
            break
        visible += [handles[named[0]]] * (handles[named[0]] is not None)
    return visible


def read_card(handle: Any) -> Card:
    if (pci := ask(pynvml.nvmlDeviceGetPciInfo, handle)) is None:
        raise NimbleError("NVML does not give the GPU's PCI address")
    major, minor = ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle, otherwise=(7, 0))
    generation = ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)  # the current one idles
    lanes = ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle, otherwise=16)
    return Card(
        _bus(pci),
        dict(Counter(far_ends(handle).values())),
        nvlink_rate(10 * major + minor),
        pcie_rate(_GIGATRANSFERS.get(generation, 0), lanes),
        *_fabric(handle),
        ask(pynvml.nvmlDeviceGetIndex, handle, otherwise=0),
        bool(field_values(handle, [(_C2C_LINK_COUNT, 0)])[0]),
    )


def field_values(handle: Any, fields: list[tuple[int, int]]) -> list[int | None]:
    """In one call, the value of each (field, link), or None where the GPU has none."""
    values = ask(pynvml.nvmlDeviceGetFieldValues, handle, fields) if fields else None
    if values is None:
        return [None] * len(fields)

    def number(field: Any) -> int:
        is_short = field.valueType == pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
        return field.value.uiVal if is_short else field.value.ullVal

    return [number(each) if each.nvmlReturn == pynvml.NVML_SUCCESS else None for each in values]


def far_ends(handle: Any) -> dict[int, str]:
    """For each NVLink that is up: the bus id of the GPU at its far end, or SWITCH."""
    ends = {}
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if ask(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            kind = ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            pci = ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                ends[link] = SWITCH
            elif pci is not None and kind != pynvml.NVML_NVLINK_DEVICE_TYPE_IBMNPU:
                ends[link] = _bus(pci)
    return ends


def _start() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NimbleError(f"NVML cannot start ({error})") from None


def _bus(pci: Any) -> str:
    """As sysfs writes it. NVML gives the PCI domain eight digits."""
    domain, _, rest = os.fsdecode(pci.busId).lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def _fabric(handle: Any) -> tuple[str, int]:
    fabric = _FabricInfo(version=2 << 24 | ctypes.sizeof(_FabricInfo))
    if hasattr(pynvml, "nvmlDeviceGetGpuFabricInfoV"):
        ask(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.pointer(fabric))
    cluster = bytes(fabric.clusterUuid)
    joined = fabric.state == _FABRIC_STATE_COMPLETED and any(cluster)
    return cluster.hex() if joined else "", fabric.cliqueId
