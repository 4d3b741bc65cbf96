"""Finds the scopes that an operator means by a name, a glob, a host or an attribute."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from glob import has_magic
from typing import Annotated

from pydantic import Field

from broker.config.effective import Entry, SubEntry
from broker.engine.commands.base import cooperatively
from broker.engine.commands.errors import Invalid, NotFound, closest, unknown
from broker.engine.commands.models import Query
from broker.engine.engine import Engine
from broker.model import scopes
from broker.model.scopes import Scope

Pattern = Annotated[str, Field(min_length=1, max_length=300)]
_MOST_GLOBS = 100  # Each is held against every scope.


class Selection(Query):
    scope: list[Pattern] = Field(
        default=[], max_length=1000, description="A scope or an entry's name; `*` stands for part of a name."
    )
    host: list[Pattern] = Field(
        default=[], max_length=20, description="Only sub-entries whose pilots go through such a host."
    )
    where: list[Annotated[Pattern, Field(pattern="^[^=]+=")]] = Field(
        default=[], max_length=20, description="`ATTR=VALUE`: only entries with that value, or list member."
    )

    @property
    def selects(self) -> bool:
        return bool(self.scope or self.host or self.where)


async def select(engine: Engine, selection: Selection) -> list[Scope]:
    """Never empty: a pattern that matches nothing is an error."""
    if not selection.selects:
        raise Invalid("say where: give a scope, a host or an attribute")
    if sum(map(has_magic, selection.scope)) > _MOST_GLOBS:
        raise Invalid(f"a selection takes at most {_MOST_GLOBS} globs")
    found: list[Scope] = []
    known: Collection[Scope] = ()  # Only a glob needs them.
    for given in selection.scope or ["*"]:
        pattern = in_full(given)
        if has_magic(pattern):
            known = known or await _all_scopes(engine)
            found += await _matching(pattern, known)
        else:
            found.append(existing(engine, pattern))
    if selection.host or selection.where:
        found = [each async for scope in cooperatively(found) for each in _narrowed(engine, scope, selection)]
    if not found:
        wanted = [*(f"the host {host}" for host in selection.host), *selection.where]
        raise NotFound(f"no entry selected has {' and '.join(wanted)}")
    return list(dict.fromkeys(found))


def in_full(text: str) -> str:
    """A name by itself is an entry's."""
    text = text.strip("/")
    return text if "/" in text else f"entries/{text}"


def existing(engine: Engine, text: str) -> Scope:
    """A scope that has left the file exists while it has pilots, overrides or closures."""
    pilots, controls = engine.ledger.pilots, engine.ledger.controls
    try:
        scope = Scope.parse(text)
    except ValueError:
        raise NotFound(f"{text} is not a scope: write {', '.join(scopes.SHAPES)}") from None
    in_use = pilots.counts(scope).total or controls.overrides(scope) or controls.closures(scope)
    if in_use or engine.config.limits_of(scope) is not None:
        return scope
    entry = scope.entry and closest(scope.entry, entry_names(engine), cutoff=0)
    similar = engine.ledger.scopes_at(entry) if entry else shared_scopes(engine)
    raise unknown("scope", scope, (each for each in similar if each.count("/") == scope.count("/")))


def is_entry(engine: Engine, name: str) -> bool:
    return name in engine.config.entries or name in engine.ledger.pilots.entries()


def known_entry(engine: Engine, name: str) -> str:
    if not is_entry(engine, name):
        raise unknown("entry", name, entry_names(engine))
    return name


def entry_names(engine: Engine) -> list[str]:
    """The file's entries, and then the entries that have left the file but still have pilots."""
    return list(dict.fromkeys([*engine.config.entries, *engine.ledger.pilots.entries()]))


def shared_scopes(engine: Engine) -> list[Scope]:
    """The file's clients, groups and back ends."""
    config = engine.config
    return [
        *map(scopes.client, config.clients),
        *map(scopes.group, config.groups),
        *map(scopes.backend, config.backends),
    ]


async def entries_in(engine: Engine, selected: Collection[Scope] | None) -> dict[str, Collection[Scope]]:
    """The entries that the selected scopes affect, each with its `scopes_at`. None selects all."""
    named = {scope.entry for scope in selected or () if scope.entry}
    shared = {scope for scope in selected or () if not scope.entry}
    if len(named) == 1 and not shared:
        return {name: engine.ledger.scopes_at(name) for name in named if is_entry(engine, name)}
    found = {}
    async for name in cooperatively(entry_names(engine)):
        if selected is None or name in named:
            found[name] = engine.ledger.scopes_at(name)
        elif shared and not shared.isdisjoint(own := engine.ledger.scopes_at(name)):
            found[name] = own
    return found


async def _all_scopes(engine: Engine) -> Collection[Scope]:
    at_entries = (scope for own in (await entries_in(engine, None)).values() for scope in own)
    controlled = (control.scope for control in engine.ledger.controls)
    return dict.fromkeys([*at_entries, *shared_scopes(engine), *controlled])


async def _matching(pattern: str, known: Collection[Scope]) -> list[Scope]:
    # With as many slashes on both sides, a star cannot reach across a slash.
    depth = pattern.count("/")
    found = [
        each async for each in cooperatively(known) if each.count("/") == depth and fnmatchcase(each, pattern)
    ]
    if not found:
        raise NotFound(f"no scope matches {pattern}")
    return found


def _narrowed(engine: Engine, scope: Scope, selection: Selection) -> list[Scope]:
    """The scope itself if all its sub-entries match; otherwise the sub-entries that match."""
    if (name := scope.entry) is None:
        raise Invalid(f"a host or an attribute selects among entries, which {scope} is not")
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
    """As in ClassAds, case does not matter. A list matches as a whole, and by each of its members."""
    name, _, value = (part.strip() for part in condition.lower().partition("="))
    values = (str(own).lower() for key, own in entry.attributes.items() if key.lower() == name)
    # Only commas divide a list: names of sites and resources have spaces in them.
    return any(fnmatchcase(each.strip(), value) for own in values for each in (own, *own.split(",")))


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
