"""Imported once by the server from which test ranks fork."""

from contextlib import suppress

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401  (optimizers and checkpointing import it, slowly)

with suppress(ImportError):  # `make test-oldest` has no frameworks
    import deepspeed  # noqa: F401
    import megatron.core.models.gpt  # noqa: F401
    import transformers.models.mixtral.modeling_mixtral
    import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401

from nimble_kernels.warm import warm_host_kernels
from nimble_moe.dispatch.warm import warm_up

warm_up()
warm_host_kernels()
