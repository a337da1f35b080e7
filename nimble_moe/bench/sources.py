"""Turns the workloads on a command line into cases, at the sizes that its options ask for.

A *source* is one such workload: a named case, a model, a traffic file or a recording. Each kind
uses only some of the options, so a case comes with the names of those that it used.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nimble_moe.bench.case import Call, Case, Size
from nimble_moe.bench.cases import (
    NAMED_CASES,
    check_topology,
    make_named_case,
    model_routing,
    size_fields_of,
)
from nimble_moe.bench.file_cases import load_case
from nimble_moe.errors import NimbleError, unknown_name_error
from nimble_moe.topology import Topology
from nimble_moe.workloads.files import read_file
from nimble_moe.workloads.model_config import (
    CONFIG_NAME,
    find_config,
    is_model_config,
    read_expert_width,
    read_model,
)
from nimble_moe.workloads.models import EXPERT_WIDTHS, MODELS, Model
from nimble_moe.workloads.recording import is_recording, read_recording
from nimble_moe.workloads.routing import Routing
from nimble_moe.workloads.scaling import scale_matrix, scale_routing

_MODEL_OPTIONS = ("hidden", "experts", "top_k")  # each replaces the field of Model of its name
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# The options that the user gave: fields of Size, "experts" and "top_k".
Given = dict[str, float]


class Source(NamedTuple):
    """One workload of a command line, before it is fitted to a topology.

    Attributes:
        name: Its name or path, as the user wrote it.
        model: The MoE layer, if the workload is a model.
        contents: The bytes of a traffic file. They are kept, since a pipe can be read only once.
        expert_width: The inner size of a model's experts, or 0 if it is not known.
    """

    name: str
    model: Model | None = None
    contents: bytes | None = None
    expert_width: int = 0

    @property
    def is_recording(self) -> bool:
        """Whether the name is the path of a recording."""
        return self.model is None and self.contents is None and self.name not in NAMED_CASES


class SizedCase(NamedTuple):
    """A source's case.

    Attributes:
        case: The case.
        options_used: The names of the options that affect it, whether or not they were given.
    """

    case: Case
    options_used: set[str]


def open_source(name: str, given: Given) -> Source:
    """Find out what a workload's name stands for, and read it if it is a file.

    Args:
        name: A key of NAMED_CASES, or the path of a model, a traffic file or a recording.
        given: The user's options, some of which replace a model's own numbers.

    Raises:
        NimbleError: The name is unknown, the file is unreadable, or the model is invalid.
    """
    shape = {option: int(given[option]) for option in _MODEL_OPTIONS if option in given}
    if name in MODELS:
        model = MODELS[name]
        if shape:
            hidden, experts, top_k = (shape.get(key, getattr(model, key)) for key in _MODEL_OPTIONS)
            model = Model(f"{model.title} with other shapes", hidden, experts, top_k, model.groups)
            model.check()
        return Source(name, model, expert_width=EXPERT_WIDTHS[name])
    if name in NAMED_CASES:
        return Source(name)
    path = Path(name)
    if not path.exists():
        raise _not_found(name)
    if path.is_dir():
        path = find_config(path) or path
    if is_recording(path):
        return Source(name)
    contents = read_file(path)
    if is_model_config(path, contents):
        model = read_model(path, contents, **shape)
        return Source(name, model, expert_width=read_expert_width(contents))
    return Source(name, contents=contents)


def _not_found(name: str) -> NimbleError:
    path = Path(name)
    if _HUB_NAME.fullmatch(name) and not path.parent.exists() and path.suffix != ".json":
        return NimbleError(
            f"There is no file {name!r}, and nothing is downloaded. If it is a model on the "
            f"Hugging Face Hub, give the path that `hf download {name} {CONFIG_NAME}` prints."
        )
    if path.suffix and not re.fullmatch(r"\.\d.*", path.suffix):
        return NimbleError(f"There is no file {name!r}. Check the path.")
    return unknown_name_error("case or file", name, NAMED_CASES)


def make_case(
    source: Source, topology: Topology, size: Size, given: Given, regroup: bool = False
) -> SizedCase:
    """Build a source's case for one group.

    Args:
        source: The workload.
        topology: The group, with one rank for each GPU.
        size: The size of a generated case.
        given: The user's options. A file keeps its own sizes, except for these.
        regroup: Whether a recording may be scaled to another number of ranks.

    Raises:
        NimbleError: A file is invalid, or the workload does not fit the topology.
    """
    check_topology(topology)
    if source.model:
        case = make_named_case(source.name, topology, size, model_routing(source.model))
        return SizedCase(case, {"tokens", *_MODEL_OPTIONS})
    if source.name in NAMED_CASES:
        return SizedCase(make_named_case(source.name, topology, size), size_fields_of(source.name))
    path = Path(source.name)
    own_topology = read_recording(path).topology if regroup and source.is_recording else topology
    case = load_case(path, own_topology, size, source.contents)
    if own_topology.ranks == topology.ranks and not given:
        return SizedCase(case, set())
    return _scale_file_case(case, topology.ranks, given)


def _scale_file_case(case: Case, ranks: int, given: Given) -> SizedCase:
    """Scale all calls of one kind by one factor, which gives the largest the size asked for."""
    largest_tokens = largest_bytes = 0.0
    for step in range(case.num_file_steps):
        workload, row_bytes = case.call(step)
        if not isinstance(workload, Routing):
            regrouped = Call(scale_matrix(workload, ranks), row_bytes)
            largest_bytes = max(largest_bytes, regrouped.busiest_rank_bytes)
        elif workload.num_experts % ranks:
            raise NimbleError(
                f"{ranks} ranks cannot share the {workload.num_experts} experts of {case.title} "
                f"equally. Give --ep a number that divides {workload.num_experts}."
            )
        else:
            mean_tokens = sum(map(len, workload.expert_ids)) / len(workload.expert_ids)
            largest_tokens = max(largest_tokens, mean_tokens)

    used = {"tokens", "hidden"} if largest_tokens else set()
    used |= {"megabytes"} if largest_bytes else set()
    given = {option: value for option, value in given.items() if option in used}
    token_factor = given["tokens"] / largest_tokens if "tokens" in given else 1.0
    byte_factor = given["megabytes"] * 1e6 / largest_bytes if "megabytes" in given else 1.0

    def call(step: int) -> Call:
        workload, row_bytes = case.call(step)
        if not isinstance(workload, Routing):
            return Call(scale_matrix(workload, ranks, byte_factor), row_bytes)
        row_bytes = 2 * int(given["hidden"]) if "hidden" in given else row_bytes
        return Call(scale_routing(workload, ranks, token_factor), row_bytes)

    first = case.workload(0)
    old_ranks = len(first.expert_ids if isinstance(first, Routing) else first)
    changes = [f"{ranks} ranks"] * (ranks != old_ranks)
    changes += [_SIZE_WORDS[option](value) for option, value in given.items()]
    if not changes:
        return SizedCase(case, used)
    scaled = case._replace(
        title=f"{case.title}, scaled to {', '.join(changes)}",
        row_bytes=call(0).row_bytes,
        workload=lambda step: call(step).workload,
        recorded_call=call,
    )
    return SizedCase(scaled, used)


_SIZE_WORDS: dict[str, Callable[[float], str]] = {
    "megabytes": "{:g} MB".format,
    "tokens": "{} tokens a rank".format,
    "hidden": "hidden size {}".format,
}
