"""Counters and timings in; capacities, link health and metrics out. None of it issues a collective.

For steering: counters (read), signs (of trouble), timings (doubt, the guard, late ranks), probes
(which pairs to time), estimator (their verdict), pilot (all of those, for one group), health.

For watching: scene (one exchange, before and after), ledger (one group), metrics (one process),
bulletin (the whole job). ticker and budget keep this work out of training's way.
"""
