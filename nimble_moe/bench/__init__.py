"""Baselines raced side by side, and the shaped testbed that they race on.

cases      what is raced: traffic and routing, sized for a topology (no torch)
job        the ranks, their device and their clock
stock      the direct baseline
race       the entrants, taking turns on the same steps
results    a race as figures, a table and JSON (no torch)
small      a race of tiny calls
headline   the races that have goals (no torch)
forecast   a race that is simulated (no torch)
trials     links that go bad under a running job
report     figures as one HTML page (no torch)
doctor     checks of an installation and a cluster
demo       a short race with a real expert layer
picture    each link's load, in the terminal
bandwidth  each kernel beside a plain device copy
testbed    links whose rates the kernel enforces
"""
