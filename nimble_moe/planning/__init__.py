"""Traffic and capacities in, a schedule out. Nothing here imports torch or talks to a rank.

fabric     a group's links, and which of them each send crosses
ways       the relays, lanes and detours from each rank towards each node
routes     flows bundled onto those ways, as arrays for compiled code
solver     each bundle's share on each way: from cuts, moves, filling and weights
planner    the public face of that, and the fixed policies
optimum    the exact LP that judges it
pipeline   for plain bytes: the cost model, which picks the number and sizes of rounds
schedule   the plan cut into hops, the same on every rank
scheduler  the whole way for one step, within the memory cap, or "go direct"
layout     where one rank's hops lie in its buffers
rails, token_split, token_memory, token_costs, token_planner
           for tokens: lanes, the closed form, the chunks that fit, predicted times, and the ranking
simulator  the predicted time of a workload, with no ranks at all
"""
