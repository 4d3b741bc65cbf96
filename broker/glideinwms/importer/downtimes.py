"""Translates the factory's downtimes file."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from pathlib import Path

from broker.glideinwms.importer.entries import Globals, clients_of
from broker.glideinwms.importer.notes import Notes
from broker.glideinwms.importer.xml import BadInput
from broker.model import scopes


def read_downtimes(
    path: Path, entries: Collection[str], backends: Collection[str], shared: Globals, notes: Notes
) -> Iterator[dict[str, object]]:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    for number, line in enumerate(lines, 1):
        period, _, reason = line.partition("#")
        if not (words := period.split()):
            continue
        where = f"{path.name}:{number}"
        try:
            start, until = _time(words[0]), None if words[1] == "None" else _time(words[1])
        except (ValueError, IndexError):
            notes.add("A downtime that is not START END ENTRY FRONTEND CLASS with offsets is left out", where)
            continue
        entry, frontend, security_class = [*words, *("factory", "All", "All")[len(words) - 2 :]][2:5]
        everywhere = entry in ("factory", "All")
        if until and until < max(start, datetime.now(UTC)):
            notes.add("A downtime that has ended is left out", where)
            continue
        if not everywhere and entry not in entries:
            notes.add("A downtime of an entry that was not imported is left out", where)
            continue
        if frontend == security_class == "All":
            found = list(map(scopes.backend, backends)) if everywhere else [scopes.entry(entry)]
        else:
            clients = clients_of(frontend, security_class, shared)
            found = [scopes.client(c) if everywhere else scopes.entry_client(entry, c) for c in clients]
            if not clients or (security_class == "All" and frontend not in shared.classes):
                notes.add("No main file gives a downtime's Frontends and classes: check its scope", where)
        for scope in found:
            table = {"scope": scope, "start": start, "until": until, "reason": reason.strip()}
            yield {key: value for key, value in table.items() if value}


def _time(text: str) -> datetime:
    return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z")
