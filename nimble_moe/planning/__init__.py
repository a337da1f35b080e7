"""Traffic and capacities in, a schedule out. Nothing here imports torch or talks to a rank.

fabric     a group's links, and which of them each send crosses
ways       the relays, lanes and detours from each rank towards each node
routes     flows bundled onto those ways, as arrays for compiled code
solver     each bundle's share on each way: from cuts, moves, filling and weights
planner    the public face of that, and the fixed policies
optimum    the exact LP that judges it
pipeline   the cost model, which picks the number and sizes of rounds for plain bytes
schedule   their plan cut into hops, the same on every rank
scheduler  the whole way for one all-to-all, within the memory cap, or "go direct"
layout     where one rank's hops lie in its buffers
simulator  the predicted time of a workload, with no ranks at all

For tokens:

rails           the lanes between nodes, and each one's share
token_split     which blocks of tokens take which path: the closed form
token_memory    how many chunks keep the buffers within their budget
token_costs     the predicted time of a route
token_planner   the routes that a group may take, ranked
routing_counts  a dispatch's counts from a Routing, for the simulator
work            the collectives, launches and passes of the stock path and of each route
pricing         their time, by one formula, for the simulator
published       other people's measurements on GPUs, to which its costs are fitted
"""
