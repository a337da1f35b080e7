"""The result of one of the doctor's checks."""

from typing import NamedTuple

# The levels of a finding, as they are printed. Only a problem makes the doctor exit with 1.
OK = "ok"
NOTE = "note"
PROBLEM = "PROBLEM"


class Finding(NamedTuple):
    """One entry in the doctor's output.

    Attributes:
        level: OK, NOTE or PROBLEM.
        subject: What was checked, such as "NCCL" or "links".
        text: What was found. It is printed after the subject and a colon.
        remedy: What the user should do about it, if anything.
    """

    level: str
    subject: str
    text: str
    remedy: str = ""
