"""A preset's name, or a file in any of three forms, as a topology document."""

import json
import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import hjson

from nimble_moe.errors import NimbleError, unknown
from nimble_moe.topology import nccl_xml, smi
from nimble_moe.topology.cluster import describe_cluster
from nimble_moe.topology.document import FORMAT_VERSION, MOST_NODES, parse
from nimble_moe.topology.presets import PRESETS
from nimble_moe.topology.survey import Survey
from nimble_moe.topology.text import split_launcher_prefixes, strip_launcher_prefixes

__all__ = ["FORMAT_VERSION", "parse", "read", "read_text"]

MOST_BYTES = 1 << 20
MOST_PATHS = 1 << 18  # pairs of a GPU and a NIC of its host, in one file
_ONE_HOST = "For many like hosts, give one, and add :N to the file's name."
_COLOUR = re.compile(r"(?:\x1b|\^\[)?\[[\d;]*m")  # a copy from a terminal may lose the escape


def read(source: str, ranks: int | None, gpu: str | None = None) -> Any:
    """The document that `source` names. "NAME:4" asks for four nodes, and so may `ranks`.

    `gpu` is the model in an nvidia-smi table.
    """
    name, colon, count = source.rpartition(":")
    if not (name in PRESETS or (colon and count.isdecimal() and not os.path.exists(_path(source)))):
        name, colon = source, ""
    if colon and not (count.isdecimal() and len(count) < 9 and 0 < int(count) <= MOST_NODES):
        raise NimbleError(
            f"The node count {reprlib.repr(count)} is not a number from 1 to {MOST_NODES}. "
            "Write it like h100:4."
        )

    def nodes(gpus: int, usual: int) -> int:
        return int(count) if colon else -(-ranks // gpus) if ranks else usual

    text = "" if name in PRESETS else read_text(name)
    plain = "" if text.lstrip().startswith("{") else _COLOUR.sub("", text)
    if gpu and not smi.recognises(plain):
        raise NimbleError("Only a table from nvidia-smi topo -m takes a GPU's name. Leave it out.")
    if preset := PRESETS.get(name):
        return preset | {"nodes": nodes(preset["gpus_per_node"], preset["nodes"])}
    if nccl_xml.recognises(plain) or smi.recognises(plain):
        surveys = _surveys(plain, gpu.lower() if gpu else smi.model_named_in(plain))
        fits = not colon and ranks in (None, sum(len(each.gpus) for each in surveys))
        size = len(surveys) if fits else nodes(len(surveys[0].gpus), 1)
        document = describe_cluster(surveys, min(size, MOST_NODES))
        if len(surveys) > 1 and not (colon or ranks or document["hosts"] or surveys[0].domain):
            document["notes"].append(
                f"The file describes a host {size} times, which is taken for {size} nodes. "
                "Add :N to its name for another number."
            )
        return document
    document = _json(text)
    if colon:
        raise NimbleError(f'A JSON file has its own "nodes". Edit that, and drop ":{count}".')
    return document


def _surveys(text: str, gpu: str | None) -> list[Survey]:
    """Of all hosts in the text. Only if its lines make no sense are they taken to be wrapped."""
    lines = text.splitlines()
    try:
        return list(_within_limit(_by_task(lines, gpu)))
    except NimbleError:
        if smi.recognises(text) and (joined := smi.join_wrapped_lines(lines)) != lines:
            with suppress(NimbleError):
                return list(_within_limit(_by_task(joined, gpu)))
        raise


def _by_task(lines: list[str], gpu: str | None) -> Iterator[Survey]:
    """A launcher mixes the lines of its tasks. One with no prefix is the rest of the last."""
    printed: dict[str, list[str]] = {}
    last = ""
    for task, line in split_launcher_prefixes(lines):
        printed.setdefault(last := task or last, []).append(line)
    for task in sorted(printed, key=lambda task: re.sub(r"\d+", lambda n: n[0].zfill(12), task)):
        text = "\n".join(printed[task])
        is_xml = nccl_xml.recognises(text) and not smi.recognises(text)
        is_host = not re.fullmatch(r"(rank|default)?[\d,]*", task)
        for survey in nccl_xml.read(text) if is_xml else smi.read(text, gpu):
            domain = survey.domain and f"{task} {survey.domain}"
            yield replace(survey, host=task * (is_host and not domain), domain=domain)


def _within_limit(surveys: Iterator[Survey]) -> Iterator[Survey]:
    paths = 0
    for survey in surveys:
        paths += len(survey.gpus) * max(len(survey.nics), 1)
        if paths > MOST_PATHS:
            raise NimbleError(f"It has over {MOST_PATHS} pairs of a GPU and a NIC. {_ONE_HOST}")
        yield survey
    if not paths:
        raise NimbleError("No line has the row of GPU0. Paste the whole table, unedited.")


def read_text(name: str) -> str:
    try:
        with open(_path(name), "rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        raise NimbleError(f"There is no such file. {unknown('preset', name, PRESETS)}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise NimbleError(f"The file cannot be read: {cause}.") from None
    if len(raw) > MOST_BYTES:
        raise NimbleError(f"The file is over 1 MiB. Check the path. {_ONE_HOST}")
    return raw.decode(json.detect_encoding(raw), "replace")


def _path(name: str) -> str:
    return "/dev/stdin" if name == "-" else os.path.expanduser(name)


def _json(text: str) -> Any:
    """Read as DeepSpeed reads its config, so with comments and trailing commas."""
    if not text.strip():
        raise NimbleError("The file is empty. Check the command that wrote it.")
    lines = strip_launcher_prefixes(text.split("\n"))
    text = "\n".join("" if line.startswith("```") else line for line in lines)
    try:
        if "{" not in text:
            raise ValueError("it has no {")
        document = hjson.loads(text, object_pairs_hook=_without_repeats)
    except NimbleError:
        raise
    except (ValueError, OverflowError, IndexError, RecursionError) as error:
        raise NimbleError(
            f"The file is not valid JSON ({str(error)[:200]}). Look for an unclosed bracket, "
            "or a word without quotes such as NaN. Nor is it NCCL's topology XML, or the output of "
            "nvidia-smi topo -m."
        ) from None
    is_summary = isinstance(document, dict) and "nvlink_pairs" in document  # from topo --json
    return document.get("topology") if is_summary else document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise NimbleError(f"The key {reprlib.repr(key)} appears twice. Keep one.")
        document[key] = value
    return document
