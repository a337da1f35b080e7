"""Measuring: the baselines raced side by side, the shaped testbed, the demo and the GPU check."""
