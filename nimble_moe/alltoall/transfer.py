"""One all-to-all of plain bytes, planned and ready to run on this rank.

A transfer can run any number of times, forward or *transposed*: with senders and receivers swapped,
as a combine and a backward pass need. This module deals with tensors' memory, streams and
`async_op`. The rounds of a relayed transfer are in executor.py.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch.distributed as dist
from torch import Tensor

from nimble_kernels.views import as_bytes
from nimble_moe.alltoall.executor import RelayPlan, run_relay_plan
from nimble_moe.group.context import GroupContext
from nimble_moe.group.metadata_exchange import check_same_call
from nimble_moe.group.profiling import profiler_range, timed_exchange
from nimble_moe.group.steering import CallTiming
from nimble_moe.telemetry.totals import totals
from nimble_moe.transport.streams import CommEvent, is_capturing
from nimble_moe.transport.tensor_forms import materialized, wait_if_async
from nimble_moe.transport.works import CommWork, HostWork


@dataclass(eq=False)
class Transfer:
    """This rank's part in one all-to-all. With only the first three fields, it is sent directly.

    Attributes:
        context: The group context.
        send_bytes: The bytes for each rank, in the forward direction.
        receive_bytes: The bytes from each rank, in the forward direction.
        relay_plan: This rank's copies and rounds. None means one direct round, with no arena.
        stock: Whether a direct round is torch's all-to-all, even on gloo. It suits tiny calls.
        sparse: Whether a direct round is sent point to point, because most pairs have no bytes.
        gather_share: What `GatherBackoff.record_gather` needs to know about this call.
        timing: The call timing that the first run ends, if any.
        after_first_run: Bookkeeping that can wait until the first run's rows are on their way.
        gather_number: The number of count gathers so far, which names the transfer on all ranks.
    """

    context: GroupContext
    send_bytes: list[int]
    receive_bytes: list[int]
    relay_plan: RelayPlan | None = None
    stock: bool = False
    sparse: bool = False
    gather_share: float = 1.0
    timing: CallTiming | None = None
    after_first_run: Callable[[], None] | None = None
    gather_number: int = field(init=False)

    def __post_init__(self) -> None:
        self.gather_number = self.context.transport.order.gathers

    def run(
        self,
        output: Tensor,
        input: Tensor,
        async_op: bool = False,
        transposed: bool = False,
        name: str = "all_to_all",
    ) -> dist.Work | None:
        """Move the bytes. Collective.

        Args:
            output: Takes the received bytes. It is contiguous in some memory format.
            input: Holds the bytes to send, in any memory layout. It may overlap `output`.
            async_op: Return without waiting for the bytes.
            transposed: Send `receive_bytes` and receive `send_bytes`.
            name: What metrics, profilers and the watchdog call this exchange.

        Returns:
            A Work if `async_op` is set, and otherwise None.

        Raises:
            ExchangeFailed: If a peer died or stalled.
        """
        source = as_bytes(materialized(input).detach())
        output = wait_if_async(output).detach()
        # Bytes travel in row-major order, since ranks may use different memory formats. An output
        # whose memory is not in that order, or is negated or conjugated, is filled from a buffer.
        is_staged = not output.is_contiguous() or output.is_conj() or output.is_neg()
        buffer = output.new_empty(output.shape) if is_staged else output
        target = as_bytes(buffer)
        event = CommEvent(output.device)
        if _overlap(source, target):
            source = source.clone()
        timing, after_first_run = self.timing, self.after_first_run
        self.timing = self.after_first_run = None

        transport, work = self.context.transport, None
        is_one_untimed_collective = self.relay_plan is None and timing is None and not self.sparse
        if async_op and is_one_untimed_collective and not (is_staged and event.on_gpu):
            # The backend's Work can be returned. It ends on the backend's stream, so it is untimed.
            with profiler_range(transport, name, event):
                work = self._run_direct(target, source, transposed, async_op=True)
            if work is not None and not event.on_gpu:
                work = HostWork(partial(_wait_and_unstage, work, buffer, output), output)
        else:
            # A blocking direct round stays on the caller's stream.
            held = source, target, output
            stream = event.issue(*held) if self.relay_plan or async_op else nullcontext()
            with timed_exchange(transport, name, event, timing), stream:
                if self.relay_plan is None:
                    self._run_direct(target, source, transposed, async_op=False)
                else:
                    run_relay_plan(self.context, self.relay_plan, target, source, transposed)
                if is_staged:
                    output.copy_(buffer)

        if after_first_run is not None:
            after_first_run()
        if async_op:
            return work or CommWork(event, output)
        event.wait()
        return None

    def record_call_order(self, name: str, input: Tensor) -> None:
        """Add a run to the group's call order. Call it before each run that follows no gather.

        Nothing lines the ranks up before such a run, so they could issue their runs in different
        orders. The next count gather notices that. With `Config.debug` this method checks at once,
        and is collective.

        Args:
            name: The name of the run, such as "combine_forward".
            input: The tensor that the run will send.

        Raises:
            NimbleError: On every rank, if that check finds a rank in another call.
        """
        transport = self.context.transport
        exchange = f"{name} of the all-to-all at count gather {self.gather_number}"
        if self.context.config.debug and not is_capturing(input):
            check_same_call(transport, exchange, input.device)
        transport.order.add(exchange)

    def _run_direct(
        self, target: Tensor, source: Tensor, transposed: bool, async_op: bool
    ) -> dist.Work | None:
        transport = self.context.transport
        sent, received = self.send_bytes, self.receive_bytes
        if transposed:
            sent, received = received, sent
        totals.add_direct_exchange(len(source) - sent[transport.rank])
        return transport.exchange(
            target, source, received, sent, async_op, stock=self.stock, sparse=self.sparse
        )


def _wait_and_unstage(work: dist.Work, buffer: Tensor, output: Tensor) -> None:
    work.wait()
    if buffer is not output:
        output.copy_(buffer)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Return whether two flat uint8 tensors share any memory."""
    return a.data_ptr() < b.data_ptr() + len(b) and b.data_ptr() < a.data_ptr() + len(a)
