"""Everything that communicates with other ranks, or that orders work on CUDA streams.

The modules, in reading order:

collectives       Transport: issues the gather and the uneven all-to-all on one process group
point_to_point    an all-to-all made of sends and receives, which skips peers that have no rows
groups            holds a process group weakly, and finds it behind a wrapper or from a pickle
watchdog          logs what a stalled rank is waiting for, and which ranks are missing
call_order        a checksum that detects ranks that issue exchanges in different orders
streams           the CUDA stream that communication runs on, and the events that guard tensors
works             the Work objects that `async_op=True` returns
windows           Window: a buffer that the GPUs of one node map from each other, and its fences
symmetric_memory  the memory of windows on GPUs
shared_files      the memory of windows on CPUs
local_peers       how the ranks of one node coordinate while they set up their windows
store_gather      gathers a value from every rank of the job through its store, with a deadline
custom_ops        makes an exchange one opaque operation to torch.compile and to checkpointing
tensor_forms      resolves or refuses tensors whose memory does not simply hold their values
"""
