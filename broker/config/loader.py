"""Turns TOML files into a `Config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from broker.config.document import ClientTable, GroupTable, Raw
from broker.config.effective import Client, Config, Entry, Group
from broker.config.entries import EntryBuilder
from broker.config.errors import Problem, nearest
from broker.config.exports import AccountingSettings, gaps
from broker.config.feeds import DowntimeFeed
from broker.config.files import Files, RawTable, Unsaved
from broker.config.glideinwms import Downtime, Factory
from broker.config.launches import LAUNCH_KEYS
from broker.config.layers import LayerChecker, Types, Unavailable
from broker.config.strays import take_out_strays
from broker.config.tables import ApiSettings, BrokerSettings, ExportSettings, Pricing
from broker.config.validation import Origin, TableT, Validator
from broker.model.scopes import Scope


@dataclass(frozen=True)
class Draft:
    """The valid part of a configuration, so that further checks can report their problems in the same run."""

    config: Config
    problems: list[Problem]
    files: Files
    demand_origins: list[Origin]  # In the order of `config.demand`.

    def origin(self, table: str, name: str) -> Origin:
        return self.files.named[table][name].origin

    @property
    def faulty_entries(self) -> set[str]:
        return self.files.named["entries"].keys() - self.config.entries.keys()


def load(path: Path, backend_types: Types, source_types: Types, unsaved: Unsaved | None = None) -> Draft:
    """Raises ConfigError only where a file cannot be read at all."""
    path = path.absolute()
    validator = Validator(path.parent)
    files = Files(path, validator, unsaved)
    warnings = take_out_strays(files)

    def single(schema: type[TableT], key: str) -> TableT | None:
        table = files.single.get(key) or RawTable({}, Origin(path, (key,)))
        return validator.validate(schema, *table)

    broker = single(BrokerSettings, "broker") or BrokerSettings(name="unnamed")
    backends = {
        name: settings
        for name, table in files.named["backends"].items()
        if (settings := _typed(table, backend_types, validator))
    }
    demand = [
        (source, table.origin)
        for table in files.listed["demand"]
        if (source := _typed(table, source_types, validator))
    ]
    clients, client_layers = _clients(files, backend_types, validator)
    builder = EntryBuilder(files, backend_types, backends, client_layers, validator, broker.state_dir)
    built = {name: builder.build(name, *table) for name, table in files.named["entries"].items()}
    entries = {name: entry for name, entry in built.items() if entry}
    _check_former_names(entries, files, validator)
    downtimes = []
    for raw, origin in files.listed["downtimes"]:
        if downtime := validator.validate(Downtime, raw, origin):
            downtimes.append((downtime.closure, origin))
    config = Config(
        path=path,
        broker=broker,
        api=single(ApiSettings, "api") or ApiSettings(),
        backends=backends,
        entries=entries,
        clients=clients,
        groups={
            name: Group(group.limits, group.budget)
            for name, table in files.named["groups"].items()
            if (group := validator.validate(GroupTable, *table))
        },
        demand=tuple(source for source, _ in demand),
        pricing=single(Pricing, "pricing") or Pricing(),
        export=single(ExportSettings, "export") if "export" in files.single else None,
        accounting=single(AccountingSettings, "accounting") or AccountingSettings(),
        upkeep=builder.default_upkeep(),
        glideinwms=single(Factory, "glideinwms") if "glideinwms" in files.single else None,
        downtimes=tuple(closure for closure, _ in downtimes),
        downtime_feeds=tuple(
            feed
            for table in files.listed["downtime_feeds"]
            if (feed := validator.validate(DowntimeFeed, *table))
        ),
        secret_files=frozenset(builder.secret_files),
        files=files.filled,
        overlays={file: files.documents[file] for file in files.overlays},
        warnings=tuple(warnings),
    )
    for closure, origin in downtimes:
        _check_scope(closure.scope, config, files, origin.at("scope"), validator)
    for name, entry in entries.items() if config.accounting.destinations else ():
        for key, text in gaps(entry):
            validator.report(files.named["entries"][name].origin.at(*key), text)
    return Draft(config, validator.problems, files, [origin for _, origin in demand])


def _typed(table: RawTable, types: Types, validator: Validator) -> Any:
    """Validate a table whose other keys depend on its `type`. None if it is invalid."""
    name = table.raw.get("type")
    if name is None:
        text = f"is missing; {nearest('', types)}"
    elif not isinstance(name, str) or name not in types:
        text = f'there is no type "{name}"; {nearest(str(name), types)}'
    else:
        try:
            return validator.validate(types[name]().Settings, *table)
        except Unavailable as error:
            text = str(error)
    validator.report(table.origin.at("type"), text)
    return None


def _clients(
    files: Files, types: Types, validator: Validator
) -> tuple[dict[str, Client], dict[str, Raw | None]]:
    """The clients, and each client's table as written, or None if that is invalid."""
    checker, clients, layers = LayerChecker(files, types, validator), {}, dict[str, Raw | None]()
    for name, (raw, origin) in files.named["clients"].items():
        layers[name] = None if checker.faults(ClientTable, raw, origin) else raw
        # An entry may complete the pilot and the credentials.
        own = {key: value for key, value in raw.items() if key not in (*LAUNCH_KEYS, *types)}
        if table := validator.validate(ClientTable, own, origin):
            clients[name] = Client(table.limits, table.weight, table.account, table.budget, table.vo)
    return clients, layers


def _check_scope(scope: Scope, config: Config, files: Files, origin: Origin, validator: Validator) -> None:
    if config.limits_of(scope) is not None:
        return
    table, name = scope.table
    if name not in files.named[table]:
        validator.report(origin, f'there is no "{scope}"; {nearest(name, files.named[table])}')
    elif scope.sub_entry and name in config.entries:  # Else the table has a problem of its own.
        hint = nearest(scope.sub_entry, config.entries[name].sub_entries)
        validator.report(origin, f'there is no "{scope}"; {hint}')


def _check_former_names(entries: Mapping[str, Entry], files: Files, validator: Validator) -> None:
    written, new_names = files.named["entries"], dict[str, str]()
    for name, entry in entries.items():
        origin = written[name].origin.at("former_names")
        for former in entry.former_names:
            if former in written:
                validator.report(origin, f'"{former}" is still the name of an entry')
            elif new_names.setdefault(former, name) != name:
                validator.report(origin, f'"{former}" is also a former name of "{new_names[former]}"')
