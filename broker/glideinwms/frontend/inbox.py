"""Turns the Frontends' ads into requests. An ad that cannot be used becomes a notice, and costs no other."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from broker.glideinwms.frontend.credentials import brought_by, proxies_of
from broker.glideinwms.frontend.keys import Key
from broker.glideinwms.frontend.rules import Rules
from broker.glideinwms.frontend.senders import Ad, Doorman, Rejected, Sender, text
from broker.glideinwms.orders import PARAM, WEB_OPTIONS, Order
from broker.model.requests import Notice, Removal, Request
from broker.model.units import format_duration

MAX_NOTICES = 1000
_ONE_CYCLE_SECONDS = 2  # The ads of one cycle arrive together.
_MOST = 10**9
_REMOVALS = {"WAIT": Removal.UNSENT, "IDLE": Removal.IDLE, "ALL": Removal.RUNNING}


class _Accepted(NamedTuple):
    request: Request
    sender: Sender
    contents: Mapping[Path, bytes]


@dataclass(slots=True)
class Inbox:
    """One reading of the collector."""

    rules: Rules
    doorman: Doorman
    keys: Sequence[Key]
    now: float
    notices: list[Notice] = field(default_factory=list)
    contents: dict[Path, bytes] = field(default_factory=dict, repr=False)  # Of the credentials' files.

    def take_globals(self, ads: Iterable[Ad]) -> None:
        for ad in sorted(ads, key=_heard):
            try:
                self.contents |= proxies_of(self._sender(ad))
            except ValueError as error:
                self._reject(ad, error)

    def requests(self, ads: Iterable[Ad]) -> list[Request]:
        groups: dict[tuple[str, str, str], list[_Accepted]] = defaultdict(list)
        for ad in sorted(ads, key=_heard):
            entry, client = str(ad.get("ReqGlidein")).removesuffix(f"@{self.rules.name}"), None
            try:
                sender = self._sender(ad)
                security_class = sender.word("SecurityClass")
                sender.folder(security_class)
                client = sender.client(security_class)
                groups[client, sender.client_name, entry].append(self._accept(sender, client, entry))
            except ValueError as error:
                self._reject(ad, error, client, entry if entry in self.rules.entries else None)
        current = [each for group in groups.values() for each in _of_the_last_cycle(group)]
        requests = {}
        for each in sorted(current, key=lambda each: _heard(each.sender.ad)):
            requests[each.request.key] = each.request
            self.contents |= each.contents
        return [requests[key] for key in sorted(requests)]

    def _sender(self, ad: Ad) -> Sender:
        if self.now - _heard(ad) > self.rules.max_age:
            raise Rejected(f"it is stale: it was not renewed within {format_duration(self.rules.max_age)}")
        return self.doorman.admit(ad, self.rules.factory, self.keys)

    def _accept(self, sender: Sender, client: str, entry: str) -> _Accepted:
        ad, rules = sender.ad, self.rules
        if (door := rules.entries.get(entry)) is None:
            raise Rejected(f"no entry {entry[:80]!r} is offered to Frontends")
        if door.allowed_clients is not None and client not in door.allowed_clients:
            raise Rejected(f"{client} is not in the entry's allowed_clients")
        brought = brought_by(sender, entry, door.auth_method, self.contents)
        order = Order(
            sender.client_name,
            brought.id,
            web={name: text(ad, name) for name in WEB_OPTIONS},
            params={name[len(PARAM) :]: str(ad[name]) for name in sorted(ad) if name.startswith(PARAM)},
            idle_lifetime=_count(ad, "ReqIdleLifetime", 0),
            project_id=brought.project_id,
            files=tuple(dict.fromkeys(brought.payload)),
        )
        request = Request(
            rules.source,
            f"{client}/{entry}/{order.tag}",
            client,
            entry,
            idle=_count(ad, "ReqIdleGlideins"),
            total=_count(ad, "ReqMaxGlideins", ad.get("ReqMaxRunningGlideins")),
            expires=_heard(ad) + rules.max_age,
            removal=min(_REMOVALS.get(str(ad.get("ReqRemoveExcess")), Removal.NONE), rules.most_removal),
            margin=_count(ad, "ReqRemoveExcessMargin", 0),
            tag=order.tag,
            scitoken_file=brought.scitoken,
            proxy_file=brought.proxy,
            parameters=order.parameters,
        )
        return _Accepted(request, sender, brought.contents)

    def _reject(self, ad: Ad, why: ValueError, client: str | None = None, entry: str | None = None) -> None:
        if len(self.notices) < MAX_NOTICES:
            self.notices.append(
                Notice(f"the ad {str(ad.get('Name'))[:200]!r} is rejected: {why}", client, entry)
            )


def _heard(ad: Ad) -> int:
    """The collector's stamp."""
    return heard if isinstance(heard := ad.get("LastHeardFrom"), int) else 0


def _count(ad: Ad, name: str, default: object = None) -> int:
    value = str(ad.get(name, default))
    if not (value.isdecimal() and len(value) <= 10 and int(value) <= _MOST):
        raise Rejected(f"its {name} must be a whole number from 0 to {_MOST}")
    return int(value)


def _of_the_last_cycle(group: Sequence[_Accepted]) -> list[_Accepted]:
    """A Frontend leaves the ad of a credential that it has given up. It must not add to the new one's."""
    return [
        each
        for each in group
        if each.sender.session == group[-1].sender.session
        or _heard(group[-1].sender.ad) - _heard(each.sender.ad) <= _ONE_CYCLE_SECONDS
    ]
