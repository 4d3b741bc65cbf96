"""Which tokens the configuration names, and which of them pilots still depend on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from broker.config.credentials import Grant
from broker.config.effective import ANY_CLIENT, Config
from broker.model.pilots import State
from broker.model.records import Pilot
from broker.state.ledger import Ledger

NOTES = "oauth"


@dataclass(frozen=True, slots=True)
class Use:
    """Pilots that have been sent with a token."""

    entry: str
    sub_entry: str
    client: str  # Or ANY_CLIENT.
    last_pilot: int | None = None  # Once the file has stopped sending them: the id of the last one.


@dataclass(slots=True)
class Record:
    """What is stored about a token file, since queued pilots outlive a configuration and a daemon."""

    grant: Grant
    uses: list[Use] = field(default_factory=list)
    failure: str | None = None  # Of the last request. `plan` and a standby, which make none, quote it.


def configured(config: Config) -> tuple[dict[Path, Record], set[Path]]:
    """Every token, and those of enabled sub-entries."""
    records: dict[Path, Record] = {}
    enabled = set()
    for entry in config.entries.values():
        for sub in entry.sub_entries.values():
            for client, launch in sub.launches.items():
                if launch.oauth and (path := launch.credentials.scitoken_file):
                    records.setdefault(path, Record(launch.oauth)).uses.append(
                        Use(entry.name, sub.name, client)
                    )
                    if entry.enabled and sub.enabled:
                        enabled.add(path)
    return records, enabled


def all_listed(ledger: Ledger) -> bool:
    """Until then, a queue may hold pilots that the ledger does not know."""
    return all(ledger.tracker(name).unlisted is None for name in ledger.config.backends)


def remaining(ledger: Ledger, stored: list[Use], current: list[Use]) -> list[Use]:
    """The current uses, and the former ones for as long as they may have pilots."""
    uses, renames, listed = dict.fromkeys(current), ledger.config.renames, all_listed(ledger)
    for former in stored:
        use = replace(former, entry=renames[former.entry]) if former.entry in renames else former
        if use in uses:
            continue
        if not listed:
            uses[use] = None
        elif has_pilots(ledger, use):
            uses[replace(use, last_pilot=use.last_pilot or ledger.last_id)] = None
    return list(uses)


def has_pilots(ledger: Ledger, use: Use) -> bool:
    """In any state: the token is also needed to follow or remove a pilot, and to get its output."""
    return any(use.last_pilot is None or pilot.id <= use.last_pilot for pilot in _pilots(ledger, use))


def _pilots(ledger: Ledger, use: Use) -> Iterator[Pilot]:
    for place in ledger.pilots.places(use.entry):
        if place.sub_entry == use.sub_entry and use.client in (place.client, ANY_CLIENT):
            for state in State:
                yield from ledger.pilots.at(place, state)
