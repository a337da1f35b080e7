"""Turns a preset's name or a file into a topology document.

A file may be JSON, the output of `nvidia-smi topo -m`, or NCCL's XML. The format is detected from
the contents. Files are often pasted from a terminal, so colour codes, launcher prefixes and wrapped
lines are tolerated.
"""

import json
import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import hjson

from nimble_moe.errors import NimbleError, unknown_name_error
from nimble_moe.topology import nccl_xml, smi
from nimble_moe.topology.cluster import describe_cluster
from nimble_moe.topology.document import FORMAT_VERSION, parse
from nimble_moe.topology.host import HostInfo
from nimble_moe.topology.launcher_prefixes import split_launcher_prefixes
from nimble_moe.topology.limits import MAX_NODES
from nimble_moe.topology.presets import PRESETS

__all__ = ["FORMAT_VERSION", "parse", "read", "read_text"]

MAX_FILE_BYTES = 1 << 20
MAX_GPU_NIC_PAIRS = 1 << 18  # summed over the hosts of one file
_ONE_HOST_HINT = "If the hosts are identical, give only one, as FILE:N for N nodes."
_COLOUR_CODE = re.compile(r"(?:\x1b|\^\[)?\[[\d;]*m")  # a paste may have lost the escape character
_TASK_NUMBER = re.compile(r"(rank|default)?[\d,]*")  # a launcher prefix that is not a host name


def read(source: str, ranks: int | None, gpu: str | None = None) -> Any:
    """Read a preset or a file as a topology document.

    Args:
        source: A preset's name, a path, or "-" for standard input. Except with JSON, a suffix such
            as ":4" sets the number of nodes.
        ranks: The job's world size, or None. It sets the number of nodes if `source` has no suffix
            and is not JSON.
        gpu: The GPU model that an nvidia-smi table shows, such as "gb200".

    Returns:
        The document, which `parse` has yet to check.

    Raises:
        NimbleError: If the file cannot be read or understood, or the suffix or `gpu` does not
            apply to it.
    """
    name, suffix = _split_suffix(source)
    num_nodes = int(suffix) if suffix else None
    text = "" if name in PRESETS else read_text(name)
    # A file that starts like JSON is never searched for a table or for XML.
    pasted = "" if text.lstrip().startswith("{") else _COLOUR_CODE.sub("", text)
    if gpu and not smi.recognises(pasted):
        raise NimbleError(
            "Only a table from nvidia-smi topo -m needs the GPU's model, and this is not one. "
            "Remove --gpu, or the gpu argument."
        )
    if preset := PRESETS.get(name):
        for_job = _nodes_for_job(ranks, preset["gpus_per_node"])
        return preset | {"nodes": num_nodes or for_job or preset["nodes"]}
    if nccl_xml.recognises(pasted) or smi.recognises(pasted):
        hosts = _read_hosts(pasted, gpu.lower() if gpu else smi.find_gpu_model(pasted))
        return _describe_hosts(hosts, num_nodes, ranks)
    document = _parse_json(text)
    if suffix:
        raise NimbleError(
            f'The suffix ":{suffix}" does not apply to a JSON file. Remove it, and edit "nodes" in '
            "the file."
        )
    return document


def read_text(name: str) -> str:
    """Read a text file in UTF-8, UTF-16 or UTF-32.

    Args:
        name: A path, which may start with "~", or "-" for standard input.

    Returns:
        The text, with a replacement character for each byte that cannot be decoded.

    Raises:
        NimbleError: If the file is missing, unreadable or over 1 MiB.
    """
    try:
        with open(_expand_path(name), "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise NimbleError(
            f"There is no such file. {unknown_name_error('preset', name, PRESETS)}"
        ) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise NimbleError(f"The file cannot be read: {cause}.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise NimbleError(
            f"The file is over 1 MiB, too large for a topology. Check the path. {_ONE_HOST_HINT}"
        )
    return raw.decode(json.detect_encoding(raw), "replace")


def _expand_path(name: str) -> str:
    return "/dev/stdin" if name == "-" else os.path.expanduser(name)


def _split_suffix(source: str) -> tuple[str, str]:
    """Split "h100:4" into "h100" and "4". A file whose real name ends like that has no suffix."""
    name, colon, suffix = source.rpartition(":")
    has_suffix = name in PRESETS or (
        colon and suffix.isdecimal() and not os.path.exists(_expand_path(source))
    )
    if not has_suffix:
        return source, ""
    if not (suffix.isdecimal() and len(suffix) < 9 and 0 < int(suffix) <= MAX_NODES):
        raise NimbleError(
            f"The node count {reprlib.repr(suffix)} after the colon is not a number from 1 to "
            f"{MAX_NODES}. Write it like h100:4."
        )
    return name, suffix


def _nodes_for_job(ranks: int | None, gpus_per_node: int) -> int | None:
    return -(-ranks // gpus_per_node) if ranks else None


def _describe_hosts(
    hosts: list[HostInfo], num_nodes: int | None, ranks: int | None
) -> dict[str, Any]:
    """Build the document for a file's hosts, resized if `num_nodes` or `ranks` calls for that."""
    if num_nodes:
        size = num_nodes
    elif ranks in (None, sum(len(host.gpus) for host in hosts)):
        size = len(hosts)
    else:
        size = _nodes_for_job(ranks, len(hosts[0].gpus)) or 1
    document = describe_cluster(hosts, min(size, MAX_NODES))
    # Unnamed hosts may be one host that was printed once by each of its ranks.
    is_size_certain = num_nodes or ranks or document["hosts"] or hosts[0].nvlink_domain
    if len(hosts) > 1 and not is_size_certain:
        document["notes"].append(
            f"The file describes a host {size} times, which is taken for {size} nodes. "
            "Add :N to its name for another number."
        )
    return document


def _read_hosts(text: str, gpu_model: str | None) -> list[HostInfo]:
    """Read all hosts in tables or XML. If that fails, retry with wrapped lines joined."""
    lines = text.splitlines()
    try:
        return _collect_hosts(_hosts_by_task(lines, gpu_model))
    except NimbleError:
        if smi.recognises(text) and (joined := smi.join_wrapped_lines(lines)) != lines:
            with suppress(NimbleError):  # the first error describes the file as it was given
                return _collect_hosts(_hosts_by_task(joined, gpu_model))
        raise


def _hosts_by_task(lines: list[str], gpu_model: str | None) -> Iterator[HostInfo]:
    """Separate the lines of a launcher's tasks, and read the hosts that each task printed."""
    lines_of_task: dict[str, list[str]] = {}
    task = ""
    for line in split_launcher_prefixes(lines):
        task = line.task or task  # a line with no prefix continues the previous line
        lines_of_task.setdefault(task, []).append(line.text)

    for task in sorted(lines_of_task, key=_natural_sort_key):
        text = "\n".join(lines_of_task[task])
        is_xml = nccl_xml.recognises(text) and not smi.recognises(text)
        host_name = "" if _TASK_NUMBER.fullmatch(task) else task
        for host in nccl_xml.read(text) if is_xml else smi.read(text, gpu_model):
            if host.nvlink_domain:  # one task printed several hosts, so it names only the domain
                yield replace(host, nvlink_domain=f"{task} {host.nvlink_domain}")
            else:
                yield replace(host, name=host_name)


def _natural_sort_key(name: str) -> str:
    """Pad the numbers in a name, so that gpu-9 sorts before gpu-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _collect_hosts(hosts: Iterator[HostInfo]) -> list[HostInfo]:
    """List the hosts, stopping as soon as they exceed the limit. There must be at least one."""
    collected = []
    num_pairs = 0
    for host in hosts:
        num_pairs += len(host.gpus) * max(len(host.nics), 1)
        if num_pairs > MAX_GPU_NIC_PAIRS:
            raise NimbleError(
                f"The file describes too many devices: its hosts have over {MAX_GPU_NIC_PAIRS} "
                f"pairs of a GPU and a NIC. {_ONE_HOST_HINT}"
            )
        collected.append(host)
    if not num_pairs:
        raise NimbleError(
            "The table has no row for GPU0. Paste the whole output of nvidia-smi topo -m, unedited."
        )
    return collected


def _parse_json(text: str) -> Any:
    """Parse JSON with hjson, as DeepSpeed does, which allows comments and trailing commas."""
    if not text.strip():
        raise NimbleError("The file is empty. Check the command that wrote it.")
    lines = [line.text for line in split_launcher_prefixes(text.split("\n"))]
    text = "\n".join("" if line.startswith("```") else line for line in lines)  # Markdown fences
    try:
        if "{" not in text:  # hjson would accept plain text as a string or an object
            raise ValueError('it has no "{"')
        document = hjson.loads(text, object_pairs_hook=_refuse_repeated_keys)
    except NimbleError:
        raise
    except (ValueError, OverflowError, IndexError, RecursionError) as error:
        raise NimbleError(
            f"The file is not valid JSON ({str(error)[:200]}), NCCL's topology XML, or the output "
            "of nvidia-smi topo -m. In JSON, look for an unclosed bracket or an unquoted word such "
            "as NaN."
        ) from None
    # `nimble-moe topo --json` prints a summary, which has the document inside.
    is_summary = isinstance(document, dict) and "nvlink_pairs" in document
    return document.get("topology") if is_summary else document


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise NimbleError(f"The key {reprlib.repr(key)} appears twice. Keep one.")
        document[key] = value
    return document
