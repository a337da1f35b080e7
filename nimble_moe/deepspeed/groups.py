"""Creates an engine's expert groups with a traffic class.

NCCL takes a traffic class only when a group is created. But DeepSpeed creates expert groups and
expert data-parallel groups with the same `new_group` call, and shows which is which only by the
table in which it stores the result. So `new_group` first returns placeholders. Once DeepSpeed has
stored those, the real groups are created in the same order and take their places.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from deepspeed.utils import groups

from nimble_moe.group.traffic_class import check_service_level_on_all_ranks, with_traffic_class
from nimble_moe.patching import patch_attribute

# The functions of deepspeed.utils.groups that create expert groups.
_GROUP_CREATORS = ("_create_expert_and_data_parallel", "_create_expert_data_and_model_parallel")


class _GroupPlaceholder(NamedTuple):
    """Stands for a process group that DeepSpeed has asked for.

    Attributes:
        ranks: The group's global ranks.
        partition: DeepSpeed creates all groups of one kind in a row, and together they cover the
            job once. This numbers those runs. A rank stores only the group that it is in, so the
            number is how it learns the kind of the groups that it is not in.
    """

    ranks: list[int]
    partition: int


@contextmanager
def creating_with_traffic_class(traffic_class: int) -> Iterator[None]:
    """Give this class to the expert groups that DeepSpeed creates inside the `with` block.

    All ranks must enter it. With a class of -1 it does nothing.

    Raises:
        NimbleError: On every rank, if the class is too large for any rank's InfiniBand NICs.
    """
    check_service_level_on_all_ranks(traffic_class)
    with ExitStack() as patches:
        if traffic_class >= 0:
            for name in _GROUP_CREATORS:
                creator = partial(_create_groups, getattr(groups, name), traffic_class)
                patches.enter_context(patch_attribute(groups, name, creator))
        yield


def _create_groups(
    stock_creator: Callable[..., None], traffic_class: int, *args: Any, **kwargs: Any
) -> None:
    """Run one of DeepSpeed's group creators on placeholders, then create the real groups."""
    placeholders: list[_GroupPlaceholder] = []

    def new_placeholder(ranks: Any) -> _GroupPlaceholder:
        num_covered = sum(len(placeholder.ranks) for placeholder in placeholders)
        placeholders.append(_GroupPlaceholder(list(ranks), num_covered // dist.get_world_size()))
        return placeholders[-1]

    with patch_attribute(groups.dist, "new_group", new_placeholder):
        stock_creator(*args, **kwargs)
    if not placeholders:
        return

    expert_partitions = {
        entry.partition
        for entry in groups._EXPERT_PARALLEL_GROUP.values()
        if isinstance(entry, _GroupPlaceholder)
    }
    options = with_traffic_class(None, traffic_class)  # None where the backend takes no class
    for placeholder in placeholders:
        if options is not None and placeholder.partition in expert_partitions:
            group = dist.new_group(placeholder.ranks, pg_options=options)
        else:
            group = groups.dist.new_group(placeholder.ranks)
        for table in (groups._EXPERT_PARALLEL_GROUP, groups._EXPERT_DATA_PARALLEL_GROUP):
            table.update({name: group for name, entry in table.items() if entry is placeholder})
