"""The model of CUDA itself: each kind of fault in a few lines, and the same lines put right."""

from contextlib import suppress

import torch
import torch.distributed as dist
from torch.utils import dlpack

from tests.cuda import cuda_model
from tests.cuda.cuda_model import Fault
from tests.support.ranks import run_ranks

EXAMPLES = {}


def example(fault):
    """The function has that fault unless it is called with `right`."""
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
def read_after_write(right):
    data = ones()
    with torch.cuda.stream(side := side_stream()):
        data.add_(1)
    if right:
        join(side)
    data.sum()
    join(side)


@example(Fault.RACE)
def write_after_read(right):
    data = ones()
    with torch.cuda.stream(side := side_stream()):
        data[:2].sum()
    data[2 if right else 1 :].zero_()
    join(side)


@example(Fault.RACE)
def memory_that_its_last_owner_may_still_use(right):
    side = side_stream()
    ones()
    data = torch.empty(4, device="cuda")
    with torch.cuda.stream(side := side_stream() if right else side):
        data.zero_()
    join(side)


@example(Fault.RACE)
def backward_on_the_stream_of_its_forward(right):
    first, second, calls = ones().requires_grad_(), ones().requires_grad_(), ones()

    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, data: data.clone())
        backward = staticmethod(lambda ctx, grad: grad * calls.add_(1))

    with torch.cuda.stream(side := side_stream()):
        aside = first * 2 if right else Counted.apply(first)
    join(side)
    (aside * Counted.apply(second) * first).sum().backward()
    assert (first.grad + second.grad).cpu().all()


@example(Fault.FREED_IN_USE)
def freed_on_another_stream(right):
    data = ones()
    with torch.cuda.stream(side := side_stream()):
        data.sum()
    if right:
        data.record_stream(side)


@example(Fault.FREED_IN_USE)
def storage_resized_to_nothing(right):
    data = ones()
    with torch.cuda.stream(side := side_stream()):
        data.sum()
    if right:
        join(side)
    data.untyped_storage().resize_(0)
    join(side)


@example(Fault.FREED_IN_USE)
def sent_as_a_tensor_that_the_allocator_does_not_know(right):
    group, data = dist.group.WORLD, ones()
    message = data if right else dlpack.from_dlpack(dlpack.to_dlpack(data))
    group._start_coalescing(data.device)
    (group.recv if dist.get_rank() else group.send)([message], 1 - dist.get_rank(), 0)
    group._end_coalescing(data.device)


@example(Fault.EARLY_READ)
def pinned_memory(right):
    host = torch.empty(4, pin_memory=True).copy_(ones(), non_blocking=True)
    if right:
        torch.cuda.current_stream().record_event().synchronize()
    assert host.numpy().sum() == 4


@example(Fault.RACE)
def pinned_memory_changed_during_its_upload(right):
    host = torch.ones(4).pin_memory()
    host.to("cuda", non_blocking=True)
    if right:
        torch.cuda.synchronize()
    host.zero_()


@example(Fault.EARLY_READ)
def time_between_events(right):
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    ended.record()
    (ended if right else began).synchronize()
    assert ended.query() == right and began.elapsed_time(ended) > 0


@example(Fault.HOST_SYNC)
def one_host_sync_too_many(right):
    data = ones()
    with cuda_model.host_syncs(allowed=6 if right else 5):
        data.sum().item(), data.tolist(), data.nonzero(), data[data > 0]
        torch.ones(4).cuda(), torch.ones(4).to("cuda", non_blocking=True)
        data[data.long()], data.repeat_interleave(data.long(), output_size=4)  # these do not wait


@example(Fault.HOST_SYNC)
def polling_an_event(right):
    event = torch.cuda.current_stream().record_event()
    with cuda_model.host_syncs(allowed=0):
        while not event.query() and not right:
            pass


@example(Fault.WRONG_DEVICE)
def host_tensor_in_a_kernel(right):
    ones() + torch.ones(() if right else 4)


@example(Fault.CAPTURE)
def host_sync_in_a_graph(right):
    with cuda_model.graph_capture():
        ones().sum() if right else ones().cpu()


@example(Fault.RACE)
def output_of_an_asynchronous_collective(right):
    output = ones()
    work = dist.all_to_all_single(output, ones() * dist.get_rank(), async_op=True)
    if right:
        work.wait()
    assert output.tolist() == [0, 0, 1, 1]
    work.wait()


@example(Fault.COLLECTIVE_ORDER)
def two_collectives(right):
    calls = [lambda: dist.all_reduce(ones()), lambda: dist.all_to_all_single(ones(), ones())]
    for call in calls if right or dist.get_rank() else calls[::-1]:
        call()


@example(Fault.COLLECTIVE_ORDER)
def two_groups(right):
    groups = [dist.group.WORLD, dist.new_group()]
    for group in groups if right or dist.get_rank() else groups[::-1]:
        dist.all_reduce(ones(), group=group)


@example(Fault.COLLECTIVE_ORDER)
def two_sizes(right):
    for count in (2, 4) if right or dist.get_rank() else (4, 2):
        dist.all_to_all_single(ones(count), ones(count))


def faults_of_each_example():
    cuda_model.install()
    found = {}
    for function in EXAMPLES:
        for right in (False, True):
            with cuda_model.collect_faults() as faults, suppress(dist.DistBackendError):
                function(right)
            found[function.__name__, right] = {kind for kind, _ in faults}
    return found


def test_it_finds_each_fault_and_passes_its_remedy():
    assert set(EXAMPLES.values()) == set(Fault)
    expected = {
        (function.__name__, right): set() if right else {fault}
        for function, fault in EXAMPLES.items()
        for right in (False, True)
    }
    for found in run_ranks(2, faults_of_each_example, timeout=100):
        assert found == expected
