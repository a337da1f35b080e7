"""The only two collectives that nimble-moe issues: a gather and an uneven all-to-all.

Both run on the group that the user gave, and every call is registered with the group's watchdog.
So are the sends and receives that carry lent experts.

An all-to-all is called an *exchange* here. It is *sparse* if many pairs of ranks have nothing for
each other, and then runs as sends and receives (see point_to_point.py). All ranks must agree on
whether an exchange is sparse.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from nimble_kernels.views import bytes_per_row
from nimble_moe.errors import ExchangeFailed
from nimble_moe.telemetry.timestamps import Timestamp
from nimble_moe.transport.call_order import CallOrder
from nimble_moe.transport.groups import WeakGroup, unwrap
from nimble_moe.transport.point_to_point import (
    Message,
    PeerWork,
    close_gloo_connection,
    for_all_peers,
    post_messages,
)
from nimble_moe.transport.streams import is_capturing
from nimble_moe.transport.watchdog import PendingCollective, Watchdog
from nimble_moe.transport.works import HostWork

log = logging.getLogger("nimble_moe")

stock_all_to_all_single = c10d.all_to_all_single  # install() does not replace this name
_all_gather = getattr(c10d, "all_gather_single", None) or c10d.all_gather_into_tensor
_BLOCKING_OPTIONS, _ASYNC_OPTIONS = dist.AllToAllOptions(), dist.AllToAllOptions()
with suppress(AttributeError):  # in older releases of torch, every collective is asynchronous
    _BLOCKING_OPTIONS.asyncOp = False
    _ASYNC_OPTIONS.asyncOp = True
_GATHER = "the count gather"  # its name in the watchdog's log lines


class PostedExchange(NamedTuple):
    """An exchange that has been issued and not yet waited for.

    Attributes:
        pending: Its entry in the watchdog's queue.
        works: The backend's works to wait for.
        device: The device of its tensors.
    """

    pending: PendingCollective
    works: list[PeerWork]
    device: torch.device


class Transport(WeakGroup):
    """Issues collectives on one process group, counts their bytes and reports their failures.

    The gathers, `exchange`, `issue` and `post` are collective: every rank of the group must call
    them in the same order, even with nothing to send. The one exception is a sparse round, which
    is made of sends and receives: a rank that has no rows in it may skip it.

    If the backend fails, these methods raise `ExchangeFailed` or the backend's own subclass of
    `RuntimeError`. From then on, every call raises `ExchangeFailed`.

    Args:
        given: A process group, or a wrapper that holds exactly one as an attribute.

    Attributes:
        cpu_uses_gloo: Whether CPU tensors go through gloo, and so as sends and receives.
        bytes_to: [size] int64, the bytes that this rank has sent to each rank so far.
        current_call: What the caller is doing, such as "combine_forward", for log lines and errors.
        last_collective_end: When the latest collective ended, or None before the first.
        num_issued: The number of collectives so far, by which log lines identify them.
        watchdog: Logs what this rank is waiting for if it stalls.
        order: The checksum of the order in which exchanges were issued.
    """

    def __init__(self, given: dist.ProcessGroup) -> None:
        super().__init__(given)
        self.cpu_uses_gloo = self.backends.get("cpu") == "gloo"
        self._bytes = np.zeros((2, self.size), np.int64)  # sent, received
        self.bytes_to = self._bytes[0]
        self.current_call = "an exchange"
        self.last_collective_end: Timestamp | None = None
        self._start_on(unwrap(given))

    def __deepcopy__(self, memo: dict) -> "Transport":
        """Let a copied model share the transport, since it shares the process group."""
        return self

    def gather(self, record: Tensor) -> Tensor:
        """Gather one record from every rank. This is collective.

        Args:
            record: [length], with the same length and dtype on every rank.

        Returns:
            [size, length], every rank's record.
        """
        records = record.new_empty(self.size, len(record))
        self._gather_into(records, record, False)
        return records

    def start_gather(self, record: Tensor) -> tuple[Tensor, dist.Work]:
        """Start a `gather` without waiting for the peers. This is collective.

        Args:
            record: [length], with the same length and dtype on every rank.

        Returns:
            The records [size, length], and the work to wait for before they are read.
        """
        records = record.new_empty(self.size, len(record))
        work = self._gather_into(records, record, True)
        assert work is not None
        return records, work

    def gather_uneven(
        self, records: Tensor, receive_splits: list[int], splits: list[int]
    ) -> Tensor:
        """Run a gather in which a rank has a different record for each peer. This is collective.

        Args:
            records: [sum(splits)], the record for each rank, end to end.
            receive_splits: The length of the record from each rank.
            splits: The length of the record for each rank.

        Returns:
            [sum(receive_splits)], the record from each rank, end to end.
        """
        received = records.new_empty(sum(receive_splits))
        self.issue(received, records, receive_splits, splits, _GATHER)
        return received

    def can_skip_peers(self, device: torch.device) -> bool:
        """Return whether exchanges of tensors on `device` may be sparse."""
        return self.cpu_uses_gloo if device.type == "cpu" else self.backends[device.type] == "nccl"

    def exchange(
        self,
        received: Tensor,
        sent: Tensor,
        receive_splits: list[int],
        send_splits: list[int],
        async_op: bool = False,
        part: str = "its one round",
        stock: bool = False,
        sparse: bool = False,
    ) -> dist.Work | None:
        """Run an uneven all-to-all, and count its bytes. This is collective.

        Args:
            received: [sum(receive_splits), ...], contiguous. It is written.
            sent: [sum(send_splits), ...], contiguous, with the same dtype and row shape.
            receive_splits: The number of rows from each rank.
            send_splits: The number of rows for each rank.
            async_op: Whether to return without waiting. A sparse exchange always waits.
            part: Which part of `current_call` this is, for log lines and errors.
            stock: Whether to call the backend's all-to-all with no checks, and count no bytes.
                That is quicker for tiny exchanges, above all on gloo. All ranks must choose alike.
            sparse: Whether to skip the peers that have no rows, where `can_skip_peers`.

        Returns:
            A work to wait for if the exchange was left running, and otherwise None.
        """
        if not stock:
            self.count_traffic(receive_splits, send_splits, bytes_per_row(sent))
        if sparse and self.can_skip_peers(sent.device):
            self.wait(self.post(received, sent, receive_splits, send_splits, part, sparse))
            return None
        return self.issue(received, sent, receive_splits, send_splits, part, async_op, stock)

    def issue(
        self,
        received: Tensor,
        sent: Tensor,
        receive_splits: list[int],
        send_splits: list[int],
        part: str,
        async_op: bool = False,
        stock: bool = False,
    ) -> dist.Work | None:
        """Run a dense all-to-all without counting its bytes. This is collective.

        The arguments and the result are as for `exchange`.
        """
        if self.cpu_uses_gloo and sent.is_cpu and not stock:
            posted = self.post(received, sent, receive_splits, send_splits, part, True)
            if async_op:
                return HostWork(partial(self.wait, posted), received)
            self.wait(posted)
            return None
        group = self.group
        pending = self._register(sent, receive_splits, send_splits, part)
        work: dist.Work | None
        try:
            if stock:
                # This is torch's all_to_all_single without its argument checks. The caller has
                # made its own, and a tiny call would be measurably slower with both.
                options = _ASYNC_OPTIONS if async_op else _BLOCKING_OPTIONS
                work = group.alltoall_base(received, sent, receive_splits, send_splits, options)
                if work is not None and not async_op:
                    work.wait()
                    work = None
            else:
                work = stock_all_to_all_single(
                    received, sent, receive_splits, send_splits, group, async_op
                )
        except BaseException as error:
            self._raise_failure(pending, error)
        self._mark_issued(sent.device, pending, work)
        return work

    def post(
        self,
        received: Tensor,
        sent: Tensor,
        receive_splits: list[int],
        send_splits: list[int],
        part: str,
        sparse: bool,
        extra: Sequence[Message] = (),
    ) -> PostedExchange:
        """Start an exchange that overlaps whatever is launched before `wait`. This is collective.

        The arguments are as for `exchange`, but `sparse` is allowed only where `can_skip_peers`.
        `extra` are further messages, which join a sparse exchange's batch, and follow a dense one.
        The caller counts the bytes, with `count_traffic`.

        Returns:
            The exchange, to be passed to `wait`.
        """
        group = self.group
        pending = self._register(sent, receive_splits, send_splits, part)
        on_gloo = self.cpu_uses_gloo and sent.is_cpu
        try:
            if sparse or on_gloo:
                splits = pending.splits
                works = post_messages(group, self.rank, received, sent, splits, on_gloo, extra)
            else:
                work = stock_all_to_all_single(
                    received, sent, receive_splits, send_splits, group, True
                )
                works = [for_all_peers(work), *self._post_alone(extra)]
        except BaseException as error:
            self._raise_failure(pending, error)
        return PostedExchange(pending, works, sent.device)

    def post_messages(self, messages: Sequence[Message], part: str) -> PostedExchange:
        """Start at least one message, outside any exchange. Only their peers must call it too.

        Args:
            messages: This rank's sends and receives. The caller counts their bytes.
            part: Which part of `current_call` this is, for log lines and errors.

        Returns:
            The batch, to be passed to `wait`.
        """
        named = {message.peer for message in messages}
        peers = [int(rank in named) for rank in range(self.size)]
        pending = self._register(messages[0].data, peers, peers, part)
        try:
            works = self._post_alone(messages)
        except BaseException as error:
            self._raise_failure(pending, error)
        return PostedExchange(pending, works, messages[0].data.device)

    def wait(self, posted: PostedExchange) -> None:
        """Wait for an exchange from `post`. On NCCL the current stream waits, on gloo the host."""
        try:
            for work, splits, peer in posted.works:
                work.wait()
                splits[peer] = 0  # so that the watchdog does not name a peer that is done
        except BaseException as error:
            self._raise_failure(posted.pending, error)
        self._mark_issued(posted.device, posted.pending, None)

    def launch_watched(
        self, launch: Callable[[], object], tensor: Tensor, peers: list[int], part: str
    ) -> None:
        """Launch a kernel that waits for other ranks, such as a barrier, under the watchdog.

        Args:
            launch: Enqueues the kernel on the current stream.
            tensor: Any tensor on the kernel's GPU.
            peers: For each rank of the group, 1 if the kernel waits for it and otherwise 0.
            part: Which part of `current_call` this is, for log lines and errors.
        """
        pending = self._register(tensor, peers, peers, part)
        try:
            launch()
        except BaseException as error:
            self._raise_failure(pending, error)
        self._mark_issued(tensor.device, pending, None)

    def count_traffic(self, received: ArrayLike, sent: ArrayLike, row_bytes: int) -> None:
        """Add to the byte counters the rows `received` from and `sent` to each rank, [size]."""
        self.count_traffic_totals(np.array((sent, received), np.int64), row_bytes)

    def count_traffic_totals(self, rows: np.ndarray, row_bytes: int) -> None:
        """Add to the byte counters `rows` [2, size] int64: sent to each rank, then received."""
        self._bytes += rows * row_bytes

    def bytes_moved(self) -> np.ndarray:
        """Return a copy of the byte counters, [2, size] int64: sent to each rank, then received."""
        return self._bytes.copy()

    def _post_alone(self, messages: Sequence[Message]) -> list[PeerWork]:
        """Issue messages as a batch that has no rows."""
        if not messages:
            return []
        empty = messages[0].data[:0]
        return post_messages(self.group, self.rank, empty, empty, ([], []), empty.is_cpu, messages)

    def _start_on(self, group: dist.ProcessGroup) -> None:
        """Reset the state that belongs to one communicator."""
        self.watchdog = Watchdog(group)
        self.order = CallOrder()
        self.num_issued = 0
        self._failure = ""  # the message of the failure that made the group unusable

    def _switch_to(self, group: dist.ProcessGroup) -> None:
        """Follow the wrapper to its new group. What was measured about the links still holds."""
        super()._switch_to(group)
        warn_after = self.watchdog.warn_after_seconds
        self._start_on(group)
        self.watchdog.warn_after_seconds = warn_after

    def _gather_into(self, records: Tensor, record: Tensor, async_op: bool) -> dist.Work | None:
        """Issue the all-gather of `record` [length] into `records` [size, length]."""
        ones = [1] * self.size
        if self.cpu_uses_gloo and record.is_cpu:
            return self.issue(records, record.expand_as(records), ones, ones, _GATHER, async_op)
        group = self.group
        pending = self._register(record, ones, ones, _GATHER)
        try:
            work = _all_gather(records.view(-1), record, group=group, async_op=async_op)
        except BaseException as error:
            self._raise_failure(pending, error)
        self._mark_issued(record.device, pending, work)
        return work

    def _register(
        self, sent: Tensor, receive_splits: list[int], send_splits: list[int], part: str
    ) -> PendingCollective:
        """Add a collective that is about to be issued to the watchdog's queue."""
        if self._failure:
            raise ExchangeFailed(
                f"This process group failed earlier, so create a new one. {self._failure}"
            )
        if self.watchdog.pending and not is_capturing(sent):
            self.watchdog.drop_finished()  # a finished Work would keep its output alive
        self.num_issued += 1
        splits = [*receive_splits], [*send_splits]
        pending = PendingCollective(
            self.num_issued, self.current_call, part, splits, time.monotonic()
        )
        self.watchdog.pending.append(pending)
        return pending

    def _mark_issued(
        self, device: torch.device, pending: PendingCollective, work: dist.Work | None
    ) -> None:
        """Note that the host has left a collective. It stays queued while it may still run."""
        on_gpu = device.type == "cuda"
        if not (on_gpu and torch.cuda.is_current_stream_capturing()):
            self.last_collective_end = end = Timestamp(device)
            if work is not None or on_gpu:
                pending.is_finished = end.has_passed if work is None else work.is_completed
        if pending.is_finished is None:
            self.watchdog.pending.remove(pending)

    def _raise_failure(self, pending: PendingCollective, error: BaseException) -> NoReturn:
        """Raise the error of a collective. A backend's error also makes the group unusable."""
        self.watchdog.pending.remove(pending)
        if not isinstance(error, RuntimeError) or isinstance(error, torch.OutOfMemoryError):
            raise error
        rank = self.global_ranks[self.rank]
        self._failure = f"Rank {rank} was waiting in {self.watchdog.describe(pending)}: {error}"
        log.error("nimble-moe: %s", self._failure)
        if self.cpu_uses_gloo:
            for peer in {*range(self.size)} - {self.rank}:
                close_gloo_connection(self.group, peer)
        if type(error) is not RuntimeError:  # callers may catch NCCL's errors by their type
            raise error
        raise ExchangeFailed(self._failure) from error
