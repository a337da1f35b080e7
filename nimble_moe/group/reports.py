"""Gathers a little JSON from every rank, and words the error when ranks fail or disagree.

This is the slow path: it runs at startup, and after a count gather has shown a problem. Reports are
padded to a fixed length, so that one collective suffices.
"""

import json

import numpy as np
import torch

from nimble_kernels.tables import upload
from nimble_moe.errors import format_ranks
from nimble_moe.transport.collectives import Transport

# The names of two facts that every call has. They complete "Ranks disagree on ...".
CALL_FACT = "which call this is"
ORDER_FACT = "their exchanges since the last count gather"

_REPORT_BYTES = 16384
_MAX_FAILURES_SHOWN = 3
_MAX_VALUES_SHOWN = 4

_DEFAULT_ADVICE = "Make it the same on every rank."
_IN_ORDER = "Make the same dispatches, combines and backward passes on every rank, in one order."
_ADVICE = {  # by the fact on which ranks disagree
    ORDER_FACT: (
        f"Do not use their results. {_IN_ORDER} With debug=True, the first such call raises."
    ),
    CALL_FACT: _IN_ORDER,
    "which dispatch is combined": _IN_ORDER,
    "whether rows need a gradient": "Run the experts on every rank, even on one that got no rows.",
}


def gather_reports(transport: Transport, report: dict, device: torch.device) -> list[dict]:
    """Gather a dict from every rank. Collective, and it syncs with the host.

    Args:
        transport: The group.
        report: This rank's dict. If its JSON is over 16 KiB, a "failure" is sent in its place.
        device: Where the gather's tensors are put.

    Returns:
        Every rank's dict, in the order of the ranks.
    """
    text = json.dumps(report).encode()
    if len(text) > _REPORT_BYTES:
        text = json.dumps({"failure": "a rank's report is too long", "facts": {}}).encode()
    record = np.frombuffer(text.ljust(_REPORT_BYTES), np.uint8).copy()
    records = transport.gather(upload(record, device)).cpu().numpy()
    return [json.loads(record.tobytes()) for record in records]


def explain_failure(reports: list[dict], ranks: list[int]) -> str:
    """Word the error for ranks whose checks failed, or else for ranks that disagree.

    Args:
        reports: For each rank, its "failure" (an error message, or "") and its "facts" (text by
            name).
        ranks: The global rank of each report.

    Returns:
        A message with the first few failures, or else with the first fact that differs.
    """
    failures = _ranks_by_value([report["failure"] for report in reports], ranks)
    failures.pop("", None)
    if failures:
        shown = list(failures.items())[:_MAX_FAILURES_SHOWN]
        return " ".join(f"On {who}: {failure}" for failure, who in shown)
    for name in dict.fromkeys(name for report in reports for name in report["facts"]):
        values = _ranks_by_value([report["facts"].get(name, "unset") for report in reports], ranks)
        if len(values) > 1:
            shown = list(values.items())[:_MAX_VALUES_SHOWN]
            listed = "; ".join(f"{value} on {who}" for value, who in shown)
            return f"Ranks disagree on {name}: {listed}. {_ADVICE.get(name, _DEFAULT_ADVICE)}"
    # Facts are cut short before they are gathered, and the difference was in the part that was cut.
    return "Ranks disagree on a long setting. Give every rank the same Config and topology."


def _ranks_by_value(values: list[str], ranks: list[int]) -> dict[str, str]:
    """Map each distinct value to the ranks that have it, in words such as "ranks 0, 1"."""
    holders: dict[str, list[int]] = {}
    for rank, value in zip(ranks, values, strict=True):
        holders.setdefault(value, []).append(rank)
    return {value: format_ranks(holding) for value, holding in holders.items()}
