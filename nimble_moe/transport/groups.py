"""Finds the process group that torch knows, behind a wrapper or from a pickle.

RL trainers free NCCL's memory during rollouts. They hand out a wrapper for each group, and destroy
and remake the group inside it.
"""

from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nimble_moe.errors import NimbleError, name_ranks

DESTROYED = "The process group was destroyed. Build a Dispatcher on the new one."


def unwrap(group: object) -> dist.ProcessGroup:
    """`group` itself, or the one live group among its attributes."""
    known = c10d._world.pg_map
    if group in known:
        return group
    held = getattr(group, "__dict__", {}).values()
    inner = {each for each in held if isinstance(each, dist.ProcessGroup) and each in known}
    if len(inner) == 1:
        return inner.pop()
    if group is None or type(group) is dist.ProcessGroup:
        raise NimbleError(DESTROYED)
    raise NimbleError(
        f"The group is a {type(group).__name__}, which holds {len(inner)} live process groups. "
        "A wrapper must hold exactly one as an attribute. If that was destroyed, remake it first."
    )


class GroupName(NamedTuple):
    """Stands for a group in a pickle. Jobs that create their groups alike name them alike."""

    name: str
    ranks: list[int]

    def find(self) -> dist.ProcessGroup:
        for group, name in c10d._world.pg_names.items():
            if name == self.name and dist.get_process_group_ranks(group) == self.ranks:
                return group
        raise NimbleError(
            f"This layer was saved with a group of {name_ranks(self.ranks)}, which this process "
            "does not have. Create the groups as the saving job did, or build the layer anew and "
            "load a state dict."
        )
