"""Tests of the CUDA model itself: a small example of each kind of fault, and its fix."""

from contextlib import suppress

import torch
import torch.distributed as dist
from torch.utils import dlpack

from tests.cuda import cuda_model
from tests.cuda.cuda_model import Fault
from tests.support.ranks import run_ranks

EXAMPLES = {}


def example(fault):
    """Register an example that has this fault unless it is called with `fixed=True`."""
    return lambda function: EXAMPLES.update({function: fault})


def ones(count=4):
    return torch.ones(count, device="cuda")


def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def join(stream):
    torch.cuda.current_stream().wait_stream(stream)


@example(Fault.RACE)
def read_after_write(fixed):
    data = ones()
    with torch.cuda.stream(side := side_stream()):
        data.add_(1)
    if fixed:
        join(side)
    data.sum()
    join(side)


@example(Fault.RACE)
def write_after_read(fixed):
    data = ones()
    with torch.cuda.stream(side := side_stream()):
        data[:2].sum()
    data[2 if fixed else 1 :].zero_()
    join(side)


@example(Fault.RACE)
def memory_that_its_last_owner_may_still_use(fixed):
    side = side_stream()
    ones()
    data = torch.empty(4, device="cuda")
    with torch.cuda.stream(side := side_stream() if fixed else side):
        data.zero_()
    join(side)


@example(Fault.RACE)
def backward_on_the_stream_of_its_forward(fixed):
    first, second, calls = ones().requires_grad_(), ones().requires_grad_(), ones()

    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, data: data.clone())
        backward = staticmethod(lambda ctx, grad: grad * calls.add_(1))

    with torch.cuda.stream(side := side_stream()):
        aside = first * 2 if fixed else Counted.apply(first)
    join(side)
    (aside * Counted.apply(second) * first).sum().backward()
    assert (first.grad + second.grad).cpu().all()


@example(Fault.FREED_IN_USE)
def freed_on_another_stream(fixed):
    data = ones()
    with torch.cuda.stream(side := side_stream()):
        data.sum()
    if fixed:
        data.record_stream(side)


@example(Fault.FREED_IN_USE)
def storage_resized_to_nothing(fixed):
    data = ones()
    with torch.cuda.stream(side := side_stream()):
        data.sum()
    if fixed:
        join(side)
    data.untyped_storage().resize_(0)
    join(side)


@example(Fault.FREED_IN_USE)
def sent_as_a_tensor_that_the_allocator_does_not_know(fixed):
    group, data = dist.group.WORLD, ones()
    message = data if fixed else dlpack.from_dlpack(dlpack.to_dlpack(data))
    group._start_coalescing(data.device)
    (group.recv if dist.get_rank() else group.send)([message], 1 - dist.get_rank(), 0)
    group._end_coalescing(data.device)


@example(Fault.EARLY_READ)
def pinned_memory(fixed):
    host = torch.empty(4, pin_memory=True).copy_(ones(), non_blocking=True)
    if fixed:
        torch.cuda.current_stream().record_event().synchronize()
    assert host.numpy().sum() == 4


@example(Fault.RACE)
def pinned_memory_changed_during_its_upload(fixed):
    host = torch.ones(4).pin_memory()
    host.to("cuda", non_blocking=True)
    if fixed:
        torch.cuda.synchronize()
    host.zero_()


@example(Fault.EARLY_READ)
def time_between_events(fixed):
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    ended.record()
    (ended if fixed else began).synchronize()
    assert ended.query() == fixed and began.elapsed_time(ended) > 0


@example(Fault.HOST_SYNC)
def one_host_sync_too_many(fixed):
    data = ones()
    with cuda_model.host_syncs(allowed=6 if fixed else 5):
        data.sum().item(), data.tolist(), data.nonzero(), data[data > 0]
        torch.ones(4).cuda(), torch.ones(4).to("cuda", non_blocking=True)
        data[data.long()], data.repeat_interleave(data.long(), output_size=4)  # these do not wait


@example(Fault.HOST_SYNC)
def polling_an_event(fixed):
    event = torch.cuda.current_stream().record_event()
    with cuda_model.host_syncs(allowed=0):
        while not event.query() and not fixed:
            pass


@example(Fault.WRONG_DEVICE)
def host_tensor_in_a_kernel(fixed):
    ones() + torch.ones(() if fixed else 4)


@example(Fault.CAPTURE)
def host_sync_in_a_graph(fixed):
    with cuda_model.graph_capture():
        ones().sum() if fixed else ones().cpu()


@example(Fault.RACE)
def output_of_an_asynchronous_collective(fixed):
    output = ones()
    work = dist.all_to_all_single(output, ones() * dist.get_rank(), async_op=True)
    if fixed:
        work.wait()
    assert output.tolist() == [0, 0, 1, 1]
    work.wait()


@example(Fault.COLLECTIVE_ORDER)
def two_collectives(fixed):
    calls = [lambda: dist.all_reduce(ones()), lambda: dist.all_to_all_single(ones(), ones())]
    for call in calls if fixed or dist.get_rank() else calls[::-1]:
        call()


@example(Fault.COLLECTIVE_ORDER)
def two_groups(fixed):
    groups = [dist.group.WORLD, dist.new_group()]
    for group in groups if fixed or dist.get_rank() else groups[::-1]:
        dist.all_reduce(ones(), group=group)


@example(Fault.COLLECTIVE_ORDER)
def two_sizes(fixed):
    for count in (2, 4) if fixed or dist.get_rank() else (4, 2):
        dist.all_to_all_single(ones(count), ones(count))


def faults_of_each_example():
    cuda_model.install()
    found = {}
    for function in EXAMPLES:
        for fixed in (False, True):
            with cuda_model.collect_faults() as faults, suppress(dist.DistBackendError):
                function(fixed)
            found[function.__name__, fixed] = {kind for kind, _ in faults}
    return found


def test_the_model_finds_each_fault_and_accepts_its_fix():
    assert set(EXAMPLES.values()) == set(Fault)
    expected = {
        (function.__name__, fixed): set() if fixed else {fault}
        for function, fault in EXAMPLES.items()
        for fixed in (False, True)
    }
    for found in run_ranks(2, faults_of_each_example, timeout=100):
        assert found == expected
