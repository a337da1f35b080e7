"""Runs test ranks in Triton's interpreter, without the work of it that has no effect."""

import dataclasses

from tests.support.ranks import run_ranks


def run_interpreted(size, function, *args, **options):
    """Like `run_ranks`, with Triton's kernels on CPU tensors."""
    env = {"TRITON_INTERPRET": "1"}
    return run_ranks(size, _main, function, *args, env=env, fresh=True, **options)


def _main(function, *args):
    from triton.runtime import interpreter

    # It would work out an overflow check for each integer operation, which only debug mode reads.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It would patch all of triton.language again at each call of a helper. The launch has done
    # that already for our own helpers, but not for Triton's, which use triton.language.core.
    call = interpreter.InterpretedFunction.__call__

    def call_helper(helper, *args, **kwargs):
        if helper.fn.__module__.startswith("nimble_kernels"):
            return helper.rewrite()(*args, **kwargs)
        return call(helper, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_helper
    return function(*args)
