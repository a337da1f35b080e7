"""Links, presets and topology files. Nothing here imports torch."""

from nimble_moe.topology.model import Link, Topology

__all__ = ["Link", "Topology"]
