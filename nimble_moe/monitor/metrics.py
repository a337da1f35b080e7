"""This rank's running totals. They are host numbers: reading them needs no sync and no peer."""

from dataclasses import asdict, dataclass


@dataclass
class Totals:
    exchanges: int = 0  # forward and backward
    relayed_exchanges: int = 0  # those in which some flow left its direct route
    rounds: int = 0
    count_gathers: int = 0
    bytes_sent: int = 0  # rows that left this rank, its own and others'
    bytes_relayed: int = 0  # the part of those that it carried for others
    peak_buffer_bytes: int = 0
    planning_seconds: float = 0.0


totals = Totals()


def metrics() -> dict[str, int | float]:
    """Totals since the process began, over all groups. Keys start with "nimble/"."""
    return {f"nimble/{name}": value for name, value in asdict(totals).items()}
