"""The costs that `bench MODEL` measures on a cluster and saves, for `simulate --costs` to read."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

from nimble_moe.bench.results import FORMAT_VERSION
from nimble_moe.errors import NimbleError, quoted, unknown_name_error
from nimble_moe.planning.costs import Costs, HostCosts
from nimble_moe.topology import Topology

COSTS_FILE_REMEDY = "Give the file that `nimble-moe bench MODEL` saved."
# The range of any cost, whether it is in seconds, in bytes a second or a fraction.
_MIN_COST = 1e-12
_MAX_COST = 1e15


@dataclass(frozen=True)
class MeasuredCosts:
    """Measured values for fields of Costs. A field is None if the job could not measure it.

    Attributes:
        round_seconds: The latency of one collective, in a group that spans a network.
        nvlink_round_seconds: The same, in a group inside one NVLink domain.
        gather_seconds: The time of the count gather, with its host sync.
        copy_rate: The bytes a second of a copy on the device.
        nic_share: The fraction of a NIC's rate that NCCL delivers.
        nvlink_share: The fraction of NVLink's rate that NCCL delivers.
        peer_rate: The most bytes a second between a GPU and one peer in another node.
        intra_node_rate: The most bytes a second between a GPU and all of its local peers, in a
            group that spans nodes.
        host_factor: What the built-in host times of nimble-moe are multiplied by.
        stock_host_factor: What the built-in host times of the stock path are multiplied by.
    """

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
        """Return the fields that were measured, as the file holds them."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def apply_to(self, costs: Costs) -> Costs:
        """Return `costs` with each measured value in place of the assumed one."""
        changes: dict[str, Any] = self.to_dict()
        for name in ("host", "stock_host"):
            factor = changes.pop(f"{name}_factor", 1.0)
            changes[name] = HostCosts(*(factor * seconds for seconds in getattr(costs, name)))
        return replace(costs, **changes)


class CostsFile(NamedTuple):
    """The parts of a saved benchmark that `simulate --costs` uses.

    Attributes:
        costs: What was measured.
        topology: The cluster on which it was measured.
        times_are: How it was measured, as a value of Links says it.
    """

    costs: MeasuredCosts
    topology: Topology
    times_are: str

    @classmethod
    def from_document(cls, document: Any, source: str) -> "CostsFile":
        """Check and unpack a saved benchmark.

        Args:
            document: The file's parsed JSON.
            source: The file's name, for error messages.

        Raises:
            NimbleError: The document has no costs, is of another version, or has an invalid cost
                or topology.
        """
        if not isinstance(document, dict) or not isinstance(costs := document.get("costs"), dict):
            raise NimbleError(f"{source} has no costs. {COSTS_FILE_REMEDY}")
        if (version := document.get("version")) != FORMAT_VERSION:
            raise NimbleError(
                f"{source} has format version {quoted(version)}, but this release reads version "
                f"{FORMAT_VERSION}. Upgrade nimble-moe, or measure again."
            )
        try:
            for name, value in costs.items():
                _check_cost(name, value)
            topology = Topology.from_dict(document.get("topology", {}))
        except NimbleError as error:
            raise NimbleError(f"{source}: {error}") from None
        return cls(MeasuredCosts(**costs), topology, str(document.get("times_are", "measured")))


def _check_cost(name: str, value: Any) -> None:
    names = [field.name for field in fields(MeasuredCosts)]
    if name not in names:
        raise unknown_name_error("cost", name, names)
    if type(value) not in (int, float) or not _MIN_COST <= value <= _MAX_COST:
        raise NimbleError(
            f"{name} is {quoted(value)}. Give a number from {_MIN_COST:g} to {_MAX_COST:g}, or "
            "leave it out."
        )
