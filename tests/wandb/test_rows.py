"""A plain loop's offline W&B run has every row of the user's and of ours, whoever owns the step."""

import atexit
import json
import random

import pytest
import torch.distributed as dist
import wandb

from nimble_moe.telemetry import publisher
from nimble_moe.wandb import Reporter
from nimble_moe.wandb import rows as nimble_rows
from tests.support.ranks import run_ranks
from tests.wandb.wandb_files import offline, read_run

STEPS = 20


def no_step(step, report):
    report(step)
    wandb.log({"loss": step})


def no_step_four_times(step, report):
    report(step)
    for part in range(4):
        wandb.log({"loss": step, "part": part})


def same_step(step, report):
    report(step)
    wandb.log({"loss": step}, step=step)
    wandb.log({"rate": step}, step)


def reported_afterwards(step, report):
    wandb.run.log({"loss": step}, step=step)
    report(step)


def every_fifth_step(step, report):
    report(step)
    if step % 5 == 0:
        wandb.log({"loss": step}, step=step, commit=True)


def steps_are_tokens(step, report):
    report(step)
    wandb.log({"loss": step}, step=4096 * (step + 1))


def steps_are_epochs(step, report):
    report(step)
    if step % 5 == 4:
        wandb.log({"loss": step}, step=step // 5)


def no_step_and_seldom(step, report):
    report(step)
    if step % 5 == 4:
        wandb.log({"loss": step})


def never_logs(step, report):
    report(step)


def at_random(step, report):
    """Calls of every kind, of which W&B drops some even without nimble-moe."""
    rng = random.Random(step)
    report(step)
    for part in range(rng.randrange(4)):
        at = rng.choice([None, step + rng.randrange(-2, 6)])
        wandb.log({f"part{part}": step}, step=at, commit=rng.choice([None, True, False]))


# For each loop: whether each row of the user's must have our metrics of the same step.
LOOPS = {
    no_step: True,
    no_step_four_times: False,
    same_step: True,
    reported_afterwards: True,
    every_fifth_step: True,
    steps_are_tokens: False,
    steps_are_epochs: True,
    no_step_and_seldom: True,
    never_logs: True,
    at_random: False,
}


def run_every_loop(folder):
    """Rank 0 runs each loop with a Reporter, and rank 1 without."""
    publisher._FIRST_WAIT_SECONDS = 0  # no rank has an expert group to wait for
    reporter, has_reporter = Reporter(), dist.get_rank() == 0
    for loop in LOOPS:
        place = folder / loop.__name__ / ("nimble" if has_reporter else "stock")
        place.mkdir(parents=True)
        with wandb.init(dir=place):
            for step in range(STEPS):
                loop(step, lambda step: has_reporter and reporter.log(step, wandb.run))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    run_ranks(2, run_every_loop, folder, env=offline(folder))
    return folder


def users_rows(rows):
    """Each row that has something of the user's, by its W&B step."""
    own = {
        row["_step"]: {key: row[key] for key in row if not key.startswith(("nimble/", "_"))}
        for row in rows
    }
    return {step: row for step, row in own.items() if row}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_users_rows_are_stocks_and_none_of_ours_is_lost(runs, loop):
    rows, stock_rows = (read_run(runs / loop.__name__ / kind)[0] for kind in ("nimble", "stock"))
    assert users_rows(rows) == users_rows(stock_rows)
    assert bool(stock_rows) == (loop is not never_logs)
    assert sorted(row["nimble/step"] for row in rows if "nimble/groups" in row) == [*range(STEPS)]
    if LOOPS[loop]:
        assert all(row["nimble/step"] == row["loss"] for row in rows if "loss" in row)


def without_room(folder):
    """Runs that get 120 rows of ours and one of the user's. The second ends with the program."""
    nimble_rows._MAX_WAITING_ROWS = 110
    reporter = Reporter()
    for name, resume in (("resumable", "allow"), ("plain", None)):
        wandb.finish()
        (folder / name).mkdir()
        wandb.init(dir=folder / name, resume=resume)
        for step in range(120):
            reporter.log(step, wandb)
        wandb.log({"loss": 1}, step=0)
    atexit._run_exitfuncs()


def test_rows_without_room_are_written_at_exit_or_to_a_file(tmp_path, capsys):
    run_ranks(1, without_room, tmp_path, env=offline(tmp_path))
    for name, num_rows in (("resumable", 1), ("plain", 110)):  # the newest shares the user's row
        rows = read_run(tmp_path / name)[0]
        (file,) = (tmp_path / name).glob("*/offline-run-*/files/nimble_metrics_0.jsonl")
        saved = [json.loads(line) for line in file.read_text().splitlines()]
        assert (len(rows), rows[0]["loss"]) == (num_rows, 1)
        assert sorted(row["nimble/step"] for row in rows + saved) == [*range(120)]
    printed = capsys.readouterr().out
    assert printed.count("when the run finishes") == printed.count("nimble_metrics_0.jsonl") == 2
