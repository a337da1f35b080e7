"""The output of `nvidia-smi topo -m`. Only words count, so any spacing reads the same."""

import re
from itertools import combinations

from nimble_moe.errors import NimbleError
from nimble_moe.topology.document import MOST_PER_NODE
from nimble_moe.topology.survey import SAME_BRIDGE, SAME_NUMA_NODE, Gpu, Nic, Survey

_NEARNESS = {"SYS": 0, "SOC": 0, "NODE": SAME_NUMA_NODE, "PHB": SAME_BRIDGE}
_NEARNESS |= {"PXB": SAME_BRIDGE + 1, "PIX": SAME_BRIDGE + 2, "C2C": SAME_BRIDGE + 2}
_CELL = re.compile(rf"X|NV[1-9]\d?|{'|'.join(_NEARNESS)}")
_MOST_LINKS = 18  # that any GPU has
_LINK_RATE = 25e9


def recognises(text: str) -> bool:
    return bool(re.search(r"GPU0\W+X\b", text, re.IGNORECASE))


def read(text: str) -> Survey:
    lines = [re.findall(r"\w+(?:[.-]\w+)*", line) for line in text.splitlines()]
    columns, start = _header(lines)
    count = sum(bool(re.fullmatch(r"GPU\d+", name.upper())) for name in columns)
    if max(count, len(columns) - count) > MOST_PER_NODE:
        raise NimbleError(f"A node may have at most {MOST_PER_NODE} GPUs, and as many NICs.")
    rows = [_row(lines, start, index, columns) for index in range(count)]
    wires = [[int(cell[2:]) if cell[:2] == "NV" else 0 for cell in row[:count]] for row in rows]
    for a, b in combinations(range(count), 2):
        if wires[a][b] != wires[b][a]:
            raise NimbleError(
                f"{columns[a]} has {rows[a][b]} to {columns[b]}, which has {rows[b][a]} back. "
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
            tuple(_NEARNESS.get(cell, 0) for cell in row[count:]),
            max(own) if switched else 0,
            {} if switched else {peer: links for peer, links in enumerate(own) if links},
        )
        for row, own in zip(rows, wires, strict=True)
    ]
    legend = {words[0]: words[1] for words in lines[start:] if len(words) == 2}
    nics = [Nic(legend.get(name, name)) for name in columns[count:]]
    # A GPU's links tell its generation, and so the NICs that it is usually sold with.
    links = most if switched else max(map(sum, wires))
    nic_rate = 50e9 if links >= 18 else 25e9 if links >= 8 else 12.5e9
    notes = ("An NVLink is assumed to carry 25 GB/s, as it does from V100 to H200.",) * bool(most)
    return Survey(gpus, nics, _LINK_RATE, usual_nic_rate=nic_rate, notes=notes)


def _header(lines: list[list[str]]) -> tuple[list[str], int]:
    """The devices' names, and the line after them."""
    upper = [[word.upper() for word in words] for words in lines]
    found = [i for i, words in enumerate(upper) if words[:1] == ["GPU0"] and words[1:2] != ["X"]]
    if len(found) != 1:
        problem = f"There are {len(found)} tables" if found else "The table has no first line"
        raise NimbleError(f"{problem}. Paste the whole output of nvidia-smi topo -m for one node.")
    words = upper[found[0]]
    end = next((i for i, word in enumerate(words) if word in ("CPU", "NUMA")), len(words))
    return lines[found[0]][:end], found[0] + 1


def _row(lines: list[list[str]], start: int, index: int, columns: list[str]) -> list[str]:
    name = columns[index].upper()
    for number, words in enumerate(lines[start:], start + 1):
        if words and words[0].upper() == name:
            cells = [word.upper() for word in words[1:]]
            known = next(
                (i for i, cell in enumerate(cells) if not _CELL.fullmatch(cell)), len(cells)
            )
            if known != len(columns) or cells[index] != "X":
                raise NimbleError(
                    f"Line {number} has {known} connections for {name}, and the first line names "
                    f"{len(columns)} devices. Paste the table again from a wider terminal."
                )
            return cells[:known]
    raise NimbleError(f"The table has no row for {name}. Paste all of it.")
