"""Re-exports fill_slots.py under its former name, until its importers have been updated."""

from nimble_kernels.fill_slots import FAN_OUT, LAND, OWN_GPU, RELAY, SEGMENT_HEAD, TOKENS, Links

__all__ = ["FAN_OUT", "LAND", "OWN_GPU", "RELAY", "SEGMENT_HEAD", "TOKENS", "Links"]
