"""Topology files, presets and rates."""

import json

import pytest

from nimble_moe import NimbleError, Topology
from nimble_moe.topology.presets import PRESETS
from nimble_moe.topology.rates import parse_rate

DOCUMENT = {
    "nodes": 2,
    "gpus_per_node": 4,
    "nvlink": {"kind": "mesh", "bandwidth": "120 GB/s"},
    "nics": {"per_node": 4, "bandwidth": "400 Gb/s"},
    "links": {"node0.nic1": "100 Gb/s", "node1.gpu3-gpu0": "60 GB/s"},
}


def rates(topology, sender, receiver):
    return {link.name: link.rate / 1e9 for link in topology.links(sender, receiver)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_links_and_their_overrides(tmp_path, encoding):
    path = tmp_path / "cluster.json"
    path.write_text(json.dumps(DOCUMENT, indent=1), encoding, newline="\r\n")
    topology = Topology.load(path)
    assert rates(topology, 1, 6) == {"node0.nic1 out": 12.5, "node1.nic2 in": 50}
    assert rates(topology, 0, 3) == {"node0.gpu0>gpu3": 120}
    assert rates(topology, 7, 4) == {"node1.gpu3>gpu0": 60}
    assert Topology.from_dict(topology.to_dict()) == topology


def test_switches_and_any_number_of_nics():
    assert rates(Topology.load("h100"), 0, 5) == {"node0.gpu0 out": 450, "node0.gpu5 in": 450}
    few, many = (
        Topology.from_dict(DOCUMENT | {"nics": {"per_node": count, "bandwidth": "50 GB/s"}})
        for count in (2, 8)
    )
    assert rates(few, 1, 6) == {"node0.nic0 out": 50, "node1.nic1 in": 50}
    assert rates(many, 0, 7) == {"node0.nic0+nic1 out": 25, "node1.nic6+nic7 in": 100}


@pytest.mark.parametrize("name", PRESETS)
def test_presets_take_a_node_count_or_fit_the_job(name):
    assert Topology.load(f"{name}:3").nodes == 3
    assert Topology.load(name, ranks=32).ranks == 32


@pytest.mark.parametrize("text", ["400 Gb/s", "400Gbps", "50 GB/s", "400 Gbit/s", "5e4 MB/s"])
def test_ways_to_write_a_rate(text):
    assert parse_rate(text, "it") == 50e9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"node": 2}, "Did you mean 'nodes'"),
        ({"nodes": 0}, "whole number from 1"),
        ({"nodes": True}, "whole number"),
        ({"version": 2}, "Upgrade nimble-moe"),
        ({"nvlink": {"kind": "ring", "bandwidth": "1 GB/s"}}, "mesh, switch"),
        ({"nvlink": {"kind": "mesh"}}, 'Add "bandwidth"'),
        ({"nics": {"per_node": 4, "bandwidth": 400}}, "not a rate with a unit"),
        ({"nics": {"per_node": 4, "bandwidth": "400 gbps"}}, "bits or bytes"),
        ({"links": {"node0.nic4": "1 GB/s"}}, "no link 'node0.nic4'"),
        ({"links": {"node0.nic0": "0 GB/s"}}, "must be between"),
    ],
)
def test_a_bad_document_names_its_cause(change, message):
    with pytest.raises(NimbleError, match=message):
        Topology.from_dict(DOCUMENT | change)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "Expected an object"),
        ('{"nodes": 1, "nodes": 2}', "appears twice"),
        (" " * 2_000_000, "over 1 MiB"),
    ],
    ids=range(4),
)
def test_a_bad_file_names_itself_and_its_cause(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(NimbleError, match=f"bad.json.*{message}"):
        Topology.load(tmp_path / "bad.json")


def test_an_unknown_preset_suggests_one():
    with pytest.raises(NimbleError, match="Did you mean 'h100'"):
        Topology.load("h10")
