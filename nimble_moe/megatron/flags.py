"""`--moe-dispatcher nimble`, and a `--nimble-*` option for each field of Config."""

import argparse
import logging
import os
from dataclasses import fields
from functools import partial
from typing import Any

from nimble_moe.config import Config, parse_setting
from nimble_moe.errors import NimbleError
from nimble_moe.megatron.support import check_dispatcher_type

log = logging.getLogger("nimble_moe")


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags to Megatron's parser. Parsing `--moe-dispatcher nimble` then calls `enable`."""
    if "--moe-dispatcher" in parser._option_string_actions:  # a patched checkout, under `run`
        return parser
    group = parser.add_argument_group("nimble-moe")
    group.add_argument(
        "--moe-dispatcher", choices=["nimble"], help="send expert traffic over every NVLink and NIC"
    )
    for setting in fields(Config):
        flag, kind = f"--nimble-{setting.name.replace('_', '-')}", type(setting.metadata["default"])
        bare: dict[str, Any] = {"nargs": "?", "const": True} if kind is bool else {}
        choices = setting.metadata.get("choices")  # Config checks them, in any letter case
        group.add_argument(
            flag,
            type=partial(_parse, kind),
            metavar=f"{{{','.join(choices)}}}" if choices else None,
            help=setting.metadata["help"],
            **bare,
        )
    parser.parse_known_args = partial(_parse_and_enable, parser)  # type: ignore[method-assign]
    return parser


def _parse(kind: type, text: str) -> Any:
    try:
        return parse_setting("it", text, kind)
    except NimbleError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_and_enable(
    parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None
) -> tuple[Any, list[str]]:
    from nimble_moe.megatron import enable  # that module imports this one

    # Older releases default to allgather. We stand in for alltoall, unless the user says otherwise.
    namespace = namespace or argparse.Namespace()
    vars(namespace).setdefault("moe_token_dispatcher_type", None)
    usual = parser.get_default("moe_token_dispatcher_type")
    options, rest = type(parser).parse_known_args(parser, args, namespace)
    default = "alltoall" if options.moe_dispatcher else usual
    options.moe_token_dispatcher_type = options.moe_token_dispatcher_type or default

    given = {setting.name: getattr(options, f"nimble_{setting.name}") for setting in fields(Config)}
    given = {name: value for name, value in given.items() if value is not None}
    if not options.moe_dispatcher:
        if given:
            parser.error("--nimble-* options do nothing on their own. Add --moe-dispatcher nimble.")
        return options, rest
    try:
        check_dispatcher_type(options.moe_token_dispatcher_type)
        enable(Config(**given))
    except NimbleError as error:
        parser.exit(2, f"nimble-moe: {error}\n")
    if getattr(options, "num_experts", 1) is None and os.environ.get("RANK", "0") == "0":
        log.warning("nimble-moe: --num-experts is not set, so there may be nothing to dispatch.")
    return options, rest
