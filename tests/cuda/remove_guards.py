"""Remove each of the product's waits and lifetime guards in turn, and see that a test fails.

    PYTHONPATH=examples python -m tests.cuda.remove_guards [dispatch/ telemetry/timestamps.py ...]

It takes minutes, so CI does not run it. No file changes: each rank swaps the code of one function.
"""

import ast
import importlib
import inspect
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import nimble_moe
from tests.alltoall import test_tensor_forms
from tests.cuda import dispatcher_cases as cuda_dispatcher_cases
from tests.cuda import drop_in_cases as cuda_drop_in_cases
from tests.cuda import megatron_cases as cuda_megatron_cases
from tests.cuda.dispatcher_cases import RANKS
from tests.cuda.test_cuda_branches import under_the_model
from tests.dispatch import test_windows
from tests.support.ranks import run_ranks
from tests.transport import test_host_work

PACKAGE = Path(nimble_moe.__file__).parent
SEARCHED = "telemetry", "transport", "group", "alltoall", "dispatch", "megatron"
WAITS = {"wait", "wait_event", "wait_stream", "wait_current_stream", "_release"}
SLEEPS = "telemetry/periodic_thread.py", "telemetry/publisher.py"  # their waits only pass time
QUERIES = {"has_passed", "has_finished", "query"}
# Guards that are not a call by one of those names: the file, its text, and the text without it.
LISTED = (
    ("transport/streams.py", "self._held += crossing", "pass"),
    ("transport/streams.py", "current == self._caller", "True"),
    ("telemetry/timestamps.py", "self.event.record(torch.cuda.current_stream(device))", "pass"),
    ("telemetry/timestamps.py", "pin_memory=tensor.is_cuda", "pin_memory=False"),
    ("dispatch/handle.py", "event.resume()", "torch.no_grad()"),
    ("dispatch/handle.py", "else (scales,)", "else ()"),
    ("dispatch/context.py", "(make_slot_inputs, count_tensors,", "(make_slot_inputs, (),"),
    ("megatron/dedup.py", "tokens = tokens.clone()", "pass"),
    ("megatron/dedup.py", "rows = rows.clone()", "pass"),
    ("nimble_kernels/tables.py", "host.pin_memory()", "host"),
    ("nimble_kernels/tables.py", "host.copy_(tensor)", "host.copy_(tensor, non_blocking=True)"),
)


DISPATCHER = RANKS, partial(under_the_model, cuda_dispatcher_cases.CASES)
DROP_IN = RANKS, partial(under_the_model, cuda_drop_in_cases.CASES)
MEGATRON = cuda_megatron_cases.RANKS, cuda_megatron_cases.run_cases
GLOO = 2, test_tensor_forms.late_peer
HOST_WORK = 1, test_host_work.test_its_result_waits_and_its_wait_raises_what_went_wrong
LIST_WORK = 1, test_host_work.test_the_list_forms_work_waits_and_raises_too
WINDOWS = 4, partial(test_windows.on_many_shapes, (4, 3), (2, 2))
# The tests that can reach a file's guards, with the likeliest first. The first match counts.
TESTS = {
    "dispatch/": [DISPATCHER],
    "group/steering": [DISPATCHER],
    "group/probes": [DISPATCHER],
    "telemetry/recorder": [DISPATCHER],
    "transport/works": [HOST_WORK, DROP_IN],
    "alltoall/outputs_work": [LIST_WORK, DROP_IN],
    "transport/shared_files": [WINDOWS],
    "megatron/": [MEGATRON],
    "": [DROP_IN, GLOO, DISPATCHER],
}


class Guard(NamedTuple):
    file: str
    line: int
    text: str
    source: str  # of the whole file without it, with every line where it was


def module_of(file):
    name = file.removesuffix(".py").replace("/", ".")
    return importlib.import_module(name if name.startswith("nimble_") else f"nimble_moe.{name}")


def source_of(file):
    return Path(module_of(file).__file__).read_text()


def removals(call):
    """For a call that is a guard: each part of it that is one, and what stands for it."""
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    owner, arguments = ast.unparse(getattr(call.func, "value", call.func)), call.args
    if name in WAITS and "timedelta" not in ast.unparse(call):  # that one is meant to time out
        yield call, f"[{', '.join(map(ast.unparse, arguments))}]"
    elif name in QUERIES:
        yield call, "True"
    elif name == "without_record_stream":
        yield call, ast.unparse(arguments[0])
    elif name == "issue" and owner.endswith("event"):  # each tensor that it holds
        yield from ((each, "*()") for each in arguments)


def without(file, source, start, end, replacement):
    old = source[start:end]
    if lines := old.count("\n"):
        replacement = "(" + replacement + "\n" * lines + ")"
    line, text = source.count("\n", 0, start) + 1, " ".join(old.split())
    return Guard(file, line, text, source[:start] + replacement + source[end:])


def find_guards():
    for folder in SEARCHED:
        for path in sorted((PACKAGE / folder).glob("*.py")):
            file, source = f"{folder}/{path.name}", path.read_text()
            if file in SLEEPS:
                continue
            starts = [0, 0, *(i + 1 for i, letter in enumerate(source) if letter == "\n")]
            for call in (node for node in ast.walk(ast.parse(source)) if type(node) is ast.Call):
                for node, replacement in removals(call):
                    start = starts[node.lineno] + node.col_offset
                    end = starts[node.end_lineno] + node.end_col_offset
                    yield without(file, source, start, end, replacement)
    for file, old, new in LISTED:
        source = source_of(file)
        if source.count(old) != 1:
            sys.exit(f"{file} has {old!r} {source.count(old)} times. Update LISTED.")
        yield without(file, source, source.index(old), source.index(old) + len(old), new)


def codes_in(code):
    yield (code.co_name, code.co_firstlineno), code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from codes_in(each)


def functions_in(module):
    """Its own functions and its classes' methods, without their decorators."""
    for value in vars(module).values():
        for member in vars(value).values() if isinstance(value, type) else [value]:
            function = inspect.unwrap(getattr(member, "_init_fn", member))  # of a custom op
            code = getattr(function, "__code__", None)
            if isinstance(code, CodeType) and code.co_filename == module.__file__:
                yield function


def new_codes(guard):
    """Each function that differs without the guard, and its code then."""
    module, changed = module_of(guard.file), []
    old, new = (
        dict(codes_in(compile(text, module.__file__, "exec")))
        for text in (source_of(guard.file), guard.source)
    )
    for function in functions_in(module):
        key = function.__code__.co_name, function.__code__.co_firstlineno
        if new[key] != old[key]:
            changed.append((function, new[key]))
    return changed


def run_without(guard, test):
    """On a rank. Functions are changed in place, since other modules have imported them by name."""
    for function, code in new_codes(guard):
        function.__code__ = code
    test()


def first_failure(guard):
    tests = next(tests for start, tests in TESTS.items() if guard.file.startswith(start))
    for ranks, test in tests:
        try:
            with redirect_stdout(None):
                run_ranks(ranks, run_without, guard, test, timeout=60)
        except AssertionError as error:
            return str(error).strip().splitlines()[-1]
    return None


def main(*parts):
    guards = sorted(guard for guard in find_guards() if guard.file.startswith(parts or ""))
    for guard in guards:  # here, so that a fault of this script is not taken for a failed test
        assert new_codes(guard), f"no function holds {guard.file}:{guard.line}"
    for ranks, test in (
        DISPATCHER,
        DROP_IN,
        MEGATRON,
        GLOO,
        HOST_WORK,
        LIST_WORK,
        WINDOWS,
    ):  # with all guards
        with redirect_stdout(None):
            run_ranks(ranks, test)
    caught = 0
    for guard in guards:
        failure = first_failure(guard)
        caught += failure is not None
        print(
            f"{guard.file}:{guard.line}  {guard.text}\n    {failure or 'NO TEST FAILS'}", flush=True
        )
    print(f"{caught} of {len(guards)} guards fail a test when they are removed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
