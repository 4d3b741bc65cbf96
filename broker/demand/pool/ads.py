"""Makes and inspects the ClassAds of slots and jobs. Runs only in a worker process."""

import math
import re
from collections.abc import Iterable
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
    ad = ClassAd(seen.ad)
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


def seen_slot(partitionable: ClassAd) -> SeenSlot:
    ad, names = ClassAd(), sorted(name for name in partitionable if not _OF_THE_MOMENT.match(name))
    for name in names:
        ad[name] = partitionable.lookup(name)
    # The slot's own list lacks the GPUs that payloads hold.
    gpus = [name for name in names if name.lower().startswith("gpus_") and isinstance(ad[name], ClassAd)]
    shape = shape_of(ad, "TotalSlot")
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
    asked = (amount(request.eval(job, at)) for request in _REQUESTS)
    return Shape(*map(max, asked, _LEAST))


def number(ad: ClassAd, name: str) -> int:
    return amount(ad.eval(name)) if name in ad else 0


def amount(value: object) -> int:
    """Rounded up; zero for anything but a number."""
    if isinstance(value, int | float) and not isinstance(value, Value) and math.isfinite(value):
        return math.ceil(value)
    return 0


def outside_references(ad: ClassAd, names: Iterable[str]) -> set[str]:
    """The attributes of the other side that these attributes depend on, in lower case."""
    found = (reference for name in names if name in ad for reference in ad.externalRefs(ad.lookup(name)))
    return {reference.lower().removeprefix("target.") for reference in found}


def values_behind(ad: ClassAd, names: Iterable[str]) -> tuple[str, ...]:
    """These attributes as text, with all of the ad's own that they depend on."""
    direct = [name.lower() for name in names if name in ad]
    indirect = [inner.lower() for name in direct for inner in ad.internalRefs(ad.lookup(name))]
    return tuple(f"{name}={ad.lookup(name)!r}" for name in sorted({*direct, *indirect}) if name in ad)
