"""A recording's calls differ in row size, experts, top-k and kind. Each is replayed as it was."""

import json

import numpy as np
import pytest
import torch

from nimble_moe import Topology
from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import make_cases
from nimble_moe.bench.job import Job
from nimble_moe.bench.race import run_race
from nimble_moe.bench.results import Links
from nimble_moe.cli import main, report
from nimble_moe.group.registry import transport_for
from nimble_moe.workloads import recording
from tests.support.ranks import run_ranks, topology_file

TOKENS, NIC = 8, 1000


def two_nodes():
    return topology_file(2, 1, nic=NIC // 1000)


def write_recording(folder, calls):
    """Write a recording of two ranks, in which all traffic goes to the other rank.

    Each call is (row bytes, experts, top-k). With 0 experts it is a plain all-to-all of that many
    bytes.
    """
    folder.mkdir()
    for rank in range(2):
        data = recording.encode_header(Topology.load(two_nodes()), [0, 1], rank)
        for call, (row_bytes, experts, top_k) in enumerate(calls):
            ids = np.tile(np.arange(top_k) + (1 - rank) * experts // 2, (TOKENS, 1))
            numbers = ids if experts else np.array([rank, 1 - rank]) * row_bytes
            metadata = {"call": call, "layer": "moe", "experts": experts, "slow": {}}
            data += recording.encode_frame(
                metadata | {"row_bytes": row_bytes if experts else 1}, numbers
            )
        (folder / f"{rank}.nimble").write_bytes(data)
    return folder


# A small plain transfer comes first, and a small dispatch before the large ones.
CALLS = [(100, 0, 0), (16, 2, 1), (4096, 8, 3), (2048, 4, 2), (50_000, 0, 0)]
BYTES_EACH_WAY = [100, 2 * TOKENS * 16, 2 * TOKENS * 3 * 4096, 2 * TOKENS * 2 * 2048, 50_000]


def test_simulate_gives_each_call_its_own_time(tmp_path, capsys):
    folder = write_recording(tmp_path / "run", CALLS)
    assert main(["simulate", str(folder), "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    direct = case["entrants"]["direct"]
    assert direct["total_seconds"] == pytest.approx(sum(BYTES_EACH_WAY) / NIC, rel=0.002)
    assert direct["median_seconds"] == pytest.approx(50, rel=0.002)
    assert case["busiest_rank_bytes"] == TOKENS * 2 * 2048  # of nimble-moe's median call
    assert "source rail, once per node" in case["entrants"]
    assert [len(each) for each in case["pictures"]["experts"].values()] == [2, 8, 4]
    assert main(["simulate", str(folder)]) == 0
    assert "5 replayed calls, from a file of 5, take 31" in capsys.readouterr().out


def test_report_replays_the_last_calls_with_their_own_shapes(tmp_path):
    found = recording.read_recording(write_recording(tmp_path / "run", CALLS))
    (case,) = report._replay(found, steps=3)["cases"]
    seconds = case["entrants"]["direct"]["total_seconds"]
    assert seconds == pytest.approx(sum(BYTES_EACH_WAY[2:]) / NIC, rel=0.002)


def benchmark_recording(folder, source):
    """Benchmark a recording. Return the bytes received in each timed call, and the LP bound."""
    job = Job(source, Topology.load(source), Links.CPU, torch.device("cpu"), transport_for(None))
    (case,) = make_cases([str(folder)], job.topology, Size()).values()
    received, time = [], Job.time

    def time_and_record(job, step):
        timing, results = time(job, step)
        received.append(results[0].nbytes)
        return timing, results

    Job.time = time_and_record
    race = run_race(job, "run", case, len(CALLS), print)
    return received, race.to_dict()["lp_bound_seconds"]


def test_bench_sends_each_calls_own_rows(tmp_path):
    folder = write_recording(tmp_path / "run", CALLS)
    received, bound = run_ranks(2, benchmark_recording, folder, two_nodes())[0]
    # Four entrants warm up on each new shape, and are then timed on it.
    wanted = [TOKENS * k * size if experts else size for size, experts, k in CALLS]
    assert received == np.repeat(wanted, 8).tolist()
    assert bound == pytest.approx(2 * TOKENS * 2048 / NIC)  # the median call, sent once
