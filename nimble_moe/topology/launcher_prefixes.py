"""Handles the task or host name that a parallel launcher puts at the start of each output line."""

import re
from collections import Counter
from typing import NamedTuple

# First `srun -l` (" 12: "), pdsh and clush ("host-1: "). Then `mpirun --tag-output`
# ("[1,0]<stdout>:") and `torchrun --tee` ("[default0]:").
_PREFIX = re.compile(r"\s*(?:([\w.-]+):(?: |(?=\s)|$)|\[([\w,.@-]+)\](?:<std(?:out|err)>)?:)")


class TaskLine(NamedTuple):
    """A line of a launcher's output."""

    task: str  # the task or host that printed the line, or "" if it has no prefix
    text: str  # the line without its prefix


def split_launcher_prefixes(lines: list[str]) -> list[TaskLine]:
    """Separate each line from its launcher prefix.

    A prefix counts only if it occurs on several lines, and if over half of the non-blank lines have
    such a prefix. So row labels that differ on every line ("rank0: ", "rank1: ") stay in the text.

    Args:
        lines: The lines of a file.

    Returns:
        One entry for each line, in the same order.
    """
    matches = [_PREFIX.match(line) for line in lines]
    tasks = [(match[1] or match[2]) if match else "" for match in matches]
    repeated = {task: count for task, count in Counter(tasks).items() if task and count > 1}
    if 2 * sum(repeated.values()) <= sum(bool(line.strip()) for line in lines):
        return [TaskLine("", line) for line in lines]
    return [
        TaskLine(task, line[match.end() :]) if match and task in repeated else TaskLine("", line)
        for task, match, line in zip(tasks, matches, lines, strict=True)
    ]
