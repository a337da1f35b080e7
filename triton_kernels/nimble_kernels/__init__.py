"""nimble-moe's Triton kernels. Each file holds one kernel, its launcher and a torch reference.

A launcher and its reference take the same arguments and give the same bits. Kernels specialise on
dtype, hidden size and top-k alone: sizes that change from step to step are plain arguments, and
offsets into data are 64-bit. `host` has the same kernels for CPU tensors.
"""

from nimble_kernels.backend import HOST, TORCH, TRITON, Kernels, choose_kernels

__all__ = ["HOST", "TORCH", "TRITON", "Kernels", "choose_kernels"]
