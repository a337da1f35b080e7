"""What NVML says of one GPU. A call that it does not support costs that fact alone."""

import ctypes
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from nimble_moe.errors import NimbleError
from nimble_moe.topology.survey import nvlink_rate, pcie_rate

SWITCH = "switch"
_GIGATRANSFERS = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}


class Card(NamedTuple):
    bus: str
    links: dict[str, int]  # active NVLinks, by the bus id at their far end, or SWITCH
    link_rate: float
    pcie_rate: float
    domain: str  # of NVLink switches that span hosts, or ""


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_t, which several releases of pynvml declare wrongly."""

    _fields_ = (
        ("clusterUuid", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("cliqueId", ctypes.c_uint32),
        ("state", ctypes.c_uint8),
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


def visible_handles() -> list[Any]:
    """This machine's GPUs, as far as CUDA_VISIBLE_DEVICES shows them."""
    _start()
    count = ask(pynvml.nvmlDeviceGetCount, otherwise=0)
    handles = [ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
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
        _domain(handle),
    )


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


def _domain(handle: Any) -> str:
    if (
        not hasattr(pynvml, "nvmlDeviceGetGpuFabricInfo")
        or os.environ.get("NCCL_MNNVL_ENABLE") == "0"
    ):
        return ""
    fabric = _FabricInfo()
    ask(pynvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.pointer(fabric))
    cluster = bytes(fabric.clusterUuid)
    joined = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(cluster)
    return f"{cluster.hex()}.{fabric.cliqueId}" if joined else ""
