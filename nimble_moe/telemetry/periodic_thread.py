"""Background work beside the training thread.

Such work must never issue a collective, which could start in a different order on another rank and
deadlock. If it raises, its thread logs a warning and ends, and training goes on.
"""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable

log = logging.getLogger("nimble_moe")
_running: set["PeriodicThread"] = set()
os.register_at_fork(after_in_child=_running.clear)  # a forked child has none of the threads


class PeriodicThread:
    """Starts a daemon thread that calls a method at intervals.

    The thread ends when the method returns False or raises, or when the method's object is freed.

    Args:
        name: The thread is called "nimble-moe <name>".
        method: A bound method that returns whether to go on. It is held weakly.
        seconds: The pause before each call.
    """

    def __init__(self, name: str, method: Callable[[], bool], seconds: float) -> None:
        self._method = weakref.WeakMethod(method)
        self._seconds = seconds
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"nimble-moe {name}", daemon=True)
        _running.add(self)
        self._thread.start()

    def _run(self) -> None:
        try:
            while not self._stopped.wait(self._seconds) and self._call_method():
                pass
        except Exception as error:
            log.warning("%s has stopped (%r). Training goes on.", self._thread.name, error)
        _running.discard(self)

    def _call_method(self) -> bool:
        """This is apart from `_run` so that no strong reference is held during the pause."""
        method = self._method()
        return method is not None and method()


@atexit.register
def _stop_all() -> None:
    """A thread that returns from torch while Python shuts down would abort the process."""
    threads = list(_running)
    for thread in threads:
        thread._stopped.set()
    for thread in threads:
        thread._thread.join(1)
