"""Linux namespaces with no name and no file. They vanish with the last process that holds them."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
_NOSUID_NODEV_NOEXEC = 2 | 4 | 8
_SET_PARENT_DEATH_SIGNAL = 1


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")


def isolate() -> None:
    """Take a private network, as the same user. The next child is process 1 of its own world.

    The caller must have one thread, as a process has after fork.
    """
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _NEW_USERS | _NEW_NETWORK | _NEW_PIDS | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def mount_proc() -> None:
    """Make /proc agree with the new process numbers."""
    _call("mount", b"proc", b"/proc", b"proc", ctypes.c_ulong(_NOSUID_NODEV_NOEXEC), None)


def die_with_parent() -> None:
    _call("prctl", _SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))


def _current_network() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def inside(network: int) -> Iterator[None]:
    """Sockets that are opened and processes that are started in here belong to `network`."""
    home = _current_network()
    _call("setns", network, _NEW_NETWORK)
    try:
        yield
    finally:
        _call("setns", home, _NEW_NETWORK)
        os.close(home)


def new_network() -> int:
    """A file descriptor for an empty network namespace."""
    home = _current_network()
    with inside(home):
        _call("unshare", _NEW_NETWORK)
        network = _current_network()
    os.close(home)
    return network
