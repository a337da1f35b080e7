"""The value of "nimble" in a DeepSpeed config: true, or an object with fields of Config."""

import json
from dataclasses import fields

from nimble_moe.config import Config, parse_setting
from nimble_moe.errors import NimbleError, quoted, unknown


def parse_options(value: object) -> Config:
    if value is not True and not isinstance(value, dict):
        meant = json.dumps({"mode": value}) if value in ("dedup", "exact") else "true or false"
        raise NimbleError(
            f'"nimble" is {quoted(value)} in the DeepSpeed config. Set it to {meant}.'
        )
    given = dict(value) if isinstance(value, dict) else {}
    settings, options = {setting.name: setting.metadata for setting in fields(Config)}, {}
    try:
        if (enabled := given.pop("enabled", True)) is not True:
            raise NimbleError(f"enabled is {quoted(enabled)}. Set it to true or false.")
        for name, each in given.items():
            if name not in settings:
                raise unknown("option", name, [*settings, "enabled"])
            if isinstance(each, str):  # YAML takes 5e8 for a string
                options[name] = parse_setting(name, each, type(settings[name]["default"]))
            elif each is not None or "path" in settings[name]:  # null is no path, or left out
                options[name] = each
        return Config(**options)
    except NimbleError as error:
        problem = str(error).removeprefix("Config.")
        raise NimbleError(f'Under "nimble" in the DeepSpeed config: {problem}') from None
