"""The Megatron dispatcher against the installed megatron-core's own.

Models are built only in spawned ranks, because running Megatron on a CPU patches torch.
"""

import contextlib
import io

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.moe import experts, moe_layer, token_dispatcher

import nimble_moe
from megatron_train import Trainer, small_config
from nimble_moe import Config, NimbleError
from nimble_moe.megatron import disable, enable
from tests.megatron import megatron_cases as cases
from tests.megatron.stand_ins import graphs
from tests.support.ranks import run_ranks
from text import python_reference


def dict_as_test_id(value):
    return "-".join(f"{key}={each}" for key, each in value.items()) if type(value) is dict else None


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(4, {}), (4, {"ep": 2, "etp": 2, "tp": 2}), (8, {"ep": 4, "etp": 2})],
    ids=dict_as_test_id,
)
def test_the_layer_equals_stock_under_every_setting(ranks, layout):
    relayed = run_ranks(ranks, cases.layers, layout, timeout=280)
    assert any(relayed) or layout.get("ep") == 2


FULL_RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
OVERLAP = {"overlap_moe_expert_parallel_comm": True}


@pytest.mark.parametrize(
    ("ranks", "layout", "settings"),
    [
        (8, {"pp": 2, "ep": 2}, FULL_RECOMPUTE),
        (8, {"pp": 2, "ep": 2, "tp": 2, "etp": 2}, {}),
        (4, {"pp": 2, "ep": 2, "vp": 2}, {}),
        (4, {}, {"mtp_num_layers": 1}),
        (4, {}, OVERLAP),
        (4, {"pp": 2, "ep": 2, "vp": 2}, OVERLAP),
    ],
    ids=["pp dp recompute", "pp tp", "vp", "mtp", "overlap", "vp overlap"],
)
def test_a_gpt_equals_stock_under_megatrons_schedules(ranks, layout, settings):
    run_ranks(ranks, cases.schedules, layout, settings)


def test_recompute_keeps_nothing_after_backward():
    run_ranks(4, cases.nothing_outlives_backward)


@pytest.mark.skipif(not hasattr(experts, "GroupedMLP"), reason="needs Transformer Engine")
def test_grouped_experts():
    run_ranks(4, cases.grouped_experts)


def test_context_parallelism():
    run_ranks(4, cases.context_parallel)


def new_trainer(settings):
    return Trainer(small_config(**settings), python_reference(), (2, 32), 0, torch.device("cpu"))


def trained_under_install():
    settings, curves = cases.start(), []
    for switch in (nimble_moe.uninstall, lambda: nimble_moe.install(cases.config_for("exact"))):
        switch()
        trainer = new_trainer(settings)
        curves.append([trainer.step() for _ in range(8)])
    return *curves, nimble_moe.metrics()["nimble/bytes_relayed"]


def test_a_gpt_trains_under_install_with_stocks_losses():
    stock, nimble, relayed = zip(*run_ranks(4, trained_under_install), strict=True)
    assert nimble == stock and stock[0][-1] < stock[0][0] and any(relayed)


def resumed():
    """Stock, then exact mode from stock's checkpoint, then stock from that one."""
    settings = cases.start()
    throughout, previous = new_trainer(settings), None
    for switch in (disable, lambda: enable(cases.config_for("exact")), disable):
        switch()
        trainer = new_trainer(settings)
        if previous:
            trainer.model.load_state_dict(previous.model.state_dict())
            trainer.optimizer.load_state_dict(previous.optimizer.state_dict())
            trainer.sampler = previous.sampler
        assert [trainer.step(), trainer.step()] == [throughout.step(), throughout.step()]
        previous = trainer


def test_a_job_resumes_with_the_flag_on_or_off():
    run_ranks(4, resumed)


def build_with(settings, **changes):
    """Build a layer. `changes` skip Megatron's checks, which need a GPU or Transformer Engine."""
    config = small_config(**settings)
    vars(config).update(changes)
    return cases.build_layer(config)


PADDED_TO_CAPACITY = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}


def refusals():
    settings = cases.start()
    enable(cases.config_for("dedup"))
    for changes, fix in (
        ({"moe_megakernel_backend": "any"}, "Drop --moe-megakernel-backend"),
        (graphs(), "--cuda-graph-impl none"),
        (graphs("attn", "moe"), "--cuda-graph-impl none"),
    ):
        with pytest.raises(NimbleError, match=fix):
            build_with(settings, **changes)
    assert "Dedup" in type(build_with(settings, **graphs("attn")).token_dispatcher).__name__

    layer, crowded = build_with(settings), torch.eye(8, dtype=torch.bool)
    crowded[0] |= dist.get_rank() == 2
    prepared = layer.token_dispatcher.dispatch_preprocess(torch.ones(8, 16), crowded, 1.0 * crowded)
    with pytest.raises(NimbleError, match="more experts than --moe-router-topk"):
        layer.token_dispatcher.token_dispatch(*prepared)

    enable(cases.config_for("dedup", fp8=True))
    with pytest.raises(NimbleError, match="Drop --nimble-fp8"):
        build_with(settings, **PADDED_TO_CAPACITY)
    enable(cases.config_for("exact" if dist.get_rank() == 1 else "dedup"))
    with pytest.raises(NimbleError, match=r"disagree on Config\.mode"):
        build_with(settings)
    enable(Config(topology="h100"))
    with pytest.raises(NimbleError, match="does not fit"):
        build_with(settings)


def test_what_cannot_work_is_refused_by_name():
    run_ranks(4, refusals)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (moe_layer, "MoEAlltoAllTokenDispatcher", object),
        (token_dispatcher.MoEAlltoAllTokenDispatcher, "token_combine", lambda self, rows: rows),
        (token_dispatcher.MoEAlltoAllTokenDispatcher, "dispatch_preprocess", lambda self: None),
    ],
)
def test_moved_internals_are_refused(monkeypatch, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(NimbleError, match=f"have moved: .*{name}"):
        enable()


def start_up(ep, settings):
    base = cases.start(pp=2, ep=ep)
    enable(cases.config_for("dedup"))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for _ in range(2 * (dist.get_rank() >= 2)):  # the first stage has no MoE layer
            build_with(base | {"pipeline_dtype": torch.float32}, **settings)
    return printed.getvalue()


@pytest.mark.parametrize(
    ("ep", "settings", "line"),
    [
        (2, {}, "dedup mode; 2 ranks in an expert group, 2 on each of 1 node(s); topology: 2 × 2"),
        (2, PADDED_TO_CAPACITY, "exact mode (not dedup: --moe-pad-expert-input-to-capacity"),
        (1, {}, "off, since no token leaves its rank"),
    ],
    ids=["dedup", "exact", "off"],
)
def test_one_line_at_start_up(ep, settings, line):
    (printed,) = "".join(run_ranks(4, start_up, ep, settings)).splitlines()
    assert printed.startswith(f"nimble-moe: {line}")
