"""Every setting of nimble-moe, in one frozen dataclass.

Each field is declared once, with its default, its limits and its help text. Megatron's
`--nimble-*` flags, DeepSpeed's "nimble" options and the NIMBLE_* environment variables all derive
from those declarations, so they accept the same values and give the same errors.
"""

import os
import re
import unicodedata
from dataclasses import dataclass, field, fields
from decimal import Decimal
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from nimble_moe.errors import NimbleError, quoted, unknown_name_error

# The values of `Config.routes` that spread traffic according to the links' rates.
SPREADING_ROUTES = ("planned", "rails", "planner")
# Whether nvlink="auto" tries windows on GPUs. Set it once `make gpu-check` has passed on real GPUs.
AUTO_TAKES_WINDOWS = False
MAX_SPARE_EXPERTS = 64  # on one rank; one or two are enough to balance a node

_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
}
_BOOLEAN_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_BYTES_PER_UNIT = {
    "": 1,
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "kib": 1 << 10,
    "mib": 1 << 20,
    "gib": 1 << 30,
    "tib": 1 << 40,
}
_NUMBER_WITH_UNIT = re.compile(r"(?P<number>[-+]?[\d_.]{1,40}(?:e[-+]?\d{1,2})?) ?(?P<unit>[a-z]*)")
# It takes two commas to be sure that they separate thousands: "1,500" may mean one and a half.
_NUMBER_WITH_COMMAS = re.compile(r"\d{1,3}(,\d{3}){2,}")
_MAX_NUMBER = 1 << 62  # for a setting that has no maximum of its own
_NO_PATH_WORDS = ("0", "false", "no", "off", "none", "null")
_MAX_PATH_LENGTH = 4096  # Linux's PATH_MAX


def parse_setting(origin: str, text: str, kind: type) -> Any:
    """Parse a value that a user wrote as text.

    Args:
        origin: Where it was written, such as the name of a variable. Errors start with this.
        text: The value. An integer may have an exponent or a unit, as in "5e8" or "512MiB".
        kind: bool, int, float or str.

    Returns:
        The value, of type `kind`.

    Raises:
        NimbleError: If the text is not a value of that type.
    """
    try:
        if kind is bool:
            return _BOOLEAN_WORDS[text.strip().lower()]
        if kind is int:
            return _parse_whole_number(text.strip().lower())
        return kind(text)
    except (KeyError, ValueError, ArithmeticError):
        examples = ", such as 4, 5e8 or 512MiB" if kind is int else ""
        raise NimbleError(
            f"{origin} is {quoted(text)}. Set it to {_TYPE_DESCRIPTIONS[kind]}{examples}."
        ) from None


def _parse_whole_number(text: str) -> int:
    if _NUMBER_WITH_COMMAS.fullmatch(text):
        text = text.replace(",", "")
    match = _NUMBER_WITH_UNIT.fullmatch(text)
    if not match:
        raise ValueError(text)
    value = Decimal(match["number"]) * _BYTES_PER_UNIT[match["unit"]]
    if value != int(value):
        raise ValueError(text)
    return int(value)


def expand_path(origin: str, path: str) -> str:
    """Check a path that a user gave, and expand a leading ~ or ~user.

    Args:
        origin: Where the path was given, such as the name of a setting. Errors start with this.
        path: The path. It need not exist.

    Returns:
        The expanded path.

    Raises:
        NimbleError: If the path is too long, contains a NUL, or names an unknown user's home.
    """
    if len(path) > _MAX_PATH_LENGTH or "\0" in path:
        raise NimbleError(
            f"{origin} is {quoted(path)}. Give a path of at most {_MAX_PATH_LENGTH} characters, "
            "with no NUL."
        )
    expanded = os.path.expanduser(path)
    if expanded.startswith("~") and not os.path.exists(expanded):
        raise NimbleError(
            f"{origin} is {quoted(path)}, but this machine has no home folder for "
            f"{quoted(path.partition('/')[0])}. Write the path in full."
        )
    return expanded


class Setting(NamedTuple):
    """The declaration of one field of Config.

    Attributes:
        name: The field's name.
        default: Its value if neither the caller nor the environment sets it.
        help: The text that `--help` shows for its flag.
        choices: The valid values of a string. Empty if any string is valid.
        is_path: Whether it is a path, which may also be switched off.
        minimum: The smallest valid number.
        maximum: The largest valid number, if the setting has such a limit.
    """

    name: str
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    is_path: bool = False
    minimum: float = 0
    maximum: float | None = None

    @property
    def value_type(self) -> type:
        """The type of the setting's values: bool, int, float or str."""
        return type(self.default)

    @property
    def variable(self) -> str:
        """The name of the environment variable that sets it."""
        return f"NIMBLE_{self.name.upper()}"

    def read_environment(self) -> Any:
        """Return the value of the environment variable, or the default if it is unset or empty."""
        # Docker's --env-file keeps the quotes around a value.
        text = os.environ.get(self.variable, "").strip().strip("'\"")
        return parse_setting(self.variable, text, self.value_type) if text else self.default

    def normalize(self, value: Any) -> Any:
        """Return the canonical spelling of a value, so that ranks that mean the same thing agree.

        An invalid choice or number is returned unchanged, for `validate` to refuse.
        """
        if self.is_path:
            return self._normalize_path(value)
        if self.choices and isinstance(value, str):
            choice = unicodedata.normalize("NFKC", value).strip().lower().replace("-", "_")
            return choice if choice in self.choices else value
        is_number = isinstance(value, Integral | float) and not isinstance(value, bool)
        if is_number and abs(value) < 1 << 63:  # NaN fails this comparison too
            if self.value_type is float:
                return float(value)
            if self.value_type is int and value % 1 == 0:
                return int(value)
        return value

    def _normalize_path(self, value: Any) -> str:
        if value is None or value is False or (type(value) is int and value == 0):
            return ""
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
            if value.lower() in _NO_PATH_WORDS:  # Path("off") names a file, unlike the text "off"
                value = f"./{value}"
        if not isinstance(value, str):
            raise NimbleError(f"Config.{self.name} is {quoted(value)}. Set it to a path.")
        return "" if value.lower() in _NO_PATH_WORDS else expand_path(f"Config.{self.name}", value)

    def validate(self, value: Any) -> None:
        """Raise NimbleError unless a normalized value has the right type and is within limits."""
        expected = self.value_type
        accepted = (float, int) if expected is float else (expected,)
        if type(value) not in accepted:
            raise NimbleError(
                f"Config.{self.name} is {quoted(value)}. Set it to {_TYPE_DESCRIPTIONS[expected]}."
            )
        if self.choices and value not in self.choices:
            raise unknown_name_error(self.name, value, self.choices)
        maximum = _MAX_NUMBER if self.maximum is None else self.maximum
        if expected in (int, float) and not self.minimum <= value <= maximum:
            if self.maximum is not None or value > maximum:
                allowed = f"between {self.minimum} and {maximum}"
            else:
                allowed = f"{self.minimum} or more"
            raise NimbleError(f"Config.{self.name} is {quoted(value)}. It must be {allowed}.")


def _setting(name: str, default: Any, help: str, **limits: Any) -> Any:
    """Declare a field of Config. The arguments are those of Setting."""
    setting = Setting(name, default, help, **limits)
    return field(default_factory=setting.read_environment, metadata={"setting": setting})


@dataclass(frozen=True)
class Config:
    """The settings of nimble-moe. docs/configuration.md describes each one in full.

    A field that the caller leaves out takes the environment variable NIMBLE_<FIELD>, and otherwise
    its default. So `Config(mode="exact")` still honours NIMBLE_TOPOLOGY.

    All ranks of a group must use the same values, except for `kernels`, `counters`,
    `startup_seconds`, `stall_seconds` and the paths. A path may start with ~, and None or "off"
    means no path.

    Args:
        mode: "dedup" (default) sends a token once to each node and GPU, and equals the stock path
            within rounding. "exact" sends every copy, and equals the stock path bit for bit.
        topology: The name of a preset or the path of a topology file. By default it is discovered.
        routes: "planned" (default) takes the quickest route. "rails", "planner", "direct",
            "one_hop", "source_rail" and "destination_rail" each fix one route.
        rounds: The most pipelined rounds of an exchange, unless its hops or its memory need more.
            With 0 (default) the number is tuned.
        min_bytes: Traffic is not spread while no link, or for tokens no GPU, would carry more
            bytes than this. The default is 64 KiB.
        hysteresis: Simpler or earlier routes are kept unless new ones are quicker by this
            fraction. The default is 0.02.
        relay_memory: The most bytes that a rank uses for its arena and its window. The default is
            512 MiB.
        fp8: Send the tokens of a forward dispatch as fp8. It needs dedup mode. Off by default.
        kernels: "auto" (default) takes Triton for CUDA tensors or under TRITON_INTERPRET=1, and
            otherwise numba. "triton" always takes Triton, and "torch" the slower references.
        debug: Check that all ranks make the same calls, at the cost of a host sync in every call.
            Off by default.
        startup_seconds: How long a DeepSpeed engine, or the set-up of windows, waits for all ranks
            to answer. The default is 60.
        monitor: Detect slow links, move traffic off them and report them. On by default.
        counters: Read the hardware counters of NICs and NVLinks. Without them, slow links are
            detected from timings alone. On by default.
        guard: Time the most promising routes on the job's own calls, and keep the quickest. If it
            is off, the cost model decides. On by default.
        direct_file: Direct routes are forced while this file exists on any rank. The default is
            "nimble-moe.direct".
        stall_seconds: How long a rank waits in an exchange before it logs which peers it is
            waiting for. The default is 60.
        traffic_class: The InfiniBand service level or RoCE traffic class of the expert groups. The
            default, -1, leaves NCCL's own.
        observe: Run the stock path, and only report what nimble-moe would save. Off by default.
        record: A folder in which to record traffic and routing. By default nothing is recorded.
        record_bytes: The most bytes that the recording of one group takes. The default is 256 MiB.
        nvlink: How tokens cross NVLink. "collective" uses NCCL, and "window" uses kernels that read
            and write the local peers' memory. "auto" (default) currently means "collective".
        measure: Repeat a few of the job's exchanges on the stock path and with nimble-moe, and
            report both times. No result changes. Off by default.
        spare_experts: The spare slots of each rank, in which it borrows hot experts from the other
            GPUs of its node. It needs dedup mode. With 0 (default) nothing is lent.
        matmul_tflops: The speed of the experts' matrix products on one GPU, by which loans are
            judged. With 0 (default) it is taken to be 600, as on an H100 in bf16.

    Raises:
        NimbleError: If an argument or an environment variable is invalid, if `fp8` or
            `spare_experts` is combined with exact mode, or if `measure` is combined with `observe`.
    """

    # Programs may pass fields by position, so a new field goes last.
    mode: str = _setting(
        "mode",
        "dedup",
        "dedup sends a token once to each node and GPU; exact sends every copy, and equals the "
        "stock path bit for bit",
        choices=("dedup", "exact"),
    )
    topology: str = _setting(
        "topology",
        "",
        "the name of a preset or the path of a topology file; by default it is discovered",
        is_path=True,
    )
    routes: str = _setting(
        "routes",
        "planned",
        "planned takes the quickest route; each other choice fixes one route",
        choices=(*SPREADING_ROUTES, "direct", "one_hop", "source_rail", "destination_rail"),
    )
    rounds: int = _setting(
        "rounds", 0, "the most pipelined rounds of an exchange; 0 tunes the number", maximum=1024
    )
    min_bytes: int = _setting(
        "min_bytes", 64 << 10, "do not spread traffic while no link would carry more than this size"
    )
    hysteresis: float = _setting(
        "hysteresis",
        0.02,
        "keep simpler or earlier routes unless new ones are quicker by this fraction",
        maximum=1,
    )
    relay_memory: int = _setting(
        "relay_memory",
        512 << 20,
        "the most bytes that a rank uses for send and receive buffers, such as 512MiB",
        minimum=1,
    )
    fp8: bool = _setting(
        "fp8", False, "send the tokens of a forward dispatch as fp8; needs dedup mode"
    )
    kernels: str = _setting(
        "kernels",
        "auto",
        "auto takes Triton for CUDA tensors or under TRITON_INTERPRET=1, and otherwise numba; "
        "torch takes the slower reference code",
        choices=("auto", "triton", "torch"),
    )
    debug: bool = _setting(
        "debug", False, "check that all ranks make the same calls; costs a host sync in every call"
    )
    startup_seconds: float = _setting(
        "startup_seconds",
        60.0,
        "how long a DeepSpeed engine, or the set-up of windows, waits for all ranks to answer",
        minimum=1,
    )
    monitor: bool = _setting(
        "monitor", True, "detect slow links, move traffic off them and report them"
    )
    counters: bool = _setting(
        "counters",
        True,
        "read the counters of NICs and NVLinks; without them, only timings reveal slow links",
    )
    guard: bool = _setting(
        "guard", True, "time the most promising routes on the job's calls, and keep the quickest"
    )
    direct_file: str = _setting(
        "direct_file",
        "nimble-moe.direct",
        "force direct routes while this file exists on any rank",
        is_path=True,
    )
    stall_seconds: float = _setting(
        "stall_seconds",
        60.0,
        "how long a rank waits in an exchange before it logs which peers it is waiting for",
        minimum=0.1,
    )
    traffic_class: int = _setting(
        "traffic_class",
        -1,
        "the InfiniBand service level or RoCE traffic class of expert groups; -1 leaves NCCL's own",
        minimum=-1,
        maximum=255,
    )
    observe: bool = _setting(
        "observe", False, "run the stock path, and only report what nimble-moe would save"
    )
    record: str = _setting(
        "record", "", "a folder in which to record traffic and routing", is_path=True
    )
    record_bytes: int = _setting(
        "record_bytes", 256 << 20, "the most bytes that the recording of one group takes", minimum=1
    )
    nvlink: str = _setting(
        "nvlink",
        "auto",
        "how tokens cross NVLink: collective uses NCCL; window uses kernels that read and write "
        "the memory of the node's other GPUs",
        choices=("auto", "collective", "window"),
    )
    measure: bool = _setting(
        "measure", False, "time a few exchanges on the stock path too, and report the measured gain"
    )
    spare_experts: int = _setting(
        "spare_experts",
        0,
        "the spare slots in which each rank borrows hot experts from its node; needs dedup mode",
        maximum=MAX_SPARE_EXPERTS,
    )
    matmul_tflops: float = _setting(
        "matmul_tflops",
        0.0,
        "the speed of the experts' matrix products, by which loans are judged; 0 assumes an H100",
        maximum=1e6,
    )

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            value = setting.normalize(getattr(self, name))
            setting.validate(value)
            object.__setattr__(self, name, value)  # the dataclass is frozen
        if self.fp8 and self.mode == "exact":
            raise NimbleError("fp8 changes tokens, so it cannot be exact. Use mode='dedup'.")
        if self.spare_experts and self.mode == "exact":
            raise NimbleError(
                "spare_experts changes the order in which gradients are added, so it cannot be "
                "exact. Use mode='dedup'."
            )
        if self.measure and self.observe:
            raise NimbleError(
                "measure times nimble-moe's exchanges, but observe sends none. Set only one."
            )


# The declaration of each field of Config, by name and in order.
SETTINGS: dict[str, Setting] = {entry.name: entry.metadata["setting"] for entry in fields(Config)}

_VARIABLE_NAMES = tuple(os.fsencode(setting.variable) for setting in SETTINGS.values())
# The dict behind os.environ, in which a look-up is twenty times quicker.
_RAW_ENVIRONMENT = getattr(os.environb, "_data", os.environb)


@lru_cache(maxsize=1)
def _cached_config(variable_values: tuple[bytes | None, ...]) -> Config:
    """Build `Config()`. The argument only serves as the cache's key."""
    return Config()


def default_config() -> Config:
    """Return `Config()`, cheaply enough for every call. It is rebuilt when a variable changes.

    Raises:
        NimbleError: If a NIMBLE_* environment variable is invalid.
    """
    return _cached_config(tuple(map(_RAW_ENVIRONMENT.get, _VARIABLE_NAMES)))
