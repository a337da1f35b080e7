"""Checks within one process: versions, the start-up hook, link counters, and NCCL's settings."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import torch

from nimble_kernels import TRITON, choose_kernels
from nimble_moe import __version__
from nimble_moe.doctor.findings import NOTE, OK, PROBLEM, Finding
from nimble_moe.health.counters import CounterKind, CounterSource
from nimble_moe.health.symptoms import nic_sources, nvlink_sources
from nimble_moe.topology import Topology, sysfs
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
_MIN_NCCL_CHANNELS = 4
_USES_SOCKETS = "NCCL sends over sockets, and not over the RDMA NICs"
_SKIPS_NVLINK = "relays between GPUs go through the host, and not over NVLink"


def check_versions(device: torch.device) -> Iterator[Finding]:
    """List the versions of nimble-moe and of the installed packages that it works with."""
    versions = [f"nimble-moe {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version}" for name in _PACKAGES if (version := _installed_version(name))]
    if device.type == "cuda":
        versions.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    yield Finding(OK, "versions", ", ".join(versions))


def check_device(device: torch.device) -> Iterator[Finding]:
    """Check that the device is a GPU, and that Triton can compile kernels for it."""
    if device.type != "cuda":
        remedy = "Run the doctor on the machines where you train, too."
        yield Finding(NOTE, "device", "no GPU is in use", remedy)
    elif choose_kernels("auto", device) is not TRITON:
        remedy = "Install Triton, a C compiler and Python's headers."
        yield Finding(PROBLEM, "device", "Triton cannot build its kernels", remedy)
    else:
        yield Finding(OK, "device", f"{torch.cuda.get_device_name(device)}, with Triton kernels")


def check_hook() -> Iterator[Finding]:
    """Check the start-up hook through which a DeepSpeed config switches nimble-moe on."""
    module = sys.modules.get("nimble_moe_hook")
    if module is not None and module.is_watching():
        yield Finding(OK, "DeepSpeed hook", "live")
        return
    if module is not None and "NIMBLE_HOOK" in os.environ:
        remedy = "Unset NIMBLE_HOOK."
    else:
        remedy = "Reinstall nimble-moe with pip, or call nimble_moe.deepspeed.install()."
    level = PROBLEM if _installed_version("deepspeed") else NOTE
    text = 'not live, so "nimble" in a DeepSpeed config would be ignored'
    yield Finding(level, "DeepSpeed hook", text, remedy)


def check_counters(topology: Topology, rank: int, gpu_uuid: str | None) -> Iterator[Finding]:
    """List the counters that can be read for this rank's NIC and, with a GPU, for its NVLinks."""
    yield _check_sources("NIC", nic_sources(topology, rank, gpu_uuid), "/sys/class/infiniband")
    if torch.cuda.is_available():
        yield _check_sources("NVLink", nvlink_sources(gpu_uuid), "NVML")


def check_nccl_settings() -> Iterator[Finding]:
    """Look for variables and entries in nccl.conf that keep traffic off the NICs or NVLink."""
    settings = sysfs.nccl_settings()
    ports = sysfs.ports()
    findings = [Finding(NOTE, "NCCL", note) for note in settings.notes]
    for name, harm in _harmful_settings(settings, ports):
        file = settings.file_of(name)
        remedy = f"Remove it from {file}." if file else "Unset it."
        text = f"with {name}={settings.text(name)[:40]}, {harm}"
        findings.append(Finding(PROBLEM, "NCCL", text, remedy))
    findings += _check_excluded_nics(ports)
    yield from findings or [Finding(OK, "NCCL", "no setting keeps traffic off a NIC or NVLink")]


def _check_sources(device: str, sources: list[CounterSource], provider: str) -> Finding:
    """List what the sources of one device's counters give. `provider` is where they come from."""
    samples = [source.read() for source in sources]
    present = {kind for sample in samples for kind, _ in sample.counts}
    readable = [kind.value for kind in CounterKind if kind in present]
    if any(sample.rate is not None for sample in samples):
        readable.append("the negotiated rate")
    if readable:
        return Finding(OK, f"{device} counters", "; ".join(readable))
    remedy = (
        "Slow links are still found, from timings alone. To learn why a link is slow, give the "
        f"job access to {provider}."
    )
    return Finding(NOTE, f"{device} counters", "none can be read", remedy)


def _harmful_settings(settings: NcclSettings, ports: list[sysfs.Port]) -> Iterator[tuple[str, str]]:
    """Yield the name of each setting that does harm on this machine, and the harm."""
    net = settings.text("NCCL_NET").lower()
    has_efa = any(port.link_layer == "EFA" for port in ports)
    if net == "socket":
        yield "NCCL_NET", _USES_SOCKETS
    elif has_efa and net == "ib":
        yield "NCCL_NET", "NCCL does not use EFA"
    if has_efa and settings.text("NCCL_NET_PLUGIN").lower() == "none":
        yield "NCCL_NET_PLUGIN", _USES_SOCKETS
    if settings.number("NCCL_IB_DISABLE", 0) and not has_efa:
        yield "NCCL_IB_DISABLE", _USES_SOCKETS
    if settings.number("NCCL_P2P_DISABLE", 0) == 1:
        yield "NCCL_P2P_DISABLE", _SKIPS_NVLINK
    elif not settings.uses_nvlink:
        yield "NCCL_P2P_LEVEL", _SKIPS_NVLINK
    if settings.level("NCCL_NET_GDR_LEVEL", PathType.PXB) < PathType.PIX:
        yield "NCCL_NET_GDR_LEVEL", "every NIC's data is copied through the host"
    for name in ("NCCL_MAX_NCHANNELS", "NCCL_MAX_P2P_NCHANNELS"):
        if 0 < settings.number(name, 0) < _MIN_NCCL_CHANNELS:
            yield name, "too few channels are left to fill the links"
    for name, step in (("TORCH_NCCL_BLOCKING_WAIT", "round"), ("CUDA_LAUNCH_BLOCKING", "launch")):
        if os.environ.get(name, "").strip() == "1":
            yield name, f"the host waits for every {step}"


def _check_excluded_nics(ports: list[sysfs.Port]) -> Iterator[Finding]:
    """Report the NICs that NCCL_IB_HCA leaves out although they are as fast as one in use."""
    excluded = [port for port in ports if "NCCL_IB_HCA" in port.unused_because]
    slowest_in_use = min((port.rate for port in ports if not port.unused_because), default=0)
    if names := [port.name for port in excluded if port.rate >= slowest_in_use]:
        level = PROBLEM if len(ports) - len(excluded) < 2 else NOTE
        remedy = "Add each NIC that is on the training network to NCCL_IB_HCA."
        yield Finding(level, "NCCL", f"NCCL_IB_HCA leaves out {', '.join(names)}", remedy)


def _installed_version(package: str) -> str:
    """Return a package's version, or "" if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""
