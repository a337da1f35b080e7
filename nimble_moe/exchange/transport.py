"""The only two collectives that nimble-moe issues, always on the group that it was given."""

import logging
import time
import weakref
from contextlib import suppress
from datetime import timedelta
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from nimble_kernels.tables import bytes_per_row
from nimble_moe.errors import ExchangeFailed, NimbleError
from nimble_moe.exchange.clock import Stamp
from nimble_moe.exchange.streams import capturing
from nimble_moe.exchange.watchdog import Wait, Watchdog

log = logging.getLogger("nimble_moe")

stock_all_to_all_single = c10d.all_to_all_single  # install() leaves this name alone
_all_gather = getattr(c10d, "all_gather_single", None) or c10d.all_gather_into_tensor
_TAG = 0x4E494D  # apart from the job's own sends on the same group
_OPTIONS = dist.AllToAllOptions(), dist.AllToAllOptions()  # by async_op
with suppress(AttributeError):  # in older releases, every collective is asynchronous
    _OPTIONS[False].asyncOp, _OPTIONS[True].asyncOp = False, True


def _unchecked(
    group: dist.ProcessGroup, received: Tensor, sent: Tensor, receive_splits: list[int],
    send_splits: list[int], async_op: bool,
) -> dist.Work | None:  # fmt: skip
    """torch's all_to_all_single without its checks, which ours replace. Tiny calls feel both."""
    work = group.alltoall_base(
        received, sent, receive_splits, send_splits, _OPTIONS[bool(async_op)]
    )
    if work is not None and not async_op:
        work.wait()
    return work if async_op else None


class Transport:
    """One process group. It is held weakly, so that destroying it frees it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.global_ranks = dist.get_process_group_ranks(group)
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.backends = dict(pairs)
        # gloo's own all-to-all runs each pair half duplex, and its gather is a ring, whose last
        # hops queue behind the data of ranks that are done. Its sends and receives do neither.
        self.point_to_point = self.backends.get("cpu") == "gloo"
        # Far peers first, each rank in another order, so that senders do not all meet at one NIC.
        self._peers = sorted(range(self.size), key=lambda peer: -(peer ^ self.rank))[:-1]
        self._bytes = np.zeros((2, self.size), np.int64)
        self.bytes_to = self._bytes[0]  # all that this rank has sent to each
        self.doing = "an exchange"  # for the watchdog's lines
        self.finished: Stamp | None = None  # the end of the last collective
        self.watchdog = Watchdog(group)
        self._issued, self._failure = 0, ""

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise NimbleError("The process group was destroyed. Build a Dispatcher on the new one.")
        return group

    def device_for(self, tensor: object = None) -> torch.device:
        """Where to gather from: beside `tensor` if the group can, so that errors travel too."""
        if isinstance(tensor, Tensor) and tensor.device.type in self.backends:
            return tensor.device
        if "cpu" in self.backends:
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    def own_gpu(self) -> str | None:
        """The UUID of this rank's GPU, if the group sends over that GPU's links."""
        if self.backends.get("cuda") != "nccl":
            return None
        return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)

    def is_alive(self) -> bool:
        return self._group() in c10d._world.pg_map

    def bytes_moved(self) -> np.ndarray:
        """[2, size]: all that this rank has sent to each peer, and received from it."""
        return self._bytes.copy()

    def gather(self, record: Tensor) -> Tensor:
        """[size, length]: every rank's flat record."""
        records, ones = record.new_empty(self.size, len(record)), [1] * self.size
        self.issue(records, record, ones, ones, "the count gather", gather=True)
        return records

    def exchange(
        self,
        received: Tensor,
        sent: Tensor,
        receive_splits: list[int],
        send_splits: list[int],
        async_op: bool = False,
        part: str = "its one round",
        stock: bool = False,
    ) -> dist.Work | None:
        """An uneven all-to-all of contiguous rows. It returns a Work only if it has not finished.

        All ranks enter, even with nothing to move: NCCL needs that. For tiny exchanges all may
        choose `stock`, which is quicker on gloo and counts no bytes.
        """
        if not stock:
            self.count(receive_splits, send_splits, bytes_per_row(sent))
        return self.issue(received, sent, receive_splits, send_splits, part, async_op, stock)

    def count(self, received: ArrayLike, sent: ArrayLike, row_bytes: int) -> None:
        """Rows from each peer, and for each."""
        self._bytes += np.multiply((sent, received), row_bytes)  # type: ignore[arg-type]

    def issue(
        self, received: Tensor, sent: Tensor, receive_splits: list[int], send_splits: list[int],
        part: str, async_op: bool = False, stock: bool = False, gather: bool = False,
    ) -> dist.Work | None:  # fmt: skip
        """One collective, under the watchdog's eye. Its bytes are for the caller to `count`."""
        if self._failure:
            raise ExchangeFailed(f"This group failed earlier. Build a new one. {self._failure}")
        group, waits, work = self.group, self.watchdog.waits, None
        self._issued, captured = self._issued + 1, capturing(sent)
        if waits and not captured:
            self.watchdog.oldest()  # a Work that is over would keep its output alive
        splits = [*receive_splits], [*send_splits]
        wait = Wait(self._issued, self.doing, part, splits, time.monotonic())
        waits.append(wait)
        try:
            if stock:
                work = _unchecked(group, received, sent, receive_splits, send_splits, async_op)
            elif self.point_to_point and sent.is_cpu:
                rows = sent.expand_as(received) if gather else sent
                self._send_and_receive(group, received, rows, *splits)
            elif gather:
                _all_gather(received.view(-1), sent, group=group)
            else:
                work = stock_all_to_all_single(
                    received, sent, receive_splits, send_splits, group, async_op
                )
        except RuntimeError as error:
            waits.remove(wait)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            self._fail(wait, error)
            if type(error) is not RuntimeError:  # callers may catch NCCL's own by their type
                raise
            raise ExchangeFailed(self._failure) from error
        except BaseException:
            waits.remove(wait)
            raise
        if not captured:
            self.finished = Stamp(sent.device)
            if work is not None or sent.is_cuda:
                wait.is_over = self.finished.has_passed if work is None else work.is_completed
        if wait.is_over is None:
            waits.remove(wait)
        return work

    def _send_and_receive(
        self, group: dist.ProcessGroup, received: Tensor, sent: Tensor, receive_splits: list[int],
        send_splits: list[int],
    ) -> None:  # fmt: skip
        """Each split is set to 0 once it is done."""
        works, me = [], self.rank
        into, out_of = ([0, *accumulate(splits)] for splits in (receive_splits, send_splits))
        for peer in self._peers:  # receives first, or a peer's "ready" queues behind our data
            if receive_splits[peer]:
                work = group.recv([received[into[peer] : into[peer + 1]]], peer, _TAG)
                works.append((work, receive_splits, peer))
        for peer in self._peers:
            if send_splits[peer]:
                work = group.send([sent[out_of[peer] : out_of[peer + 1]]], peer, _TAG)
                works.append((work, send_splits, peer))
        if send_splits[me]:
            received[into[me] : into[me + 1]] = sent[out_of[me] : out_of[me + 1]]
        for work, splits, peer in works:
            work.wait()
            splits[peer] = 0

    def _fail(self, wait: Wait, error: RuntimeError) -> None:
        rank = self.global_ranks[self.rank]
        self._failure = f"Rank {rank} was waiting in {self.watchdog.describe(wait)}: {error}"
        log.error("nimble-moe: %s", self._failure)
        # A timeout closes all of gloo's connections. So those who wait for us fail at once too.
        for peer in self._peers if self.point_to_point else ():
            with suppress(RuntimeError):
                self.group.recv([torch.zeros(1)], peer, _TAG + 1).wait(timedelta(milliseconds=1))
