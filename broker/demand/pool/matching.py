"""Matches groups of jobs with slots, by HTCondor's own rules. Runs only in a worker process."""

from collections.abc import Iterator, Mapping, Sequence

from classad2 import ClassAd

from broker.demand.pool import ads, reasons
from broker.demand.pool.messages import FreeSlot, GroupResult, JobGroup, Outlook, PoolDemand
from broker.demand.pool.packing import Availability, Jobs, Site, Slots, pack
from broker.demand.pool.slot import ANY_DISK, is_detected
from broker.model.slots import Shape


def wanted(groups: Sequence[JobGroup], free: Sequence[FreeSlot], outlooks: Sequence[Outlook]) -> PoolDemand:
    """The idle pilots to keep. Free slots are filled in the order in which they are given."""
    job_ads = [ads.parsed(group.ad) for group in groups]
    kinds = _SlotKinds({name for ad in job_ads for name in ads.outside_references(ad, ad)})
    entries = [_Entry(number, outlook, kinds) for number, outlook in enumerate(outlooks, start=1)]
    spaces = [_space(slot, kinds) for slot in free]
    to_come = (slots for entry in entries for slots in entry.slots_to_come())
    spaces += sorted(to_come, key=lambda slots: slots.availability is Availability.SOON_FREE)
    sites = [entry.site for entry in entries]

    by_name = {entry.site.entry: entry for entry in entries}
    jobs, fitting, misfits = [], [], []
    for group, ad in zip(groups, job_ads, strict=True):
        needs = kinds.needs(ad)
        fits = {entry.site: need for entry in entries if (need := entry.need(needs))}
        jobs.append(_jobs(group, needs, fits))
        fitting.append({site.entry: need for site, need in fits.items()})
        tried = by_name.get(group.slowed_at)
        shown = (
            [(kinds.ads[kind], shape) for kind, shape in tried.slots]
            if tried and tried.site not in fits
            else []
        )
        misfits.append(reasons.misfit(ad, shown) if shown and fits else "")
    pilots, placements = pack(jobs, spaces, sites)

    unplaced = {index: each.unplaced for index, each in enumerate(placements) if each.unplaced}
    trials = {index: _trial(job_ads[index], entries) for index in unplaced if _may_ask(groups[index])}
    if trials := {index: trial for index, trial in trials.items() if trial.needs}:
        pilots, placements = pack([*jobs, *trials.values()], spaces, sites)
        for index, of_trial in zip(trials, placements[len(jobs) :], strict=True):
            placements[index].entries |= of_trial.entries
    distinct = {(kind, shape): kinds.ads[kind] for entry in entries for kind, shape in entry.slots}
    sentences = reasons.explain(
        [(groups[index], job_ads[index], left) for index, left in unplaced.items()],
        [(ad, shape) for (_, shape), ad in distinct.items()],
    )
    return PoolDemand(pilots, list(map(GroupResult, fitting, placements, misfits)), sentences)


def _space(slot: FreeSlot, kinds: "_SlotKinds") -> Slots:
    # No two slots have the same free disk, so the packing alone compares it.
    kind = kinds.of(ads.sized(ads.parsed(slot.ad), slot.room._replace(disk=ANY_DISK)))
    return Slots(kind, slot.room, 1, slot.entry, slot.pilot, slot.availability)


class _SlotKinds:
    """Groups slots by the attributes that decide a match, so that each kind is matched only once."""

    def __init__(self, looked_at: set[str]) -> None:
        self._names = sorted(looked_at | {"start"})
        self._known: dict[tuple[str, ...], int] = {}
        self.ads: list[ClassAd] = []

    def of(self, slot: ClassAd) -> int:
        key = ads.values_behind(slot, self._names)
        if key not in self._known:
            self._known[key] = len(self.ads)
            self.ads.append(slot)
        return self._known[key]

    def needs(self, job: ClassAd) -> dict[int, Shape]:
        matching = ((kind, slot) for kind, slot in enumerate(self.ads) if ads.matches(job, slot))
        return {kind: ads.need_of(job, slot) for kind, slot in matching}


class _Entry:
    """A job fits an entry if it fits one of the slots that its pilots have shown, or else its offer."""

    def __init__(self, number: int, outlook: Outlook, kinds: _SlotKinds) -> None:
        offer = outlook.offer
        self.outlook = outlook
        self.offered = ads.offer_ad(offer)
        self.slots = [(kinds.of(ads.learnt_ad(offer, seen)), seen.shape) for seen in outlook.seen]
        self.slots = self.slots or [(kinds.of(self.offered), offer.shape)]
        # Equal for entries at which a trial pilot may find the same.
        self.guess = kinds.of(self.offered), offer.shape, frozenset(filter(is_detected, offer.attributes))
        # The largest, because too few pilots are made up for at the next reading, and too many are lost.
        shape = Shape(*map(max, zip(*(shape for _, shape in self.slots), strict=True)))
        self.site = Site(offer.entry, -number, shape, outlook.supply)  # It is a kind of its own.

    def need(self, needs: Mapping[int, Shape]) -> Shape | None:
        return next((needs[k] for k, shape in self.slots if k in needs and shape.holds(needs[k])), None)

    def slots_to_come(self) -> Iterator[Slots]:
        site = self.site
        if self.outlook.starting:
            yield Slots(site.kind, site.shape, self.outlook.starting, site.entry, None, Availability.STARTING)
        for shape, number in self.outlook.soon_free.items():
            yield Slots(site.kind, shape, number, site.entry, None, Availability.SOON_FREE)


def _jobs(group: JobGroup, needs: Mapping[int, Shape], fits: Mapping[Site, Shape]) -> Jobs:
    # Jobs that fit no entry ask for no pilot, and must all be there to be explained.
    number = group.number if group.counted is None or not fits else min(group.number, group.counted)
    has_choice = any(s.supply.is_open and s.supply.room and s.entry not in group.avoids for s in fits)
    needs = {**needs, **{site.kind: need for site, need in fits.items()}}
    return Jobs(number, needs, group.avoids if has_choice else frozenset(), group.ignores, group.followers)


def _may_ask(group: JobGroup) -> bool:
    return group.counted is None or group.counted > group.followers


def _trial(job: ClassAd, entries: Sequence[_Entry]) -> Jobs:
    """One pilot for a job that fits no known slot, where a real one may turn out to have what it needs."""
    untried = [entry for entry in entries if entry.outlook.worth_a_look]
    by_guess = {
        guess: ads.need_of(job, entry.offered)
        for guess, entry in {entry.guess: entry for entry in untried}.items()
        if reasons.may_fit(job, entry.offered, entry.outlook.offer)
    }
    needs = {
        e.site.kind: Shape(*map(min, by_guess[e.guess], e.site.shape)) for e in untried if e.guess in by_guess
    }
    return Jobs(1, needs, ignores=(Availability.SOON_FREE,))
