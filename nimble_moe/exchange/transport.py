"""The only two collectives that nimble-moe issues, always on the group that it was given."""

import weakref
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from nimble_kernels.tables import bytes_per_row
from nimble_moe.errors import NimbleError

stock_all_to_all_single = c10d.all_to_all_single  # install() leaves this name alone
_all_gather = getattr(c10d, "all_gather_single", None) or c10d.all_gather_into_tensor
_TAG = 0x4E494D  # apart from the job's own sends on the same group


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
        self.bytes_to = np.zeros(self.size, np.int64)  # all that this rank has sent to each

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

    def gather(self, record: Tensor) -> Tensor:
        """[size, length]: every rank's flat record."""
        records, ones = record.new_empty(self.size, len(record)), [1] * self.size
        if self._sends_itself(record):
            self._send_and_receive(records, record.expand_as(records), ones, ones)
        else:
            _all_gather(records.view(-1), record, group=self.group)
        return records

    def exchange(
        self,
        received: Tensor,
        sent: Tensor,
        receive_splits: list[int],
        send_splits: list[int],
        async_op: bool = False,
    ) -> dist.Work | None:
        """An uneven all-to-all of contiguous rows. It returns a Work only if it has not finished.

        All ranks enter, even with nothing to move: NCCL needs that.
        """
        self.bytes_to += np.multiply(send_splits, bytes_per_row(sent))
        if not self._sends_itself(sent):
            return stock_all_to_all_single(
                received, sent, receive_splits, send_splits, self.group, async_op
            )
        self._send_and_receive(received, sent, receive_splits, send_splits)
        return None

    def _sends_itself(self, tensor: Tensor) -> bool:
        return self.point_to_point and tensor.device.type == "cpu"

    def _send_and_receive(
        self, received: Tensor, sent: Tensor, receive_splits: list[int], send_splits: list[int]
    ) -> None:
        group, works = self.group, []
        into, out_of = ([0, *accumulate(splits)] for splits in (receive_splits, send_splits))
        for peer in self._peers:  # receives first, or a peer's "ready" queues behind our data
            if receive_splits[peer]:
                works.append(group.recv([received[into[peer] : into[peer + 1]]], peer, _TAG))
        for peer in self._peers:
            if send_splits[peer]:
                works.append(group.send([sent[out_of[peer] : out_of[peer + 1]]], peer, _TAG))
        me = self.rank
        if send_splits[me]:
            received[into[me] : into[me + 1]] = sent[out_of[me] : out_of[me + 1]]
        for work in works:
            work.wait()
