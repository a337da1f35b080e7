"""A service level of their own for expert groups. NCCL takes it when a group is created."""

import logging
from typing import Any

import torch.distributed as dist

log = logging.getLogger("nimble_moe")


def with_traffic_class(options: Any, traffic_class: int) -> Any:
    """NCCL's `pg_options` with that class. They stay as they are where it cannot be set."""
    ours = options
    if "nccl" in dist.get_backend_config():
        ours = options or dist.ProcessGroupNCCL.Options()
    if not hasattr(getattr(ours, "config", None), "traffic_class"):
        if dist.get_rank() == 0:
            log.warning("nimble-moe: traffic_class is ignored. It needs a torch with NCCL 2.26+.")
        return options
    ours.config.traffic_class = traffic_class
    return ours
