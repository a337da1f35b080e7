"""Imported once by the server from which test ranks fork."""

import gc
from contextlib import suppress

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401  (optimizers and checkpointing import it, slowly)

with suppress(ImportError):  # `make test-oldest` has no frameworks
    import deepspeed  # noqa: F401
    import transformers.models.mixtral.modeling_mixtral
    import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401
with suppress(ImportError):  # and `make test-newest-megatron` has only this one
    import megatron.core.models.gpt  # noqa: F401

from nimble_kernels.warmup import warm_host_kernels
from nimble_moe.dispatch.warmup import warm_up
from nimble_moe.planning import token_planner

warm_up()
warm_host_kernels()

# The tests' links are so slow that the cost model would cut every dispatch into 32 chunks. Tests
# that want many fix their number, or the memory.
token_planner._CHUNKS = 1, 2, 3
gc.freeze()  # or each rank's first full collection would copy all of these pages
