"""What can be imported. import-linter checks the layers, from pyproject.toml."""

import sys

from tests.support.commands import run


def test_it_works_without_triton_frameworks_or_wandb():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "megatron", "deepspeed", "wandb"]))
import nimble_moe
assert "torch" not in sys.modules and nimble_moe.metrics()["nimble/groups"] == 0
from nimble_moe.cli import main
main(["doctor"])
"""
    assert run(sys.executable, "-c", script).count("equals the stock path") == 2
