"""Turns the Frontends' ads into requests. An unusable ad becomes a notice and affects no other ad."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from broker.config.glideinwms import Factory
from broker.config.needs import Need, in_words
from broker.glideinwms.frontend.credentials import credentials_of, proxies_of
from broker.glideinwms.frontend.keys import Key
from broker.glideinwms.frontend.senders import Ad, Authenticator, Rejected, Sender, text
from broker.glideinwms.params import PARAM, WEB_OPTIONS, FrontendParams
from broker.model.requests import Notice, Removal, Request, Supply
from broker.model.units import format_duration

MAX_NOTICES = 1000  # Beyond these, each offered entry still gets one.
_LONGEST_NAME = 200
_ONE_CYCLE_SECONDS = 2  # The ads of one cycle arrive together.
_MAX_COUNT = 10**9
_REMOVALS = {"WAIT": Removal.UNSENT, "IDLE": Removal.IDLE, "ALL": Removal.RUNNING}


class EntryRules(NamedTuple):
    auth_method: str
    allowed_clients: tuple[str, ...] | None
    needs: Sequence[Need] = ()  # Those that the entry does not meet itself.


@dataclass(frozen=True, slots=True)
class Rules:
    """The part of the configuration that the worker process needs."""

    source: str
    name: str  # INSTANCE@FACTORY, the suffix of every ad's name.
    factory: Factory
    entries: Mapping[str, EntryRules]
    max_age: float
    max_removal: Removal  # Caps what a Frontend may ask for.


class _Accepted(NamedTuple):
    request: Request
    sender: Sender
    contents: Mapping[Path, bytes]


@dataclass(slots=True)
class RequestReader:
    """Collects the requests, notices and credential files of one query of the collector."""

    rules: Rules
    authenticator: Authenticator
    keys: Sequence[Key]
    now: float
    notices: list[Notice] = field(default_factory=list)
    contents: dict[Path, bytes] = field(default_factory=dict, repr=False)
    _noticed: set[str | None] = field(default_factory=set)

    def read_globals(self, ads: Iterable[Ad]) -> None:
        for ad in sorted(ads, key=_last_heard):
            try:
                self.contents |= proxies_of(self._sender(ad))
            except ValueError as error:
                self._reject(ad, error)

    def requests(self, ads: Iterable[Ad]) -> list[Request]:
        groups: dict[tuple[str, str, str], list[_Accepted]] = defaultdict(list)
        for ad in sorted(ads, key=_last_heard):
            entry, client = str(ad.get("ReqGlidein")).removesuffix(f"@{self.rules.name}"), None
            try:
                sender = self._sender(ad)
                security_class = sender.word("SecurityClass")
                sender.folder(security_class)
                client = sender.client(security_class)
                groups[client, sender.client_name, entry].append(self._accept(sender, client, entry))
            except ValueError as error:
                self._reject(ad, error, client, entry[:_LONGEST_NAME])
        current = [each for group in groups.values() for each in _of_the_last_cycle(group)]
        requests = {}
        for each in sorted(current, key=lambda each: _last_heard(each.sender.ad)):
            requests[each.request.key] = each.request
            self.contents |= each.contents
        return [requests[key] for key in sorted(requests)]

    def _sender(self, ad: Ad) -> Sender:
        if self.now - _last_heard(ad) > self.rules.max_age:
            raise Rejected(f"it is stale: it was not renewed within {format_duration(self.rules.max_age)}")
        return self.authenticator.authenticate(ad, self.rules.factory, self.keys)

    def _accept(self, sender: Sender, client: str, entry: str) -> _Accepted:
        ad, rules = sender.ad, self.rules
        if (allowed := rules.entries.get(entry)) is None:
            raise Rejected(f"no entry {entry[:80]!r} is offered to Frontends")
        if allowed.allowed_clients is not None and client not in allowed.allowed_clients:
            raise Rejected(f"{client} is not in the entry's allowed_clients")
        credentials = credentials_of(sender, entry, allowed.auth_method, self.contents)
        if unmet := [need for need in allowed.needs if need.met_by.isdisjoint(credentials.supplies)]:
            hint = "; a Frontend makes an IDTOKEN only for an entry with the attribute GLIDEIN_Site"
            raise Rejected(
                f"it brings {in_words(unmet)}" + hint * any(Supply.IDTOKEN in need.met_by for need in unmet)
            )
        params = FrontendParams(
            sender.client_name,
            credentials.id,
            web={name: text(ad, name) for name in WEB_OPTIONS},
            params={name[len(PARAM) :]: str(ad[name]) for name in sorted(ad) if name.startswith(PARAM)},
            idle_lifetime=_count(ad, "ReqIdleLifetime", 0),
            project_id=credentials.project_id,
            files=tuple(dict.fromkeys(credentials.payload)),
        )
        request = Request(
            rules.source,
            f"{client}/{entry}/{params.tag}",
            client,
            entry,
            idle=_count(ad, "ReqIdleGlideins"),
            total=_count(ad, "ReqMaxGlideins", ad.get("ReqMaxRunningGlideins")),
            expires=_last_heard(ad) + rules.max_age,
            removal=min(_REMOVALS.get(str(ad.get("ReqRemoveExcess")), Removal.NONE), rules.max_removal),
            margin=_count(ad, "ReqRemoveExcessMargin", 0),
            tag=params.tag,
            scitoken_file=credentials.scitoken,
            proxy_file=credentials.proxy,
            parameters=params.parameters,
            supplies=credentials.supplies,
        )
        return _Accepted(request, sender, credentials.contents)

    def _reject(self, ad: Ad, why: ValueError, client: str | None = None, entry: str | None = None) -> None:
        if len(self.notices) < MAX_NOTICES or (entry in self.rules.entries and entry not in self._noticed):
            name = str(ad.get("Name"))[:_LONGEST_NAME]
            self.notices.append(Notice(f"the ad {name!r} is rejected: {why}", client, entry, name))
            self._noticed.add(entry)


def _last_heard(ad: Ad) -> int:
    """When the collector last received the ad."""
    return heard if isinstance(heard := ad.get("LastHeardFrom"), int) else 0


def _count(ad: Ad, name: str, default: object = None) -> int:
    value = str(ad.get(name, default))
    if not (value.isdecimal() and len(value) <= 10 and int(value) <= _MAX_COUNT):
        raise Rejected(f"its {name} must be a whole number from 0 to {_MAX_COUNT}")
    return int(value)


def _of_the_last_cycle(group: Sequence[_Accepted]) -> list[_Accepted]:
    """Drops the ads that a Frontend left behind for replaced credentials, which must not add to demand."""
    return [
        each
        for each in group
        if each.sender.session == group[-1].sender.session
        or _last_heard(group[-1].sender.ad) - _last_heard(each.sender.ad) <= _ONE_CYCLE_SECONDS
    ]
