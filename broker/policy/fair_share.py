"""Divides what the quotas have left among the clients and entries that want pilots.

It goes in rounds. Each need claims what it would take if it were alone. Where claims exceed a quota,
the quota is shared fairly and the claims are cut. What is left of them is granted, and the needs that
were cut claim again, since they may fit elsewhere. A round that cuts fills a quota, so there are few.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from broker.config.effective import Config
from broker.model import scopes
from broker.model.decisions import Decision, Reason
from broker.model.pilots import Place
from broker.model.scopes import Scope
from broker.policy.candidates import Candidate
from broker.policy.fill import fill
from broker.policy.quota import Headroom
from broker.policy.shortfall import Shortfall
from broker.policy.snapshot import PlaceState

Pilots = dict[Candidate, int]


@dataclass(slots=True, eq=False)
class Need:
    """What one client wants at one entry, and how much of that it has got so far."""

    entry: str
    client: str
    shortfall: Shortfall
    candidates: Sequence[Candidate]  # Within a sub-entry, the best first.
    places: Sequence[PlaceState] = ()  # Its live pilots.
    round_robin: bool = False  # The `glideinwms` selection.
    dealt: Mapping[str, int] | None = None  # By sub-entry: that selection places no more.
    claimed: Pilots = field(default_factory=dict)
    granted: Pilots = field(default_factory=dict)

    def open(self) -> list[Candidate]:
        return [each for each in self.candidates if each.closed is None]


Users = dict[Need, list[Candidate]]  # The candidates at which each need draws on one quota.


def apportion(needs: Sequence[Need], config: Config, now: float, rng: random.Random) -> list[Decision]:
    """One decision for each need. Together they pass no limit."""
    active = [need for need in needs if need.shortfall.wanted]
    users: dict[Headroom, Users] = defaultdict(dict)
    for need in active:
        if need.round_robin:
            need.dealt = _deal(need, rng)
        for candidate in need.candidates:
            for headroom in candidate.headroom:
                users[headroom].setdefault(need, []).append(candidate)
    narrowest_first = sorted(users, key=lambda headroom: sum(map(len, users[headroom].values())))

    while active:
        for need in active:
            need.claimed = _claim(need, rng)
        cut: dict[Need, None] = {}
        for headroom in narrowest_first:
            cut.update(dict.fromkeys(_share(headroom, users[headroom], config, rng)))
        for need in active:
            _grant(need)
        active = list(cut)
    reason_of = cache(lambda headroom: headroom.reason(now))
    return [_decide(need, reason_of, rng) for need in needs]


def _deal(need: Need, rng: random.Random) -> dict[str, int]:
    """As GlideinWMS does: cut the count to what the entry admits, and deal it out evenly."""
    candidates = need.open()
    common = (
        [h for h in candidates[0].headroom if all(h in c.headroom for c in candidates)] if candidates else []
    )
    count = min([need.shortfall.wanted, *(max(h.fits(c.costs) for c in candidates) for h in common)])
    return fill(count, {each.place.sub_entry: count for each in candidates}, {}, {}, rng)


def _claim(need: Need, rng: random.Random) -> Pilots:
    free = {each: fits for each in need.open() if (fits := each.fits())}
    if not free:
        return {}
    if need.dealt is not None:
        granted = _by_sub_entry(need.granted)
        free = _best_first({name: count - granted[name] for name, count in need.dealt.items()}, free)
    short = need.shortfall.pilots - sum(need.granted.values())
    claimed = _spread(max(short, 0), free, need.granted, rng)
    if need.shortfall.make_up:
        at = need.shortfall.make_up_at
        free = {each: count - claimed[each] for each, count in free.items() if each.place.sub_entry in at}
        so_far = Counter(need.granted) + Counter(claimed)
        for each, count in _spread(need.shortfall.make_up + min(short, 0), free, so_far, rng).items():
            claimed[each] += count
    return claimed


def _spread(count: int, free: Pilots, planned: Pilots, rng: random.Random) -> Pilots:
    """Depth-fill over the sub-entries; within each, the best back end first."""
    depth = _by_sub_entry(planned)
    for name, idle in {each.place.sub_entry: each.idle for each in free}.items():
        depth[name] += idle
    return _best_first(fill(count, _by_sub_entry(free), depth, {}, rng), free)


def _best_first(by_sub_entry: dict[str, int], free: Pilots) -> Pilots:
    placed = {}
    for candidate, fits in free.items():
        placed[candidate] = min(fits, by_sub_entry[candidate.place.sub_entry])
        by_sub_entry[candidate.place.sub_entry] -= placed[candidate]
    return placed


def _by_sub_entry(pilots: Pilots) -> dict[str, int]:
    sums: dict[str, int] = defaultdict(int)
    for candidate, count in pilots.items():
        sums[candidate.place.sub_entry] += count
    return sums


def _share(headroom: Headroom, users: Users, config: Config, rng: random.Random) -> list[Need]:
    """Cut the claims on one quota to what it has left, and return the needs that lost some."""
    draws = [
        (need, candidate, count, price)
        for need, candidates in users.items()
        if need.claimed
        for candidate in candidates
        if (count := need.claimed.get(candidate)) and (price := headroom.price(candidate.costs))
    ]
    if not draws or sum(count * price for _, _, count, price in draws) <= headroom.free:
        return []

    claims: dict[str, dict[Need, Pilots]] = defaultdict(lambda: defaultdict(dict))
    for need, candidate, count, _ in draws:
        claims[need.client][need][candidate] = count
    granted = {need: sum(need.granted.get(each, 0) for each in own) for need, own in users.items()}
    live = Counter(headroom.quota.live)
    for need, count in granted.items():
        live[need.client] += count

    # Counting by the dearest pilot is safe; the next round hands out what that leaves.
    fitting = int(headroom.free // max(price for *_, price in draws))
    asked = {
        client: {need.entry: sum(at.values()) for need, at in own.items()} for client, own in claims.items()
    }
    weights = {client: config.client(client).weight for client in claims}
    cut = []
    for client, share in fill(
        fitting, {c: sum(own.values()) for c, own in asked.items()}, live, weights, rng
    ).items():
        depth = {
            need.entry: _live(need, headroom.quota.scope, config) + granted[need] for need in claims[client]
        }
        shares = fill(share, asked[client], depth, {}, rng)
        for need, claimed in claims[client].items():
            if shares[need.entry] < asked[client][need.entry]:
                need.claimed.update(_spread(shares[need.entry], claimed, need.granted, rng))
                cut.append(need)
    return cut


def _live(need: Need, scope: Scope, config: Config) -> int:
    return sum(each.counts.total for each in need.places if scope in config.scopes_of(each.place))


def _grant(need: Need) -> None:
    for candidate, count in need.claimed.items():
        if count:
            need.granted[candidate] = need.granted.get(candidate, 0) + count
            for headroom in candidate.headroom:
                headroom.take(count * headroom.price(candidate.costs))
    need.claimed = {}


def _decide(need: Need, reason_of: Callable[[Headroom], Reason], rng: random.Random) -> Decision:
    wanted, submit = need.shortfall.wanted, sum(need.granted.values())
    blocked: dict[str, Reason] = {}
    is_open = {each.place.sub_entry for each in need.open()}
    for each in need.candidates:
        if each.closed and each.place.sub_entry not in is_open:
            blocked.setdefault(each.place.sub_entry, each.closed)
    reason = None
    if submit < wanted:
        reason = _full_quota(need, reason_of, blocked) if is_open else next(iter(blocked.values()))
    reason = reason or Reason("met", scopes.entry_client(need.entry, need.client), need.shortfall.met)
    return Decision(need.entry, need.client, wanted, submit, reason, _placements(need, rng), blocked)


def _full_quota(
    need: Need, reason_of: Callable[[Headroom], Reason], blocked: dict[str, Reason]
) -> Reason | None:
    """The quota that kept a need short. Each full sub-entry is added to `blocked`."""
    full: dict[str, list[Headroom]] = defaultdict(list)
    with_room = set()
    for each in need.open():
        full[each.place.sub_entry] += (own := [h for h in each.headroom if not h.fits(each.costs)])
        if not own:
            with_room.add(each.place.sub_entry)
    reach = Counter(headroom for name, own in full.items() if name not in with_room for headroom in own)
    # The quota to name is the one that shuts most candidates, and among equals the widest.
    widest_first = reversed(reach)
    ranked = sorted(widest_first, key=lambda headroom: (-reach[headroom], headroom.measure != "held"))
    for name in (name for name in full if name not in with_room):
        blocked[name] = reason_of(min(full[name], key=ranked.index))
    return reason_of(ranked[0]) if ranked else None


def _placements(need: Need, rng: random.Random) -> dict[Place, int]:
    """Requests with parameters of their own share what their client was granted."""
    left = dict(need.shortfall.by_request)
    if not left:
        return {candidate.place: count for candidate, count in need.granted.items()}
    placements = {}
    for candidate, count in need.granted.items():
        for tag, share in fill(count, left, {tag: -short for tag, short in left.items()}, {}, rng).items():
            if share:
                placements[candidate.place._replace(request=tag)] = share
                left[tag] -= share
    return placements
