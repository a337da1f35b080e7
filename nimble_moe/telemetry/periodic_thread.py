"""Work beside the training thread. It never issues a collective, and never stops training."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable

log = logging.getLogger("nimble_moe")
_running: set["PeriodicThread"] = set()
os.register_at_fork(after_in_child=_running.clear)  # threads do not fork


class PeriodicThread:
    """Calls a method now and then, until it returns False, fails, or its object is gone."""

    def __init__(self, name: str, method: Callable[[], bool], seconds: float) -> None:
        self._method, self._seconds = weakref.WeakMethod(method), seconds
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"nimble-moe {name}", daemon=True)
        _running.add(self)
        self._thread.start()

    def _run(self) -> None:
        try:
            while not self._stopped.wait(self._seconds) and self._tick():
                pass
        except Exception as error:
            log.warning("%s has stopped (%r). Training goes on.", self._thread.name, error)
        _running.discard(self)

    def _tick(self) -> bool:
        method = self._method()
        return method is not None and method()


@atexit.register
def _stop_all() -> None:
    """A thread that returns from torch while Python shuts down would abort the process."""
    tickers = list(_running)
    for ticker in tickers:
        ticker._stopped.set()
    for ticker in tickers:
        ticker._thread.join(1)
