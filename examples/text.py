"""Real text that needs no download. Tokens are bytes."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

LENGTH = 64


def python_reference() -> bytes:
    return "\n".join(topics.values()).encode()


def add_text_option(parser: argparse.ArgumentParser) -> None:
    help = "a file to train on; by default, the language reference that comes with Python"
    parser.add_argument("--text", type=_read, default=python_reference(), help=help)


def _read(path: str) -> bytes:
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path} cannot be read: {error.strerror}.") from None
    if len(text) <= LENGTH:
        raise argparse.ArgumentTypeError(f"it is too short. Give more than {LENGTH} bytes.")
    return text
