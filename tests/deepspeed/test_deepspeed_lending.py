"""Lending experts under AutoEP, against stock DeepSpeed."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from nimble_moe import NimbleError
from nimble_moe.planning.loans import LoanPlanner
from tests.deepspeed import deepspeed_cases as cases
from tests.deepspeed.deepspeed_cases import build, expert_parallel, hugging_face, settings, train
from tests.support.lending import FREE_WEIGHTS, one_batch_at_a_time
from tests.support.ranks import assert_same_bits, run_ranks

LENDING = {"spare_experts": 1} | FREE_WEIGHTS
# For each case: the arguments of `hugging_face`, of `expert_parallel` and of `settings`.
CASES = {
    "ZeRO 2, accumulation": ({}, {}, {"zero": 2, "gradient_accumulation_steps": 2}),
    "ZeRO 3, replicas": (
        {"kind": "qwen3_moe"},
        {"autoep_size": 2},
        {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}},
    ),
    "ZeRO 3, recompute": ({"recompute": False}, {}, {"zero": 3}),
    "idle experts, in a loop": ({"num_experts_per_tok": 1}, {"use_grouped_mm": False}, {}),
}


def bytes_lent():
    total = torch.tensor(cases.metric("bytes_lent"))
    dist.all_reduce(total)
    return total


def equals_stock():
    cases.start()
    one_batch_at_a_time()
    for name, (model, more, config) in CASES.items():
        config = config | expert_parallel(model.get("kind", "mixtral"), **more)
        make, before = partial(hugging_face, **model), bytes_lent()
        want, got = (train(build(make, settings(key, **config))) for key in (None, LENDING))
        assert bytes_lent() > before, name
        torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-5, msg=f"{name}: {{}}".format)
    with pytest.raises(NimbleError, match="only AutoEP's layers can lend"):
        build(cases.Classic, settings(LENDING))


def test_it_equals_stock_under_zero_recompute_and_accumulation():
    run_ranks(4, equals_stock)


def only_one_replica_lends():
    """ZeRO reduces gradients in the order in which they get ready, which loans must not change."""
    cases.start()
    stock_plan = LoanPlanner.plan

    def plan(planner, rows):
        return stock_plan(planner, rows if dist.get_rank() < 2 else rows * 0)

    config = {"zero": 2} | expert_parallel(autoep_size=2)
    with patch.object(LoanPlanner, "plan", plan):
        want, got = (train(build(hugging_face, settings(key, **config))) for key in (None, LENDING))
    torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-5)
    return cases.metric("bytes_lent") > 0


def test_replicas_agree_although_only_one_of_them_lends():
    assert run_ranks(4, only_one_replica_lends) == [True, True, False, False]


def resumed(folder):
    cases.start()
    engines = [
        build(hugging_face, settings(key, 1, **expert_parallel())) for key in (LENDING, True)
    ]
    for tag, (saver, loader) in enumerate((engines, engines[::-1])):
        train(saver, [16])
        saver.save_checkpoint(folder, str(tag))
        loader.load_checkpoint(folder, str(tag))
        for got, want in zip(cases.weights(loader), cases.weights(saver), strict=True):
            assert_same_bits(got, want)
        torch.testing.assert_close(train(loader, [16]), train(saver, [16]), rtol=1e-4, atol=1e-4)
    assert bytes_lent() > 0


def test_a_checkpoint_resumes_with_lending_on_or_off(tmp_path):
    run_ranks(4, resumed, str(tmp_path))
