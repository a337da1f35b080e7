"""Runs a schedule on the window route: the same steps and rounds, with fences between them.

Every pass begins with a fence, because local peers may still be using the windows for the previous
pass. Several dispatches in flight need nothing more, since they all run on one stream.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nimble_kernels.row_map import ItemRange, Launch, WireFormat
from nimble_kernels.windows import WINDOW_ROWS, MappedWindows, as_arena
from nimble_moe.dispatch.handle import DispatchHandle, ExchangePass
from nimble_moe.dispatch.schedule_tables import RECEIVE, SEND
from nimble_moe.errors import NimbleError
from nimble_moe.telemetry.totals import totals
from nimble_moe.transport.shared_files import SharedFiles
from nimble_moe.transport.windows import Window


@dataclass(eq=False, kw_only=True)
class WindowHandle(DispatchHandle):
    """A DispatchHandle whose arena is this rank's window."""

    window: Window
    local_peer_rows: np.ndarray  # as in a WindowSchedule
    relay_memory: int  # Config.relay_memory, which limits the spare room of a window that grows

    _FIRST_NETWORK_ROUND = 1

    def _begin_pass(
        self, call: ExchangePass, wire: WireFormat, reverse: bool
    ) -> tuple[Tensor, MappedWindows]:
        """Grow the window if it is too small, and issue the pass's first fence."""
        window, num_rows = self.window, max(self.schedule.arena_rows, 1)
        if num_rows > WINDOW_ROWS:
            raise NimbleError(
                f"A window would need {num_rows} rows, but it can hold at most {WINDOW_ROWS}. "
                "Dispatch fewer tokens at once, or set nvlink='collective'."
            )
        window.reserve(num_rows * wire.row_bytes, self.relay_memory)
        rows_to_local_peers = self.local_peer_rows[:, RECEIVE if reverse else SEND].sum()
        totals.bytes_sent += int(rows_to_local_peers) * wire.payload

        if self.row_map is None:  # a forward dispatch: the count gather has checked the ranks
            window.fence("the fence before its first step")
            windows = window.rows
        else:  # the gather is a fence too, and the kernels compare the tags that it returns
            windows = window.rows._replace(stamps=window.gather(call.tag).view(-1))
        return as_arena(windows.buffers[0], wire.row_bytes), windows

    def _run_step(
        self, launch: Launch, step: ItemRange, position: int, wire: WireFormat, reverse: bool
    ) -> None:
        """Launch one step, with a fence if it lies between two rounds.

        The fence precedes the step in a scatter, and so it follows the step in a reduce.
        """
        last = len(self.local_peer_rows) - 1
        has_fence = position % 2 == 0 and 0 < position < last
        if has_fence and not reverse:
            self.window.fence(f"fence {position // 2} of {last // 2 - 1}")
        if step.items:
            launch(step)
        if meter := _traffic_meter(self.window):
            meter(self._local_peer_rows_at(position, reverse) * wire.row_bytes)
        if has_fence and reverse:
            self.window.fence(f"fence {position // 2} of {last // 2 - 1}")

    def _local_peer_rows_at(self, position: int, reverse: bool) -> np.ndarray:
        """Return [2, GPUs of a node]: the rows that one step moves to and from each local peer."""
        if reverse:  # steps run from last to first, and rows move the other way
            return self.local_peer_rows[-1 - position, ::-1]
        return self.local_peer_rows[position]


def _traffic_meter(window: Window) -> Callable[[np.ndarray], None] | None:
    """Return the function to call with the bytes that each step moves, if the window wants that.

    Only the testbed's windows do, because loads and stores bypass its shaped links.
    """
    memory = window.memory
    return memory.emulate_traffic if isinstance(memory, SharedFiles) and memory.is_shaped else None
