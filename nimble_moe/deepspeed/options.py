"""The value of "nimble" in a DeepSpeed config: true, or an object with fields of Config."""

import json
from dataclasses import fields

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError, unknown


def parse_options(value: object) -> Config:
    if value is not True and not isinstance(value, dict):
        meant = json.dumps({"mode": value}) if value in ("dedup", "exact") else "true or false"
        raise NimbleError(f'"nimble" is {value!r} in the DeepSpeed config. Set it to {meant}.')
    options = dict(value) if isinstance(value, dict) else {}
    kinds = {setting.name: type(setting.metadata["default"]) for setting in fields(Config)}
    try:
        if (enabled := options.pop("enabled", True)) is not True:
            raise NimbleError(f"enabled is {enabled!r}. Set it to true or false.")
        for name, given in options.items():
            if name not in kinds:
                raise unknown("option", name, [*kinds, "enabled"])
            if kinds[name] is int and isinstance(given, float) and given.is_integer():
                options[name] = int(given)  # DeepSpeed's users write sizes like 5e8
        return Config(**options)
    except NimbleError as error:
        problem = str(error).removeprefix("Config.")
        raise NimbleError(f'Under "nimble" in the DeepSpeed config: {problem}') from None
