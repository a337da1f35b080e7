"""The output of `nvidia-smi topo -m`. Only words count, so any spacing or wrapping reads the same.

A row is a device's name and the run of connections after it, on however many lines.
"""

import re
import reprlib
from collections.abc import Iterator
from itertools import combinations, pairwise, takewhile
from typing import NamedTuple

from nimble_moe.errors import NimbleError, unknown
from nimble_moe.topology.devices import Gpu, Nic, PathType, nvlink_rate
from nimble_moe.topology.survey import Survey, check_counts

_PATHS = {"PIX": PathType.PIX, "PXB": PathType.PXB, "C2C": PathType.PIX}
_PATHS |= {"PHB": PathType.PHB, "NODE": PathType.PHB, "SYS": PathType.SYS, "SOC": PathType.SYS}
_CELL = re.compile(rf"X|NV[1-9]\d?|{'|'.join(_PATHS)}")
# A terminal drops the tab at its right edge, which glues two cells or two names together.
_CELLS = re.compile(rf"(?:{_CELL.pattern})+")
_GLUED_NAME = re.compile(r"(?<=\w)(?=(?:GPU|NIC)\d|mlx\d_|CPU\b)")
_FIRST_ROW = re.compile(r"GPU0\W+X(?:\b|NV)", re.IGNORECASE)
_IN_TABLE = re.compile(rf"\b(?:GPU|NIC|mlx)\d|\b(?:{_CELL.pattern})\s+(?:{_CELL.pattern})\b")
_WORD = re.compile(r"\w+(?:[.-]\w+)*")
_LEGEND = re.compile(rf"\b(NIC\d+):[^\w\n]{{0,16}}({_WORD.pattern})", re.IGNORECASE)
_MOST_LINKS = 18  # that any GPU has
_PASTE = "Save it with nvidia-smi topo -m > FILE, so that no line is cut or wrapped."

# The table does not say which GPU it shows. Each name has its compute capability.
GPU_MODELS = {"p100": 60, "v100": 70, "a100": 80, "a800": 80, "a40": 86, "a6000": 86}
GPU_MODELS |= dict.fromkeys(("h100", "h200", "h800", "h20", "gh200"), 90)
GPU_MODELS |= {"b200": 100, "gb200": 100, "b300": 103, "gb300": 103}
_MODEL = re.compile(rf"\b(?:NVIDIA|Tesla) (?:RTX )?({'|'.join(GPU_MODELS)})\b", re.IGNORECASE)


class _Row(NamedTuple):
    name: str
    cells: list[str]
    before: list[str]  # the words between the last row's cells and this row's name


def recognises(text: str) -> bool:
    return bool(_FIRST_ROW.search(text))


def model_named_in(text: str) -> str | None:
    """As `nvidia-smi -L` and environment reports name the GPU, if they name only one kind."""
    models = {name.lower() for name in _MODEL.findall(text)}
    return models.pop() if len(models) == 1 else None


def join_wrapped_lines(lines: list[str]) -> list[str]:
    """Undo a wrap that broke words: a line that fills the terminal's width goes on in the next."""
    lines = [line.expandtabs() for line in lines]
    width = max((len(line) for line in lines if _IN_TABLE.search(line)), default=0)
    return "".join(line + "\n" * (len(line) != width) for line in lines).splitlines()


def read(text: str, model: str | None = None) -> Iterator[Survey]:
    """A survey for each table. `model` is a key of GPU_MODELS."""
    if model is not None and model not in GPU_MODELS:
        raise unknown("GPU", model, GPU_MODELS)
    rows = _rows(text)
    starts = [i for i, row in enumerate(rows) if (row.name.upper(), row.cells[0]) == ("GPU0", "X")]
    legends = _FIRST_ROW.split(text)[1:]
    if len(starts) != len(legends):
        raise NimbleError(f"The row of GPU0 cannot be read. {_PASTE}")
    for (start, end), legend in zip(pairwise([*starts, len(rows)]), legends, strict=True):
        names = {label.upper(): name for label, name in _LEGEND.findall(legend)}
        yield _survey(*_table(rows[start:end], names), model)


def _rows(text: str) -> list[_Row]:
    rows: list[_Row] = []
    words: list[str] = []
    for word in _WORD.findall(_GLUED_NAME.sub(" ", text)):
        if not _CELLS.fullmatch(word.upper()):
            words.append(word)
        elif words:
            rows.append(_Row(words[-1], _CELL.findall(word.upper()), words[:-1]))
            words = []
        elif rows:
            rows[-1].cells.extend(_CELL.findall(word.upper()))
    return rows


def _table(rows: list[_Row], legend: dict[str, str]) -> tuple[list[_Row], list[str]]:
    """The GPUs' rows and the NICs' names, if all parts of the table agree on them."""
    whole = list(takewhile(lambda row: len(row.cells) == len(rows[0].cells) > 1, rows))
    header = [word.upper() for word in rows[0].before]
    if "GPU0" in header:
        start = len(header) - 1 - header[::-1].index("GPU0")
        end = next((i for i in range(start, len(header)) if header[i] in ("CPU", "NUMA")), None)
        columns = rows[0].before[start:end]
    else:  # the first line was not copied, but the rows come in the order of the columns
        columns, end = [row.name for row in whole or rows[:1]], None
    names = [name.upper() for name in columns]
    count = sum(bool(re.fullmatch(r"GPU\d+", name)) for name in names)
    check_counts(count, len(names) - count)

    for index, name in enumerate(names[:count]):
        if index >= len(rows) or rows[index].name.upper() != name:
            raise NimbleError(
                f"The table has no row for {name[:20]} in its place. Paste all of it. Print the "
                "tables of several hosts with srun -l or pdsh, which keep their lines apart."
            )
        cells = rows[index].cells
        if len(cells) != len(names) or cells[index] != "X" or cells.count("X") > 1:
            raise NimbleError(
                f"The row of {name[:20]} has {len(cells)} connections, of which {cells.count('X')} "
                f"X, and the table names {len(names)} devices. {_PASTE}"
            )
    # A pager or an editor that cuts long lines leaves a smaller table that is whole in itself.
    listed = [row.name.upper() for row in whole]
    missing = sorted({*listed, *legend} - set(names))
    if missing or (end is None and len(listed) < len(names)):
        what = f"has no column for {reprlib.repr(missing[0])}" if missing else "may be cut short"
        raise NimbleError(f"The table {what}: its lines end before CPU Affinity. {_PASTE}")
    return rows[:count], [legend.get(name.upper(), name) for name in columns[count:]]


def _survey(rows: list[_Row], nic_names: list[str], model: str | None) -> Survey:
    count = len(rows)
    wires = [[int(c[2:]) if c[:2] == "NV" else 0 for c in row.cells[:count]] for row in rows]
    for a, b in combinations(range(count), 2):
        if wires[a][b] != wires[b][a]:
            raise NimbleError(
                f"GPU{a} has {rows[a].cells[b]} to GPU{b}, which has {rows[b].cells[a]} back. "
                "Paste the table again, unedited."
            )

    # The table shows a switch like a mesh. Only a switch gives so many links to every peer.
    fewest = [
        min((n for b, n in enumerate(row) if a != b), default=0) for a, row in enumerate(wires)
    ]
    most = max(map(max, wires))
    switched = count > 2 and all(fewest) and (most >= 8 or most * (count - 1) > _MOST_LINKS)
    gpus = [
        Gpu(
            index,
            tuple(_PATHS.get(cell, PathType.SYS) for cell in row.cells[count:]),
            max(own) if switched else 0,
            {} if switched else {peer: links for peer, links in enumerate(own) if links},
        )
        for index, (row, own) in enumerate(zip(rows, wires, strict=True))
    ]
    # Without its name, a GPU's links tell its generation, and so the NICs that it is sold with.
    links = most if switched else max(map(sum, wires))
    sm = GPU_MODELS[model] if model else 90 if links >= 18 else 80 if links >= 8 else 70
    nic_rate = 100e9 if sm > 100 else 50e9 if sm >= 90 else 25e9 if sm >= 80 else 12.5e9
    notes = []
    if most and not model:
        notes.append(
            "An NVLink is assumed to carry 25 GB/s, as it does from V100 to H200. For another GPU, "
            "name it, as in nimble-moe topo FILE --gpu b200."
        )
    if model in ("gb200", "gb300"):
        notes.append('The table does not show NVLink between hosts. Add "nvlink_domains" for that.')
    nics, c2c = list(map(Nic, nic_names)), model in ("gh200", "gb200", "gb300")
    return Survey(gpus, nics, nvlink_rate(sm), 0.0, nic_rate, tuple(notes), c2c)
