"""Builds each entry from the defaults, its templates and its own table."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import reduce
from pathlib import Path

from broker.config.document import EntryTable, Raw, TemplateTable
from broker.config.effective import Entry, SubEntry
from broker.config.exports import EntryAccounting, with_default
from broker.config.fields import Table
from broker.config.files import Files, RawTable
from broker.config.launches import LAUNCH_KEYS, Launches
from broker.config.layers import LayerChecker, Types
from broker.config.merging import merged, only
from broker.config.tables import BackendSettings, Limits, Upkeep
from broker.config.validation import Origin, Validator

# The keys that `Entry` takes over unchanged.
_ENTRY_KEYS = [field.name for field in fields(Entry) if field.name in EntryTable.model_fields]
_ENTRY_KEYS.remove("sub_entries")


class EntryBuilder:
    def __init__(
        self,
        files: Files,
        types: Types,
        backends: Mapping[str, BackendSettings],
        clients: Mapping[str, Raw | None],
        validator: Validator,
        state_dir: Path,
    ) -> None:
        """`clients` has None for a client whose table is invalid."""
        self._types = types
        self._backends = backends
        self._validator = validator
        self._checker = LayerChecker(files, types, validator)
        self._launches = Launches({name: raw for name, raw in clients.items() if raw}, validator, state_dir)
        self._clients = {name: own for name, raw in clients.items() if (own := only(raw or {}, *types))}
        self.secret_files = self._launches.secret_files
        self._all_clients_known = None not in clients.values()
        self._defaults = self._layer(files.single["defaults"]) if "defaults" in files.single else ({}, set())
        self._templates = {name: self._layer(table) for name, table in files.named["templates"].items()}

    def _layer(self, table: RawTable) -> tuple[Raw, set[str]]:
        return table.raw, self._checker.faults(TemplateTable, *table)

    def default_upkeep(self) -> Upkeep:
        return self._validator.or_default(Upkeep, only(self._defaults[0], *Upkeep.model_fields))

    def build(self, name: str, own: Raw, origin: Origin) -> Entry | None:
        """None if the entry has a problem. Mere consequences of an earlier problem are not reported."""
        own_faults = self._checker.faults(EntryTable, own, origin)
        if "use" in own_faults:
            return None
        layers = [self._defaults, *(self._templates[each] for each in own.get("use", ())), (own, own_faults)]
        raw: Raw = reduce(merged, (layer for layer, _ in layers), {})
        faults = {key for _, keys in layers for key in keys}
        if "limits" not in faults:
            for key in ("max_idle", "max_total"):
                if key not in raw.get("limits", {}):
                    self._validator.report(origin.at("limits", key), "is missing: every entry needs it")
        if faults:
            return None

        table = self._validator.validate(EntryTable, only(raw, *_ENTRY_KEYS), origin)
        upkeep = self._validator.validate(Upkeep, only(raw, *Upkeep.model_fields), origin)
        sub_entries = self._sub_entries(name, raw, own, origin)
        if not (table and upkeep and sub_entries):
            return None
        launches = (launch for sub in sub_entries.values() for launch in sub.launches.values())
        if table.drain_ahead and any(launch.pilot.walltime is None for launch in launches):
            text = "needs pilot.walltime: without it, a downtime would close the entry once it is announced"
            self._validator.report(origin.at("drain_ahead"), text)
        by_client = {
            client: self._validator.or_default(Limits, merged(raw.get("client_limits", {}), layer["limits"]))
            for client, layer in raw.get("clients", {}).items()
            if "limits" in layer
        }
        settings = {key: getattr(table, key) for key in _ENTRY_KEYS}
        return Entry(name, sub_entries=sub_entries, limits_by_client=by_client, upkeep=upkeep, **settings)

    def _sub_entries(self, entry: str, raw: Raw, own: Raw, origin: Origin) -> dict[str, SubEntry] | None:
        declared, built = raw.get("sub_entries"), {}
        inherited = only(raw, *LAUNCH_KEYS, "backend", "cluster", "accounting", *self._types)
        layers = declared or {"default": {}}
        for name, layer in layers.items():
            where = origin.at("sub_entries", name) if declared else origin
            if sub_entry := self._sub_entry(entry, name, raw, merged(inherited, layer), where):
                built[name] = sub_entry
        if len(built) < len(layers):
            return None
        used = {name: self._backends[sub_entry.backends[0]].type for name, sub_entry in built.items()}
        self._refuse_unused(own, set(used.values()), origin)
        for name, layer in own.get("sub_entries", {}).items():
            self._refuse_unused(layer, {used[name]}, origin.at("sub_entries", name))
        for client, layer in own.get("clients", {}).items():
            self._refuse_unused(layer, set(used.values()), origin.at("clients", client))
        self._refuse_unused_oauth(own, built.values(), origin)
        for name, layer in own.get("sub_entries", {}).items():
            self._refuse_unused_oauth(layer, [built[name]], origin.at("sub_entries", name))
        if any(sub_entry.launches for sub_entry in built.values()) or raw.get("allowed_clients") == []:
            return built
        if self._all_clients_known:
            text = "is missing: give pilot.executable or pilot.glidein, here or for a client"
            self._validator.report(origin.at("pilot"), text)
        return None

    def _refuse_unused(self, raw: Raw, used: set[str], origin: Origin) -> None:
        for key in raw:
            if key in self._types and key not in used:
                text = f"has no effect, as the back end here is of type {' or '.join(sorted(used))}"
                self._validator.report(origin.at(key), text)

    def _refuse_unused_oauth(self, raw: Raw, subs: Iterable[SubEntry], origin: Origin) -> None:
        gateways = (self._types[self._backends[sub.backends[0]].type]().audience(sub.options) for sub in subs)
        if "oauth" in raw.get("credentials", {}) and not any(gateways):
            text = "has no effect, as pilots here go to no CE: it needs a grid_resource of type condor or arc"
            self._validator.report(origin.at("credentials", "oauth"), text)

    def _sub_entry(self, entry: str, name: str, entry_raw: Raw, raw: Raw, origin: Origin) -> SubEntry | None:
        found = self._backends_of(raw, origin)
        audience = self._types[found[1]]().audience(found[2]) if found else None
        launches = self._launches.at(entry_raw, raw, {"entry": entry, "sub_entry": name}, origin, audience)
        if not found:
            return None
        backends, first, options = found
        accounting = with_default(raw.get("accounting", {}), options)
        return SubEntry(
            name,
            backends,
            options,
            launches,
            enabled=raw.get("enabled", True),
            limits=self._validator.or_default(Limits, raw.get("limits", {})),
            groups=tuple(dict.fromkeys(map(str, [*entry_raw.get("groups", ()), *raw.get("groups", ())]))),
            cluster=str(raw["cluster"]) if "cluster" in raw else None,
            accounting=self._validator.or_default(EntryAccounting, accounting) if accounting else None,
            options_by_client=self._options_by_client(
                first, raw.get(first, {}), entry_raw.get("clients", {})
            ),
        )

    def _backends_of(self, raw: Raw, origin: Origin) -> tuple[tuple[str, ...], str, Table] | None:
        """Their names, their type, and the table of that type."""
        if "backend" not in raw:
            self._validator.report(origin.at("backend"), "is missing: name one of the [backends] tables")
            return None
        named = raw["backend"]
        backends = tuple(dict.fromkeys(map(str, [named] if isinstance(named, str) else named)))
        if any(backend not in self._backends for backend in backends):
            return None
        first, *others = sorted({self._backends[backend].type for backend in backends})
        if others:
            text = f"back ends in a list must be of one type, not {first} and {' and '.join(others)}"
            self._validator.report(origin.at("backend"), text)
            return None
        options = self._validator.validate(self._types[first]().Options, raw.get(first, {}), origin.at(first))
        return None if options is None else (backends, first, options)

    def _options_by_client(
        self, type_name: str, shared: Raw, at_entry: Mapping[str, Raw]
    ) -> dict[str, Table]:
        own: Raw = {}
        for clients in (self._clients, at_entry):
            own = merged(own, {name: raw[type_name] for name, raw in clients.items() if raw.get(type_name)})
        schema = self._types[type_name]().Options
        return {
            name: self._validator.or_default(schema, shared | raw).for_client() for name, raw in own.items()
        }
