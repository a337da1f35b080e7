"""Models that are copied or saved whole, and groups that are destroyed and created again."""

import copy
import io
import itertools
import tempfile
from functools import partial

import pytest
import torch
import torch.distributed as dist

import nimble_moe
import nimble_moe.megatron
from megatron_train import small_config
from nimble_moe import Config, Dispatcher, NimbleError
from tests.deepspeed import deepspeed_cases
from tests.megatron import megatron_cases
from tests.support.ranks import assert_same_bits, run_ranks, topology_file

IDS = torch.tensor([[0, 3], [1, 2], [2, 0]])


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def copy_sharing_groups(model):
    """Deep-copy a model but share its process groups, since torch cannot copy them."""
    return copy.deepcopy(model, {id(each): each for each in dist.distributed_c10d._world.pg_map})


def pickled_without_groups(model):
    """As users save a stock model: its groups are taken off, and put back after loading."""
    groups = [
        (name, key, value)
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, dist.ProcessGroup)
    ]
    copied = copy_sharing_groups(model)
    for module in copied.modules():  # DeepSpeed's and transformers' own hooks are closures
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for key in [key for key, hook in hooks.items() if "nimble" not in hook.__module__]:
                del hooks[key]
    for name, key, _ in groups:
        setattr(copied.get_submodule(name), key, None)
    copied = loaded(saved(copied))
    for name, key, value in groups:
        setattr(copied.get_submodule(name), key, value)
    return copied


@torch.no_grad()
def check_copies(model, call, *copiers):
    """Check that each copy keeps its outputs when the original model's weights change."""
    before, copies = call(model), [copier(model) for copier in copiers]
    for weight in model.parameters():
        weight.mul_(0.5)
    assert not torch.equal(call(model), before)
    for copied in copies:
        assert_same_bits(call(copied), before)
    return copies


def check_round_trip(dispatcher):
    """Each token goes to two experts that return it unchanged, so the combine doubles it."""
    tokens = torch.randn(3, 5)
    routed = dispatcher.dispatch(tokens, IDS, IDS)
    assert torch.equal(dispatcher.combine(routed.tokens, routed), 2 * tokens)


def save_dispatchers(path):
    config = Config(topology=path)
    dispatchers = [Dispatcher(4, group, config) for group in (None, dist.new_group())]
    for each in dispatchers:
        check_round_trip(each)
        check_round_trip(copy.deepcopy(each))
        check_round_trip(loaded(saved(each)) if dist.get_rank() == 0 else each)
    return saved(dispatchers)


def load_dispatchers(data):
    on_default, on_new = loaded(data)
    check_round_trip(on_default)
    with pytest.raises(NimbleError, match="saved with a group of ranks 0, 1"):
        check_round_trip(on_new)
    dist.new_group()
    check_round_trip(on_new)

    rank, folder = dist.get_rank(), tempfile.gettempdir()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/again", world_size=2, rank=rank)
    check_round_trip(on_default)


def test_a_dispatcher_is_copied_saved_and_loaded_in_another_job(tmp_path):
    data, _ = run_ranks(2, save_dispatchers, topology_file(2, 1, folder=tmp_path))
    run_ranks(2, load_dispatchers, data)


def deepspeed_models():
    deepspeed_cases.start()
    ids = torch.arange(12)[None] + dist.get_rank()
    kinds = (
        (partial(deepspeed_cases.Classic, ep_size=2, k=3), {}),
        (deepspeed_cases.hugging_face, deepspeed_cases.expert_parallel(autoep_size=2)),
    )
    keys = True, {"mode": "exact"}, {"observe": True}
    for (make, more), key in itertools.product(kinds, keys):
        model = deepspeed_cases.build(make, deepspeed_cases.settings(key, **more)).module.eval()
        copiers = copy_sharing_groups, pickled_without_groups
        check_copies(model, lambda each: each(input_ids=ids, labels=ids)["loss"], *copiers)


def test_a_copy_of_a_deepspeed_model_runs_its_own_weights():
    run_ranks(2, deepspeed_models)


def megatron_layers():
    settings, hidden = megatron_cases.start(ep=2), torch.randn(8, 1, 16)
    for options in ({"mode": "dedup"}, {"mode": "exact"}, {"observe": True}):
        nimble_moe.megatron.enable(Config(**options))
        layer = megatron_cases.build_layer(small_config(**settings)).eval()
        (copied,) = check_copies(layer, lambda each: each(hidden)[0], copy_sharing_groups)
        copied.set_layer_number(7)
        names = [each.token_dispatcher.layer_name() for each in (layer, copied)]
        assert names == ["layer1", "layer7"]


def test_a_copy_of_a_megatron_layer_runs_its_own_weights():
    run_ranks(2, megatron_layers)


class Reloadable(dist.ProcessGroup):
    """A wrapper like those of RL trainers, which free the inner group during rollouts."""

    def __init__(self, inner):
        super().__init__(inner.rank(), inner.size())
        self.inner = inner


def remade_groups(path):
    wrapper = Reloadable(dist.new_group())
    dispatcher = Dispatcher(4, wrapper, Config(topology=path))
    context = dispatcher._context
    for _ in range(3):
        check_round_trip(dispatcher)
        ranks = nimble_moe.all_to_all(torch.full((2,), dist.get_rank()), group=wrapper)
        assert ranks.tolist() == [0, 1]
        dist.barrier()
        dist.destroy_process_group(wrapper.inner)
        with pytest.raises(NimbleError, match="holds 0 live process groups"):
            check_round_trip(dispatcher)
        wrapper.inner = dist.new_group()
    assert dispatcher._context is context  # so its measured routes and slow links are kept


def test_a_wrapped_group_is_destroyed_and_remade_between_steps(tmp_path):
    run_ranks(2, remade_groups, topology_file(2, 1, folder=tmp_path))
