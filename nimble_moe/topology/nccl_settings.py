"""NCCL's settings, found and parsed as NCCL 2.30.7 does it (src/misc/param.cc).

A line that NCCL would not understand is not understood here either. It gets a note instead.
"""

import ctypes
import os
import re
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nimble_moe.errors import NimbleError
from nimble_moe.topology.devices import PathType

VERSION_READ = 23007  # as ncclGetVersion counts
_MOST_BYTES, _MOST_NOTES = 1 << 20, 3
_INTEGER = re.compile(r"\s*([+-]?)(?:0[xX]([\da-fA-F]{1,16})|(0[0-7]{0,22})|(\d{1,19}))", re.ASCII)
_PLAIN_LINE = re.compile(r"[A-Z\d_]+=[^\s\"']*")
_NUMBERED_LEVELS = (PathType.LOC, PathType.PIX, PathType.PXB, PathType.PHB, PathType.SYS)

_getenv = ctypes.CDLL(None).getenv
_getenv.restype = ctypes.c_char_p


class NicRules(NamedTuple):
    """What decides the NICs of a GPU. The defaults are NCCL's."""

    version: int = VERSION_READ
    pxn: bool = True  # a GPU may reach a NIC through the GPU next to it
    pxn_to_receivers_rail: bool = True  # and sends do, to stay on the receiver's rail
    pxn_level: int = PathType.P2C  # how near the NIC that GPU must be
    gpu_direct_level: int = PathType.P2C
    merge_ports: bool = True
    most_per_gpu: int = 0  # 0 shares the nearest NICs out among their GPUs


class NcclSettings:
    """The environment, then NCCL_CONF_FILE or ~/.nccl.conf, then /etc/nccl.conf: the first wins."""

    def __init__(self, root: Path) -> None:
        self.notes: list[str] = []
        self._in_files: dict[str, tuple[str, Path]] = {}
        own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
        for path in (Path(own), root / "etc/nccl.conf"):
            with suppress(OSError):
                self._read(path)

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise NimbleError(f"{path} is over 1 MiB, too large to hold NCCL's settings")
        for number, line in enumerate(os.fsdecode(raw).split("\n"), 1):
            name, equals, value = (line := line.removesuffix("\r")).partition("=")
            if equals and not name.startswith("#"):
                self._in_files.setdefault(name, (value, path))
            is_meant = "NCCL_" in re.sub(r"\0|#[^\r]*", "", line).upper()
            if is_meant and not _PLAIN_LINE.fullmatch(line) and len(self.notes) < _MOST_NOTES:
                self.notes.append(
                    f"NCCL may not read line {number} of {path}, {reprlib.repr(line)}, as it is "
                    "meant. Write NCCL_NAME=value in ASCII, alone on its line and without quotes."
                )

    def text(self, name: str) -> str:
        if name in os.environ:
            return os.environ[name]
        if name in self._in_files:
            return self._in_files[name][0]
        # Network plugins set variables as NCCL starts, and os.environ does not see those.
        return os.fsdecode(_getenv(name.encode()) or b"")

    def file_of(self, name: str) -> Path | None:
        """The file that a setting comes from, if it does."""
        return None if name in os.environ else self._in_files.get(name, ("", None))[1]

    def number(self, name: str, default: int) -> int:
        """As C's strtoll reads it, so "1 # why" is 1 and "true" is 0."""
        if not (text := self.text(name)):
            return default
        if not (match := _INTEGER.match(text)):
            return 0
        sign, hexadecimal, octal, decimal = match.groups()
        return int(
            sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10
        )

    def level(self, name: str, default: PathType) -> PathType:
        """A path type, given by name or by its old number."""
        if (text := self.text(name))[:1].isdecimal():
            return _NUMBERED_LEVELS[min(self.number(name, 0), len(_NUMBERED_LEVELS) - 1)]
        return PathType.__members__.get(text, default)

    @property
    def uses_nvlink(self) -> bool:
        disabled = self.number("NCCL_P2P_DISABLE", 0) == 1
        return not disabled and self.level("NCCL_P2P_LEVEL", PathType.NVL) > PathType.LOC

    def nvlink_domain(self, cluster: str, clique: int) -> str:
        """A name for the GPUs that NCCL joins by NVLink across hosts, or "" if it joins none."""
        cumem = self.number("NCCL_CUMEM_ENABLE", -2)  # which asks the driver
        if not (cluster and self.number("NCCL_MNNVL_ENABLE", 2) and (cumem > 0 or cumem == -2)):
            return ""
        if (given := self.number("NCCL_MNNVL_UUID", -1)) != -1:
            cluster = str(given)
        if (given := self.number("NCCL_MNNVL_CLIQUE_ID", -1)) >= 0:
            clique = given
        return cluster if self.number("NCCL_MNNVL_CROSS_CLIQUE", 0) else f"{cluster}.{clique}"

    def nic_rules(self) -> NicRules:
        version, policy = loaded_version(), self.text("NCCL_NETDEVS_POLICY").lower()
        most = re.match(r"max:(\d{1,9})", policy)
        most_per_gpu = 1 << 30 if policy == "all" else int(most[1]) if most else 0
        pxn = self.number("NCCL_PXN_DISABLE", 0) != 1
        pxn_c2c = self.number("NCCL_PXN_C2C", version >= 22800)
        gpu_direct = PathType.P2C if self.number("NCCL_NET_GDR_C2C", 1) else PathType.PXB
        merges = self.text("NCCL_NET_MERGE_LEVEL") != "LOC"
        return NicRules(
            version,
            pxn,
            pxn and self.number("NCCL_P2P_PXN_LEVEL", 2) in (1, 2),
            PathType.P2C if pxn_c2c else PathType.PXB,
            self.level("NCCL_NET_GDR_LEVEL", gpu_direct),
            merges and self.number("NCCL_IB_MERGE_NICS", 1) != 0,
            most_per_gpu if version >= 22800 else 0,
        )

    def why_unused(self, device: str, port: str, link_layer: str) -> str:
        """The setting that keeps NCCL off an RDMA port, or ""."""
        if link_layer == "EFA":  # NCCL reaches it through a plugin, which knows no NCCL_IB_*
            if self.text("NCCL_NET_PLUGIN").lower() == "none":
                return "NCCL_NET_PLUGIN is none"
            if self.text("NCCL_NET").lower() == "ib":
                return "NCCL_NET is IB"
        elif self.number("NCCL_IB_DISABLE", 0):
            return "NCCL_IB_DISABLE is set"
        elif not self._selects(device, port):
            return "NCCL_IB_HCA does not select it"
        return "NCCL_NET is Socket" if self.text("NCCL_NET").lower() == "socket" else ""

    def _selects(self, device: str, port: str) -> bool:
        """In NCCL_IB_HCA, "^" excludes, "=" matches whole names, and ":2" names a port."""
        setting = self.text("NCCL_IB_HCA")
        excludes, setting = setting.startswith("^"), setting.removeprefix("^")
        whole, setting = setting.startswith("="), setting.removeprefix("=")
        entries = [entry.split(":") for entry in setting.split(",") if entry.partition(":")[0]]
        listed = any(
            (device == name if whole else device.startswith(name))
            and "".join(rest[:1]).strip() in ("", port)
            for name, *rest in entries
        )
        return (listed or not entries) != excludes


def loaded_version() -> int:
    """That of the NCCL in this process. If there is none, the one whose source was read."""
    version = ctypes.c_int(VERSION_READ)
    with suppress(OSError):
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(version))
    return version.value
