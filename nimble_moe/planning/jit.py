"""Decorators that compile the host's planning code with numba, and cache it on disk.

Every rank must compute the same plan. So compiled code keeps to + - * / on float64 without
fast-math, whose results IEEE 754 fixes on any CPU.
"""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

log = logging.getLogger("nimble_moe")
_IMPORT_OF_OURS = re.compile(rb"^from (nimble_(?:moe|kernels)\.\S+) import", re.MULTILINE)
_INNER_OPTIONS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


def compiled(function: Function) -> Function:
    """Compile a function that Python calls, or that allocates arrays, at its first call."""
    # numba notices edits to the function's own file only. The name is part of its cache's key.
    function.__qualname__ += f"-{_fingerprint(function.__module__)[:8]}"
    with suppress(RuntimeError):  # no folder can hold the cache, so each process compiles
        return numba.njit(cache=True, error_model="numpy")(function)
    return numba.njit(error_model="numpy")(function)


def inner(function: Function) -> Function:
    """Compile a function that only compiled code calls, and that allocates nothing.

    It skips numba's reference counting, which would otherwise dominate short loops.
    """
    return numba.njit(error_model="numpy", **_INNER_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """Like `inner`, for a function so small that passing its arrays costs more than its work."""
    return numba.njit(error_model="numpy", forceinline=True, **_INNER_OPTIONS)(function)


@cache
def _fingerprint(module_name: str) -> str:
    """A digest of a module's source, and in turn of each module of ours that it imports from.

    It reads only files, so it is the same with or without Triton.
    """
    source = Path(str(sys.modules[module_name].__file__)).read_bytes()
    digest = hashlib.sha256(source)
    for imported in _IMPORT_OF_OURS.findall(source):
        if not hasattr(sys.modules[imported.decode()], "__path__"):  # a package only re-exports
            digest.update(_fingerprint(imported.decode()).encode())
    return digest.hexdigest()


def showing_progress(subject: str) -> AbstractContextManager:
    """Log a line for each function that numba has to compile inside the context.

    Nothing is logged for functions that are in the cache, or on ranks other than the job's first.

    Args:
        subject: what is being compiled, such as "the planner".

    Returns:
        A context manager.
    """
    return event.install_listener("numba:compile", _CompileProgress(subject))


class _CompileProgress(event.Listener):
    def __init__(self, subject: str) -> None:
        self._subject, self._depth = subject, 0

    def on_start(self, started: event.Event) -> None:
        self._depth += 1
        if self._depth == 1 and os.environ.get("RANK", "0") == "0":
            function = started.data["dispatcher"].py_func
            log.warning(
                "nimble-moe: compiling %s, once for this installation: %s.%s",
                self._subject,
                function.__module__.removeprefix("nimble_moe."),
                function.__name__,
            )

    def on_end(self, ended: event.Event) -> None:
        self._depth -= 1
