"""Log lines that a job should see once, however many groups and layers it has."""

import logging

from nimble_moe.telemetry.publisher import job_store

log = logging.getLogger("nimble_moe")


def is_first(subject: str) -> bool:
    """True once in a job. It is no collective, since some pipeline stages have no MoE layer."""
    return job_store("first").add(subject, 1) == 1


class LogOnce:
    """Those of one group. All of its ranks may warn, and the one that `is_logging_rank` is heard."""

    def __init__(self, is_logging_rank: bool) -> None:
        self._speaks, self._warned = is_logging_rank, set[str]()

    def warn_once(self, message: str, about: str = "") -> None:
        """One line in the whole job, for each subject."""
        if self._speaks:
            self.warn_from_any_rank(message, about or message)

    def warn_from_any_rank(self, message: str, about: str) -> None:
        """The same, for what only some ranks know."""
        if about not in self._warned:
            self._warned.add(about)
            if is_first(about):
                log.warning("nimble-moe: %s", message)

    def cannot_gain(self, calls: str, because: str) -> None:
        self.warn_once(
            f"no gain is expected for this group's {calls}: {because}. They take one hop, at about "
            "the cost of the stock path.",
            about=f"no gain for {calls}",
        )
