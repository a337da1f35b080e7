"""The format of a recording: a folder, with a file for each rank of one group.

A file is MAGIC and then frames. A frame is its length and its CRC-32, as little-endian uint32, and
then zlib data: a line of JSON, and the bytes of an array. The first frame is the header. Files only
grow, so after a crash a reader takes the calls that are whole on every rank.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nimble_moe.errors import NimbleError, name_ranks, quoted, shorten
from nimble_moe.topology import Topology
from nimble_moe.workloads.limits import MOST_BYTES, MOST_EXPERTS, MOST_NUMBERS, MOST_TRAFFIC
from nimble_moe.workloads.routing import Routing

FORMAT_VERSION = 1
MAGIC = b"nimble-moe recording\n"
SUFFIX = ".nimble"
_FRAME = struct.Struct("<II")
_MOST_HEADER_BYTES, _MOST_FACTS_BYTES = 1 << 24, 1 << 16  # of the JSON in a frame
_MOST_ROW_BYTES = 1 << 31
_DTYPES = ("<i2", "<i4", "<i8")
_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    zlib.error,
)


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
            facts = [_facts(body) for body in frames]
            if (numbers := sum(map(_count, facts))) > MOST_NUMBERS:
                raise NimbleError(
                    f"A call unpacks to {numbers:,} numbers, and may have {MOST_NUMBERS:,}. "
                    "Record a smaller batch."
                )
            return _call(facts, list(map(_array, frames, facts)))
        except NimbleError as error:
            raise NimbleError(f"Recording {quoted(str(self.folder))}: {error}") from None
        except _DAMAGE as error:
            raise _damaged(self.folder, error) from None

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
    return os.path.isdir(path) or path.suffix == SUFFIX


def read_recording(path: Path) -> Recording:
    """From its folder, from any file in it, or from a folder that holds just that one."""
    try:
        folder = _find(path)
        files = [_read_file(file) for file in _files(folder)]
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
        raise NimbleError(f"Recording {quoted(str(path))}: {error}") from None
    except OSError as error:
        raise NimbleError(f"Recording {quoted(str(path))} cannot be read: {error}.") from None
    except _DAMAGE as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> NimbleError:
    return NimbleError(
        f"Recording {quoted(str(path))} is damaged: {shorten(str(error))}. Copy it again from "
        "the job's folder."
    )


def _files(folder: Path, within: str = "") -> list[Path]:
    """Without hidden ones, such as the ._ files in which macOS keeps attributes."""
    return sorted(folder.glob(f"{within}[!.]*{SUFFIX}"))


def _find(path: Path) -> Path:
    if not path.is_dir():
        path.stat()
        path = path.parent
    if _files(path):
        return path
    found = sorted({file.parent for file in _files(path, "*/")})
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
    if not path.is_file():
        raise NimbleError(f"{path.name} is not a regular file. Move it out of the folder.")
    with path.open("rb") as file:
        bodies = _bodies(file) if file.read(len(MAGIC)) == MAGIC else iter(())
        if (first := next(bodies, None)) is None:
            raise NimbleError(
                f"{path.name} is not a recording, or was cut off in its header. Copy it again, "
                "as a binary file."
            )
        facts = _facts(first, _MOST_HEADER_BYTES)
        if facts["version"] != FORMAT_VERSION:
            version = quoted(facts["version"])
            raise NimbleError(f"Its format is version {version}. Upgrade nimble-moe.")
        if len(facts["shape"]) != 1 or _count(facts) > _MOST_HEADER_BYTES // 16:
            raise ValueError("its header has no list of ranks")
        return (facts, _array(first, facts)), {_facts(body)["call"]: body for body in bodies}


def _bodies(file: BinaryIO) -> Iterator[bytes]:
    while len(start := file.read(_FRAME.size)) == _FRAME.size:
        length, checksum = _FRAME.unpack(start)
        if not 0 < length <= MOST_BYTES or zlib.crc32(body := file.read(length)) != checksum:
            return
        yield body


def _facts(body: bytes, most_bytes: int = _MOST_FACTS_BYTES) -> dict[str, Any]:
    """Without unpacking the array. "array_at" is where that begins."""
    line = zlib.decompressobj().decompress(body, most_bytes).partition(b"\n")[0]
    return json.loads(line) | {"array_at": len(line) + 1}


def _count(facts: dict[str, Any]) -> int:
    """The numbers in a frame's array."""
    shape = facts["shape"]
    is_shape = len(shape) <= 2 and all(type(side) is int and side >= 0 for side in shape)
    if facts["dtype"] not in _DTYPES or not is_shape:
        raise ValueError("a frame holds no array of integers")
    return math.prod(shape)


def _array(body: bytes, facts: dict[str, Any]) -> np.ndarray:
    size = facts["array_at"] + _count(facts) * np.dtype(facts["dtype"]).itemsize
    if size > MOST_BYTES:
        raise NimbleError(
            f"A frame unpacks to over {MOST_BYTES >> 20} MiB. Record a smaller batch."
        )
    if len(data := zlib.decompressobj().decompress(body, size + 1)) != size:
        raise ValueError("a frame's array does not have the size that it states")
    return np.frombuffer(data, facts["dtype"], offset=facts["array_at"]).reshape(facts["shape"])


def _call(facts: list[dict[str, Any]], arrays: list[np.ndarray]) -> Call:
    """From each rank's facts and array."""
    experts, row_bytes, size = int(facts[0]["experts"]), int(facts[0]["row_bytes"]), len(arrays)
    if experts > MOST_EXPERTS:
        raise NimbleError(
            f"A call has {quoted(experts)} experts, and may have {MOST_EXPERTS:,}. Record a "
            "smaller layer."
        )
    if any((each["experts"], each["row_bytes"]) != (experts, row_bytes) for each in facts):
        raise NimbleError("It mixes the files of several runs. Keep one run's for each rank.")
    if experts:
        fits = experts % size == 0 and experts > 0
        fits &= all(ids.ndim == 2 and 0 < ids.shape[1] == arrays[0].shape[1] for ids in arrays)
    else:
        fits = all(row.shape == (size,) for row in arrays)
    least, most = (-1, experts - 1) if experts else (0, MOST_TRAFFIC)
    fits &= all(least <= each.min(initial=0) and each.max(initial=0) <= most for each in arrays)
    slow = {str(link): float(rate) for link, rate in facts[0]["slow"].items()}
    fits &= 0 < row_bytes <= _MOST_ROW_BYTES and all(0 < rate < 1e15 for rate in slow.values())
    if not fits:
        raise ValueError("a call's numbers are out of range")
    arrays = [array.astype(np.int64) for array in arrays]
    workload = Routing(experts, arrays) if experts else np.stack(arrays)
    return Call(str(facts[0]["layer"]), workload, row_bytes, slow)
