"""Matches groups of jobs with slots, by HTCondor's own rules. Runs only in a worker process."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from classad2 import ClassAd, ClassAdException, ExprTree, Value

from broker.demand.pool.messages import FreeSlot, JobGroup, Offer, PoolDemand
from broker.demand.pool.packing import Jobs, Shape, Site, Slots, Supply, pack
from broker.demand.pool.slot import ANY_DISK
from broker.model.units import megabytes

RESOURCES = ("Cpus", "Memory", "Disk", "GPUs")  # In the order of `Shape`.
_REQUESTS = [ExprTree(f"MY.Request{name}") for name in RESOURCES]
_LEAST = Shape(cpus=1, memory=1, disk=0, gpus=0)
_REQUIREMENTS = ExprTree("MY.Requirements")
_MOST_REASONS = 20
# Attributes that every glidein has, and that condor_submit adds to a job's requirements.
_STANDARD = {
    "Arch": "X86_64",
    "OpSys": "LINUX",
    "CondorVersion": "$CondorVersion: 23.0.0 2023-09-29 $",  # The oldest that a node is assumed to have.
    "PartitionableSlot": True,
    "FileSystemDomain": "glidein",
    "UidDomain": "glidein",
    "HasFileTransfer": True,
    "HasFileTransferPluginMethods": "data,dav,davs,file,ftp,gs,http,https,s3",
    "HasJobDeferral": True,
    "HasJobTransferPlugins": True,
    "HasPerFileEncryption": True,
    "HasSelfCheckpointTransfers": True,
    "HasTDP": True,
}


def wanted(
    groups: Sequence[JobGroup],
    free: Sequence[FreeSlot],
    offers: Sequence[Offer],
    supplies: Mapping[str, Supply],
    starting: Mapping[str, int],
) -> PoolDemand:
    """The idle pilots to keep, given the free slots and each entry's pilots that are about to join."""
    ads = [ClassAd(group.ad) for group in groups]
    kinds = _SlotKinds({name for ad in ads for name in outside_references(ad, ad)})
    offered = [offer_ad(offer) for offer in offers]
    sites = [
        Site(offer.entry, kinds.of(ad), offer.shape, supplies[offer.entry])
        for offer, ad in zip(offers, offered, strict=True)
    ]
    # No two slots have the same free disk, so the packing alone compares it.
    spaces = [Slots(kinds.of(_sized(ClassAd(s.ad), s.room._replace(disk=ANY_DISK))), s.room) for s in free]
    spaces += [Slots(s.kind, s.shape, starting[s.entry]) for s in sites if starting.get(s.entry)]
    jobs = [Jobs(group.number, kinds.needs(ad)) for group, ad in zip(groups, ads, strict=True)]
    packing = pack(jobs, spaces, sites)
    unmatched = [(group, ad, n) for group, ad, n in zip(groups, ads, packing.unplaced, strict=True) if n]
    distinct = {(site.kind, site.shape): kinds.ads[site.kind] for site in sites}
    return PoolDemand(
        packing.pilots, _explain(unmatched, [(ad, shape) for (_, shape), ad in distinct.items()])
    )


def offer_ad(offer: Offer) -> ClassAd:
    ad = ClassAd()
    for name, value in (*_STANDARD.items(), *offer.attributes.items()):
        ad[name] = value
    for name, amount in zip(RESOURCES, offer.shape, strict=True):
        ad[f"Total{name}"] = ad[f"TotalSlot{name}"] = amount
    ad["Start"] = True
    for start in offer.starts:
        with suppress(ClassAdException):  # Only the glidein can expand a macro in START.
            ad["Start"] = ExprTree(f"({ad.lookup('Start')!r}) && ({start})")
    return _sized(ad, offer.shape)


def outside_references(ad: ClassAd, names: Iterable[str]) -> set[str]:
    """The attributes of the other side that these attributes depend on, in lower case."""
    found = (reference for name in names if name in ad for reference in ad.externalRefs(ad.lookup(name)))
    return {reference.lower().removeprefix("target.") for reference in found}


def _sized(slot: ClassAd, room: Shape) -> ClassAd:
    for name, amount in zip(RESOURCES, room, strict=True):
        slot[name] = amount
    slot["Requirements"] = ExprTree("Start")
    return slot


class _SlotKinds:
    """Groups slots by the attributes that decide a match, so that each kind is matched only once."""

    def __init__(self, looked_at: set[str]) -> None:
        self._names = sorted(looked_at | {"start"})
        self._known: dict[tuple[tuple[str, str], ...], int] = {}
        self.ads: list[ClassAd] = []

    def of(self, slot: ClassAd) -> int:
        direct = [name for name in self._names if name in slot]
        indirect = [inner.lower() for name in direct for inner in slot.internalRefs(slot.lookup(name))]
        key = tuple((name, repr(slot.lookup(name))) for name in sorted({*direct, *indirect}) if name in slot)
        if key not in self._known:
            self._known[key] = len(self.ads)
            self.ads.append(slot)
        return self._known[key]

    def needs(self, job: ClassAd) -> dict[int, Shape]:
        return {kind: _need(job, slot) for kind, slot in enumerate(self.ads) if job.symmetricMatch(slot)}


def amount(value: object) -> int:
    """Rounded up; zero for anything but a number."""
    if isinstance(value, int | float) and not isinstance(value, Value) and math.isfinite(value):
        return math.ceil(value)
    return 0


def _need(job: ClassAd, slot: ClassAd) -> Shape:
    asked = (amount(request.eval(job, slot)) for request in _REQUESTS)
    return Shape(*map(max, asked, _LEAST))


def _explain(
    unmatched: Sequence[tuple[JobGroup, ClassAd, int]], offers: Sequence[tuple[ClassAd, Shape]]
) -> list[str]:
    numbers: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for group, ad, left in unmatched:
        reason = _reason(ad, offers)
        numbers[reason] += left
        examples.setdefault(reason, group.example)
    shown = numbers.most_common(_MOST_REASONS)
    lines = [
        f"no entry fits {n} idle job{'s' * (n != 1)}, such as {examples[reason]}: {reason}"
        for reason, n in shown
    ]
    if others := numbers.total() - sum(n for _, n in shown):
        lines.append(f"no entry fits {others} more, for other reasons")
    return lines


def _reason(job: ClassAd, offers: Sequence[tuple[ClassAd, Shape]]) -> str:
    if not offers:
        return "no entry that this source may use has a pilot for the client"
    too_small, refused = [], False
    for ad, shape in offers:
        need = _need(job, ad)
        grown = _sized(ClassAd(repr(ad)), Shape(*map(max, shape, need)))
        if job.symmetricMatch(grown):
            too_small.append((shape, need))
        refused |= _REQUIREMENTS.eval(job, grown) is True
    if too_small:
        shape, need = min(
            too_small, key=lambda pair: sum(n / max(h, 1) for h, n in zip(*pair, strict=True) if n > h)
        )
        short = [index for index in range(len(shape)) if need[index] > shape[index]]
        return f"it needs {_describe(need, short)}, and the nearest entry offers {_describe(shape, short)}"
    if refused:
        return "the START setting of each entry that it accepts refuses it"
    required = outside_references(job, ["Requirements"])
    unknown = sorted(name for name in required if all(name not in ad for ad, _ in offers))
    hint = f" (no entry has the attribute {', '.join(unknown)})" if unknown else ""
    return f"no entry meets its requirements{hint}: {job.get('Requirements')!r:.300}"


def _describe(shape: Shape, which: Sequence[int]) -> str:
    cpus, memory, disk, gpus = shape
    sizes = f"{memory} MB of memory", f"{megabytes(disk * 1024)} MB of disk"
    words = f"{cpus} core{'s' * (cpus != 1)}", *sizes, f"{gpus} GPU{'s' * (gpus != 1)}"
    return " and ".join(words[index] for index in which)
