"""The named cases that `bench` runs and `simulate` predicts.

Each name has a factory, which sizes the case for a topology. A case is either one all-to-all of
plain bytes, or a dispatch of tokens with its combine.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from nimble_moe.bench.case import TRANSFER_ROW_BYTES, Case, Size, busiest_rank_rows
from nimble_moe.bench.file_cases import load_case
from nimble_moe.errors import NimbleError, unknown_name_error
from nimble_moe.planning.fabric import check_group_size
from nimble_moe.planning.simulator import Workload
from nimble_moe.topology import Topology
from nimble_moe.workloads import routing, traffic
from nimble_moe.workloads.models import MODELS, Model

SIZES_IN_MB = (3, 12, 48, 192)  # on the busiest rank, for `bench --sizes`
DEFAULT_CASES = ("pair-in-node", "pair-across", "hotspot", "uniform", "granite")
# A model's steps cycle through a few routings, since one takes seconds to make for a large group.
_NUM_MODEL_ROUTINGS = 4
_HOTSPOT_CASES = ("hotspot", "rotating")
_OTHER_TRANSFER_CASES = (
    "pair-in-node",
    "pair-across",
    "uniform",
    "hot-group",
    "burst",
    "embedding",
    "halo",
)

CaseFactory = Callable[[Topology, Size], Case]


def make_cases(names: list[str], topology: Topology, size: Size) -> dict[str, Case]:
    """Build the cases that a command line names.

    Args:
        names: Keys of NAMED_CASES, or paths of traffic files and recordings. An empty list stands
            for each of DEFAULT_CASES that fits the topology.
        topology: The cluster, with one rank for each GPU.
        size: The size of generated cases.

    Returns:
        Each case by its name, in the order of `names`.

    Raises:
        NimbleError: A name is unknown, a file cannot be read, a case does not fit the topology, or
            the topology has too few or too many ranks.
    """
    check_topology(topology)
    cases = {}
    for name in names or DEFAULT_CASES:
        if name not in NAMED_CASES:
            if not Path(name).exists():
                raise unknown_name_error("case or file", name, NAMED_CASES)
            cases[name] = load_case(Path(name), topology, size)
            continue
        try:
            cases[name] = make_named_case(name, topology, size)
        except NimbleError:
            if names:
                raise
    return cases


def check_topology(topology: Topology) -> None:
    """Raise NimbleError if a topology has too few or too many ranks for any case."""
    if topology.ranks < 2:
        raise NimbleError("One rank has nobody to send to. Use a topology of two or more GPUs.")
    check_group_size(topology.ranks)


def make_named_case(
    name: str, topology: Topology, size: Size, factory: CaseFactory | None = None
) -> Case:
    """Build a case with `factory`, or by default with the one that NAMED_CASES has for its name.

    Raises:
        NimbleError: The case does not fit the topology.
    """
    try:
        return (factory or NAMED_CASES[name])(topology, size)
    except NimbleError as error:
        raise NimbleError(
            f"The case {name} {error}. The group has {topology.ranks} ranks, on {topology}."
        ) from None


def size_fields_of(name: str) -> set[str]:
    """Return the fields of Size on which one of NAMED_CASES depends."""
    if name in _HOTSPOT_CASES:
        return {"megabytes", "hot_share"}
    if name in _OTHER_TRANSFER_CASES:
        return {"megabytes"}
    return {"tokens"} if name in MODELS else {"tokens", "hidden"}


def make_sweep_cases(topology: Topology, size: Size) -> dict[str, Case]:
    """Build hotspots of several skews, hotspots of several sizes, and traffic that changes."""
    sizes = [size._replace(hot_share=share) for share in (0.4, 0.6, 0.8, 1.0)]
    sizes += [size._replace(megabytes=size.megabytes / part) for part in (256, 64, 16, 4, 1)]
    hotspots = {f"hotspot-{s.hot_share:g}-{s.megabytes:g}": _hotspot(topology, s) for s in sizes}
    changing = ["rotating", "burst", "embedding", "halo", "hot-experts", "hot-rank", "ragged"]
    return hotspots | make_cases(changing, topology, size)


def make_case_of_size(name: str, topology: Topology, size: Size, megabytes: float) -> Case:
    """Build a named case whose first step has `megabytes` on its busiest rank."""
    size = size._replace(megabytes=megabytes)
    case = NAMED_CASES[name](topology, size)
    if case.call(0).is_dispatch:
        # A dispatch is sized by its tokens. They change the skew a little, so adjust them twice.
        for _ in range(2):
            tokens = size.tokens * megabytes * 1e6 / case.call(0).busiest_rank_bytes
            size = size._replace(tokens=max(round(tokens), 1))
            case = NAMED_CASES[name](topology, size)
    return case


def _require(condition: bool, requirement: str) -> None:
    """Raise the middle of a sentence, which `make_named_case` completes with the case's name."""
    if not condition:
        raise NimbleError(f"needs {requirement}")


# All-to-alls of plain bytes. A *pattern* is a matrix [senders, receivers] in any unit.


def _scale_to_rows(pattern: np.ndarray, size: Size) -> np.ndarray:
    """Scale a pattern to the rows that put `size.megabytes` on the busiest rank."""
    num_bytes = pattern / busiest_rank_rows(pattern) * size.megabytes * 1e6
    return np.ceil(num_bytes / TRANSFER_ROW_BYTES).astype(np.int64)


def _fixed_transfer(title: str, pattern: np.ndarray, size: Size) -> Case:
    rows = _scale_to_rows(pattern, size)
    return Case(title, TRANSFER_ROW_BYTES, lambda step: rows)


def _changing_transfer(title: str, pattern_at: Callable[[int], np.ndarray], size: Size) -> Case:
    return Case(title, TRANSFER_ROW_BYTES, lambda step: _scale_to_rows(pattern_at(step), size))


def _pair_in_node(topology: Topology, size: Size) -> Case:
    _require(topology.gpus_per_node > 1, "two GPUs in a node")
    pattern = traffic.one_pair(topology.ranks, 0, 1, 1)
    return _fixed_transfer("one pair inside a node", pattern, size)


def _pair_across_nodes(topology: Topology, size: Size) -> Case:
    _require(topology.ranks > topology.gpus_per_node, "two nodes")
    pattern = traffic.one_pair(topology.ranks, 0, topology.gpus_per_node, 1)
    return _fixed_transfer("one pair across nodes", pattern, size)


def _hotspot(topology: Topology, size: Size) -> Case:
    pattern = traffic.hotspot(topology.ranks, 10**9, size.hot_share)
    return _fixed_transfer(f"hotspot {size.hot_share:g}", pattern, size)


def _uniform(topology: Topology, size: Size) -> Case:
    return _fixed_transfer("uniform", traffic.uniform(topology.ranks, 10**9), size)


def _hot_group(topology: Topology, size: Size) -> Case:
    """Every GPU of the network's first group of nodes sends to every GPU of the second."""
    group_size = topology.gpus_per_node * max(topology.network.nodes_per_group, 1)
    _require(topology.ranks >= 2 * group_size, "two groups of nodes")
    pattern = np.zeros((topology.ranks, topology.ranks), np.int64)
    pattern[:group_size, group_size : 2 * group_size] = 1
    return _fixed_transfer("one group of nodes sends to another", pattern, size)


def _rotating_hotspot(topology: Topology, size: Size) -> Case:
    def pattern_at(step: int) -> np.ndarray:
        hot_rank = step * (topology.gpus_per_node + 1) % topology.ranks
        return traffic.hotspot(topology.ranks, 10**9, size.hot_share, hot_rank)

    return _changing_transfer(f"hotspot {size.hot_share:g} that moves every step", pattern_at, size)


def _random_transfer(title: str, generate: Callable[[int, int, int], np.ndarray]) -> CaseFactory:
    """Draw a new pattern in every step, from `generate(seed, ranks, bytes)`."""

    def make(topology: Topology, size: Size) -> Case:
        return _changing_transfer(title, lambda step: generate(step, topology.ranks, 10**6), size)

    return make


# Dispatches of bf16 tokens, each with its combine.


def _require_equal_shares(num_experts: int, topology: Topology) -> None:
    _require(num_experts % topology.ranks == 0, f"ranks that share {num_experts} experts equally")


def _skewed_routing(
    title: str, hot_rank_factor: float = 1, zipf_exponent: float = 0, ragged: bool = False
) -> CaseFactory:
    """Route top-8 over 128 experts, rounded up to a multiple of the ranks.

    Args:
        title: The start of the case's title.
        hot_rank_factor: How many times more popular rank 0's experts are than the others.
        zipf_exponent: The skew of the experts' popularity. With 0, all are equally popular.
        ragged: Whether each rank's number of tokens is drawn anew in every step.
    """

    def make(topology: Topology, size: Size) -> Case:
        experts_per_rank = -(-128 // topology.ranks)
        num_experts = experts_per_rank * topology.ranks
        popularity = routing.zipf(0, num_experts, zipf_exponent)
        popularity[:experts_per_rank] *= hot_rank_factor
        sigma = 1.0 if ragged else 0.0

        def workload(step: int) -> Workload:
            shares = np.random.default_rng(step).lognormal(0, sigma, topology.ranks)
            tokens = np.rint(shares / shares.mean() * size.tokens).astype(int).tolist()
            return routing.skewed(step, tokens, popularity, 8)

        return Case(f"{title}, {num_experts} experts, top-8", 2 * size.hidden, workload)

    return make


def _granite(topology: Topology, size: Size) -> Case:
    """Replay the recorded routing of IBM's Granite 3.1, with another layer in every step."""
    _require_equal_shares(32, topology)
    tokens = [size.tokens] * topology.ranks
    return Case("Granite routing", 2 * size.hidden, lambda step: routing.granite(step, tokens))


def _ragged_granite(topology: Topology, size: Size) -> Case:
    _require_equal_shares(32, topology)
    gpus = min(topology.gpus_per_node, topology.ranks)
    _require(gpus > 1, "two GPUs in a node")
    shares = [0.9] + [0.1 / (gpus - 1)] * (gpus - 1)
    tokens = [round(shares[rank % gpus] * gpus * size.tokens) for rank in range(topology.ranks)]
    title = "Granite routing, 90% of each node's tokens on one rank"
    return Case(title, 2 * size.hidden, lambda step: routing.granite(step, tokens))


def _balanced_routing(
    num_experts: int, top_k: int = 8, groups_per_token: int = 1, num_groups: int = 1
) -> CaseFactory:
    """Route evenly. Each token picks its experts within `groups_per_token` groups of experts."""
    title = f"balanced routing, {num_experts} experts, top-{top_k}"
    if num_groups > 1:
        title += f" within {groups_per_token} of {num_groups} groups"
    groups = groups_per_token, num_groups

    def make(topology: Topology, size: Size) -> Case:
        _require_equal_shares(num_experts, topology)
        tokens = [size.tokens] * topology.ranks
        return Case(
            title,
            2 * size.hidden,
            lambda step: routing.balanced(step, tokens, num_experts, top_k, groups),
        )

    return make


def model_routing(model: Model) -> CaseFactory:
    """Route evenly, with a model's experts, top-k and hidden size."""

    def make(topology: Topology, size: Size) -> Case:
        _require_equal_shares(model.experts, topology)
        routing_of_seed = cache(lambda seed: model.routing(seed, topology.ranks, size.tokens))
        return Case(
            f"{model.title}, balanced routing, {size.tokens} tokens a rank",
            2 * model.hidden,
            lambda step: routing_of_seed(step % _NUM_MODEL_ROUTINGS),
        )

    return make


# The cases that are not tied to a model's shapes.
GENERIC_CASES: dict[str, CaseFactory] = {
    "pair-in-node": _pair_in_node,
    "pair-across": _pair_across_nodes,
    "hotspot": _hotspot,
    "uniform": _uniform,
    "granite": _granite,
    "granite-ragged": _ragged_granite,
    "balanced-128": _balanced_routing(128),
    "balanced-256": _balanced_routing(256, groups_per_token=4, num_groups=8),
    "balanced-8": _balanced_routing(8, top_k=2),
    "balanced": _skewed_routing("balanced routing"),
    "hot-experts": _skewed_routing("Zipf's law over experts", zipf_exponent=1),
    "hot-rank": _skewed_routing("one rank's experts are four times as popular", hot_rank_factor=4),
    "ragged": _skewed_routing("ranks hold unequally many tokens", ragged=True),
    "rotating": _rotating_hotspot,
    "hot-group": _hot_group,
    "burst": _random_transfer("bursts between random pairs", traffic.burst),
    "embedding": _random_transfer("embedding lookup with Zipf keys", traffic.embedding_lookup),
    "halo": _random_transfer("graph halo exchange", traffic.graph_halo),
}
NAMED_CASES = GENERIC_CASES | {name: model_routing(model) for name, model in MODELS.items()}
