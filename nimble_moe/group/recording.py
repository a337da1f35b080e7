"""A group's recording of its routing: where each rank's file goes, and which calls enter it."""

import secrets
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nimble_moe.config import Config
from nimble_moe.group.layers import is_recomputing
from nimble_moe.health.status import GroupHealth
from nimble_moe.telemetry.recorder import Recorder
from nimble_moe.topology import Topology
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.custom_ops import hidden_from_modes
from nimble_moe.workloads import recording


def new_run_name(transport: Transport) -> str:
    """Return a name for a recording's folder. Its random part keeps older recordings safe."""
    now = time.strftime("%Y%m%d-%H%M%S")
    return f"{now}-group{transport.global_ranks[0]}-{secrets.token_hex(2)}"


class GroupRecording:
    """This rank's part of the group's recording. It ignores all calls until it is started.

    Args:
        transport: The group.
        config: Gives the folder (`record`) and the limit for all ranks' files (`record_bytes`).
        health: The group's health. Each call is recorded with the links that were slow then.
    """

    def __init__(self, transport: Transport, config: Config, health: GroupHealth) -> None:
        self._transport = transport
        self._config = config
        self._health = health
        self._recorder: Recorder | None = None

    def start(self, run_name: str, topology: Topology) -> Recorder:
        """Start to record.

        Args:
            run_name: The name of the new folder. It must be the same on all ranks.
            topology: The topology of the group's ranks alone.

        Returns:
            The writer of this rank's file.
        """
        transport, ranks = self._transport, self._transport.global_ranks
        file_name = f"rank{ranks[transport.rank]:05}{recording.SUFFIX}"
        path = Path(self._config.record, run_name, file_name).absolute()
        header = recording.encode_header(topology, ranks, transport.rank)
        max_bytes = self._config.record_bytes // transport.size
        self._recorder = Recorder(path, header, max_bytes, transport.is_alive)
        return self._recorder

    @property
    def is_active(self) -> bool:
        """Whether calls are being recorded. At any call, this is the same on all ranks."""
        return self._recorder is not None and not self._recorder.is_ended

    def add_call(
        self, layer: str, numbers: Tensor | np.ndarray, num_experts: int, row_bytes: int
    ) -> None:
        """Record a call, unless it is a recompute. Every rank must add the same calls.

        Args:
            layer: The layer's name, or "" for an all-to-all that belongs to no layer.
            numbers: This rank's expert ids, [tokens, top_k] integers. For an all-to-all of plain
                bytes, the bytes that it sends to each rank, [ranks] int64.
            num_experts: The number of experts, or 0 for plain bytes.
            row_bytes: The size of a row, or 1 for plain bytes.
        """
        if self._recorder is None or self._recorder.is_ended or is_recomputing():
            return
        slow = {name: link.measured for name, link in self._health.links.items()}
        details = {"layer": layer, "experts": num_experts, "row_bytes": row_bytes, "slow": slow}
        details["unix_time"] = int(time.time())
        if suspects := self._health.planned_around.difference(slow):
            details["suspects"] = sorted(suspects)
        with hidden_from_modes():
            self._recorder.add(details, torch.as_tensor(numbers))
