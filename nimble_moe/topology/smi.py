"""Reads the output of `nvidia-smi topo -m`.

Pasted tables have lost their tabs and may be wrapped, so the parser looks only at the sequence of
words. A *cell* is a word such as X, NV18 or PIX. A *row* is a device's name and the run of cells
after it, on however many lines.
"""

import re
import reprlib
from collections.abc import Iterator
from itertools import combinations, pairwise, takewhile
from typing import NamedTuple

from nimble_moe.errors import NimbleError, unknown_name_error
from nimble_moe.topology.devices import Gpu, Nic, PathType, nvlink_rate
from nimble_moe.topology.host import DEFAULT_NIC_RATE, HostInfo
from nimble_moe.topology.limits import check_device_counts

# The models that a user may name, since the table does not show one, and their compute capability.
GPU_MODELS = {
    "p100": 60,
    "v100": 70,
    **dict.fromkeys(("a100", "a800"), 80),
    **dict.fromkeys(("a40", "a6000"), 86),
    **dict.fromkeys(("h100", "h200", "h800", "h20", "gh200"), 90),
    **dict.fromkeys(("b200", "gb200"), 100),
    **dict.fromkeys(("b300", "gb300"), 103),
}
_MODEL = re.compile(rf"\b(?:NVIDIA|Tesla) (?:RTX )?({'|'.join(GPU_MODELS)})\b", re.IGNORECASE)
_MAX_NVLINKS_PER_GPU = 18

_PATH_OF_CELL = {
    "PIX": PathType.PIX,
    "PXB": PathType.PXB,
    "C2C": PathType.PIX,
    "PHB": PathType.PHB,
    "NODE": PathType.PHB,
    "SYS": PathType.SYS,
    "SOC": PathType.SYS,
}
_CELL = re.compile(rf"X|NV[1-9]\d?|{'|'.join(_PATH_OF_CELL)}")
# A terminal drops the tab at its right edge, which glues two cells or two names together.
_GLUED_CELLS = re.compile(rf"(?:{_CELL.pattern})+")
_GLUED_NAME = re.compile(r"(?<=\w)(?=(?:GPU|NIC)\d|mlx\d_|CPU\b)")
_FIRST_ROW = re.compile(r"GPU0\W+X(?:\b|NV)", re.IGNORECASE)
_TABLE_LINE = re.compile(rf"\b(?:GPU|NIC|mlx)\d|\b(?:{_CELL.pattern})\s+(?:{_CELL.pattern})\b")
_WORD = re.compile(r"\w+(?:[.-]\w+)*")
# An entry of the legend under the table: "NIC0: mlx5_0".
_LEGEND_ENTRY = re.compile(rf"\b(NIC\d+):[^\w\n]{{0,16}}({_WORD.pattern})", re.IGNORECASE)
_SAVE_HINT = "Save the table with nvidia-smi topo -m > FILE, so that no line is cut or wrapped."


class _Row(NamedTuple):
    name: str  # such as GPU0 or mlx5_0
    cells: list[str]  # in upper case
    words_before: list[str]  # since the previous row's cells, so the header if this row is first


def recognises(text: str) -> bool:
    """Return whether the text has the first row of a table."""
    return bool(_FIRST_ROW.search(text))


def find_gpu_model(text: str) -> str | None:
    """Return the GPU model that the text names as `nvidia-smi -L` does, if it names exactly one."""
    models = {name.lower() for name in _MODEL.findall(text)}
    return models.pop() if len(models) == 1 else None


def join_wrapped_lines(lines: list[str]) -> list[str]:
    """Undo a wrap that broke words, by joining each line of full width to the next line.

    The terminal's width is taken to be the length of the table's longest line.
    """
    lines = [line.expandtabs() for line in lines]
    width = max((len(line) for line in lines if _TABLE_LINE.search(line)), default=0)
    return "".join(line if len(line) == width else line + "\n" for line in lines).splitlines()


def read(text: str, model: str | None = None) -> Iterator[HostInfo]:
    """Yield a host for each table in the text.

    Args:
        text: One or more tables, without launcher prefixes.
        model: A key of GPU_MODELS, or None to guess the generation from the number of NVLinks.

    Raises:
        NimbleError: If the model is unknown, or a table is incomplete or contradicts itself.
    """
    if model is not None and model not in GPU_MODELS:
        raise unknown_name_error("GPU model", model, GPU_MODELS)
    rows = _split_rows(text)
    starts = [i for i, row in enumerate(rows) if row.name.upper() == "GPU0" and row.cells[0] == "X"]
    table_texts = _FIRST_ROW.split(text)[1:]
    if len(starts) != len(table_texts):
        raise NimbleError(f"The table's row for GPU0 cannot be read. {_SAVE_HINT}")
    for (start, end), table_text in zip(pairwise([*starts, len(rows)]), table_texts, strict=True):
        legend = {label.upper(): name for label, name in _LEGEND_ENTRY.findall(table_text)}
        gpu_rows, nic_names = _parse_table(rows[start:end], legend)
        yield _describe_host(gpu_rows, nic_names, model)


def _split_rows(text: str) -> list[_Row]:
    rows: list[_Row] = []
    words: list[str] = []  # since the last cell
    for word in _WORD.findall(_GLUED_NAME.sub(" ", text)):
        if not _GLUED_CELLS.fullmatch(word.upper()):
            words.append(word)
        elif words:
            rows.append(_Row(words[-1], _CELL.findall(word.upper()), words[:-1]))
            words = []
        elif rows:
            rows[-1].cells.extend(_CELL.findall(word.upper()))
    return rows


def _parse_table(rows: list[_Row], legend: dict[str, str]) -> tuple[list[_Row], list[str]]:
    """Return the GPUs' rows and the NICs' names, after checking that header, rows and legend agree.

    Args:
        rows: The rows from a table's GPU0 up to the next table. The last may be words of a legend.
        legend: The device name for each label such as "NIC0".
    """
    full_rows = list(takewhile(lambda row: len(row.cells) == len(rows[0].cells) > 1, rows))
    columns, header_is_complete = _parse_header(rows[0].words_before)
    if not columns:  # the header was not copied, but the rows are in the order of the columns
        columns = [row.name for row in full_rows or rows[:1]]
    names = [name.upper() for name in columns]
    num_gpus = sum(bool(re.fullmatch(r"GPU\d+", name)) for name in names)
    check_device_counts(num_gpus, len(names) - num_gpus)
    _check_gpu_rows(rows, names, num_gpus)

    # A pager or an editor that truncates long lines leaves what looks like a valid smaller table.
    missing = sorted({*(row.name.upper() for row in full_rows), *legend} - set(names))
    if missing or (not header_is_complete and len(full_rows) < len(names)):
        problem = f"has no column for {reprlib.repr(missing[0])}" if missing else "may be cut short"
        raise NimbleError(
            f"The table {problem}: its lines end before the CPU Affinity column. {_SAVE_HINT}"
        )
    return rows[:num_gpus], [legend.get(name.upper(), name) for name in columns[num_gpus:]]


def _parse_header(words: list[str]) -> tuple[list[str], bool]:
    """Return the header's device names, and whether the CPU or NUMA Affinity column ends them."""
    upper = [word.upper() for word in words]
    if "GPU0" not in upper:
        return [], False
    start = len(upper) - 1 - upper[::-1].index("GPU0")  # the last, since a prompt may have one too
    end = next((i for i in range(start, len(upper)) if upper[i] in ("CPU", "NUMA")), None)
    return words[start:end], end is not None


def _check_gpu_rows(rows: list[_Row], names: list[str], num_gpus: int) -> None:
    """Check that each GPU's row is in order, has a cell for each of `names`, and has one X."""
    for index, name in enumerate(names[:num_gpus]):
        if index >= len(rows) or rows[index].name.upper() != name:
            raise NimbleError(
                f"The table has no row for {name[:20]} where one is expected. Paste the whole "
                "table. For several hosts, print the tables with srun -l or pdsh, which mark each "
                "line with its host."
            )
        cells = rows[index].cells
        if len(cells) != len(names) or cells[index] != "X" or cells.count("X") > 1:
            raise NimbleError(
                f"The row of {name[:20]} has {len(cells)} connections and {cells.count('X')} X "
                f"among them. It needs {len(names)}, one for each device, with an X only on the "
                f"diagonal. {_SAVE_HINT}"
            )


def _describe_host(gpu_rows: list[_Row], nic_names: list[str], model: str | None) -> HostInfo:
    num_gpus = len(gpu_rows)
    links = _count_nvlinks(gpu_rows)
    max_links_per_pair = max(map(max, links))
    has_switch = _has_nvswitch(links)
    gpus = []
    for index, (row, links_to_peers) in enumerate(zip(gpu_rows, links, strict=True)):
        paths = tuple(_PATH_OF_CELL.get(cell, PathType.SYS) for cell in row.cells[num_gpus:])
        if has_switch:
            gpus.append(Gpu(index, paths, switch_links=max(links_to_peers)))
        else:
            peer_links = {peer: count for peer, count in enumerate(links_to_peers) if count}
            gpus.append(Gpu(index, paths, peer_links=peer_links))

    links_per_gpu = max_links_per_pair if has_switch else max(map(sum, links))
    sm = GPU_MODELS[model] if model else _guess_compute_capability(links_per_gpu)
    notes = []
    if max_links_per_pair and not model:
        notes.append(
            "An NVLink is assumed to carry 25 GB/s, as it does from V100 to H200. For another GPU, "
            "name it, as in nimble-moe topo FILE --gpu b200."
        )
    if model in ("gb200", "gb300"):
        notes.append('The table does not show NVLink between hosts. Add "nvlink_domains" for that.')
    return HostInfo(
        gpus,
        nics=[Nic(name) for name in nic_names],
        link_rate=nvlink_rate(sm),
        typical_nic_rate=_typical_nic_rate(sm),
        notes=tuple(notes),
        c2c=model in ("gh200", "gb200", "gb300"),
    )


def _count_nvlinks(gpu_rows: list[_Row]) -> list[list[int]]:
    """Return the number of NVLinks between each two GPUs, which must be symmetric."""
    num_gpus = len(gpu_rows)
    links = [
        [int(cell[2:]) if cell.startswith("NV") else 0 for cell in row.cells[:num_gpus]]
        for row in gpu_rows
    ]
    for a, b in combinations(range(num_gpus), 2):
        if links[a][b] != links[b][a]:
            raise NimbleError(
                f"The table is not symmetric: GPU{a} has {gpu_rows[a].cells[b]} to GPU{b}, which "
                f"has {gpu_rows[b].cells[a]} back. Paste the table again, unedited."
            )
    return links


def _has_nvswitch(links: list[list[int]]) -> bool:
    """Tell a switch from a mesh, which the table shows alike.

    With a switch, each GPU shows all of its NVLinks to every peer: more than a mesh could have.
    """
    num_gpus = len(links)
    all_connected = all(links[a][b] for a, b in combinations(range(num_gpus), 2))
    per_pair = max(map(max, links))
    too_many_for_mesh = per_pair >= 8 or per_pair * (num_gpus - 1) > _MAX_NVLINKS_PER_GPU
    return num_gpus > 2 and all_connected and too_many_for_mesh


def _guess_compute_capability(links_per_gpu: int) -> int:
    if links_per_gpu >= 18:
        return GPU_MODELS["h100"]
    return GPU_MODELS["a100"] if links_per_gpu >= 8 else GPU_MODELS["v100"]


def _typical_nic_rate(sm: int) -> float:
    """Return the network's bytes a second for each GPU that this generation is sold with."""
    if sm > 100:
        return 100e9
    if sm >= 90:
        return 50e9
    return 25e9 if sm >= 80 else DEFAULT_NIC_RATE
