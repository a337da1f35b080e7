"""The link health controller: one group's link reports in; link rates and the next probes out.

Every rank runs a controller and gives it the same gathered link reports. The controller reads no
clock and no counter itself, so nothing that only one rank knows can decide a route.

A slow cable is found in one of two ways. If its counters show a negotiated rate below the nominal
one, it is *capped* at that rate at once. Otherwise slow exchanges or unusual counters start a scan
of probes over all cables, and the RateEstimator follows up on the slow paths.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nimble_moe.health.detectors import SlowdownDetector, StragglerDetector
from nimble_moe.health.estimator import RateEstimator
from nimble_moe.health.link_report import (
    CLOCK_TICK_SECONDS,
    REPORT_CLOCK,
    REPORT_COMPUTE_US,
    REPORT_EXCHANGE_US,
    REPORT_GATHER_US,
    REPORT_PROBE_US,
    REPORT_SYMPTOMS,
)
from nimble_moe.health.probes import Probe, Prober
from nimble_moe.health.status import GroupHealth, LateRank, SlowLink
from nimble_moe.health.symptoms import unusual_symptoms
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric

# These two are multiples of the fixed cost of one round, `Costs.round_seconds`.
_PROBE_DURATION_ROUNDS = 15
_MIN_EXCHANGE_ROUNDS = 5  # the time of a shorter exchange is overhead, and says nothing about links

_MIN_LATENESS_GATHERS = 5  # a rank is not late by less than this multiple of a gather's cost

# A slow cable is planned at this fraction of its measured rate. Too much traffic on it would hold
# up every rank, whereas too little adds only a small load to the other cables.
_SAFETY_FACTOR = 0.85
_DOWN_CABLE_SHARE = 0.001  # the planner needs a rate above 0


class RankInfo(NamedTuple):
    """How messages identify one rank of the group.

    Attributes:
        rank: The global rank.
        host: The name of its machine.
        nic: The name of its NIC, such as "mlx5_2". Empty if that is not known.
    """

    rank: int
    host: str
    nic: str


class ExchangePrediction(NamedTuple):
    """The cost model's prediction for one exchange.

    Attributes:
        seconds: The predicted duration.
        epoch: The controller's `epoch` at the time. The prediction is void once that has changed.
    """

    seconds: float
    epoch: int


class RankCables(NamedTuple):
    """The cables attached to one rank, each by name with its nominal rate in bytes a second.

    Attributes:
        nic: The one cable of its NIC. Empty if the node has no NIC.
        nvlinks: One cable for each local peer on a mesh, or the one cable to an NVSwitch.
    """

    nic: dict[str, float]
    nvlinks: dict[str, float]


class _CableIndices(NamedTuple):
    """RankCables as indices into `Prober.cables`, without the cables that the group cannot use."""

    nic: list[int]
    nvlinks: list[int]


class LinkHealthController:
    """Tracks which cables of one group are slow, and which rank is late.

    No method is collective, but all ranks must make the same calls of `process_reports` and
    `next_probes` with the same arguments.

    Args:
        fabric: The group's links.
        costs: The fixed costs of rounds and gathers, which scale probes and thresholds.
        members: One entry for each rank of the group, in the group's order.
        health: Receives the slow links and the late rank, for logs and metrics.
        probe_bytes: The most bytes that a rank sends in one probe.

    Attributes:
        shares: For each slow cable, by name, the fraction of its nominal rate to plan on.
        lossy: The names of the slow cables that have also dropped packets.
        epoch: How many times `shares` or `lossy` has changed.
    """

    def __init__(
        self,
        fabric: Fabric,
        costs: Costs,
        members: list[RankInfo],
        health: GroupHealth,
        probe_bytes: int,
    ) -> None:
        self.fabric = fabric
        self.costs = costs
        self.members = members
        self.health = health
        self.shares: dict[str, float] = {}
        self.lossy: set[str] = set()
        self.epoch = 0

        self._prober = Prober(fabric, _PROBE_DURATION_ROUNDS * costs.round_seconds, probe_bytes)
        self._estimator = RateEstimator(self._prober)
        self._slowdown = SlowdownDetector()
        self._stragglers = StragglerDetector(_MIN_LATENESS_GATHERS * costs.gather_seconds)

        # The results of `rates` and `avoided` in this epoch.
        self._rates_cache: dict[Fabric, np.ndarray] = {}
        self._avoided_cache: dict[Fabric, np.ndarray] = {}

        # What the counters last showed. Cables are indices into `Prober.cables`.
        self._symptom_bytes = b""  # the raw symptoms, to notice a change cheaply
        self._capped: dict[int, float] = {}  # the share that a cable has negotiated, if below 1
        self._dropping_packets: set[int] = set()
        self._symptom_texts: dict[int, str] = {}  # for every cable with unusual counters
        self._has_unexplained_symptoms = False  # a cable has new symptoms, and no scan has run

    def rates(self, fabric: Fabric) -> np.ndarray | None:
        """The link rates to plan on.

        Args:
            fabric: Any model of this group's links. It need not be the controller's own.

        Returns:
            float64 [links], in bytes a second. None while no cable is slow.
        """
        if self.shares and fabric not in self._rates_cache:
            shares = [self.shares.get(link.cable, 1.0) for link in fabric.links]
            self._rates_cache[fabric] = fabric.rates * shares
        return self._rates_cache.get(fabric)

    def avoided(self, fabric: Fabric) -> np.ndarray | None:
        """The links that should carry no rows at all, because they drop packets.

        A round waits for the timeout of each lost packet, so even a few rows would delay it.

        Args:
            fabric: Any model of this group's links.

        Returns:
            bool [links]. None while there is no such link.
        """
        if self.lossy and fabric not in self._avoided_cache:
            is_lossy = [link.cable in self.lossy for link in fabric.links]
            self._avoided_cache[fabric] = np.array(is_lossy)
        return self._avoided_cache.get(fabric)

    def process_reports(
        self, reports: np.ndarray, prediction: ExchangePrediction | None, probes: list[Probe]
    ) -> None:
        """Update the link rates and the group's health from all ranks' link reports on one call.

        Args:
            reports: Integers [ranks, LINK_REPORT_LENGTH], as laid out in `link_report`.
            prediction: For the call's exchange. None unless every rank has timed that exchange.
            probes: The probes that ran with the call, whose times are in the reports.
        """
        symptoms = reports[:, REPORT_SYMPTOMS]
        symptom_bytes = symptoms.T.tobytes()
        symptoms_changed = symptom_bytes != self._symptom_bytes
        if symptoms_changed:
            self._symptom_bytes = symptom_bytes
            self._process_symptoms(symptoms.reshape(len(symptoms), 2, -1))
        if prediction is not None and prediction.epoch == self.epoch:
            self._process_exchange_times(reports[:, REPORT_EXCHANGE_US], prediction.seconds)
        self._process_arrivals(reports[:, REPORT_GATHER_US], reports[:, REPORT_COMPUTE_US])
        if probes:
            seconds = reports[:, REPORT_PROBE_US] * 1e-6
            now = float(
                reports[0, REPORT_CLOCK] * CLOCK_TICK_SECONDS
            )  # all ranks go by the first rank's clock
            self._estimator.record_probes(probes, seconds, now, self._capped, self._symptom_texts)
        if probes or symptoms_changed:
            self._update_shares()
            self._report_slow_links()

    def next_probes(self) -> list[Probe]:
        """Choose the probes to run with this call.

        Call it only after the times of all earlier probes have been passed to `process_reports`.

        Returns:
            The probes, in order. Empty while links are healthy and exchanges are on time.
        """
        may_scan = not self._estimator.has_unconfirmed_cables
        if may_scan and self._slowdown.request_scan(self._has_unexplained_symptoms):
            self._has_unexplained_symptoms = False
            return self._prober.full_scan
        return self._estimator.follow_up_probes(self._capped)

    def describe(self, cable: int, share: float) -> SlowLink:
        """Describe a cable for users: where it is, what it delivers and, if known, why.

        Args:
            cable: An index into `Prober.cables`.
            share: The fraction of its nominal rate that the cable delivers.

        Returns:
            The record that logs, alerts and `nimble-moe doctor` show.
        """
        names = self._prober.cables
        causes = [self._symptom_texts[cable]] if cable in self._symptom_texts else []
        for other in sorted(self._estimator.indistinguishable_from(cable)):
            causes.append(f"no path tells it from {names[other]}")
        host, device = self._locate(cable)
        rate = float(self._prober.rates[cable])
        return SlowLink(host, device, names[cable], rate, rate * share, "; ".join(causes))

    def _locate(self, cable: int) -> tuple[str, str]:
        """The names of the host and the device that a cable is attached to."""
        owner, _, device = self._prober.cables[cable].partition(".")
        host = "the network"
        if not owner.startswith("node"):
            device = "a switch"
        for rank, member in enumerate(self.members):
            if owner == f"node{self.fabric.topology.node_of(self.fabric.ranks[rank])}":
                host = member.host
                if member.nic and self._cables_by_rank[rank].nic == [cable]:
                    device = member.nic
        return host, device

    def _process_exchange_times(self, exchange_us: np.ndarray, predicted_seconds: float) -> None:
        if predicted_seconds > _MIN_EXCHANGE_ROUNDS * self.costs.round_seconds:
            slowest_seconds = exchange_us.item(exchange_us.argmax()) * 1e-6
            self._slowdown.record(slowest_seconds / predicted_seconds)

    def _process_arrivals(self, gather_us: np.ndarray, compute_us: np.ndarray) -> None:
        previous = self._stragglers.straggler
        self._stragglers.record(gather_us, compute_us)
        straggler = self._stragglers.straggler
        if straggler == previous:
            return
        if straggler is None:
            self.health.set_late(None)
        else:
            member = self.members[straggler.rank]
            self.health.set_late(LateRank(member.rank, member.host, straggler.seconds))

    def _process_symptoms(self, symptoms: np.ndarray) -> None:
        """Attribute unusual counters to cables. `symptoms` is [ranks, 2 devices, 4 fields]."""
        capped: dict[int, float] = {}
        texts: dict[int, str] = {}
        self._dropping_packets = set()
        for rank, device, unusual in unusual_symptoms(symptoms):
            cables = self._cables_by_rank[rank][device]
            for cable in cables:
                texts[cable] = unusual.describe(self._prober.rates[cables].sum())
            if unusual.errors:
                self._dropping_packets.update(cables)
            # On an NVLink mesh a device has several cables, and only a probe shows which is slow.
            if unusual.shortfall and len(cables) == 1:
                capped[cables[0]] = max(1 - unusual.shortfall / 1000, _DOWN_CABLE_SHARE)

        explained = {*self._symptom_texts, *capped, *self._estimator.shares}
        if not texts:
            self._has_unexplained_symptoms = False
        elif texts.keys() - explained:
            self._has_unexplained_symptoms = True
        self._capped = capped
        self._symptom_texts = texts

    def _update_shares(self) -> None:
        """Merge what probes and counters show, and start a new epoch if the result has changed."""
        tracked = self._estimator.tracked
        for cable in self._capped:  # its rate is known, so it needs no probe
            tracked.pop(cable, None)
        for cable in self._dropping_packets & tracked.keys():
            tracked[cable].is_lossy = True

        names = self._prober.cables
        measured = self._estimator.shares
        planned = {cable: _SAFETY_FACTOR * share for cable, share in measured.items()}
        shares = {names[cable]: share for cable, share in (planned | self._capped).items()}
        lossy = {names[cable] for cable in measured if tracked[cable].is_lossy}
        if shares != self.shares or lossy != self.lossy:
            self.shares = shares
            self.lossy = lossy
            self.health.planned_around = frozenset(shares)
            self._rates_cache = {}
            self._avoided_cache = {}
            self.epoch += 1
            self._slowdown.on_rates_changed()

    def _report_slow_links(self) -> None:
        tracked = self._estimator.tracked
        shares = {cable: state.share for cable, state in tracked.items() if state.is_reported}
        links = [self.describe(cable, share) for cable, share in (shares | self._capped).items()]
        self.health.set_links({link.link: link for link in links})

    @cached_property
    def _cables_by_rank(self) -> list[_CableIndices]:
        index_of = {name: cable for cable, name in enumerate(self._prober.cables)}

        def indices(cables: dict[str, float]) -> list[int]:
            return [index_of[name] for name in cables if name in index_of]

        by_rank = (cables_of_rank(self.fabric, rank) for rank in range(self.fabric.size))
        return [_CableIndices(indices(nic), indices(nvlinks)) for nic, nvlinks in by_rank]


def cables_of_rank(fabric: Fabric, rank: int) -> RankCables:
    """Find the cables that one rank's counters describe.

    Args:
        fabric: The group's links.
        rank: A rank of the group.

    Returns:
        The cable of the rank's NIC and the cables of its NVLinks, with their nominal rates.
    """
    topology = fabric.topology
    global_rank = fabric.ranks[rank]
    node = topology.node_of(global_rank)
    nic_links = [topology.nic(global_rank, "out")] if topology.node(node).nics else []
    nvlinks = [
        topology.inside(global_rank, peer)[0]
        for peer in topology.ranks_on(node)
        if peer != global_rank and topology.has_nvlink(global_rank, peer)
    ]
    return RankCables(
        nic={link.cable: link.rate for link in nic_links},
        nvlinks={link.cable: link.rate for link in nvlinks},
    )
