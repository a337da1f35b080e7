"""Finds or builds the Transport and the GroupContext of a process group.

All layers that use one group under one Config share a context, and so share its measured routes
and its knowledge of slow links. Groups are held weakly, so that a destroyed group is freed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch.distributed as dist

from nimble_moe.config import Config, default_config
from nimble_moe.errors import NimbleError
from nimble_moe.group.context import GroupContext
from nimble_moe.group.gather_backoff import GatherBackoff
from nimble_moe.group.metadata_exchange import MetadataExchange
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.groups import GroupArgument, resolve_mesh

_transports: WeakKeyDictionary[dist.ProcessGroup, Transport] = WeakKeyDictionary()
_contexts: WeakKeyDictionary[dist.ProcessGroup, dict[Config, GroupContext]] = WeakKeyDictionary()


def transport_for(group: GroupArgument) -> Transport:
    """Return the Transport of a process group, and build it at the first call. Not collective.

    Args:
        group: The process group, a one-dimensional DeviceMesh, or None for the default group.

    Returns:
        The same object for every call with that group, or with a mesh of it.

    Raises:
        NimbleError: If torch.distributed is not initialized, `group` is none of these, or this
            rank is not a member.
    """
    if not dist.is_initialized():
        raise NimbleError("There is no process group. Call torch.distributed.init_process_group.")
    group = dist.group.WORLD if group is None else resolve_mesh(group)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise NimbleError(f"Rank {dist.get_rank()} is not in this group. Only members may use it.")
    if group is None or not hasattr(group, "rank"):
        raise NimbleError(
            f"group is a {type(group).__name__}. Pass a ProcessGroup, a one-dimensional "
            "DeviceMesh, or None."
        )
    if group not in _transports:
        _transports[group] = Transport(group)
    return _transports[group]


def context_for(transport: Transport, config: Config | None) -> GroupContext:
    """Return the context of a group under a Config, and build it at the first call. Not collective.

    Args:
        transport: The group.
        config: The settings, or None for those of the environment.

    Returns:
        The same object for every call with that group and equal settings. A new context is not
        yet initialized: `joining_group` does that.

    Raises:
        NimbleError: If `config` is no Config, or its topology or traffic class is invalid.
    """
    config = default_config() if config is None else config
    if not isinstance(config, Config):
        raise NimbleError(f"config is a {type(config).__name__}. Pass a nimble_moe.Config.")
    contexts = _contexts.setdefault(transport.caller_group(), {})
    if config not in contexts:
        contexts[config] = GroupContext(transport, config)
    return contexts[config]


@contextmanager
def joining_group(
    transport: Transport, config: Config | None, call: str
) -> Iterator[dict[str, str]]:
    """Check a new layer's arguments on all ranks, and initialize its group context. Collective.

    Check this rank's arguments inside the block. A NimbleError that is raised there is held back
    until all ranks can raise it together.

    Args:
        transport: The group.
        config: The settings, or None for those of the environment.
        call: What is being done, for error messages, such as "building an MoE layer".

    Yields:
        The facts on which all ranks must agree, as text by name. Add the layer's facts to it.

    Raises:
        NimbleError: On every rank, if any rank's check fails or the ranks disagree on a fact.
    """
    metadata = MetadataExchange(transport, call, transport.device_for())
    with metadata.checking() as facts:
        yield facts
        context = context_for(transport, config)
        facts |= context.facts
    metadata.handshake()
    context.initialize()


def drop_contexts(transport: Transport) -> None:
    """Drop a group's contexts, so that later calls start with no measurements. Call on all ranks.

    Args:
        transport: The group.
    """
    for context in _contexts.pop(transport.caller_group(), {}).values():
        # The drop-in's shortcut for tiny calls may still point at it, and must not be taken.
        context.backoff = GatherBackoff()
