"""The only two collectives that nimble-moe issues, always on the group that it was given.

An exchange is *sparse* if many peers have nothing for each other. NCCL's all-to-all would send them
empty messages, and share its channels equally among all peers. So a sparse exchange is one batch of
sends and receives, to the peers that have rows. All ranks must agree on whether one is sparse.
"""

import logging
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import compress
from typing import NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from nimble_kernels.tables import bytes_per_row
from nimble_moe.errors import ExchangeFailed, NimbleError
from nimble_moe.telemetry.timestamps import Timestamp
from nimble_moe.transport.call_order import CallOrder
from nimble_moe.transport.groups import DESTROYED, unwrap
from nimble_moe.transport.streams import capturing
from nimble_moe.transport.watchdog import Wait, Watchdog
from nimble_moe.transport.works import HostWork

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


class PostedExchange(NamedTuple):
    """An exchange that has been issued, and not yet waited for."""

    wait: Wait
    works: list[tuple[dist.Work, list[int], int]]  # each with the splits and peer that it is for
    device: torch.device


class Transport:
    """One process group, or a wrapper of one. It is held weakly, so destroying it frees it."""

    def __init__(self, given: dist.ProcessGroup) -> None:
        group = unwrap(given)
        self._group = weakref.ref(group)
        self._wrapper = None if group is given else weakref.ref(given)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.global_ranks = dist.get_process_group_ranks(group)
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.backends = dict(pairs)
        # gloo's own all-to-all runs each pair half duplex, and its gather is a ring, whose last
        # hops queue behind the data of ranks that are done. Its sends and receives do neither.
        self.point_to_point = self.backends.get("cpu") == "gloo"
        self._bytes = np.zeros((2, self.size), np.int64)
        self.bytes_to = self._bytes[0]  # all that this rank has sent to each
        self.doing = "an exchange"  # for the watchdog's lines
        self.finished: Timestamp | None = None  # the end of the last collective
        self.watchdog, self.order = Watchdog(group), CallOrder()
        self.issued, self._failure = 0, ""

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if self._wrapper is not None and (inner := unwrap(self._wrapper())) is not group:
            self._adopt(group := inner)
        if group is None:
            raise NimbleError(DESTROYED)
        return group

    def given(self) -> dist.ProcessGroup:
        """The group as its callers know it, which may be a wrapper."""
        if (given := (self._wrapper or self._group)()) is None:
            raise NimbleError(DESTROYED)
        return given

    def _adopt(self, group: dist.ProcessGroup) -> None:
        """The wrapper's group has been remade. All that was learnt of its links still holds."""
        if dist.get_process_group_ranks(group) != self.global_ranks:
            raise NimbleError("The group was remade with other ranks. Give it a new wrapper too.")
        patience, self._group, self._failure = self.watchdog.patience, weakref.ref(group), ""
        self.watchdog, self.order, self.issued = Watchdog(group), CallOrder(), 0
        self.watchdog.patience = patience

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
        """Whether it may be used again. A wrapper outlives the groups inside it."""
        if self._wrapper is not None:
            return self._wrapper() is not None and dist.is_initialized()
        return self._group() in c10d._world.pg_map

    def __deepcopy__(self, memo: dict) -> "Transport":
        return self

    def bytes_moved(self) -> np.ndarray:
        """[2, size]: all that this rank has sent to each peer, and received from it."""
        return self._bytes.copy()

    def gather(self, record: Tensor) -> Tensor:
        """[size, length]: every rank's flat record."""
        records, ones = record.new_empty(self.size, len(record)), [1] * self.size
        self.issue(records, record, ones, ones, "the count gather", gather=True)
        return records

    def start_gather(self, record: Tensor) -> tuple[Tensor, dist.Work]:
        """`gather`, without waiting for the peers."""
        records, ones = record.new_empty(self.size, len(record)), [1] * self.size
        work = self.issue(records, record, ones, ones, "the count gather", True, gather=True)
        assert work is not None
        return records, work

    def gather_uneven(
        self, records: Tensor, receive_splits: list[int], splits: list[int]
    ) -> Tensor:
        """A gather in which each peer gets a flat record of its own, of a fixed length."""
        received = records.new_empty(sum(receive_splits))
        self.issue(received, records, receive_splits, splits, "the count gather")
        return received

    def can_skip_peers(self, device: torch.device) -> bool:
        """Whether exchanges of tensors on that device may be sparse."""
        return self.point_to_point if device.type == "cpu" else self.backends[device.type] == "nccl"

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
        """An uneven all-to-all of contiguous rows. It returns a Work only if it has not finished.

        All ranks enter, even with nothing to move. For tiny exchanges all may choose `stock`, which
        is quicker on gloo and counts no bytes.
        """
        if not stock:
            self.count(receive_splits, send_splits, bytes_per_row(sent))
        if sparse and self.can_skip_peers(sent.device):
            self.wait(self.post(received, sent, receive_splits, send_splits, part, sparse))
            return None
        return self.issue(received, sent, receive_splits, send_splits, part, async_op, stock)

    def count(self, received: ArrayLike, sent: ArrayLike, row_bytes: int) -> None:
        """Rows from each peer, and for each."""
        self.count_both(np.array((sent, received), np.int64), row_bytes)

    def count_both(self, rows: np.ndarray, row_bytes: int) -> None:
        """[2, size]: rows for each peer, and from each."""
        self._bytes += rows * row_bytes

    def issue(
        self, received: Tensor, sent: Tensor, receive_splits: list[int], send_splits: list[int],
        part: str, async_op: bool = False, stock: bool = False, gather: bool = False,
    ) -> dist.Work | None:  # fmt: skip
        """One collective, under the watchdog's eye. Its bytes are for the caller to `count`."""
        if self.point_to_point and sent.is_cpu and not stock:
            rows = sent.expand_as(received) if gather else sent
            posted = self.post(received, rows, receive_splits, send_splits, part, True)
            if async_op:
                return HostWork(partial(self.wait, posted), received)
            self.wait(posted)
            return None
        group, wait, work = self.group, self._watch(sent, receive_splits, send_splits, part), None
        try:
            if stock:
                work = _unchecked(group, received, sent, receive_splits, send_splits, async_op)
            elif gather:
                work = _all_gather(received.view(-1), sent, group=group, async_op=async_op)
            else:
                work = stock_all_to_all_single(
                    received, sent, receive_splits, send_splits, group, async_op
                )
        except BaseException as error:
            self._raise(wait, error)
        self._issued_on(sent.device, wait, work)
        return work

    def post(
        self,
        received: Tensor,
        sent: Tensor,
        receive_splits: list[int],
        send_splits: list[int],
        part: str,
        sparse: bool,
    ) -> PostedExchange:
        """Issue an exchange that runs beside what is launched before `wait`.

        It may be `sparse` only where `can_skip_peers`. Its bytes are for the caller to `count`.
        """
        group, wait = self.group, self._watch(sent, receive_splits, send_splits, part)
        try:
            if sparse or (self.point_to_point and sent.is_cpu):
                works = self._send_and_receive(group, received, sent, wait.splits)
            else:
                work = stock_all_to_all_single(
                    received, sent, receive_splits, send_splits, group, True
                )
                works = [(work, [0], 0)]
        except BaseException as error:
            self._raise(wait, error)
        return PostedExchange(wait, works, sent.device)

    def wait(self, posted: PostedExchange) -> None:
        """On NCCL the current stream waits, and on gloo the host."""
        try:
            for work, splits, peer in posted.works:
                work.wait()
                splits[peer] = 0  # so that the watchdog does not name a peer that is done
        except BaseException as error:
            self._raise(posted.wait, error)
        self._issued_on(posted.device, posted.wait, None)

    def launch_watched(
        self, launch: Callable[[], object], tensor: Tensor, peers: list[int], part: str
    ) -> None:
        """Enqueue a wait on `tensor`'s GPU, for the `peers` that are not 0, under the watchdog."""
        wait = self._watch(tensor, peers, peers, part)
        try:
            launch()
        except BaseException as error:
            self._raise(wait, error)
        self._issued_on(tensor.device, wait, None)

    def _send_and_receive(
        self,
        group: dist.ProcessGroup,
        received: Tensor,
        sent: Tensor,
        splits: tuple[list[int], list[int]],
    ) -> list[tuple[dist.Work, list[int], int]]:
        (into, own_part), (out_of, own_rows) = map(self._messages, (received, sent), splits)
        recv, send, works = group.recv, group.send, []
        if self.point_to_point and sent.is_cpu:
            # Receives go first, or a peer's "ready" queues behind our data. So do far peers, in
            # another order on each rank, so that senders do not all meet at one NIC.
            for call, messages, amounts in zip((recv, send), (into, out_of), splits, strict=True):
                for peer in sorted(messages, key=self.rank.__xor__, reverse=True):
                    works.append((call([messages[peer]], peer, _TAG), amounts, peer))
        elif into or out_of:
            group._start_coalescing(sent.device)
            for peer, message in into.items():
                recv([message], peer, _TAG)
            for peer, message in out_of.items():
                send([message], peer, _TAG)
            if (work := group._end_coalescing(sent.device)) is not None:
                works.append((work, [0], 0))
        if own_part is not None and own_rows is not None:
            own_part.copy_(own_rows)
        return works

    def _messages(self, rows: Tensor, splits: list[int]) -> tuple[dict[int, Tensor], Tensor | None]:
        """The rows for each other peer that has any, and this rank's own."""
        parts = rows.unsafe_split_with_sizes([*filter(None, splits)]) if rows.shape[0] else ()
        messages = dict(zip(compress(range(self.size), splits), parts, strict=True))
        return messages, messages.pop(self.rank, None)

    def _watch(
        self, sent: Tensor, receive_splits: list[int], send_splits: list[int], part: str
    ) -> Wait:
        """Tell the watchdog of a collective that is about to be issued."""
        if self._failure:
            raise ExchangeFailed(f"This group failed earlier. Build a new one. {self._failure}")
        if self.watchdog.waits and not capturing(sent):
            self.watchdog.oldest()  # a Work that is over would keep its output alive
        self.issued += 1
        splits = [*receive_splits], [*send_splits]
        self.watchdog.waits.append(
            wait := Wait(self.issued, self.doing, part, splits, time.monotonic())
        )
        return wait

    def _issued_on(self, device: torch.device, wait: Wait, work: dist.Work | None) -> None:
        """The host has left a collective. The watchdog keeps it for as long as it may still run."""
        on_gpu = device.type == "cuda"
        if not (on_gpu and torch.cuda.is_current_stream_capturing()):
            self.finished = Timestamp(device)
            if work is not None or on_gpu:
                wait.is_over = self.finished.has_passed if work is None else work.is_completed
        if wait.is_over is None:
            self.watchdog.waits.remove(wait)

    def _raise(self, wait: Wait, error: BaseException) -> NoReturn:
        self.watchdog.waits.remove(wait)
        if not isinstance(error, RuntimeError) or isinstance(error, torch.OutOfMemoryError):
            raise error
        self._fail(wait, error)
        if type(error) is not RuntimeError:  # callers may catch NCCL's own by their type
            raise error
        raise ExchangeFailed(self._failure) from error

    def _fail(self, wait: Wait, error: RuntimeError) -> None:
        rank = self.global_ranks[self.rank]
        self._failure = f"Rank {rank} was waiting in {self.watchdog.describe(wait)}: {error}"
        log.error("nimble-moe: %s", self._failure)
        # A timeout closes all of gloo's connections. So those who wait for us fail at once too.
        for peer in {*range(self.size)} - {self.rank} if self.point_to_point else ():
            with suppress(RuntimeError):
                self.group.recv([torch.zeros(1)], peer, _TAG + 1).wait(timedelta(milliseconds=1))
