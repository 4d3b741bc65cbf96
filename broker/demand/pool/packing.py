"""Packs jobs into free slots and pilots, and splits the pilots among entries."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from broker.model.slots import Shape

PilotId = tuple[str, str]  # A pilot's back end and job id.


class Availability(Enum):
    FREE = auto()  # Beside payloads, or on a node that is not the client's pilot.
    IDLE = auto()  # One of the client's pilots, without a payload.
    STARTING = auto()  # Its pilot runs, and is about to join the pool.
    SOON_FREE = auto()  # Its payload should end before a new pilot could start.
    REQUESTED = auto()


class Jobs(NamedTuple):
    """Identical jobs. A kind of slot is a set of slots that match the same jobs."""

    number: int
    needs: Mapping[int, Shape]  # What one job takes of each kind of slot that it matches.
    avoids: frozenset[str] = frozenset()  # Entries whose slots and pilots are no use to them.
    ignores: tuple[Availability, ...] = ()  # Slots that they do not count on.
    followers: int = 0  # So many take free slots, but ask for no pilot.


class Slots(NamedTuple):
    """Identical slots, and the free resources of each."""

    kind: int
    room: Shape
    number: int = 1
    entry: str = ""  # Empty for a slot that is not the client's pilot's.
    pilot: PilotId | None = None
    availability: Availability = Availability.FREE


class Supply(NamedTuple):
    """One client's pilots at one entry."""

    room: int  # The most idle pilots that the limits allow, with those that are queued.
    queued: int = 0
    overdue: int = 0  # Among the queued, those that have waited too long to be counted on.
    started: int = 0
    is_open: bool = True
    later: int = 0  # Pilots beyond `room` that it would take in good time, as queued ones start.
    rank: tuple[float, ...] = ()  # The lowest is used first.
    shared: Mapping[Hashable, int] = {}  # New pilots that fit under each limit that other entries share.
    scopes: frozenset[str] = frozenset()  # Those that all its pilots count in.


@dataclass(frozen=True, slots=True, eq=False)
class Site:
    entry: str
    kind: int
    shape: Shape
    supply: Supply


@dataclass
class Placement:
    """Where one of the given `Jobs` went."""

    unplaced: int = 0  # They fit nowhere.
    entries: set[str] = field(default_factory=set)  # Whose pilots they take, or ask for.
    pilots: set[PilotId] = field(default_factory=set)  # Whose free room they take.
    has_slot: bool = False  # At least one fits in a slot that is free.


class Packing(NamedTuple):
    pilots: Counter[str]  # Idle pilots to keep, by entry.
    placements: list[Placement]


def pack(jobs: Sequence[Jobs], spaces: Sequence[Slots], sites: Sequence[Site]) -> Packing:
    """Each job goes into one of `spaces`, in their order, or a pilot. If that is overdue, it gets two."""
    packing = _stable_fit(jobs, spaces, sites)
    if not any(site.supply.overdue for site in sites):
        return packing
    # The overdue pilots stay requested, so that they keep their place in the site's queue.
    elsewhere = _stable_fit(jobs, spaces, [_without_overdue(site) for site in sites])
    for site in sites:
        if site.supply.is_open and not site.supply.overdue and elsewhere.pilots[site.entry]:
            packing.pilots[site.entry] = max(packing.pilots[site.entry], elsewhere.pilots[site.entry])
    for first, second in zip(packing.placements, elsewhere.placements, strict=True):
        first.entries |= second.entries
    return packing


def _without_overdue(site: Site) -> Site:
    supply = site.supply
    if not supply.overdue:
        return site
    return replace(site, supply=supply._replace(queued=supply.queued - supply.overdue, is_open=False))


def _stable_fit(jobs: Sequence[Jobs], spaces: Sequence[Slots], sites: Sequence[Site]) -> Packing:
    """Fill queued pilots first, so that the split stays stable, unless that needs more submissions."""

    def to_submit(packing: Packing) -> int:
        return sum(max(packing.pilots[site.entry] - site.supply.queued, 0) for site in sites)

    kept = _first_fit(jobs, spaces, sites, queued_first=True)
    if not to_submit(kept) or not any(site.supply.queued for site in sites):
        return kept
    return min(kept, _first_fit(jobs, spaces, sites, queued_first=False), key=to_submit)


def _first_fit(
    jobs: Sequence[Jobs], spaces: Sequence[Slots], sites: Sequence[Site], *, queued_first: bool
) -> Packing:
    """The jobs with the fewest entries go first, and among those the largest."""
    packing = Packing(Counter(), [Placement() for _ in jobs])
    sites = sorted(sites, key=lambda site: (site.supply.rank, -site.supply.overdue, site.entry))
    choices = [_jobs_per_pilot(group, sites) for group in jobs]
    followers = [group.followers if own else 0 for group, own in zip(jobs, choices, strict=True)]

    def order(index: int) -> tuple[int, ...]:
        largest = max(jobs[index].needs.values(), default=Shape(0, 0, 0, 0))
        return len(choices[index]), *(-amount for amount in largest)

    for index in sorted(range(len(jobs)), key=order):
        group, placement = jobs[index], packing.placements[index]
        left, spaces = _fill(group.number - followers[index], group, spaces, placement)
        if not left:
            continue
        chosen = _split(left, choices[index], packing.pilots, queued_first)
        packing.pilots.update({site.entry: count for site, count in chosen.items()})
        new = [Slots(s.kind, s.shape, n, s.entry, None, Availability.REQUESTED) for s, n in chosen.items()]
        placement.unplaced, rests = _fill(left, group, new, placement)
        spaces = [*spaces, *rests]
    # Last, or they would crowd others out into new pilots. They keep an idle pilot from being sent away.
    for count, group, placement in zip(followers, jobs, packing.placements, strict=True):
        spaces = _fill(count, group, spaces, placement)[1] if count else spaces
    return packing


def _jobs_per_pilot(jobs: Jobs, sites: Sequence[Site]) -> dict[Site, int]:
    matching = (site for site in sites if site.kind in jobs.needs and site.entry not in jobs.avoids)
    return {site: count for site in matching if (count := site.shape.holds(jobs.needs[site.kind]))}


def _fill(left: int, jobs: Jobs, spaces: Sequence[Slots], placement: Placement) -> tuple[int, list[Slots]]:
    """Returns how many of the `left` jobs did not fit, and the remaining free resources."""
    after = []
    for space in spaces:
        need = jobs.needs.get(space.kind) if left else None
        if not need or not _may_use(jobs, space) or not (each := space.room.holds(need)):
            after.append(space)
            continue
        placed = min(left, each * space.number)
        left -= placed
        placement.has_slot |= space.availability in (Availability.FREE, Availability.IDLE)
        placement.entries.update(filter(None, [space.entry]))
        placement.pilots.update(filter(None, [space.pilot]))
        full, rest = divmod(placed, each)
        for number, taken in ((full, each), (min(rest, 1), rest), (space.number - full - min(rest, 1), 0)):
            if number and (room := space.room.less(need, taken)).cpus:
                after.append(space._replace(room=room, number=number))
    return left, after


def _may_use(jobs: Jobs, space: Slots) -> bool:
    return space.entry not in jobs.avoids and space.availability not in jobs.ignores


def _split(jobs: int, holds: Mapping[Site, int], planned: Counter[str], queued_first: bool) -> Counter[Site]:
    """Choose pilots for the jobs: queued ones, then new ones within the limits, then new ones past them.

    `holds` is in the order of rank. Asking past a limit, or of a closed entry, submits nothing, but gives
    `why` a reason to show.
    """
    chosen: Counter[Site] = Counter()
    used: dict[Hashable, float] = defaultdict(float)  # By limit: the share that better entries take.

    def take(site: Site, count: int) -> None:
        nonlocal jobs
        if (count := min(count, -(-jobs // holds[site]))) > 0:
            chosen[site] += count
            jobs -= count * holds[site]

    def spread(room: dict[Site, int]) -> None:
        while jobs > 0 and (room := {site: left for site, left in room.items() if left > 0}):
            rounds = max(min(jobs // sum(holds[site] for site in room), *room.values()), 1)
            for site in sorted(room, key=preference):
                take(site, rounds)
                room[site] -= rounds

    def preference(site: Site) -> tuple[int, int]:
        return max(holds[site] - jobs, 0), site.supply.started + planned[site.entry]

    def unused(site: Site, later: int = 0) -> int:
        most = site.supply.room + later
        if used:  # Under a limit that they share, a worse entry must not take a better one's room.
            left = (int(n * (1 - used[key]) + 1e-6) for key, n in site.supply.shared.items() if key in used)
            most = min([most, *(site.supply.queued + n for n in left)])
        return most - planned.get(site.entry, 0) - chosen.get(site, 0)

    if queued_first:
        for site in holds:
            take(site, site.supply.queued - planned[site.entry])
    opened = [site for site in holds if site.supply.is_open]
    tiers = [list(equals) for _, equals in groupby(opened or holds, key=lambda site: site.supply.rank)]
    for tier in tiers if opened else ():
        spread({site: unused(site) for site in tier})
        spread({site: unused(site, site.supply.later) for site in tier if site.supply.later})
        if jobs <= 0 or tier is tiers[-1]:
            break
        for site in tier:
            new = max(min(planned[site.entry] + chosen[site], site.supply.room) - site.supply.queued, 0)
            for key, fitting in site.supply.shared.items():
                if new or fitting <= 0:
                    used[key] = min(used[key] + new / fitting, 1) if fitting > 0 else 1
    spread(dict.fromkeys(tiers[0] if tiers else (), jobs))
    return chosen
