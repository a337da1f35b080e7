"""What a process group keeps between calls, and what its ranks decide together.

One rule holds throughout: whatever decides a route or a collective is computed from numbers that
every rank has, so that all ranks decide alike. Those numbers travel in the count gather.

The state of a group:

context            GroupContext: the topology, planners, tuner and stats of a group under one Config
registry           finds or builds the Transport and the GroupContext of a process group
binding            ties a layer to its group context, and survives copying and pickling

The count gather:

metadata_exchange  the gather's header, which makes one rank's bad input an error on all ranks
reports            gathers JSON from all ranks, and words the error if they disagree
gather_backoff     pauses the gathers of a group whose all-to-alls gain nothing from planning

Adapting to the machine:

route_tuner        times the likely routes, and keeps the quickest for each shape of call
local_monitor      reads this rank's hardware counters, and the switch that forces direct routes
probes             runs and times the rounds that probe links
steering           times exchanges, and feeds the tuner and the link health controller

Reporting:

profiling          names and times an exchange, for profilers, the watchdog and the metrics
recording          the group's recording of its routing, if `Config.record` asks for one
verdict            simulates observed calls, and says whether to switch nimble-moe on
measurement        times a few calls against the stock path, if `Config.measure` asks for that
layers             default names of layers, and whether a forward pass is a recompute
log_once           log lines that a job should see only once
traffic_class      sets NCCL's traffic class, and warns where it has no effect
"""
