"""What one process can see: versions, the hook, counters, and NCCL's settings."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import torch

from nimble_kernels import TRITON, choose_kernels
from nimble_moe import __version__
from nimble_moe.doctor import NOTE, OK, PROBLEM, Finding
from nimble_moe.health.counters import Kind, Source
from nimble_moe.topology import sysfs
from nimble_moe.topology.devices import PathType
from nimble_moe.topology.nccl_settings import NcclSettings

_PACKAGES = (
    "torch",
    "triton",
    "pytorch-triton",
    "numba",
    "numpy",
    "megatron-core",
    "deepspeed",
    "wandb",
)
_SOCKETS = "NCCL sends over sockets, and not over the RDMA NICs"
_NO_NVLINK = "relays between GPUs go through the host, and not over NVLink"
_FEW_CHANNELS = "too few channels are left to fill the links"


def versions(device: torch.device) -> Iterator[Finding]:
    found = [f"nimble-moe {__version__}", f"Python {platform.python_version()}"]
    found += [f"{name} {version}" for name in _PACKAGES if (version := _version(name))]
    if device.type == "cuda":
        found += [f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"]
    yield Finding(OK, "versions", ", ".join(found))
    if device.type != "cuda":
        yield Finding(NOTE, "device", "no GPU is in use", "Run this where you train, too.")
    elif choose_kernels("auto", device) is not TRITON:
        remedy = "Install Triton, a C compiler and Python's headers."
        yield Finding(PROBLEM, "device", "Triton cannot build its kernels", remedy)
    else:
        yield Finding(OK, "device", f"{torch.cuda.get_device_name(device)}, with Triton kernels")


def hook() -> Iterator[Finding]:
    module = sys.modules.get("nimble_moe_hook")
    if module is not None and module.is_watching():
        yield Finding(OK, "DeepSpeed hook", "live")
        return
    remedy = "Reinstall nimble-moe with pip, or call nimble_moe.deepspeed.install()."
    yield Finding(
        PROBLEM if _version("deepspeed") else NOTE,
        "DeepSpeed hook",
        'not live, so "nimble" in a config would be ignored',
        "Unset NIMBLE_HOOK." if module is not None and "NIMBLE_HOOK" in os.environ else remedy,
    )


def counters(devices: dict[str, list[Source]]) -> Iterator[Finding]:
    for device, sources in devices.items():
        samples = [source.read() for source in sources]
        kinds = [
            kind.value for kind in Kind if any(k is kind for s in samples for k, _ in s.counts)
        ]
        kinds += ["the negotiated rate"] * any(sample.rate is not None for sample in samples)
        if kinds:
            yield Finding(OK, f"{device} counters", "; ".join(kinds))
        else:
            wanted = "/sys/class/infiniband" if device == "NIC" else "NVML"
            remedy = f"Timings alone steer. To learn why a link is slow, let the job see {wanted}."
            yield Finding(NOTE, f"{device} counters", "none can be read", remedy)


def nccl_settings() -> Iterator[Finding]:
    settings, ports = sysfs.nccl_settings(), sysfs.ports()
    findings = [Finding(NOTE, "NCCL", note) for note in settings.notes]
    for name, harm in _harmful(settings, ports):
        file = settings.file_of(name)
        remedy = f"Remove it from {file}." if file else "Unset it."
        text = f"with {name}={settings.text(name)[:40]}, {harm}"
        findings.append(Finding(PROBLEM, "NCCL", text, remedy))
    left_out = [port for port in ports if "NCCL_IB_HCA" in port.unused_because]
    slowest = min((port.rate for port in ports if not port.unused_because), default=0)
    if names := [port.name for port in left_out if port.rate >= slowest]:
        level = PROBLEM if len(ports) - len(left_out) < 2 else NOTE
        remedy = "Add those that are on the training network."
        findings.append(
            Finding(level, "NCCL", f"NCCL_IB_HCA leaves out {', '.join(names)}", remedy)
        )
    yield from findings or [Finding(OK, "NCCL", "no setting defeats multi-rail")]


def _harmful(settings: NcclSettings, ports: list[sysfs.Port]) -> Iterator[tuple[str, str]]:
    """Each setting that does harm on this machine, with the harm."""
    net, is_efa = settings.text("NCCL_NET").lower(), any(p.link_layer == "EFA" for p in ports)
    if net == "socket" or (is_efa and net == "ib"):
        yield "NCCL_NET", _SOCKETS if net == "socket" else "NCCL does not use EFA"
    if is_efa and settings.text("NCCL_NET_PLUGIN").lower() == "none":
        yield "NCCL_NET_PLUGIN", _SOCKETS
    if settings.number("NCCL_IB_DISABLE", 0) and not is_efa:
        yield "NCCL_IB_DISABLE", _SOCKETS
    if settings.number("NCCL_P2P_DISABLE", 0) == 1:
        yield "NCCL_P2P_DISABLE", _NO_NVLINK
    elif not settings.uses_nvlink:
        yield "NCCL_P2P_LEVEL", _NO_NVLINK
    if settings.level("NCCL_NET_GDR_LEVEL", PathType.PXB) < PathType.PIX:
        yield "NCCL_NET_GDR_LEVEL", "every NIC's data is copied through the host"
    for name in ("NCCL_MAX_NCHANNELS", "NCCL_MAX_P2P_NCHANNELS"):
        if 0 < settings.number(name, 0) < 4:
            yield name, _FEW_CHANNELS
    for name, step in (("TORCH_NCCL_BLOCKING_WAIT", "round"), ("CUDA_LAUNCH_BLOCKING", "launch")):
        if os.environ.get(name, "").strip() == "1":
            yield name, f"the host waits for every {step}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""
