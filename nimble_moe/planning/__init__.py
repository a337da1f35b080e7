"""Turns traffic and link rates into a schedule. Nothing here imports torch or talks to a rank.

Plans are never sent: every rank computes the same one from the same integers. Start with
planner.py for the drop-in all-to-all, and with token_split.py for a dispatch of tokens.

Two words are easy to confuse. A *path* is the sequence of ranks that some bytes pass. A *route*
is a strategy for a whole dispatch, such as "one hop" or "rails".

Foundations
    jit                     numba, set up so that every rank computes the same bits
    fabric                  a group's links, and the links that each send crosses
    costs                   latencies, copy rates and host times

The planner: from a traffic matrix to each flow's share on each path
    planner                 `Planner` and `Plan`, the public interface, and the fixed policies
    paths                   the candidate paths from each rank to each node
    bundles                 flows grouped for the solver, and the links that each path loads
    solver                  tries the methods below, cheapest first
    cuts                    a lower bound on the time of any split
    solver_state            the split that is being improved, and moves between two paths
    water_filling           the quick method
    multiplicative_weights  the general method
    optimum                 the exact linear program, against which plans are judged

An all-to-all of plain bytes: from a plan to rounds
    scheduler               decides whether to relay, and keeps the buffers within their budget
    pipeline                picks the number of rounds and the size of each chunk
    schedule                lists who sends which rows to whom in each round
    layout                  places one rank's messages in its arena

A dispatch of tokens: from counts to pieces
    route_names             the routes that a dispatch can take
    token_blocks            the gathered counts, and their division into blocks and chunks
    rails                   the rail pairs between nodes, and the share of each
    token_split             assigns blocks of tokens to paths, in closed form
    token_memory            the number of chunks that keeps the arena within its budget
    round_costs             the number and the duration of a pipeline's rounds
    token_costs             the predicted time of a route
    token_planner           ranks the routes and chunk counts that a group may use
    loans                   chooses which hot experts are lent, and to which GPUs

The simulator: predicted times with no ranks at all
    simulator               the time of a workload, on the stock path and under a Config
    layer_estimates         the time and the buffers of one layer's exchanges, forward and backward
    routing_counts          the counts that a group would gather for a `Routing`
    work                    counts the collectives, launches and memory passes of each route
    machine_model           turns those counts into seconds
    published               measurements on GPUs by others, to which the costs are fitted
"""
