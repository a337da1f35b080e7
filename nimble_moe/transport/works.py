"""The Work objects that `async_op=True` returns when an exchange is more than one torch call."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.transport.streams import CommEvent

_POLL_SECONDS = 20e-6


class CommWork(dist.Work):
    """The Work of an exchange that was issued on the communication stream.

    Args:
        event: The event under which the exchange was issued.
        output: The tensor that the exchange writes.
    """

    def __init__(self, event: CommEvent, output: Tensor) -> None:
        super().__init__()
        self._event = event
        self._output = output

    def wait(self, timeout: object = None) -> bool:
        """Make the current stream wait, as NCCL's Work does. The host does not wait or time out."""
        self._event.wait()
        return True

    def is_completed(self) -> bool:
        """Return whether the device has finished the exchange."""
        return self._event.has_finished()

    def result(self) -> list[Tensor]:
        """Return the output in a list, without waiting."""
        return [self._output]

    def get_future(self) -> torch.futures.Future:
        """Return a future of `result()`. Waiting for it makes the current stream wait."""
        devices: list | None = [self._output.device] if self._output.is_cuda else None
        future: torch.futures.Future = torch.futures.Future(devices=devices)
        with self._event.resume():  # a CUDA future follows the stream on which it is set
            future.set_result(self.result())
        return future


class HostWork(dist.Work):
    """The Work of an exchange of CPU tensors, which a background thread waits for.

    The thread is needed because gloo's sends and receives report their end only to a blocking wait.

    Args:
        finish: Runs on the thread. It may wait and copy, but must not issue any communication.
        output: The tensor that the exchange writes.
    """

    def __init__(self, finish: Callable[[], object], output: Tensor) -> None:
        super().__init__()
        self._future: torch.futures.Future = torch.futures.Future()
        self._thread = threading.Thread(target=self._run, args=(finish, output), name="nimble-moe")
        self._thread.start()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until the exchange has finished, and raise its error if it failed.

        Args:
            timeout: How long to wait. None or zero means no limit.

        Returns:
            True, as torch's Work does.

        Raises:
            RuntimeError: The timeout passed first.
        """
        self._thread.join(timeout.total_seconds() if timeout else None)
        if not self._future.done():
            raise RuntimeError(f"The all-to-all did not finish within {timeout}.")
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        """Return whether the exchange has finished or failed."""
        return self._future.done()

    def result(self) -> list[Tensor]:
        """Block until the exchange has finished, and return the output in a list."""
        return self._future.wait()

    def get_future(self) -> torch.futures.Future:
        """Return a future of `result()`."""
        return self._future

    def _run(self, finish: Callable[[], object], output: Tensor) -> None:
        """Call `finish` on the background thread, and pass its outcome to the future."""
        try:
            finish()
        except Exception as error:
            self._future.set_exception(error)
        else:
            self._future.set_result([output])


def completes_within(work: dist.Work, seconds: float) -> bool:
    """Poll a work for a limited time. A timeout in `work.wait` would abort the whole group.

    Args:
        work: The work to poll.
        seconds: How long to keep polling.

    Returns:
        Whether the work completed in that time.
    """
    deadline = time.monotonic() + seconds
    while not work.is_completed():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
