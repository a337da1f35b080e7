"""Reads the shape of a model's MoE layer from its Hugging Face config.json, without transformers.

Model families name the same numbers differently, so each number is looked up under all its known
keys. A number that is missing is never guessed, although transformers would fill in a default.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import hjson

from nimble_moe.errors import NimbleError, quoted, shorten
from nimble_moe.workloads.limits import MAX_EXPERTS
from nimble_moe.workloads.models import Model
from nimble_moe.workloads.recording import SUFFIX as RECORDING_SUFFIX

CONFIG_NAME = "config.json"
_MAX_CONFIG_BYTES = 16 << 20  # a quantised model's config lists every module
_HEAD_BYTES = 4096  # that decide whether a file is a config

# Some models project their tokens to a smaller size before the dispatch, which then counts.
_LATENT_KEYS = ("moe_latent_size", "moe_hidden_size")
_HIDDEN_KEYS = ("hidden_size", "d_model", "dim")
_EXPERTS_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "n_activated_experts",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
# A config with dense layers has both kinds of key, and the experts' own then counts.
_EXPERT_WIDTH_KEYS = (
    "moe_intermediate_size",
    "moe_inter_dim",
    "moe_ffn_hidden_size",
    "expert_ffn_hidden_size",
    "ffn_hidden_size",
    "intermediate_size",
)
_NUM_GROUPS_KEYS = ("n_group", "num_expert_group", "n_expert_groups")
_GROUPS_PER_TOKEN_KEYS = ("topk_group", "n_limited_groups")
_MOE_SWITCHES = ("enable_moe_block", "is_moe")  # if one is false, the experts' keys are unused
# The sections that may hold the language model, or its MoE layer.
_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "ffn_config", "moe")

# Other JSON files that users have at hand: the keys that give each away, and what to do with it.
_OTHER_FILES = {
    ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "nimble"): (
        f"This is a DeepSpeed config, which has no model's shapes. Give the model's {CONFIG_NAME}."
    ),
    ("gpus_per_node", "nvlink_pairs"): "This is a topology file. Give it after --topology.",
    ("times_are", "heats"): (
        "These are saved results. Give them to `nimble-moe report`, or to `simulate --costs`."
    ),
    ("peft_type",): f"This is an adapter's config. Give the {CONFIG_NAME} of its base model.",
}

# `print(model.config)` puts the name of the class before the brace.
_OBJECT_START = re.compile(r"^(?:\w+Config|\[)?[ \t]*(\{)", re.MULTILINE)
_QUOTED_KEY = re.compile(r'"\w+"\s*:')  # a Python dict in a job's log has none
# What a download saves in place of the file, if the address is that of a page or needs a login.
_FAILED_DOWNLOAD = re.compile(
    r"\s*(<!doctype html|<html|access to model|entry not found|invalid username|"
    r"repository not found|version https://git-lfs)",
    re.IGNORECASE,
)

_Section = dict[str, Any]


def find_config(folder: Path) -> Path | None:
    """Look for the config in a model's folder, or in its folder in Hugging Face's cache.

    Args:
        folder: A folder that the user gave.

    Returns:
        The config's path, or None if the folder holds a recording or is not a model's.

    Raises:
        NimbleError: If it is a model's folder, and has no config or several.
    """
    if any(folder.glob(f"*{RECORDING_SUFFIX}")) or any(folder.glob(f"*/*{RECORDING_SUFFIX}")):
        return None
    found = [*folder.glob(CONFIG_NAME)] or sorted(folder.glob(f"snapshots/*/{CONFIG_NAME}"))
    if len(found) > 1:
        raise NimbleError(f"{folder} holds {len(found)} revisions. Give one, such as {found[0]}.")
    if not found and (any(folder.glob("*.safetensors")) or any(folder.glob("*_config.json"))):
        raise NimbleError(
            f"{folder} looks like a model's folder, but has no {CONFIG_NAME}. Download that file "
            "too, or give --experts, --top-k and --hidden in place of the folder."
        )
    return found[0] if found else None


def is_model_config(path: Path, raw: bytes) -> bool:
    """Tell a file that is meant as a config from a traffic file.

    Args:
        path: The file's path.
        raw: Its contents.
    """
    if path.suffix.lower() in (".csv", ".tsv") or raw.startswith((b"\x93NUMPY", b"PK")):
        return False
    head = _decode(raw[:_HEAD_BYTES])
    has_object = _OBJECT_START.search(head) and _QUOTED_KEY.search(head)
    return bool(path.name == CONFIG_NAME or has_object or _FAILED_DOWNLOAD.match(head))


def read_model(
    path: Path,
    raw: bytes,
    *,
    hidden: int | None = None,
    experts: int | None = None,
    top_k: int | None = None,
) -> Model:
    """Read a config.

    Args:
        path: The file's path, for error messages and for the model's title.
        raw: Its contents: JSON in UTF-8, UTF-16 or UTF-32, which may have comments.
        hidden: Replaces the config's hidden size.
        experts: Replaces its number of routed experts.
        top_k: Replaces the number of experts that each token chooses.

    Returns:
        The shape of the language model's MoE layer.

    Raises:
        NimbleError: If the file is not an MoE model's config, or a number is missing or invalid.
    """
    try:
        document = _parse(raw)
        config = _language_model(document)
        _check_is_model(config)
        experts = experts or _read_experts(config)
        model = Model(
            title=_title(document, path),
            hidden=hidden or _read_hidden(config),
            experts=experts,
            top_k=top_k or _read_top_k(config),
            groups=_read_groups(config),
        )
        model.check()
    except NimbleError as error:
        raise NimbleError(f"Model {quoted(str(path))}: {error}") from None
    return model


def read_expert_width(raw: bytes) -> int:
    """Return the inner size of an expert, or 0 if a config that `read_model` accepts has none."""
    config = _language_model(_parse(raw))
    keys = tuple(key for key in _EXPERT_WIDTH_KEYS if config.get(key) is not None)
    with suppress(NimbleError):  # only lending needs it, and says so if it assumes a width
        return _look_up(config, keys[:1])
    return 0


def _decode(raw: bytes) -> str:
    return raw.decode(json.detect_encoding(raw), "replace")


def _parse(raw: bytes) -> _Section:
    if len(raw) > _MAX_CONFIG_BYTES:
        raise NimbleError(
            f"The file is over {_MAX_CONFIG_BYTES >> 20} MiB, too large for a config. Give the "
            f"model's {CONFIG_NAME}."
        )
    text = "\n".join(_decode(raw).splitlines())
    if failed := _FAILED_DOWNLOAD.match(text):
        raise NimbleError(
            f"The file starts with {quoted(failed[1])}, so its download failed. Fetch it with "
            f"`hf download OWNER/MODEL {CONFIG_NAME}`, after `hf auth login` for a gated model."
        )
    if not (start := _OBJECT_START.search(text)):
        cause = "has no JSON object" if text.strip() else "is empty"
        raise NimbleError(f"The file {cause}. Download the model's {CONFIG_NAME} again.")
    # Text around the object, such as a Markdown fence, is dropped. Line numbers stay as they are.
    end = max(text.rfind("}") + 1, start.end(1))
    text = "\n" * text.count("\n", 0, start.start(1)) + text[start.start(1) : end]
    try:
        return json.loads(text, object_pairs_hook=_refuse_contradictions)
    except (json.JSONDecodeError, RecursionError) as error:
        problem = str(error)
    except NimbleError:
        raise
    except ValueError:  # Python refuses integers of thousands of digits
        problem = "a number is too long"
    # hjson allows comments and trailing commas, but it has no NaN and its errors are less exact.
    with suppress(ValueError, OverflowError, IndexError, RecursionError):
        return hjson.loads(text, object_pairs_hook=_refuse_contradictions)
    raise NimbleError(
        f"The file is not valid JSON ({shorten(problem)}). Correct it, or download it again."
    )


def _refuse_contradictions(pairs: list[tuple[str, Any]]) -> _Section:
    section: _Section = {}
    for key, value in pairs:
        if key in section and section[key] != value:
            raise NimbleError(f"The key {quoted(key)} appears twice, with two values. Keep one.")
        section[key] = value
    return section


def _language_model(section: _Section) -> _Section:
    """Flatten a config. Keys of the language model's sections replace those of outer ones."""
    config = dict(section)
    while name := next((key for key in _SECTIONS if isinstance(config.get(key), dict)), None):
        inner = config.pop(name)
        config |= {key: value for key, value in inner.items() if value is not None}
    return config


def _check_is_model(config: _Section) -> None:
    if config.keys() & {"model_type", *_HIDDEN_KEYS, *_EXPERTS_KEYS}:
        return
    for keys, message in _OTHER_FILES.items():
        if config.keys() & keys:
            raise NimbleError(message)
    raise NimbleError(
        f"This is not a model's config: it has no model_type or hidden_size among its keys "
        f"{quoted(list(config)[:5])}. Give the file {CONFIG_NAME} from the model's folder."
    )


def _title(document: _Section, path: Path) -> str:
    """Name a model by its type, and by its file or, for a plain config.json, its folder."""
    name = path.absolute().parent.name if path.name == CONFIG_NAME else path.name
    model_type = document.get("model_type")
    is_word = isinstance(model_type, str) and re.fullmatch(r"[\w.-]{1,40}", model_type)
    return f"{name} ({model_type})" if is_word else name


def _read_experts(config: _Section) -> int:
    is_switched_off = any(config.get(key) is False for key in _MOE_SWITCHES)
    has_none = all(config.get(key) in (None, 0, 1) for key in _EXPERTS_KEYS)
    if is_switched_off or has_none:
        # An old release of transformers leaves a section's default values out of the file.
        is_moe = not is_switched_off and (
            "moe" in str(config.get("model_type")) or any(config.get(key) for key in _TOP_K_KEYS)
        )
        if is_moe and not config.keys() & _EXPERTS_KEYS:
            raise _missing("number of experts", _EXPERTS_KEYS, "--experts")
        raise NimbleError(
            "This is a dense model: it has no routed experts, so it has no dispatch to speed up. "
            "To simulate an MoE of the same hidden size, add --experts and --top-k."
        )
    return _require(config, "number of experts", _EXPERTS_KEYS, "--experts")


def _read_hidden(config: _Section) -> int:
    keys = tuple(key for key in (*_LATENT_KEYS, *_HIDDEN_KEYS) if config.get(key) is not None)
    return _require(config, "hidden size", keys[:1] or _HIDDEN_KEYS, "--hidden")


def _read_top_k(config: _Section) -> int:
    if config.get("zero_expert_num"):
        raise NimbleError(
            "Some of a token's choices are zero-computation experts, which cause no traffic. Give "
            "--top-k the average number of real experts that a token uses."
        )
    return _require(config, "top-k", _TOP_K_KEYS, "--top-k")


def _read_groups(config: _Section) -> tuple[int, int]:
    """Return `Model.groups`. DeepSeek-V2's greedy router ignores the groups of its config."""
    if config.get("topk_method") == "greedy":
        return 1, 1
    num_groups = _look_up(config, _NUM_GROUPS_KEYS) or 1
    groups_per_token = _look_up(config, _GROUPS_PER_TOKEN_KEYS) or num_groups
    return (1, 1) if groups_per_token == num_groups else (groups_per_token, num_groups)


def _require(config: _Section, meaning: str, keys: tuple[str, ...], flag: str) -> int:
    try:
        value = _look_up(config, keys)
    except NimbleError as error:
        raise NimbleError(f"{error} Or give the {meaning} with {flag}.") from None
    if not value:
        raise _missing(meaning, keys, flag)
    return value


def _missing(meaning: str, keys: tuple[str, ...], flag: str) -> NimbleError:
    return NimbleError(f"The config has no {meaning}, such as {keys[0]}. Give it with {flag}.")


def _look_up(config: _Section, keys: tuple[str, ...]) -> int:
    """Return the number that any of the keys holds, or 0 if none has one."""
    found = {key: _as_count(key, config[key]) for key in keys if config.get(key) is not None}
    if len(set(found.values())) > 1:
        values = " and ".join(f"{key} is {value}" for key, value in found.items())
        raise NimbleError(f"{values}, which contradict each other. Keep one.")
    return next(iter(found.values()), 0)


def _as_count(key: str, value: Any) -> int:
    """Convert 8, 8.0, "8", or a list with the same number for every layer."""
    number = value
    if isinstance(value, list) and value and all(each == value[0] for each in value):
        number = value[0]
    if isinstance(number, str) and re.fullmatch(r" *[0-9]{1,9},? *", number):
        number = int(number.strip(" ,"))
    if type(number) not in (int, float) or not 0 <= number <= MAX_EXPERTS or number % 1:
        raise NimbleError(
            f"{key} is {quoted(value)}. Make it one whole number, of at most {MAX_EXPERTS:,}."
        )
    return int(number)
