"""A one-dimensional DeviceMesh in place of a process group."""

import copy
import gc
import pickle
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import nimble_moe
from nimble_moe import Config, Dispatcher, NimbleError, StaticDispatcher
from tests.support.ranks import assert_same_bits, run_ranks, topology_file

IDS = torch.tensor([[0, 3], [1, 2], [2, 0]])


def check_round_trip(dispatcher):
    """Each token goes to two experts that return it unchanged, so the combine doubles it."""
    tokens = torch.randn(3, 5)
    routed = dispatcher.dispatch(tokens, IDS, IDS.float())
    assert torch.equal(dispatcher.combine(routed.tokens, routed), 2 * tokens)


def check_dispatchers(mesh, config):
    dispatcher = Dispatcher(4, mesh["ep"], config)
    gc.collect()  # the slice of the mesh is gone
    assert dispatcher._context is Dispatcher(4, mesh.get_group("ep"), config)._context
    for each in dispatcher, copy.deepcopy(dispatcher), pickle.loads(pickle.dumps(dispatcher)):
        check_round_trip(each)
    check_round_trip(Dispatcher(4, init_device_mesh("cpu", (4,)), config))
    shape = {"max_tokens": 3, "top_k": 2, "hidden": 5, "dtype": torch.float32, "capacity": 12}
    static = StaticDispatcher(4, **shape, group=mesh["ep"], config=replace(config, nvlink="window"))
    for each in static, copy.deepcopy(static), pickle.loads(pickle.dumps(static)):
        check_round_trip(each)


def check_drop_in(mesh):
    def send(tensor):
        output = torch.empty_like(tensor)
        nimble_moe.all_to_all_single(output, tensor, group=mesh)
        return output

    tensor, want = torch.randn(4, 3), torch.empty(4, 3)
    dist.all_to_all_single(want, tensor, group=mesh.get_group())
    assert_same_bits(send(tensor), want)
    assert_same_bits(torch.compile(send, backend="eager", fullgraph=True)(tensor), want)
    assert_same_bits(nimble_moe.all_to_all(tensor, group=mesh), want)


def check_refusals(mesh):
    calls = (
        lambda group: Dispatcher(4, group),
        lambda group: nimble_moe.all_to_all(torch.ones(4), group=group),
        lambda group: nimble_moe.all_to_all_single(torch.ones(4), torch.ones(4), group=group),
    )
    unnamed, pair = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [0, 1])
    destroyed = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))["ep"]
    dist.barrier()
    dist.destroy_process_group(destroyed.get_group())
    for call in calls:
        with pytest.raises(NimbleError, match=r"2 dimensions, \('dp', 'ep'\).*mesh\[\"ep\"\]"):
            call(mesh)
        with pytest.raises(NimbleError, match=r"2 dimensions, \(2, 2\).*get_group\(1\)"):
            call(unnamed)
        with pytest.raises(NimbleError, match="destroyed"):
            call(destroyed)
        if dist.get_rank() > 1:
            with pytest.raises(NimbleError, match="is not in this mesh"):
                call(pair)


def meshes(path):
    torch.manual_seed(dist.get_rank())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    check_dispatchers(mesh, Config(topology=path))
    check_drop_in(mesh["ep"])
    check_refusals(mesh)


def test_a_mesh_works_wherever_a_group_does(tmp_path):
    run_ranks(4, meshes, topology_file(2, 2, folder=tmp_path))
