"""What `async_op=True` returns where torch's own Work will not do."""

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
    """For work on our stream. Like NCCL's, its wait() holds up the stream, not the host."""

    def __init__(self, event: CommEvent, output: Tensor) -> None:
        super().__init__()
        self._event, self._output = event, output

    def wait(self, timeout: object = None) -> bool:
        self._event.wait()
        return True

    def is_completed(self) -> bool:
        return self._event.has_landed()

    def result(self) -> list[Tensor]:
        return [self._output]

    def get_future(self) -> torch.futures.Future:
        devices: list | None = [self._output.device] if self._output.is_cuda else None
        future: torch.futures.Future = torch.futures.Future(devices=devices)
        with self._event.resume():  # a CUDA future follows the stream on which it is set
            future.set_result(self.result())
        return future


class HostWork(dist.Work):
    """For CPU tensors: gloo's sends and receives tell nobody of their end until they are awaited.

    So a thread runs `finish`, which may wait and copy. It must issue nothing.
    """

    def __init__(self, finish: Callable[[], object], output: Tensor) -> None:
        super().__init__()
        self._future: torch.futures.Future = torch.futures.Future()
        self._thread = threading.Thread(target=self._run, args=(finish, output), name="nimble-moe")
        self._thread.start()

    def _run(self, finish: Callable[[], object], output: Tensor) -> None:
        try:
            finish()
        except Exception as error:
            self._future.set_exception(error)
        else:
            self._future.set_result([output])

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._thread.join(timeout.total_seconds() if timeout else None)
        if not self._future.done():
            raise RuntimeError(f"The all-to-all did not finish within {timeout}.")
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def result(self) -> list[Tensor]:
        return self._future.wait()

    def get_future(self) -> torch.futures.Future:
        return self._future


def completes_within(work: dist.Work, seconds: float) -> bool:
    """Polls, since a Work's own timeout would abort the whole group."""
    deadline = time.monotonic() + seconds
    while not work.is_completed():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
