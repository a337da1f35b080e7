"""nimble-moe's Triton kernels, which count, copy and sum the rows of a dispatch.

Each kernel's file has three parts, in this order: the Triton kernel, its launcher and a torch
reference. A launcher and its reference take the same arguments and give the same bits. Kernels
specialise on dtype, hidden size and top-k alone. Sizes that change from step to step are plain
arguments, so nothing is recompiled during training. Offsets into data are 64-bit.

Shapes use these letters: T tokens on this rank, K choices for each token (top-k), H hidden size,
E experts in the group, and R rows that this rank's experts receive.

The modules, in reading order:

row_map          what an item, a slot and a segment are, with an example; the format of a row
count_routes     kernel: counts a rank's tokens by expert, GPU and node
pack_counts      kernel: writes those counts as the records of the count gather
scatter_rows     kernel: copies each row to its destinations (dispatch, and combine's backward)
reduce_rows      kernel: sums the copies of each row (combine, and dispatch's backward)
fill_slots       part of scatter_rows: works out each row's destinations in a forward dispatch
fp8              part of scatter_rows: quantises rows for the wire and restores them
routing_weights  part of both row kernels: carries the routing weights inside the rows
tags             part of both row kernels: turns rows of the wrong pass into NaN
windows          part of both row kernels: reads and writes rows in a local peer's memory
weight_grads     kernel: the backward pass of multiplying rows by their routing weights
mark_tokens      kernel: writes a bitmap of each expert's tokens, if experts may be lent
reassign_choices kernel: sends some of a lent expert's tokens to its borrowers
copy_segments    kernel: copies byte ranges for the drop-in all-to-all
backend          chooses between the Triton kernels, the numba ones and the references
warmup           compiles the kernels before the first exchange
host/            the same operations for CPU tensors, compiled by numba
tables           builds small index tables and moves them between host and device
views            views of tensors as bytes or integers
device_helpers   small Triton functions that several kernels call
compiler         imports Triton, or a stand-in if it is not installed
"""

from nimble_kernels.backend import HOST, TORCH, TRITON, Kernels, choose_kernels

__all__ = ["HOST", "TORCH", "TRITON", "Kernels", "choose_kernels"]
