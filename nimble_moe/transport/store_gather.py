"""Hear from every rank of the job through its store, with a deadline.

A collective cannot do that: a rank without nimble-moe would meet it with another collective, and a
pipeline stage without experts belongs to none of our groups.
"""

import hashlib
import json
import time
from collections import Counter
from typing import Any

import torch.distributed as dist

from nimble_moe.telemetry.publisher import job_store

_POLL_SECONDS = 0.05
_held: Counter[str] = Counter()


class StoreGather:
    """One question to all ranks. Building it gives this rank's answer, and does not wait."""

    def __init__(self, subject: str, answer: Any) -> None:
        _held[subject] += 1
        self._store = job_store(f"{subject}/{_held[subject]}")
        # Most ranks answer alike, so each text is kept once and the list of ranks stays short.
        text = json.dumps(answer)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        self._store.set(digest, text)
        self._store.append("ranks", f"{dist.get_rank()} {digest}\n")  # type: ignore[attr-defined]
        self._store.add("count", 1)

    def answers(self, seconds: float) -> dict[int, Any]:
        """Each rank's answer, once all are in. After `seconds`, those that are."""
        deadline = time.monotonic() + seconds
        while self._store.add("count", 0) < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        lines = [line.split() for line in self._store.get("ranks").decode().splitlines()]
        texts = {digest: json.loads(self._store.get(digest)) for digest in {d for _, d in lines}}
        return dict(sorted((int(rank), texts[digest]) for rank, digest in lines))
