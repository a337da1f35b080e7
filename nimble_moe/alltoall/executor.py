"""The executor for plain bytes, on gloo and NCCL alike: one launch, one exchange, and again.

Step t unpacks what round t - 1 brought, forwards what must go on, and packs round t. Transposed,
the steps and rounds run from last to first with senders and receivers swapped, which is the way
back and any backward pass. The calling thread issues every round, so all ranks launch their
collectives in the same order.
"""

from collections.abc import Callable

from torch import Tensor

from nimble_moe.planning.layout import Layout
from nimble_moe.telemetry.metrics import totals
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.streams import without_record_stream


def run_rounds(
    transport: Transport,
    layout: Layout,
    arena: Tensor,
    launch: Callable[[int], None],
    transposed: bool,
) -> None:
    """`arena` is [at least layout.arena_rows, any width] uint8. `launch(t)` runs step t on it."""
    rows, sparse = without_record_stream(arena), transport.can_skip_peers(arena.device)
    row_bytes, count = rows.shape[1], len(layout.rounds)
    sent_rows, received_rows = layout.totals[::-1] if transposed else layout.totals
    transport.count(received_rows, sent_rows, row_bytes)
    launch(count if transposed else 0)
    for t in reversed(range(count)) if transposed else range(count):
        if round := layout.rounds[t]:
            send_at, send_splits, receive_at, receive_splits = (
                round.transposed() if transposed else round
            )
            sent = rows[send_at : send_at + sum(send_splits)]
            received = rows[receive_at : receive_at + sum(receive_splits)]
            part = f"round {count - t if transposed else t + 1} of {count}"
            transport.wait(
                transport.post(received, sent, receive_splits, send_splits, part, sparse)
            )
            totals.rounds += 1
            totals.bytes_sent += sent.numel()
        launch(t if transposed else t + 1)
    totals.exchanges += 1
    totals.relayed_exchanges += not layout.direct
    totals.bytes_relayed += layout.relayed_rows[transposed] * row_bytes
    totals.peak_buffer_bytes = max(totals.peak_buffer_bytes, layout.arena_rows * row_bytes)
