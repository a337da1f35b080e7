"""Every setting, in one frozen dataclass.

A field that the caller leaves out takes the environment variable NIMBLE_<FIELD>, and then its
default. So `Config(mode="exact")` still honours NIMBLE_TOPOLOGY.
"""

import os
import re
import unicodedata
from dataclasses import dataclass, field, fields
from decimal import Decimal
from functools import lru_cache
from numbers import Integral
from typing import Any

from nimble_moe.errors import NimbleError, quoted, unknown

SPREADING = ("planned", "rails", "planner")  # the `routes` that follow the links' rates
# Whether nvlink="auto" tries windows on GPUs. Set it once `make gpu-check` has passed on one.
AUTO_TAKES_WINDOWS = False
_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True}
_BOOLEANS |= {"0": False, "false": False, "no": False, "off": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40}
_SIZE = re.compile(r"([-+]?[\d_.]{1,40}(?:e[-+]?\d{1,2})?) ?([a-z]*)")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3}){2,}")  # 1,500 may be one and a half
_NO_PATH = ("0", "false", "no", "off", "none", "null")
_LONGEST_PATH = 4096  # Linux's PATH_MAX


def parse_setting(origin: str, text: str, kind: type) -> Any:
    """The value of a setting that was written as text in `origin`, a variable or a flag."""
    try:
        if kind is bool:
            return _BOOLEANS[text.strip().lower()]
        return _whole_number(text.strip().lower()) if kind is int else kind(text)
    except (KeyError, ValueError, ArithmeticError):
        examples = ", such as 4, 5e8 or 512MiB" if kind is int else ""
        raise NimbleError(
            f"{origin} is {quoted(text)}. Set it to {_KINDS[kind]}{examples}."
        ) from None


def _whole_number(text: str) -> int:
    size = _SIZE.fullmatch(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    if not size or (value := Decimal(size[1]) * _UNITS[size[2]]) != int(value):
        raise ValueError(text)
    return int(value)


def expand_path(origin: str, path: str) -> str:
    """The path that was given in `origin`, with a leading ~ or ~user expanded."""
    if len(path) > _LONGEST_PATH or "\0" in path:
        raise NimbleError(
            f"{origin} is {quoted(path)}. Give a path of at most {_LONGEST_PATH} characters, "
            "with no NUL."
        )
    expanded = os.path.expanduser(path)
    if expanded.startswith("~") and not os.path.exists(expanded):
        raise NimbleError(
            f"{origin} is {quoted(path)}, but this machine has no home folder for "
            f"{quoted(path.partition('/')[0])}. Write the path in full."
        )
    return expanded


def _setting(name: str, default: Any, help: str, **limits: Any) -> Any:
    variable = f"NIMBLE_{name.upper()}"

    def initial() -> Any:
        text = os.environ.get(variable, "").strip().strip("'\"")  # an --env-file keeps quotes
        return parse_setting(variable, text, type(default)) if text else default

    metadata = {"default": default, "variable": variable, "help": help, **limits}
    return field(default_factory=initial, metadata=metadata)


@dataclass(frozen=True)
class Config:
    """How tokens travel. All ranks of a group must agree on it."""

    mode: str = _setting(
        "mode",
        "dedup",
        "dedup sends a token once per node and GPU; exact sends every copy, as stock does",
        choices=("dedup", "exact"),
    )
    topology: str = _setting("topology", "", "a preset or the path of a topology file", path=True)
    routes: str = _setting(
        "routes",
        "planned",
        "planned takes the quickest route; the others fix one",
        choices=(*SPREADING, "direct", "one_hop", "source_rail", "destination_rail"),
    )
    rounds: int = _setting("rounds", 0, "pipelined rounds; 0 lets the cost model choose", most=1024)
    min_bytes: int = _setting(
        "min_bytes", 64 << 10, "stay direct while no link would carry more bytes than this"
    )
    hysteresis: float = _setting(
        "hysteresis", 0.02, "the gain below which routes do not change", most=1
    )
    relay_memory: int = _setting(
        "relay_memory", 512 << 20, "most bytes of round buffers on any rank", least=1
    )
    fp8: bool = _setting("fp8", False, "dispatch tokens as fp8 with per-block scales")
    kernels: str = _setting(
        "kernels",
        "auto",
        "auto takes Triton for CUDA tensors or under TRITON_INTERPRET=1, otherwise numba",
        choices=("auto", "triton", "torch"),
    )
    debug: bool = _setting("debug", False, "check every call across ranks, at a host sync each")
    startup_seconds: float = _setting(
        "startup_seconds",
        60.0,
        "how long a DeepSpeed engine, or the set-up of windows, waits to hear from all ranks",
        least=1,
    )
    monitor: bool = _setting("monitor", True, "steer round slow links, and name them")
    counters: bool = _setting("counters", True, "read link counters; without, timings alone steer")
    guard: bool = _setting("guard", True, "time the likely routes, and keep the quickest")
    direct_file: str = _setting(
        "direct_file",
        "nimble-moe.direct",
        "routes are direct while any rank finds this file",
        path=True,
    )
    stall_seconds: float = _setting(
        "stall_seconds", 60.0, "how long a rank waits before it logs for whom", least=0.1
    )
    traffic_class: int = _setting(
        "traffic_class",
        -1,
        "the InfiniBand service level or RoCE class of expert groups; -1 leaves NCCL's",
        least=-1,
        most=255,
    )
    observe: bool = _setting("observe", False, "run the stock path, and report what would be saved")
    record: str = _setting(
        "record", "", "a folder in which to record traffic and routing", path=True
    )
    record_bytes: int = _setting(
        "record_bytes", 256 << 20, "the most that one group's recording takes", least=1
    )
    nvlink: str = _setting(
        "nvlink",
        "auto",
        "how tokens cross NVLink: in collectives, or by kernels that use their mates' windows",
        choices=("auto", "collective", "window"),
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = _normalized(setting.name, getattr(self, setting.name), **setting.metadata)
            _check(setting.name, value, **setting.metadata)
            object.__setattr__(self, setting.name, value)
        if self.fp8 and self.mode == "exact":
            raise NimbleError("fp8 changes tokens, so it cannot be exact. Use mode='dedup'.")


def _normalized(name: str, value: Any, default: Any, **rules: Any) -> Any:
    """The one spelling of a value, so that ranks which mean the same agree."""
    if "path" in rules:
        return _path(name, value)
    if "choices" in rules and isinstance(value, str):
        choice = unicodedata.normalize("NFKC", value).strip().lower().replace("-", "_")
        return choice if choice in rules["choices"] else value
    is_number = isinstance(value, Integral | float) and not isinstance(value, bool)
    if not is_number or not abs(value) < 1 << 63:  # nor NaN
        return value
    if type(default) is float or (type(default) is int and value % 1 == 0):
        return type(default)(value)
    return value


def _path(name: str, value: Any) -> str:
    if value is None or value is False or (type(value) is int and value == 0):
        return ""
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
        value = f"./{value}" if value.lower() in _NO_PATH else value
    if not isinstance(value, str):
        raise NimbleError(f"Config.{name} is {quoted(value)}. Set it to a path.")
    return "" if value.lower() in _NO_PATH else expand_path(f"Config.{name}", value)


def _check(name: str, value: Any, default: Any, **rules: Any) -> None:
    kind = type(default)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise NimbleError(f"Config.{name} is {quoted(value)}. Set it to {_KINDS[kind]}.")
    if "choices" in rules and value not in rules["choices"]:
        raise unknown(name, value, rules["choices"])
    least, most = rules.get("least", 0), rules.get("most", 1 << 62)
    if kind in (int, float) and not least <= value <= most:
        bounded = "most" in rules or value > most
        allowed = f"between {least} and {most}" if bounded else f"{least} or more"
        raise NimbleError(f"Config.{name} is {quoted(value)}. It must be {allowed}.")


_VARIABLES = tuple(os.fsencode(setting.metadata["variable"]) for setting in fields(Config))
_ENVIRONMENT = getattr(os.environb, "_data", os.environb)  # twenty times quicker to ask


@lru_cache(maxsize=1)
def _config_while(environment: tuple[bytes | None, ...]) -> Config:
    return Config()


def default_config() -> Config:
    """`Config()`, cheap enough for every call: it is rebuilt only when the environment changes."""
    return _config_while(tuple(map(_ENVIRONMENT.get, _VARIABLES)))
