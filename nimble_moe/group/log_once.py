"""Log lines that a job should see only once, however many groups and layers it has.

Ranks settle who logs through the job's store. A collective would hang on a pipeline stage that has
no MoE layer.
"""

import logging
from collections.abc import Callable
from multiprocessing.util import Finalize

from nimble_moe.telemetry.job_store import job_store

log = logging.getLogger("nimble_moe")


def is_first_in_job(subject: str) -> bool:
    """Claim a subject for this rank. This is not collective.

    Args:
        subject: Any text that identifies what is about to be logged.

    Returns:
        True for the first call with that subject in the whole job, and False for all others.
    """
    return job_store("first").add(subject, 1) == 1


class LogOnce:
    """Logs one group's warnings, each at most once in the whole job.

    Args:
        is_logging_rank: Whether this rank logs the warnings that all ranks of the group give.
    """

    def __init__(self, is_logging_rank: bool) -> None:
        self._is_logging_rank = is_logging_rank
        self._claimed: set[str] = set()  # subjects for which the store was already asked

    def warn_once(self, message: str, about: str = "") -> None:
        """Warn of something that all ranks of the group know. Only the logging rank acts.

        Args:
            message: The warning.
            about: Warnings with the same subject count as one. The default is the message itself.
        """
        if self._is_logging_rank:
            self.warn_from_any_rank(message, about or message)

    def warn_from_any_rank(self, message: str, about: str) -> None:
        """Do as `warn_once`, for something that only some ranks may know."""
        if about not in self._claimed:
            self._claimed.add(about)
            if is_first_in_job(about):
                log.warning("nimble-moe: %s", message)

    def defer(self, describe: Callable[[], str], about: str) -> Callable[[], object] | None:
        """Claim a line now, to be logged later: on request, or else when the process exits.

        By then the job's store and the other ranks may be gone, so only the claim uses the store.

        Args:
            describe: Returns the line. It is kept until then, so it must hold no process group.
            about: Lines with the same subject count as one.

        Returns:
            A function that logs the line, at most once. It is None if another rank or another
            group has the line.
        """
        if not (self._is_logging_rank and is_first_in_job(about)):
            return None
        # Unlike atexit, this also runs in a rank that multiprocessing forked, and never in a data
        # loader that the rank forks.
        return Finalize(None, lambda: log.warning("nimble-moe: %s", describe()), exitpriority=0)

    def warn_no_gain(self, kind: str, reason: str) -> None:
        """Warn that the group's "dispatches" or "all-to-alls" will be no quicker than stock."""
        self.warn_once(
            f"no gain is expected for this group's {kind}: {reason}. They take one hop, but "
            "nimble-moe does more work on the host, so they can be slower than the stock path. "
            "Switch nimble-moe off, or set NIMBLE_MEASURE=1 to time both.",
            about=f"no gain for {kind}",
        )
