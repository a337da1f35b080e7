"""Gathers a value from every rank of the job through the job's store, with a deadline.

A collective cannot do this. A rank that runs without nimble-moe would pair it with some other
collective, and a pipeline stage without experts belongs to no expert-parallel group.
"""

import hashlib
import json
import time
from collections import Counter
from typing import Any

import torch.distributed as dist

from nimble_moe.telemetry.job_store import job_store

_POLL_SECONDS = 0.05
_num_gathers: Counter[str] = Counter()  # so far, for each subject


class StoreGather:
    """One gather through the store. The constructor publishes this rank's answer without waiting.

    Args:
        subject: Names the gather. The n-th gathers of all ranks on one subject belong together.
        answer: This rank's value, which JSON must be able to encode.
    """

    def __init__(self, subject: str, answer: Any) -> None:
        _num_gathers[subject] += 1
        self._store = job_store(f"{subject}/{_num_gathers[subject]}")
        # Most ranks give the same answer. So each distinct answer is stored once, under its digest,
        # and the list of ranks holds only digests.
        text = json.dumps(answer)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        self._store.set(digest, text)
        self._store.append("ranks", f"{dist.get_rank()} {digest}\n")  # type: ignore[attr-defined]
        self._store.add("count", 1)

    def answers(self, seconds: float) -> dict[int, Any]:
        """Wait until every rank of the job has answered, or until the deadline.

        Args:
            seconds: The longest time to wait.

        Returns:
            The answers by global rank, in order. A rank that did not answer in time is missing.
        """
        deadline = time.monotonic() + seconds
        while self._store.add("count", 0) < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        lines = [line.split() for line in self._store.get("ranks").decode().splitlines()]
        digests = {digest for _, digest in lines}
        values = {digest: json.loads(self._store.get(digest)) for digest in digests}
        return dict(sorted((int(rank), values[digest]) for rank, digest in lines))
