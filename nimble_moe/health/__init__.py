"""Finds slow links and late ranks from hardware counters and measured times.

Every rank adds a *link report*, a few integers, to the count gather. So all ranks of a group read
the same reports, reach the same conclusions and plan on the same link rates. This folder only does
that reasoning and reads counters. It imports no torch, and `group/steering.py` does the timing and
runs the probes.

A *link* is one direction, and a *cable* is both. A cable's *share* is the fraction of its nominal
rate that it delivers, so a healthy cable has a share of 1. The modules, in reading order:

    link_report  the layout of the integers that each rank adds to the count gather
    counters     reads the raw counters of RDMA ports, network interfaces and NVLinks
    symptoms     turns one device's counters into symptoms: lost rate, other traffic, errors
    detectors    notices that exchanges have slowed down, or that one rank is always late
    probes       chooses which pairs of ranks to time, so that a slow cable can be singled out
    estimator    turns the times of probes into each cable's share
    status       the slow links and the late rank of a group, and the log lines about them
    controller   joins all of these: link reports in; link rates and the next probes out
"""
