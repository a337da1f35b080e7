"""Makes DeepSpeed honour `"nimble": true` in its config. Only this folder knows its private names.

The start-up hook (hook/nimble_moe_hook.py) calls `wrap_engine` in every program that imports
DeepSpeed. So this module is kept light, and imports the others only for an engine whose config has
the key. The modules, in reading order:

    options    turns the value of the key into a Config
    startup    checks that all ranks are ready, and attaches nimble-moe to one engine's layers
    support    the interface of the two layer adapters, and the checks of DeepSpeed's internals
    classic    the adapter for deepspeed.moe.layer.MoE
    autoep     the adapter for Hugging Face models under "expert_parallel" (AutoEP)
    groups     creates the expert groups with a traffic class
    reporting  adds nimble-moe's metrics to DeepSpeed's monitors, and to a Trainer's writers
"""

from functools import wraps
from typing import Any

__all__ = ["install"]


def install() -> None:
    """Make every engine that is built from now on honour "nimble" in its config.

    The start-up hook normally does this. Where the hook is off, call this on every rank before
    `deepspeed.initialize`. It is not collective, and a second call changes nothing.

    Raises:
        ImportError: If DeepSpeed is not installed.
    """
    from deepspeed import DeepSpeedEngine

    wrap_engine(DeepSpeedEngine)


def wrap_engine(engine_class: Any) -> None:
    """Wrap the engine's __init__, unless it is wrapped already.

    Args:
        engine_class: DeepSpeedEngine. The hook passes it in, because it calls this function while
            the deepspeed package is still being imported.
    """
    stock_init = engine_class.__init__
    if hasattr(stock_init, "honours_nimble"):
        return

    @wraps(stock_init)
    def init(engine: Any, *args: Any, **kwargs: Any) -> None:
        ds_config = _find_parsed_config([*args, *kwargs.values()]) or kwargs.get("config")
        options = ds_config.get("nimble") if isinstance(ds_config, dict) else None
        if _is_off(options):
            return stock_init(engine, *args, **kwargs)
        from nimble_moe.deepspeed.startup import building_engine

        with building_engine(engine, options):
            return stock_init(engine, *args, **kwargs)

    init.honours_nimble = True  # type: ignore[attr-defined]
    engine_class.__init__ = init


def _find_parsed_config(arguments: list[Any]) -> dict[str, Any] | None:
    """The config as DeepSpeed parsed it, whether the user gave a dict, a path or base64."""
    for argument in arguments:
        if type(argument).__name__ == "DeepSpeedConfig":
            return getattr(argument, "_param_dict", None)
    return None


def _is_off(options: object) -> bool:
    """Whether the key is absent or false. An invalid value counts as on, so that it is reported."""
    if isinstance(options, dict):
        return options.get("enabled") is False
    return options is None or options is False
