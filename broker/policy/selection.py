"""The limits that an entry's `selection` derives for its sub-entries from the entry's own."""

from collections.abc import Collection, Iterable

from broker.model import scopes
from broker.model.scopes import Scope
from broker.policy.candidates import Candidate
from broker.policy.quota import Quota
from broker.policy.snapshot import EntryState, Snapshot


def derived_quotas(snapshot: Snapshot, state: EntryState, impaired: Collection[str]) -> list[Quota]:
    entry = snapshot.config.entries.get(state.name)
    if entry is None or len(entry.sub_entries) == 1:
        return []
    own = {name: scopes.sub_entry(entry.name, name) for name in entry.sub_entries}
    idle, total = (_limit(snapshot, scopes.entry(entry.name), key) for key in ("max_idle", "max_total"))
    rows: list[tuple[str, str, int, int]] = []
    if entry.selection == "glideinwms":
        note = "derived: the entry's, divided by its sub-entries"
        parts = max(sum(not (name in impaired and _is_announced(snapshot, own[name])) for name in own), 1)
        if parts < len(own):
            note += " that no feed has closed"
        for name, counts in state.sub_entries.items():
            uses = ("max_idle", idle, counts.idle), ("max_total", total, counts.idle + counts.running)
            rows += [(name, key, limit // parts, used) for key, limit, used in uses if limit is not None]
    elif idle is not None:
        note = "a derived limit: an even share of the entry's"
        limits = {name: _limit(snapshot, scope, "max_idle") for name, scope in own.items()}
        share = _even_share(idle, [limit for name, limit in limits.items() if name not in impaired])
        for name in (name for name, limit in limits.items() if limit is None):
            used = state.sub_entries[name].idle + snapshot.releasing.get(own[name], 0)
            rows.append((name, "max_idle", share, used))
    return [
        Quota(key, own[name], limit, used, note=note, live=_live(state, name))
        for name, key, limit, used in rows
    ]


def find_impaired(candidates: Iterable[Candidate]) -> set[str]:
    """The sub-entries that some client cannot use fully. They leave their share to the others."""
    usable: dict[tuple[str, str], bool] = {}
    for each in candidates:
        key = each.place.sub_entry, each.place.client
        usable[key] = usable.get(key) or not (each.closed or each.probing)
    return {sub_entry for (sub_entry, _), ok in usable.items() if not ok}


def _is_announced(snapshot: Snapshot, scope: Scope) -> bool:
    """Whether a downtime from a feed has begun there, or is drained ahead of."""
    announced = (each for each in snapshot.closures.get(scope, ()) if each.announcement)
    return any(each.start <= snapshot.now or each.drain_ahead for each in announced)


def _even_share(entry_limit: int, own_limits: list[int | None]) -> int:
    """For each sub-entry that has no limit of its own."""
    left = max(entry_limit - sum(limit or 0 for limit in own_limits), 0)
    return -(-left // max(own_limits.count(None), 1))


def _limit(snapshot: Snapshot, scope: Scope, key: str) -> int | None:
    return next((int(quota.limit) for quota in snapshot.quotas.get(scope, ()) if quota.key == key), None)


def _live(state: EntryState, sub_entry: str) -> dict[str, int]:
    return {
        client.name: sum(each.counts.total for each in client.places if each.place.sub_entry == sub_entry)
        for client in state.clients
    }
