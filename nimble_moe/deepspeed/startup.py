"""Check the whole job as an engine is built, then switch over that engine's layers and no others.

Whatever any rank finds wrong, all ranks raise, those of stages without experts too.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import deepspeed
import torch.distributed as dist

from nimble_moe import __version__
from nimble_moe.config import Config
from nimble_moe.deepspeed import groups, reporting
from nimble_moe.deepspeed.options import parse_options
from nimble_moe.deepspeed.support import Layer, moved
from nimble_moe.errors import NimbleError, name_ranks
from nimble_moe.group.context import context_for, transport_for
from nimble_moe.group.log_once import is_first
from nimble_moe.group.metadata_exchange import explain
from nimble_moe.transport.store_gather import StoreGather

log = logging.getLogger("nimble_moe")

_PATIENCE = 1800  # seconds for ranks that are known to run nimble-moe, as long as torch's default


@contextmanager
def starting(engine: Any, value: object) -> Iterator[None]:
    """Around the engine's __init__. `value` is that of the key."""
    # Ranks answer before the engine's collectives and listen after them. So one that has not
    # answered by then is not merely late.
    present = StoreGather(
        "present", {"nimble-moe": __version__, "DeepSpeed": deepspeed.__version__}
    )
    failure, facts, layers = "", {}, dict[str, Layer]()
    try:
        config = parse_options(value)
    except NimbleError as error:  # raised below, on all ranks
        config, failure = (
            Config(**{each.name: each.metadata["default"] for each in fields(Config)}),
            str(error),
        )
    with groups.creating_with(config.traffic_class):
        yield
    deepspeed.get_accelerator().synchronize()
    _check_presence(present.answers(config.startup_seconds), config.startup_seconds)

    try:
        layers = {} if failure else _layers_of(engine.module)
        active = {
            name: _config_for(layer, config) for name, layer in layers.items() if layer.ranks > 1
        }
        facts = {"the mode": config.mode}
        for name, settled in active.items():
            context_for(transport_for(layers[name].group), settled)
    except NimbleError as error:
        failure = str(error)
    ranks = max((layer.ranks for layer in layers.values()), default=0)
    reports = StoreGather("ready", {"failure": failure, "facts": facts, "ranks": ranks})
    most_ranks = _check_reports(reports.answers(_PATIENCE))

    if most_ranks < 2 and dist.get_rank() == 0 and is_first(f"deepspeed/idle/{most_ranks}"):
        log.warning('nimble-moe: "nimble" has no effect, since %s', _IDLE[most_ranks])
    for name, settled in active.items():
        start = layers[name].observe if config.observe else layers[name].switch_over
        start(settled, name.removesuffix(".deepspeed_moe"))
        _announce(layers[name], config, settled)
    reporting.install(engine)


_IDLE = (
    'the model has no MoE layer. For a Hugging Face model, enable "expert_parallel" too.',
    "no token leaves its rank. Raise ep_size, or autoep_size.",
)


def _check_presence(versions: dict[int, dict[str, str]], seconds: float) -> None:
    if absent := sorted(set(range(dist.get_world_size())) - set(versions)):
        raise NimbleError(
            f"nimble-moe is not running on {name_ranks(absent)}: no answer in {seconds:g} s. "
            'Install it on every node, give every rank "nimble" in its config, and leave '
            "NIMBLE_HOOK unset. If those ranks were only slow, raise startup_seconds."
        )
    facts = [{f"{name}'s version": v for name, v in each.items()} for each in versions.values()]
    if any(each != facts[0] for each in facts):
        raise NimbleError(explain([{"failure": "", "facts": each} for each in facts], [*versions]))


def _check_reports(reports: dict[int, dict[str, Any]]) -> int:
    """The size of the job's largest expert group, if all ranks are ready."""
    if absent := sorted(set(range(dist.get_world_size())) - set(reports)):
        raise NimbleError(f"No engine was built on {name_ranks(absent)}. See the log there.")
    listed = list(reports.values())
    if any(each["failure"] or each["facts"] != listed[0]["facts"] for each in listed):
        raise NimbleError(explain(listed, [*reports]))
    return max(each["ranks"] for each in listed)


def _layers_of(model: Any) -> dict[str, Layer]:
    """Each kind's module is imported only if the model needs it: its internals may have moved."""
    layers: dict[str, Layer] = {}
    for name, module in model.named_modules():
        kinds = {kind.__name__ for kind in type(module).__mro__ if _is_deepspeeds(kind)}
        try:
            if "MOELayer" in kinds:
                from nimble_moe.deepspeed.classic import Classic

                layers[name] = Classic(module)
            elif "AutoEPMoELayer" in kinds:
                from nimble_moe.deepspeed.autoep import AutoEP

                layers[name] = AutoEP(module)
        except (ImportError, AttributeError) as error:
            raise moved(str(error)) from error
    return layers


def _is_deepspeeds(kind: type) -> bool:
    return kind.__module__.startswith("deepspeed.")


def _config_for(layer: Layer, config: Config) -> Config:
    if config.mode == "exact" or not layer.why_not_dedup:
        return config
    if config.fp8:
        raise NimbleError(f'"fp8" needs dedup mode, but {layer.why_not_dedup}. Turn it off.')
    return replace(config, mode="exact")


def _announce(layer: Layer, asked: Config, settled: Config) -> None:
    transport = transport_for(layer.group)
    because = f" (not dedup: {layer.why_not_dedup})" if settled != asked else ""
    if transport.rank == 0 and is_first(f"deepspeed/{settled.mode}{because}/{transport.size}"):
        # Not logged: most programs hide INFO.
        print(f"nimble-moe: {context_for(transport, settled).describe(because)}", flush=True)
