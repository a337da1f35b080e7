"""Turns the value of "nimble" in a DeepSpeed config into a Config."""

import json
from typing import Any

from nimble_moe.config import SETTINGS, Config, parse_setting
from nimble_moe.errors import NimbleError, quoted, unknown_name_error


def parse_options(value: object) -> Config:
    """Build the Config for an engine that has nimble-moe switched on.

    Args:
        value: True, or a dict with fields of Config and optionally `"enabled": True`.

    Returns:
        The Config. Fields that are left out take their NIMBLE_* variables, or their defaults.

    Raises:
        NimbleError: If the value, or a name or a value in it, is invalid.
    """
    if value is not True and not isinstance(value, dict):
        fix = json.dumps({"mode": value}) if value in ("dedup", "exact") else "true or false"
        raise NimbleError(f'"nimble" is {quoted(value)} in the DeepSpeed config. Set it to {fix}.')
    try:
        return Config(**_config_arguments(value if isinstance(value, dict) else {}))
    except NimbleError as error:
        problem = str(error).removeprefix("Config.")
        raise NimbleError(f'Under "nimble" in the DeepSpeed config: {problem}') from None


def _config_arguments(options: dict[str, Any]) -> dict[str, Any]:
    options = dict(options)
    enabled = options.pop("enabled", True)
    if enabled is not True:
        raise NimbleError(f"enabled is {quoted(enabled)}. Set it to true or false.")
    arguments = {}
    for name, value in options.items():
        if name not in SETTINGS:
            raise unknown_name_error("option", name, [*SETTINGS, "enabled"])
        if isinstance(value, str):  # YAML reads 5e8 as a string
            arguments[name] = parse_setting(name, value, SETTINGS[name].value_type)
        elif value is not None or SETTINGS[name].is_path:  # null means no path, or else unset
            arguments[name] = value
    return arguments
