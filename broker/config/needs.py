"""What a pilot of a GlideinWMS entry needs to enter its site and join a pool, and which of it the entry has.

Only what cannot work is refused. Where a script could provide something, it counts as provided.
"""

import re
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from broker.config.effective import Entry, Launch, SubEntry
from broker.config.glideinwms import Startup
from broker.model.requests import Supply

_COLLECTOR = "GLIDEIN_Collector"
_BY_AUTH_METHOD = {"scitoken": Supply.SCITOKEN, "grid_proxy": Supply.PROXY, "x509_cert": Supply.PROXY}
_BY_SUBMIT_KEY = {
    "scitokensfile": Supply.SCITOKEN,
    "usescitokens": Supply.SCITOKEN,
    "x509userproxy": Supply.PROXY,
    "usex509userproxy": Supply.PROXY,
}
# By submit key, what setup_x509.sh would find. A path that ends in `/` sends a folder's contents.
_POOL_CREDENTIALS = {
    "transferinputfiles": re.compile(r"(^|[/,\s])credential_[^/,]*\.idtoken|/\s*(,|$)"),
    "environment": re.compile("X509_USER_PROXY="),
}


class Need(NamedTuple):
    name: str
    met_by: Set[Supply]  # Any one of them.
    setting: str  # By which an entry meets it.


_POOL = (
    Need("collector", {Supply.COLLECTOR}, f"attributes.{_COLLECTOR}"),
    Need(
        "IDTOKEN for its pool",
        {Supply.IDTOKEN, Supply.PROXY},
        "a credential_NAME.idtoken in htcondor.submit.transfer_input_files",
    ),
)


def auth_clauses(auth_method: str) -> list[list[str]]:
    """`+` and `;` mean "and", and `,` means "or"."""
    return [clause.split(",") for clause in re.split("[+;]", auth_method.lower())]


def runs_startup(launch: Launch | None) -> bool:
    return launch is not None and launch.pilot.payload == "glideinwms"


def unmet_needs(entry: Entry, sub_entry: SubEntry, client: str, brought: Set[Supply]) -> list[Need]:
    """What the client's pilot would lack, with what its request has brought."""
    launch, grid_type = sub_entry.launch(client), _grid_resource(sub_entry)[:1]
    if not (launch and (startup := launch.pilot.glideinwms)):
        return []
    in_keys, needs = set(_in_submit_keys(sub_entry)), list(_tokens_needed(startup))
    supplies = {*brought, *in_keys, *_own_credentials(launch)}
    if runs_startup(launch):
        if grid_type == ["arc"] and not needs:  # Other sites may know the schedd without a credential.
            token_is_left_out = startup.auth_method == "grid_proxy" and Supply.SCITOKEN not in in_keys
            met_by = {Supply.PROXY} if token_is_left_out else {Supply.PROXY, Supply.SCITOKEN}
            needs.append(Need("grid_proxy", met_by, "credentials.proxy_file"))
        needs += _POOL
        supplies.update(_own_pool(entry, launch, startup))
    elif not grid_type:  # Another pilot, which goes to no CE.
        return []
    return [need for need in needs if need.met_by.isdisjoint(supplies)]


def refusal(entry: Entry, sub_entry: SubEntry, client: str, brought: Set[Supply]) -> str | None:
    """Why such a pilot is not sent, and what to do."""
    if not (needs := unmet_needs(entry, sub_entry, client, brought)):
        return None
    if brought:
        return f"the Frontend's request brings {in_words(needs)}"
    remedy = f"give the entry {_listed(need.setting for need in needs)}"
    if not runs_startup(sub_entry.launch(client)):
        return f"a pilot would have {in_words(needs)}, which pilot.glideinwms.auth_method asks for: {remedy}"
    if ":" not in client:
        borrow = "use a Frontend's NAME:CLASS as the client"
    elif entry.enabled:
        borrow = "wait until its Frontend has a request there"
    else:
        borrow = "probe with --credentials-from an entry where its Frontend has a request"
    return f"a pilot would have {in_words(needs)}: {borrow}, or {remedy}"


def in_words(needs: Iterable[Need]) -> str:
    return _listed(f"no {need.name}" for need in needs)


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


def _listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def _grid_resource(sub_entry: SubEntry) -> list[str]:
    return (getattr(sub_entry.options, "grid_resource", None) or "").lower().split()


def _tokens_needed(startup: Startup) -> Iterator[Need]:
    """`grid_proxy` alone says nothing of the site, since it is the default."""
    for choices in auth_clauses(startup.auth_method):
        if "scitoken" in choices and _BY_AUTH_METHOD.keys() >= set(choices):
            met_by = {_BY_AUTH_METHOD[choice] for choice in choices}
            yield Need(" or ".join(choices), met_by, "credentials.scitoken_file (or oauth)")


def _own_credentials(launch: Launch) -> Iterator[Supply]:
    if launch.credentials.scitoken_file:
        yield Supply.SCITOKEN
    if launch.credentials.proxy_file:
        yield Supply.PROXY


def _own_pool(entry: Entry, launch: Launch, startup: Startup) -> Iterator[Supply]:
    arguments = launch.pilot.arguments
    if "-clientweb" in arguments or any(file.kind == "exec" for file in startup.files):
        yield from (Supply.COLLECTOR, Supply.IDTOKEN)
    named = str(entry.attributes.get(_COLLECTOR, "")).strip().lower()
    if named not in ("", "fake") or f"-param_{_COLLECTOR}" in arguments:  # Fake is the factory's default.
        yield Supply.COLLECTOR


def _in_submit_keys(sub_entry: SubEntry) -> Iterator[Supply]:
    for key, value in getattr(sub_entry.options, "submit", {}).items():
        plain = key.lower().removeprefix("+").removeprefix("my.").replace("_", "")
        if value and plain in _BY_SUBMIT_KEY:
            yield _BY_SUBMIT_KEY[plain]
        elif plain in _POOL_CREDENTIALS and _POOL_CREDENTIALS[plain].search(str(value)):
            yield Supply.IDTOKEN
