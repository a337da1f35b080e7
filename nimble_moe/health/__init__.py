"""Counters and timings in; link rates and verdicts out."""
