"""Repeats an all-to-all on the stock path and on its planned route, for `Config.measure`.

Only the sizes matter to the time, so the repeats send zeros, and never touch the caller's tensors.
"""

from dataclasses import replace
from functools import partial

import torch

from nimble_moe.alltoall.transfer import Transfer
from nimble_moe.group.measurement import PASS_NAME, GainMeasurement, Repeats
from nimble_moe.group.metadata_exchange import MetadataExchange
from nimble_moe.transport.custom_ops import hidden_from_modes

_GATHERS_WILL_PAUSE = (
    "None was relayed. If that goes on, most calls will skip the count gather and the planning, "
    "which are included here."
)


class TransferMeasurement:
    """Takes the place of a Transfer's `after_first_run`, and measures the call if it is due.

    Args:
        transfer: The planned call, which has not run yet.
        device: Where its tensors are.
        planning_seconds: This rank's time to plan it.
        is_on_trial: Whether the route tuner has yet to settle the route of such calls.
        is_layer: Whether it is a layer's dispatch. Then its combine is measured with it.
        stock_gathers: Whether its count gather replaced one that the stock path needs too.
    """

    def __init__(
        self,
        transfer: Transfer,
        device: torch.device,
        planning_seconds: float,
        is_on_trial: bool,
        is_layer: bool,
        stock_gathers: bool,
    ) -> None:
        self._after_first_run = transfer.after_first_run
        self._transfer = replace(transfer, timing=None, after_first_run=None)
        self._device = device
        self._planning_seconds = planning_seconds
        self._is_on_trial = is_on_trial
        self._is_layer = is_layer
        self._stock_gathers = stock_gathers

    def __call__(self) -> None:
        """Do the transfer's own bookkeeping, and then measure. Collective."""
        if self._after_first_run is not None:
            self._after_first_run()
        kind = "a layer's two forward all-to-alls" if self._is_layer else "an all-to-all"
        measurement = self._transfer.context.measurement(kind)
        if measurement.is_due(self._is_on_trial):
            self._measure(measurement)

    def _measure(self, measurement: GainMeasurement) -> None:
        sizes = self._transfer.send_bytes, self._transfer.receive_bytes
        with hidden_from_modes():
            sent, received = (
                torch.zeros(sum(each), dtype=torch.uint8, device=self._device) for each in sizes
            )
        may_pause = self._transfer.relay_plan is None and not self._stock_gathers
        repeats = Repeats(
            stock=partial(self._repeat_stock, sent, received),
            nimble=partial(self._repeat_planned, sent, received),
            remark=_GATHERS_WILL_PAUSE if may_pause else "",
        )
        measurement.measure(repeats, self._device, self._planning_seconds)

    def _repeat_stock(self, sent: torch.Tensor, received: torch.Tensor) -> None:
        transfer = self._transfer
        exchange = transfer.context.transport.exchange
        if self._stock_gathers:
            self._repeat_gather()
        exchange(received, sent, transfer.receive_bytes, transfer.send_bytes)
        if self._is_layer:
            exchange(sent, received, transfer.send_bytes, transfer.receive_bytes)

    def _repeat_planned(self, sent: torch.Tensor, received: torch.Tensor) -> None:
        self._repeat_gather()
        self._transfer.run(received, sent, name=PASS_NAME)
        if self._is_layer:
            self._transfer.run(sent, received, transposed=True, name=PASS_NAME)

    def _repeat_gather(self) -> None:
        MetadataExchange(self._transfer.context.transport, PASS_NAME, self._device).handshake()
