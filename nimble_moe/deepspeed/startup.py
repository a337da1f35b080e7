"""Checks the whole job as an engine is built, then attaches nimble-moe to that engine's layers.

If any rank finds a problem, all ranks raise the same error, even ranks of pipeline stages without
experts. They tell each other through the job's store and not by a collective, because a rank
without nimble-moe would never join the collective.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import deepspeed
import torch.distributed as dist

from nimble_moe import __version__
from nimble_moe.config import SETTINGS, Config
from nimble_moe.deepspeed import groups, reporting
from nimble_moe.deepspeed.options import parse_options
from nimble_moe.deepspeed.support import LayerAdapter, unsupported_release_error
from nimble_moe.errors import NimbleError, format_ranks
from nimble_moe.group.log_once import is_first_in_job
from nimble_moe.group.registry import context_for, transport_for
from nimble_moe.group.reports import explain_failure
from nimble_moe.transport.store_gather import StoreGather

log = logging.getLogger("nimble_moe")

# How long to wait for ranks that are known to run nimble-moe. It is torch's default timeout.
_READY_TIMEOUT_SECONDS = 1800
# Why the key has no effect, by the size of the job's largest expert group.
_NO_EFFECT_REASONS = {
    0: 'the model has no MoE layer. For a Hugging Face model, enable "expert_parallel" too.',
    1: "no token leaves its rank. Raise ep_size, or autoep_size.",
}


@contextmanager
def building_engine(engine: Any, options: object) -> Iterator[None]:
    """Run around the engine's __init__, and attach nimble-moe afterwards. All ranks must enter it.

    Args:
        engine: The engine that the `with` block initializes.
        options: The value of "nimble" in its config.

    Raises:
        NimbleError: On every rank that runs nimble-moe, if any rank lacks it, has invalid options
            or an unsupported layer, or disagrees with the others.
    """
    # Each rank posts its versions before the engine's own collectives, and reads all ranks' after
    # them. A rank that has not posted by then is therefore not just slow: it lacks nimble-moe.
    versions = StoreGather(
        "present", {"nimble-moe": __version__, "DeepSpeed": deepspeed.__version__}
    )
    failure = ""
    try:
        config = parse_options(options)
    except NimbleError as error:
        # Build the engine anyway, so that all ranks can raise this together. Every default is
        # spelled out, because the invalid value may be in an environment variable.
        failure = str(error)
        config = Config(**{name: setting.default for name, setting in SETTINGS.items()})
    with groups.creating_with_traffic_class(config.traffic_class):
        yield
    deepspeed.get_accelerator().synchronize()
    _check_versions(versions.answers(config.startup_seconds), config.startup_seconds)
    _attach_to_layers(engine.module, config, failure)
    reporting.install(engine)


def _attach_to_layers(model: Any, config: Config, failure: str) -> None:
    """Attach to the model's MoE layers, unless any rank has a `failure` or finds one here."""
    adapters: dict[str, LayerAdapter] = {}
    layer_configs: dict[str, Config] = {}  # of the layers whose tokens leave their rank
    try:
        if not failure:
            adapters = _build_adapters(model)
        for name, adapter in adapters.items():
            if adapter.ep_size > 1:
                layer_configs[name] = _config_for_layer(adapter, config)
        for name, layer_config in layer_configs.items():  # this raises for a bad topology
            context_for(transport_for(adapters[name].group), layer_config)
    except NimbleError as error:
        failure = str(error)
    ep_size = max((adapter.ep_size for adapter in adapters.values()), default=0)
    max_ep_size = _check_all_ranks_ready(failure, config.mode, ep_size)

    if (
        max_ep_size < 2
        and dist.get_rank() == 0
        and is_first_in_job(f"deepspeed/idle/{max_ep_size}")
    ):
        log.warning('nimble-moe: "nimble" has no effect, since %s', _NO_EFFECT_REASONS[max_ep_size])
    for name, layer_config in layer_configs.items():
        adapter = adapters[name]
        attach = adapter.observe if config.observe else adapter.take_over
        attach(layer_config, name.removesuffix(".deepspeed_moe"))
        _print_summary(adapter, config, layer_config)


def _missing_ranks(by_rank: dict[int, Any]) -> list[int]:
    return sorted(set(range(dist.get_world_size())) - set(by_rank))


def _check_versions(versions_by_rank: dict[int, dict[str, str]], waited_seconds: float) -> None:
    """Raise NimbleError unless every rank has answered, and with the same versions."""
    if missing := _missing_ranks(versions_by_rank):
        raise NimbleError(
            f"nimble-moe is not running on {format_ranks(missing)}: no answer in "
            f"{waited_seconds:g} s. "
            'Install it on every node, give every rank "nimble" in its config, and leave '
            "NIMBLE_HOOK unset. If those ranks were only slow, raise startup_seconds."
        )
    reports = {}
    for rank, versions in versions_by_rank.items():
        facts = {f"{package}'s version": version for package, version in versions.items()}
        reports[rank] = {"failure": "", "facts": facts}
    _check_agreement(reports)


def _check_all_ranks_ready(failure: str, mode: str, ep_size: int) -> int:
    """Share this rank's state with all ranks, and raise NimbleError unless all can go on.

    Args:
        failure: This rank's error message. Empty if it is ready.
        mode: The mode that its config asks for.
        ep_size: The size of its largest expert group. 0 if it has no MoE layer.

    Returns:
        The size of the largest expert group in the whole job.
    """
    own_report = {"failure": failure, "facts": {"the mode": mode}, "ranks": ep_size}
    reports = StoreGather("ready", own_report).answers(_READY_TIMEOUT_SECONDS)
    if missing := _missing_ranks(reports):
        raise NimbleError(f"No engine was built on {format_ranks(missing)}. See the log there.")
    _check_agreement(reports)
    return max(report["ranks"] for report in reports.values())


def _check_agreement(reports_by_rank: dict[int, dict[str, Any]]) -> None:
    """Raise NimbleError if any rank's report has a "failure", or if the ranks' "facts" differ."""
    reports = list(reports_by_rank.values())
    if any(report["failure"] or report["facts"] != reports[0]["facts"] for report in reports):
        raise NimbleError(explain_failure(reports, list(reports_by_rank)))


def _build_adapters(model: Any) -> dict[str, LayerAdapter]:
    """Build an adapter for each MoE layer of the model, by the layer's name.

    An adapter's module is imported only if the model needs it. So a DeepSpeed release that changes
    one kind of layer does not break models that use the other kind.
    """
    adapters: dict[str, LayerAdapter] = {}
    for name, module in model.named_modules():
        deepspeed_bases = {
            base.__name__
            for base in type(module).__mro__
            if base.__module__.startswith("deepspeed.")
        }
        try:
            if "MOELayer" in deepspeed_bases:
                from nimble_moe.deepspeed.classic import ClassicAdapter

                adapters[name] = ClassicAdapter(module)
            elif "AutoEPMoELayer" in deepspeed_bases:
                from nimble_moe.deepspeed.autoep import AutoEPAdapter

                adapters[name] = AutoEPAdapter(module)
        except (ImportError, AttributeError) as error:
            raise unsupported_release_error(str(error)) from error
    return adapters


def _config_for_layer(adapter: LayerAdapter, config: Config) -> Config:
    """The user's config, changed to exact mode if dedup mode cannot serve the layer."""
    obstacle = adapter.why_not_dedup or adapter.why_not_lend
    if config.spare_experts and obstacle and not config.observe:
        raise NimbleError(f'"spare_experts" cannot work, because {obstacle}. Set it to 0.')
    if config.mode == "exact" or not adapter.why_not_dedup:
        return config
    if config.fp8:
        raise NimbleError(f'"fp8" needs dedup mode, but {adapter.why_not_dedup}. Turn it off.')
    return replace(config, mode="exact", spare_experts=0)


def _print_summary(adapter: LayerAdapter, user_config: Config, layer_config: Config) -> None:
    """Print the start-up line, once in the job for each mode and size of group."""
    transport = transport_for(adapter.group)
    remark = f" (not dedup: {adapter.why_not_dedup})" if layer_config != user_config else ""
    if transport.rank == 0 and is_first_in_job(
        f"deepspeed/{layer_config.mode}{remark}/{transport.size}"
    ):
        summary = context_for(transport, layer_config).describe(remark)
        print(f"nimble-moe: {summary}", flush=True)  # not logged, since most programs hide INFO
