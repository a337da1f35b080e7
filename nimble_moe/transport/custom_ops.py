"""To PyTorch, an exchange is one opaque operation.

What an exchange does inside depends on routes, probes and clocks, so it differs between a forward
pass and its recompute. Selective checkpointing matches the two op by op, and would hand back the
wrong tensors. So a dispatch mode sees one op of `torch.ops.nimble_moe` for each exchange and
nothing of its insides, and Dynamo breaks its graph there.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from itertools import count
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
State = TypeVar("State")
Body = Callable[[], tuple[Sequence[Tensor], State]]

_library = torch.library.Library("nimble_moe", "DEF")
_bodies: dict[int, Body] = {}
_calls = count()


def _run_body(inputs: list[Tensor], call: int) -> list[Tensor]:
    """The body's state rides on one more output, so a checkpoint that saves the op keeps both."""
    outputs, state = _bodies[call]()
    carrier = torch.empty(1, dtype=torch.uint8, device="cpu")
    carrier.untyped_storage().nimble_state = state  # type: ignore[attr-defined]
    return [*outputs, carrier]


for _name in ("dispatch", "combine", "all_to_all"):
    _library.define(f"{_name}(Tensor[] inputs, int call) -> Tensor[]")
    _library.impl(_name, _run_body, "CompositeExplicitAutograd")


def run_as_op(
    name: str, inputs: Sequence[Any], body: Body[State]
) -> tuple[Sequence[Tensor], State]:
    """Run `body` as `torch.ops.nimble_moe.<name>`. Call it inside an autograd function.

    Args:
        name: "dispatch", "combine" or "all_to_all".
        inputs: what the body reads. A checkpoint's policy is shown the tensors among them.
        body: returns new tensors, and any object that later passes need.

    Returns:
        What the body returned now or, if a checkpoint saved the op, in the first forward pass.
    """
    if not torch._C._len_torch_dispatch_stack():  # nobody is looking, so spare the dispatcher
        return body()
    _bodies[call := next(_calls)] = body
    try:
        op = getattr(torch.ops.nimble_moe, name).default
        *outputs, carrier = op([each for each in inputs if isinstance(each, Tensor)], call)
    finally:
        del _bodies[call]
    return outputs, carrier.untyped_storage().nimble_state


def hidden_from_modes() -> AbstractContextManager:
    """For bookkeeping that has no result to save, and that a recompute may do differently."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def graph_break(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without the seconds that importing Dynamo takes."""
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call
