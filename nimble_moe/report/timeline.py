"""A recording over time: when each link was slow, and measured times beside predicted ones."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from nimble_moe.bench.formatting import format_seconds
from nimble_moe.errors import NimbleError, quoted
from nimble_moe.planning.fabric import Fabric
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.recording import CallSummary, Recording

_MAX_LINKS = 6  # further slow links are only counted
_MAX_PERIODS = 3  # that the sentences give for one link: its first ones, and its last
# A job finds a slow link some calls after it went bad. These two date the fault itself.
_LOOKBACK_CALLS = 64
_SLOWDOWN_FACTOR = 1.3  # over the usual ratio of measured to predicted time
# Slow calls are mentioned without a slow link if they are this slow, and this many in a row.
_OVERRUN_FACTOR = 2
_MIN_OVERRUN_CALLS = 5


class SlowPeriod(NamedTuple):
    """Consecutive calls in which a link was slow. All fields are positions in `Timeline.calls`.

    Attributes:
        went_bad: The first of the slow calls that led to the link, or `found` if there were none.
        found: The first call that the job planned around the link.
        recovered: The first call that was planned at the full rate again, or the number of calls.
    """

    went_bad: int
    found: int
    recovered: int


class LinkHistory(NamedTuple):
    """A cable that was slow at some time.

    Attributes:
        name: The cable and its host, such as "node1.nic2 on gpu-17".
        nominal_rate: Its rate in the topology, in bytes a second.
        shares: [calls]: the fraction of that rate which the job knew it to deliver.
        periods: The times that it was slow, in order.
    """

    name: str
    nominal_rate: float
    shares: np.ndarray
    periods: list[SlowPeriod]


class Timeline(NamedTuple):
    """What happened in a recorded job.

    Attributes:
        calls: All calls of the recording.
        measured: [calls]: the seconds that each call took, or NaN.
        predicted: [calls]: the seconds that the job's cost model expected, or NaN.
        links: The slow links that lost the most, the worst first.
        num_slow_links: How many links were ever slow, which may be more.
    """

    calls: list[CallSummary]
    measured: np.ndarray
    predicted: np.ndarray
    links: list[LinkHistory]
    num_slow_links: int


def build_timeline(recording: Recording) -> Timeline:
    """Collect a recording's slow links and times.

    Args:
        recording: The recording. None of its routing is unpacked.

    Returns:
        Its timeline.

    Raises:
        NimbleError: If a call is damaged, or has a slow link that the topology lacks.
    """
    calls, topology = recording.summaries, recording.topology
    measured = np.array([call.measured_seconds for call in calls], float)
    predicted = np.array([call.predicted_seconds for call in calls], float)
    rates: dict[str, dict[int, float]] = defaultdict(dict)  # by cable, and by the call's position
    for position, call in enumerate(calls):
        for cable, rate in call.slow_links.items():
            rates[cable][position] = rate
    nominal = {link.cable: link.rate for link in Fabric(topology).links}
    if unknown := sorted(rates.keys() - nominal.keys()):
        raise NimbleError(
            f"Recording {quoted(str(recording.folder))} has a slow link {quoted(unknown[0])} that "
            "its group does not use. Copy it again from the job's folder."
        )

    def lost_share(cable: str) -> float:
        return sum(1 - rate / nominal[cable] for rate in rates[cable].values())

    hosts = {f"node{node}": host for node, host in enumerate(topology.hosts)}
    links = []
    for cable in sorted(rates, key=lost_share, reverse=True)[:_MAX_LINKS]:
        shares = np.full(len(calls), np.nan)
        shares[list(rates[cable])] = np.array(list(rates[cable].values())) / nominal[cable]
        periods = _find_periods(~np.isnan(shares), measured / predicted)
        host = hosts.get(cable.partition(".")[0])
        name = f"{cable} on {host}" if host else cable
        links.append(LinkHistory(name, nominal[cable], np.nan_to_num(shares, nan=1), periods))
    return Timeline(calls, measured, predicted, links, len(rates))


def _find_periods(is_slow: np.ndarray, ratios: np.ndarray) -> list[SlowPeriod]:
    """Find the runs of slow calls. `ratios` is each call's measured over predicted time, or NaN."""
    runs = np.flatnonzero(np.diff(is_slow, prepend=False, append=False)).reshape(-1, 2).tolist()
    periods: list[SlowPeriod] = []
    for found, recovered in runs:
        first = max(found - _LOOKBACK_CALLS, periods[-1].recovered if periods else 0)
        periods.append(SlowPeriod(first + _slowdown_start(ratios[first:found]), found, recovered))
    return periods


def _slowdown_start(ratios: np.ndarray) -> int:
    """Return where the ratios step up, or their number if they do not.

    It fits two levels to the ratios' logarithms by least squares, so one odd call does not decide.
    """
    timed = np.flatnonzero(~np.isnan(ratios))
    if len(timed) < 2:
        return len(ratios)
    sums = np.cumsum(np.log(ratios[timed]))
    num_before = np.arange(1, len(timed))
    num_after = len(timed) - num_before
    rise = (sums[-1] - sums[:-1]) / num_after - sums[:-1] / num_before
    best = (rise * np.sqrt(num_before * num_after)).argmax()
    return int(timed[best + 1]) if rise[best] > np.log(_SLOWDOWN_FACTOR) else len(ratios)


def describe_timeline(timeline: Timeline) -> list[str]:
    """Put a timeline into words.

    Args:
        timeline: What `build_timeline` returned.

    Returns:
        A paragraph for each slow link, one for slow calls that no link explains if there are any,
        and one on the times.
    """
    paragraphs = [_describe_link(link, timeline.calls) for link in timeline.links]
    if not paragraphs:
        first, last = timeline.calls[0].number, timeline.calls[-1].number
        paragraphs.append(f"The job found no slow link in calls {first:,} to {last:,}.")
    if num_others := timeline.num_slow_links - len(timeline.links):
        paragraphs.append(f"{num_others} more link(s) were slow, and lost less than these.")
    if overrun := _describe_overrun(timeline):
        paragraphs.append(overrun)
    return [*paragraphs, _describe_times(timeline)]


def _describe_link(link: LinkHistory, calls: list[CallSummary]) -> str:
    lowest, nominal = link.shares.min(), link.nominal_rate
    sentences = [
        f"{link.name} fell to {format_bytes(lowest * nominal)}/s, which is {lowest:.1%} of its "
        f"{format_bytes(nominal)}/s."
    ]
    periods = link.periods
    if len(periods) > _MAX_PERIODS:
        sentences.append(f"It was slow {len(periods):,} times. These are the first and the last.")
        periods = periods[: _MAX_PERIODS - 1] + periods[-1:]
    for went_bad, found, recovered in periods:
        if went_bad < found:
            start = (
                f"It went bad at about {_locate(calls, went_bad)}, when calls began to overrun "
                f"their predictions. The job found it at call {calls[found].number:,}"
            )
        else:
            start = f"The job found it slow at {_locate(calls, found)}"
        if recovered < len(calls):
            sentences.append(f"{start}, and saw it recover at {_locate(calls, recovered)}.")
        else:
            sentences.append(f"{start}, and it was still slow at the end.")
    return " ".join(sentences)


def _locate(calls: list[CallSummary], position: int) -> str:
    """Name a call, with its count within its layer, which counts microbatches, and its time."""
    call, details = calls[position], []
    if call.layer and any(other.layer != call.layer for other in calls):
        in_layer = sum(other.layer == call.layer for other in calls[: position + 1])
        details.append(f"call {in_layer:,} of {call.layer}")
    if call.unix_time is not None:
        details.append(time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(call.unix_time)))
    return f"call {call.number:,}" + (f" ({', '.join(details)})" if details else "")


def _describe_times(timeline: Timeline) -> str:
    has_measured, has_both = ~np.isnan(timeline.measured), ~np.isnan(timeline.predicted)
    if not has_measured.any():
        return (
            "The recording has no measured times. They are absent if the job only observed, made "
            "very few calls, or ran an older nimble-moe."
        )
    counted = has_both if has_both.any() else has_measured
    measured = format_seconds(float(np.median(timeline.measured[counted])))
    sentence = (
        f"Over {counted.sum():,} timed call(s), the job measured a median of {measured} for a "
        "forward dispatch or an all-to-all"
    )
    if has_both.any():
        predicted = format_seconds(float(np.median(timeline.predicted[counted])))
        sentence += f", where its cost model predicted {predicted}"
    return sentence + "."


def _describe_overrun(timeline: Timeline) -> str:
    """Describe the longest stretch of slow calls that no slow link explains, if there is one."""
    ratios = timeline.measured / timeline.predicted
    for link in timeline.links:
        for period in link.periods:
            ratios[period.went_bad : period.recovered] = np.nan
    timed = np.flatnonzero(~np.isnan(ratios))
    if not len(timed):
        return ""
    usual = np.median(ratios[timed])
    # Take the stretch in which slow calls outnumber the others by the most.
    lead = np.cumsum([0, *np.where(ratios[timed] > _OVERRUN_FACTOR * usual, 1, -1)])
    end = (lead - np.minimum.accumulate(lead)).argmax()
    start = end - lead[end::-1].argmin()
    if lead[end] - lead[start] < _MIN_OVERRUN_CALLS:
        return ""
    return (
        f"From {_locate(timeline.calls, timed[start])} to call "
        f"{timeline.calls[timed[end - 1]].number:,}, calls took "
        f"{np.median(ratios[timed[start:end]]):.1f} times their predicted time, where {usual:.1f} "
        "was usual. The job found no link to blame, but nimble-moe doctor may."
    )
