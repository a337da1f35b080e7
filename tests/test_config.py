"""Config and its environment variables."""

from dataclasses import fields
from pathlib import Path

import pytest

from nimble_moe import Config, NimbleError
from nimble_moe.config import default_config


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
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(NimbleError, match=message):
        Config(**settings)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("NIMBLE_ROUNDS", "many")
    with pytest.raises(NimbleError, match="NIMBLE_ROUNDS is 'many'"):
        Config()


def test_every_setting_is_documented():
    page = (Path(__file__).parents[1] / "docs" / "configuration.md").read_text()
    assert [each.name for each in fields(Config) if f"| `{each.name}` |" not in page] == []
