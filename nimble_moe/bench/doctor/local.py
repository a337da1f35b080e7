"""What one process can see: versions, the hook, counters, and NCCL's settings."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

from nimble_kernels import TRITON, choose_kernels
from nimble_moe import __version__
from nimble_moe.bench.doctor import NOTE, OK, PROBLEM, Finding
from nimble_moe.monitor.counters import Kind, Source
from nimble_moe.topology import sysfs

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
# A variable, the values that do harm, and the harm.
_HARMFUL = {
    "NCCL_IB_DISABLE": (("1",), "NCCL sends over sockets, and not over the RDMA NICs"),
    "NCCL_NET": (("socket",), "NCCL sends over sockets, and not over the RDMA NICs"),
    "NCCL_P2P_DISABLE": (("1",), "relays between GPUs go through the host, and not over NVLink"),
    "NCCL_P2P_LEVEL": (
        ("0", "loc"),
        "relays between GPUs go through the host, and not over NVLink",
    ),
    "NCCL_NET_GDR_LEVEL": (("0", "loc"), "every NIC's data is copied through the host"),
    "NCCL_MAX_NCHANNELS": (("1", "2", "3"), "too few channels are left to fill the links"),
    "NCCL_MAX_P2P_NCHANNELS": (("1", "2", "3"), "too few channels are left to fill the links"),
    "TORCH_NCCL_BLOCKING_WAIT": (("1",), "the host waits for every round"),
    "CUDA_LAUNCH_BLOCKING": (("1",), "the host waits for every launch"),
}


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
    settings, findings = _nccl_files() | {k: (v, "Unset it.") for k, v in os.environ.items()}, []
    for name, (harmful, harm) in _HARMFUL.items():
        value, remedy = settings.get(name, ("", ""))
        if value.strip().lower() in harmful:
            findings.append(Finding(PROBLEM, "NCCL", f"with {name}={value}, {harm}", remedy))
    ports = sysfs.ports()
    left_out = [port for port in ports if "NCCL_IB_HCA" in port.unused_because]
    slowest = min((port.rate for port in ports if not port.unused_because), default=0)
    if names := [port.name for port in left_out if port.rate >= slowest]:
        level = PROBLEM if len(ports) - len(left_out) < 2 else NOTE
        remedy = "Add those that are on the training network."
        findings.append(
            Finding(level, "NCCL", f"NCCL_IB_HCA leaves out {', '.join(names)}", remedy)
        )
    yield from findings or [Finding(OK, "NCCL", "no setting defeats multi-rail")]


def _nccl_files() -> dict[str, tuple[str, str]]:
    """NCCL reads these too."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    settings = {}
    for path in (sysfs.ROOT / "etc/nccl.conf", Path(own)):
        for name, _, value in (line.partition("=") for line in sysfs.read(path).splitlines()):
            settings[name] = value, f"Remove it from {path}."
    return settings


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""
