"""Training under "nimble", against stock DeepSpeed."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist

from nimble_moe.group.registry import transport_for
from tests.deepspeed import deepspeed_cases as cases
from tests.deepspeed.deepspeed_cases import (
    Classic,
    build,
    expert_parallel,
    hugging_face,
    metric,
    settings,
    train,
)
from tests.support.ranks import assert_same_bits, run_ranks


@pytest.mark.parametrize("kind", [cases.classic, cases.autoep])
def test_both_modes_equal_stock_over_relays(kind):
    assert all(run_ranks(4, kind))


@pytest.mark.parametrize("sharded", [False, True])
def test_tensor_parallelism(sharded):
    run_ranks(4, cases.tensor_parallel, sharded)


def test_the_pipeline_engine():
    run_ranks(4, cases.pipeline)


def test_autotp_folding_takes_exact_mode_and_says_so(capfd):
    run_ranks(4, cases.folded)
    assert capfd.readouterr().out.count("exact mode (not dedup: AutoTP folding") == 1


def reference_output(layer, tokens, choices):
    """A classic layer's output from the gate's choices, with all ranks' experts on this one."""
    local = [each.state_dict() for each in layer.experts.deepspeed_experts]
    states = [None] * layer.ep_size
    dist.all_gather_object(states, local, group=layer.ep_group)
    expert, output = layer.experts.deepspeed_experts[0], torch.zeros_like(tokens)
    for e, state in enumerate(itertools.chain(*states)):
        weight = (choices[5] * (choices[3] == e)).sum(0)[:, None]
        output = output + weight * torch.func.functional_call(expert, state, tokens)
    return output


def unequal_tokens():
    cases.start()
    for mode, k, drop in itertools.product(("exact", "dedup"), (1, 2, 3), (True, False)):
        engine = build(partial(Classic, ep_size=2, k=k, drop_tokens=drop), settings({"mode": mode}))
        layer, seen = engine.module[1].moe.deepspeed_moe, []
        layer.gate.register_forward_hook(lambda _, given, result, seen=seen: seen.append(result))
        counts = [pair[dist.get_rank()] for pair in ((8, 16), (0, 4), (3, 0), (0, 0))]
        for count in counts:
            tokens, grad = torch.randn(2, count, cases.HIDDEN) + dist.get_rank()
            outputs = (
                layer(tokens.requires_grad_(), None),
                reference_output(layer, tokens, seen[-1]),
            )
            torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
            grads = (torch.autograd.grad(each, tokens, grad, True) for each in outputs)
            torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
            assert layer.l_aux.isfinite()
        assert all(each.isfinite().all() for each in train(engine, counts))

    results = []
    for key in (None, {"mode": "exact"}, True):
        engine = build(hugging_face, settings(key, **expert_parallel(autoep_size=2)))
        results.append(train(engine, [(8, 16)[dist.get_rank()]]))
        tokens = torch.ones(1, 4 * dist.get_rank(), cases.HIDDEN, requires_grad=True)
        output = engine.module.model.layers[0].mlp(tokens)
        results[-1] += [output, *torch.autograd.grad(output.sum(), tokens)]
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    torch.testing.assert_close(results[2], results[0], rtol=1e-4, atol=1e-4)


def test_ranks_with_unequal_token_counts_train():
    run_ranks(2, unequal_tokens)


def rows_on_the_wire():
    cases.start()
    for mode in ("exact", "dedup"):
        config = settings({"mode": mode})
        layer = build(lambda: Classic(ep_size=2, k=4), config).module[1].moe.deepspeed_moe
        seen = []
        layer.gate.register_forward_hook(lambda _, given, result, seen=seen: seen.append(result[3]))
        before = metric("bytes_sent")
        layer(torch.randn(64, cases.HIDDEN) + 1, None)
        away = seen[0] // 4 == 1 - dist.get_rank()
        assert (seen[0] == -1).any()
        rows = transport_for(None).gather((away if mode == "exact" else away.any(0)).sum()[None])
        assert metric("bytes_sent") - before == rows.sum() * cases.HIDDEN * 4  # there and back


def test_padding_never_travels_nor_do_duplicates_in_dedup_mode():
    run_ranks(2, rows_on_the_wire)


def two_engines(folder):
    cases.start()
    kinds = ((Classic, {}), (hugging_face, expert_parallel()))
    for (make, more), (saver, loader) in itertools.product(kinds, [(True, None), (False, True)]):
        first, second = (build(make, settings(key, 1, **more)) for key in (saver, loader))
        for engine, key in ((first, saver), (second, loader)):
            before = metric("exchanges")
            train(engine, [16] * (1 + (engine is first)))
            assert (metric("exchanges") > before) == bool(key)
        first.save_checkpoint(folder, tag := f"{make.__name__}-{saver}")
        second.load_checkpoint(folder, tag)
        for got, want in zip(cases.weights(second), cases.weights(first), strict=True):
            assert_same_bits(got, want)
        resumed = []
        for engine in (first, second):
            torch.manual_seed(1)
            resumed.append(train(engine, [16]))
        torch.testing.assert_close(*resumed, rtol=1e-4, atol=1e-4)


def test_only_the_engine_with_the_key_changes_and_checkpoints_go_both_ways(tmp_path):
    run_ranks(4, two_engines, str(tmp_path))
