"""Every route of a group as flat arrays: built once, read by compiled code on each step.

A *flow* is all that one source has for one target. With W ranks, targets 0..W-1 are ranks. When
tokens are sent once per node, target W+n is node n: its routes end on any GPU of that node, the
gateway, which fans each token out to the GPUs that want it. The demand of a step is a matrix
[source, target], and flow f is its f-th entry in row order.

A route is a path and its *uses*: putting the share x of a flow on it adds x times some demand to
some link. That one form covers plain hops and fan-out, for the solver, the LP and the cost model.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.fabric import Fabric, Path

LONGEST_PATH = 4


class Routes(NamedTuple):
    first_route: np.ndarray  # [flows + 1]. A flow's first route is its direct one.
    flow_of: np.ndarray  # [routes]
    path: np.ndarray  # [routes, LONGEST_PATH] ranks, padded with -1
    # A route's main hop crosses the network, if any does. One hop may precede it, and one follow.
    before: np.ndarray  # [routes] 0 or 1
    after: np.ndarray  # [routes] 0 or 1
    first_use: np.ndarray  # [routes + 1]
    use_link: np.ndarray  # [uses]
    use_flow: np.ndarray  # [uses] whose demand the link carries
    use_stage: np.ndarray  # [uses] -1, 0 or 1: the round, counted from the main hop's

    def path_of(self, route: int) -> Path:
        return tuple(rank for rank in self.path[route].tolist() if rank >= 0)


def gateway_nodes(fabric: Fabric, source: int) -> list[int]:
    """The nodes that `source` reaches through a gateway when it sends once per node."""
    home = fabric.node_of[source]
    return [node for node, ranks in enumerate(fabric.members) if node != home and len(ranks) > 1]


def build_routes(fabric: Fabric, per_node: bool) -> Routes:
    size, node_of = fabric.size, fabric.node_of.tolist()
    targets = size + len(fabric.members) * per_node
    first_route, first_use = [0], [0]
    paths: list[Path] = []
    stages: list[tuple[int, int]] = []
    uses: list[int] = []  # link, flow, stage, link, ...

    def add(flow: int, path: Path, fan_out: list[int]) -> None:
        hops = [(path[i], path[i + 1], flow) for i in range(len(path) - 1)]
        crossings = [i for i, (a, b, _) in enumerate(hops) if node_of[a] != node_of[b]]
        main = crossings[0] if crossings else max(len(hops) - 1, 0)
        stages.append((main, int(bool(fan_out) or len(hops) > main + 1)))
        hops += [(path[-1], rank, path[0] * targets + rank) for rank in fan_out]
        for i, (a, b, carried) in enumerate(hops):
            for link in fabric.crossed[a][b]:
                uses.extend((link, carried, min(i - main, 1)))
        paths.append(path + (-1,) * (LONGEST_PATH - len(path)))
        first_use.append(len(uses) // 3)

    for source in range(size):
        gateways = set(gateway_nodes(fabric, source)) if per_node else set()
        for target in range(targets):
            flow, node = source * targets + target, target - size
            if target < size and node_of[target] not in gateways:
                for path in fabric.paths(source, target):
                    add(flow, path, [])
            elif node in gateways:
                for path in fabric.paths_to_node(source, node):
                    add(flow, path, fabric.members[node])
            first_route.append(len(paths))

    def columns(rows: list, width: int) -> np.ndarray:
        return np.reshape(rows, (-1, width)).T.copy()

    flow_of = np.repeat(np.arange(size * targets), np.diff(first_route))
    by_route = (first_route, flow_of, paths, *columns(stages, 2))
    return Routes._make(
        np.array(part, np.int32) for part in (*by_route, first_use, *columns(uses, 3))
    )
