"""Access to the job's key-value store, through which ranks communicate without a collective."""

import os

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def job_store(subject: str) -> dist.Store:
    """Return a namespace in the default process group's store.

    The store outlives a restart by torchelastic, so each attempt gets separate keys.

    Args:
        subject: The name of the namespace.

    Returns:
        A store whose keys are shared by all ranks that pass the same `subject`.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"nimble-moe/{attempt}/{subject}", c10d._get_default_store())
