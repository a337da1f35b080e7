"""An offline W&B run, read back from disk."""

import json
import os
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 1 << 15, struct.Struct("<4xHB")  # a LevelDB log


def offline(folder):
    """The variables that keep W&B offline and inside `folder`."""
    places = ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")
    quiet = {"MODE": "offline", "SILENT": "true", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    return {f"WANDB_{k}": v for k, v in (dict.fromkeys(places, os.fspath(folder)) | quiet).items()}


def read_run(folder):
    """Return the logged rows and the alerts of the one run in a folder."""
    (path,) = Path(folder).glob("**/offline-run-*/*.wandb")
    data, records, pieces = path.read_bytes(), [], []
    for start in range(0, len(data), _BLOCK):
        block = data[start + 7 * (start == 0) : start + _BLOCK]
        while len(block) >= _HEADER.size:
            length, place = _HEADER.unpack_from(block)
            piece, block = block[_HEADER.size :][:length], block[_HEADER.size + length :]
            pieces = [piece] if place in (1, 2) else [*pieces, piece]
            records += [Record.FromString(b"".join(pieces))] if place in (1, 4) else []
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    return rows, [each.alert for each in records if each.HasField("alert")]


def dashboard_keys():
    """Return every metric key that a panel of the dashboard uses."""
    from nimble_moe.wandb.dashboard import build_workspace

    panels = [panel for section in build_workspace("a", "b").sections for panel in section.panels]
    return {key for panel in panels for key in getattr(panel, "media_keys", None) or panel.y}
