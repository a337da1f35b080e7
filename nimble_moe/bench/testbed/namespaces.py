"""Linux namespaces, through libc, since Python 3.11 has no `os.unshare` or `os.setns`.

The namespaces have no name and no file, so they vanish with the last process that holds them.
"""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# From <sched.h>, <sys/mount.h> and <sys/prctl.h>.
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWPID = 0x20000000
_CLONE_NEWNET = 0x40000000
_MS_NOSUID = 2
_MS_NODEV = 4
_MS_NOEXEC = 8
_PR_SET_PDEATHSIG = 1


def isolate() -> None:
    """Enter new user, network, PID and mount namespaces, as the same user.

    The caller's next child becomes process 1 of the PID namespace. The caller must have only one
    thread, as a process has after a fork.
    """
    user, group = os.geteuid(), os.getegid()
    _call_libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNET | _CLONE_NEWPID | _CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def mount_proc() -> None:
    """Mount a /proc that shows the process ids of the new PID namespace."""
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    _call_libc("mount", b"proc", b"/proc", b"proc", flags, None)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    _call_libc("prctl", _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


@contextmanager
def in_network(namespace: int) -> Iterator[None]:
    """Move this thread into the network namespace with that file descriptor, for one block.

    Sockets that are opened and processes that are started in the block stay in that namespace.
    """
    original = _open_current_network()
    _call_libc("setns", namespace, _CLONE_NEWNET)
    try:
        yield
    finally:
        _call_libc("setns", original, _CLONE_NEWNET)
        os.close(original)


def new_network() -> int:
    """Create an empty network namespace, without staying in it, and return its file descriptor."""
    original = _open_current_network()
    with in_network(original):
        _call_libc("unshare", _CLONE_NEWNET)
        namespace = _open_current_network()
    os.close(original)
    return namespace


def _open_current_network() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _call_libc(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        errno = ctypes.get_errno()
        raise OSError(errno, f"{function}: {os.strerror(errno)}")
