"""A preset's name, or a file in any of three forms, as a topology document."""

import json
import re
from pathlib import Path
from typing import Any

from nimble_moe.errors import NimbleError, unknown
from nimble_moe.topology import nccl_xml, smi
from nimble_moe.topology.document import FORMAT_VERSION, MOST_NODES, parse
from nimble_moe.topology.presets import PRESETS

__all__ = ["FORMAT_VERSION", "parse", "read", "read_text"]

MOST_BYTES = 1 << 20
_COLOUR = re.compile(r"(?:\x1b|\^\[)?\[[\d;]*m")  # a copy from a terminal may lose the escape


def read(source: str, ranks: int | None) -> Any:
    """The document that `source` names. "NAME:4" asks for four nodes, and so may `ranks`."""
    name, colon, count = source.rpartition(":")
    if not (name in PRESETS or (colon and count.isdecimal() and not _path(source).exists())):
        name, colon = source, ""
    if colon and not (count.isdecimal() and 0 < int(count[:9]) <= MOST_NODES):
        raise NimbleError(
            f"The node count {count!r} is not a number from 1 to {MOST_NODES}. Write it like "
            f"{name}:4."
        )

    def nodes(gpus: int, usual: int) -> int:
        return int(count) if colon else -(-ranks // gpus) if ranks else usual

    if preset := PRESETS.get(name):
        return preset | {"nodes": nodes(preset["gpus_per_node"], preset["nodes"])}
    text = read_text(name)
    for form in (nccl_xml, smi):
        if not text.lstrip().startswith("{") and form.recognises(plain := _COLOUR.sub("", text)):
            survey = form.read(plain)
            return survey.cluster(nodes(len(survey.gpus), 1))
    document = _json(text)
    if colon:
        raise NimbleError(f'A JSON file has its own "nodes". Edit that, and drop ":{count}".')
    return document


def read_text(name: str) -> str:
    try:
        with _path(name).open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        raise NimbleError(f"There is no such file. {unknown('preset', name, PRESETS)}") from None
    except OSError as error:
        raise NimbleError(f"The file cannot be read: {error.strerror}.") from None
    if len(raw) > MOST_BYTES:
        raise NimbleError("The file is over 1 MiB, too large to be a topology. Check the path.")
    return raw.decode(json.detect_encoding(raw), "replace")


def _path(name: str) -> Path:
    return Path("/dev/stdin" if name == "-" else name).expanduser()


def _json(text: str) -> Any:
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except NimbleError:
        raise
    except (ValueError, RecursionError) as error:
        raise NimbleError(
            f"The file is not valid JSON ({error}). Nor is it NCCL's topology XML, or the output "
            "of nvidia-smi topo -m with its first line."
        ) from None
    is_summary = isinstance(document, dict) and "nvlink_pairs" in document  # from topo --json
    return document.get("topology") if is_summary else document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise NimbleError(f"The key {key!r} appears twice. Keep one.")
        document[key] = value
    return document
