"""Packs jobs into free slots and pilots, and splits the pilots among entries."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Shape(NamedTuple):
    """In HTCondor's units: memory in MB, disk in KB."""

    cpus: int
    memory: int
    disk: int
    gpus: int

    def holds(self, need: "Shape") -> int:
        """How many jobs fit. Each needs at least a core."""
        return max(min(have // wanted for have, wanted in zip(self, need, strict=True) if wanted), 0)

    def less(self, need: "Shape", times: int = 1) -> "Shape":
        return Shape(*(have - wanted * times for have, wanted in zip(self, need, strict=True)))


class Jobs(NamedTuple):
    """Identical jobs. A kind of slot is a set of slots that match the same jobs."""

    number: int
    needs: Mapping[int, Shape]  # What one job takes of each kind of slot that it matches.


class Slots(NamedTuple):
    """Identical slots, and the free resources of each."""

    kind: int
    room: Shape
    number: int = 1


class Supply(NamedTuple):
    """One client's pilots at one entry."""

    room: int  # The most idle pilots that the limits allow, with those that are queued.
    queued: int = 0
    overdue: int = 0  # Among the queued, those that have waited too long to be counted on.
    started: int = 0
    is_open: bool = True


class Site(NamedTuple):
    entry: str
    kind: int
    shape: Shape
    supply: Supply


class Packing(NamedTuple):
    pilots: Counter[str]  # Idle pilots to keep, by entry.
    unplaced: list[int]  # For each of the given `Jobs`, how many fit nowhere.


def pack(jobs: Sequence[Jobs], spaces: Sequence[Slots], sites: Sequence[Site]) -> Packing:
    """Each job goes into one free slot or one pilot. A job whose pilot is overdue gets a second one."""
    packing = _stable_fit(jobs, spaces, sites)
    if not any(site.supply.overdue for site in sites):
        return packing
    # The overdue pilots stay requested, so that they keep their place in the site's queue.
    elsewhere = _stable_fit(jobs, spaces, [_without_overdue(site) for site in sites]).pilots
    for site in sites:
        if site.supply.is_open and not site.supply.overdue and elsewhere[site.entry]:
            packing.pilots[site.entry] = max(packing.pilots[site.entry], elsewhere[site.entry])
    return packing


def _without_overdue(site: Site) -> Site:
    supply = site.supply
    if not supply.overdue:
        return site
    return site._replace(supply=supply._replace(queued=supply.queued - supply.overdue, is_open=False))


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
    packing = Packing(Counter(), [0] * len(jobs))
    sites = sorted(sites, key=lambda site: (-site.supply.overdue, site.entry))
    choices = [_jobs_per_pilot(group, sites) for group in jobs]

    def order(index: int) -> tuple[int, ...]:
        largest = max(jobs[index].needs.values(), default=Shape(0, 0, 0, 0))
        return len(choices[index]), *(-amount for amount in largest)

    for index in sorted(range(len(jobs)), key=order):
        needs = jobs[index].needs
        left, spaces = _fill(jobs[index].number, needs, spaces)
        if not left:
            continue
        chosen = _split(left, choices[index], packing.pilots, queued_first)
        packing.pilots.update({site.entry: count for site, count in chosen.items()})
        left, rests = _fill(left, needs, [Slots(site.kind, site.shape, n) for site, n in chosen.items()])
        spaces = [*spaces, *rests]
        packing.unplaced[index] = left
    return packing


def _jobs_per_pilot(jobs: Jobs, sites: Sequence[Site]) -> dict[Site, int]:
    fitting = {site: site.shape.holds(jobs.needs[site.kind]) for site in sites if site.kind in jobs.needs}
    return {site: count for site, count in fitting.items() if count}


def _fill(jobs: int, needs: Mapping[int, Shape], spaces: Sequence[Slots]) -> tuple[int, list[Slots]]:
    """Returns the number of jobs that did not fit, and the remaining free resources."""
    after = []
    for space in spaces:
        need = needs.get(space.kind) if jobs else None
        if not need or not (each := space.room.holds(need)):
            after.append(space)
            continue
        placed = min(jobs, each * space.number)
        jobs -= placed
        full, rest = divmod(placed, each)
        for number, taken in ((full, each), (min(rest, 1), rest), (space.number - full - min(rest, 1), 0)):
            if number and (room := space.room.less(need, taken)).cpus:
                after.append(Slots(space.kind, room, number))
    return jobs, after


def _split(jobs: int, holds: Mapping[Site, int], planned: Counter[str], queued_first: bool) -> Counter[Site]:
    """Choose pilots for the jobs: queued ones, then new ones within the limits, then new ones past them.

    Asking past a limit, or of a closed entry, submits nothing, but gives `why` a reason to show.
    """
    chosen: Counter[Site] = Counter()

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

    if queued_first:
        for site in holds:
            take(site, site.supply.queued - planned[site.entry])
    opened = [site for site in holds if site.supply.is_open]
    spread({site: site.supply.room - planned[site.entry] - chosen[site] for site in opened})
    spread(dict.fromkeys(opened or holds, jobs))
    return chosen
