"""Text that a parallel launcher printed, with its task or host at the start of each line."""

import re
from collections import Counter

# `srun -l` (" 12: "), pdsh and clush ("host-1: "), then `mpirun --tag-output` ("[1,0]<stdout>:")
# and `torchrun --tee` ("[default0]:").
_PREFIX = re.compile(r"\s*(?:([\w.-]+):(?: |(?=\s)|$)|\[([\w,.@-]+)\](?:<std(?:out|err)>)?:)")


def strip_launcher_prefixes(lines: list[str]) -> list[str]:
    """Remove the prefixes of `srun -l`, pdsh and the like, if the table's lines carry them.

    Args:
        lines: The lines of a file.

    Returns:
        As many lines, in the same order. Prefixes that differ on every line are the rows' labels
        ("rank0: ", "rank1: "), and stay.
    """
    return [line for _, line in split_launcher_prefixes(lines)]


def split_launcher_prefixes(lines: list[str]) -> list[tuple[str, str]]:
    """For each line, the task or host that printed it ("" if none is named), and the rest."""
    matches = [_PREFIX.match(line) for line in lines]
    tasks = [match[1] or match[2] if match else "" for match in matches]
    repeated = {task: count for task, count in Counter(tasks).items() if task and count > 1}
    if 2 * sum(repeated.values()) <= sum(bool(line.strip()) for line in lines):
        return [("", line) for line in lines]
    return [
        (task, line[match.end() :]) if match and task in repeated else ("", line)
        for task, match, line in zip(tasks, matches, lines, strict=True)
    ]
