"""The training text of the examples, which needs no download. Each byte is one token."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

LENGTH = 64  # tokens in a sequence


def python_reference() -> bytes:
    """Return the language reference that comes with Python."""
    return "\n".join(topics.values()).encode()


def add_text_option(parser: argparse.ArgumentParser) -> None:
    """Add --text, whose parsed value is the content of the file."""
    help = "a file to train on; by default, the language reference that comes with Python"
    parser.add_argument("--text", type=_read_text, default=python_reference(), help=help)


def _read_text(path: str) -> bytes:
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path} cannot be read: {error.strerror}.") from None
    if len(text) <= LENGTH:
        raise argparse.ArgumentTypeError(f"it is too short. Give more than {LENGTH} bytes.")
    return text
