"""Ties a layer to its group context, in a way that lets a model be copied and pickled.

A group context holds threads, compiled tables and a process group, so it is never copied. A deep
copy of a layer shares the original's context. An unpickled layer finds its group again at its first
call. So does a layer on the default group, after that group has been destroyed and created again.
"""

import weakref
from typing import Any

import torch.distributed as dist

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.group.context import GroupContext
from nimble_moe.group.registry import context_for, joining_group, transport_for
from nimble_moe.transport.groups import DESTROYED_MESSAGE, GroupArgument, GroupName


class GroupBinding:
    """A layer's reference to its group context.

    Building one is not collective. The ranks must have agreed on `config` in `joining_group` first.

    Args:
        group: The process group, a one-dimensional DeviceMesh, or None for the default group.
        config: The settings, or None for those of the environment.

    Raises:
        NimbleError: If `group` or `config` is invalid.
    """

    def __init__(self, group: GroupArgument, config: Config | None) -> None:
        transport = transport_for(group)
        self._context: GroupContext | None = context_for(transport, config)
        self._config = self._context.config
        # Both stay None for the default group. Only the name is pickled.
        self._group: weakref.ref | None = None
        self._name: GroupName | None = None
        process_group = transport.caller_group()  # and not a mesh, which may be a temporary slice
        if process_group is not dist.group.WORLD:
            self._group = weakref.ref(process_group)
            self._name = GroupName(transport.group.group_name, transport.global_ranks)

    @property
    def context(self) -> GroupContext:
        """The group context. Reading it is collective if this process must first initialize it.

        Raises:
            NimbleError: If the group has been destroyed, or an unpickled layer cannot find it.
        """
        if self._context is None or not self._context.transport.is_alive():
            transport = transport_for(self._find_group())
            context = context_for(transport, self._config)
            if not context.is_initialized:
                with joining_group(transport, self._config, "the first call of a restored layer"):
                    pass
            self._context = context
        return self._context

    def _find_group(self) -> dist.ProcessGroup | None:
        """Return the layer's process group, or None if that is the default group."""
        if self._group is None:
            return None if self._name is None else self._name.find()
        if (group := self._group()) is None:
            raise NimbleError(DESTROYED_MESSAGE)
        return group

    def __deepcopy__(self, memo: dict) -> "GroupBinding":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_context": None, "_group": None}
