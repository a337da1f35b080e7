"""Gives expert groups a separate traffic class, so that switches can prioritise their packets.

NCCL takes the class when a group is created, and uses it as InfiniBand's service level or as RoCE's
traffic class. In many setups it silently ignores the class, so each group is checked once it is in
use, and a warning names the cause.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nimble_moe.errors import NimbleError, format_ranks
from nimble_moe.group.log_once import LogOnce
from nimble_moe.topology import Topology, sysfs
from nimble_moe.transport.store_gather import StoreGather

_MAX_SERVICE_LEVEL = 15  # InfiniBand has four bits for it
_OVERRIDING_VARIABLE = {"InfiniBand": "NCCL_IB_SL", "Ethernet": "NCCL_IB_TC"}  # by link layer
_STORE_GATHER_SECONDS = 60


def with_traffic_class(options: Any, traffic_class: int) -> Any:
    """Set the traffic class in the options for a new process group.

    Args:
        options: The `pg_options` that the framework would pass, or None. They are changed in place.
        traffic_class: The class to set.

    Returns:
        NCCL's options with that class, or `options` unchanged if this torch cannot set a class.
    """
    nccl_options = options
    if "nccl" in dist.get_backend_config():
        nccl_options = options or dist.ProcessGroupNCCL.Options()
    if not hasattr(getattr(nccl_options, "config", None), "traffic_class"):
        return options
    nccl_options.config.traffic_class = traffic_class
    return nccl_options


def check_service_level(traffic_class: int) -> None:
    """Check that this rank's NICs can carry a traffic class. This is not collective.

    Args:
        traffic_class: The value of `Config.traffic_class`.

    Raises:
        NimbleError: If the NICs are InfiniBand and the class is above 15.
    """
    if _is_too_large(traffic_class):
        raise _too_large_error(traffic_class, "this rank")


def check_service_level_on_all_ranks(traffic_class: int) -> None:
    """Do `check_service_level` for the whole job, before its groups are created.

    Every rank of the job must call it. The ranks communicate through the store.

    Args:
        traffic_class: The value of `Config.traffic_class`.

    Raises:
        NimbleError: On every rank, if any rank's NICs are InfiniBand and the class is above 15.
    """
    if traffic_class > _MAX_SERVICE_LEVEL:
        gather = StoreGather("traffic_class", _is_too_large(traffic_class))
        is_too_large = gather.answers(_STORE_GATHER_SECONDS)
        if ranks := [rank for rank in is_too_large if is_too_large[rank]]:
            raise _too_large_error(traffic_class, format_ranks(ranks))


def warn_if_ignored(
    group: dist.ProcessGroup,
    traffic_class: int,
    topology: Topology,
    ranks: Sequence[int],
    log_once: LogOnce,
) -> None:
    """Warn if the traffic class has no effect on a group. Each cause is logged once in the job.

    Args:
        group: The process group.
        traffic_class: The value of `Config.traffic_class`. A negative value means none.
        topology: The topology that contains the group.
        ranks: The positions of the group's ranks in `topology`.
        log_once: Logs the warning.
    """
    if traffic_class < 0:
        return
    cause = _why_not_set(group, traffic_class)
    if not cause and len(set(map(topology.domain_of, ranks))) == 1:
        cause = "The group's ranks reach each other without a NIC."
    if cause := cause or _why_not_carried():
        message = f"traffic_class={traffic_class} has no effect. {cause}"
        log_once.warn_from_any_rank(message, about=message)


def _why_not_set(group: dist.ProcessGroup, traffic_class: int) -> str:
    """Return why the group's NCCL connections do not have the class, or "" if they do."""
    if "nccl" not in dist.get_backend_config(group):
        return "The group does not use NCCL."
    options = getattr(group._get_backend(torch.device("cuda")), "options", None)
    nccl_config = getattr(options, "config", None)
    if not hasattr(nccl_config, "traffic_class"):
        return "It needs a torch with NCCL 2.26 or newer."
    if getattr(nccl_config, "traffic_class", None) != traffic_class:
        return (
            "The group was created without it. Let Megatron or DeepSpeed create the group after "
            "nimble-moe is enabled, or set config.traffic_class in the group's pg_options."
        )
    # A group that was split from a parent may use the parent's connections, and so its class.
    if parent := getattr(options, "split_from", None):
        parent_config = parent.options.config
        split_share = sysfs.nccl_settings().number(
            "NCCL_COMM_SPLIT_SHARE_RESOURCES", parent_config.split_share
        )
        if split_share == 1 and parent_config.traffic_class != traffic_class:
            return (
                "The group shares the resources of the group that it was split from. Switch off "
                "NCCL_COMM_SPLIT_SHARE_RESOURCES and split_share."
            )
    return ""


def _why_not_carried() -> str:
    """Return why this rank's packets will not carry the group's class, or "" if they will."""
    link_layer = _link_layer()
    if not link_layer:
        return "NCCL uses no RDMA NIC here, and its sockets carry no class."
    if link_layer == "EFA":
        return "NCCL's plugin for EFA ignores it."
    if _is_overridden(link_layer):
        return f"{_OVERRIDING_VARIABLE[link_layer]} overrides it. Unset that variable."
    return ""


def _link_layer() -> str:
    """Return the link layer of the first RDMA port that NCCL uses, or "" if it uses none."""
    return next((port.link_layer for port in sysfs.ports() if not port.unused_because), "")


def _is_overridden(link_layer: str) -> bool:
    """Return whether one of NCCL's variables sets the class for all groups."""
    variable = _OVERRIDING_VARIABLE.get(link_layer)
    return variable is not None and sysfs.nccl_settings().number(variable, -1) != -1


def _is_too_large(traffic_class: int) -> bool:
    return (
        traffic_class > _MAX_SERVICE_LEVEL
        and _link_layer() == "InfiniBand"
        and not _is_overridden("InfiniBand")
    )


def _too_large_error(traffic_class: int, where: str) -> NimbleError:
    return NimbleError(
        f"traffic_class is {traffic_class}, but the NICs of {where} are InfiniBand, whose service "
        f"levels go from 0 to {_MAX_SERVICE_LEVEL}. Ask the fabric's operator for a level in that "
        "range. Only RoCE takes up to 255."
    )
