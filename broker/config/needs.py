"""What glidein_startup.sh needs to enter its site and join a pool, and which of it an entry has itself."""

import re
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from broker.config.effective import Entry, Launch, SubEntry
from broker.model.requests import Supply

COLLECTOR = "GLIDEIN_Collector"
_BY_AUTH_METHOD = {
    "scitoken": {Supply.SCITOKEN},
    "grid_proxy": {Supply.PROXY, Supply.TOKEN_FOR_PROXY},
    "x509_cert": {Supply.PROXY},
}
_BY_SUBMIT_KEY = {"scitokensfile": Supply.SCITOKEN, "x509userproxy": Supply.PROXY}


class Need(NamedTuple):
    name: str
    met_by: Set[Supply]  # Any one of them.
    setting: str  # By which an entry meets it; empty if that comes with another need's.


_POOL = (
    Need("collector", {Supply.COLLECTOR}, f"attributes.{COLLECTOR}"),
    Need("IDTOKEN or proxy for its pool", {Supply.IDTOKEN, Supply.PROXY}, ""),
)


def auth_clauses(auth_method: str) -> list[list[str]]:
    """`+` and `;` mean "and", and `,` means "or"."""
    return [clause.split(",") for clause in re.split("[+;]", auth_method.lower())]


def is_collector(value: object) -> bool:
    """The factory's default is the word Fake."""
    return str(value or "").strip().lower() not in ("", "fake")


def unmet_needs(entry: Entry, sub_entry: SubEntry, client: str, brought: Set[Supply]) -> list[Need]:
    """What the client's pilot would lack, with what its request has brought. None for other payloads."""
    launch = sub_entry.launch(client)
    if not (launch and launch.pilot.glideinwms and launch.pilot.payload == "glideinwms"):
        return []
    supplies = brought | set(_own_supplies(entry, sub_entry, launch))
    needs = (*_to_enter(launch.pilot.glideinwms.auth_method, sub_entry), *_POOL)
    return [need for need in needs if need.met_by.isdisjoint(supplies)]


def refusal(entry: Entry, sub_entry: SubEntry, client: str, brought: Set[Supply]) -> str | None:
    """Why such a pilot is not sent, and what to do."""
    if not (needs := unmet_needs(entry, sub_entry, client, brought)):
        return None
    if brought:
        return f"the Frontend's request brings {in_words(needs)}"
    needs = [need for need in needs if need.setting]
    settings = " and ".join(need.setting for need in needs)
    other_way = (
        "wait until its Frontend has" if ":" in client else "use the NAME:CLASS of a Frontend that has"
    )
    return (
        f"a pilot would have {in_words(needs)}: set {settings} in the entry, or {other_way} a request there"
    )


def in_words(needs: Iterable[Need]) -> str:
    return " and ".join(f"no {need.name}" for need in needs)


def is_same_site(entry: Entry, sub_entry: SubEntry, other: Entry) -> bool:
    """Whether a Frontend's tokens for `other` are also those for this sub-entry.

    A Frontend makes a SciToken for a gatekeeper, and an IDTOKEN for a GLIDEIN_Site.
    """
    gateway = _grid_resource(sub_entry)
    return (
        bool(gateway)
        and gateway in map(_grid_resource, other.sub_entries.values())
        and entry.attributes.get("GLIDEIN_Site") == other.attributes.get("GLIDEIN_Site")
    )


def _grid_resource(sub_entry: SubEntry) -> list[str]:
    return (getattr(sub_entry.options, "grid_resource", None) or "").lower().split()


def _to_enter(auth_method: str, sub_entry: SubEntry) -> Iterator[Need]:
    if auth_method == "grid_proxy" and _grid_resource(sub_entry)[:1] == ["arc"]:  # It is sent no token.
        yield Need("grid_proxy", {Supply.PROXY}, "credentials.proxy_file")
        return
    for choices in auth_clauses(auth_method):
        if _BY_AUTH_METHOD.keys() >= set(choices):
            met_by = {supply for choice in choices for supply in _BY_AUTH_METHOD[choice]}
            key = "scitoken_file" if Supply.SCITOKEN in met_by else "proxy_file"
            yield Need(" or ".join(choices), met_by, f"credentials.{key}")


def _own_supplies(entry: Entry, sub_entry: SubEntry, launch: Launch) -> Iterator[Supply]:
    if launch.credentials.scitoken_file:
        yield Supply.SCITOKEN
        if str(entry.attributes.get("CONTINUE_IF_NO_PROXY")) == "True":
            yield Supply.TOKEN_FOR_PROXY
    if launch.credentials.proxy_file:
        yield Supply.PROXY
    for key, value in getattr(sub_entry.options, "submit", {}).items():
        plain = key.lower().removeprefix("+").removeprefix("my.").replace("_", "")
        if value and plain in _BY_SUBMIT_KEY:
            yield _BY_SUBMIT_KEY[plain]
        elif ".idtoken" in str(value):
            yield Supply.IDTOKEN
    if is_collector(entry.attributes.get(COLLECTOR)) or f"-param_{COLLECTOR}" in launch.pilot.arguments:
        # Whoever names a pool also lets the pilots in, perhaps by a file that only the site has.
        yield from (Supply.COLLECTOR, Supply.IDTOKEN)
