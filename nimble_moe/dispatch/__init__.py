"""Sends tokens to their experts (dispatch), and sums the experts' results (combine).

A forward dispatch counts this rank's tokens, exchanges the counts, selects a route, builds a
schedule and runs it. Combine and both backward passes reuse that schedule.

The modules, in reading order:

dispatcher          the public `Dispatcher`
arguments           checks one rank's arguments
context             a forward dispatch from start to end, which calls the next five modules
counts              counts this rank's tokens, and exchanges the counts
route_selector      selects each call's route and number of chunks
schedule_tables     what a schedule consists of, and the helpers that fill it in
schedule            builds this rank's schedule for the routes that use only collectives
handle              runs a schedule: forwards to copy rows, or backwards to sum them
autograd            makes dispatch and combine each other's backward pass
snapshot            describes a dispatch for the metrics
stock               the frameworks' dispatch in plain torch: a baseline, and the tests' oracle
measurement         repeats a dispatch on the stock path and on its route, for `Config.measure`
warmup              compiles the host's numba code before the first training step

The window route, on which kernels cross NVLink by loads and stores:

window_setup        opens a group's windows, and tests them
window_schedule     builds this rank's schedule for the window route
window_handle       runs that schedule, with fences between its steps

Lending hot experts to the spare slots of local peers, as planning/loans.py decides:

lending_counts      a count gather that also carries what loans need, and plans them
lent_rows           which rows a loan takes, and each GPU's rows under the loans
weight_transfer     moves weights and gradients, and frees borrowed weights until the backward pass
borrowing           returns the borrowers' gradients to the owners, in autograd
spare_slots         runs a framework's experts module on the spare slots

Fixed shapes with no host sync, for CUDA graphs and `torch.compile`:

static_dispatcher   the public `StaticDispatcher`
static_ops          its passes as torch custom ops, with their gradients
static_exchange     its window, its fixed schedule, and its count exchange on the device
"""
