"""Adds `--moe-dispatcher nimble`, and a `--nimble-*` option for each field of Config, to a parser.

An unedited Megatron script has no place to act on new flags. So the parser itself switches
nimble-moe on, as the last step of parsing.
"""

import argparse
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from nimble_moe.config import SETTINGS, Config, parse_setting
from nimble_moe.errors import NimbleError

log = logging.getLogger("nimble_moe")


def add_flags(parser: argparse.ArgumentParser, enable: Callable[[Config], None]) -> None:
    """Add the flags, and make `parser` call `enable` when it parses `--moe-dispatcher nimble`."""
    # `nimble-moe run` on a checkout with megatron.patch gets here twice.
    if "--moe-dispatcher" in parser._option_string_actions:
        return
    group = parser.add_argument_group("nimble-moe")
    group.add_argument(
        "--moe-dispatcher",
        choices=["nimble"],
        help="dispatch tokens with nimble-moe, which uses every NVLink and NIC",
    )
    for setting in SETTINGS.values():
        options: dict[str, Any] = {"type": partial(_parse_value, setting.value_type)}
        if setting.value_type is bool:  # the flag alone means true
            options.update(nargs="?", const=True)
        if setting.choices:  # only shown here, because Config accepts them in any letter case
            options["metavar"] = "{" + ",".join(setting.choices) + "}"
        flag = f"--nimble-{setting.name.replace('_', '-')}"
        group.add_argument(flag, help=setting.help, **options)
    parser.parse_known_args = partial(_parse_and_enable, parser, enable)  # type: ignore[method-assign]


def _parse_value(value_type: type, text: str) -> Any:
    try:
        return parse_setting("it", text, value_type)  # argparse puts the flag before the message
    except NimbleError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_and_enable(
    parser: argparse.ArgumentParser,
    enable: Callable[[Config], None],
    args: Any = None,
    namespace: Any = None,
) -> tuple[Any, list[str]]:
    """Stand in for `parser.parse_known_args`, which `parse_args` calls too."""
    # Older releases default to the allgather dispatcher. Starting from None shows whether the user
    # chose a type, so that the start-up line does not report a default as overridden.
    namespace = namespace or argparse.Namespace()
    vars(namespace).setdefault("moe_token_dispatcher_type", None)
    stock_default = parser.get_default("moe_token_dispatcher_type")
    options, unparsed = type(parser).parse_known_args(parser, args, namespace)
    chosen_type = options.moe_token_dispatcher_type
    options.moe_token_dispatcher_type = chosen_type or stock_default

    values = {name: getattr(options, f"nimble_{name}") for name in SETTINGS}
    given = {name: value for name, value in values.items() if value is not None}
    if not options.moe_dispatcher:
        if given:
            parser.error("--nimble-* options do nothing on their own. Add --moe-dispatcher nimble.")
        return options, unparsed
    try:
        config = Config(**given)
        enable(config)
    except NimbleError as error:
        parser.exit(2, f"nimble-moe: {error}\n")
    if not (chosen_type or config.observe):
        options.moe_token_dispatcher_type = "alltoall"
    lacks_experts = hasattr(options, "num_experts") and options.num_experts is None
    if lacks_experts and os.environ.get("RANK", "0") == "0":
        log.warning("nimble-moe: --num-experts is not set, so there may be nothing to dispatch.")
    return options, unparsed
