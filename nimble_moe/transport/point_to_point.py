"""An all-to-all made of sends and receives, to and from only the peers that have rows.

On NCCL it serves sparse exchanges. NCCL's all-to-all would send empty messages to the other peers,
and share its channels equally among all of them.

On gloo it serves gathers and dense exchanges too. gloo's all-to-all runs each pair of ranks half
duplex. Its all-gather is a ring, whose last hops queue behind the data of ranks that have already
finished. Its sends and receives have neither problem.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import compress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_TAG = 0x4E494D  # "NIM": keeps these messages apart from the job's other sends on the same group
_EXTRA_TAG = _TAG + 2  # on gloo, extra messages may stay in flight while later rounds are posted

# (work, splits, peer). When the work has finished, `splits[peer]` is set to 0, so that the watchdog
# no longer names that peer. It is a plain tuple because gloo makes one for every message.
PeerWork = tuple[dist.Work, list[int], int]


class Message(NamedTuple):
    """One send or receive that is not a round's rows, such as the weights of a lent expert.

    Attributes:
        data: Flat uint8, and not empty.
        peer: The other end's rank within the group.
        is_send: Whether `data` is sent, and not received.
    """

    data: Tensor
    peer: int
    is_send: bool


def for_all_peers(work: dist.Work) -> PeerWork:
    """Wrap a work that covers all peers at once. Its splits are a dummy that nobody reads."""
    return work, [0], 0


def post_messages(
    group: dist.ProcessGroup,
    rank: int,
    received: Tensor,
    sent: Tensor,
    splits: tuple[list[int], list[int]],
    on_gloo: bool,
    extra: Sequence[Message] = (),
) -> list[PeerWork]:
    """Issue the sends and receives of one exchange, and copy the rows that this rank keeps.

    Args:
        group: The process group.
        rank: This process's rank within it.
        received: [sum(receive splits), ...], written, in the order of the senders.
        sent: [sum(send splits), ...], in the same dtype, in the order of the receivers.
        splits: The rows to receive from each rank, and the rows to send to each.
        on_gloo: Whether each message is issued by itself. On NCCL they form one batch.
        extra: Further messages. Two ranks must list those between them in the same order.

    Returns:
        The works to wait for.
    """
    receive_splits, send_splits = splits
    incoming = _split_by_peer(received, receive_splits)
    outgoing = _split_by_peer(sent, send_splits)
    own_output = incoming.pop(rank, None)
    own_input = outgoing.pop(rank, None)
    recv, send = group.recv, group.send
    works = []
    if on_gloo:
        # Receives go first, or the "ready" signal that a peer waits for would queue behind this
        # rank's data. Distant peers go first, in an order that differs on each rank, so that the
        # senders do not all meet at one NIC.
        for peer in sorted(incoming, key=rank.__xor__, reverse=True):
            works.append((recv([incoming[peer]], peer, _TAG), receive_splits, peer))
        for data, peer, is_send in sorted(extra, key=lambda message: message.is_send):
            works.append(for_all_peers((send if is_send else recv)([data], peer, _EXTRA_TAG)))
        for peer in sorted(outgoing, key=rank.__xor__, reverse=True):
            works.append((send([outgoing[peer]], peer, _TAG), send_splits, peer))
    elif incoming or outgoing or extra:
        # What `dist.batch_isend_irecv` does, without building a P2POp for each message.
        group._start_coalescing(sent.device)
        for peer, message in incoming.items():
            recv([message], peer, _TAG)
        for peer, message in outgoing.items():
            send([message], peer, _TAG)
        for data, peer, is_send in extra:
            (send if is_send else recv)([data], peer, _EXTRA_TAG)
        if (work := group._end_coalescing(sent.device)) is not None:
            works.append(for_all_peers(work))
    if own_output is not None and own_input is not None:
        own_output.copy_(own_input)
    return works


def close_gloo_connection(group: dist.ProcessGroup, peer: int) -> None:
    """Make `peer` fail at once if it is waiting for this rank.

    gloo closes its connections when a wait times out, so this waits for a message that never comes.
    """
    with suppress(RuntimeError):
        group.recv([torch.zeros(1)], peer, _TAG + 1).wait(timedelta(milliseconds=1))


def _split_by_peer(rows: Tensor, splits: list[int]) -> dict[int, Tensor]:
    """Return a view of the rows of each rank whose split is not 0."""
    parts = rows.unsafe_split_with_sizes([*filter(None, splits)]) if rows.shape[0] else ()
    return dict(zip(compress(range(len(splits)), splits), parts, strict=True))
