"""Tokens to their experts and back.

dispatcher       the public class
arguments        checks one rank's arguments
token_group      a forward dispatch from start to end, with the next three as its parts
counts           counts this rank's tokens, and exchanges the counts
route_selector   picks each call's route and number of chunks
schedule         from the split's pieces to this rank's messages and kernel launches
handle           runs a schedule, forwards as copies or backwards as sums
autograd         dispatch and combine as each other's backward pass
scene            what the metrics say of a dispatch
warm             compiles the host's code before the first step

window_setup      opens the windows in which a node's GPUs load and store, and tests them
window_schedule   the schedule on the window route
window_handle     its executor, which adds the fences

static_dispatcher   the public class for fixed shapes and no host sync
static_ops          its passes as custom ops, with their gradients
static_exchange     its window, its one schedule, and its counts on the device
"""
