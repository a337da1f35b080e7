"""`--moe-dispatcher nimble`: parsed, in the example, and in Megatron's own pretrain_gpt.py.

The tests of pretrain_gpt.py need MEGATRON_LM to name a checkout, and skip otherwise.
"""

import argparse
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import nimble_moe.megatron
from nimble_moe import Config
from tests.support.commands import NIMBLE, TORCHRUN, run
from tests.wandb.wandb_files import dashboard_keys, offline, read_run

ROOT = Path(__file__).parents[2]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
ENV = os.environ | ON_CPU | {"PYTHONPATH": str(ROOT / "examples")}


@pytest.fixture
def parse(monkeypatch):
    """A function that parses flags, and returns the dispatcher type and the enabled Configs."""
    enabled, parser = [], argparse.ArgumentParser()
    monkeypatch.setattr(nimble_moe.megatron, "enable", enabled.append)
    parser.add_argument("--moe-token-dispatcher-type", default="allgather")
    nimble_moe.megatron.add_arguments(nimble_moe.megatron.add_arguments(parser))
    return lambda flags: (parser.parse_args(flags.split()).moe_token_dispatcher_type, enabled)


def test_without_the_flag_nothing_changes(parse):
    assert parse("") == ("allgather", [])
    assert parse("--moe-token-dispatcher-type flex") == ("flex", [])


def test_options_become_the_config(parse):
    flags = "--nimble-fp8 --moe-dispatcher nimble --nimble-relay-memory 99 --nimble-debug no"
    assert parse(flags) == ("alltoall", [Config(fp8=True, relay_memory=99)])


def test_a_chosen_dispatcher_is_accepted_and_observing_keeps_the_default(parse):
    assert parse("--moe-dispatcher nimble --moe-token-dispatcher-type flex") == ("flex", [Config()])
    assert parse("--moe-dispatcher nimble --nimble-observe")[0] == "allgather"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nimble-mode exact", "Add --moe-dispatcher nimble"),
        ("--moe-dispatcher nimble --nimble-rounds few", "--nimble-rounds: it is 'few'"),
        ("--moe-dispatcher nimble --nimble-mode exact --nimble-fp8", "cannot be exact"),
    ],
)
def test_bad_flags(parse, capsys, flags, message):
    with pytest.raises(SystemExit):
        parse(flags)
    assert message in capsys.readouterr().err


def test_run_gives_a_script_the_flags_and_its_own_folder(tmp_path):
    parser = tmp_path / "megatron" / "training" / "arguments.py"
    parser.parent.mkdir(parents=True)
    (parser.parent / "__init__.py").touch()
    parser.write_text("def add_megatron_arguments(parser): return parser")
    (tmp_path / "train.py").write_text(
        "import argparse\nfrom megatron.training import arguments\n"
        "print(arguments.add_megatron_arguments(argparse.ArgumentParser()).parse_known_args())"
    )
    printed = run(*NIMBLE, "run", tmp_path / "train.py", "--lr", "a b")
    assert "moe_dispatcher=None" in printed and "['--lr', 'a b']" in printed
    assert "off. Add --moe-dispatcher nimble" in printed
    assert "There is no script" in run(*NIMBLE, "run", tmp_path / "absent.py", code=2)


def test_the_example_trains():
    example = [ROOT / "examples" / "megatron_train.py", "--steps=20", "--moe-dispatcher=nimble"]
    printed = run(*TORCHRUN, "--nproc-per-node=2", *example, env=ENV)
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", printed)]
    assert len(losses) == 20 and losses[-1] < 0.7 * losses[0]
    assert printed.count("nimble-moe: dedup mode") == 1


TINY_GPT = """
    --num-layers 2 --hidden-size 16 --num-attention-heads 4 --ffn-hidden-size 32 --num-experts 4
    --expert-model-parallel-size 2 --seq-length 16 --max-position-embeddings 16 --lr 1e-2
    --micro-batch-size 2 --global-batch-size 8 --train-iters 4 --eval-iters 1 --eval-interval 100
    --log-interval 1 --mock-data --tokenizer-type NullTokenizer --vocab-size 127 --num-workers 0
    --distributed-backend gloo --transformer-impl local --use-cpu-initialization --no-one-logger
    --disable-bias-linear --hidden-dropout 0 --attention-dropout 0 --no-rope-fusion
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm
    --no-bias-gelu-fusion --no-bias-dropout-fusion
"""


@pytest.mark.skipif("MEGATRON_LM" not in os.environ, reason="MEGATRON_LM names no checkout")
def test_pretrain_gpt_trains_with_the_flag_unedited_and_patched(tmp_path):
    import megatron.core

    checkout, skipped = tmp_path / "Megatron-LM", shutil.ignore_patterns(".git", "tests")
    shutil.copytree(os.environ["MEGATRON_LM"], checkout, ignore=skipped)
    for helper in Path(megatron.core.__file__).parent.glob("datasets/helpers_cpp*.so"):
        shutil.copy(helper, checkout / "megatron" / "core" / "datasets")

    def pretrain(*flags, launcher=()):
        command = [Path(__file__).with_name("pretrain_on_cpu.py"), checkout, *launcher]
        command += [checkout / "pretrain_gpt.py", *TINY_GPT.split(), *flags]
        env = ENV | offline(tmp_path)
        printed = run(*TORCHRUN, "--nproc-per-node=2", "--", *command, env=env, cwd=tmp_path)
        modes = re.findall(r"nimble-moe: (\w+) mode", printed)
        return modes, [float(loss) for loss in re.findall(r"lm loss: (\S+)", printed)]

    _, stock = pretrain("--moe-token-dispatcher-type=alltoall")
    flag, unedited = "--moe-dispatcher=nimble", ("-m", "nimble_moe", "run")
    assert len(stock) == 4
    writers = ["--wandb-project=a", "--wandb-exp-name=b", f"--wandb-save-dir={tmp_path}"]
    writers += [f"--tensorboard-dir={tmp_path}"]
    assert pretrain(flag, "--nimble-mode=exact", *writers, launcher=unedited) == (["exact"], stock)
    rows = [row for row in read_run(tmp_path)[0] if "lm loss" in row]
    assert [(row["_step"], row["nimble/groups"]) for row in rows] == [(i, 1) for i in (1, 2, 3, 4)]
    assert dashboard_keys() <= {key for row in rows for key in row}
    assert b"nimble/expert_skew/layer2" in next(tmp_path.glob("events.out.*")).read_bytes()
    subprocess.run(["git", "apply", ROOT / "patches" / "megatron.patch"], cwd=checkout, check=True)
    flex = "--moe-token-dispatcher-type=flex", "--moe-enable-deepep"
    assert pretrain(flag, *flex) == (["dedup"], pytest.approx(stock, rel=1e-5))
