"""The kernels for CPU tensors, compiled by numba. They take the same arguments as Triton's.

The torch references make dozens of calls a launch. On the testbed, where many ranks share a few
cores, that took longer than the links did, and a GPU's kernels take next to no time.
"""
