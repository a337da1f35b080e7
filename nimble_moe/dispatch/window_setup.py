"""Gives a group its windows, if the settings ask for them and they pass a self-test.

Whatever fails on one rank, all ranks learn of it in a gather, and so all decide alike.
"""

import numpy as np
import torch

from nimble_kernels.tables import as_bytes
from nimble_moe.dispatch.context import DispatchContext
from nimble_moe.errors import ExchangeFailed, NimbleError, name_ranks
from nimble_moe.group.context import GroupContext
from nimble_moe.group.metadata_exchange import gather_reports
from nimble_moe.planning.scheduler import window_size
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.planning.token_split import ONE_HOP, WINDOWS
from nimble_moe.transport.custom_ops import hidden_from_modes
from nimble_moe.transport.windows import Window

_AUTO_DEVICE = "cuda"  # CPU ranks take windows only when told to
_TEST_TOKENS, _TEST_HIDDEN, _TEST_TOP_K = 24, 128, 4


def set_up_windows(context: GroupContext) -> None:
    """Collective in its first call for a channel, and free after that."""
    if context.has_tried_windows:
        return
    config, device = context.config, context.device
    is_required = config.nvlink == "window"
    if window_size(config) and not config.observe and (is_required or device.type == _AUTO_DEVICE):
        with hidden_from_modes(), torch.no_grad():
            failure = _try_windows(context)
        if failure and is_required:
            raise NimbleError(
                f"nvlink='window' cannot be used: {failure}. "
                "Set nvlink='collective' to cross NVLink in collectives."
            )
        if failure:
            context.log_once.warn_once(f"NVLink hops stay collectives, since {failure}.")
    context.has_tried_windows = True


def open_window(context: GroupContext, size: int, header: int = 1) -> tuple[Window | None, str]:
    """Collective. This rank's window or, if any rank has none, the reason."""
    transport, fabric = context.transport, context.token_planner(context.device).fabric
    members, window, failure = fabric.members[fabric.node_of[transport.rank]], None, ""
    try:
        seconds = context.config.startup_seconds
        window = Window(transport, members, context.device, size, seconds, header)
    except ExchangeFailed as error:
        failure = str(error)
    reports = gather_reports(transport, {"failure": failure}, context.device)
    failure = next((each["failure"] for each in reports if each["failure"]), "")
    return None if failure else window, failure


def _try_windows(context: GroupContext) -> str:
    """Returns what failed, or "" if the channel now has its window or no use for one."""
    planner, size = context.token_planner(context.device), window_size(context.config)
    because = planner.why_no_windows()
    if not context.transport.can_skip_peers(context.device):
        because = "it uses neither NCCL nor gloo"
    if because:
        if context.config.nvlink == "window":
            context.log_once.warn_once(
                f"nvlink='window' has no effect on a group, since {because}."
            )
        return ""
    context.window, failure = open_window(context, size)
    if not failure:
        planner.window_bytes = size
        failure = _self_test(context)
    if failure:
        context.window, planner.window_bytes = None, 0
    return failure


def _self_test(context: GroupContext) -> str:
    """Ragged tokens go to their experts and back, by one hop and through the windows."""
    transport, device = context.transport, context.device
    rng, experts = np.random.default_rng(transport.rank), transport.size
    count = _TEST_TOKENS if transport.rank % 2 else _TEST_TOKENS // 8
    tokens, ids, weights = (
        torch.from_numpy(each).to(device)
        for each in (
            rng.standard_normal((count, _TEST_HIDDEN), np.float32),
            rng.integers(-1, experts, (count, _TEST_TOP_K)),
            rng.random((count, _TEST_TOP_K), np.float32),
        )
    )
    routes = [Candidate(ONE_HOP, 1), Candidate(WINDOWS, 3)]
    want, got = DispatchContext(context, experts, device).self_test(
        context, (tokens, ids, weights), routes
    )
    is_same = all(torch.equal(as_bytes(a), as_bytes(b)) for a, b in zip(got, want, strict=True))
    reports = zip(
        transport.global_ranks, gather_reports(transport, {"ok": is_same}, device), strict=True
    )
    wrong = [rank for rank, each in reports if not each["ok"]]
    return f"{name_ranks(wrong)} got other bits through the windows in a self-test" if wrong else ""
