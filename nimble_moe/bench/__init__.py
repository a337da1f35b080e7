"""Benchmarks of nimble-moe against its baselines, and the shaped testbed that they can run on.

A *case* is a workload, such as a hotspot or a model's routing. An *entrant* is one implementation
of it: the stock path ("direct"), a fixed routing policy, or nimble-moe. In a *race*, the entrants
take turns on the same steps of a case, and their results must agree. Times and ratios are kept as
JSON, which the code calls *figures*. Tables and reports are drawn from that JSON alone.

What is measured, and how it is shown (no torch):

    case              the types that describe a case
    cases             the named cases, sized for a topology
    file_cases        cases from traffic files and recordings
    sources           a command line's workloads as cases, at the sizes that its options give
    entrants          the baselines and nimble-moe, as a Config each
    formatting        times, ratios and tables for the terminal
    results           the JSON document that `bench`, `simulate` and `demo` share
    race_results      one race's times, as JSON and as a table

`nimble-moe simulate` (no torch):

    forecast          a race that is simulated instead of run
    verdict           a model's forward and backward, memory, break-even point and advice
    lending_forecast  a whole layer with its experts, with and without lending
    costs_file        the costs that `bench MODEL` saves, and `simulate --costs` reads

`nimble-moe bench`:

    job               the ranks, their device, and the timing of one step
    steps             the work that is timed: an all-to-all, or a dispatch and its combine
    race              the loop in which entrants take turns
    suite             all the races of one command, with their output
    small_calls       --small: the drop-in's overhead on tiny calls
    headline          --headline: the races that have goals (no torch)
    planner_time      --planner: the planner's time beside an LP solver's (no torch)

`nimble-moe bench MODEL` adds:

    peer_rates        the bandwidth to one peer and to all peers, which the doctor uses too
    measure_costs     the simulator's costs, measured on this cluster
    predicted         measured times beside the simulator's predictions (no torch)
    deepep            DeepEP's time on the same case

Other commands and checks:

    expert_layer      a small real MoE layer, for the demo and the doctor
    link_chart        each link's load, as bars in the terminal (no torch)
    demo              `nimble-moe demo`
    trials            `nimble-moe trial`: links that degrade under a running job
    kernel_bandwidth  each kernel beside a plain device copy, for `make gpu-check`
    testbed/          `nimble-moe testbed`: ranks on links whose rates Linux enforces (no torch)
"""
