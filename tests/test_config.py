"""Config and its environment variables."""

import argparse
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from nimble_moe import Config, NimbleError
from nimble_moe.cli import main
from nimble_moe.config import default_config
from nimble_moe.deepspeed.options import parse_options
from nimble_moe.megatron import add_arguments


def test_arguments_beat_variables_which_beat_defaults(monkeypatch):
    assert default_config().mode == "dedup"
    monkeypatch.setenv("NIMBLE_MODE", "exact")
    monkeypatch.setenv("NIMBLE_DEBUG", "yes")
    assert (default_config().mode, default_config().debug) == ("exact", True)
    assert (Config(mode="dedup").mode, Config(mode="dedup").debug) == ("dedup", True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "dedupe"}, "Did you mean 'dedup'"),
        ({"rounds": "3"}, "a whole number"),
        ({"rounds": -1}, "between 0 and 1024"),
        ({"hysteresis": float("nan")}, "between 0 and 1"),
        ({"fp8": 1}, "true or false"),
        ({"fp8": True, "mode": "exact"}, "cannot be exact"),
        ({"measure": True, "observe": True}, "Set only one"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(NimbleError, match=message):
        Config(**settings)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("NIMBLE_ROUNDS", "many")
    with pytest.raises(NimbleError, match="NIMBLE_ROUNDS is 'many'"):
        Config()


@pytest.fixture(params=["variable", "json", "flag"])
def set_to(request, monkeypatch):
    """Makes a Config with one field given as text."""

    def by_variable(name, text):
        monkeypatch.setenv(f"NIMBLE_{name.upper()}", text)
        return Config()

    def by_flag(name, text):
        enabled = []
        monkeypatch.setattr("nimble_moe.megatron.enable", enabled.append)
        flags = ["--moe-dispatcher=nimble", f"--nimble-{name.replace('_', '-')}={text}"]
        add_arguments(argparse.ArgumentParser()).parse_args(flags)
        return enabled[0]

    ways = {"variable": by_variable, "flag": by_flag}
    return ways.get(request.param, lambda name, text: parse_options({name: text}))


def test_settings_as_people_write_them(set_to, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    for name, value, spellings in [
        ("relay_memory", 500_000_000, "5e8 5E+08 500000000.0 500_000_000 500,000,000 0.5GB"),
        ("record_bytes", 3 << 29, "1.5GiB 1536mib"),
        ("min_bytes", (1 << 53) + 1, "9007199254740993"),
        ("traffic_class", -1, "-1 -1.0"),
        ("measure", True, "1 true"),
        ("routes", "one_hop", "One_Hop one-hop"),
        ("record", "", "0 false False off no none null"),
        ("direct_file", "", "off"),
        ("record", "/home/me/runs", "~/runs"),
        ("direct_file", "/home/me/direct", "~/direct"),
        ("topology", "/home/me/smi.txt:4", "~/smi.txt:4"),
    ]:
        for text in spellings.split():
            assert repr(getattr(set_to(name, text), name)) == repr(value), text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("relay_memory", "512M", "such as 4, 5e8 or 512MiB"),
        ("relay_memory", "1,500", "a whole number"),
        ("relay_memory", "1e999999999", "a whole number"),
        ("relay_memory", "1e30", "between 1 and"),
        ("rounds", "1.5", "a whole number"),
        ("record", "~nobody-here/x", "no home folder for '~nobody-here'"),
        ("record", "x " * 50_000, "at most 4096 characters"),
        ("mode", "x " * 50_000, "Use one of: dedup, exact"),
        ("debug", "x " * 50_000, "true or false"),
    ],
    ids=range(9),
)
def test_bad_text_gets_a_short_error(set_to, capsys, name, text, message):
    with pytest.raises((NimbleError, SystemExit)) as caught:
        set_to(name, text)
    printed = capsys.readouterr().err.strip().rpartition("\n")[2] or str(caught.value)
    assert message in printed and len(printed) < 400


def test_values_that_mean_the_same_make_the_same_config(monkeypatch):
    loose = Config(relay_memory=5e8, rounds=np.int64(2), hysteresis=0, record=None)
    assert repr(loose) == repr(Config(relay_memory=500_000_000, rounds=2, hysteresis=0.0))
    assert replace(Config(record=Path("0")), debug=True).record == "./0"
    monkeypatch.setenv("NIMBLE_RECORD", '"runs"')
    monkeypatch.setenv("NIMBLE_ROUNDS", "3")
    assert Config().record == "runs"
    for off in (None, False, 0):
        config = parse_options({"record": off, "rounds": None})
        assert (config.record, config.rounds) == ("", 3)
    with pytest.raises(NimbleError, match=r"record is True\. Set it to a path"):
        parse_options({"record": True})


def test_no_error_echoes_a_long_text_whole():
    with pytest.raises(NimbleError, match=r"Unknown option 'k+\.\.\.k+'\. Use one of") as caught:
        parse_options({"k" * 900_000: 1})
    assert len(str(caught.value)) < 600
    for text in ("k" * 900_000, "k " * 450_000):
        message = str(NimbleError(f"The key {text} appears twice. Keep one."))
        assert len(message) <= 3000 and message.endswith("appears twice. Keep one.")


def test_commands_expand_the_home_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["topo", "paper", "--save=~/paper.json"]) == 0
    assert (tmp_path / "paper.json").exists()
    (tmp_path / "small.csv").write_text("0,1\n1,0\n")
    for arguments, message in [
        ("simulate ~/small.csv --topology=~/paper.json", "a topology of 8 GPUs"),
        ("simulate ~nobody-here/x", "no home folder"),
        ("topo ~nobody-here/x", "no home folder"),
        ("topo paper --save ~nobody-here/x", "no home folder"),
        (f"simulate {'x' * 300}", "too long for a file"),
    ]:
        assert main(arguments.split()) == 2 and message in capsys.readouterr().err


def test_every_setting_is_documented():
    page = (Path(__file__).parents[1] / "docs" / "configuration.md").read_text()
    assert [each.name for each in fields(Config) if f"| `{each.name}` |" not in page] == []
