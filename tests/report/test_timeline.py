"""The timeline of a recording: its figures, its sentences and its picture."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from nimble_moe import Config, NimbleError, Topology
from nimble_moe.cli import main, report
from nimble_moe.group.recording import GroupRecording
from nimble_moe.report.timeline import build_timeline, describe_timeline
from nimble_moe.report.timeline_chart import draw_timeline
from nimble_moe.workloads import recording
from tests.health.test_controller import FAULTS, SimulatedGroup
from tests.support.ranks import topology_file
from tests.telemetry.test_recording import Page

NIC = "node1.nic0"


@pytest.fixture
def write(tmp_path):
    """Record all-to-alls of 1 MB from each rank to each. By default, two NICs carry 1 MB/s."""
    two_nodes = Topology.load(topology_file(2, 1, nic=1000, folder=tmp_path))
    two_nodes = replace(two_nodes, hosts=("gpu-a", "gpu-b"))

    def write(num_calls, facts_at, num_layers=1, topology=two_nodes):
        frames = b""
        for call in range(1, num_calls + 1):
            layer = f"layer{(call - 1) % num_layers}"
            facts = {"call": call, "layer": layer, "experts": 0, "row_bytes": 1, "slow": {}}
            frames += recording.encode_frame(facts | facts_at(call), np.full(topology.ranks, 10**6))
        for rank in range(topology.ranks):
            header = recording.encode_header(topology, list(range(topology.ranks)), rank)
            (tmp_path / f"{rank}.nimble").write_bytes(header + frames)
        return recording.read_recording(tmp_path)

    return write


def slow_if(is_slow):
    return {"slow": {NIC: 250e3} if is_slow else {}}


def page_text(source, folder):
    assert main(["report", str(source), "-o", str(folder / "out.html")]) == 0
    return Page((folder / "out.html").read_text()).text


def test_the_page_says_when_a_link_went_bad_and_when_it_recovered(write, tmp_path):
    def facts_at(call):
        """The NIC fails at call 6, loses its traffic at 10, and is confirmed as slow at 13."""
        timed = call - 1
        measured = 4000 if 6 <= timed < 20 and timed != 8 else 1100
        return slow_if(13 <= call < 20) | {
            "suspects": [NIC] * (10 <= call < 13 or call == 25),  # the latter is a false alarm
            "times": [[timed, measured, 4000 if 10 <= timed < 20 else 1000]],
            "unix_time": 86_400 + call,
        }

    text = page_text(write(40, facts_at, num_layers=2).folder, tmp_path)
    assert (
        "node1.nic0 on gpu-b fell to 250 kB/s, which is 25.0% of its 1 MB/s. It went bad at about "
        "call 6 (call 3 of layer1, 1970-01-02 00:00:06 UTC), when calls began to overrun their "
        "predictions. The job found it at call 10, and saw it recover at call 20 (call 10 of "
        "layer1, 1970-01-02 00:00:20 UTC).Over 39 timed call(s), the job measured a median of "
        "1.10 ms for a forward dispatch or an all-to-all, where its cost model predicted 1.00 ms."
    ) in text
    assert "Calls 1 to 40 are simulated" in text


@pytest.mark.parametrize("fault", ["a NIC", "an NVLink", "an uplink"])
def test_a_fault_that_the_controller_finds_is_dated_to_its_call(tmp_path, fault):
    topology, (cable,), how = FAULTS[fault]
    group, ranks = SimulatedGroup(topology, **how), list(range(topology.ranks))
    writers = {}
    for rank in ranks:
        transport = SimpleNamespace(
            global_ranks=ranks, rank=rank, size=len(ranks), is_alive=lambda: True
        )
        writer = GroupRecording(transport, Config(record=tmp_path), group.health)
        writers[writer] = writer.start("run", topology)
    steered, named = [], []
    for position in range(70):
        group.shares = {cable: 0.25} if 10 <= position < 40 else {}
        seconds, (_, prediction, _) = group.step(), group.pending[-1]
        steered += [position] * bool(group.controller.shares)
        named += [position] * bool(group.health.links)
        for writer, recorder in writers.items():
            writer.add_call("", np.ones(len(ranks), np.int64), num_experts=0, row_bytes=1)
            recorder.add_times(recorder.pop_added_call(), seconds, prediction.seconds)
    for recorder in writers.values():
        recorder.close()
    (link,) = build_timeline(recording.read_recording(tmp_path)).links
    assert (link.name, link.periods) == (cable, [(10, steered[0], steered[-1] + 1)])
    assert steered[0] < named[0] and link.shares.min() == pytest.approx(0.25, 0.25)


def test_each_call_is_replayed_on_the_links_as_they_were_then(write):
    found = write(8, lambda call: slow_if(call >= 6))  # a call takes 1 s, and then 4 s
    (whole,), (end,) = (report._replay(found, steps)["cases"] for steps in (64, 4))
    seconds = [case["entrants"]["direct"]["total_seconds"] for case in (whole, end)]
    assert seconds == pytest.approx([5 + 3 * 4, 1 + 3 * 4], rel=0.01)
    assert [whole["lp_bound_seconds"], end["lp_bound_seconds"]] == pytest.approx([1, 4])
    assert end["busiest"]["slow"] and not whole["busiest"]["slow"]
    assert end["replay"]["first"] == 5 < end["replay"]["median"]


def test_the_picture_puts_each_figure_at_its_call(write):
    def facts_at(call):
        timed = call - 1
        return slow_if(call >= 6) | {"times": [[timed, 1000 * timed, None if timed == 3 else 500]]}

    link, times = draw_timeline(build_timeline(write(10, facts_at))).axes
    shares, edges, _ = link.patches[0].get_data()
    assert (shares.tolist(), edges.tolist()) == ([1, 0.25], [0.5, 5.5, 10.5])
    assert link.get_title("right") == "found at call 6, slow at the end"
    measured, predicted = times.lines
    np.testing.assert_allclose(measured.get_xydata(), [[call, call] for call in range(1, 10)])
    np.testing.assert_allclose(predicted.get_ydata(), [0.5, 0.5, np.nan, *[0.5] * 6])


def test_a_long_recording_keeps_its_brief_events(write):
    def facts_at(call):
        is_slow = call == 500 or (call > 2900 and call % 2)
        return slow_if(is_slow) | {"times": [[call - 1, 9000 if call == 777 else 1000, 1000]]}

    timeline = build_timeline(write(3000, facts_at, num_layers=61))
    paragraph = describe_timeline(timeline)[0]
    assert "slow 51 times" in paragraph and "went bad" not in paragraph
    assert "slow at call 500 (call 9 of layer11)" in paragraph
    assert "slow at call 2,999" in paragraph
    link, times = draw_timeline(timeline).axes
    assert link.patches[0].get_data().edges[1:3].tolist() == [499.5, 500.5]
    assert times.get_title("right") == "a point is the mean of 61 calls"
    assert times.get_ylim()[1] > 9


def test_slow_calls_that_no_link_explains_are_dated_too(write):
    def facts_at(call):
        return {
            "times": [[call - 1, 3600 if call - 1 in (3, 18, 19, *range(21, 26)) else 1200, 1000]]
        }

    links, overrun, _ = describe_timeline(build_timeline(write(30, facts_at)))
    assert "no slow link" in links
    assert overrun.startswith(
        "From call 18 to call 25, calls took 3.6 times their predicted time, where 1.2 was usual."
    )


def test_of_many_slow_links_the_worst_are_shown(write):
    rates = {f"node0.nic{nic}": 1e9 * (8 - nic) for nic in range(8)}
    found = write(1, lambda call: {"slow": rates}, topology=Topology.load("h100:2"))
    timeline = build_timeline(found)
    assert [link.name for link in timeline.links] == list(rates)[:1:-1]
    assert "2 more link(s)" in describe_timeline(timeline)[-2]


def test_a_healthy_job_without_times_gets_sentences_and_no_picture(write):
    timeline = build_timeline(write(3, lambda call: {}))
    links, times = describe_timeline(timeline)
    assert links == "The job found no slow link in calls 1 to 3." and "no measured times" in times
    assert draw_timeline(timeline) is None


def test_a_recording_of_the_first_release_gets_its_links_and_no_times(tmp_path):
    text = page_text(Path(__file__).parents[1] / "telemetry/recording-v1", tmp_path)
    assert "fell to 1 GB/s" in text and "still slow at the end" in text
    assert "no measured times" in text and "2 replayed calls, from a file of 2" in text


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"slow": {"node7.nic0": 1.0}}, "slow link 'node7.nic0' that its group does not use"),
        ({"slow": {NIC: 0}}, "rate is out of range"),
        ({"times": [[1, -1, 1]]}, "time is out of range"),
        ({"times": [[1, 1, float("nan")]]}, "time is out of range"),
        ({"times": [[1, "1"]]}, "is damaged"),
        ({"unix_time": 1e30}, "date is out of range"),
        ({"suspects": 5}, "is damaged"),
    ],
)
def test_bad_links_and_times_are_refused(write, facts, message):
    with pytest.raises(NimbleError, match=message):
        build_timeline(write(2, lambda call: facts))
