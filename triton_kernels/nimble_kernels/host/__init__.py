"""The kernels for CPU tensors, compiled by numba. They take the same arguments as Triton's.

They exist for the testbed, where many ranks share a few cores. A torch reference makes dozens of
calls for each launch, which would take longer there than the transfers, whereas a GPU's kernels
take next to no time. Rare cases, such as fp8 or a wrong tag, fall back to the references.

Each module mirrors the Triton module of the same name, which documents the arguments:

counts           count_routes and pack_counts
lending          mark_tokens and reassign_choices
scatter_rows     copies each item to its slots
reduce_rows      sums each item's slots
fill_slots       fills the slots in a forward dispatch
routing_weights  moves the routing weights
tags             writes and checks the rows' tags
windows          finds an item's row, which may lie in a local peer's window
copy_segments    copies byte ranges
arrays           views tensors as NumPy arrays, and copies between arrays
jit              the decorator that compiles a function with numba
"""
