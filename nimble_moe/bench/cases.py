"""What is raced or simulated: plain transfers, and dispatch plus combine."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError, unknown
from nimble_moe.planning.fabric import check_size
from nimble_moe.planning.simulator import Workload, rows_of
from nimble_moe.topology import Topology
from nimble_moe.workloads import routing, traffic
from nimble_moe.workloads.files import read_steps
from nimble_moe.workloads.models import MODELS, Model
from nimble_moe.workloads.recording import is_recording, read_recording

DIRECT, NIMBLE = "direct", "nimble-moe"
Entrants = dict[str, Config | None]  # None is the stock path
_ROW_BYTES = 512
_MODEL_ROUTINGS = 4  # that a model's steps take in turn: a large group's takes seconds to make
SIZES = (3, 12, 48, 192)  # megabytes on the busiest rank


class Size(NamedTuple):
    megabytes: float = 48  # of a transfer: what its busiest rank sends or receives
    hot_share: float = 0.9
    tokens: int = 1024  # on the average rank
    hidden: int = 1024  # of bf16 tokens


class Call(NamedTuple):
    """One step of a case."""

    workload: Workload
    row_bytes: int

    @property
    def routed(self) -> bool:
        """Whether it is a dispatch and its combine, rather than one all-to-all."""
        return isinstance(self.workload, routing.Routing)

    @property
    def busiest_rank_bytes(self) -> int:
        return busiest_rank(self.workload) * self.row_bytes

    @property
    def shape(self) -> tuple[int, ...]:
        """The bytes of a row and, for a dispatch, the number of experts and top-k."""
        if not isinstance(self.workload, routing.Routing):
            return (self.row_bytes,)
        return self.row_bytes, self.workload.num_experts, self.workload.expert_ids[0].shape[1]


class Case(NamedTuple):
    title: str
    row_bytes: int  # of every step, unless it is `recorded`
    workload: Callable[[int], Workload]  # for each step
    steps: int = 0  # of a file, after which it starts again
    layer: Callable[[int], str] = "step {}".format
    recorded: Callable[[int], Call] | None = None  # a recording's steps differ in shape and kind

    def call(self, step: int) -> Call:
        return self.recorded(step) if self.recorded else Call(self.workload(step), self.row_bytes)

    def last(self, steps: int) -> "Case":
        """A file's last so many steps."""
        first = max(self.steps - steps, 0)
        return self._replace(
            workload=lambda step: self.workload(first + step),
            layer=lambda step: self.layer(first + step),
            steps=self.steps - first,
            recorded=lambda step: self.call(first + step),
        )


Maker = Callable[[Topology, Size], Case]


def busiest_rank(workload: Workload) -> int:
    """The most rows that one rank sends or receives on the stock path."""
    rows = rows_of(workload)
    return int(max(rows.sum(0).max(), rows.sum(1).max()))


def median_index(values: Sequence[float]) -> int:
    """Where the median is. Of two in the middle, it is the larger."""
    return int(np.argsort(values, kind="stable")[len(values) // 2])


def _transfer(title: str, shape: np.ndarray, size: Size) -> Case:
    rows = np.ceil(shape / busiest_rank(shape) * size.megabytes * 1e6 / _ROW_BYTES).astype(np.int64)
    return Case(title, _ROW_BYTES, lambda step: rows)


def _changing(title: str, shape: Callable[[int], np.ndarray], size: Size) -> Case:
    return Case(title, _ROW_BYTES, lambda step: _transfer(title, shape(step), size).workload(0))


def _need(condition: bool, what: str) -> None:
    if not condition:
        raise NimbleError(f"needs {what}")


def _pair_in_node(topology: Topology, size: Size) -> Case:
    _need(topology.gpus_per_node > 1, "two GPUs in a node")
    return _transfer("one pair inside a node", traffic.one_pair(topology.ranks, 0, 1, 1), size)


def _pair_across(topology: Topology, size: Size) -> Case:
    _need(topology.nodes > 1, "two nodes")
    pair = traffic.one_pair(topology.ranks, 0, topology.gpus_per_node, 1)
    return _transfer("one pair across nodes", pair, size)


def _hotspot(topology: Topology, size: Size) -> Case:
    shape = traffic.hotspot(topology.ranks, 10**9, size.hot_share)
    return _transfer(f"hotspot {size.hot_share:g}", shape, size)


def _uniform(topology: Topology, size: Size) -> Case:
    return _transfer("uniform", traffic.uniform(topology.ranks, 10**9), size)


def _hot_group(topology: Topology, size: Size) -> Case:
    gpus = topology.gpus_per_node * max(topology.network.nodes_per_group, 1)
    _need(topology.ranks >= 2 * gpus, "two groups of nodes")
    shape = np.zeros((topology.ranks,) * 2, np.int64)
    shape[:gpus, gpus : 2 * gpus] = 1
    return _transfer("one group of nodes sends to another", shape, size)


def _rotating(topology: Topology, size: Size) -> Case:
    def shape(step: int) -> np.ndarray:
        hot = step * (topology.gpus_per_node + 1) % topology.ranks
        return traffic.hotspot(topology.ranks, 10**9, size.hot_share, hot)

    return _changing(f"hotspot {size.hot_share:g} that moves every step", shape, size)


def _pattern(title: str, make: Callable[[int, int, int], np.ndarray]) -> Maker:
    return lambda topology, size: _changing(
        title, lambda step: make(step, topology.ranks, 10**6), size
    )


def _routed(title: str, hot_rank: float = 1, exponent: float = 0, ragged: bool = False) -> Maker:
    """Top-8 of the fewest experts, from 128 up, that the ranks share equally."""

    def make(topology: Topology, size: Size) -> Case:
        local, ranks = -(-128 // topology.ranks), topology.ranks
        popularity = routing.zipf(0, local * ranks, exponent)
        popularity[:local] *= hot_rank

        def workload(step: int) -> Workload:
            shares = np.random.default_rng(step).lognormal(0, float(ragged), ranks)
            tokens = np.rint(shares / shares.mean() * size.tokens).astype(int).tolist()
            return routing.skewed(step, tokens, popularity, 8)

        return Case(f"{title}, {local * ranks} experts, top-8", 2 * size.hidden, workload)

    return make


def _in_rows(traffic: np.ndarray) -> Call:
    """Bytes as the widest rows that divide them, and at least as float32 values."""
    row_bytes = max(math.gcd(_ROW_BYTES, int(np.bitwise_or.reduce(traffic, axis=None))), 4)
    return Call(-(-traffic // row_bytes), row_bytes)


def _recorded(path: Path, topology: Topology) -> Case:
    """All of its calls, each with its own kind and shape."""
    recording = read_recording(path)
    if recording.topology.ranks != topology.ranks:
        raise NimbleError(
            f"{path} was recorded on {recording.topology.ranks} ranks, and the topology has "
            f"{topology.ranks}. Give --topology one of that size."
        )

    def call(step: int) -> Call:
        found = recording[step % len(recording)]
        if isinstance(found.workload, routing.Routing):
            return Call(found.workload, found.row_bytes)
        return _in_rows(found.workload)

    return Case(
        f"the recording {recording.folder.name}",
        call(0).row_bytes,
        lambda step: call(step).workload,
        len(recording),
        lambda step: recording[step % len(recording)].layer,
        call,
    )


def _file(path: Path, topology: Topology, size: Size) -> Case:
    if is_recording(path):
        return _recorded(path, topology)
    steps: list = read_steps(path, topology.ranks)
    row_bytes = 2 * size.hidden
    if not isinstance(steps[0], routing.Routing):
        rows, row_bytes = _in_rows(np.stack(steps))
        steps = list(rows)
    return Case(path.name, row_bytes, lambda step: steps[step % len(steps)], len(steps))


def _granite(topology: Topology, size: Size) -> Case:
    _need(32 % topology.ranks == 0, "ranks that share 32 experts equally")
    tokens = [size.tokens] * topology.ranks
    return Case("Granite routing", 2 * size.hidden, lambda step: routing.granite(step, tokens))


def _ragged(topology: Topology, size: Size) -> Case:
    gpus, row_bytes = topology.gpus_per_node, _granite(topology, size).row_bytes
    _need(gpus > 1, "two GPUs in a node")
    shares = [0.9] + [0.1 / (gpus - 1)] * (gpus - 1)
    tokens = [round(share * gpus * size.tokens) for share in shares] * topology.nodes
    title = "Granite routing, 90% of each node's tokens on one rank"
    return Case(title, row_bytes, lambda step: routing.granite(step, tokens))


def _balanced(experts: int, groups: tuple[int, int], top_k: int = 8) -> Maker:
    def make(topology: Topology, size: Size) -> Case:
        _need(experts % topology.ranks == 0, f"ranks that share {experts} experts equally")
        limit = f" within {groups[0]} of {groups[1]} groups" if groups[1] > 1 else ""
        tokens = [size.tokens] * topology.ranks
        return Case(
            f"balanced routing, {experts} experts, top-{top_k}{limit}",
            2 * size.hidden,
            lambda step: routing.balanced(step, tokens, experts, top_k, groups),
        )

    return make


def _model(model: Model) -> Maker:
    def make(topology: Topology, size: Size) -> Case:
        ranks = topology.ranks
        _need(model.experts % ranks == 0, f"ranks that share {model.experts} experts equally")
        routing_of = cache(lambda seed: model.routing(seed, ranks, size.tokens))
        return Case(
            f"{model.title}, balanced routing, {size.tokens} tokens a rank",
            2 * model.hidden,
            lambda step: routing_of(step % _MODEL_ROUTINGS),
        )

    return make


CASES: dict[str, Maker] = {
    "pair-in-node": _pair_in_node,
    "pair-across": _pair_across,
    "hotspot": _hotspot,
    "uniform": _uniform,
    "granite": _granite,
    "granite-ragged": _ragged,
    "balanced-128": _balanced(128, (1, 1)),
    "balanced-256": _balanced(256, (4, 8)),
    "balanced-8": _balanced(8, (1, 1), top_k=2),
    "balanced": _routed("balanced routing"),
    "hot-experts": _routed("Zipf's law over experts", exponent=1),
    "hot-rank": _routed("one rank's experts are four times as popular", hot_rank=4),
    "ragged": _routed("ranks hold unequally many tokens", ragged=True),
    "rotating": _rotating,
    "hot-group": _hot_group,
    "burst": _pattern("bursts between random pairs", traffic.burst),
    "embedding": _pattern("embedding lookup with Zipf keys", traffic.embedding_lookup),
    "halo": _pattern("graph halo exchange", traffic.graph_halo),
}
NAMED = CASES | {name: _model(model) for name, model in MODELS.items()}
USUAL = ("pair-in-node", "pair-across", "hotspot", "uniform", "granite")


def make_cases(names: list[str], topology: Topology, size: Size) -> dict[str, Case]:
    """The named cases and files or, with no names, the usual ones that fit the topology."""
    if topology.ranks < 2:
        raise NimbleError("One rank has nobody to send to. Use a topology of two or more GPUs.")
    check_size(topology.ranks)
    cases = {}
    for name in names or USUAL:
        if name not in NAMED:
            if not Path(name).exists():
                raise unknown("case or file", name, NAMED)
            cases[name] = _file(Path(name), topology, size)
            continue
        try:
            cases[name] = NAMED[name](topology, size)
        except NimbleError as error:
            if names:
                raise NimbleError(f"The case {name} {error}. The topology is {topology}.") from None
    return cases


def sweep(topology: Topology, size: Size) -> dict[str, Case]:
    """Skew, then size, then traffic that changes with every step."""
    hotspots = [size._replace(hot_share=share) for share in (0.4, 0.6, 0.8, 1.0)]
    hotspots += [size._replace(megabytes=size.megabytes / part) for part in (256, 64, 16, 4, 1)]
    cases = {f"hotspot-{s.hot_share:g}-{s.megabytes:g}": _hotspot(topology, s) for s in hotspots}
    changing = ["rotating", "burst", "embedding", "halo", "hot-experts", "hot-rank", "ragged"]
    return cases | make_cases(changing, topology, size)


def at_size(name: str, topology: Topology, size: Size, megabytes: float) -> Case:
    """A named case with so much on its busiest rank. A dispatch gets there by its tokens."""
    size = size._replace(megabytes=megabytes)
    case = NAMED[name](topology, size)
    for _ in range(2 * case.call(0).routed):  # the skew depends a little on the tokens
        tokens = size.tokens * megabytes * 1e6 / case.call(0).busiest_rank_bytes
        case = NAMED[name](topology, size := size._replace(tokens=max(round(tokens), 1)))
    return case


def fixed_route(source: str, route: str, **settings: Any) -> Config:
    """The settings for one of the collective routes, whatever the environment asks for."""
    return Config(topology=source, routes=route, fp8=False, nvlink="collective", **settings)


def entrants_for(case: Case, source: str) -> Entrants:
    """The middle two are routing policies on our executor. They are not NCCL or DeepEP."""
    routed = any(case.call(step).routed for step in range(case.steps or 1))
    once = ", once per node" if routed else ""
    return {
        DIRECT: None,
        "destination rail": fixed_route(source, "destination_rail", mode="exact"),
        f"source rail{once}": fixed_route(source, "source_rail", mode="dedup"),
        NIMBLE: Config(topology=source, fp8=False),
    }


def other_routes(source: str) -> Entrants:
    """The routes of a dispatch that `entrants_for` leaves to nimble-moe's own choice."""
    return {
        route.replace("_", " "): fixed_route(source, route)
        for route in ("one_hop", "rails", "planner")
    }
