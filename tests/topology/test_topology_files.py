"""Tables and XML as terminals and launchers mangle them, and files over the size limits."""

import json
import random
import textwrap
import time

import pytest

from nimble_moe import NimbleError, Topology
from tests.topology.machines import CASES, SAMPLES, needs_cases, table

LEGEND = """
Legend:

  X    = Self
  NODE = Connection traversing PCIe as well as the interconnect within a NUMA node
  PHB  = Connection traversing PCIe as well as a PCIe Host Bridge (typically the CPU)
"""
TABLE = table(8, "NV18", 12) + LEGEND


@pytest.fixture
def load(tmp_path):
    def load(text, suffix="", **options):
        (tmp_path / "pasted").write_text(text)
        return Topology.load(f"{tmp_path}/pasted{suffix}", **options)

    return load


def wrap_lines(text, width):
    """Return the lines that a terminal of this width shows."""
    lines = text.expandtabs().splitlines()
    return [line[at : at + width] for line in lines for at in range(0, len(line) or 1, width)]


def launcher_output(prefixes, texts):
    """Interleave texts as a launcher does: each line has a prefix, and stays in order."""
    lines = [iter(text.splitlines()) for text in texts]
    turns = [task for task, text in enumerate(texts) for _ in text.splitlines()]
    random.Random(0).shuffle(turns)
    return "".join(f"{prefixes[task]}{next(lines[task])}\n" for task in turns)


def xml_dump(hosts, order=(0, 1)):
    """Make up NCCL's XML for `hosts` hosts, each with the GPUs listed in `order`."""
    gpu = (
        '<pci busid="s{0}" class="0x060400"><pci busid="g{0}" class="0x030200"><gpu dev="{0}" '
        'sm="100"><nvlink count="18" tclass="0x068000"/></gpu></pci><pci busid="n{0}"><nic><net '
        'name="ib{0}" speed="400000"/><net name="unused" net="0"/></nic></pci></pci>\n'
    )
    gpus = "".join(map(gpu.format, order))
    cpus = "".join(f'<cpu host_hash="{host}">\n{gpus}</cpu>\n' for host in range(hosts))
    return f"<system>\n{cpus}</system>\n"


@needs_cases
def test_users_files():
    def case(name, **options):
        return Topology.load(CASES / name, **options)

    assert case("smi-wrapped-80.txt") == Topology.load(SAMPLES / "smi-a100-4nic.txt")
    glued = case("smi-36nic-glued-cells.txt")
    assert (glued.gpus_per_node, glued.nvlink_kind, glued.nics_per_node) == (8, "switch", 36)
    assert glued.usual_node.nics_of(0) == (*range(8), 35)
    assert case("smi-gb200-ansi.txt", gpu="GB200").nvlink_rate == 900e9
    two = case("nccl-oci-gb300-two-hosts.xml")
    assert (two.nodes, two.gpus_per_node, two.nics_per_node, two.domains) == (2, 4, 4, (0, 0))
    assert (two.nvlink_rate, two.nic_rate) == (900e9, 100e9)
    with pytest.raises(NimbleError, match=r"no GPU.*NCCL_TOPO_DUMP_FILE"):
        case("nccl-aws-p5.xml")


@pytest.mark.parametrize("prefix", ["", "gpu-17: "])
def test_a_table_wrapped_at_any_width_reads_the_same(load, prefix):
    want, text = load(TABLE), launcher_output([prefix], [TABLE])
    for width in range(60, 200):
        assert load("\n".join(wrap_lines(text, width))) == want, width
        if not prefix:
            assert load("\n".join(line.rstrip() for line in wrap_lines(text, width))) == want, width
            by_words = (textwrap.fill(line, width) for line in text.splitlines())
            assert load("\n".join(by_words)) == want, width


def test_a_table_cut_at_any_width_is_read_correctly_or_refused(load):
    want, refused = load(TABLE), 0
    for width in range(10, 200):
        try:
            assert load("\n".join(line[:width] for line in TABLE.expandtabs().split("\n"))) == want
        except NimbleError as error:
            refused += "no line is cut" in str(error)
    assert refused > 140


def test_glued_cells_markdown_and_no_first_line(load):
    want = load(TABLE)
    rows = [line.split("\t") for line in TABLE.splitlines()]
    for column in range(1, 20):
        glued = ("\t".join(row[: column + 1]) + "\t".join(row[column + 1 :]) for row in rows)
        assert load("\n".join(glued)) == want, column
    assert load("\n".join(f"| {' | '.join(row)} |" for row in rows)) == want
    assert load(TABLE.partition("\n")[2]) == want
    assert load(table(2, "NV4", 0) + LEGEND).ranks == 2


def test_the_gpu_is_named_by_the_user_or_by_the_file(load):
    assert load(TABLE).nvlink_rate == 450e9 and "--gpu" in load(TABLE).notes[0]
    assert load(TABLE, gpu="b200").nvlink_rate == 900e9
    assert load(f"GPU 0: NVIDIA B200 (UUID: GPU-0f)\n{TABLE}").nvlink_rate == 900e9


def test_the_tables_of_several_hosts(load):
    mixed = launcher_output(["gpu-10: ", "gpu-9: ", "gpu-2: "], [table(nics=2), table(), table()])
    found = load(f"$ pdsh -w gpu-[2,9,10] nvidia-smi topo -m\n{mixed}", ranks=12)
    assert found.hosts == ("gpu-2", "gpu-9", "gpu-10")
    assert [found.node(node).nics for node in range(3)] == [4, 4, 2]
    with pytest.raises(NimbleError, match="3 hosts that differ"):
        load(mixed, ranks=16)
    for text in (launcher_output([" 9: ", "10: "], [TABLE] * 2), TABLE * 2):
        assert load(text) == load(TABLE, ":2") and "taken for 2 nodes" in load(text).notes[-1]
        assert load(text, ":5").nodes == load(text, ranks=40).nodes == 5


def test_xml_of_several_hosts(load):
    assert load(xml_dump(3)).domains == (0, 0, 0)
    assert load(xml_dump(2), ":4").domains == (0, 0, 2, 2)
    assert load(launcher_output(["a: ", "b: "], [xml_dump(2)] * 2)).domains == (0, 0, 2, 2)
    assert load(xml_dump(1) * 2) == load(xml_dump(1), ":2") and not load(xml_dump(1) * 2).domains
    node = load(xml_dump(1, order=(1, 0))).usual_node
    assert [node.nic_name(*node.nics_of(gpu)) for gpu in range(2)] == ["ib0", "ib1"]


def document(**changes):
    return json.dumps(Topology.load("paper").to_dict() | changes)


def test_many_nodes_with_many_links_are_quick(load):
    links = {f"node{node}.nic0": "1 GB/s" for node in range(30_000)}
    text, start = document(nodes=65_536, gpus_per_node=256, links=links), time.process_time()
    assert load(text).nic(256 * 29_999, "out").rate == 1e9
    assert time.process_time() - start < 5


LONG = "k" * 900_000
WIDE = f"<system><cpu>{256 * '<pci><gpu/></pci><pci><nic/></pci>'}</cpu></system>"
UNEVEN = xml_dump(1, range(4)).replace('"18"', '"17"', 2)


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (f"<system><cpu>{'<pci>' * 90_000}{'</pci>' * 90_000}</cpu></system>", "", "over 32 deep"),
        (WIDE.replace("<cpu>", "<cpu>" + "<pci><gpu/></pci>" * 50_000), "", "at most 256 GPUs"),
        (WIDE * 100, "", "pairs of a GPU and a NIC"),
        (UNEVEN, ":65536", "rate of their"),
        (xml_dump(1).replace('"18"', f'"{LONG}"', 1), "", "A number in the XML"),
        (xml_dump(1).replace('"400000"', '"inf"'), "", "A number in the XML"),
        ("[" * 900_000 + "{", "", "not valid JSON"),
        (f'{{"{LONG[:400_000]}": 1, "{LONG[:400_000]}": 2}}', "", "appears twice"),
        (document(nodes=LONG), "", "whole number"),
        (document(links={LONG: "1 GB/s"}), "", "no link"),
        (document(links={"node0.nic0": LONG}), "", "not a rate"),
        (document(links={"node1000000000.nic0": "1 GB/s"}), "", "no link"),
        (document(ranks=[f"node{'1' * 5000}.gpu0"]), "", "its own GPU"),
        (document(odd_nodes={"1" * 5000: {}}), "", "An odd node"),
        (
            document(
                nodes=65_536,
                gpus_per_node=256,
                odd_nodes={
                    "1": {"gpus_per_node": 1} | {"nics": {"per_node": 1, "bandwidth": "1 GB/s"}}
                },
            ),
            "",
            "at most 1048576 GPUs",
        ),
        (TABLE, ":" + "9" * 5000, "node count"),
    ],
    ids=range(16),
)
def test_oversized_input_fails_quickly_with_a_short_message(load, text, suffix, message):
    start = time.process_time()
    with pytest.raises(NimbleError, match=message) as raised:
        load(text, suffix)
    assert time.process_time() - start < 5 and len(str(raised.value)) < 500


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/dev/zero", "over 1 MiB"),
        ("~nobody-here/x", "no such file"),
        ("~nobody-here/x:2", "no such file"),
        ("/", "Is a directory"),
        ("a\0b", "null byte"),
        (LONG, "too long"),
    ],
    ids=range(6),
)
def test_paths_that_name_no_topology(path, message):
    with pytest.raises(NimbleError, match=message) as raised:
        Topology.load(path)
    assert len(str(raised.value)) < 500
