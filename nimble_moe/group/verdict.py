"""The verdict that ends observing: whether to switch nimble-moe on, and what it would save.

A running job's cost model takes links at their full rate and leaves out most of the host's work,
so it favours nimble-moe. The verdict uses the simulator's model of the machine instead, on a sample
of the observed calls. One rank does that, with planners of its own, and nothing is communicated.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from nimble_moe.config import Config
from nimble_moe.group.log_once import LogOnce
from nimble_moe.planning.layer_estimates import StockLoad, dispatch_estimates, stock_estimates
from nimble_moe.planning.loans import Loans, describe_lending, lending_figures
from nimble_moe.planning.machine_model import MachineModel
from nimble_moe.planning.scheduler import window_size
from nimble_moe.planning.simulator import (
    BEST_PEER,
    CLEAR_GAIN,
    SLOW_NVLINK,
    Simulator,
    built_in_scenarios,
)
from nimble_moe.planning.token_planner import TokenPlanner, TokenTraffic
from nimble_moe.topology import Topology

# The kinds of call that get a verdict, as it says them.
LAYER = "a layer's dispatch and combine, forward and backward"
ALL_TO_ALL = "an all-to-all"

OBSERVED_CALLS = 64  # the verdict is logged after this many calls
# The first calls are all simulated, in case the job is short. After them, one in each period is.
_FIRST_CALLS = 8
_PERIOD = 7


class Verdict:
    """Simulates some of a group's observed calls of one kind, and logs the conclusion.

    It is logged after `OBSERVED_CALLS` calls, or at exit if that comes first. Of all groups with
    the same numbers of ranks and nodes, only one rank of one group does so. On all other ranks,
    the methods that add a call do nothing.

    Args:
        kind: LAYER or ALL_TO_ALL.
        topology: The topology of the group's ranks alone.
        config: The settings that the job would run with.
        knows_links: Whether the topology was named or discovered, and not assumed.
        log_once: The group's.
    """

    def __init__(
        self, kind: str, topology: Topology, config: Config, knows_links: bool, log_once: LogOnce
    ) -> None:
        self._kind = kind
        self._topology = topology
        self._config = config
        self._knows_links = knows_links
        self._scenarios = built_in_scenarios(topology)
        self._num_calls = 0
        self._samples: list[np.ndarray] = []  # [stock and nimble-moe, scenarios] seconds
        self._loans: list[Loans] = []  # of every observed dispatch
        self._group = describe_group(topology)
        self._log = log_once.defer(self._describe, about=f"verdict on {kind} {self._group}")

    def add_dispatch(
        self, observed: TokenTraffic, rows_by_source: np.ndarray, top_k: int, loans: Loans
    ) -> None:
        """Count an observed dispatch, and simulate its layer if it is in the sample.

        Args:
            observed: The dispatch, with all counts.
            rows_by_source: [ranks, experts] integers, the rows that the stock path sends.
            top_k: The experts that each token chooses.
            loans: Those that the dispatch would make if it had spare slots.
        """

        def simulate() -> np.ndarray:
            planner = self._token_planner
            traffic = TokenTraffic(planner, observed.counts, observed.volume, observed.row_bytes)
            num_ranks, num_experts = rows_by_source.shape
            rows = rows_by_source.reshape(num_ranks, num_ranks, -1).sum(axis=2)
            load = StockLoad(rows, rows.sum(axis=1) // top_k, num_experts, top_k)
            machines = [MachineModel(planner.fabric, costs) for costs in self._scenarios.values()]
            stock = stock_estimates(planner.planner, load, observed.row_bytes.token, machines)
            sides = stock, dispatch_estimates(traffic, load, machines)
            return np.array([[e.seconds + e.backward_seconds for e in side] for side in sides])

        if self._log is not None and self._num_calls < OBSERVED_CALLS:
            self._loans.append(loans)
        self._add(simulate)

    def add_all_to_all(self, units: np.ndarray, unit_bytes: int) -> None:
        """Count an observed all-to-all, and simulate it if it is in the sample.

        Args:
            units: [sources, destinations] int64: the traffic, in units.
            unit_bytes: The size of a unit.
        """

        def simulate() -> np.ndarray:
            scenarios = [*self._scenarios.values()]
            sides = (each.estimates(units, unit_bytes, scenarios) for each in self._simulators)
            return np.array([[estimate.seconds for estimate in side] for side in sides])

        self._add(simulate)

    def _add(self, simulate: Callable[[], np.ndarray]) -> None:
        if self._log is None or self._num_calls >= OBSERVED_CALLS:
            return
        if self._num_calls < _FIRST_CALLS or self._num_calls % _PERIOD == 0:
            self._samples.append(simulate())
        self._num_calls += 1
        if self._num_calls == OBSERVED_CALLS:
            self._log()

    @cached_property
    def _token_planner(self) -> TokenPlanner:
        """The group's planner cannot serve, because all ranks must give it the same calls."""
        costs = self._scenarios[BEST_PEER]
        planner = TokenPlanner(self._topology, None, self._config, costs, self._knows_links)
        planner.window_bytes = 0 if planner.why_no_windows() else window_size(self._config)
        return planner

    @cached_property
    def _simulators(self) -> list[Simulator]:
        """The simulators of the stock path and of nimble-moe."""
        costs = self._scenarios[BEST_PEER]
        config = self._config if self._knows_links else replace(self._config, routes="direct")
        return [Simulator(self._topology, costs, each) for each in (None, config)]

    def _describe(self) -> str:
        if not self._samples:
            return "there is no verdict, because the job ended in its first observed call."
        times = 1e3 * np.mean(self._samples, axis=0)
        # As in `nimble-moe simulate`, slow NVLink is not part of the range, but a remark after it.
        is_slow_nvlink = np.array([name == SLOW_NVLINK for name in self._scenarios])
        stock, nimble = times[:, ~is_slow_nvlink]
        gains, saved = (stock / nimble).round(2), stock - nimble
        if gains.min() >= CLEAR_GAIN:
            advice = f"switch on. It would save {_format_range(saved)} ms"
        elif gains.max() > 1:
            advice = "too close to call, so measure first. It may save or lose time"
        elif gains.max() < 1:
            advice = f"leave it off. It would lose {_format_range(-saved)} ms"
        else:
            advice = "leave it off. It would save nothing"
        sentences = [
            f"verdict: {advice} on {self._kind}.",
            f"Simulated on {len(self._samples)} of {self._num_calls} observed call(s) "
            f"{self._group}: {_format_range(nimble)} ms with nimble-moe and {_format_range(stock)} "
            f"ms with the stock all-to-all, a gain of {_format_range(gains, 'x')}.",
        ]
        if gains.max() > 1:
            for slow_gain in np.divide(*times[:, is_slow_nvlink]):
                if slow_gain < CLEAR_GAIN:
                    sentences.append(f"If NCCL is slow on NVLink, the gain is {slow_gain:.2f}x.")
            if self._kind == LAYER:
                sentences.append("Over DeepEP, expect much less.")
            sentences.append("To time both in the job, replace the setting observe by measure.")
        if self._loans:
            sentences.append(
                describe_lending(lending_figures(self._loans), self._config.spare_experts or 1)
            )
        if not self._knows_links:
            sentences.append("The links' rates are assumed, so set NIMBLE_TOPOLOGY to be sure.")
        return " ".join(sentences)


def describe_group(topology: Topology) -> str:
    """Say how large a group is, for a log line, given the topology of its ranks alone."""
    num_nodes = len({topology.node_of(rank) for rank in range(topology.ranks)})
    return f"among {topology.ranks} rank(s) on {num_nodes} node(s)"


def _format_range(values: np.ndarray, unit: str = "") -> str:
    """Write the lowest and the highest value as "1.20 to 3.40", or once if they print alike."""
    return " to ".join(dict.fromkeys(f"{end:.2f}{unit}" for end in (values.min(), values.max())))
