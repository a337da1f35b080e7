"""What can be imported. import-linter checks the layers, from pyproject.toml."""

import inspect
import pkgutil
import sys
from pathlib import Path

from tests.support.commands import run


def test_every_released_name_imports_and_takes_its_old_arguments():
    lines = Path(__file__).with_name("released_names.txt").read_text().splitlines()
    released = [line for line in lines if not line.startswith("#")]
    assert len(released) > 100
    for line in released:
        name, is_callable, arguments = line.removesuffix(")").partition("(")
        found = pkgutil.resolve_name(name)
        if is_callable:
            old = arguments.split(", ") if arguments else []
            signature = inspect.signature(found).parameters
            new = [each for each in signature.values() if each.name not in ("self", "_handle")]
            assert [each.name for each in new[: len(old)]] == old, name
            assert all(each.default is not each.empty for each in new[len(old) :]), name


def test_an_old_module_path_may_be_the_first_import():
    script = """
import sys
from nimble_moe.monitor.metrics import metrics
assert "torch" not in sys.modules
print(metrics()["nimble/groups"])
"""
    assert run(sys.executable, "-c", script) == "0\n"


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
