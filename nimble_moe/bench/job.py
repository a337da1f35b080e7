"""The ranks of a benchmark, as torchrun or the testbed started them."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.bench.results import Links
from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.group.context import context_for, joining_group, transport_for
from nimble_moe.topology import Topology
from nimble_moe.transport.collectives import Transport


class StepMeasurement(NamedTuple):
    """One step of one entrant, over all ranks."""

    seconds: float  # of the slowest rank
    sent: np.ndarray  # [senders, receivers] bytes that were handed to the transport
    nic_bytes: int  # by the testbed's interface counters, or 0 off the testbed


@dataclass(frozen=True)
class Job:
    source: str  # the topology's preset or path, or empty if it was discovered
    topology: Topology
    links: Links
    device: torch.device
    transport: Transport

    @property
    def rank(self) -> int:
        return self.transport.rank

    def gather(self, *numbers: float) -> np.ndarray:
        """[ranks, numbers]. It is a barrier too."""
        record = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        return self.transport.gather(record).cpu().numpy()

    def time(self, step: Callable[[], list[Tensor]]) -> tuple[StepMeasurement, list[Tensor]]:
        """Run a step from a common start until its last result is on the device."""
        sent, nic_bytes = self.transport.bytes_to.copy(), self._nic_bytes()
        self.gather(0)
        began = time.perf_counter()
        results = step()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = float(self.gather(time.perf_counter() - began).max())
        counts = self.gather(self._nic_bytes() - nic_bytes, *(self.transport.bytes_to - sent))
        return StepMeasurement(seconds, counts[:, 1:], int(counts[:, 0].sum())), results

    def _nic_bytes(self) -> int:
        if self.links is not Links.TESTBED:
            return 0
        from nimble_moe.bench.testbed import nic_bytes_sent

        return nic_bytes_sent()


@contextmanager
def join(source: str, needs_links: bool = True) -> Iterator[Job]:
    """Join the other ranks: on NCCL where there are GPUs, unless the testbed started us."""
    started_on = {"shaped": Links.TESTBED, "loopback": Links.SIMULATED, "unshaped": Links.CPU}
    found = Links.GPU if torch.cuda.is_available() else Links.CPU
    links = started_on.get(os.environ.get("NIMBLE_TESTBED", ""), found)
    device = torch.device("cpu")
    if links is Links.GPU:
        local = int(os.environ.get("LOCAL_RANK", 0))
        device = torch.device("cuda", local % torch.cuda.device_count())
        torch.cuda.set_device(device)
    alone: dict = (
        {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    )
    if alone and links is not Links.GPU:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if links is Links.GPU else "gloo", **alone)
    transport, config = transport_for(None), Config(topology=source)
    with joining_group(transport, config, "starting a benchmark"):
        context = context_for(transport, config)
    if needs_links and not context.knows_links:
        raise NimbleError("The links are not known. Set NIMBLE_TOPOLOGY to a preset or a file.")
    job = Job(source, context.topology, links, device, transport)
    yield job
    job.gather(0)
    dist.destroy_process_group()
