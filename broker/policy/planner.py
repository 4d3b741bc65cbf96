"""The one place where a number of pilots is decided.

Planning goes in rounds. Each need claims what it would take if it were alone. Where claims exceed a
limit's room, that room is shared fairly and the claims are cut. What is left of them is granted, and
the needs that were cut claim again, since they may fit elsewhere. A round that cuts fills a room, so
there are few.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal

from broker.model import scopes
from broker.model.decisions import Decision, Reason
from broker.model.pilots import Place
from broker.policy.fill import fill
from broker.policy.quota import ANY_NUMBER, Quota
from broker.policy.snapshot import Candidate, Need, Snapshot

Taken = dict[Quota, int | Decimal]


@dataclass(slots=True, eq=False)
class _Progress:
    """One need while it is planned. Numbers are by sub-entry."""

    need: Need
    ways: dict[str, Candidate]  # The open ones.
    dealt: dict[str, int] | None = None  # The `glideinwms` selection places no more than this.
    granted: dict[str, int] = field(default_factory=dict)
    claimed: dict[str, int] = field(default_factory=dict)

    def depth(self) -> dict[str, int]:
        return {name: way.idle + self.granted.get(name, 0) for name, way in self.ways.items()}


Claims = dict[_Progress, list[str]]  # The sub-entries at which each need draws on one room.


def plan(snapshot: Snapshot, rng: random.Random) -> list[Decision]:
    """One decision for each need. Together they pass no limit."""
    taken: Taken = {}
    everyone = [_begin(need, rng) for need in snapshot.needs]
    active = [each for each in everyone if each.need.shortfall or each.need.make_up]
    users: dict[Quota, Claims] = defaultdict(dict)
    for progress in active:
        for name, way in progress.ways.items():
            for room in way.rooms:
                users[room].setdefault(progress, []).append(name)
    narrowest_first = sorted(users, key=lambda room: sum(map(len, users[room].values())))

    while active:
        for progress in active:
            progress.claimed = _claim(progress, taken, rng)
        cut: dict[_Progress, None] = {}
        for room in narrowest_first:
            cut.update(dict.fromkeys(_share(room, users[room], taken, snapshot, rng)))
        for progress in active:
            _grant(progress, taken)
        active = list(cut)
    return [_decide(progress, taken, rng) for progress in everyone]


def _begin(need: Need, rng: random.Random) -> _Progress:
    progress = _Progress(need, {way.place.sub_entry: way for way in need.ways if way.closed is None})
    if need.round_robin and progress.ways:
        # That factory cuts the count to the entry's room before it deals.
        ways = list(progress.ways.values())
        shared = [room for room in ways[0].rooms if all(room in way.rooms for way in ways)]
        fitting = [max(room.fits(way.place, 0) for way in ways) for room in shared]
        count = min([need.shortfall + need.make_up, *fitting])
        progress.dealt = fill(count, dict.fromkeys(progress.ways, count), {}, {}, rng)
    return progress


def _claim(progress: _Progress, taken: Taken, rng: random.Random) -> dict[str, int]:
    need, granted = progress.need, progress.granted
    free = {
        name: min([room.fits(way.place, taken.get(room, 0)) for room in way.rooms], default=ANY_NUMBER)
        for name, way in progress.ways.items()
    }
    if progress.dealt is not None:
        free = {
            name: min(amount, progress.dealt[name] - granted.get(name, 0)) for name, amount in free.items()
        }
    short = need.shortfall - sum(granted.values())
    depth = progress.depth()
    claimed = fill(max(short, 0), free, depth, {}, rng)
    if need.make_up:
        free = {name: free[name] - claimed[name] for name, way in progress.ways.items() if way.starting}
        depth = {name: depth[name] + claimed[name] for name in free}
        for name, count in fill(need.make_up + min(short, 0), free, depth, {}, rng).items():
            claimed[name] += count
    return claimed


def _share(
    room: Quota, users: Claims, taken: Taken, snapshot: Snapshot, rng: random.Random
) -> list[_Progress]:
    """Cut the claims on one room to what it has, and return the needs that lost some."""
    draws = [
        (progress, name, count, price)
        for progress, names in users.items()
        if progress.claimed
        for name in names
        if (count := progress.claimed[name]) and (price := room.price(progress.ways[name].place))
    ]
    free = room.limit - room.used - taken.get(room, 0)
    if not draws or sum(count * price for _, _, count, price in draws) <= free:
        return []

    claims: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for progress, name, count, _ in draws:
        claims[progress.need.client][progress.need.entry][name] = count
    live = {client: dict(snapshot.live.get(room.scope, {}).get(client, {})) for client in claims}
    by_key = {}
    for progress, names in users.items():
        client, entry = progress.need.client, progress.need.entry
        by_key[client, entry] = progress
        if client in live:
            live[client][entry] = live[client].get(entry, 0) + sum(progress.granted.get(n, 0) for n in names)

    # Counting by the dearest pilot is safe; the next round hands out what that leaves.
    fitting = int(free / max(price for *_, price in draws))
    asked = {client: {entry: sum(at.values()) for entry, at in claims[client].items()} for client in claims}
    by_client = fill(fitting, _sums(asked), _sums(live), snapshot.weights, rng)
    cut = []
    for client, share in by_client.items():
        for entry, count in fill(share, asked[client], live[client], {}, rng).items():
            if count < asked[client][entry]:
                progress = by_key[client, entry]
                progress.claimed.update(fill(count, claims[client][entry], progress.depth(), {}, rng))
                cut.append(progress)
    return cut


def _sums(numbers: dict[str, dict[str, int]]) -> dict[str, int]:
    return {name: sum(parts.values()) for name, parts in numbers.items()}


def _grant(progress: _Progress, taken: Taken) -> None:
    for name, count in progress.claimed.items():
        if count:
            way = progress.ways[name]
            progress.granted[name] = progress.granted.get(name, 0) + count
            for room in way.rooms:
                taken[room] = taken.get(room, 0) + count * room.price(way.place)
    progress.claimed = {}


def _decide(progress: _Progress, taken: Taken, rng: random.Random) -> Decision:
    need = progress.need
    wanted, submit = need.shortfall + need.make_up, sum(progress.granted.values())
    blocked = {way.place.sub_entry: way.closed for way in need.ways if way.closed}
    reason = Reason("met", scopes.entry_client(need.entry, need.client), need.met)
    if submit < wanted:
        reason = _obstacle(progress, taken, blocked) or reason
    return Decision(need.entry, need.client, wanted, submit, reason, _placements(progress, rng), blocked)


def _obstacle(progress: _Progress, taken: Taken, blocked: dict[str, Reason]) -> Reason | None:
    """What kept a need short. Each full sub-entry is added to `blocked`."""
    closed = next(iter(blocked.values()), None)
    full = [
        (name, room)
        for name, way in progress.ways.items()
        for room in way.rooms
        if not room.fits(way.place, taken.get(room, 0))
    ]
    if not full:
        return None if progress.ways else closed
    reach: dict[Quota, int] = defaultdict(int)
    for _, room in full:
        reach[room] += 1
    # The limit to name is the one that shuts most sub-entries, and among equals the widest.
    widest_first = reversed(reach)
    ranked = sorted(widest_first, key=lambda room: (-reach[room], room.key != "max_held"))
    reasons = {room: room.reason(taken.get(room, 0)) for room in ranked}
    for name, room in sorted(full, key=lambda pair: ranked.index(pair[1]), reverse=True):
        blocked[name] = reasons[room]
    return reasons[ranked[0]]


def _placements(progress: _Progress, rng: random.Random) -> dict[Place, int]:
    """Requests with parameters of their own share what their client was granted."""
    left = dict(progress.need.by_request)
    placements: dict[Place, int] = {}
    for name, count in progress.granted.items():
        place = progress.ways[name].place
        if not left:
            placements[place] = count
            continue
        for tag, share in fill(count, left, {tag: -short for tag, short in left.items()}, {}, rng).items():
            if share:
                placements[place._replace(request=tag)] = share
                left[tag] -= share
    return placements
