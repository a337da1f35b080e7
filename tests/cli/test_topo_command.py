"""nimble-moe topo, on files as people paste and save them."""

import json

import pytest

from nimble_moe import Topology
from nimble_moe.cli import main
from tests.topology.machines import SAMPLES, Machine, needs_samples, table

EXPECTED = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.is_dir() else {}
XML = """<system version="1"><cpu numaid="0"><pci busid="ff:01" class="0x060400">
<pci busid="0a" class="0x030200"><gpu sm="80"><nvlink target="0b" count="12"/></gpu></pci>
<pci busid="0b" class="0x030200"><gpu sm="80"><nvlink target="0a" count="12"/></gpu></pci>
<pci busid="0c" class="0x020700"><nic><net name="[red]ib0" speed="200000"/></nic></pci>
</pci></cpu></system>"""
FORMS = {
    "clean": lambda text: text.encode(),
    "spaces": lambda text: text.expandtabs().encode(),
    "squeezed": lambda text: "\n".join(
        " ".join(line.split()) for line in text.split("\n")
    ).encode(),
    "colour": lambda text: text.replace("\tGPU0", "\t\x1b[4mGPU0", 1).encode(),
    "prompts": lambda text: f"me@GPU0:~$ cat it\n{text}\n\x1b[01;32mme@box\x1b[0m:~$ ".encode(),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "srun -l": lambda text: "".join(f" 7: {line}\n" for line in text.splitlines()).encode(),
    "pdsh": lambda text: "".join(f"gpu-1: {line}\n" for line in text.splitlines()).encode(),
    "no legend": lambda text: text.partition("Legend:")[0].encode(),
}


def cut(text, width):
    return "\n".join(line.expandtabs()[:width] for line in text.splitlines())


def summary(capsys, path, *options):
    assert main(["topo", str(path), "--json", *map(str, options)]) == 0
    return json.loads(capsys.readouterr().out)


def check_every_form(capsys, folder, text, expected):
    rails = set()
    for name, form in FORMS.items():
        (folder / "pasted").write_bytes(form(text))
        found = summary(capsys, folder / "pasted")
        assert {key: found[key] for key in expected} == expected, name
        rails.add(Topology.from_dict(found["topology"]).usual_node.nics_of_gpu)
    assert len(rails) == 1


@needs_samples
@pytest.mark.parametrize("name", EXPECTED)
def test_real_machines(name, tmp_path, capsys):
    check_every_form(capsys, tmp_path, (SAMPLES / name).read_text(), EXPECTED[name])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (table(), (4, "mesh", 6, 4)),
        (table(8, "NV18", 2), (8, "switch", 28, 2)),
        (table(2, "PHB", 0), (2, "none", 0, 0)),
        (table(1, "", 1), (1, "none", 0, 1)),
        (XML, (2, "mesh", 1, 1)),
    ],
    ids=range(5),
)
def test_made_up_machines(text, expected, tmp_path, capsys):
    keys = ("gpus", "nvlink", "nvlink_pairs", "nics")
    check_every_form(capsys, tmp_path, text, dict(zip(keys, expected, strict=True)))


def test_what_is_saved_loads_and_what_is_shown_stays_text(tmp_path, capsys):
    (tmp_path / "box.xml").write_text(XML)
    source, saved = f"{tmp_path}/box.xml:3", tmp_path / "cluster.json"
    assert main(["topo", source, "--nic-bandwidth", "100 Gb/s", "--save", str(saved)]) == 0
    assert "[red]ib0 at 100 Gb/s" in capsys.readouterr().out
    topology = Topology.load(saved, ranks=6)
    assert (topology.nic_rate, topology.nvlink_rate) == (12.5e9, 300e9)
    assert json.loads(saved.read_text())["version"] == 2
    assert Topology.load(tmp_path / "box.xml", ranks=8).nodes == 4


def test_saving_expands_a_tilde_and_never_overwrites_the_source(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "table").write_text(table() + table(nics=2))
    assert main(["topo", "~/table", "--nic-bandwidth", "8 Gb/s", "--save", "~/saved"]) == 0
    assert [Topology.load("~/saved").nic(rank, "in").rate for rank in (0, 4)] == [1e9, 1e9]
    assert main(["topo", "~/table:2", "--save", str(tmp_path / "table")]) == 2
    assert "overwrite the source" in capsys.readouterr().err


def test_this_machine(tmp_path, monkeypatch, capsys):
    Machine(tmp_path, table()).install(monkeypatch)
    assert main(["topo"]) == 0 and "mlx5_3 at 400 Gb/s" in capsys.readouterr().out
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["topo"]) == 2 and "Name a preset or a file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("\n".join(table().splitlines()[:3]), [], "no row for GPU2"),
        (table().replace("NODE\t", "", 1), [], "The row of GPU0 has 7 connections"),
        (cut(table(), 48), [], "no column for 'MLX5_1'"),
        (cut(table(), 48).partition("\nmlx5")[0], [], "may be cut short"),
        ("".join(2 * line for line in table().splitlines(True)), [], "srun -l or pdsh"),
        (table().replace("NV6", "NV4", 1), [], "GPU0 has NV4 to GPU1, which has NV6 back"),
        (table(257, nics=0), [], "at most 256 GPUs"),
        (XML[:-30], [], "broken or cut short"),
        (XML.replace('"12"', '"many"'), [], "A number in the XML"),
        ("<system></system>", [], "NCCL_TOPO_DUMP_FILE"),
        (table(), ["--gpu", "gb20"], "Did you mean 'gb200'"),
        (XML, ["--gpu", "gb200"], "Only a table from nvidia-smi"),
        (table(), ["--nic-bandwidth", "400 gbps"], "bits or bytes"),
    ],
    ids=range(13),
)
def test_bad_files(text, options, message, tmp_path, capsys):
    (tmp_path / "pasted").write_text(text)
    assert main(["topo", str(tmp_path / "pasted"), *options]) == 2
    assert message in capsys.readouterr().err
