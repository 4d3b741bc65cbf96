"""`check --live` for the staging area. It writes nothing."""

import getpass
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from broker.backends.htcondor.description import HTCondorOptions, hosts
from broker.backends.protocol import Finding
from broker.config.effective import Config, Entry
from broker.config.glideinwms import Factory
from broker.glideinwms import blacklist, main_files
from broker.glideinwms.staging import folder_of, startups
from broker.glideinwms.web import unserved
from broker.model.addresses import is_loopback
from broker.model.staging import StagingError, blamed_on

_RECONFIG = "correct glideinwms.work_dir and stage_dir, or run the factory's reconfig"


async def findings(config: Config) -> list[Finding]:
    used = list(startups(config))
    if not (used and (factory := config.glideinwms)):
        return []
    entries = list({entry.name: entry for entry, _ in used}.values())
    folders = [folder_of(factory, entry.name) for entry in entries]
    main = _main_files(factory)
    found = [main, _writable(factory.stage_dir, folders)]
    found += map(_own_file, dict.fromkeys(file.path for _, startup in used for file in startup.files))
    address = _address(factory.stage_url, entries)
    if address.problem:
        found.append(address)
    elif not main.problem:
        # An editor may have left a blacklist closed to the web server.
        lists = [each / blacklist.NAME for each in folders if os.path.lexists(each / blacklist.NAME)]
        try:
            problem = await unserved(factory, lists)
        except StagingError as error:
            problem = str(error)
        fix = f"have a web server serve {factory.stage_dir} at that address, or correct glideinwms.stage_url"
        found.append(Finding(address.subject, problem, problem and fix))
    return found


def _main_files(factory: Factory) -> Finding:
    subject = f"main files in {factory.stage_dir}"
    try:
        main = main_files.signature_of(factory)
        main_files.verify(factory, main)
        for name in ("constants.cfg", "cat_consts.sh"):
            main_files.read_listed(factory, main, name)
    except StagingError as error:
        return Finding(subject, str(error), _RECONFIG)
    return Finding(subject)


def _writable(stage_dir: Path, folders: Sequence[Path]) -> Finding:
    subject = f"staging area {stage_dir}"
    if not os.path.isdir(stage_dir):  # noqa: PTH112  Path's raises where a parent is closed.
        return Finding(subject, "it is missing, closed or not a directory", _RECONFIG)
    existing = (each for each in (stage_dir, *folders) if os.path.lexists(each))
    if closed := [each for each in existing if not os.access(each, os.W_OK | os.X_OK)]:
        more = f" and {len(closed) - 1} more folders" * (len(closed) > 1)
        fix = f"as root: chown -R {getpass.getuser()} {stage_dir}; or check as the daemon's account"
        return Finding(subject, f"this account cannot write to {closed[0]}{more}", fix)
    return Finding(subject)


def _own_file(path: Path) -> Finding:
    try:
        with blamed_on(path, "cannot be read"):
            path.open("rb").close()
    except StagingError as error:
        return Finding(f"file {path}", str(error), "put the file there, or correct pilot.glideinwms.files")
    return Finding(f"file {path}")


def _address(url: str, entries: Sequence[Entry]) -> Finding:
    subject, fix = f"stage_url {url}", "set glideinwms.stage_url to an address that worker nodes can reach"
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        return Finding(subject, "it is not an http or https address", fix)
    remote = [entry.name for entry in entries if _is_remote(entry)] if is_loopback(parts.hostname) else []
    if remote:
        more = f" and {len(remote) - 1} more entries" * (len(remote) > 1)
        return Finding(subject, f"at {remote[0]}{more} it would mean the worker node itself", fix)
    return Finding(subject)


def _is_remote(entry: Entry) -> bool:
    """By the last host of a grid resource, since a schedd's name need not be its address."""
    options = (sub.options for sub in entry.sub_entries.values() if sub.enabled)
    last = (host for each in options if isinstance(each, HTCondorOptions) for host in hosts(each)[-1:])
    return not all(map(is_loopback, last))
