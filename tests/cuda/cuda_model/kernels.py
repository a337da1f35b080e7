"""nimble_kernels' table of operations for the model's device. The host's kernels compute them.

A launch runs beside a round that uses the same arena. So the arena's rows that it touches are read
from its slots or segments, and only its other tensors count as a whole.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from nimble_kernels import HOST, Kernels, backend
from nimble_kernels.copy_segments import ByteSegments
from nimble_kernels.row_map import TO_EXPERT, ItemRange, Launch, PassTensors, RowMap
from nimble_kernels.windows import WINDOW_ROWS
from tests.cuda.cuda_model import memory
from tests.cuda.cuda_model.memory import Part, tensors_in, unchecked


def _launch(name: str, reads: list, writes: list) -> None:
    """Enqueue a kernel. `reads` and `writes` hold Parts, tensors and containers of tensors."""
    memory.require_device(name, tensors_in([reads, writes]))
    parts = (
        [part for each in side for part in ([each] if isinstance(each, Part) else tensors_in(each))]
        for side in (reads, writes)
    )
    memory.launch(name, *parts)


def _allocating_kernel(name: str, *args: Any, changed: int = 0) -> Any:
    """Run a kernel that returns new tensors, and modifies its first `changed` arguments."""
    with unchecked():
        result = getattr(HOST, name)(*args)
    _launch(name, [args], [*map(memory.allocate, tensors_in(result)), args[:changed]])
    return result


def _byte_ranges(tensor: Tensor, offsets: np.ndarray, lengths: np.ndarray | int) -> Part:
    starts = tensor.data_ptr() + offsets.astype(np.int64)
    return Part(tensor, list(zip(starts.tolist(), (starts + lengths).tolist(), strict=True)))


def _copy_segments(
    source: Tensor, arena: Tensor, target: Tensor, segments: ByteSegments, step: int
) -> None:
    table = segments.table[segments.step_starts[step] : segments.step_starts[step + 1]]
    if len(table):
        with unchecked():
            HOST.copy_segments(source, arena, target, segments, step)
        _, from_source, read, to_target, write, length = table.T
        reads, writes = (
            [
                _byte_ranges(tensor, at[mask], length[mask])
                for tensor, mask in ((end, on), (arena, ~on))
            ]
            for end, on, at in ((source, from_source > 0, read), (target, to_target > 0, write))
        )
        _launch("copy_segments", [*reads, segments.on_device], writes)


def _arena_rows(rows: PassTensors, row_map: RowMap, step: ItemRange) -> tuple[Part, Part]:
    """Return the arena rows that hold a step's items, and the rows that their slots point to."""
    with unchecked():
        items = row_map.slots.numpy()[step.first_item : step.first_item + step.items]
    own, slots, width = items[:, -1], items[:, :-1], rows.wire.row_bytes
    onward = slots[(slots >= 0) & (slots & TO_EXPERT == 0)] >> 2
    # Rows in local peers' windows are left out. tests/dispatch/test_fences.py checks those.
    own = own[(own >= 0) & (own < WINDOW_ROWS)]
    return _byte_ranges(rows.arena, own * width, width), _byte_ranges(
        rows.arena, onward * width, width
    )


def _row_kernel(
    prepare: Callable[..., Launch], rows: PassTensors, row_map: RowMap, *arguments: Any
) -> Launch:
    """Wrap reduce_rows or scatter_rows. Given `SlotInputs`, scatter_rows also writes the slots."""
    with unchecked():
        run = prepare(rows, row_map, *arguments)

    def launch(step: ItemRange) -> None:
        with unchecked():
            run(step)
        own, onward = _arena_rows(rows, row_map, step)
        items = [own, rows.tokens, rows.weights]
        copies = [onward, rows.expert_rows, rows.expert_weights]
        tables = [row_map, arguments, rows.windows and rows.windows[1:]]
        if prepare is HOST.reduce_rows:
            _launch("reduce_rows", [*copies, tables], items)
        else:
            filled = [] if arguments[0] is None else [row_map]
            _launch("scatter_rows", [*items, tables], copies + filled)

    return launch


_KERNELS = Kernels(
    copy_segments=_copy_segments,
    count_routes=partial(_allocating_kernel, "count_routes"),
    pack_counts=partial(_allocating_kernel, "pack_counts"),
    scatter_rows=partial(_row_kernel, HOST.scatter_rows),
    reduce_rows=lambda rows, row_map, scales: _row_kernel(HOST.reduce_rows, rows, row_map, scales),
    weight_grads=partial(_allocating_kernel, "weight_grads", changed=1),
    mark_tokens=partial(_allocating_kernel, "mark_tokens"),
    reassign_choices=partial(_allocating_kernel, "reassign_choices"),
)


def install() -> None:
    """Make nimble_kernels take these kernels in place of Triton's."""
    backend.try_triton = lambda device, strict: _KERNELS
