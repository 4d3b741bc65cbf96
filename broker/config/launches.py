"""Merges the `pilot` and `credentials` tables of a sub-entry with those of each client."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path

from broker.config.credentials import Credentials, CredentialsTable, Grant, OAuthClient
from broker.config.document import LaunchTable, Raw
from broker.config.effective import ANY_CLIENT, Launch
from broker.config.fields import FilePath, Table
from broker.config.merging import merged, only
from broker.config.tables import PilotSettings
from broker.config.validation import Errors, Origin, TableT, Validator, frozen
from broker.model.units import MB

MEMORY_PER_CPU = 2048 * MB  # For a pilot that states none.
LAUNCH_KEYS = tuple(LaunchTable.model_fields)
_PLACEHOLDER = re.compile(r"\{(entry|sub_entry)\}")


def _client_layers(clients: Mapping[str, Raw]) -> dict[str, Raw]:
    return {name: layer for name, raw in clients.items() if (layer := only(raw, *LAUNCH_KEYS))}


def _with_memory(pilot: PilotSettings) -> PilotSettings:
    """A glidein offers its memory to jobs, so it cannot leave the amount to the site."""
    if pilot.glidein and pilot.request and not pilot.memory and not pilot.whole_node:
        return pilot.model_copy(update={"memory": MEMORY_PER_CPU * pilot.cpus})
    return pilot


def _without_oauth(raw: Raw) -> Raw:
    return raw | {
        "credentials": {key: each for key, each in raw.get("credentials", {}).items() if key != "oauth"}
    }


class _SecretFile(Table):
    client_secret_file: FilePath


class Launches:
    """Thousands of sub-entries have a handful of different launches, so each is made once."""

    def __init__(self, clients: Mapping[str, Raw], validator: Validator, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._clients = _client_layers(clients)
        self._validator = validator
        self._tables: dict[Hashable, dict[str, Launch]] = {}
        self._shared: dict[tuple[int, Credentials, Grant | None], Launch] = {}
        self.secret_files: set[Path] = set()  # Of OAuth clients, also of those that no pilot uses.
        for raw in self._clients.values():
            self._note_secret_file(raw)

    def at(
        self, entry: Raw, sub_entry: Raw, names: dict[str, str], origin: Origin, audience: str | None
    ) -> dict[str, Launch]:
        """By client. `sub_entry` is merged with its entry; `names` fill placeholders such as {entry}.

        `audience` is the gateway's. Without one, pilots pass no CE and `oauth` is left out.
        """
        base, allowed = only(sub_entry, *LAUNCH_KEYS), entry.get("allowed_clients")
        own = _client_layers(entry.get("clients", {}))
        key = frozen([base, own, allowed, bool(audience)])
        if key not in self._tables:
            layers = {ANY_CLIENT: base}
            for client in self._clients | own:
                if allowed is None or client in allowed:
                    layers[client] = merged(merged(base, self._clients.get(client, {})), own.get(client, {}))
            for client, raw in layers.items():
                self._note_secret_file(raw)
                layers[client] = raw if audience else _without_oauth(raw)
            self._tables[key] = self._make(layers, origin)
        launches = {client: self._filled(launch, names) for client, launch in self._tables[key].items()}
        if not audience:
            return launches
        return {client: self._with_token(launch, audience) for client, launch in launches.items()}

    def _with_token(self, launch: Launch, audience: str) -> Launch:
        """Turns `oauth` into a token file."""
        if not (isinstance(launch.credentials, CredentialsTable) and (oauth := launch.credentials.oauth)):
            return launch
        client = OAuthClient(oauth.issuer, oauth.client_id, oauth.client_secret_file)
        grant = Grant(client, oauth.audience or audience)
        credentials = Credentials.model_construct(
            scitoken_file=grant.file(self._state_dir), proxy_file=launch.credentials.proxy_file
        )
        return self._share(Launch(launch.pilot, credentials, grant))

    def _make(self, layers: Mapping[str, Raw], origin: Origin) -> dict[str, Launch]:
        validator, shared = self._validator, layers[ANY_CLIENT]
        launches, shared_errors = {}, dict[tuple[type[Table], str], Errors]()

        def validated(schema: type[TableT], key: str, client: str) -> TableT | None:
            table = layers[client].get(key, {})
            result = validator.try_validate(schema, table)
            if not isinstance(result, list):
                return result
            if table == shared.get(key):
                shared_errors[schema, key] = result
            else:
                validator.report_errors(result, schema, table, origin.at("clients", client, key))
            return None

        for client, raw in layers.items():
            pilot = validated(PilotSettings, "pilot", client)
            schema = CredentialsTable if "oauth" in raw.get("credentials", {}) else Credentials
            if (credentials := validated(schema, "credentials", client)) and pilot and pilot.payload:
                launches[client] = self._share(Launch(_with_memory(pilot), credentials))
        # A shared table may leave required keys to the clients.
        for (shared_schema, key), errors in shared_errors.items():
            if not launches or any(error["type"] != "missing" for error in errors):
                validator.report_errors(errors, shared_schema, shared[key], origin.at(key))
        return launches

    def _note_secret_file(self, raw: Raw) -> None:
        named = only(raw.get("credentials", {}).get("oauth", {}), "client_secret_file")
        if isinstance(table := self._validator.try_validate(_SecretFile, named), _SecretFile):
            self.secret_files.add(table.client_secret_file)

    def _share(self, launch: Launch) -> Launch:
        return self._shared.setdefault((id(launch.pilot), launch.credentials, launch.oauth), launch)

    def _filled(self, launch: Launch, names: Mapping[str, str]) -> Launch:
        paths = {
            key: Path(_PLACEHOLDER.sub(lambda match: names[match[1]], str(path)))
            for key, path in vars(launch.credentials).items()
            if isinstance(path, Path) and "{" in str(path)
        }
        if not paths:
            return launch
        return self._share(replace(launch, credentials=launch.credentials.model_copy(update=paths)))
