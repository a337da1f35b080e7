"""`Config.measure` on real processes: the same bits, the right calls, and one summary."""

import time
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import nimble_moe
from megatron_train import small_config
from nimble_moe import Config, Dispatcher
from nimble_moe.dispatch.context import DispatchContext
from nimble_moe.dispatch.stock import StockDispatcher
from nimble_moe.group import measurement
from nimble_moe.group.measurement import SETTLING_CALLS
from nimble_moe.megatron import enable
from nimble_moe.workloads.routing import balanced
from tests.deepspeed import deepspeed_cases
from tests.megatron import megatron_cases
from tests.support.oracle import make_batches, make_gains, run_layer
from tests.support.ranks import assert_same_bits, run_ranks, topology_file

EXPERTS, HIDDEN, MEASURED_CALLS = 8, 16, 3


def measuring(settling, calls):
    return patch.multiple(measurement, SETTLING_CALLS=settling, MEASURED_CALLS=calls)


def measured():
    prefix = "nimble/measured/"
    metrics = nimble_moe.metrics().items()
    return {key.removeprefix(prefix): value for key, value in metrics if key.startswith(prefix)}


def batch_for(step):
    ids = balanced(step, [48, 4, 0, 9], EXPERTS, 4).expert_ids
    return make_batches(step, ids, HIDDEN, torch.bfloat16)[dist.get_rank()]


def assert_all_same_bits(got, want):
    for pair in zip(got, want, strict=True):
        assert_same_bits(*pair)


def train_until_measured():
    """Rank 3's stock combine is slowed, so the slowest rank's time must reach every rank."""
    settings = {"topology": topology_file(2, 2), "min_bytes": 0, "monitor": False}
    plain = Dispatcher(EXPERTS, config=Config(routes="one_hop", rounds=1, **settings))
    dispatcher = Dispatcher(EXPERTS, config=Config(measure=True, **settings))
    gains, batch = make_gains(EXPERTS, HIDDEN, torch.bfloat16), batch_for(0)
    want, _ = run_layer(plain, batch, gains)
    stock_combine, repeat, repeated_routes = StockDispatcher.combine, DispatchContext.repeat, []

    def slow_combine(*arguments):
        output = stock_combine(*arguments)
        time.sleep(0.02 * (dist.get_rank() == 3))
        return output

    def checked_repeat(self, context, inputs, candidate):
        tuning = self.last_selection.tuning
        assert tuning.on_trial is None and candidate == tuning.winner
        repeated_routes.append(candidate)
        repeat(self, context, inputs, candidate)

    num_steps = 0
    with (
        measuring(SETTLING_CALLS, MEASURED_CALLS),
        patch.object(StockDispatcher, "combine", slow_combine),
        patch.object(DispatchContext, "repeat", checked_repeat),
    ):
        while measured().get("calls") != MEASURED_CALLS and num_steps < 200:
            assert_all_same_bits(run_layer(dispatcher, batch, gains)[0], want)
            num_steps += 1
        run_layer(dispatcher, batch, gains)
    assert len(repeated_routes) == 2 * MEASURED_CALLS
    assert num_steps > SETTLING_CALLS + MEASURED_CALLS
    assert nimble_moe.metrics()["nimble/routed_rows"] == (num_steps + 2) * 61 * 4
    return measured()


def test_dedup_mode_is_measured_after_its_trial_and_keeps_its_bits(capsys):
    figures, *others = run_ranks(4, train_until_measured)
    assert others == [figures] * 3 and figures["stock_ms"] > 20
    assert figures["gain"] == figures["stock_ms"] / figures["nimble_ms"]
    (line,) = [each for each in capsys.readouterr().out.splitlines() if "measured gain" in each]
    for key in ("stock_ms", "nimble_ms", "stock_all_to_alls_ms"):
        assert f"{figures[key]:.3f} ms" in line


def checkpointed_layers():
    def saves_dispatches(context, op, *args, **kwargs):
        return op is torch.ops.nimble_moe.dispatch.default

    def results_of(style, **settings):
        config = Config(topology=topology, min_bytes=0, rounds=3, **settings)
        dispatcher, results = Dispatcher(EXPERTS, config=config), []

        def layer(tokens, ids, weights):
            routed = dispatcher.dispatch(tokens, ids, weights, overlap=id)
            return dispatcher.combine(routed.tokens.sin(), routed, weighted=True)

        for step in range(3):
            tokens, ids, weights, grad = batch_for(step)
            output = checkpoint(layer, tokens.requires_grad_(), ids, weights, **style)
            output.backward(grad)
            results += [output, tokens.grad]
        return results, dispatcher._context.stats.summary()["numbers"].get("measured/calls")

    topology = topology_file(2, 2)
    selective = partial(create_selective_checkpoint_contexts, saves_dispatches)
    for style, settings in [
        ({"use_reentrant": True}, {"fp8": True}),
        ({"use_reentrant": False}, {"routes": "planner"}),
        ({"use_reentrant": False, "context_fn": selective}, {"debug": True}),
    ]:
        with measuring(settling=0, calls=16):
            got, num_measured = results_of(style, measure=True, **settings)
        assert_all_same_bits(got, results_of(style, **settings)[0])
        assert num_measured == 2  # neither the call that chose the route, nor any recompute


def test_recomputes_are_not_measured_and_a_short_job_reports_at_exit(capsys):
    run_ranks(4, checkpointed_layers)
    assert capsys.readouterr().out.count("Over 2 call(s)") == 1


def the_drop_in(is_skewed, num_calls):
    """Rank 1 alone waits for its calls, and the others have two in flight."""
    rank, config = dist.get_rank(), Config(topology=topology_file(2, 2), min_bytes=0, measure=True)
    traffic = np.full((4, 4), 0 if is_skewed else 64)
    traffic[0, 3] = 64
    sent, received = traffic[rank].tolist(), traffic[:, rank].tolist()
    input, want = torch.randn(sum(sent), 64), torch.empty(sum(received), 64)
    dist.all_to_all_single(want, input, received, sent)
    with (
        measuring(settling=2, calls=2),
        patch("nimble_moe.group.metadata_exchange.ASYNC_WAIT_SECONDS", 60),
    ):
        for _ in range(num_calls // 2):
            outputs = [torch.empty_like(want) for _ in range(2)]
            works = [
                nimble_moe.all_to_all_single(
                    each, input, received, sent, async_op=rank != 1, config=config
                )
                for each in outputs
            ]
            for work in filter(None, works):
                work.wait()
            assert_all_same_bits(outputs, [want] * 2)
    return measured()


def test_the_drop_in_is_measured_after_its_trial(capsys):
    figures, *others = run_ranks(4, the_drop_in, True, 28)
    assert others == [figures] * 3 and figures["calls"] == 2
    printed = capsys.readouterr().out
    assert printed.count("measured gain") == 1
    assert printed.index("take the route") < printed.index("measured gain")


def test_a_balanced_drop_in_says_that_its_gathers_will_pause(capsys):
    run_ranks(4, the_drop_in, False, 4)
    assert capsys.readouterr().out.count("most calls will skip the count gather") == 1


def nothing_measurable():
    dispatcher = Dispatcher(EXPERTS, config=Config(topology=topology_file(2, 2), measure=True))
    tokens, ids, weights, _ = batch_for(0)
    dispatcher.dispatch(tokens.to(torch.float8_e4m3fn), ids, weights)
    dispatcher.dispatch(tokens, ids, weights)
    return measured()


def test_a_job_that_measures_nothing_says_why(capsys):
    assert run_ranks(4, nothing_measurable) == [{}] * 4
    printed = capsys.readouterr().out
    assert printed.count("measure skips dispatches of torch.float8_e4m3fn") == 1
    assert printed.count("the job ended before a layer's forward dispatch") == 1


def in_megatron():
    config = small_config(**megatron_cases.start())
    for mode in ("exact", "dedup"):
        results = []
        for measure in (False, True):
            enable(megatron_cases.config_for(mode, rounds=3, measure=measure))
            with measuring(settling=0, calls=1):
                tensors, _ = megatron_cases.through_a_layer(config, tokens=(48, 48))
            results.append(tensors)
        assert_all_same_bits(*results)


def in_deepspeed():
    """Its dedup mode is a Dispatcher, as Megatron's is. Its exact mode has a gather of its own."""
    deepspeed_cases.start()
    results = []
    for measure in (False, True):
        config = deepspeed_cases.settings({"mode": "exact", "rounds": 3, "measure": measure})
        engine = deepspeed_cases.build(partial(deepspeed_cases.Classic, k=4), config)
        torch.manual_seed(0)  # the classic gate draws noise
        with measuring(settling=0, calls=1):
            results.append(deepspeed_cases.train(engine))
    assert_all_same_bits(*results)


@pytest.mark.parametrize(("framework", "num_dedup"), [(in_megatron, 1), (in_deepspeed, 0)])
def test_the_frameworks_are_measured(framework, num_dedup, capsys):
    run_ranks(4, framework)
    printed = capsys.readouterr().out
    assert printed.count("two forward all-to-alls among 4 rank(s) on 2 node(s) took") == 1
    assert printed.count("dispatch and combine among 4 rank(s) on 2 node(s) took") == num_dedup
