"""`nimble-moe doctor`: checks of an installation and a cluster, each with a remedy if it fails.

findings    the result of one check
local       checks within one process: versions, the hook, counters and NCCL's settings
cluster     checks of the whole job: the topology, results, and each cable's rate
rates       judges the bandwidth to one peer and to all peers, which bench.peer_rates measures
diagnosis   runs all checks, and gives the findings as text or JSON
"""
