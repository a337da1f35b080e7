"""The format of a recording: a folder, with a file for each rank of one group.

A file is MAGIC and then frames. A frame is its length and its CRC-32, as little-endian uint32, and
then zlib data: a line of JSON, and the bytes of an array. The first frame is the header. Files only
grow, so after a crash a reader takes the calls that are whole on every rank.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nimble_moe.errors import NimbleError, name_ranks
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

FORMAT_VERSION = 1
MAGIC = b"nimble-moe recording\n"
SUFFIX = ".nimble"
_FRAME = struct.Struct("<II")
_MOST_BYTES = 1 << 28  # of one frame
_DTYPES = ("<i2", "<i4", "<i8")


def frame(facts: dict[str, Any], array: np.ndarray) -> bytes:
    array = array.astype(array.dtype.newbyteorder("<"))
    facts = facts | {"dtype": array.dtype.str, "shape": array.shape}
    body = zlib.compress(json.dumps(facts).encode() + b"\n" + array.tobytes(), 1)
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def header(topology: Topology, ranks: list[int], rank: int) -> bytes:
    """`topology` is of the group alone, `ranks` are the job's numbers, and `rank` is a place."""
    facts = {"version": FORMAT_VERSION, "topology": topology.to_dict(), "rank": rank}
    return MAGIC + frame(facts, np.array(ranks, np.int32))


class Call(NamedTuple):
    layer: str
    workload: np.ndarray | Routing  # bytes [sources, destinations], or each rank's expert ids
    row_bytes: int
    slow: dict[str, float]  # the bytes a second that each slow link delivered


@dataclass(frozen=True, eq=False)
class Recording:
    """Calls are unpacked one at a time."""

    folder: Path
    topology: Topology
    _frames: list[tuple[bytes, ...]]  # [calls][ranks]

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, call: int) -> Call:
        frames = self._frames[call]
        try:
            (facts, _), *_ = parts = [_unpack(body) for body in frames]
            return _call(facts, [array.astype(np.int64) for _, array in parts])
        except (ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
            raise NimbleError(f"Recording {str(self.folder)!r} is damaged: {error}.") from None

    @cached_property
    def dispatches(self) -> list[int]:
        """The calls that hold routing."""
        return [i for i, frames in enumerate(self._frames) if _facts(frames[0]).get("experts")]

    def as_found(self) -> Topology:
        """The topology, with the links that were slow at the last call."""
        rates = dict(self.topology.overrides)
        for link, rate in self[-1].slow.items():
            owner, dot, ports = link.rpartition(".")  # a GPU may stripe over "nic0+nic1"
            rates |= {owner + dot + port: rate / len(ports.split("+")) for port in ports.split("+")}
        return replace(self.topology, overrides=tuple(sorted(rates.items())))


def is_recording(path: Path) -> bool:
    return path.is_dir() or path.suffix == SUFFIX


def read_recording(path: Path) -> Recording:
    """From its folder, from any file in it, or from a folder that holds just that one."""
    try:
        folder = _find(path)
        files = [_read_file(file) for file in sorted(folder.glob(f"*{SUFFIX}"))]
        (facts, ranks), _ = files[0]
        calls = {own["rank"]: frames for (own, _), frames in files}
        if absent := [rank for i, rank in enumerate(ranks.tolist()) if i not in calls]:
            raise NimbleError(f"It lacks {name_ranks(absent)}. Copy every node's files into it.")
        if len(files) > len(ranks) or any(
            own["topology"] != facts["topology"] for (own, _), _ in files
        ):
            raise NimbleError("It mixes the files of several runs. Keep one for each rank.")
        topology = Topology.from_dict(facts["topology"])
        whole = set.intersection(*map(set, calls.values()))
        if not whole or topology.ranks != len(ranks):
            raise NimbleError("No call is whole in it. Record for longer, or raise record_bytes.")
        frames = [tuple(calls[rank][n] for rank in range(len(ranks))) for n in sorted(whole)]
        return Recording(folder, topology, frames)
    except NimbleError as error:
        raise NimbleError(f"Recording {str(path)!r}: {error}") from None
    except (OSError, ValueError, KeyError, TypeError, zlib.error) as error:
        raise NimbleError(f"Recording {str(path)!r} cannot be read: {error}.") from None


def _find(path: Path) -> Path:
    if not path.is_dir():
        path.stat()
        return path.parent
    if any(path.glob(f"*{SUFFIX}")):
        return path
    found = sorted({file.parent for file in path.glob(f"*/*{SUFFIX}")})
    if len(found) != 1:
        listed = ", ".join(folder.name for folder in found[-4:])
        raise NimbleError(
            f"It holds {len(found)} recordings. Name one, such as: {listed}."
            if found
            else f"It holds no {SUFFIX} file. Name the folder that Config.record was set to."
        )
    return found[0]


def _read_file(path: Path) -> tuple[tuple[dict[str, Any], np.ndarray], dict[int, bytes]]:
    """Its header, and its frames by their call's number."""
    data = path.read_bytes()
    bodies = _bodies(data) if data.startswith(MAGIC) else iter(())
    if (first := next(bodies, None)) is None:
        raise NimbleError(f"{path.name} is not a recording, or was cut off in its header.")
    facts, ranks = _unpack(first)
    if facts["version"] != FORMAT_VERSION:
        raise NimbleError(f"Its format is version {facts['version']}. Upgrade nimble-moe.")
    return (facts, ranks), {_facts(body)["call"]: body for body in bodies}


def _facts(body: bytes) -> dict[str, Any]:
    """Without unpacking the array."""
    return json.loads(zlib.decompressobj().decompress(body, 1 << 16).split(b"\n", 1)[0])


def _bodies(data: bytes) -> Iterator[bytes]:
    at = len(MAGIC)
    while at + _FRAME.size < len(data):
        length, checksum = _FRAME.unpack_from(data, at)
        at += _FRAME.size + length
        if not length or zlib.crc32(body := data[at - length : at]) != checksum:
            return
        yield body


def _unpack(body: bytes) -> tuple[dict[str, Any], np.ndarray]:
    line, _, data = zlib.decompressobj().decompress(body, _MOST_BYTES).partition(b"\n")
    facts = json.loads(line)
    if facts["dtype"] not in _DTYPES:
        raise ValueError("a frame holds no integers")
    return facts, np.frombuffer(data, facts["dtype"]).reshape(facts["shape"])


def _call(facts: dict[str, Any], arrays: list[np.ndarray]) -> Call:
    experts, row_bytes, size = int(facts["experts"]), int(facts["row_bytes"]), len(arrays)
    if experts:
        fits = experts % size == 0 and 0 < experts <= 1 << 20
        fits &= all(ids.ndim == 2 and ((ids >= -1) & (ids < experts)).all() for ids in arrays)
    else:
        fits = all(row.shape == (size,) and row.min() >= 0 for row in arrays)
    slow = {str(link): float(rate) for link, rate in facts["slow"].items()}
    if not fits or row_bytes < 1 or not all(0 < rate < 1e15 for rate in slow.values()):
        raise ValueError("a call's numbers are out of range")
    workload = Routing(experts, arrays) if experts else np.stack(arrays)
    return Call(str(facts["layer"]), workload, row_bytes, slow)
