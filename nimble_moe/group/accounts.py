# TEMPORARY: delete this file, and GroupContext.accounts, once no other folder uses them.
from typing import Any

from nimble_moe.group.layers import next_layer_name, recomputing
from nimble_moe.telemetry.totals import record_planning_time

__all__ = ["Accounts", "next_layer_name", "recomputing"]


class Accounts:
    def __init__(self, context: Any) -> None:
        self.stats = context.stats
        self.record = context.recording.add_call
        self.planned_in = record_planning_time
