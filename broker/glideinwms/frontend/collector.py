"""Talks to the factory's collector. Runs only in a worker process, since the bindings hold the GIL."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import htcondor2
from classad2 import ClassAd, ExprTree

from broker.backends.htcondor.classads import quote
from broker.glideinwms.frontend import files
from broker.glideinwms.frontend.keys import keys_in
from broker.glideinwms.frontend.requests import RequestReader, Rules
from broker.glideinwms.frontend.senders import Ad, Authenticator
from broker.model.requests import Notice, Reading, Request

# By type of ad. The global ad is sent first, since a Frontend needs its public key to make requests.
_COMMANDS = {
    "glidefactoryglobal": ("UPDATE_AD_GENERIC", "INVALIDATE_ADS_GENERIC"),
    "glidefactory": ("UPDATE_AD_GENERIC", "INVALIDATE_ADS_GENERIC"),
    "glidefactoryclient": ("UPDATE_LICENSE_AD", "INVALIDATE_LICENSE_ADS"),
}
_NO_ADDRESS = {"MyAddress": "<0.0.0.0:0>"}  # The collector drops a license ad that has none.
_UNUSED = ("GlideinMonitor", "GlideinConfig")


class CollectorClient:
    def __init__(self) -> None:
        htcondor2.param["SEC_CLIENT_INTEGRITY"] = "REQUIRED"  # Else identities could be forged.
        self._authenticator = Authenticator()

    def read(self, rules: Rules, shadow: bool) -> tuple[Reading, set[str]]:
        """The requests, and the names of their credentials' files. Unless in shadow mode, it writes those."""
        keys = list(keys_in(rules.factory.work_dir, create=not shadow))
        reader = RequestReader(rules, self._authenticator, keys, time.time())
        collector = htcondor2.Collector(rules.factory.collector)
        start, end = f"{rules.name}@", f"@{rules.name}"
        for_us = f"substr(Name, 0, {len(start)}) =?= {quote(start)}"
        reader.read_globals(_query(collector, f'GlideinMyType =?= "glideclientglobal" && {for_us}'))
        for_us = f"substr(ReqGlidein, -{len(end)}) =?= {quote(end)}"
        requests = reader.requests(_query(collector, f'GlideinMyType =?= "glideclient" && {for_us}'))
        names = {path.name for path in reader.contents}
        names.update(path.name for request in requests for path, _ in request.credential_files)
        if shadow:
            return Reading(list(map(_with_existing_files, requests)), reader.notices), names
        failures = files.write_changed(reader.contents)
        for request in requests if failures else ():
            folders = (path.parent for path, _ in request.credential_files)
            if folder := next((each for each in folders if each in failures), None):
                text = f"credentials cannot be written to {folder}: {failures[folder]}"
                reader.notices.append(Notice(text, request.client, request.entry))
        return Reading(requests, list(dict.fromkeys(reader.notices))), names

    def renew(self, copies: Mapping[Path, Path]) -> dict[Path, str | None]:
        """Give each file the content of the other. Returns the folders where that failed, with the cause."""
        return files.write_changed({old: new.read_bytes() for old, new in copies.items() if new.exists()})

    def delete_all_but(self, rules: Rules, needed: Set[str]) -> tuple[int, list[str]]:
        return files.delete_all_but(rules.factory, needed)

    def advertise(self, rules: Rules, ads: Sequence[Ad]) -> bool:
        """Replace all ads under the factory's name. True if some came from a real factory."""
        key = next(keys_in(rules.factory.work_dir, create=True))
        pem = key.public.decode().replace("\n", "\\n")
        public = {"PubKeyType": "RSA", "PubKeyID": key.id, "PubKeyValue": pem}
        collector = htcondor2.Collector(rules.factory.collector)
        before = list(_query(collector, _ours(rules), ["Name", "GlideinMyType", "GlideinWMSVersion"]))
        by_type: dict[object, dict[object, Ad]] = defaultdict(dict)
        for ad in ads:
            by_type[ad["GlideinMyType"]][ad["Name"]] = ad
        for kind, (update, _) in _COMMANDS.items():
            more = _NO_ADDRESS if kind == "glidefactoryclient" else public
            if current := by_type[kind]:
                collector.advertise([ClassAd({**ad, **more}) for ad in current.values()], update)
            if gone := {ad["Name"] for ad in before if ad["GlideinMyType"] == kind} - current.keys():
                names = ", ".join(quote(str(name)) for name in gone)
                _invalidate(collector, kind, f"identicalMember(Name, {{{names}}})")
        return any(not str(ad.get("GlideinWMSVersion")).startswith("pilot-broker") for ad in before)

    def withdraw(self, rules: Rules) -> None:
        collector = htcondor2.Collector(rules.factory.collector)
        for kind in _COMMANDS:
            _invalidate(collector, kind, _ours(rules))


def _ours(rules: Rules) -> str:
    kinds = ", ".join(map(quote, _COMMANDS))
    name = 'strcat(ReqGlideinName ?: GlideinName, "@", ReqFactoryName ?: FactoryName)'
    return f"member(GlideinMyType, {{{kinds}}}) && {name} =?= {quote(rules.name)}"


def _invalidate(collector: htcondor2.Collector, kind: str, constraint: str) -> None:
    requirements = ExprTree(f"GlideinMyType =?= {quote(kind)} && {constraint}")
    query = ClassAd({"MyType": "Query", "TargetType": kind, "Requirements": requirements})
    collector.advertise([query], _COMMANDS[kind][1])


def _query(collector: htcondor2.Collector, constraint: str, names: Collection[str] = ()) -> Iterator[Ad]:
    """Leaves out expressions, which are never evaluated, and text that is not UTF-8."""
    for ad in collector.query(htcondor2.AdType.Any, constraint, list(names)):
        values = {}
        with suppress(UnicodeError):
            for name in ad:
                with suppress(UnicodeError):
                    if not name.startswith(_UNUSED) and isinstance(value := ad[name], str | int | float):
                        values[name] = value
        yield values


def _with_existing_files(request: Request) -> Request:
    """A shadow writes no credentials, so a missing file must not block its request."""
    if all(os.access(path, os.F_OK) for path, _ in request.credential_files):
        return request
    return replace(request, scitoken_file=None, proxy_file=None)
