"""`check --live`: tries what the configuration names, and submits nothing."""

import asyncio
import getpass
import os
import ssl
import stat
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from broker import parts
from broker.accounting.export.service import findings as export_findings
from broker.backends.protocol import BackendError, Batch, Finding, SiteLimit
from broker.config.effective import NO_LIMITS, Config
from broker.daemon import pool_tokens
from broker.downtimes.findings import findings as feed_findings
from broker.model.pilots import Place
from broker.model.requests import CredentialFile, CredentialKind
from broker.model.units import format_time
from broker.state import credentials
from broker.store import database
from broker.tokens import check as tokens

_WORDS = {"scitoken": "token", "proxy": "proxy"}


async def findings(config: Config) -> list[Finding]:
    """Checks as the calling account. Disabled entries and sub-entries are left out."""
    found = [_state_dir(config.broker.state_dir), *_service_files(config)]
    if config.broker.database:
        found.append(_database(config.broker.database.get_secret_value()))
    # Thousands of sub-entries differ only in their names, so each kind of batch is tried once.
    batches: dict[str, dict[tuple[int, int], Batch[Any]]] = defaultdict(dict)
    alike: dict[Place, list[Place]] = defaultdict(list)  # The places that each batch stands for.
    files: dict[Path, None] = {}
    secrets: dict[CredentialFile, None] = {}
    for place, launch in parts.sample_places(config):
        sub_entry = config.entries[place.entry].sub_entries[place.sub_entry]
        kind = id(sub_entry.options_for(place.client)), id(launch)
        if kind not in batches[place.backend]:
            batch = batches[place.backend][kind] = parts.make_batch(config, place, 1, parts.SAMPLE_BATCH_ID)
            files |= {path: None for path in (batch.executable, *batch.files) if path not in batch.generated}
            renewed = launch.credentials.scitoken_file if launch.oauth else None
            secrets |= {file: None for file in launch.credential_files if file[0] != renewed}
        alike[batches[place.backend][kind].place].append(place)
    secret_paths = {path for path, _ in secrets}
    found += [_file(path) for path in files if path not in secret_paths]
    found += [_credential(*each) for each in secrets]
    if config.glideinwms:
        from broker.glideinwms.findings import findings as staging_findings

        found += await staging_findings(config)
    found += await tokens.findings(config)
    found += pool_tokens.findings(config)
    tries = (_backend(config, name, list(batches[name].values()), alike) for name in config.backends)
    found += [finding for own in await asyncio.gather(*tries) for finding in own]
    found += await feed_findings(config)
    found += await export_findings(config)
    _remove_own_folders(config.broker.state_dir)
    return found


def _remove_own_folders(state_dir: Path) -> None:
    """A back end may have made a folder during the check. If it is root's, the daemon cannot use it."""
    for path in state_dir.glob("*") if _belongs_to_another_user(state_dir) else ():
        with suppress(OSError):
            if path.lstat().st_uid == os.geteuid():
                path.rmdir()


def _belongs_to_another_user(state_dir: Path) -> bool:
    return os.access(state_dir, os.R_OK) and state_dir.stat().st_uid not in (0, os.geteuid())


async def _backend(
    config: Config, name: str, batches: Sequence[Batch[Any]], alike: Mapping[Place, Sequence[Place]]
) -> list[Finding]:
    backend, subject = parts.make_backend(config, name), f"back end {name}"
    found = []
    try:
        await backend.list(everything=True)
        found.append(Finding(f"{subject}: listing"))
        for result in await backend.diagnose(batches):
            each = _compared(config, result, alike) if isinstance(result, SiteLimit) else result
            found.append(Finding(f"{subject}: {each.subject}", each.problem, each.fix))
    except Exception as error:  # A plug-in can fail in any way.
        problem = str(error) if isinstance(error, BackendError) else f"{type(error).__name__}: {error}"
        fix = backend.LISTING_FIX.format(name=name, user=_user())
        found.append(Finding(subject if found else f"{subject}: listing", problem, fix))
    finally:
        await backend.close()
    return found


def _compared(config: Config, limit: SiteLimit, alike: Mapping[Place, Sequence[Place]]) -> Finding:
    """Whether all `max_total` limits together keep the pilots within a site's limit."""
    used: Counter[str] = Counter()
    entries: Counter[str] = Counter()
    for place in (place for sample in limit.places for place in alike[sample]):
        totals = {
            scope: (config.limits_of(scope) or NO_LIMITS).max_total for scope in config.scopes_of(place)
        }
        room = min(total - used[scope] for scope, total in totals.items() if total is not None)
        used.update(dict.fromkeys(totals, room))
        entries[place.entry] += room
    if entries.total() <= limit.max_pilots:
        return Finding(limit.subject)
    allowed = f"max_total allows {entries.total()} pilots of {', '.join(entries)}"
    return Finding(limit.subject, f"{allowed}, but {limit.problem}", limit.fix)


def _state_dir(path: Path) -> Finding:
    subject = f"state directory {path}"
    # The daemon makes what is missing. Path.exists raises where a parent is closed to this account.
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110
    if not nearest.is_dir():
        return Finding(subject, f"{nearest} is not a directory", "give broker.state_dir another path")
    if not os.access(nearest, os.W_OK | os.X_OK):
        fix = f"as root: install -d -m 700 -o {_user()} {path}; or check as the daemon's account"
        return Finding(subject, f"{_user()} cannot write to {nearest}", fix)
    if _belongs_to_another_user(path):
        return Finding(subject, fix=f"these results hold for {_user()}: check as that folder's owner too")
    return Finding(subject)


def _database(url: str) -> Finding:
    try:
        with database.store_errors(), database.connect(url).connect() as connection:
            connection.invalidate()
    except database.StoreError as error:
        return Finding("database", str(error), "check broker.database, and that the server lets this host in")
    return Finding("database")


def _service_files(config: Config) -> Iterator[Finding]:
    certificate, key, export = config.api.tls_cert_file, config.api.tls_key_file, config.export
    if export:
        yield from map(_file, filter(None, (export.password_file, export.ca_file)))
    if certificate and key:
        if unusable := [each for each in map(_file, (certificate, key)) if each.problem]:
            yield from unusable
            return
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
            yield Finding("TLS certificate and key")
        except OSError as error:
            fix = "give a PEM certificate and its own key, with no passphrase"
            yield Finding("TLS certificate and key", f"they cannot be loaded: {error}", fix)


def _file(path: Path, what: str = "file") -> Finding:
    subject = f"{what} {path}"
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return Finding(subject, "it is not a file", "correct the path")
        path.open("rb").close()
    except PermissionError:
        return Finding(subject, f"{_user()} may not read it", f"open it and its folders to {_user()}")
    except OSError as error:
        return Finding(subject, error.strerror, "put the file there, or correct the path")
    return Finding(subject)


def _credential(path: Path, kind: CredentialKind) -> Finding:
    finding = _file(path, _WORDS[kind])
    if finding.problem:
        return finding
    fix = f"write a fresh {_WORDS[kind]} to that file"
    try:
        expires = credentials.expiry(path, kind)
    except credentials.CredentialError as error:
        return Finding(finding.subject, str(error), fix)
    if expires is None:
        return finding
    if expires <= time.time():
        return Finding(finding.subject, f"it expired at {format_time(expires)}", fix)
    return Finding(f"{finding.subject}, until {format_time(expires)}")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may have no name for it.
        return str(os.getuid())
