"""Makes each exchange one opaque operation to PyTorch.

The ops inside an exchange depend on routes, probes and clocks, so they differ between a forward
pass and its recomputation. Selective checkpointing matches the two passes op by op, and would hand
back the wrong tensors. So a `TorchDispatchMode` sees just one op of `torch.ops.nimble_moe` for each
exchange, and Dynamo breaks its graph there.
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
Body = Callable[[], tuple[Sequence[Tensor], State]]  # the work of one exchange; see `run_as_op`

_library = torch.library.Library("nimble_moe", "DEF")
# An op cannot take a Python function, so it takes the key under which its body is stored here.
_bodies: dict[int, Body] = {}
_call_numbers = count()


def make_carrier(value: object) -> Tensor:
    """Return a one-byte CPU tensor in which `value` can pass through an op."""
    carrier = torch.empty(1, dtype=torch.uint8, device="cpu")
    carrier.untyped_storage().nimble_state = value  # type: ignore[attr-defined]
    return carrier


def carried_by(carrier: Tensor) -> Any:
    """Return what `make_carrier` was given. A copy of the carrier raises AttributeError."""
    return carrier.untyped_storage().nimble_state  # type: ignore[attr-defined]


def _run_body(inputs: list[Tensor], call: int) -> list[Tensor]:
    """Implement all three ops by running the body that is stored under `call`.

    An op can return only tensors. So the body's state is attached to one extra output, and a
    checkpoint that saves the op's outputs keeps the state too.
    """
    outputs, state = _bodies[call]()
    return [*outputs, make_carrier(state)]


for _name in ("dispatch", "combine", "all_to_all"):
    _library.define(f"{_name}(Tensor[] inputs, int call) -> Tensor[]")
    _library.impl(_name, _run_body, "CompositeExplicitAutograd")


def run_as_op(
    name: str, inputs: Sequence[Any], body: Body[State]
) -> tuple[Sequence[Tensor], State]:
    """Run `body` as `torch.ops.nimble_moe.<name>`. Call it inside an autograd function.

    Args:
        name: "dispatch", "combine" or "all_to_all".
        inputs: The values that the body reads. A checkpoint's policy sees the tensors among them.
        body: Runs the exchange. It returns new tensors, and any state that later passes need.

    Returns:
        The body's tensors and state. If a checkpoint saved the op, the body does not run again, and
        these are its results from the first forward pass.
    """
    if not torch._C._len_torch_dispatch_stack():  # no mode is active, so save the op's overhead
        return body()
    call = next(_call_numbers)
    _bodies[call] = body
    try:
        op = getattr(torch.ops.nimble_moe, name).default
        *outputs, carrier = op([value for value in inputs if isinstance(value, Tensor)], call)
    finally:
        del _bodies[call]
    return outputs, carried_by(carrier)


def hidden_from_modes() -> AbstractContextManager:
    """Hide bookkeeping that has no result to save, and that a recomputation may do differently.

    Returns:
        A context in which no `TorchDispatchMode` sees the ops that run.
    """
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def graph_break(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Act like `torch.compiler.disable`, without the seconds that importing Dynamo takes.

    Args:
        function: The function that Dynamo must not trace.

    Returns:
        A wrapper that disables Dynamo only if something else has already imported it.
    """
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call
