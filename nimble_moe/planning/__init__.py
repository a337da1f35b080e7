"""Traffic and capacities in, a schedule out. Nothing here imports torch or talks to a rank.

fabric     a group's links and paths
routes     those paths as flat arrays
solver     multiplicative weights: each flow's share on each route
planner    cut-off, hysteresis and the fixed policies around the solver
optimum    the exact LP that judges it
pipeline   the cost model, which picks the number and sizes of rounds
schedule   the plan cut into hops, the same on every rank
scheduler  the whole way for one step, within the memory cap, or "go direct"
layout     where one rank's hops lie in its buffers
simulator  the predicted time of a workload, with no ranks at all
"""
