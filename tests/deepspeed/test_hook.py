"""The start-up hook in real installs, and the examples under real launchers."""

import os
import re
import shutil
import site
import socket
import sys
import venv
from pathlib import Path

import deepspeed
import pytest

from tests.support.commands import TORCHRUN, run

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
ON_CPU = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
IS_HOOKED = (
    "import deepspeed, sys;"
    "print('hooked', hasattr(deepspeed.DeepSpeedEngine.__init__, 'honours_nimble'),"
    "'nimble_moe.alltoall' in sys.modules)"
)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """A new environment with the wheel, and nothing else."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    run(*PIP, "--python", folder / "bin/python", "install", "--no-deps", wheel)
    return folder / "bin/python"


def test_the_hook_loads_one_module_and_can_be_switched_off(python):
    code = "import sys; print(*sorted(sys.modules), len(sys.meta_path))"
    *before, _ = run(python, "-S", "-c", f"import site; {code}", cwd="/").split()
    *modules, finders = run(python, "-c", code, cwd="/").split()
    loaded = {name for name in set(modules) - set(before) if not name.startswith("encodings")}
    assert loaded - {"sitecustomize"} == {"nimble_moe_hook"}
    off = run(python, "-c", code, env=os.environ | {"NIMBLE_HOOK": "0"}, cwd="/")
    assert int(off.split()[-1]) == int(finders) - 1


def test_a_wheel_hooks_the_engine_and_a_broken_install_breaks_nothing(python, tmp_path):
    (tmp_path / "deepspeed/runtime").mkdir(parents=True)
    (tmp_path / "deepspeed/__init__.py").write_text("from .runtime.engine import DeepSpeedEngine")
    (tmp_path / "deepspeed/runtime/engine.py").write_text("class DeepSpeedEngine: ...")
    assert run(python, "-c", IS_HOOKED, cwd=tmp_path) == "hooked True False\n"

    (tmp_path / "nimble_moe.py").write_text("1 / 0")
    printed = run(python, "-c", IS_HOOKED, cwd=tmp_path)
    assert "will be ignored" in printed and printed.endswith("hooked False False\n")
    broken = os.environ | {"PYTHONPATH": str(tmp_path)}
    (tmp_path / "nimble_moe_hook.py").write_text("1 / 0")
    assert run(python, "-c", "print('fine')", env=broken) == "fine\n"


def test_a_target_install_hooks_the_real_engine(wheel, tmp_path):
    run(*PIP, "install", "--no-deps", "--target", tmp_path, wheel)
    path = os.pathsep.join([str(tmp_path), *site.getsitepackages()])
    code = f"{IS_HOOKED}; print(sys.modules['nimble_moe'].__file__)"
    # Without `site`, no .pth file is read.
    printed = run(sys.executable, "-S", "-c", code, env=os.environ | {"PYTHONPATH": path}, cwd="/")
    assert "hooked True False" in printed and f"{tmp_path}/nimble_moe" in printed


def test_the_classic_example_learns_under_the_deepspeed_launcher():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators", 2]
    launcher += ["--master_addr", "127.0.0.1", "--master_port", port]
    script = [ROOT / "examples/deepspeed_classic.py", "--steps", 20]
    printed = run(sys.executable, *launcher, *script, env=os.environ | ON_CPU)
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", printed)]
    assert "nimble-moe: dedup mode; 2 ranks" in printed and losses[-1] < 0.7 * losses[0]


def test_the_trainer_example_learns_on_a_patched_deepspeed_without_the_hook(tmp_path):
    installed, copy = Path(deepspeed.__file__).parent, tmp_path / "deepspeed"
    copy.mkdir()
    for entry in installed.iterdir():
        if entry.name not in ("__init__.py", "__pycache__"):
            (copy / entry.name).symlink_to(entry)
    shutil.copy(installed / "__init__.py", copy)
    run("git", "apply", ROOT / "patches/deepspeed.patch", cwd=tmp_path)
    env = os.environ | ON_CPU | {"PYTHONPATH": str(tmp_path), "NIMBLE_HOOK": "0"}
    script = [ROOT / "examples/deepspeed_hugging_face.py", "--steps", 20]
    printed = run(*TORCHRUN, "--nproc-per-node", 2, *script, env=env)
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", printed)]
    assert "nimble-moe: dedup mode; 2 ranks" in printed and losses[-1] < 0.8 * losses[0]
