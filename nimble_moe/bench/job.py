"""The ranks of a benchmark, as torchrun or the testbed started them, and the timing of a step."""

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
from nimble_moe.dispatch.warmup import warm_up
from nimble_moe.errors import NimbleError
from nimble_moe.group.registry import context_for, joining_group, transport_for
from nimble_moe.topology import Topology
from nimble_moe.transport.collectives import Transport

# What each value of NIMBLE_TESTBED means. The testbed's launcher sets that variable.
_TESTBED_LINKS = {"shaped": Links.TESTBED, "loopback": Links.SIMULATED, "unshaped": Links.CPU}


class StepMeasurement(NamedTuple):
    """One step of one entrant, over all ranks.

    Attributes:
        seconds: The time of the slowest rank.
        sent: The bytes [senders, receivers] that were handed to the transport, as float64.
        nic_bytes: The bytes that left all NICs, by the testbed's interface counters. Off the
            testbed it is 0.
    """

    seconds: float
    sent: np.ndarray
    nic_bytes: int


@dataclass(frozen=True)
class Job:
    """One rank's view of the processes that run a benchmark together.

    Attributes:
        source: The topology's preset or path, or "" if the topology was discovered.
        topology: The cluster, with one rank for each GPU.
        links: What the job's traffic crosses.
        device: Where this rank's tensors live.
        transport: The collectives of the default process group.
    """

    source: str
    topology: Topology
    links: Links
    device: torch.device
    transport: Transport

    @property
    def rank(self) -> int:
        """This process's rank in the default group."""
        return self.transport.rank

    def gather(self, *numbers: float) -> np.ndarray:
        """Share a few numbers among all ranks. This call is collective.

        Args:
            *numbers: This rank's values. Every rank must give equally many.

        Returns:
            A float64 array [ranks, len(numbers)].
        """
        record = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        return self.transport.gather(record).cpu().numpy()

    def barrier(self) -> None:
        """Wait for all ranks, and for this rank's device. This call is collective."""
        self.gather(0)

    def time(self, step: Callable[[], list[Tensor]]) -> tuple[StepMeasurement, list[Tensor]]:
        """Time a step from a common start until the slowest rank is done. This call is collective.

        Args:
            step: This rank's work. On a GPU, the time includes all that it has enqueued.

        Returns:
            The measurement, which is the same on every rank, and what `step` returned.
        """
        sent_before = self.transport.bytes_to.copy()
        nic_bytes_before = self._read_nic_counter()
        self.barrier()
        start = time.perf_counter()
        results = step()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = float(self.gather(time.perf_counter() - start).max())
        nic_bytes = self._read_nic_counter() - nic_bytes_before
        counts = self.gather(nic_bytes, *(self.transport.bytes_to - sent_before))
        return StepMeasurement(seconds, counts[:, 1:], int(counts[:, 0].sum())), results

    def _read_nic_counter(self) -> int:
        if self.links is not Links.TESTBED:
            return 0
        from nimble_moe.bench.testbed import nic_bytes_sent

        return nic_bytes_sent()


@contextmanager
def join_job(source: str, needs_links: bool = True) -> Iterator[Job]:
    """Start the default process group, and destroy it on a clean exit. This call is collective.

    The backend is NCCL where there are GPUs, unless the testbed started this process, and
    otherwise gloo. A process that no launcher started forms a group of one.

    Args:
        source: A topology's preset or path, or "" to discover the topology.
        needs_links: Whether to refuse a job whose links could not be discovered.

    Yields:
        This rank's view of the job.

    Raises:
        NimbleError: The topology cannot be loaded, or its links are needed and not known.
    """
    hardware = Links.GPU if torch.cuda.is_available() else Links.CPU
    links = _TESTBED_LINKS.get(os.environ.get("NIMBLE_TESTBED", ""), hardware)
    device = _init_process_group(on_gpus=links is Links.GPU)
    transport = transport_for(None)
    config = Config(topology=source)
    with joining_group(transport, config, "starting a benchmark"):
        context = context_for(transport, config)
    if needs_links and not context.knows_links:
        raise NimbleError(
            "This cluster's links could not be discovered. Set NIMBLE_TOPOLOGY to a preset or a "
            "topology file."
        )
    warm_up()  # so that no timed step loads or compiles the planner
    job = Job(source, context.topology, links, device, transport)
    yield job
    job.barrier()
    dist.destroy_process_group()


def _init_process_group(on_gpus: bool) -> torch.device:
    """Start the default group, and return this rank's device."""
    device = torch.device("cpu")
    if on_gpus:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    backend = "nccl" if on_gpus else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        if not on_gpus:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device
