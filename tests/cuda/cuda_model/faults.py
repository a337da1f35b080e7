"""What the model has found. Faults are listed and not raised, since many arise in destructors."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path

import torch

_NOT_THE_CALLER = str(Path(__file__).parent), str(Path(torch.__file__).parent), contextlib.__file__


class Fault(Enum):
    """The kinds of mistake that the model detects."""

    RACE = "race"
    FREED_IN_USE = "freed in use"
    EARLY_READ = "read before the device has finished"
    HOST_SYNC = "host sync"
    COLLECTIVE_ORDER = "collectives in different orders"
    WRONG_DEVICE = "host tensor in a device operation"
    CAPTURE = "not allowed during graph capture"


_found: list[tuple[Fault, str]] = []


def report(fault: Fault, detail: str) -> None:
    """Record a fault, for the enclosing `collect_faults`."""
    _found.append((fault, detail))


def caller() -> str:
    """The innermost line that is neither torch's nor the model's, as "folder/file.py:12"."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


@contextlib.contextmanager
def collect_faults() -> Iterator[list[tuple[Fault, str]]]:
    """Yield a list. On exit it is filled with the distinct faults since the last such exit."""
    faults: list[tuple[Fault, str]] = []
    try:
        yield faults
    finally:
        gc.collect()
        faults += dict.fromkeys(_found)
        _found.clear()


@contextlib.contextmanager
def no_faults(name: str) -> Iterator[None]:
    """Fail if the block has any fault, even if it raises: the fault is then the likely cause."""
    try:
        with collect_faults() as faults:
            yield
    finally:
        assert not faults, "\n".join(f"{name}: {kind.value}: {text}" for kind, text in faults[:8])
