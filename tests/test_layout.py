"""Imports point only down the layout, and its lower layers do without torch."""

import ast
import sys
from pathlib import Path

from commands import run

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"__init__", "__main__"},  # the root's exports are lazy
    {"cli"},
    {"bench"},
    {"megatron", "deepspeed"},
    {"wandb"},
    {"dispatch"},
    {"exchange"},
    {"group"},
    {"transport"},
    {"monitor"},
    {"planning"},
    {"workloads"},
    {"topology"},
    {"config"},
    {"errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
# Each package that only these layers may import.
OWNERS = {
    "megatron": {"megatron", "cli"},
    "deepspeed": {"deepspeed"},
    "wandb": {"wandb"},
    "torch": {name for name, depth in DEPTH.items() if depth <= DEPTH["monitor"]},
}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def misplaced(layer, source):
    for package, *rest in imports(source):
        target = rest[0] if package == "nimble_moe" and rest else layer
        upwards = target not in (layer, "__version__") and DEPTH.get(target, 0) <= DEPTH[layer]
        if upwards or layer not in OWNERS.get(package, {layer}):
            yield ".".join([package, *rest])


def test_imports_point_down():
    found = {
        str(path): list(
            misplaced(path.relative_to(ROOT).parts[1].removesuffix(".py"), path.read_text())
        )
        for path in (ROOT / "nimble_moe").rglob("*.py")
    }
    assert len(found) > 100 and {path: names for path, names in found.items() if names} == {}
    for path in (ROOT / "triton_kernels").rglob("*.py"):
        assert "nimble_moe" not in {names[0] for names in imports(path.read_text())}


def test_the_check_can_fail():
    source = "import torch\ndef f():\n from nimble_moe import exchange, topology, Config"
    assert list(misplaced("planning", source)) == [
        "torch",
        "nimble_moe.exchange",
        "nimble_moe.Config",
    ]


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
