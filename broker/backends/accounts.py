"""Finds the secrets that one client's pilots could read from another's, as they run under one account."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from broker.backends.protocol import NO_SHARED_ACCOUNT, Backend
from broker.config.effective import ANY_CLIENT, Config, Launch, SubEntry
from broker.model.pilots import Place

_Secrets = dict[str, set[str]]  # Each secret, with the back ends whose pilots have it.


class Accounts:
    """A secret is exposed if another client's pilots share the account but are not given that secret.

    `problems` checks the clients in the configuration, and `refusal` any other that asks over REST.
    """

    def __init__(self, config: Config, backends: Mapping[str, Backend[Any, Any]]) -> None:
        self._config, self._backends = config, backends
        self._frontends = _frontends(config)
        self._named = _named_clients(config) | self._frontends
        self._secrets: dict[str, dict[str, _Secrets]] = defaultdict(dict)  # By account and client.
        for account, backend, client, launch in self._launches():
            own = self._secrets[account].setdefault(client, {})
            for secret in self._secrets_of(client, launch):
                own.setdefault(secret, set()).add(backend)

    def problems(self) -> Iterator[tuple[str, str]]:
        """Each back end that must be refused, and why."""
        for account, clients in self._secrets.items():
            named = sorted(clients.keys() - {ANY_CLIENT})
            yield from self._exposed(account, named, {client: clients[client] for client in named}).items()

    @cached_property
    def private_paths(self) -> tuple[Path, ...]:
        """Each file and folder that holds the daemon's state or a secret."""
        config, export, factory = self._config, self._config.export, self._config.glideinwms
        paths = {config.broker.state_dir, config.api.tls_key_file, *config.secret_files}
        paths |= {export.password_file if export else None, factory.credentials_dir if factory else None}
        paths.update(*(backend.secret_files for backend in self._backends.values()))
        apel, auditor = config.accounting.apel, config.accounting.auditor
        paths |= {apel.directory if apel else None, auditor.key_file if auditor else None}
        if config.broker.database:  # Its URL may hold a password.
            paths.add(config.path)
            paths.update(path for path, pattern in config.files.items() if pattern in config.broker.overlay)
        for entry in config.entries.values():
            for sub_entry in entry.sub_entries.values():
                paths.update(*map(_secret_files, sub_entry.launches.values()))
        return tuple(sorted(filter(None, paths)))

    def refusal(self, place: Place) -> str | None:
        """Why a client that the configuration does not name may not use this place."""
        sub_entry = self._config.sub_entry(place)
        if place.client in self._named or sub_entry is None:
            return None
        for account, _, _ in self._accounts_at(place.backend, sub_entry, [ANY_CLIENT]):
            clients = self._secrets[account]
            found = self._exposed(account, sorted(clients), {place.client: clients.get(ANY_CLIENT, {})})
            return next(iter(found.values()), None)
        return None

    def _exposed(
        self, account: str, owners: Sequence[str], readers: Mapping[str, _Secrets]
    ) -> dict[str, str]:
        """For each back end that exposes an owner's secret to a reader, one example."""
        given = Counter(secret for secrets in readers.values() for secret in secrets)
        found = {}
        for owner in owners:
            for secret, backends in self._secrets[account][owner].items():
                for backend in sorted(backends) if given[secret] < len(readers) else ():
                    if backend not in found and not self._config.backends[backend].shared_account:
                        reader = next(name for name, secrets in readers.items() if secret not in secrets)
                        found[backend] = _explain(account, backend, secret, owner, reader)
        return found

    def _launches(self) -> Iterator[tuple[str, str, str, Launch]]:
        for entry in self._config.entries.values():
            clients = [*self._named, ANY_CLIENT] if entry.allowed_clients is None else entry.allowed_clients
            for sub_entry in entry.sub_entries.values():
                for backend in sub_entry.backends if entry.enabled and sub_entry.enabled else ():
                    for account, client, launch in self._accounts_at(backend, sub_entry, clients):
                        yield account, backend, client, launch

    def _accounts_at(
        self, backend: str, sub_entry: SubEntry, clients: Iterable[str]
    ) -> Iterator[tuple[str, str, Launch]]:
        """At a CE, equal credentials mean one account. A Frontend sends credentials of its own."""
        account = self._backends[backend].account(sub_entry.options)
        if account == NO_SHARED_ACCOUNT:
            return
        site = "" if account else ", ".join(self._backends[backend].hosts(sub_entry.options))
        for client in clients:
            if (account or client not in self._frontends) and (launch := sub_entry.launch(client)):
                yield account or _chosen_by(site or backend, launch), client, launch

    def _secrets_of(self, client: str, launch: Launch) -> Iterator[str]:
        yield from _shown_to_site(launch)
        if launch.pilot.glidein:
            yield str(launch.pilot.glidein.token_file)
        if client in self._frontends and launch.pilot.glideinwms:
            yield f"the credentials that the requests of {client} bring"


def _chosen_by(site: str, launch: Launch) -> str:
    return f"that of {' and '.join(_shown_to_site(launch)) or 'pilots without credentials'} at {site}"


def _shown_to_site(launch: Launch) -> Iterator[str]:
    """All tokens of one OAuth client have one subject, whatever their files."""
    if launch.oauth:
        yield f"the tokens of {launch.oauth.client.client_id} from {launch.oauth.client.issuer}"
    elif launch.credentials.scitoken_file:
        yield str(launch.credentials.scitoken_file)
    if launch.credentials.proxy_file:
        yield str(launch.credentials.proxy_file)


def _secret_files(launch: Launch) -> Iterator[Path | None]:
    if not launch.oauth:  # Else the file lies in `state_dir`.
        yield launch.credentials.scitoken_file
    yield launch.credentials.proxy_file
    if launch.pilot.glidein:
        yield launch.pilot.glidein.token_file


def _named_clients(config: Config) -> set[str]:
    named = {*config.clients, *(getattr(source, "client", ANY_CLIENT) for source in config.demand)}
    for entry in config.entries.values():
        named.update(entry.allowed_clients or (), entry.limits_by_client)
        named.update(*(sub_entry.launches for sub_entry in entry.sub_entries.values()))
    return named - {ANY_CLIENT}


def _frontends(config: Config) -> set[str]:
    """The Frontends' client names: one for each security class."""
    if not (config.glideinwms and any(source.type == "frontend" for source in config.demand)):
        return set()
    return {f"{name}:{each}" for name, table in config.glideinwms.frontends.items() for each in table.classes}


def _explain(account: str, backend: str, secret: str, owner: str, reader: str) -> str:
    return (
        f'pilots of "{owner}" and "{reader}" would run under one account ({account}), where those of '
        f'"{reader}" could read {secret}; give each client an account of its own, close entries with '
        f"allowed_clients, or accept it with shared_account = true in [backends.{backend}]"
    )
