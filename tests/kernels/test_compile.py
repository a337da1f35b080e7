"""Compiles the Triton kernels for GPUs through their launchers, and inspects the machine code.

No GPU is needed: a stand-in for Triton's driver names the architecture, and nothing is run.
"""

import logging
import os
import re
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import triton
from triton.backends.compiler import GPUTarget

from nimble_kernels import TORCH, TRITON, Kernels, backend
from nimble_moe import Config, Dispatcher, all_to_all
from nimble_moe.dispatch.arguments import CallSignature
from nimble_moe.group import context
from nimble_moe.workloads.routing import granite
from tests.kernels import kernel_cases
from tests.support.commands import run
from tests.support.lending import FREE_WEIGHTS
from tests.support.oracle import make_batches, make_gains, run_layer
from tests.support.ranks import run_ranks, topology_file

CPU = torch.device("cpu")


def compile_only(architecture):
    """Make launches compile and not run. Returns a dict that gains each kernel compiled."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    compiled, launch = {}, triton.JITFunction.run

    def build(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = build
    return compiled


def warm(dispatcher, hidden, top_k, dtype=torch.bfloat16, windows=False):
    """Compile all that a layer of this shape needs, as its first dispatch would."""
    assert backend.try_triton(CPU, strict=True) is TRITON
    group = dispatcher._dispatch_context(dispatcher._context, torch.ones(1))
    group.planner.window_bytes |= windows
    group.compile_kernels(TRITON, CallSignature(hidden, top_k, dtype, torch.float32, True, True))


def compiled_for(architecture):
    """Return each kernel's name and PTX, for DeepSeek-V3's shapes."""
    compiled = compile_only(architecture)
    for fp8 in (False, True):
        warm(Dispatcher(256, config=Config(fp8=fp8)), hidden=7168, top_k=8, windows=True)
    ids = torch.zeros(1, 8, dtype=torch.int64)
    TRITON.mark_tokens(ids, 256, 1)
    TRITON.reassign_choices(ids, torch.zeros(1, 4, dtype=torch.int32), 4, 1)
    kernels = [kernel for kernel in compiled.values() if kernel.asm["cubin"]]
    assert not any(map(stack_bytes, kernels))
    # The window variants of the kernels must have as many 128-bit accesses as the plain ones.
    plain, windows = (
        [
            wide_accesses(each.asm["ptx"])
            for each in kernels
            if each.src.signature.get("pointers") == kind
        ]
        for kind in ("constexpr", "*i64")
    )
    assert windows == plain and len(windows) == 6
    return [(kernel.name.lstrip("_"), kernel.asm["ptx"]) for kernel in kernels]


def wide_accesses(ptx):
    """Count the 128-bit loads, and the 128-bit stores."""
    wide = r"\.global\S*\.(v4\.[bfu]32|v2\.[bfu]64)"
    return [len(re.findall(access + wide, ptx)) for access in ("ld", "st")]


def stack_bytes(kernel):
    """Return the size of a kernel's stack, which is 0 unless it spills registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = run(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_every_kernel_compiles_with_wide_access_and_no_spills_or_atomics(architecture):
    (kernels,) = run_ranks(1, compiled_for, architecture)
    assert {name for name, _ in kernels} == set(Kernels._fields)
    assert all(f".target sm_{architecture}" in ptx for _, ptx in kernels)
    assert not any(re.search(r"\b(atom|red)\.", ptx) for _, ptx in kernels)
    assert not any("fma." in ptx for name, ptx in kernels if name == "reduce_rows")
    wide = [(name, all(wide_accesses(ptx))) for name, ptx in kernels]
    assert ("copy_segments", True) in wide
    assert all(is_so for name, is_so in wide if name.endswith(("_rows", "_grads")))


def spills(top_k):
    compiled = compile_only(90)
    warm(Dispatcher(512, spare_experts=1), hidden=4096, top_k=top_k)
    return [(kernel.name.lstrip("_"), stack_bytes(kernel)) for kernel in compiled.values()]


def test_no_kernel_spills_at_top_22():
    assert set(run_ranks(1, spills, 22)[0]) == {(name, 0) for name in Kernels._fields}


def odd_shapes():
    compiled = compile_only(90)
    for dtype, hidden, top_k in ((torch.float64, 1, 1), (torch.float16, 1030, 3)):
        config = Config(fp8=dtype in kernel_cases.FP8_DTYPES)
        warm(Dispatcher(3, config=config), hidden, top_k, dtype)
    warm(Dispatcher(3, config=Config("exact")), 5, 2, torch.int8)
    return len(compiled)


def test_odd_shapes_compile():
    assert run_ranks(1, odd_shapes)[0] >= 16


def changing_sizes():
    """Each launch goes through Triton's cache, and then the reference does its work."""

    def both(launcher, reference):
        def call(*args, **keywords):
            first, result = launcher(*args, **keywords), reference(*args, **keywords)
            return both(first, result) if callable(result) else result

        return call

    compiled, rank = compile_only(90), dist.get_rank()
    context.choose_kernels = lambda *_: Kernels(*map(both, TRITON, TORCH))
    config = Config(topology=topology_file(2, 2), min_bytes=0, fp8=True, **FREE_WEIGHTS)
    dispatcher = Dispatcher(32, config=config, spare_experts=1)
    gains = make_gains(36, 64, torch.bfloat16)  # for the spare slots too
    for turn in range(4):  # the first rank fills the cache for the others
        if turn == rank:
            warm(dispatcher, hidden=64, top_k=8)
        dist.barrier()
    warmed = set(compiled)
    compiled.clear()
    for step, tokens in enumerate(([1] * 4, [0, 16, 17, 3], [0] * 4, [300, 64, 1, 128])):
        batch = make_batches(0, granite(step, tokens).expert_ids, 64, torch.bfloat16)[rank]
        run_layer(dispatcher, batch, gains, weighted=step % 2 == 0)
        traffic = np.outer(tokens, [0, 0, 0, 7])
        sent = torch.zeros(int(traffic[rank].sum()) + 1, step + 1, dtype=torch.uint8)[1:]
        all_to_all(sent, traffic[:, rank], traffic[rank], config=config)
    assert [compiled[key].name for key in compiled.keys() - warmed] == []
    return {kernel.name.lstrip("_") for kernel in compiled.values()}


def test_nothing_compiles_after_warming():
    assert run_ranks(4, changing_sizes)[0] == set(Kernels._fields)


def without_a_compiler():
    """Use Triton's real driver, which begins by building its launcher with the C compiler."""
    from triton.backends.nvidia.driver import CudaDriver

    CudaDriver.is_active = staticmethod(lambda: True)
    warnings = []
    logging.getLogger("nimble_moe").addFilter(lambda record: warnings.append(record.getMessage()))
    assert backend.try_triton(CPU, strict=False) is TORCH
    with pytest.raises(RuntimeError, match="Install a C compiler"):
        backend.try_triton(CPU, strict=True)
    return warnings


def test_without_a_c_compiler_it_warns_and_takes_torch(tmp_path):
    env = {"CC": str(tmp_path / "cc"), "TRITON_LIBCUDA_PATH": ".", "TRITON_HOME": str(tmp_path)}
    ((warning,),) = run_ranks(1, without_a_compiler, env=env)
    assert env["CC"] in warning and "torch path" in warning


def with_a_read_only_cache():
    compiled = compile_only(90)
    assert backend.try_triton(CPU, strict=True) is TRITON
    return len(compiled), os.listdir(os.environ["TRITON_CACHE_DIR"])


def test_a_read_only_cache_is_replaced_by_a_temporary_one():
    env = {"TRITON_CACHE_DIR": "/proc/self"}  # not even root can write there
    ((kernels, cached),) = run_ranks(1, with_a_read_only_cache, env=env)
    assert kernels == len(cached) > 0
