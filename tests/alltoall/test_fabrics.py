"""Real exchanges over the routes of each kind of fabric."""

import numpy as np
import torch

import nimble_moe
from nimble_moe import Config
from nimble_moe.planning import bundles
from tests.support import exchange_cases
from tests.support.ranks import run_ranks, topology_file

DRAGONFLY = {"kind": "dragonfly", "nodes_per_group": 1, "bandwidth": "1 kB/s"}
NVLINK, NICS = {"kind": "switch", "bandwidth": "30 kB/s"}, {"per_node": 2, "bandwidth": "4 kB/s"}
CHAIN = {"kind": "partial", "bandwidth": "50 kB/s", "pairs": {"gpu0-gpu1": 1, "gpu1-gpu2": 2}}
SMALL = {"gpus_per_node": 2, "nvlink": NVLINK, "nics": NICS}
FABRICS = {
    "dragonfly": {"nodes": 3, "gpus": 2, "network": DRAGONFLY, "links": {"group0-group1": "9 B/s"}},
    "dragonfly of single GPUs": {"nodes": 6, "gpus": 1, "network": DRAGONFLY},
    "pure rail": {"nodes": 2, "gpus": 3, "network": {"kind": "rail"}},
    "domains": {"nodes": 3, "gpus": 2, "kind": "switch", "nvlink_domains": {"of_node": [1, 0, 1]}},
    "partial": {
        "nodes": 2,
        "gpus": 3,
        "pcie": {"bandwidth": "20 kB/s"},
        "nics": 2,
        "wiring": CHAIN,
    },
    "unlike nodes, shuffled ranks": {
        "nodes": 2,
        "gpus": 4,
        "odd_nodes": {"1": SMALL},
        "ranks": [f"node{n}.gpu{g}" for n, g in ((0, 3), (1, 1), (0, 0), (0, 2), (1, 0), (0, 1))],
    },
}


def exchanges(bundled):
    bundles._MAX_UNBUNDLED_RANKS = bundles._MAX_UNBUNDLED_RANKS_ON_PCIE = 0 if bundled else 99
    relayed = []
    for shape in FABRICS.values():
        topology, before = topology_file(**shape), nimble_moe.metrics()["nimble/relayed_exchanges"]
        for case, settings in exchange_cases.CASES:
            for rounds in (4, 9):
                config = Config(topology=topology, min_bytes=0, rounds=rounds, **settings)
                case(config, torch.device("cpu"), 8)
        relayed.append(nimble_moe.metrics()["nimble/relayed_exchanges"] - before)
    return relayed


def test_each_fabric_gives_the_oracles_results_with_flows_split_alone_or_in_bundles():
    for bundled in (False, True):
        assert np.all(run_ranks(6, exchanges, bundled))
