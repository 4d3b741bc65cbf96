"""From what an operator has (a glob, a host name, an attribute) to scopes."""

from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Annotated

from pydantic import Field

from broker.config.effective import Entry, SubEntry
from broker.engine.engine import Engine
from broker.model import scopes
from broker.model.scopes import Scope
from broker.web.models import Query
from broker.web.routes import Problem, unknown

Pattern = Annotated[str, Field(min_length=1, max_length=300)]


class Selection(Query):
    scope: list[Pattern] = Field(
        default=[], max_length=100, description="A scope or an entry's name; `*` stands for part of a name."
    )
    host: list[Pattern] = Field(
        default=[], max_length=20, description="Only sub-entries whose pilots go through such a host."
    )
    where: list[Annotated[Pattern, Field(pattern="^[^=]+=")]] = Field(
        default=[], max_length=20, description="`ATTR=VALUE`: only entries with such an attribute."
    )

    @property
    def selects(self) -> bool:
        return bool(self.scope or self.host or self.where)


def select(engine: Engine, selection: Selection) -> list[Scope]:
    """Never empty: a pattern that matches nothing is an error."""
    if not selection.selects:
        raise Problem(400, "say where: give a scope, a host or an attribute")
    known = cache(lambda: dict.fromkeys(_known(engine)))  # Only a glob needs them.
    patterns = selection.scope or ["*"]
    found = list(dict.fromkeys(scope for pattern in patterns for scope in _matching(engine, pattern, known)))
    if selection.host or selection.where:
        found = [narrow for scope in found for narrow in _narrowed(engine, scope, selection)]
    if not found:
        wanted = [*(f"the host {host}" for host in selection.host), *selection.where]
        raise Problem(404, f"no entry selected has {' and '.join(wanted)}")
    return list(dict.fromkeys(found))


def existing(engine: Engine, text: str) -> Scope:
    """A scope that has left the file exists while it has pilots, overrides or closures."""
    ledger = engine.ledger
    try:
        scope = Scope.parse(text)
    except ValueError:
        raise Problem(404, f"{text} is not a scope: write {', '.join(scopes.SHAPES)}") from None
    if engine.config.limits_of(scope) is None and not (
        ledger.pilots.counts(scope).total
        or ledger.controls.overrides(scope)
        or ledger.controls.closures(scope)
    ):
        raise unknown(
            "scope", scope, (each for each in _known(engine) if each.count("/") == scope.count("/"))
        )
    return scope


def known_entry(engine: Engine, name: str) -> str:
    if name not in engine.config.entries and name not in engine.ledger.pilots.entries():
        raise unknown("entry", name, entry_names(engine))
    return name


def entry_names(engine: Engine) -> list[str]:
    """The file's entries, and then those that have left it but still have pilots."""
    return list(dict.fromkeys([*engine.config.entries, *engine.ledger.pilots.entries()]))


def clients_at(engine: Engine, entry: str) -> list[str]:
    """Those with a request or with pilots."""
    with_pilots = {place.client for place in engine.ledger.pilots.places(entry)}
    return sorted(with_pilots.union(engine.ledger.demand.by_entry().get(entry, ())))


def scopes_at(engine: Engine, name: str) -> list[Scope]:
    """Every scope that binds some pilot of the entry, its own first."""
    entry, places = engine.config.entries.get(name), engine.ledger.pilots.places(name)
    subs = entry.sub_entries.values() if entry else ()
    clients = [*clients_at(engine, name), *(entry.limits_by_client if entry else ())]
    found = [
        scopes.entry(name),
        *(scopes.sub_entry(name, sub.name) for sub in subs),
        *(scopes.sub_entry(name, place.sub_entry) for place in places),
        *(scopes.entry_client(name, client) for client in clients),
        *map(scopes.client, clients),
        *(scopes.group(group) for sub in subs for group in sub.groups),
        *(scopes.backend(backend) for sub in subs for backend in sub.backends),
        *(scopes.backend(place.backend) for place in places),
    ]
    return list(dict.fromkeys(found))


def entries_in(engine: Engine, selected: Collection[Scope]) -> list[str]:
    named = {scope.entry for scope in selected}
    wide = {scope for scope in selected if scope.entry is None}
    return [
        name
        for name in entry_names(engine)
        if name in named or (wide and wide.intersection(scopes_at(engine, name)))
    ]


def _known(engine: Engine) -> Iterator[Scope]:
    config = engine.config
    for name in entry_names(engine):
        yield from scopes_at(engine, name)
    yield from map(scopes.client, config.clients)
    yield from map(scopes.group, config.groups)
    yield from map(scopes.backend, config.backends)
    yield from (change.scope for change in engine.ledger.controls)


def _matching(engine: Engine, pattern: str, known: Callable[[], Collection[Scope]]) -> list[Scope]:
    pattern = pattern.strip("/")
    pattern = pattern if "/" in pattern else f"entries/{pattern}"
    if not set(pattern) & set("*?["):
        return [existing(engine, pattern)]
    # With as many slashes on both sides, a star cannot reach across one.
    depth = pattern.count("/")
    found = [scope for scope in known() if scope.count("/") == depth and fnmatchcase(scope, pattern)]
    if not found:
        raise Problem(404, f"no scope matches {pattern}")
    return found


def _narrowed(engine: Engine, scope: Scope, selection: Selection) -> list[Scope]:
    """An entry stands for itself where all its sub-entries match; otherwise only those that do are taken."""
    if (name := scope.entry) is None:
        raise Problem(400, f"a host or an attribute selects among entries, which {scope} is not")
    entry = engine.config.entries.get(name)
    if entry is None or not all(_has(entry, condition) for condition in selection.where):
        return []
    subs = [sub.name for sub in entry.sub_entries.values() if _goes_through(engine, sub, selection.host)]
    if scope.sub_entry is not None:
        return [scope] if scope.sub_entry in subs else []
    if scope.client is None and len(subs) < len(entry.sub_entries):
        return [scopes.sub_entry(name, sub) for sub in subs]
    return [scope] if subs else []


def _has(entry: Entry, condition: str) -> bool:
    """As in ClassAds, case does not matter."""
    name, _, value = (part.strip() for part in condition.lower().partition("="))
    return any(
        key.lower() == name and fnmatchcase(str(own).lower(), value) for key, own in entry.attributes.items()
    )


def _goes_through(engine: Engine, sub: SubEntry, patterns: list[str]) -> bool:
    """A short name, as an alarm may give it, matches that host in any domain."""
    runners = [engine.runners[name] for name in sub.backends if name in engine.runners]
    return not patterns or any(
        fnmatchcase(spelling, pattern.lower())
        for runner in runners
        for host in runner.backend.hosts(sub.options)
        for spelling in (host.lower(), host.lower().partition(".")[0])
        for pattern in patterns
    )
