"""NCCL's settings, found and parsed as NCCL 2.30.7 does it (src/misc/param.cc).

The aim is to predict NCCL, not to guess what the user meant. So a config line that NCCL misreads
is misread here in the same way, and gets a note.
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

REFERENCE_VERSION = 23007  # the NCCL whose source this follows, as ncclGetVersion writes it
_MAX_FILE_BYTES = 1 << 20
_MAX_NOTES = 3
_ALL_NICS = 1 << 30  # more than any host has
# A sign, then hexadecimal, octal or decimal digits.
_INTEGER = re.compile(r"\s*([+-]?)(?:0[xX]([\da-fA-F]{1,16})|(0[0-7]{0,22})|(\d{1,19}))", re.ASCII)
_WELL_FORMED_LINE = re.compile(r"[A-Z\d_]+=[^\s\"']*")
_NUMBERED_LEVELS = (PathType.LOC, PathType.PIX, PathType.PXB, PathType.PHB, PathType.SYS)

_getenv = ctypes.CDLL(None).getenv
_getenv.restype = ctypes.c_char_p


class NicRules(NamedTuple):
    """The settings that decide which NICs a GPU uses. The defaults are NCCL's."""

    version: int = REFERENCE_VERSION  # NCCL's version
    pxn: bool = True  # whether a GPU may reach a NIC through a local peer that is next to the NIC
    pxn_to_receivers_rail: bool = True  # whether sends use PXN to leave on the receiver's rail
    pxn_level: int = PathType.P2C  # the farthest that the local peer may be from the NIC
    gpu_direct_level: int = PathType.P2C  # the farthest path on which GPUDirect RDMA is used
    merge_ports: bool = True  # whether the ports of one adapter count as one NIC
    max_nics_per_gpu: int = 0  # with 0, the nearest NICs are divided among their GPUs


class _FileSetting(NamedTuple):
    value: str
    file: Path


class NcclSettings:
    """The NCCL settings of this process.

    The first source that has a setting wins: the environment, then NCCL_CONF_FILE or else
    ~/.nccl.conf, then /etc/nccl.conf. The files are read once, by the constructor.

    Args:
        root: The folder that holds etc/nccl.conf, which is "/" outside tests.

    Attributes:
        notes: Warnings about the first few config lines that NCCL may misread.

    Raises:
        NimbleError: If a config file is over 1 MiB.
    """

    def __init__(self, root: Path) -> None:
        self.notes: list[str] = []
        self._in_files: dict[str, _FileSetting] = {}
        user_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
        for path in (Path(user_file), root / "etc/nccl.conf"):
            with suppress(OSError):
                self._read_file(path)

    def _read_file(self, path: Path) -> None:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
        if len(raw) > _MAX_FILE_BYTES:
            raise NimbleError(f"{path} is over 1 MiB, too large to be an NCCL config file")
        for number, line in enumerate(os.fsdecode(raw).split("\n"), 1):
            line = line.removesuffix("\r")
            name, equals, value = line.partition("=")
            if equals and not name.startswith("#"):
                self._in_files.setdefault(name, _FileSetting(value, path))
            if _is_malformed_setting(line) and len(self.notes) < _MAX_NOTES:
                self.notes.append(
                    f"NCCL may not read line {number} of {path}, {reprlib.repr(line)}, as it is "
                    "meant. Write NCCL_NAME=value in ASCII, alone on its line and without quotes."
                )

    def text(self, name: str) -> str:
        """Return the value of the setting `name`, or "" if it is not set."""
        if name in os.environ:
            return os.environ[name]
        if name in self._in_files:
            return self._in_files[name].value
        # Network plugins call setenv while NCCL starts, and os.environ does not see that.
        return os.fsdecode(_getenv(name.encode()) or b"")

    def file_of(self, name: str) -> Path | None:
        """Return the config file that the setting `name` comes from, or None if it is from none."""
        if name in os.environ or name not in self._in_files:
            return None
        return self._in_files[name].file

    def number(self, name: str, default: int) -> int:
        """Read an integer setting as C's strtoll does, so that "1 # why" is 1 and "true" is 0.

        Args:
            name: The setting's name.
            default: The result if the setting is unset or empty.

        Returns:
            The number at the start of the value, or 0 if there is none.
        """
        if not (text := self.text(name)):
            return default
        if not (match := _INTEGER.match(text)):
            return 0
        sign, hexadecimal, octal, decimal = match.groups()
        if hexadecimal:
            return int(sign + hexadecimal, 16)
        return int(sign + octal, 8) if octal else int(sign + decimal)

    def level(self, name: str, default: PathType) -> PathType:
        """Read a setting such as NCCL_P2P_LEVEL, which is a path type or its legacy number.

        Args:
            name: The setting's name.
            default: The result if the setting is unset or names no path type.

        Returns:
            The path type.
        """
        text = self.text(name)
        if text[:1].isdecimal():
            return _NUMBERED_LEVELS[min(self.number(name, 0), len(_NUMBERED_LEVELS) - 1)]
        return PathType.__members__.get(text, default)

    @property
    def uses_nvlink(self) -> bool:
        """Whether the settings let NCCL send over NVLink."""
        is_disabled = self.number("NCCL_P2P_DISABLE", 0) == 1
        return not is_disabled and self.level("NCCL_P2P_LEVEL", PathType.NVL) > PathType.LOC

    def nvlink_domain(self, cluster: str, clique: int) -> str:
        """Identify a GPU's multi-node NVLink (MNNVL) domain.

        Args:
            cluster: The GPU's cluster UUID from NVML, or "".
            clique: The GPU's clique id from NVML.

        Returns:
            A name that is equal for the GPUs that NCCL joins by NVLink across hosts, or "" if NCCL
            uses no NVLink between this GPU and other hosts.
        """
        cumem = self.number("NCCL_CUMEM_ENABLE", -2)  # -2 means "if the driver supports it"
        has_cumem = cumem > 0 or cumem == -2
        if not (cluster and self.number("NCCL_MNNVL_ENABLE", 2) and has_cumem):
            return ""
        if (forced_cluster := self.number("NCCL_MNNVL_UUID", -1)) != -1:
            cluster = str(forced_cluster)
        if (forced_clique := self.number("NCCL_MNNVL_CLIQUE_ID", -1)) >= 0:
            clique = forced_clique
        return cluster if self.number("NCCL_MNNVL_CROSS_CLIQUE", 0) else f"{cluster}.{clique}"

    def nic_rules(self) -> NicRules:
        """Collect the settings that decide a GPU's NICs, with the loaded NCCL's defaults."""
        version = loaded_version()
        pxn = self.number("NCCL_PXN_DISABLE", 0) != 1
        pxn_c2c = self.number("NCCL_PXN_C2C", version >= 22800)
        default_gdr_level = PathType.P2C if self.number("NCCL_NET_GDR_C2C", 1) else PathType.PXB
        may_merge = self.text("NCCL_NET_MERGE_LEVEL") != "LOC"
        return NicRules(
            version=version,
            pxn=pxn,
            pxn_to_receivers_rail=pxn and self.number("NCCL_P2P_PXN_LEVEL", 2) in (1, 2),
            pxn_level=PathType.P2C if pxn_c2c else PathType.PXB,
            gpu_direct_level=self.level("NCCL_NET_GDR_LEVEL", default_gdr_level),
            merge_ports=may_merge and self.number("NCCL_IB_MERGE_NICS", 1) != 0,
            max_nics_per_gpu=self._max_nics_per_gpu() if version >= 22800 else 0,
        )

    def _max_nics_per_gpu(self) -> int:
        policy = self.text("NCCL_NETDEVS_POLICY").lower()
        if policy == "all":
            return _ALL_NICS
        match = re.match(r"max:(\d{1,9})", policy)
        return int(match[1]) if match else 0

    def why_unused(self, device: str, port: str, link_layer: str) -> str:
        """Find the setting that keeps NCCL from using an RDMA port.

        Args:
            device: The device's name, such as "mlx5_0".
            port: The port's number, such as "1".
            link_layer: "InfiniBand", "Ethernet" or "EFA".

        Returns:
            A clause such as "NCCL_IB_DISABLE is set", or "" if no setting excludes the port.
        """
        if link_layer == "EFA":  # NCCL reaches EFA through a plugin, which ignores NCCL_IB_*
            if self.text("NCCL_NET_PLUGIN").lower() == "none":
                return "NCCL_NET_PLUGIN is none"
            if self.text("NCCL_NET").lower() == "ib":
                return "NCCL_NET is IB"
        elif self.number("NCCL_IB_DISABLE", 0):
            return "NCCL_IB_DISABLE is set"
        elif not self._ib_hca_selects(device, port):
            return "NCCL_IB_HCA does not select it"
        return "NCCL_NET is Socket" if self.text("NCCL_NET").lower() == "socket" else ""

    def _ib_hca_selects(self, device: str, port: str) -> bool:
        """Apply NCCL_IB_HCA, a list of name prefixes in which ":2" picks a port.

        A leading "^" excludes the listed ports, and "=" before the list matches whole names.
        """
        setting = self.text("NCCL_IB_HCA")
        excludes = setting.startswith("^")
        setting = setting.removeprefix("^")
        is_exact = setting.startswith("=")
        setting = setting.removeprefix("=")

        def matches(entry: str) -> bool:
            name, *fields = entry.split(":")
            listed_port = fields[0].strip() if fields else ""
            name_matches = device == name if is_exact else device.startswith(name)
            return name_matches and listed_port in ("", port)

        entries = [entry for entry in setting.split(",") if entry.partition(":")[0]]
        is_listed = not entries or any(map(matches, entries))
        return is_listed != excludes


def _is_malformed_setting(line: str) -> bool:
    """Return whether a line mentions NCCL_ outside comments, but is not plain NAME=value."""
    without_comments = re.sub(r"\0|#[^\r]*", "", line)  # a UTF-16 file has NULs between letters
    return "NCCL_" in without_comments.upper() and not _WELL_FORMED_LINE.fullmatch(line)


def loaded_version() -> int:
    """Return the version of the NCCL that this process has loaded, or else REFERENCE_VERSION."""
    version = ctypes.c_int(REFERENCE_VERSION)
    with suppress(OSError):
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(version))
    return version.value
