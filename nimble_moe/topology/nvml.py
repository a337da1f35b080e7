"""Reads GPUs through NVML.

Drivers and GPUs differ in which NVML calls they support. An unsupported call loses only the one
fact that it would have given, and a default takes its place.
"""

import ctypes
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from nimble_moe.errors import NimbleError
from nimble_moe.topology.devices import nvlink_rate, pcie_rate

SWITCH = "switch"  # stands for an NVSwitch where a GPU's bus id would be
_FABRIC_STATE_COMPLETED = 3  # NVML_GPU_FABRIC_STATE_COMPLETED
_C2C_LINK_COUNT = 170  # the field id NVML_FI_DEV_C2C_LINK_COUNT
_GIGATRANSFERS = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}  # a lane's GT/s, by PCIe generation


class GpuInfo(NamedTuple):
    """What NVML says about one GPU. Rates are bytes a second in one direction."""

    bus: str  # the PCI address, as sysfs writes it
    nvlinks: dict[str, int]  # the number of active NVLinks, by their remote bus id or SWITCH
    link_rate: float  # of one NVLink
    pcie_rate: float  # of the GPU's slot, or 0 if unknown
    cluster: str  # the UUID of the multi-node NVLink fabric that the GPU is in, or ""
    clique: int  # the partition of that fabric that the GPU can reach
    nvml_index: int
    c2c: bool  # whether the GPU reaches a Grace CPU by NVLink-C2C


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


def try_call(function: Callable[..., Any], *arguments: Any, default: Any = None) -> Any:
    """Call an NVML function that may fail.

    Args:
        function: A function of pynvml.
        *arguments: Its arguments.
        default: What to return if NVML reports an error.

    Returns:
        The function's result, or `default`.
    """
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return default


def handle_by_uuid(uuid: str) -> Any:
    """Look up a GPU by UUID. An index would not do, since NVML and CUDA number GPUs differently.

    Args:
        uuid: The GPU's UUID, with or without its "GPU-" or "MIG-" prefix.

    Returns:
        The NVML handle.

    Raises:
        NimbleError: If NVML cannot start, or does not know the GPU.
    """
    _init_nvml()
    for prefix in ("", "GPU-", "MIG-"):
        if (handle := try_call(pynvml.nvmlDeviceGetHandleByUUID, prefix + uuid)) is not None:
            return handle
    raise NimbleError(f"NVML does not know the GPU {uuid}")


def all_handles() -> list[Any]:
    """Return this machine's GPUs by NVML index, with None for a GPU that may not be opened."""
    _init_nvml()
    count = try_call(pynvml.nvmlDeviceGetCount, default=0)
    return [try_call(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]


def visible_handles() -> list[Any]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES names, by index or by the start of a UUID."""
    handles = all_handles()
    uuids = [
        try_call(pynvml.nvmlDeviceGetUUID, handle, default="") if handle else ""
        for handle in handles
    ]
    all_indices = ",".join(str(index) for index in range(len(handles)))
    visible = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", all_indices).split(","):
        entry = entry.strip()
        matches = [
            handles[index]
            for index, uuid in enumerate(uuids)
            if entry == str(index) or (entry and uuid.startswith(entry))
        ]
        if len(matches) != 1:  # CUDA also stops at the first entry that names no GPU
            break
        if matches[0] is not None:
            visible.append(matches[0])
    return visible


def read_gpu_info(handle: Any) -> GpuInfo:
    """Read a GPU's address, links and rates.

    Args:
        handle: The GPU's NVML handle.

    Returns:
        The GPU's description, with defaults for what NVML does not support.

    Raises:
        NimbleError: If NVML does not give the PCI address, for which there is no default.
    """
    if (pci := try_call(pynvml.nvmlDeviceGetPciInfo, handle)) is None:
        raise NimbleError("NVML does not give the GPU's PCI address")
    major, minor = try_call(pynvml.nvmlDeviceGetCudaComputeCapability, handle, default=(7, 0))
    # Not the current generation, which drops while the GPU is idle.
    generation = try_call(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    lanes = try_call(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle, default=16)
    cluster, clique = _read_fabric(handle)
    return GpuInfo(
        bus=_bus_id(pci),
        nvlinks=dict(Counter(nvlink_remotes(handle).values())),
        link_rate=nvlink_rate(10 * major + minor),
        pcie_rate=pcie_rate(_GIGATRANSFERS.get(generation, 0), lanes),
        cluster=cluster,
        clique=clique,
        nvml_index=try_call(pynvml.nvmlDeviceGetIndex, handle, default=0),
        c2c=bool(field_values(handle, [(_C2C_LINK_COUNT, 0)])[0]),
    )


def field_values(handle: Any, fields: list[tuple[int, int]]) -> list[int | None]:
    """Read several of a GPU's fields, such as NVLink counters, in one NVML call.

    Args:
        handle: The GPU's NVML handle.
        fields: Pairs of an NVML field id and the number of an NVLink.

    Returns:
        The value of each pair, or None where the GPU has none.
    """
    values = try_call(pynvml.nvmlDeviceGetFieldValues, handle, fields) if fields else None
    if values is None:
        return [None] * len(fields)
    return [_field_value(field) for field in values]


def _field_value(field: Any) -> int | None:
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    is_32_bit = field.valueType == pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
    return field.value.uiVal if is_32_bit else field.value.ullVal


def nvlink_remotes(handle: Any) -> dict[int, str]:
    """Find what a GPU's NVLinks connect to. Links that are down or lead to a CPU are left out.

    Args:
        handle: The GPU's NVML handle.

    Returns:
        By each NVLink's number, the bus id of the GPU at its remote end, or SWITCH.
    """
    remotes = {}
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if try_call(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            kind = try_call(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            pci = try_call(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                remotes[link] = SWITCH
            elif pci is not None and kind != pynvml.NVML_NVLINK_DEVICE_TYPE_IBMNPU:
                remotes[link] = _bus_id(pci)
    return remotes


def _init_nvml() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NimbleError(f"NVML cannot start ({error})") from None


def _bus_id(pci: Any) -> str:
    """Format a PCI address as sysfs does, with four digits for the domain where NVML has eight."""
    domain, _, rest = os.fsdecode(pci.busId).lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def _read_fabric(handle: Any) -> tuple[str, int]:
    """Return the GPU's `cluster` and `clique`."""
    fabric = _FabricInfo(version=2 << 24 | ctypes.sizeof(_FabricInfo))  # NVML_STRUCT_VERSION
    if hasattr(pynvml, "nvmlDeviceGetGpuFabricInfoV"):
        try_call(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.pointer(fabric))
    cluster = bytes(fabric.clusterUuid)
    has_joined = fabric.state == _FABRIC_STATE_COMPLETED and any(cluster)
    return (cluster.hex() if has_joined else ""), fabric.cliqueId
