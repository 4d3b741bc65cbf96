"""For one client, the slot that each entry's pilots offer, and the pilots that the entry has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from broker.config.effective import Config
from broker.demand.pool import slot
from broker.demand.pool.messages import Offer, PilotId
from broker.demand.pool.packing import Shape, Supply
from broker.demand.protocol import View
from broker.model import scopes
from broker.model.pilots import PilotRef, State


def offers(config: Config, client: str, entries: Iterable[str], now: float) -> Iterator[Offer]:
    """A pilot may use any sub-entry, so an entry offers only what all its sub-entries have."""
    for entry in (config.entries[name] for name in entries):
        sub_entries = [sub for sub in entry.sub_entries.values() if sub.launch(client)]
        sub_entries = [sub for sub in sub_entries if sub.enabled] or sub_entries
        pilots = [launch.pilot for sub in sub_entries if (launch := sub.launch(client))]
        if not pilots or not entry.allows(client):
            continue
        walltime = min((pilot.walltime for pilot in pilots if pilot.walltime), default=None)
        retire, die = (int(now) + age for age in slot.lifetime(walltime)) if walltime else (slot.NEVER,) * 2
        attributes = slot.attributes_of(config, entry.name, client)
        starts = {
            str(value)
            for pilot in pilots
            for name, value in (pilot.glidein.settings.items() if pilot.glidein else ())
            if name.upper() == "START"
        }
        yield Offer(
            entry.name,
            Shape(*map(min, zip(*map(slot.shape_of, pilots), strict=True))),
            attributes | {"GLIDEIN_ToRetire": retire, "GLIDEIN_ToDie": die},
            sorted(starts),
        )


def of_unknown_size(config: Config, client: str, entries: Iterable[str]) -> Iterator[str]:
    """Entries whose glidein takes a whole node of a size that the file does not give."""
    for entry in (config.entries[name] for name in entries):
        launches = (sub.launch(client) for sub in entry.sub_entries.values() if sub.enabled)
        nodes = [each.pilot for each in launches if each and each.pilot.glidein and each.pilot.whole_node]
        sized = all({"cpus", "memory"} <= pilot.model_fields_set for pilot in nodes)
        if entry.enabled and entry.allows(client) and not sized:
            yield entry.name


@dataclass
class LivePilots:
    """One client's live pilots at one entry, compared with the slots in its pool."""

    live: dict[PilotId, PilotRef] = field(default_factory=dict)
    absent: list[PilotRef] = field(default_factory=list)  # Running, but not in the pool.
    lagging: int = 0  # In the pool, though the back end still shows them as idle.
    overdue: int = 0  # Idle for longer than `stall_after`.


def live_pilots(view: View, client: str, entry: str, joined: frozenset[PilotId], now: float) -> LivePilots:
    found = LivePilots()
    stall_after = view.config.upkeep_of(entry).stall_after
    for place in view.places(entry):
        for state in State if place.client == client else ():
            for pilot in view.pilots(place, state):
                key = (place.backend, pilot.job_id)
                found.live[key] = pilot
                if state is State.RUNNING and key not in joined:
                    found.absent.append(pilot)
                elif state is State.IDLE and key in joined:
                    found.lagging += 1
                elif state is State.IDLE and stall_after is not None and now - pilot.submitted > stall_after:
                    found.overdue += 1
    return found


def supply(view: View, client: str, entry: str, pilots: LivePilots) -> Supply:
    counts = view.counts(scopes.entry_client(entry, client))
    queued = counts.idle - pilots.lagging
    return Supply(
        room=queued + view.room(entry, client),
        queued=queued,
        overdue=pilots.overdue,
        started=counts.total - queued,
        is_open=view.is_open(entry, client),
    )
