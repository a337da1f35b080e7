"""Gives the expert groups that an engine creates their traffic class.

DeepSpeed creates expert groups and their data-parallel ones with the same call, and shows which is
which only by where it files them. So it is handed tickets, which are then swapped for real groups.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch.distributed as dist
from deepspeed.utils import groups

from nimble_moe.group.traffic_class import check_service_level_on_all_ranks, with_traffic_class

_CREATORS = ("_create_expert_and_data_parallel", "_create_expert_data_and_model_parallel")


class _Ticket(NamedTuple):
    ranks: list[int]
    series: int  # each series of groups covers the job once


@contextmanager
def creating_with(traffic_class: int) -> Iterator[None]:
    check_service_level_on_all_ranks(traffic_class)
    with ExitStack() as stack:
        for name in _CREATORS if traffic_class >= 0 else ():
            creator = partial(_create, getattr(groups, name), traffic_class)
            stack.enter_context(patch.object(groups, name, creator))
        yield


def _create(stock: Callable[..., None], traffic_class: int, *args: Any, **kwargs: Any) -> None:
    tickets: list[_Ticket] = []

    def new_ticket(ranks: Any) -> _Ticket:
        covered = sum(len(each.ranks) for each in tickets)
        tickets.append(_Ticket(list(ranks), covered // dist.get_world_size()))
        return tickets[-1]

    with patch.object(groups.dist, "new_group", new_ticket):
        stock(*args, **kwargs)
    tables = groups._EXPERT_PARALLEL_GROUP, groups._EXPERT_DATA_PARALLEL_GROUP
    of_experts = {each.series for each in tables[0].values() if isinstance(each, _Ticket)}
    options = with_traffic_class(None, traffic_class) if tickets else None
    for ticket in tickets:
        special = options is not None and ticket.series in of_experts
        create = partial(dist.new_group, pg_options=options) if special else groups.dist.new_group
        group = create(ticket.ranks)
        for table in tables:
            table.update({name: group for name, each in table.items() if each is ticket})
