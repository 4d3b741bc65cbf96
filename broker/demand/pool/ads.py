"""Makes and inspects the ClassAds of slots and jobs. Runs only in a worker process."""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from classad2 import ClassAd, ClassAdException, ExprTree, Value

from broker.demand.pool import slot
from broker.demand.pool.messages import Offer
from broker.model.slots import SeenSlot, Shape
from broker.model.text import brief, digest

RESOURCES = ("Cpus", "Memory", "Disk", "GPUs")  # In the order of `Shape`.
_REQUESTS = [ExprTree(f"MY.Request{name}") for name in RESOURCES]
_LEAST = Shape(cpus=1, memory=1, disk=0, gpus=0)
_MOST_GPUS = 64
_LARGEST = 2**60  # A ClassAd's integers have 64 bits.
# What the bindings raise for an expression that loops or is too deep, and for a string that is not UTF-8.
_UNREADABLE = (ClassAdException, ValueError)
# Attributes that every glidein has, and that condor_submit adds to a job's requirements.
_STANDARD = {
    "Arch": "X86_64",
    "OpSys": "LINUX",
    "CondorVersion": "$CondorVersion: 23.0.0 2023-09-29 $",  # The oldest that a node is assumed to have.
    "PartitionableSlot": True,
    "Machine": "unknown",  # So that a job can rule out nodes by name.
    "Name": "slot1@unknown",
    "FileSystemDomain": "glidein",
    "UidDomain": "glidein",
    "HasFileTransfer": True,
    "HasFileTransferPluginMethods": "data,dav,davs,file,ftp,gs,http,https,osdf,pelican,s3,stash",
    "HasJobDeferral": True,
    "HasJobTransferPlugins": True,
    "HasPerFileEncryption": True,
    "HasSelfCheckpointTransfers": True,
    "HasTDP": True,
}
# Half of a slot's ad tells of one pilot's present moment, and nothing of the next pilot.
_OF_THE_MOMENT = re.compile(
    r"Child|Monitor|Recent|Updates|Daemon|Job|Entered|Authenticat|ExpectedMachine|TotalTime|Last|Clock|Address"
    r"|My(Address|Current)|Start$|Startd|Requirements$|Within|Assigned|Available|GLIDEIN_(Work|Paused|Min)",
    re.IGNORECASE,
)


def offer_ad(offer: Offer) -> ClassAd:
    ad = ClassAd()
    for name, value in (*_STANDARD.items(), *offer.attributes.items()):
        ad[name] = value
    ad["AvailableGPUs"] = [ClassAd(dict(offer.gpu_properties))] * min(offer.shape.gpus, _MOST_GPUS)
    return _as_new_pilot(ad, offer, offer.shape)


def learnt_ad(offer: Offer, seen: SeenSlot) -> ClassAd:
    """What HTCondor found on the node, with what the broker will give the next pilot."""
    ad = parsed(seen.ad)
    for name, value in offer.attributes.items():
        if not slot.is_detected(name):
            ad[name] = value
    return _as_new_pilot(ad, offer, seen.shape)


def _as_new_pilot(ad: ClassAd, offer: Offer, shape: Shape) -> ClassAd:
    for name, amount in zip(RESOURCES, shape, strict=True):
        ad[f"Total{name}"] = ad[f"TotalSlot{name}"] = amount
    ad["Start"] = ExprTree(slot.FINISHES_IN_TIME)
    for start in offer.starts:
        with suppress(ClassAdException):  # Only the glidein can expand a macro in START.
            ad["Start"] = ExprTree(f"({ad.lookup('Start')!r}) && ({start})")
    return sized(ad, shape)


def seen_slot(partitionable: ClassAd) -> SeenSlot | None:
    """None for an ad that no sound glidein would send."""
    with suppress(*_UNREADABLE):
        if min(shape_of(partitionable, "TotalSlot")[:3]) > 0:
            return _seen_slot(partitionable)
    return None


def _seen_slot(partitionable: ClassAd) -> SeenSlot:
    ad, names = ClassAd(), sorted(name for name in partitionable if not _OF_THE_MOMENT.match(name))
    for name in names:
        ad[name] = partitionable.lookup(name)
    # The slot's own list lacks the GPUs that payloads hold.
    gpus = [name for name in names if name.lower().startswith("gpus_") and isinstance(ad[name], ClassAd)]
    shape = shape_of(partitionable, "TotalSlot")
    ad["AvailableGPUs"] = [ad[name] for name in gpus[: shape.gpus]]
    same = (name for name in names if slot.is_detected(name) and name not in gpus)
    facts = [
        repr(ad.lookup(name)) for name in same if not re.search("^(machine|name)$|nodename", name.lower())
    ]
    return SeenSlot(
        repr(ad), shape, brief(str(ad.get("Machine", ""))), digest([*facts, repr(shape._replace(disk=0))])
    )


def sized(ad: ClassAd, room: Shape) -> ClassAd:
    for name, amount in zip(RESOURCES, room, strict=True):
        ad[name] = amount
    ad["Requirements"] = ExprTree("Start")
    return ad


def shape_of(ad: ClassAd, prefix: str = "") -> Shape:
    return Shape(*(number(ad, prefix + name) for name in RESOURCES))


def need_of(job: ClassAd, at: ClassAd) -> Shape:
    asked = (amount(evaluated(request, job, at)) for request in _REQUESTS)
    return Shape(*map(max, asked, _LEAST))


def number(ad: ClassAd, name: str) -> int:
    return amount(value_of(ad, name))


def value_of(ad: ClassAd, name: str) -> object:
    """Users write jobs' ads and can forge slots', so an odd one must cost no other its reading."""
    try:
        return ad.eval(name) if name in ad else None
    except _UNREADABLE:
        return None


def evaluated(expression: ExprTree, my: ClassAd, target: ClassAd) -> object:
    try:
        return expression.eval(my, target)
    except _UNREADABLE:
        return None


def matches(job: ClassAd, at: ClassAd) -> bool:
    try:
        return bool(job.symmetricMatch(at))
    except _UNREADABLE:
        return False


def parsed(text: str) -> ClassAd:
    """An ad that cannot be parsed matches nothing."""
    try:
        return ClassAd(text)
    except _UNREADABLE:
        return ClassAd("[Requirements = error; Start = error]")


def amount(value: object) -> int:
    """Rounded up; zero for anything but a positive number."""
    if isinstance(value, int | float) and not isinstance(value, Value) and math.isfinite(value):
        return min(max(math.ceil(value), 0), _LARGEST)
    return 0


def outside_references(ad: ClassAd, names: Iterable[str]) -> set[str]:
    """The attributes of the other side that these attributes depend on, in lower case."""
    found = _references(ad.externalRefs, (ad.lookup(name) for name in names if name in ad))
    return {reference.removeprefix("target.") for reference in found}


def slot_references(job: ClassAd, clause: ExprTree) -> set[str]:
    """The slot's attributes that a clause of the job's requirements looks at, in lower case."""
    found = _references(job.externalRefs, [clause])
    return {name.removeprefix("target.") for name in found if name and not name.startswith("my.")}


def values_behind(ad: ClassAd, names: Iterable[str]) -> tuple[str, ...]:
    """These attributes as text, with all of the ad's own that they depend on."""
    direct = [name.lower() for name in names if name in ad]
    indirect = _references(ad.internalRefs, map(ad.lookup, direct))
    return tuple(f"{name}={ad.lookup(name)!r}" for name in sorted({*direct, *indirect}) if name in ad)


def _references(find: Callable[[ExprTree], list[str]], expressions: Iterable[ExprTree]) -> set[str]:
    found: set[str] = set()
    for expression in expressions:
        with suppress(*_UNREADABLE):
            found.update(map(str.lower, find(expression)))
    return found
