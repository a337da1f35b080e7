"""Metrics and recordings. Nothing here issues a collective or waits for the GPU.

Metrics, from where they are measured to where they are read:

totals           this process's counters, and its recent durations
timestamps       times that are taken on the device and read later, without a sync
snapshot         one exchange's link loads, on the stock path and with nimble-moe
group_stats      one group's recent expert loads, snapshots, route and link health
process_metrics  the durations and all group stats of this process, as JSON
publisher        carries that JSON to the rank that logs, through the job's store
metrics          flattens it into the dict that `nimble_moe.metrics()` returns

Recordings:

recorder         writes this rank's file of a recording

Tools that other folders use too:

job_store        a namespace in torch.distributed's store
periodic_thread  a background thread that calls a method at intervals
time_budget      limits optional work to a share of the time

Only timestamps, publisher, recorder and job_store import torch.
"""
