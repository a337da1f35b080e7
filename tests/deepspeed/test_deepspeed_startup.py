"""How the key arrives, and what start-up says when something is wrong."""

import argparse
import base64
import json
import os
import time
from pathlib import Path
from unittest.mock import patch

import deepspeed
import pytest
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import DummyOptim
from deepspeed.moe import sharded_moe
from torch import nn

from nimble_moe import Config, NimbleError
from nimble_moe.deepspeed import startup
from nimble_moe.deepspeed.options import parse_options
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
from tests.support.ranks import run_ranks


def test_options():
    assert parse_options(True) == parse_options({}) == parse_options({"enabled": True}) == Config()
    assert parse_options({"mode": "exact", "relay_memory": 5e8}) == Config(
        "exact", relay_memory=500_000_000
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("true", "Set it to true or false"),
        (1, "Set it to true or false"),
        (["exact"], "Set it to true or false"),
        ("exact", 'Set it to {"mode": "exact"}'),
        ({"mdoe": "exact"}, "Did you mean 'mode'"),
        ({"mode": "exakt"}, "Did you mean 'exact'"),
        ({"enabled": "no"}, "enabled is 'no'. Set it to true or false"),
        ({"rounds": 1.5}, '"nimble" in the DeepSpeed config: rounds is 1.5. Set it to a whole'),
    ],
)
def test_bad_options(value, message):
    with pytest.raises(NimbleError, match=message):
        parse_options(value)


def small():
    return Classic(ep_size=2)


def engines_from_every_config_form(folder):
    cases.start()
    config, path = settings(True), Path(folder, f"{dist.get_rank()}.json")
    path.write_text(json.dumps(config))
    encoded = base64.urlsafe_b64encode(path.read_bytes()).decode()
    ways = [{"config": each} for each in (config, str(path), encoded)]
    ways += [{"config_params": config}, {"args": argparse.Namespace(deepspeed_config=str(path))}]
    engines = [deepspeed.initialize(model=small(), **way)[0] for way in ways]

    plugin, model = DeepSpeedPlugin(hf_ds_config=config), small()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerator = Accelerator(deepspeed_plugin=plugin)
    engines.append(accelerator.prepare(model, DummyOptim(model.parameters()))[0])
    off = [build(small, settings(key)) for key in (False, {"enabled": False, "mode": "exact"})]
    for engine in engines + off:
        before = metric("exchanges")
        train(engine, [16])
        assert (metric("exchanges") > before) == (engine in engines)


def test_the_key_is_honoured_however_the_config_arrives(tmp_path, capfd):
    run_ranks(2, engines_from_every_config_form, tmp_path)
    assert capfd.readouterr().out.count("nimble-moe: dedup mode; 2 ranks") == 1


def refusals():
    cases.start()
    odd = dist.get_rank() == 1

    def refused(message, make=small, key=True, **config):
        with pytest.raises(NimbleError, match=message):
            build(make, settings(key, **config))

    def with_tutel():
        model = small()
        model[2].moe.deepspeed_moe.use_tutel = odd
        return model

    def with_another_forward():
        model = small()
        forward = {"forward": lambda self, *given: given[0]}
        model[1].moe.deepspeed_moe.__class__ = type("Mine", (sharded_moe.MOELayer,), forward)
        return model

    refused("On rank 1: .*Did you mean 'rounds'", key={"round" if odd else "rounds": 2})
    refused("disagree on the mode", key={"mode": "exact" if odd else "dedup"})
    refused("disagree on Config.rounds", key={"rounds": 3 + odd})
    refused("On rank 1: Topology 'nowhere.json'", key={"topology": "nowhere.json"} if odd else True)
    refused("On rank 1: Tutel", with_tutel)
    refused("Mine overrides MOELayer.forward", with_another_forward)
    deepep = expert_parallel(autoep_size=2, comm_backend="deepep", comm_max_tokens_per_rank=64)
    refused('"deepep" does its own dispatch', hugging_face, **deepep, **cases.BF16)
    with patch.object(sharded_moe.MOELayer, "forward", lambda self, *given: given[0]):
        refused(f"DeepSpeed {deepspeed.__version__} are not .* does not use _AllToAll")
    with patch.object(startup, "__version__", "9.9" if odd else "0.1"):
        refused("nimble-moe's version: 0.1 on rank 0; 9.9 on rank 1")
    train(build(small, settings(True)))  # nothing was left in flight

    began = time.monotonic()
    if odd:  # like a rank without the plugin
        build(small, settings(None))
    else:
        refused("not running on rank 1: no answer in 1 s", key={"startup_seconds": 1})
    assert time.monotonic() - began < 30


def test_every_rank_raises_what_any_rank_finds_wrong():
    run_ranks(2, refusals)


def nothing_to_do():
    cases.start()
    for _ in range(2):
        build(lambda: nn.Linear(2, 2), settings(True))
        train(build(lambda: Classic(ep_size=1), settings(True)))
    assert metric("exchanges") == 0


def test_a_key_with_no_effect_warns_once(capfd):
    run_ranks(2, nothing_to_do)
    printed = capfd.readouterr().out
    assert printed.count("has no MoE layer") == printed.count("no token leaves its rank") == 1
