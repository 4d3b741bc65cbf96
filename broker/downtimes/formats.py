"""Finds the outages of compute services in the XML of OSG's Topology and of GOCDB."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple
from urllib.parse import urlsplit
from xml.etree.ElementTree import Element

from broker.downtimes.document import FeedError, one_line, parse, text_of
from broker.model.controls import Announcement

# Topology writes hours from 0 to 23, and yet AM or PM. Where both readings fit, they agree.
_TOPOLOGY_HOURS = ("%I:%M %p", "%H:%M %p", "%H:%M")
_TOPOLOGY_SECTIONS = ("PastDowntimes", "CurrentDowntimes", "FutureDowntimes")
_LATEST = 253_400_000_000  # Late in the year 9999. A later time could not be shown.


class Record(NamedTuple):
    """One service in one downtime, as the feed writes it."""

    id: str
    host: str
    resource: str
    site: str
    service: str
    severity: str
    start: str
    end: str
    text: str


@dataclass
class Reading:
    """What one page or a whole feed says."""

    records: int = 0
    outages: list[Announcement] = field(default_factory=list)  # Of compute services, and not yet over.
    unreadable: list[tuple[Record, str]] = field(default_factory=list)  # Each with its problem.

    def after(self, known: Iterable[Announcement]) -> list[Announcement]:
        """What is known now. A record that cannot be read withdraws nothing that it may be a version of."""
        ids = {record.id for record, _ in self.unreadable}
        hosts = {host_name(record.host) for record, _ in self.unreadable if not record.id}
        read = {(each.id, each.host) for each in self.outages}
        doubtful = (each for each in known if each.id in ids or not hosts.isdisjoint(("", each.host)))
        return [*self.outages, *(each for each in doubtful if (each.id, each.host) not in read)]

    @property
    def problem(self) -> str | None:
        if not self.unreadable:
            return None
        (record, problem), more = self.unreadable[0], len(self.unreadable) - 1
        which = f"the downtime {record.id}" if record.id else "a downtime"
        return f"{which} cannot be read: {problem}" + (f"; nor can {more} more" if more else "")


class Format(NamedTuple):
    records: Callable[[Element], Iterator[Record]]
    time: Callable[[str], float]
    compute_services: set[str]
    is_down: Mapping[str, bool]  # By severity.


def read_page(kind: str, body: bytes, now: float) -> tuple[Reading, str | None]:
    """With the address of the next page, if there is one. Raises FeedError."""
    form, root, reading = _FORMATS[kind], parse(body), Reading()
    for record in form.records(root):
        reading.records += 1
        try:
            if outage := _outage(form, record, now):
                reading.outages.append(outage)
        except ValueError as error:
            reading.unreadable.append((record, str(error)))
    link = root.find("meta/link[@rel='next']")
    return reading, link.get("href") if link is not None and reading.records else None


def host_name(text: str) -> str:
    """In lower case, and without a scheme, a port or a final dot."""
    with suppress(ValueError):
        text = urlsplit(text if "//" in text else f"//{text}").hostname or text
    return text.lower().rstrip(".")


def _outage(form: Format, record: Record, now: float) -> Announcement | None:
    if not record.service:
        raise ValueError("it names no service")
    if record.service.lower() not in form.compute_services:
        return None
    if (is_down := form.is_down.get(record.severity.lower())) is False:
        return None
    start, until = _time(form, "start", record.start), _time(form, "end", record.end)
    if max(start, until) <= now:
        return None
    if is_down is None:
        raise ValueError(f'its severity "{record.severity}" is unknown')
    if until < start:
        raise ValueError("it ends before it starts")
    if not record.id:
        raise ValueError("it has no id")
    if not (record.host or record.resource):
        raise ValueError("it names no host")
    host = host_name(record.host)
    return Announcement(record.id, host, record.resource, record.site, start, until, record.text)


def _time(form: Format, which: str, text: str) -> float:
    with suppress(ValueError):
        if 0 <= (time := form.time(text)) < _LATEST:
            return time
    raise ValueError(f'its {which}, "{text}", is not a time')


def _children(parent: Element, *expected: str) -> Element:
    """Anything else is another kind of document, which must not pass for a feed without downtimes."""
    for child in parent:
        if child.tag not in expected:
            raise FeedError(f"its <{parent.tag}> holds <{one_line(child.tag)}>, not <{expected[0]}>")
    if text := one_line(parent.text or ""):
        raise FeedError(f"its <{parent.tag}> holds text in place of downtimes: {text}")
    return parent


def _expect_root(root: Element, tag: str, kind: str) -> None:
    if root.tag != tag:
        said = f": {one_line(root.text or '')}" if root.tag == "error" else ""  # As GOCDB refuses a query.
        raise FeedError(f"its answer is <{one_line(root.tag)}>, not the <{tag}> of a {kind} feed{said}")


def _topology_records(root: Element) -> Iterator[Record]:
    _expect_root(root, "Downtimes", "topology")
    if not len(_children(root, *_TOPOLOGY_SECTIONS)):  # With no downtimes, the server still sends them.
        raise FeedError("its <Downtimes> is empty: it lacks even <CurrentDowntimes>")
    # The server may have sorted them into its sections some time ago, so only their own times count.
    for section in root:
        for downtime in _children(section, "Downtime"):
            record = Record(
                id=text_of(downtime, "ID"),
                host=text_of(downtime, "ResourceFQDN"),
                resource=text_of(downtime, "ResourceName"),
                site="",
                service="",
                severity=text_of(downtime, "Severity"),
                start=text_of(downtime, "StartTime"),
                end=text_of(downtime, "EndTime"),
                text=text_of(downtime, "Description"),
            )
            names = [text_of(service, "Name") for service in downtime.iterfind("Services/Service")]
            yield from (record._replace(service=name) for name in names or [""])


def _topology_time(text: str) -> float:
    for hours in _TOPOLOGY_HOURS:
        with suppress(ValueError):
            return datetime.strptime(text.replace("UTC", "+0000"), f"%b %d, %Y {hours} %z").timestamp()
    raise ValueError(text)


def _gocdb_records(root: Element) -> Iterator[Record]:
    """`get_downtime` repeats a downtime for each service; `get_downtime_nested_services` lists them in it."""
    _expect_root(root, "results", "gocdb")
    for downtime in _children(root, "DOWNTIME", "meta").iterfind("DOWNTIME"):
        record = Record(
            id=one_line(downtime.get("ID", "")),
            host="",
            resource="",
            site="",
            service="",
            severity=text_of(downtime, "SEVERITY"),
            start=text_of(downtime, "START_DATE"),
            end=text_of(downtime, "END_DATE"),
            text=text_of(downtime, "DESCRIPTION"),
        )
        for service in downtime.findall("SERVICES/SERVICE") or [downtime]:
            host, site, kind = (text_of(service, tag) for tag in ("HOSTNAME", "HOSTED_BY", "SERVICE_TYPE"))
            yield record._replace(host=host, site=site, service=kind)


_FORMATS = {
    "topology": Format(
        _topology_records,
        _topology_time,
        {"ce"},
        {
            "outage": True,
            "severe": True,
            "intermittent outage": False,
            "no significant outage expected": False,
        },
    ),
    "gocdb": Format(
        _gocdb_records,
        float,
        {
            "org.opensciencegrid.htcondorce",
            "htcondor-ce",
            "arc-ce",
            "cream-ce",
            "ce",
            "gram5",
            "qcg.computing",
        },
        {"outage": True, "warning": False},
    ),
}
