"""Holds a process group without keeping it alive, and finds it from a mesh, a wrapper or a pickle.

Reinforcement-learning trainers free NCCL's memory during rollouts. To do so they hand out a wrapper
for each group, and destroy and recreate the group inside the wrapper.
"""

import weakref
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from nimble_moe.errors import NimbleError, format_ranks

DESTROYED_MESSAGE = "The process group was destroyed. Build a Dispatcher on the new one."

# What a user may pass as a group. A mesh must have one dimension. None is the default group.
GroupArgument: TypeAlias = dist.ProcessGroup | DeviceMesh | None


class WeakGroup:
    """A weak reference to a process group, so that destroying the group frees it.

    Args:
        given: A process group, or a wrapper that holds exactly one as an attribute.

    Attributes:
        rank: This process's rank within the group.
        size: The number of ranks in the group.
        global_ranks: The rank in the whole job of each of the group's ranks.
        backends: The group's backend for each device type, such as {"cuda": "nccl"}.

    Raises:
        NimbleError: `given` is destroyed, or is a wrapper without exactly one live group.
    """

    def __init__(self, given: dist.ProcessGroup) -> None:
        group = unwrap(given)
        self._group = weakref.ref(group)
        self._wrapper = None if group is given else weakref.ref(given)
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.global_ranks = dist.get_process_group_ranks(group)
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    @property
    def group(self) -> dist.ProcessGroup:
        """The group that torch knows. If a wrapper has recreated its group, this is the new one.

        Raises:
            NimbleError: The group was destroyed, or was recreated with different ranks.
        """
        group = self._group()
        if self._wrapper is not None and (inner := unwrap(self._wrapper())) is not group:
            self._switch_to(inner)
            return inner
        if group is None:
            raise NimbleError(DESTROYED_MESSAGE)
        return group

    def caller_group(self) -> dist.ProcessGroup:
        """Return the object that the caller passed as the group, which may be a wrapper.

        Raises:
            NimbleError: The object no longer exists.
        """
        if (given := (self._wrapper or self._group)()) is None:
            raise NimbleError(DESTROYED_MESSAGE)
        return given

    def is_alive(self) -> bool:
        """Return whether the group can be used again. A wrapper outlives the groups inside it."""
        if self._wrapper is not None:
            return self._wrapper() is not None and dist.is_initialized()
        return self._group() in c10d._world.pg_map

    def device_for(self, tensor: object = None) -> torch.device:
        """Choose the device for a gather of metadata.

        Args:
            tensor: The caller's input. It may be invalid, since the gather also reports errors.

        Returns:
            The tensor's device if the group has a backend for it. Otherwise the CPU if the group
            has a backend for that, and otherwise the current GPU.
        """
        if isinstance(tensor, Tensor) and tensor.device.type in self.backends:
            return tensor.device
        if "cpu" in self.backends:
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    def own_gpu_uuid(self) -> str | None:
        """Return the UUID of this rank's GPU, or None if the group does not send through NCCL."""
        if self.backends.get("cuda") != "nccl":
            return None
        return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)

    def _switch_to(self, group: dist.ProcessGroup) -> None:
        """Follow the wrapper to the group that it has recreated."""
        if dist.get_process_group_ranks(group) != self.global_ranks:
            raise NimbleError(
                "The process group inside the wrapper was recreated with different ranks. "
                "Create a new wrapper for the new group."
            )
        self._group = weakref.ref(group)


class GroupName(NamedTuple):
    """Stands for a group in a pickle. Jobs that create groups in the same order name them alike.

    Attributes:
        name: torch's name for the group.
        ranks: The group's global ranks.
    """

    name: str
    ranks: list[int]

    def find(self) -> dist.ProcessGroup:
        """Return this process's group that has this name and these ranks.

        Raises:
            NimbleError: There is no such group.
        """
        for group, name in c10d._world.pg_names.items():
            if name == self.name and dist.get_process_group_ranks(group) == self.ranks:
                return group
        raise NimbleError(
            f"This layer was saved with a group of {format_ranks(self.ranks)}, which this process "
            "does not have. Create the groups as the saving job did, or build the layer anew and "
            "load a state dict."
        )


def resolve_mesh(group: GroupArgument) -> dist.ProcessGroup | None:
    """Return the process group of a DeviceMesh, and any other argument as it is. Not collective.

    Raises:
        NimbleError: The mesh has several dimensions, lacks this rank, or has no live group.
    """
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim != 1:
        names = group.mesh_dim_names
        example = f'mesh["{names[-1]}"]' if names else f"mesh.get_group({group.ndim - 1})"
        raise NimbleError(
            f"group is a DeviceMesh with {group.ndim} dimensions, {names or tuple(group.shape)}. "
            f"Pass only the one that the experts are spread over, such as {example}."
        )
    if group.get_coordinate() is None:
        raise NimbleError(f"Rank {dist.get_rank()} is not in this mesh. Only members may use it.")
    try:
        return group.get_group()
    except (RuntimeError, TypeError) as error:  # torch 2.6 raises the second
        raise NimbleError(
            "The DeviceMesh has no process group, or its group was destroyed. Create a new mesh."
        ) from error


def unwrap(group: object) -> dist.ProcessGroup:
    """Return `group` if torch knows it, and otherwise the one live group among its attributes."""
    live = c10d._world.pg_map
    if group in live:
        return group
    values = getattr(group, "__dict__", {}).values()
    inner = {value for value in values if isinstance(value, dist.ProcessGroup) and value in live}
    if len(inner) == 1:
        return inner.pop()
    if group is None or type(group) is dist.ProcessGroup:
        raise NimbleError(DESTROYED_MESSAGE)
    raise NimbleError(
        f"The group is a {type(group).__name__}, which holds {len(inner)} live process groups. "
        "A wrapper must hold exactly one as an attribute. If its group was destroyed, recreate "
        "the group first."
    )
