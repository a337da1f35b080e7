"""Run a script of Megatron-LM's on CPUs: `pretrain_on_cpu.py CHECKOUT [-m MODULE | SCRIPT] ...`."""

import runpy
import sys
from types import SimpleNamespace

import torch

from megatron_on_cpu import pretend_cpu_is_cuda


def do_nothing(*args, **kwargs):
    pass


def pretend_for_training():
    """Add the CPU stand-ins that megatron.training needs, beyond megatron.core."""
    from megatron.core.datasets import utils
    from megatron.training import initialize, training

    def is_called_by_initialize():
        return sys._getframe(1).f_globals["__name__"] == initialize.__name__

    def type_name(tensor, *args, stock=torch.Tensor.type, **kwargs):  # clipping asserts on it
        found = stock(tensor, *args, **kwargs)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    torch.Tensor.type = type_name
    torch.cuda.is_available = torch.cuda.device_count = is_called_by_initialize
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=9)
    torch.cuda.set_device = utils.compile_helpers = initialize._compile_dependencies = do_nothing
    training.set_jit_fusion_options = training.report_memory = do_nothing
    initialize.inprocess_restart.maybe_force_nccl_backend_init = do_nothing


if __name__ == "__main__":
    _, checkout, *sys.argv = sys.argv
    sys.path[:0] = [checkout] * 2  # `run` takes the first place for its script's folder
    pretend_cpu_is_cuda()
    pretend_for_training()
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
