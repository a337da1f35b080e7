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
    """Return the GB/s of each link that a send crosses, by the link's name."""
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


def test_comments_fences_and_quoted_numbers_are_accepted(tmp_path):
    typed = DOCUMENT | {"version": "1", "nodes": "2", "gpus_per_node": 4.0}
    text = json.dumps(typed, indent=1).replace('"mesh"', '" Mesh"').removesuffix("\n}")
    (tmp_path / "typed").write_text(f"```json\n// ours\n{text}, # the last\n}}\n```\n")
    assert Topology.load(tmp_path / "typed") == Topology.from_dict(DOCUMENT)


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
    assert (topology := Topology.load(name, ranks=32)).ranks == 32
    assert Topology.from_dict(json.loads(json.dumps(topology.to_dict()))) == topology


def test_a_version_1_file_opens_whole_and_is_written_as_version_1():
    topology = Topology.from_dict(DOCUMENT | {"version": 1})
    overrides = (("node0.nic1", 12.5e9), ("node1.gpu0-gpu3", 60e9))
    assert topology == Topology(2, 4, "mesh", 120e9, 4, 50e9, overrides)
    assert topology.to_dict()["version"] == 1


@pytest.mark.parametrize(
    ("source", "sender", "receiver", "crossed"),
    [
        ("paper", 1, 6, {"node0.gpu1>gpu2": 120, "node0.nic2 out": 50, "node1.nic2 in": 50}),
        ("dgx1", 0, 3, {"node0.gpu0>gpu3": 50}),
        ("dgx1", 0, 7, {"node0.pcie0 out": 12.8, "node0.pcie7 in": 12.8}),
        ("gb200", 0, 71, {"node0.gpu0 out": 900, "node17.gpu3 in": 900}),
        ("gb200", 0, 72, {"node0.nic0 out": 50, "node18.nic0 in": 50}),
        (
            "h100-nvlink-256",
            0,
            9,
            {
                "node0.gpu0 out": 450,
                "node0.trunk out": 1800,
                "node1.trunk in": 1800,
                "node1.gpu1 in": 450,
            },
        ),
        (
            "testbed-leaf-spine",
            0,
            4,
            {
                "node0.nic0 out": 0.009,
                "leaf0 up": 0.009,
                "leaf1 down": 0.009,
                "node2.nic0 in": 0.009,
            },
        ),
        (
            "testbed-dragonfly",
            6,
            0,
            {"node3.nic0 out": 0.009, "group3>group0": 0.006, "node0.nic0 in": 0.009},
        ),
    ],
)
def test_what_a_send_crosses(source, sender, receiver, crossed):
    assert rates(Topology.load(source), sender, receiver) == crossed


@pytest.mark.parametrize("text", ["400 Gb/s", "400Gbps", "50 GB/s", "400 Gbit/s", "5e4 MB/s"])
def test_ways_to_write_a_rate(text):
    assert parse_rate(text, "it") == 50e9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"node": 2}, "Did you mean 'nodes'"),
        ({"nodes": 0}, "whole number from 1"),
        ({"nodes": True}, "whole number"),
        ({"version": 3}, "Upgrade nimble-moe"),
        ({"nvlink": {"kind": "ring", "bandwidth": "1 GB/s"}}, "mesh, switch"),
        ({"nvlink": {"kind": "mesh"}}, 'Add "bandwidth"'),
        ({"nics": {"per_node": 4, "bandwidth": 400}}, "not a rate with a unit"),
        ({"nics": {"per_node": 4, "bandwidth": "400 gbps"}}, "bits or bytes"),
        ({"links": {"node0.nic4": "1 GB/s"}}, "no link 'node0.nic4'"),
        ({"links": {"node0.nic0": "0 GB/s"}}, "must be between"),
        ({"network": {"kind": "dragonfly"}}, 'Add "nodes_per_group" and "bandwidth"'),
        ({"network": {"kind": "rail", "pxn": False}}, "cannot send across pure rails"),
        ({"network": {"kind": "rail_spine", "oversubscription": "2:1"}}, "such as 2 for 2:1"),
        ({"nvlink": {"kind": "none"}, "links": {}}, 'Add "bandwidth" to "pcie"'),
        ({"nvlink_domains": {"nodes_per_domain": 2}}, "only through switches"),
        ({"nics": DOCUMENT["nics"] | {"of_gpu": [[0], [0, 1], [2], [3]]}}, "same NICs"),
        ({"ranks": ["node0.gpu0", "node0.gpu0"]}, "its own GPU"),
        ({"odd_nodes": {"2": {"gpus_per_node": 1}}}, "from 0 to 1"),
    ],
)
def test_a_bad_document_names_its_cause(change, message):
    with pytest.raises(NimbleError, match=message):
        Topology.from_dict(DOCUMENT | change)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('{"nodes": 1', "not valid JSON"),
        ("[{}]", "Expected an object"),
        ('{"nodes": 1, "nodes": 2}', "appears twice"),
        (" " * 2_000_000, "over 1 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_file_names_itself_and_its_cause(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(NimbleError, match=f"bad.json.*{message}"):
        Topology.load(tmp_path / "bad.json")


def test_an_unknown_preset_suggests_one():
    with pytest.raises(NimbleError, match="Did you mean 'h100'"):
        Topology.load("h10")
