"""Warns where `enable` does not reach a model.

Such a model may never run the code that hook.py patches. So this module looks for it at three other
times: in `enable`, after `from_pretrained`, and at the exit.
"""

import atexit
import gc
import logging
import os
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch.distributed as dist
from transformers import PreTrainedModel
from transformers.distributed.expert_parallel import AllToAllEP

from nimble_moe.patching import patch_attribute

log = logging.getLogger("nimble_moe")

_LOADED_EARLIER = "a model that was loaded before it. Call it before from_pretrained."
_NOT_SPREAD = (
    "a model whose experts transformers has not spread over ranks. Pass distributed_config="
    "DistributedConfig(fsdp_size=N, ep_size=N) to from_pretrained, with N above 1. Under "
    'DeepSpeed, put "nimble": true into its config instead.'
)
_NO_ALL_TO_ALL = (
    'a model whose tokens do not travel by all-to-all. Set ep_implementation to "auto" or '
    '"all_to_all", keep the "ep_dispatch_experts" rule in ep_plan, and do not use deepgemm_megamoe.'
)


class EffectCheck(ExitStack):
    """A context, from `enable` to `disable`, in which rank 0 gives each warning once.

    Attributes:
        num_layers: The experts modules that nimble-moe has been attached to. hook.py counts them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.num_layers = 0
        self._warnings: set[str] = set()
        # Read now, since the process group is gone by the exit.
        self._rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))

    def __enter__(self) -> "EffectCheck":
        # The stock exchanges are held only by closures, so there is no list of them to look in.
        if any(type(each) is AllToAllEP for each in gc.get_objects()):
            self._warn_once(_LOADED_EARLIER)
        stock_load = vars(PreTrainedModel)["from_pretrained"].__func__

        @wraps(stock_load)
        def load(*args: Any, **kwargs: Any) -> Any:
            num_layers_before = self.num_layers
            loaded = stock_load(*args, **kwargs)
            model = loaded[0] if isinstance(loaded, tuple) else loaded
            if model.ep_plan and self.num_layers == num_layers_before:
                is_sharded = model.is_distributed_loading_by_transformers
                is_spread = is_sharded and model.config.distributed_config.ep_size > 1
                self._warn_once(_NO_ALL_TO_ALL if is_spread else _NOT_SPREAD)
            return loaded

        self.enter_context(patch_attribute(PreTrainedModel, "from_pretrained", classmethod(load)))
        atexit.register(self._check_at_exit)
        self.callback(atexit.unregister, self._check_at_exit)
        return self

    def _check_at_exit(self) -> None:
        if not (self.num_layers or self._warnings):
            self._warn_once(_NOT_SPREAD)

    def _warn_once(self, model_and_advice: str) -> None:
        if self._rank == 0 and model_and_advice not in self._warnings:
            log.warning("nimble-moe: huggingface.enable() has no effect on %s", model_and_advice)
        self._warnings.add(model_and_advice)
