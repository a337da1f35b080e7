"""The file format in which a job records its calls, and the reader for it.

A recording is a folder with one file for each rank of one group. A file is MAGIC followed by
*frames*. A frame is the length and the CRC-32 of its *body*, as little-endian uint32, and then the
body. A body is zlib data: one line of JSON, the *metadata*, and then the bytes of an integer array.
All metadata has the array's "dtype" and "shape".

The first frame is the header. Its metadata has "version", "topology" and "rank", and its array
lists the group's global ranks. Each further frame is one call, with this metadata:

    "call"       the call's number
    "layer"      the layer's name
    "experts"    the number of experts, or 0 for a plain all-to-all
    "row_bytes"  the size of a row
    "slow"       the bytes a second of each link that was slow, by its cable's name

Readers ignore keys that they do not know, so these optional keys need no new version:

    "unix_time"  when the call was made, by this rank's clock
    "suspects"   the cables that traffic has moved off, but that are not yet confirmed as slow
    "times"      [number, measured, predicted or null] of earlier calls, in microseconds; a time
                 reaches the ranks a call or two late, which is why a later frame holds it

The array of a call is the rank's expert ids [tokens, top_k], or for a plain all-to-all the bytes
that it sent to each rank.

Files are only appended to. So after a crash the reader can still use every call that is complete in
all ranks' files.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nimble_moe.errors import NimbleError, format_ranks, quoted, shorten
from nimble_moe.topology import Topology
from nimble_moe.workloads.limits import MAX_ELEMENTS, MAX_EXPERTS, MAX_FILE_BYTES, MAX_PAIR_BYTES
from nimble_moe.workloads.routing import Routing

FORMAT_VERSION = 1
MAGIC = b"nimble-moe recording\n"
SUFFIX = ".nimble"
_FRAME_PREFIX = struct.Struct("<II")  # the body's length and CRC-32
_DTYPES = ("<i2", "<i4", "<i8")
_MAX_HEADER_METADATA_BYTES = 1 << 24
_MAX_CALL_METADATA_BYTES = 1 << 16
_MAX_RANKS = 1 << 20
_MAX_ROW_BYTES = 1 << 31
_MAX_LINK_RATE = 1e15
_MAX_UNIX_TIME = 1 << 37  # in the year 6325
_MAX_INTEGER = 1 << 53  # for a call's number and its microseconds; floats are exact up to here
# Metadata is used without checking its keys and types first. Bad metadata raises one of these.
_DAMAGE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    zlib.error,
)
_MIXED_RUNS = "The folder mixes the files of several runs. Keep one run's file for each rank."


def encode_frame(metadata: dict[str, Any], array: np.ndarray) -> bytes:
    """Encode one frame.

    Args:
        metadata: The frame's JSON, without "dtype" and "shape".
        array: int16, int32 or int64, with at most two dimensions.

    Returns:
        The bytes to append to a rank's file.
    """
    array = array.astype(array.dtype.newbyteorder("<"))
    metadata = metadata | {"dtype": array.dtype.str, "shape": array.shape}
    body = zlib.compress(json.dumps(metadata).encode() + b"\n" + array.tobytes(), level=1)
    return _FRAME_PREFIX.pack(len(body), zlib.crc32(body)) + body


def encode_header(topology: Topology, ranks: list[int], rank: int) -> bytes:
    """Encode the start of a rank's file.

    Args:
        topology: The topology of the group alone, from `Topology.of_ranks`.
        ranks: The global ranks of the group.
        rank: This rank's position in the group.

    Returns:
        MAGIC and the header frame.
    """
    metadata = {"version": FORMAT_VERSION, "topology": topology.to_dict(), "rank": rank}
    return MAGIC + encode_frame(metadata, np.array(ranks, np.int32))


class RecordedCall(NamedTuple):
    """One dispatch or all-to-all, with the data of all ranks.

    Attributes:
        layer: The layer's name.
        workload: A dispatch's Routing, or an all-to-all's int64 bytes [senders, receivers].
        row_bytes: The size of a row.
        slow_links: The bytes a second that each slow link delivered, by its cable's name.
    """

    layer: str
    workload: np.ndarray | Routing
    row_bytes: int
    slow_links: dict[str, float]


class CallSummary(NamedTuple):
    """What a recording says about a call, apart from its traffic.

    A time runs from the end of the call's count gather to the end of its first exchange.

    Attributes:
        number: The call's number. A job counts from 1, and a slow disk may leave gaps.
        layer: The layer's name.
        slow_links: The bytes a second that each slow link delivered, by its cable's name. A link
            counts from the call at which traffic moved off it, if it was later confirmed as slow.
        unix_time: When the group's first rank made the call, or None.
        measured_seconds: The slowest rank's time, or None if the call was not timed.
        predicted_seconds: The time that the job's cost model expected, or None.
    """

    number: int
    layer: str
    slow_links: dict[str, float]
    unix_time: float | None
    measured_seconds: float | None = None
    predicted_seconds: float | None = None


@dataclass(frozen=True, eq=False)
class Recording:
    """A sequence of RecordedCall. Calls stay compressed, and each is unpacked when it is indexed.

    Attributes:
        folder: The folder with the ranks' files.
        topology: The topology of the recorded group, with every link at its nominal rate.
    """

    folder: Path
    topology: Topology
    _bodies: list[tuple[bytes, ...]]  # [calls][ranks]

    def __len__(self) -> int:
        return len(self._bodies)

    def __getitem__(self, call: int) -> RecordedCall:
        """Unpack a call. This raises NimbleError if the call is damaged or over a limit."""
        bodies = self._bodies[call]
        with _explaining_errors(self.folder):
            return _decode_call(bodies)

    @cached_property
    def summaries(self) -> list[CallSummary]:
        """Each call's slow links and times, which are quick to read since no routing is unpacked.

        Raises:
            NimbleError: If a call is damaged.
        """
        with _explaining_errors(self.folder):
            return _summarize_calls([bodies[0] for bodies in self._bodies])

    def measured_topology(self, call: int = -1) -> Topology:
        """Return the topology, with the measured rates of the links that were slow at one call.

        Args:
            call: The call's position in the recording. The default is the last call.
        """
        rates = dict(self.topology.overrides)
        for cable, rate in self.summaries[call].slow_links.items():
            # A GPU that stripes over several NICs has a cable such as "node0.nic0+nic1".
            node, dot, joined_parts = cable.rpartition(".")
            parts = joined_parts.split("+")
            rates |= {node + dot + part: rate / len(parts) for part in parts}
        return replace(self.topology, overrides=tuple(sorted(rates.items())))


class _RankFile(NamedTuple):
    """The contents of one rank's file."""

    metadata: dict[str, Any]  # of the header frame
    global_ranks: np.ndarray
    bodies: dict[int, bytes]  # by the call's number


def is_recording(path: Path) -> bool:
    """Tell a recording from a traffic file, without reading it.

    Args:
        path: A path that the user gave.

    Returns:
        Whether the path is a folder or ends in SUFFIX.
    """
    return os.path.isdir(path) or path.suffix == SUFFIX


def read_recording(path: Path) -> Recording:
    """Open a recording.

    Args:
        path: The recording's folder, any file in it, or a folder that holds only this recording.

    Returns:
        The calls that are complete in every rank's file, in order.

    Raises:
        NimbleError: If the path does not lead to exactly one recording, if a rank's file is
            missing, damaged or from another run, or if no call is complete.
    """
    with _explaining_errors(path):
        folder = _find_folder(path)
        return _join_ranks(folder, [_read_file(file) for file in _list_files(folder)])


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    """Turn whatever reading raises into a NimbleError that names the recording."""
    try:
        yield
    except NimbleError as error:
        raise NimbleError(f"Recording {quoted(str(path))}: {error}") from None
    except OSError as error:
        raise NimbleError(f"Recording {quoted(str(path))} cannot be read: {error}.") from None
    except _DAMAGE_ERRORS as error:
        raise NimbleError(
            f"Recording {quoted(str(path))} is damaged: {shorten(str(error))}. Copy it again from "
            "the job's folder."
        ) from None


def _list_files(folder: Path, subfolders: str = "") -> list[Path]:
    """List rank files, without hidden ones such as the ._ files that macOS adds to archives."""
    return sorted(folder.glob(f"{subfolders}[!.]*{SUFFIX}"))


def _find_folder(path: Path) -> Path:
    if not path.is_dir():
        path.stat()  # raises OSError if the file does not exist
        path = path.parent
    if _list_files(path):
        return path
    folders = sorted({file.parent for file in _list_files(path, subfolders="*/")})
    if not folders:
        raise NimbleError(
            f"The folder holds no {SUFFIX} file. Give the folder that NIMBLE_RECORD or "
            "Config.record was set to."
        )
    if len(folders) > 1:
        examples = ", ".join(folder.name for folder in folders[-4:])
        raise NimbleError(
            f"The folder holds {len(folders)} recordings. Give one of its subfolders, such as: "
            f"{examples}."
        )
    return folders[0]


def _read_file(path: Path) -> _RankFile:
    if not path.is_file():
        raise NimbleError(f"{path.name} is not a regular file. Move it out of the folder.")
    with path.open("rb") as file:
        bodies = _read_bodies(file) if file.read(len(MAGIC)) == MAGIC else iter(())
        header_body = next(bodies, None)
        if header_body is None:
            raise NimbleError(
                f"{path.name} is not a recording, or was cut off in its header. Copy it again, "
                "as a binary file."
            )
        metadata = _decode_metadata(header_body, _MAX_HEADER_METADATA_BYTES)
        if metadata["version"] != FORMAT_VERSION:
            raise NimbleError(
                f"This release cannot read {path.name}, which has format version "
                f"{quoted(metadata['version'])}. Upgrade nimble-moe."
            )
        if len(metadata["shape"]) != 1 or _num_elements(metadata) > _MAX_RANKS:
            raise ValueError("its header has no list of ranks")
        return _RankFile(
            metadata,
            global_ranks=_decode_array(header_body, metadata),
            bodies={_decode_metadata(body)["call"]: body for body in bodies},
        )


def _read_bodies(file: BinaryIO) -> Iterator[bytes]:
    """Yield each frame's body, up to the first frame that is incomplete or corrupt."""
    while len(prefix := file.read(_FRAME_PREFIX.size)) == _FRAME_PREFIX.size:
        length, checksum = _FRAME_PREFIX.unpack(prefix)
        if not 0 < length <= MAX_FILE_BYTES:
            return
        body = file.read(length)
        if len(body) < length or zlib.crc32(body) != checksum:  # the CRC of no bytes is 0
            return
        yield body


def _join_ranks(folder: Path, files: list[_RankFile]) -> Recording:
    """Check that the files are one for each rank of one run, and match up their calls."""
    global_ranks = files[0].global_ranks.tolist()
    num_ranks = len(global_ranks)
    bodies_of_rank = {file.metadata["rank"]: file.bodies for file in files}
    if missing := [rank for i, rank in enumerate(global_ranks) if i not in bodies_of_rank]:
        raise NimbleError(
            f"The folder lacks {format_ranks(missing)}. Each rank writes its own file, so copy the "
            "files from every node into this folder."
        )
    if len(files) > num_ranks:
        raise NimbleError(_MIXED_RUNS)
    document = files[0].metadata["topology"]
    if any(file.metadata["topology"] != document for file in files):
        raise NimbleError(_MIXED_RUNS)
    topology = Topology.from_dict(document)
    if topology.ranks != num_ranks:
        raise NimbleError(
            f"Its topology has {topology.ranks} ranks, but its group has {num_ranks}. The files' "
            "headers must describe the group alone. Record the job again."
        )
    complete_calls = set.intersection(*map(set, bodies_of_rank.values()))
    if not complete_calls:
        raise NimbleError(
            "No call is whole in the files of all ranks. Record for longer, or raise "
            "Config.record_bytes."
        )
    bodies = [
        tuple(bodies_of_rank[rank][call] for rank in range(num_ranks))
        for call in sorted(complete_calls)
    ]
    return Recording(folder, topology, bodies)


def _decode_metadata(body: bytes, max_bytes: int = _MAX_CALL_METADATA_BYTES) -> dict[str, Any]:
    """Decode a frame's JSON without unpacking its array, and add "array_offset" to it."""
    line = zlib.decompressobj().decompress(body, max_bytes).partition(b"\n")[0]
    return json.loads(line) | {"array_offset": len(line) + 1}


def _num_elements(metadata: dict[str, Any]) -> int:
    """Return the size of a frame's array, after checking its shape and dtype."""
    shape = metadata["shape"]
    is_shape = len(shape) <= 2 and all(type(side) is int and side >= 0 for side in shape)
    if metadata["dtype"] not in _DTYPES or not is_shape:
        raise ValueError("a frame holds no array of integers")
    return math.prod(shape)


def _decode_array(body: bytes, metadata: dict[str, Any]) -> np.ndarray:
    offset = metadata["array_offset"]
    size = offset + _num_elements(metadata) * np.dtype(metadata["dtype"]).itemsize
    if size > MAX_FILE_BYTES:
        raise NimbleError(
            f"One rank's part of a call unpacks to over {MAX_FILE_BYTES >> 20} MiB, which is the "
            "limit. Record a smaller batch."
        )
    data = zlib.decompressobj().decompress(body, size + 1)
    if len(data) != size:
        raise ValueError("a frame's array does not have the size that it states")
    return np.frombuffer(data, metadata["dtype"], offset=offset).reshape(metadata["shape"])


def _decode_call(bodies: tuple[bytes, ...]) -> RecordedCall:
    """Unpack and check one call, given each rank's frame body."""
    metadata = [_decode_metadata(body) for body in bodies]
    num_elements = sum(map(_num_elements, metadata))
    if num_elements > MAX_ELEMENTS:
        raise NimbleError(
            f"A call unpacks to {num_elements:,} numbers, and the limit is {MAX_ELEMENTS:,}. "
            "Record a smaller batch."
        )
    arrays = list(map(_decode_array, bodies, metadata))

    first = metadata[0]
    num_experts = int(first["experts"])
    row_bytes = int(first["row_bytes"])
    if num_experts > MAX_EXPERTS:
        raise NimbleError(
            f"A call has {quoted(num_experts)} experts, and may have {MAX_EXPERTS:,} at most. "
            "Record a smaller layer."
        )
    if any((item["experts"], item["row_bytes"]) != (num_experts, row_bytes) for item in metadata):
        raise NimbleError(_MIXED_RUNS)
    is_workload = _is_routing(arrays, num_experts) if num_experts else _is_matrix(arrays)
    if not (is_workload and 0 < row_bytes <= _MAX_ROW_BYTES):
        raise ValueError("a call's numbers are out of range")
    arrays = [array.astype(np.int64) for array in arrays]
    workload = Routing(num_experts, arrays) if num_experts else np.stack(arrays)
    return RecordedCall(str(first["layer"]), workload, row_bytes, _slow_links(first))


def _slow_links(metadata: dict[str, Any]) -> dict[str, float]:
    rates = {str(cable): float(rate) for cable, rate in metadata["slow"].items()}
    if not all(0 < rate < _MAX_LINK_RATE for rate in rates.values()):
        raise ValueError("a slow link's rate is out of range")
    return rates


def _summarize_calls(bodies: list[bytes]) -> list[CallSummary]:
    """Decode one rank's frames without their arrays. Later frames complete a call's summary."""
    calls, suspects = {}, {}
    for metadata in map(_decode_metadata, bodies):
        number, unix_time = metadata["call"], metadata.get("unix_time")
        if type(number) is not int or not 0 <= number < _MAX_INTEGER:
            raise ValueError("a call's number is out of range")
        if unix_time is not None and not 0 <= unix_time < _MAX_UNIX_TIME:
            raise ValueError("a call's date is out of range")
        layer = str(metadata["layer"])
        calls[number] = CallSummary(number, layer, _slow_links(metadata), unix_time)
        suspects[number] = metadata.get("suspects", ())
        for timed, measured, predicted in metadata.get("times", ()):
            if timed in calls:  # it is not if some rank's file lacks that call
                calls[timed] = calls[timed]._replace(
                    measured_seconds=_seconds(measured),
                    predicted_seconds=None if predicted is None else _seconds(predicted),
                )
    for later, call in pairwise(reversed(calls.values())):
        for cable in later.slow_links.keys() & suspects[call.number]:
            call.slow_links[cable] = later.slow_links[cable]
    return list(calls.values())


def _seconds(microseconds: float) -> float:
    if not 1 <= microseconds < _MAX_INTEGER:
        raise ValueError("a call's time is out of range")
    return microseconds / 1e6


def _is_routing(arrays: list[np.ndarray], num_experts: int) -> bool:
    """Return whether each rank's array holds valid expert ids, all with the same top-k."""
    return (
        num_experts > 0
        and num_experts % len(arrays) == 0
        and all(ids.ndim == 2 and 0 < ids.shape[1] == arrays[0].shape[1] for ids in arrays)
        and all(_is_within(ids, -1, num_experts - 1) for ids in arrays)
    )


def _is_matrix(rows: list[np.ndarray]) -> bool:
    """Return whether the ranks' arrays form a square matrix of valid byte counts."""
    return all(row.shape == (len(rows),) and _is_within(row, 0, MAX_PAIR_BYTES) for row in rows)


def _is_within(array: np.ndarray, minimum: int, maximum: int) -> bool:
    return minimum <= array.min(initial=0) and array.max(initial=0) <= maximum
