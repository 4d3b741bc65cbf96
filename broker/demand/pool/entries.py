"""For one client, the slot that each entry's pilots offer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from broker.config.effective import Config, SubEntry
from broker.config.tables import PilotSettings
from broker.demand.pool import slot
from broker.demand.pool.messages import Offer
from broker.model.slots import SeenSlot, Shape
from broker.model.text import digest


def sub_entries(config: Config, client: str, entry: str) -> list[tuple[SubEntry, PilotSettings]]:
    """Those that the client's next pilot may use, each with that pilot."""
    subs = config.entries[entry].sub_entries.values()
    found = [(sub, launch.pilot) for sub in subs if (launch := sub.launch(client))]
    return [each for each in found if each[0].enabled] or found


def offers(config: Config, client: str, entries: Iterable[str], now: float) -> Iterator[Offer]:
    """A pilot may use any sub-entry, so an entry offers only what all its sub-entries have."""
    for entry in (config.entries[name] for name in entries):
        pilots = [pilot for _, pilot in sub_entries(config, client, entry.name)]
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
            entry.gpu_properties,
        )


def of_unknown_size(config: Config, client: str, entries: Iterable[str]) -> Iterator[str]:
    """Entries whose glidein takes a whole node of a size that the file does not give."""
    for entry in (config.entries[name] for name in entries):
        launches = (sub.launch(client) for sub in entry.sub_entries.values() if sub.enabled)
        nodes = [each.pilot for each in launches if each and each.pilot.glidein and each.pilot.whole_node]
        sized = all({"cpus", "memory"} <= pilot.model_fields_set for pilot in nodes)
        if entry.enabled and entry.allows(client) and not sized:
            yield entry.name


def settings_digest(config: Config, client: str, entry: str) -> str:
    """Changes with whatever may change the slot of the entry's next pilot."""
    routes = [(sub.backends, sub.options, pilot) for sub, pilot in sub_entries(config, client, entry)]
    return digest([repr(routes), repr(config.entries[entry].attributes)])


def common_to_sub_entries(
    config: Config, client: str, offer: Offer, seen: Sequence[SeenSlot]
) -> list[SeenSlot]:
    """A slot from a larger sub-entry does not count in full, since the next pilot may go to a smaller one."""
    if len({slot.shape_of(pilot) for _, pilot in sub_entries(config, client, offer.entry)}) == 1:
        return list(seen)
    return [replace(each, shape=Shape(*map(min, each.shape, offer.shape))) for each in seen]
