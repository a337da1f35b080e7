"""Metrics and recordings."""
