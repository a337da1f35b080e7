"""Reading traffic files: CSV as common tools write it, and files that are bad or too large."""

import io
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from nimble_moe import NimbleError
from nimble_moe.cli import parse
from nimble_moe.workloads import routing
from nimble_moe.workloads.csv_matrix import read_matrix
from nimble_moe.workloads.files import read_steps

CASES = Path(__file__).parents[3] / "shared" / "cases"
MATRIX = [[0, 1500, 2, 70], [30, 0, 2000000, 8], [5, 6, 0, 900], [11, 12, 13, 0]]
RANKS = ["rank0", "rank1", "rank2", "rank3"]


def table(rows=(), columns=(), corner=None, separator=",", cell=str, diagonal="0", matrix=MATRIX):
    """Write `matrix` as CSV. `rows` and `columns` are labels, and `cell` formats a number."""
    header = ([] if corner is None else [corner]) + list(columns)
    lines = [separator.join(header)] if header else []
    for i, row in enumerate(matrix):
        cells = [diagonal if i == j else cell(value) for j, value in enumerate(row)]
        lines.append(separator.join([*rows[i : i + 1], *cells]))
    return "\n".join(lines) + "\n"


def each_line(text, pattern):
    """Reformat each line. In `pattern`, {0} is the line and {1} is its index."""
    return "".join(pattern.format(line, i) + "\n" for i, line in enumerate(text.splitlines()))


def read(text, ranks=4):
    return read_matrix(text.encode(), ranks).tolist()


PLAIN, NAMED = table(), table(RANKS, RANKS, "src")
ORDINARY = {
    "write.csv": table(
        [f'"{i}"' for i in "1234"], [f'"V{i}"' for i in "1234"], '""', diagonal="NA"
    ),
    "write.table": table([f'"{i}"' for i in "1234"], [f'"V{i}"' for i in "1234"], separator=" "),
    "write.csv2": table("1234", RANKS, "", ";", "{},00".format),
    "from 1": table("1234", "1234", ""),
    "from 1, columns": table(columns="1234"),
    "from 1, rows": table("1234"),
    "a number in the corner": table("0123", "0123", "0"),
    "a strided group": table("0246", "0246", "src"),
    "pandas' index": "," + each_line(NAMED, "{1},{0}").removeprefix("0,"),
    "pandas prints": table("0123", "0123", "dst", "  ").replace("\n", "\nsrc\n", 1),
    "margins": each_line(table("0123", "0123", "src") + "All,1,2,3,4", "{},9").replace(
        "3,9", "3,All", 1
    ),
    "blank diagonal": table(diagonal=""),
    "blank diagonal, tabs": table("1234", "1234", "", "\t", diagonal=""),
    "dashes": table(RANKS, RANKS, separator=" ", diagonal="-"),
    "title": "Traffic at step 100\n" + PLAIN,
    "title, spaces": "Traffic at step 100\n" + table(separator=" "),
    "title, labels and spaces": "Traffic at step 100\n" + table(RANKS, separator=" "),
    "title that repeats a word": "rank to rank bytes\n" + table(separator=" "),
    "hosts called target": table(*[[f"target{i}" for i in "0123"]] * 2, ""),
    "totals": table("0123", [*"0123", "Total"], "", matrix=[[*row, sum(row)] for row in MATRIX]),
    "labels as floats": table(*[[f"{i:.18e}" for i in range(4)]] * 2, "nan"),
    "labels on the right": "V1,V2,V3,V4,\n" + each_line(PLAIN, "{0},{1}"),
    "two kinds of label": table(["n0/g0", "n0/g1", "n1/g0", "n1/g1"], RANKS, ""),
    "details": "step,100\nH100 80 GB\n" + NAMED + "Written at,12\n",
    "thousands": table(cell='"{:,}"'.format),
    "thousands, tabs": table(separator="\t", cell="{:,}".format),
    "thousands, spaces": table(RANKS, RANKS, separator="   ", cell="{:,}".format),
    "thousands with points": table(separator=";", cell="{:,}".format).replace(",", "."),
    "three decimals": table(cell="{:.3f}".format),
    "savetxt": table(columns=RANKS, cell="{:.18e}".format, separator=" ").replace("r", "# r", 1),
    "markdown": each_line(table(RANKS, RANKS, "", " | "), "| {} |").replace(
        "\n", "\n|---|--:|--:|--:|--:|\n", 1
    ),
    "print": str(np.array(MATRIX)),
    "srun -l": each_line(NAMED, " 0: {}"),
    "srun -l, spaces": "srun: job 7 queued\n" + each_line(table(separator=" "), "12: {}"),
    "srun -l, a row each": "".join(sorted(each_line(PLAIN, "{1}: {0}").splitlines(True))[::-1]),
    "pdsh, two hosts": each_line(PLAIN, "gpu-01: {0}\ngpu-02: {0}"),
    "names": table("dcba", "dcba", ""),
    "from and to": table([f"from {i}" for i in "0123"], [f"to {i}" for i in "0123"], ""),
    "hosts in a column": table(["b,0", "b,1", "a,0", "a,1"], ["b0", "b1", "a0", "a1"], "host,gpu"),
    "receivers' rows": table(RANKS, RANKS, "dst\\src", matrix=np.transpose(MATRIX)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_a_table_reads_like_the_clean_one(name):
    assert read(ORDINARY[name]) == MATRIX


LABELS = [
    "{rank}",
    "rank{rank}",
    "GPU {from_1}",
    "{from_1}",
    "node{node}/gpu{gpu}",
    "gpu{gpu}@node{node}",
    "gpu{node}:{gpu}",  # hosts called gpu0, gpu1 and so on
    "g{node}.cluster/cuda:{gpu}",
    "rank {rank} (host-{gpu}x)",
]


def test_labels_in_any_order_give_the_same_matrix():
    rng = np.random.default_rng(0)
    for label in LABELS * 8:
        gpus = int(rng.integers(1, 5))
        size = gpus * int(rng.integers(3, 13))
        names = [
            label.format(rank=r, from_1=r + 1, node=r // gpus, gpu=r % gpus) for r in range(size)
        ]
        matrix = rng.integers(0, 10 ** rng.integers(1, 10), (size, size))
        rows = np.argsort(names) if rng.random() < 0.5 else rng.permutation(size)
        columns = rows if rng.random() < 0.5 else rng.permutation(size)
        lines = [[rng.choice(["", "src"]), *(names[c] for c in columns)]]
        lines += [[names[r], *matrix[r, columns]] for r in rows]
        separator = rng.choice([",", ";", "\t", " | "])
        text = "\n".join(separator.join(map(str, line)) for line in lines)
        assert read(text, size) == matrix.tolist(), text


def test_a_hosts_gpus_stay_together():
    labels = ["oak:0", "ash:0", "oak:1", "ash:1"]
    order = np.ix_([0, 2, 1, 3], [0, 2, 1, 3])
    assert read(table(labels, labels, "")) == np.array(MATRIX)[order].tolist()


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs" / "traffic-files.md").read_text()
    example = page.split("```")[1].removeprefix("text")
    assert read(example, 3) == [[0, 2_000_000, 5_000_000], [1500, 0, 0], [300, 0, 0]]


def test_small_numbers_are_not_taken_for_labels():
    assert read("0,1,2\n1,0,3\n2,3,0", 3) == [[0, 1, 2], [1, 0, 3], [2, 3, 0]]
    assert read(",7,9\n7,,3\n9,3,", 3) == [[0, 7, 9], [7, 0, 3], [9, 3, 0]]
    assert read(",5\n6,", 2) == [[0, 5], [6, 0]]


@pytest.mark.skipif(not CASES.exists(), reason="needs ../shared")
def test_a_pivot_table_sorted_as_text_is_put_in_rank_order():
    (natural,), (as_text,) = (
        read_steps(CASES / f"in-node-{name}.csv", 16) for name in ("natural", "sorted-as-text")
    )
    assert np.array_equal(natural, as_text) and not natural[:8, 8:].any() and natural[0, 7]


# Each key is a pattern that the error message must match.
AMBIGUOUS = {
    "columns are not in the ranks' order": table(columns=RANKS[::-1]),
    "Its rows do not name their ranks": table("0123", RANKS[::-1], ""),
    "Its columns do not name their ranks": table(RANKS[::-1]),
    r"they run \['rank3'": table(columns=RANKS[::-1]).replace("r", "# r", 1),
    "rows and columns are in different orders": table("abcd", "dcba", ""),
    "row 'rank0' has no column": table(RANKS, [*RANKS[1:], "rank4"], ""),
    "row 'a' has no column": table("abcd", "bcde", ""),
    "2 rows have the label 'a'": table("abad", "abcd", ""),
    "2 columns have the label 'gpu0'": table(columns=["gpu0", "gpu1"] * 2),
    "label 'rnak3' is not numbered like": table([*RANKS[:3], "rnak3"]),
    "either number may be the host's": table([f"gpu{i}-x{j}" for i in "01" for j in "01"]),
    "may mean the rows or the columns": table(RANKS, RANKS, "dst"),
    "Line 2 has no value in column 1": PLAIN.replace("30", ""),
    "Line 2 has 'n/a'": PLAIN.replace("30", "n/a"),
    "Line 3 has '6.5'": PLAIN.replace("6", "6.5"),
    "'1,500', which reads two ways": table(separator=";").replace("1500", "1,500"),
    "Line 2 has 6 numbers.*in quotes": PLAIN.replace("2000000", "2,000,000"),
    "names the unit MiB": "Traffic (MiB)\n" + PLAIN,
    "4 rows and 3 columns": table("1234", "abc", "", matrix=[row[:3] for row in MATRIX]),
    "count from 0 or 1 in every row": table(["NaN", *"234"], RANKS, ""),
    "several tasks": each_line(PLAIN, "0: {0}\n1: 1{0}"),
    "Pivot a list of pairs": "src,dst,bytes\n" + "0,1,500\n1,0,600\n" * 3,
    "over 65,536 lines": "0\n" * 1_000_000,
    "a line of 131,072 characters": "0," * 1_000_000,
    "over 2,112 rows or columns": "0,0\n" * 3000,
}


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_an_ambiguous_or_oversized_csv_is_refused_with_its_cause(message):
    with pytest.raises(NimbleError, match=message):
        read(AMBIGUOUS[message])


def test_memory_is_a_small_multiple_of_the_file():
    raw = ("12345," * 100 + "\n").encode() * 100
    tracemalloc.start()
    try:
        assert read_matrix(raw, 100).sum() == 12345 * 100 * 100
        assert tracemalloc.get_traced_memory()[1] < 20 * len(raw)
    finally:
        tracemalloc.stop()


def saved(save, *arrays, **named):
    """Return the bytes that a NumPy function such as np.savez writes."""
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def zipped(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return file.getvalue()


IDS = np.zeros((1, 4, 2, 2), np.int16)
HUGE = saved(
    np.lib.format.write_array_header_1_0,
    {"descr": "<i8", "fortran_order": False, "shape": (10**10, 4, 4)},
)
BAD_FILES = {
    "num_experts is 17179869184": saved(np.savez, expert_ids=IDS, num_experts=2**34),
    "num_experts is 8.5": saved(np.savez, expert_ids=IDS, num_experts=8.5),
    "num_experts is 0": saved(np.savez, expert_ids=IDS - 1, num_experts=0),
    "or expert_ids and num_experts": saved(np.savez, expert_ids=IDS),
    r"shape \(10000000000, 4, 4\) is over the limit": zipped("a.npy", HUGE),
    "134,217,728 numbers": HUGE,
    "Save a spreadsheet as CSV": zipped("xl/workbook.xml", ""),
    "a second numpy.save": saved(np.save, MATRIX) * 2,
    "4 ranks may have 262,144": saved(
        np.savez, expert_ids=np.zeros((1 << 19, 1, 1, 1), np.int8), num_experts=4
    ),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_invalid_or_oversized_numpy_files_are_refused(message, tmp_path):
    (tmp_path / "it").write_bytes(BAD_FILES[message])
    with pytest.raises(NimbleError, match=message):
        read_steps(tmp_path / "it", 4)


def test_a_damaged_npz_is_refused_or_still_right(tmp_path):
    whole, path, refused = saved(np.savez_compressed, MATRIX), tmp_path / "it.npz", 0
    for at in range(len(whole)):
        for data in whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]:
            path.write_bytes(data)
            try:
                assert read_steps(path, 4)[0].tolist() == MATRIX
            except NimbleError:
                refused += 1
    assert len(whole) < refused < 2 * len(whole)


@pytest.mark.timeout(30)
def test_pipes_and_endless_files(tmp_path, monkeypatch):
    monkeypatch.setattr("nimble_moe.workloads.files.MAX_FILE_BYTES", 1 << 20)
    os.mkfifo(tmp_path / "fifo")
    for path, message in [(tmp_path / "fifo", "is empty"), (Path("/dev/zero"), "limit of 1 MiB")]:
        with pytest.raises(NimbleError, match=message):
            read_steps(path, 4)
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        pipe.write(PLAIN)
        pipe.close()
        assert read_steps(Path(f"/dev/fd/{reading}"), 4)[0].tolist() == MATRIX


def test_oversized_flags_and_routings_are_refused(capsys):
    assert parse(["simulate", "--tokens", "4e3"]).tokens == 4000
    for flag in ("--tokens", "--hidden", "--steps", "--megabytes", "--scale"):
        with pytest.raises(SystemExit):
            parse(["simulate", flag, "1000000000"])
        assert "is out of range. It must be above 0 and at most 1" in capsys.readouterr().err
    with pytest.raises(NimbleError, match="Use fewer tokens or ranks"):
        routing.skewed(0, [1 << 20] * 64, routing.zipf(0, 128), 8)
