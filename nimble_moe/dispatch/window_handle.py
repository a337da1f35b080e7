"""The executor on the window route: the same steps and rounds, with fences between them.

A pass begins with a fence, since its mates may still be using the windows for the last one. That is
all that dispatches in flight need, because they share one stream.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nimble_kernels.row_map import Step, WireFormat
from nimble_kernels.scatter_rows import Launch
from nimble_kernels.windows import WINDOW_ROWS, Windows, as_arena
from nimble_moe.dispatch.handle import DispatchHandle, ExchangePass
from nimble_moe.errors import NimbleError
from nimble_moe.telemetry.metrics import totals
from nimble_moe.transport.shared_files import SharedFiles
from nimble_moe.transport.windows import Window


@dataclass(eq=False, kw_only=True)
class WindowHandle(DispatchHandle):
    window: Window
    local_peer_rows: np.ndarray  # as in a WindowSchedule
    relay_memory: int

    def _buffers(
        self, call: ExchangePass, wire: WireFormat, reverse: bool
    ) -> tuple[Tensor, Windows]:
        window, rows = self.window, max(self.schedule.arena_rows, 1)
        if rows > WINDOW_ROWS:
            raise NimbleError(
                f"A window would hold {rows} rows, and {WINDOW_ROWS} is the most. "
                "Dispatch fewer tokens at once, or set nvlink='collective'."
            )
        window.reserve(rows * wire.row_bytes, self.relay_memory)
        totals.bytes_sent += int(self.local_peer_rows[:, int(reverse)].sum()) * wire.payload
        windows = self._begin(call)
        return as_arena(windows.buffers[0], wire.row_bytes), windows

    def _begin(self, call: ExchangePass) -> Windows:
        """A pass's first fence. The count gather has vouched for a forward dispatch already."""
        if self.row_map is None:
            self.window.fence("the fence before its first step")
            return self.window.rows
        return self.window.rows._replace(stamps=self.window.gather(call.tag).view(-1))

    def _step(
        self, launch: Launch, step: Step, number: int, wire: WireFormat, reverse: bool
    ) -> None:
        """`number` counts the steps as they run, and so from the last if `reverse`."""
        last = len(self.local_peer_rows) - 1
        is_fenced = number % 2 == 0 and 0 < number < last
        if is_fenced and not reverse:
            self.window.fence(f"fence {number // 2} of {last // 2 - 1}")
        if step.items:
            launch(step)
        if isinstance(memory := self.window.memory, SharedFiles) and memory.is_shaped:
            rows = (
                self.local_peer_rows[last - number, ::-1]
                if reverse
                else self.local_peer_rows[number]
            )
            memory.charge(rows * wire.row_bytes)
        if is_fenced and reverse:
            self.window.fence(f"fence {number // 2} of {last // 2 - 1}")
