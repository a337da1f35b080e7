"""The layout of a link report: the integers that each rank adds to every count gather.

The gathered reports form an integer array [ranks, LINK_REPORT_LENGTH], and the constants here are
its columns. Every value fits an int32.

    column              integers  meaning
    REPORT_FLAGS           1      bits of `group/steering.py`: direct routes are forced on this
                                  rank, or its recorder has stopped
    REPORT_HAS_TIMES       1      1 if the times below are filled in, otherwise 0
    REPORT_EXCHANGE_US     1      the duration of the call's first exchange; 0 if it was not timed
    REPORT_GATHER_US       1      how long the rank waited in the call's count gather
    REPORT_COMPUTE_US      1      the time from the rank's previous exchange to that gather
    REPORT_CLOCK           1      the age of the group context, in ticks of CLOCK_TICK_SECONDS
    REPORT_SYMPTOMS        8      the latest CounterSymptoms of the NIC, then those of the NVLinks
    REPORT_PROBE_US       20      the duration of each probe that ran with the call

Durations are in microseconds. A GPU's times can be read without a sync only after it has finished
the work, so they do not describe the current call. They describe the oldest call whose times have
not been processed yet, which is one or two calls earlier.
"""

from nimble_moe.health.probes import MAX_PROBES
from nimble_moe.health.symptoms import CounterSymptoms

REPORT_FLAGS = 0
REPORT_HAS_TIMES = 1
REPORT_EXCHANGE_US = 2
REPORT_GATHER_US = 3
REPORT_COMPUTE_US = 4
REPORT_CLOCK = 5
REPORT_SYMPTOMS = slice(6, 6 + 2 * len(CounterSymptoms._fields))
REPORT_PROBE_US = slice(REPORT_SYMPTOMS.stop, REPORT_SYMPTOMS.stop + MAX_PROBES)

# Keep this length the same between releases. It sets the size of the gather by which ranks compare
# their versions, so ranks that differ in it could not even report the mismatch.
LINK_REPORT_LENGTH = REPORT_PROBE_US.stop

CLOCK_TICK_SECONDS = 0.1
