"""One function for each setting that the history can show to be wrong. docs/advice.md has the thresholds."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from math import ceil
from statistics import fmean, linear_regression, median, pstdev
from typing import Literal, NamedTuple

from broker.advice.history import History, Sampled, steps
from broker.model.health import health_key
from broker.model.pilots import Outcome, State
from broker.model.scopes import Scope
from broker.model.text import listed
from broker.model.units import format_duration
from broker.model.work import NO_PAYLOAD
from broker.policy.usage import cores_of, time_run
from broker.store.lives import Life

Code = Literal["max_total", "max_idle", "idle_timeout", "no_work"]

LEAST_PILOTS = 10
_QUICK_START = 900
_LONG_RUN = 2700  # A glidein without work leaves well before this, usually after 20 minutes.
_LEAST_IDLE = 10
_SHORTEST_TIMEOUT = 300  # A glidein needs a few negotiation cycles to get its first job.


class Proposal(NamedTuple):
    code: Code
    scope: Scope
    value: int | None  # Pilots or seconds. None for a pause.
    summary: str
    evidence: str
    effect: str
    core_hours: float  # That it would have gained or saved in the period.


def can_judge(history: History) -> bool:
    """That a site starts none of its pilots is evidence too, after a while."""
    if len(history.lives) < LEAST_PILOTS or history.length <= 0:
        return False
    return len(history.waits) >= LEAST_PILOTS or history.length >= 6 * 3600


def no_work(history: History) -> Iterator[Proposal]:
    known = [each for each in history.sample if _did_work(each, history.now) is not None]
    useless = [each for each in known if not _did_work(each, history.now)]
    if len(useless) < LEAST_PILOTS or any(_did_work(each, history.now) for each in known[-5:]):
        return
    wasted = _core_hours(useless)
    if _pilots(useless) < 0.9 * _pilots(known) or wasted < 0.9 * _core_hours(known):
        return
    tried, in_vain = (Counter(health_key(each.pilot.place) for each in group) for group in (known, useless))
    if any(count > 1 and in_vain[place] < count / 2 for place, count in tried.items()):
        return  # A pause would also stop a small sub-entry or client that does well.
    empty = [each for each in useless if not _failed(each) and (each.usage.empty or _says_empty(each))]
    ways = {"left without a payload": _pilots(empty), "failed": _pilots(useless) - _pilots(empty)}
    how = " and ".join(f"{count:,} {way}" for way, count in ways.items() if count)
    yield Proposal(
        "no_work",
        history.scope,
        None,
        "pause it, as its pilots do nothing",
        f"Of {_pilots(known):,} pilots that ran {_lately(history)}, {how}.",
        f"Would have saved {_hours(wasted)}. Find the cause with `why` and `report --failures`, then resume.",
        wasted,
    )


def max_total(
    history: History, limit: int, others: Mapping[tuple[Scope, str], int], interval: float
) -> Iterator[Proposal]:
    """`others` are the other `max_total` and `max_cores` in which all these pilots count."""
    if len(history.lives) < limit or len(history.waits) < LEAST_PILOTS:
        return
    alive = steps((max(each.submitted, history.start), each.ended or history.now) for each in history.lives)
    # A pilot is replaced a moment after it ends. Above the limit, another one was in force.
    at_limit = sum(each.end - each.start for each in alive if 0.9 * limit <= each.pilots <= limit)
    if at_limit < max(history.length / 10, 60 * interval) or limit not in (each.pilots for each in alive):
        return
    queued = sum(_time_before_start(each, history) for each in history.lives)
    lived, wait = sum(each.pilots * (each.end - each.start) for each in alive), median(history.waits)
    if wait > _QUICK_START or queued > lived / 3 or not (busy := _busy(history)):
        return
    higher, cores = ceil(limit * 1.5), fmean(cores_of(each.pilot) or 1 for each in history.sample)
    gain, needed = (
        (higher - limit) * cores * at_limit / 3600,
        {"max_total": higher, "max_cores": higher * cores},
    )
    too_low = [
        f"{key} of {scope} ({value:,})" for (scope, key), value in others.items() if value < needed[key]
    ]
    also = f" For that, also raise {listed(too_low)}." if too_low else ""
    yield Proposal(
        "max_total",
        history.scope,
        higher,
        f"raise max_total from {limit:,} to {higher:,}",
        f"It stood at its limit for {at_limit / history.length:.0%} of the time {_lately(history)}. "
        f"Half of its {len(history.waits):,} pilots started within {format_duration(wait)}, and {busy}.",
        f"Would have run up to {_hours(gain)} more, if the site has room and allows it.{also}",
        gain,
    )


def max_idle(history: History, limit: int | None, interval: float) -> Iterator[Proposal]:
    queued = _queued(history)
    depth = sum(end - start for start, end in queued) / history.length
    starts = sorted(at for each in history.lives if (at := each.started) and at >= history.start)
    runs = [run for each in history.sample if each.pilot.ending and (run := time_run(each.pilot, 0))]
    # Pilots that are shorter than an hour set the pace themselves, as long as the broker can keep up.
    window = max(min(median(runs or [3600]), 3600), 10 * interval)
    most = max((bisect_right(starts, at + window) - index for index, at in enumerate(starts)), default=0)
    lower = max(2 * most, _LEAST_IDLE)
    # Long pilots end in waves, and between two of them a site starts none.
    turnover = median([time_run(each.pilot, history.now) or 0 for each in history.sample] or [0])
    if history.length < max(6 * window, turnover) or depth < 2 * lower:
        return
    delay = _own_delay(history, queued)
    # Where a site makes each pilot wait, however few are queued, a shorter queue would start fewer.
    lower = max(lower, ceil(depth / 2 if delay is None else 2 * delay * len(starts) / history.length))
    if depth < 1.5 * lower or (limit is not None and limit < 1.5 * lower):
        return
    wait = f"; half waited over {format_duration(median(history.waits))}" if starts else ""
    unsure = " Its queue was never short, so this only halves it: undo it if fewer pilots then run."
    yield Proposal(
        "max_idle",
        history.scope,
        lower,
        f"lower max_idle from {'no limit' if limit is None else format(limit, ',')} to {lower:,}",
        f"It kept {depth:,.0f} pilots queued on average {_lately(history)}, but the site started at most "
        f"{most:,} in any {format_duration(window)}{wait}.",
        f"About {depth - lower:,.0f} fewer pilots in the site's queue, so fewer start after their jobs have "
        f"gone, and as many run.{unsure if delay is None else ''}",
        0,
    )


def is_one_queue(history: History) -> bool:
    """Whether pilots move up about as fast at each sub-entry and for each client.

    If not, the slow ones would fill a lower `max_idle`, and leave no room for the others.
    """
    waited, started = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for each in history.lives:
        waited[each.sub_entry, each.client] += round(_time_before_start(each, history))
        started[each.sub_entry, each.client] += (each.started or 0) >= history.start
    per_start = [seconds / (started[place] or 1) for place, seconds in waited.items()]
    return max(per_start) <= 3 * min(per_start)


def idle_timeout(history: History, timeout: float) -> Iterator[Proposal]:
    """For one client's glideins. Keeping one is worth about as long as a new one takes to come."""
    ended = [each for each in history.sample if each.pilot.work and each.pilot.work.final]
    if len(ended) < LEAST_PILOTS or not history.waits:
        return
    startup = median(each.usage.startup / (cores_of(each.pilot) or 1) for each in ended)
    lead_time = median(history.waits) + startup
    shorter = max(ceil(lead_time / 60) * 60, _SHORTEST_TIMEOUT)
    spared = [(each, seconds) for each in ended if (seconds := min(_last_idle(each), timeout) - shorter) > 0]
    saved = sum(seconds * (cores_of(each.pilot) or 1) * each.stands_for for each, seconds in spared) / 3600
    if timeout < 2 * shorter or not spared or saved < _core_hours(ended) / 10:
        return
    yield Proposal(
        "idle_timeout",
        history.scope,
        shorter,
        f"shorten idle_timeout from {format_duration(timeout)} to {format_duration(shorter)}",
        f"Of {_pilots(ended):,} glideins that ended {_lately(history)}, "
        f"{_pilots([each for each, _ in spared]):,} had been idle for over {format_duration(shorter)} when "
        f"they left. A new one takes about {format_duration(lead_time)} to join the pool.",
        f"Would have saved up to {_hours(saved)}, {saved / _core_hours(ended):.0%} of their time; less "
        "where a standing request replaces them. Jobs that come after a lull wait for a new glidein.",
        saved,
    )


def _failed(each: Sampled) -> bool:
    ending = each.pilot.ending
    return ending is not None and ending.outcome in (Outcome.FAILED, Outcome.OUT_OF_MEMORY)


def _says_empty(each: Sampled) -> bool:
    return each.pilot.ending is not None and each.pilot.ending.message == NO_PAYLOAD


def _did_work(each: Sampled, now: float) -> bool | None:
    """None while it is too early to say. A pilot that reports nothing is believed, unless it soon fails."""
    pilot = each.pilot
    if pilot.work:
        return each.usage.busy > 0 or (False if pilot.work.final else None)
    if _says_empty(each):
        return False
    if (time_run(pilot, now) or 0) >= _LONG_RUN:
        return True
    return not _failed(each) if pilot.ending else None


def _busy(history: History) -> str:
    """The evidence that the pilots have work; empty if they do not."""
    if sum(_failed(each) or _says_empty(each) for each in history.sample) > len(history.sample) / 10:
        return ""
    usage = history.usage()
    if usage.reported >= usage.unreported:
        # Starting and draining cost time however much work waits.
        share = usage.busy / (usage.busy + usage.waiting + usage.lost or 1)
        return (
            f"they were busy for {share:.0%} of the time in which they took payloads" if share >= 0.75 else ""
        )
    run = median(time_run(each.pilot, history.now) or 0 for each in history.sample)
    return f"though they report no work, half ran for over {format_duration(run)}" if run >= _LONG_RUN else ""


def _time_before_start(life: Life, history: History) -> float:
    """Within the period, idle or held."""
    return max((life.started or life.ended or history.now) - max(life.submitted, history.start), 0)


def _queued(history: History) -> list[tuple[float, float]]:
    """When each pilot was idle. A held one does not wait for the site."""
    spans = (
        (max(each.submitted, history.start), each.started or each.ended or history.now)
        for each in history.lives
        if each.started is not None or each.state == State.IDLE
    )
    return [(start, end) for start, end in spans if start < end]


def _own_delay(history: History, queued: list[tuple[float, float]]) -> float | None:
    """How long a pilot would wait in an empty queue. None if the queue's depth has hardly varied."""
    came, left = sorted(start for start, _ in queued), sorted(end for _, end in queued)
    depths, waits = [], []
    for each in history.lives:
        if each.started is not None and (at := each.submitted) >= history.start:
            # Half of its own batch is ahead of it.
            depths.append((bisect_left(came, at) + bisect_right(came, at)) / 2 - bisect_right(left, at))
            waits.append(each.started - at)
    if len(waits) < LEAST_PILOTS or pstdev(depths) <= fmean(depths) / 10:
        return None
    return min(max(linear_regression(depths, waits).intercept, 0), fmean(waits))


def _last_idle(each: Sampled) -> float:
    """How long it had no payload before it left."""
    work = each.pilot.work
    assert work
    waited = each.usage.waiting / work.cpus
    return min(waited, work.idle or 0) if work.jobs else waited


def _pilots(sample: list[Sampled]) -> int:
    return round(sum(each.stands_for for each in sample))


def _core_hours(sample: list[Sampled]) -> float:
    return sum(each.usage.allocated * each.stands_for for each in sample) / 3600


def _hours(core_hours: float) -> str:
    return f"{core_hours:,.{0 if core_hours >= 10 else 1}f} core hours"


def _lately(history: History) -> str:
    return f"in the last {format_duration(history.length)}"
