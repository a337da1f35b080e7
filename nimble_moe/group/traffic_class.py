"""A service level of their own for expert groups. NCCL takes it when a group is created.

NCCL ignores it in silence on many paths, so each group is checked once it is in use.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nimble_moe.errors import NimbleError, name_ranks
from nimble_moe.group.log_once import LogOnce
from nimble_moe.topology import Topology, sysfs
from nimble_moe.transport.store_gather import StoreGather

_MOST_SERVICE_LEVEL = 15  # InfiniBand has four bits for it
_OVERRIDES = {"InfiniBand": "NCCL_IB_SL", "Ethernet": "NCCL_IB_TC"}
_ROLL_CALL_SECONDS = 60


def with_traffic_class(options: Any, traffic_class: int) -> Any:
    """NCCL's `pg_options` with that class. They stay as they are where it cannot be set."""
    ours = options
    if "nccl" in dist.get_backend_config():
        ours = options or dist.ProcessGroupNCCL.Options()
    if not hasattr(getattr(ours, "config", None), "traffic_class"):
        return options
    ours.config.traffic_class = traffic_class
    return ours


def check_service_level(traffic_class: int) -> None:
    """Raise on this rank if its NICs are InfiniBand, and the class is too large for them."""
    if _is_too_large(traffic_class):
        raise _too_large(traffic_class, "this rank")


def check_service_level_on_all_ranks(traffic_class: int) -> None:
    """The same for the whole job, before its groups are created: all ranks raise, or none."""
    if traffic_class > _MOST_SERVICE_LEVEL:
        answers = StoreGather("traffic_class", _is_too_large(traffic_class))
        if ranks := [rank for rank, bad in answers.answers(_ROLL_CALL_SECONDS).items() if bad]:
            raise _too_large(traffic_class, name_ranks(ranks))


def warn_if_ignored(
    group: dist.ProcessGroup,
    traffic_class: int,
    topology: Topology,
    ranks: Sequence[int],
    log_once: LogOnce,
) -> None:
    """One line in the job for each cause. `ranks` are the group's, in that topology."""
    if traffic_class < 0:
        return
    cause = _why_not_set(group, traffic_class)
    if not cause and len(set(map(topology.domain_of, ranks))) == 1:
        cause = "The group's ranks reach each other without a NIC."
    if cause := cause or _why_not_carried():
        message = f"traffic_class={traffic_class} has no effect. {cause}"
        log_once.warn_from_any_rank(message, about=message)


def _why_not_set(group: dist.ProcessGroup, traffic_class: int) -> str:
    if "nccl" not in dist.get_backend_config(group):
        return "The group does not use NCCL."
    options = getattr(group._get_backend(torch.device("cuda")), "options", None)
    if not hasattr(config := getattr(options, "config", None), "traffic_class"):
        return "It needs a torch with NCCL 2.26 or newer."
    if getattr(config, "traffic_class", None) != traffic_class:
        return (
            "The group was created without it. Let Megatron or DeepSpeed create the group after "
            "nimble-moe is enabled, or set config.traffic_class in the group's pg_options."
        )
    # A group that was split from another may use that one's connections, and so its class.
    if parent := getattr(options, "split_from", None):
        settings, theirs = sysfs.nccl_settings(), parent.options.config
        shares = settings.number("NCCL_COMM_SPLIT_SHARE_RESOURCES", theirs.split_share) == 1
        if shares and theirs.traffic_class != traffic_class:
            return (
                "The group shares the resources of the group that it was split from. Switch off "
                "NCCL_COMM_SPLIT_SHARE_RESOURCES and split_share."
            )
    return ""


def _why_not_carried() -> str:
    if not (layer := _link_layer()):
        return "NCCL uses no RDMA NIC here, and its sockets carry no class."
    if layer == "EFA":
        return "NCCL's plugin for EFA ignores it."
    return f"{_OVERRIDES[layer]} overrides it. Unset that." if _is_overridden(layer) else ""


def _link_layer() -> str:
    return next((port.link_layer for port in sysfs.ports() if not port.unused_because), "")


def _is_overridden(layer: str) -> bool:
    return layer in _OVERRIDES and sysfs.nccl_settings().number(_OVERRIDES[layer], -1) != -1


def _is_too_large(traffic_class: int) -> bool:
    return (
        traffic_class > _MOST_SERVICE_LEVEL
        and _link_layer() == "InfiniBand"
        and not _is_overridden("InfiniBand")
    )


def _too_large(traffic_class: int, where: str) -> NimbleError:
    return NimbleError(
        f"traffic_class is {traffic_class}, but the NICs of {where} are InfiniBand, whose service "
        f"levels go from 0 to {_MOST_SERVICE_LEVEL}. Ask the fabric's operator for one of those. "
        "Only RoCE takes up to 255."
    )
