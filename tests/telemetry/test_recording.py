"""Recordings, their replay, and the report."""

import json
import os
import re
import shutil
import struct
import subprocess
import time
import zlib
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import nimble_moe
from nimble_moe import Config, Dispatcher, NimbleError, Topology
from nimble_moe.cli import main
from nimble_moe.dispatch.route_selector import RouteSelector
from nimble_moe.telemetry import recorder
from nimble_moe.telemetry.recorder import Recorder, close_all
from nimble_moe.workloads import recording
from nimble_moe.workloads.recording import read_recording
from nimble_moe.workloads.routing import skewed, zipf
from nimble_moe.workloads.traffic import hotspot
from tests.support.ranks import run_ranks, topology_file

HOST = '<b>&"x'


def routing_of(step):
    return skewed(step, [60, 0, 20, 9], zipf(0, 8), 2)


def record(folder, max_bytes):
    """Record 12 dispatches and an all-to-all in each of two strided groups, on 2 × 4 ranks."""
    group, _ = dist.new_subgroups_by_enumeration([[0, 2, 4, 6], [1, 3, 5, 7]])
    config = Config(topology=topology_file(2, 4), record=folder, record_bytes=max_bytes)
    layers, rank = [Dispatcher(8, group, config, f"layer{i}") for i in range(2)], group.rank()
    for step in range(12):
        ids = torch.from_numpy(routing_of(step).expert_ids[rank])
        layers[step % 2].dispatch(torch.ones(len(ids), 16), ids, torch.ones(ids.shape))
    traffic = hotspot(4, 100, 0.9)
    splits = traffic[:, rank].tolist(), traffic[rank].tolist()
    nimble_moe.all_to_all(torch.ones(sum(splits[1])), *splits, group, config=config)
    close_all()


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    run_ranks(8, record, folder := tmp_path_factory.mktemp("recordings"), 1 << 20)
    return folder


@pytest.fixture
def run_folder(recorded, tmp_path):
    return shutil.copytree(next(recorded.glob("*group1*")), tmp_path / "run")


def test_a_recording_holds_what_was_routed(run_folder):
    found = read_recording(run_folder / "rank00003.nimble")
    assert (len(found), found.topology.placement) == (13, ((0, 1), (0, 3), (1, 1), (1, 3)))
    for step in range(12):
        layer, routing, row_bytes, _ = found[step]
        assert (layer, routing.num_experts, row_bytes) == (f"layer{step % 2}", 8, 64)
        assert all(map(np.array_equal, routing.expert_ids, routing_of(step).expert_ids))
    assert np.array_equal(found[12].workload, 4 * hotspot(4, 100, 0.9))


def test_a_recording_of_version_1_still_opens():
    found = read_recording(Path(__file__).with_name("recording-v1"))
    assert (len(found), found.measured_topology().overrides) == (2, (("node1.nic0", 1e9),))
    assert [ids.tolist() for ids in found[0].workload.expert_ids] == [[[0, 3]], [[2, -1], [1, 0]]]
    assert found[1].workload.tolist() == [[0, 512], [1024, 0]]
    times = [(call.measured_seconds, call.predicted_seconds) for call in found.summaries]
    assert times == [(None, None)] * 2


def record_with_delays(folder):
    """Rank 1 is late with the rows of the calls 4 and 7. Every third call is also recomputed."""
    select, delay = RouteSelector.select, 0

    def select_late(*args):
        time.sleep(delay)
        return select(*args)

    RouteSelector.select = select_late
    gathers = {}
    for name, settings in {
        "unrecorded": {},
        "tuned": {"record": folder / "tuned"},
        "untuned": {"record": folder / "untuned", "guard": False, "monitor": False},
        "observed": {"record": folder / "observed", "observe": True},
    }.items():
        dispatcher = Dispatcher(2, config=Config(topology=topology_file(2, 1), **settings))

        def layer(tokens, dispatcher=dispatcher):
            routed = dispatcher.dispatch(tokens, torch.tensor([[0, 1]]), torch.ones(1, 2))
            return dispatcher.combine(routed.tokens.sin(), routed)

        before = nimble_moe.metrics()["nimble/count_gathers"]
        for call in range(1, 10):
            tokens = torch.ones(1, 4, requires_grad=True)
            is_late = call in (4, 7) and dist.get_rank() == 1 and name.endswith("tuned")
            delay = 0.3 if is_late else 0
            output = (
                checkpoint(layer, tokens, use_reentrant=False) if call % 3 == 0 else layer(tokens)
            )
            delay = 0
            output.sum().backward()
        gathers[name] = nimble_moe.metrics()["nimble/count_gathers"] - before
    close_all()
    return gathers


def test_each_time_is_recorded_for_the_call_that_took_it(tmp_path):
    gathers, _ = run_ranks(2, record_with_delays, tmp_path, timeout=90)
    assert gathers["tuned"] == gathers["untuned"] == gathers["unrecorded"]
    for name in ("tuned", "untuned"):
        calls = read_recording(tmp_path / name).summaries
        measured = {call.number: call.measured_seconds for call in calls if call.measured_seconds}
        # The first exchange sets up connections, and no later call holds the last one's time.
        assert (len(calls), list(measured)) == (9, list(range(2, 9)))
        assert min(measured[4], measured[7]) >= 0.3 > np.median(list(measured.values()))
        assert any(call.predicted_seconds for call in calls)
    observed = read_recording(tmp_path / "observed").summaries
    assert [call.measured_seconds for call in observed] == [None] * 9


def test_a_topology_of_the_wrong_size_is_named_as_the_cause(tmp_path):
    facts = {"call": 1, "layer": "", "experts": 0, "row_bytes": 1, "slow": {}}
    for rank in range(2):
        header = recording.encode_header(Topology.load("paper"), [0, 1], rank)
        frame = recording.encode_frame(facts, np.ones(2, np.int64))
        (tmp_path / f"{rank}.nimble").write_bytes(header + frame)
    with pytest.raises(NimbleError, match="topology has 8 ranks, but its group has 2"):
        read_recording(tmp_path)


def test_after_a_crash_the_whole_calls_remain(run_folder):
    path, lengths = run_folder / "rank00005.nimble", set()
    data = path.read_bytes()
    for end in range(0, len(data), 7):
        path.write_bytes(data[:end] + bytes(end % 50))
        try:
            found = read_recording(run_folder)
            lengths.add(len([found[call] for call in range(len(found))]))
        except NimbleError as error:
            assert "cut off" in str(error) or "No call is whole" in str(error)
    assert lengths >= set(range(1, 13))
    path.write_bytes(data + struct.pack("<II", 99, 0))  # of the next frame, only its length is left
    assert len(read_recording(run_folder)) == 13


def test_a_recording_keeps_to_its_cap(tmp_path):
    run_ranks(8, record, tmp_path, 6000)
    for folder in tmp_path.iterdir():
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 6000
        assert 0 < len(read_recording(folder)) < 12


def gathers_around_the_end(folder):
    def gathers(config, calls):
        before = nimble_moe.metrics()["nimble/count_gathers"]
        for _ in range(calls):
            sent = torch.full((2,), dist.get_rank())
            assert nimble_moe.all_to_all(sent, config=config).tolist() == [0, 1]
        return nimble_moe.metrics()["nimble/count_gathers"] - before

    def write():
        for each in list(recorder._open_recorders):
            each._write()

    counts = []
    for max_bytes in (4000, 1 << 20):
        config = Config(record=folder / str(max_bytes), record_bytes=max_bytes)
        gathers(config, 50)
        write()
        if max_bytes > 4000:  # the recording goes on until rank 1 alone finds its file removed
            counts.append(gathers(config, 50))
            if dist.get_rank() == 1:
                next(Path(config.record).glob("*/rank00001.nimble")).unlink()
            gathers(config, 1)
            write()
        gathers(config, 50)
        counts.append(gathers(config, 50))
    return counts, nimble_moe.metrics()["nimble/health/direct_groups"]


def test_all_ranks_stop_gathering_when_a_recording_ends(tmp_path):
    assert run_ranks(2, gathers_around_the_end, tmp_path, timeout=90) == [([0, 50, 0], 0)] * 2
    assert 0 < len(read_recording(tmp_path / "4000")) < 50


def test_what_is_not_one_whole_recording_is_refused(recorded, run_folder, monkeypatch):
    with pytest.raises(NimbleError, match="holds 2 recordings"):
        read_recording(recorded)
    (run_folder / "rank00007.nimble").unlink()
    with pytest.raises(NimbleError, match="lacks rank 7"):
        read_recording(run_folder)
    monkeypatch.setattr(recording, "FORMAT_VERSION", 0)
    with pytest.raises(NimbleError, match=r"version 1\. Upgrade"):
        read_recording(run_folder)


def test_the_hidden_files_of_macos_are_passed_over(run_folder):
    for folder in (run_folder, run_folder.parent, run_folder.with_name("__MACOSX")):
        folder.mkdir(exist_ok=True)
        (folder / "._rank00001.nimble").write_bytes(b"\0\5\x16\7")
    assert len(read_recording(run_folder)) == len(read_recording(run_folder.parent)) == 13


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        (lambda path: shutil.rmtree(path.parent), "it has been removed"),
        (Path.unlink, "it has been removed"),
        (lambda path: path.write_bytes(b""), "another program has changed it"),
    ],
)
def test_a_recording_that_is_removed_is_not_made_again(tmp_path, caplog, mishap, reason):
    def state():
        return {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")}

    path = tmp_path / "run" / "rank00000.nimble"
    writer = Recorder(path, b"header", 1 << 20, lambda: True)
    writer.add({"experts": 0}, torch.ones(2, dtype=torch.int64))
    writer._write()
    assert path.read_bytes().startswith(b"header") and not writer.has_stopped
    mishap(path)
    before = state()
    writer.add({"experts": 0}, torch.ones(2, dtype=torch.int64))
    writer.close()
    assert state() == before and reason in caplog.text


@pytest.mark.parametrize(
    ("changes", "data", "message"),
    [
        ({"experts": 2**34}, 4, "17179869184 experts, and may have 1,048,576"),
        ({"experts": 1e999}, 4, "is damaged"),
        ({"row_bytes": 10**30}, 4, "out of range"),
        ({"shape": [1 << 24, 8]}, 4, "unpacks to 268,435,456 numbers"),
        ({"shape": [1 << 23, 8], "dtype": "<i8"}, 4, "unpacks to over 256 MiB"),
        ({"shape": [-1, 2]}, 4, "no array of integers"),
        ({}, 1 << 20, "not have the size that it states"),
    ],
)
def test_a_call_past_a_limit_is_refused_before_it_is_unpacked(tmp_path, changes, data, message):
    facts = {"call": 1, "layer": "a", "experts": 4, "row_bytes": 8, "slow": {}}
    facts |= {"dtype": "<i2", "shape": [1, 2]} | changes
    body = zlib.compress(json.dumps(facts).encode() + b"\n" + bytes(data))
    topology = read_recording(Path(__file__).with_name("recording-v1")).topology
    for rank in range(2):
        start = recording.encode_header(topology, [0, 1], rank)
        frame = struct.pack("<II", len(body), zlib.crc32(body)) + body
        (tmp_path / f"{rank}.nimble").write_bytes(start + frame)
    with pytest.raises(NimbleError, match=message):
        read_recording(tmp_path)[0]


def test_an_endless_file_is_no_recording_and_no_report(run_folder, tmp_path, capsys):
    os.mkfifo(run_folder / "more.nimble")
    for source, message in [(run_folder, "not a regular file"), ("/dev/zero", "limit of 64 MiB")]:
        assert main(["report", str(source), "-o", str(tmp_path / "out.html")]) == 2
        assert message in capsys.readouterr().err


def test_simulate_replays_it_on_its_own_topology(run_folder, capsys):
    assert main(["simulate", str(run_folder), "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert case["over_direct"] > 1 and list(case["pictures"]["experts"]) == ["layer0", "layer1"]
    assert main(["simulate", str(run_folder), "--topology", "h100"]) == 2
    assert "recorded on 4 ranks" in capsys.readouterr().err


def write_recording(folder, preset):
    """Write what a job would record on hosts with awkward names, and with one slow NIC."""
    topology = Topology.load(preset)
    hosts = (HOST, *(f"$host{node}" for node in range(1, topology.nodes)))
    ranks, experts = topology.ranks, max(topology.ranks, 32)
    routings = [skewed(i, [4096 // ranks * 4] * ranks, zipf(i, experts, 0.5), 8) for i in range(2)]
    folder.mkdir()
    for rank in range(ranks):
        data = recording.encode_header(replace(topology, hosts=hosts), list(range(ranks)), rank)
        for call, routing in enumerate(routings):
            facts = {
                "call": call,
                "layer": f"$<i>{call}$_",
                "experts": experts,
                "row_bytes": 1 << 18,
            }
            facts["times"] = [[call - 1, 2000, 1000]]
            data += recording.encode_frame(
                facts | {"slow": {"node0.nic1": 1e10}}, routing.expert_ids[rank]
            )
        (folder / f"{rank}.nimble").write_bytes(data)
    return folder


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("preset", ["paper", "h100:32"])
def test_the_report_stands_alone_and_names_stay_text(tmp_path, preset):
    output = tmp_path / "report.html"
    assert main(["report", str(write_recording(tmp_path / "<i>", preset)), "-o", str(output)]) == 0
    page = Page(output.read_text())
    assert f"Hosts: {HOST}, $host1" in page.text and "simulated" in page.text
    assert (page.tags.count("img"), page.tags.count("b")) == (6, 2)
    assert not {"script", "i"} & set(page.tags)
    assert all(address.startswith("data:") for address in page.addresses)
    if not (browser := shutil.which("chromium")):
        return
    command = [
        browser,
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-sync",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-logging=stderr",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
    ]
    shown = subprocess.run([*command, output.as_uri()], capture_output=True, text=True, timeout=90)
    assert HOST in Page(shown.stdout).text and not re.search("CONSOLE", shown.stderr)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be read"),
        ("[]", "has no cases"),
        ('{"version": 9, "cases": [1]}', "Upgrade"),
        ('{"version": 1, "cases": [1]}', "is damaged"),
    ],
)
def test_report_refuses_other_files(tmp_path, capsys, text, message):
    (tmp_path / "in.json").write_text(text)
    assert main(["report", str(tmp_path / "in.json"), "-o", str(tmp_path / "out.html")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out.html").exists()
