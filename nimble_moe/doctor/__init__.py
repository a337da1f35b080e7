"""Checks of an installation and a cluster. A finding that is not well says what to do.

local    what one process can see
cluster  what takes all ranks: results, and the rate of each link
rates    what NCCL gives one peer and all peers, over the network and over NVLink
"""

from typing import NamedTuple

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"


class Finding(NamedTuple):
    level: str
    subject: str
    text: str
    remedy: str = ""
