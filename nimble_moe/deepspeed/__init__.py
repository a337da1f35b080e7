"""`"nimble": true` in a DeepSpeed config. All that knows DeepSpeed's private names is here.

    options    the key's value, as a Config
    startup    checks the whole job, and switches over the layers of one engine
    support    refuses what has moved or been overridden
    groups     a traffic class for the expert groups
    classic    deepspeed.moe.layer.MoE
    autoep     Hugging Face models under "expert_parallel"
    reporting  our metrics in DeepSpeed's W&B run and its other monitors

Every program that imports DeepSpeed imports this module, so the others wait for a key.
"""

from functools import wraps
from typing import Any

__all__ = ["install"]


def install() -> None:
    """Engines built from now on honour the key. The start-up hook does this by itself."""
    from deepspeed import DeepSpeedEngine

    wrap_engine(DeepSpeedEngine)


def wrap_engine(engine_class: Any) -> None:
    stock_init = engine_class.__init__
    if hasattr(stock_init, "honours_nimble"):
        return

    @wraps(stock_init)
    def init(engine: Any, *args: Any, **kwargs: Any) -> None:
        settings = _settings([*args, *kwargs.values()]) or kwargs.get("config")
        value = settings.get("nimble") if isinstance(settings, dict) else None
        if _is_off(value):
            return stock_init(engine, *args, **kwargs)
        from nimble_moe.deepspeed.startup import starting

        with starting(engine, value):
            return stock_init(engine, *args, **kwargs)

    init.honours_nimble = True  # type: ignore[attr-defined]
    engine_class.__init__ = init


def _settings(arguments: list[Any]) -> dict[str, Any] | None:
    """The config as DeepSpeed parsed it, whether it came as a dict, a path or base64."""
    parsed = (each for each in arguments if type(each).__name__ == "DeepSpeedConfig")
    return getattr(next(parsed, None), "_param_dict", None)


def _is_off(value: object) -> bool:
    switch = value.get("enabled", True) if isinstance(value, dict) else value
    return value is None or switch is False
