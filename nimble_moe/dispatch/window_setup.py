"""Opens a group's windows, if the settings ask for them and they pass a self-test.

Any step may fail on one rank alone. So the ranks gather the outcome of each step, and either all of
them use windows or none does.
"""

import numpy as np
import torch

from nimble_kernels.views import as_bytes
from nimble_moe.dispatch.arguments import DispatchInputs
from nimble_moe.dispatch.context import DispatchContext
from nimble_moe.dispatch.warmup import compile_window_route
from nimble_moe.errors import ExchangeFailed, NimbleError, format_ranks
from nimble_moe.group.context import GroupContext
from nimble_moe.group.reports import gather_reports
from nimble_moe.planning.route_names import ONE_HOP, WINDOWS
from nimble_moe.planning.scheduler import window_size
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.transport.custom_ops import hidden_from_modes
from nimble_moe.transport.windows import Window

_AUTO_DEVICE = "cuda"  # on any other device, only nvlink="window" opens windows

# The shape of the self-test's dispatch.
_TEST_TOKENS = 24
_TEST_HIDDEN = 128
_TEST_TOP_K = 4


def set_up_windows(context: GroupContext) -> None:
    """Set `context.window`, if the group is to use windows and can.

    The first call for a group context is collective. Once one has returned, later calls do nothing.

    Raises:
        NimbleError: on every rank, if `nvlink="window"` is set and the windows fail. With
            `nvlink="auto"`, a failure only logs a warning.
    """
    if context.has_tried_windows:
        return
    config = context.config
    is_required = config.nvlink == "window"
    suits_device = is_required or context.device.type == _AUTO_DEVICE
    if window_size(config) and suits_device and not config.observe:
        compile_window_route()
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


def open_window(
    context: GroupContext, num_bytes: int, header_length: int = 1
) -> tuple[Window | None, str]:
    """Open one window on every rank of the group. Collective.

    Args:
        context: the group's.
        num_bytes: the size of each window, including its header.
        header_length: the number of int32 in the header.

    Returns:
        This rank's window and "", or, on every rank if any has failed, None and the reason.
    """
    transport = context.transport
    fabric = context.token_planner(context.device).fabric
    members = fabric.members[fabric.node_of[transport.rank]]
    timeout = context.config.startup_seconds
    window, own_failure = None, ""
    try:
        window = Window(transport, members, context.device, num_bytes, timeout, header_length)
    except ExchangeFailed as error:
        own_failure = str(error)
    for report in gather_reports(transport, {"failure": own_failure}, context.device):
        if report["failure"]:
            return None, report["failure"]
    return window, ""


def _try_windows(context: GroupContext) -> str:
    """Open and test the windows. Return what failed, or "" if they work or would be of no use."""
    planner = context.token_planner(context.device)
    why_unused = planner.why_no_windows()
    if not context.transport.can_skip_peers(context.device):
        why_unused = "it uses neither NCCL nor gloo"
    if why_unused:
        if context.config.nvlink == "window":
            context.log_once.warn_once(
                f"nvlink='window' has no effect on a group, since {why_unused}."
            )
        return ""

    num_bytes = window_size(context.config)
    context.window, failure = open_window(context, num_bytes)
    if not failure:
        planner.window_bytes = num_bytes
        failure = _self_test(context)
    if failure:
        context.window = None
        planner.window_bytes = 0
    return failure


def _self_test(context: GroupContext) -> str:
    """Compare a round trip through the windows with one by one hop. Return what failed, or ""."""
    transport, device = context.transport, context.device
    num_experts = transport.size
    inputs = _test_inputs(transport.rank, num_experts, device)
    candidates = [Candidate(ONE_HOP, 1), Candidate(WINDOWS, 3)]
    dispatch_context = DispatchContext(context, num_experts, device)
    expected, actual = dispatch_context.run_round_trips(context, inputs, candidates)
    is_same = all(
        torch.equal(as_bytes(a), as_bytes(b)) for a, b in zip(actual, expected, strict=True)
    )
    reports = gather_reports(transport, {"ok": is_same}, device)
    bad_ranks = [
        rank for rank, each in zip(transport.global_ranks, reports, strict=True) if not each["ok"]
    ]
    if bad_ranks:
        return f"{format_ranks(bad_ranks)} got other bits through the windows in a self-test"
    return ""


def _test_inputs(rank: int, num_experts: int, device: torch.device) -> DispatchInputs:
    """Make random inputs. Odd ranks get more tokens, so that some rows have to be relayed."""
    rng = np.random.default_rng(rank)
    num_tokens = _TEST_TOKENS if rank % 2 else _TEST_TOKENS // 8
    tokens = rng.standard_normal((num_tokens, _TEST_HIDDEN), np.float32)
    expert_ids = rng.integers(-1, num_experts, (num_tokens, _TEST_TOP_K))
    weights = rng.random((num_tokens, _TEST_TOP_K), np.float32)
    return DispatchInputs._make(
        torch.from_numpy(each).to(device) for each in (tokens, expert_ids, weights)
    )
