"""Ties a layer to its group's channel, in a way that a model can be copied and saved with.

A channel holds threads, compiled tables and a process group, so it is never copied. A copy of a
layer shares the original's. An unpickled layer finds its group again at its first call, and so does
a layer on the default group after that has been destroyed and made anew.
"""

import weakref
from typing import Any

import torch.distributed as dist

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.group.context import GroupContext, context_for, joining_group, transport_for
from nimble_moe.transport.groups import DESTROYED, GroupName


class GroupBinding:
    """Building one is local. The ranks must have agreed on `config` already, by `joining_group`."""

    def __init__(self, group: dist.ProcessGroup | None, config: Config | None) -> None:
        transport = transport_for(group)
        self._context: GroupContext | None = context_for(transport, config)
        self._config, is_default = self._context.config, group is None or group is dist.group.WORLD
        self._group: weakref.ref | None = None if is_default else weakref.ref(group)
        name = GroupName(transport.group.group_name, transport.global_ranks)
        self._name = None if is_default else name

    @property
    def context(self) -> GroupContext:
        """Collective, if this process has not used the group under these settings before."""
        if self._context is None or not self._context.transport.is_alive():
            transport = transport_for(self._find_group())
            context = context_for(transport, self._config)
            if not context.is_initialized:
                with joining_group(transport, self._config, "the first call of a restored layer"):
                    pass
            self._context = context
        return self._context

    def _find_group(self) -> dist.ProcessGroup | None:
        if self._group is None:
            return None if self._name is None else self._name.find()
        if (group := self._group()) is None:
            raise NimbleError(DESTROYED)
        return group

    def __deepcopy__(self, memo: dict) -> "GroupBinding":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_context": None, "_group": None}
