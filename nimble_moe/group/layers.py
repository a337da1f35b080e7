"""What metrics and recordings need to know about a layer, to count each of its calls once."""

from itertools import count

import torch

_layer_numbers = count()


def next_layer_name() -> str:
    """Return a name for a layer that was given none: "layer0", "layer1" and so on."""
    return f"layer{next(_layer_numbers)}"


def is_recomputing() -> bool:
    """Return whether activation checkpointing is repeating a forward pass.

    Both the reentrant and the non-reentrant style do that inside a backward pass.
    """
    return torch._C._current_graph_task_id() != -1


def is_checkpointing() -> bool:
    """Return whether a non-reentrant checkpoint is dropping the tensors that autograd saves.

    Before release 2.8 torch cannot tell, and the result is False.
    """
    top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
    pack_hook, _ = top_hooks(False) or (None, None)
    return getattr(pack_hook, "__module__", "") == "torch.utils.checkpoint"
