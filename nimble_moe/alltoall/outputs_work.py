"""The Work that the list form of the all-to-all returns."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor


class OutputsWork(dist.Work):
    """Waits for another Work, but has its own list of tensors as its result.

    Args:
        work: Ends when the outputs have been written.
        outputs: The caller's tensors.
    """

    def __init__(self, work: dist.Work, outputs: list[Tensor]) -> None:
        super().__init__()
        self._work = work
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait as the other Work does: the current stream on a GPU, and otherwise the host."""
        return self._work.wait(timeout) if timeout else self._work.wait()

    def is_completed(self) -> bool:
        """Return whether the outputs have been written."""
        return self._work.is_completed()

    def result(self) -> list[Tensor]:
        """Wait, and return the outputs."""
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future:
        """Return a future of the outputs."""
        return self._work.get_future().then(self._outputs_or_error)

    def _outputs_or_error(self, finished: torch.futures.Future) -> list[Tensor]:
        finished.wait()
        return self._outputs
