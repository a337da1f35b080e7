"""The costs that `bench` measures on a cluster and saves, and that `simulate` reads back."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

from nimble_moe.bench.results import FORMAT_VERSION
from nimble_moe.errors import NimbleError, shorten, unknown
from nimble_moe.planning.costs import Costs, HostCosts
from nimble_moe.topology import Topology

REMEDY = "Give the file that `nimble-moe bench MODEL` saved."
_LEAST, _MOST = 1e-12, 1e15  # of any cost, in seconds, in bytes a second or as a share


@dataclass(frozen=True)
class MeasuredCosts:
    """Fields of Costs, and factors on its host times. None is for what the job could not tell."""

    round_seconds: float | None = None
    nvlink_round_seconds: float | None = None
    gather_seconds: float | None = None
    copy_rate: float | None = None
    nic_share: float | None = None
    nvlink_share: float | None = None
    peer_rate: float | None = None
    intra_node_rate: float | None = None
    host_factor: float | None = None
    stock_host_factor: float | None = None

    def to_dict(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def over(self, costs: Costs) -> Costs:
        """`costs`, with all that was measured in their place."""
        found: dict[str, Any] = self.to_dict()
        for name in ("host", "stock_host"):
            factor = found.pop(f"{name}_factor", 1.0)
            found[name] = HostCosts(*(factor * each for each in getattr(costs, name)))
        return replace(costs, **found)


class CostsFile(NamedTuple):
    costs: MeasuredCosts
    topology: Topology  # on which they were measured
    times_are: str

    @classmethod
    def of(cls, document: Any, source: str) -> "CostsFile":
        """Check what `bench` saved. `source` names it in errors."""
        if not isinstance(document, dict) or not isinstance(costs := document.get("costs"), dict):
            raise NimbleError(f"{source} has no costs. {REMEDY}")
        if (version := document.get("version")) != FORMAT_VERSION:
            raise NimbleError(
                f"{source} is of version {shorten(repr(version))}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade nimble-moe, or measure again."
            )
        names = [each.name for each in fields(MeasuredCosts)]
        try:
            for name, value in costs.items():
                if name not in names:
                    raise unknown("cost", name, names)
                if type(value) not in (int, float) or not _LEAST <= value <= _MOST:
                    raise NimbleError(
                        f"{name} is {shorten(repr(value))}. Give a number from {_LEAST:g} to "
                        f"{_MOST:g}, or leave it out."
                    )
            topology = Topology.from_dict(document.get("topology", {}))
        except NimbleError as error:
            raise NimbleError(f"{source}: {error}") from None
        return cls(MeasuredCosts(**costs), topology, str(document.get("times_are", "measured")))
