"""Makes the back ends, sources of demand and batches that a configuration names."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from broker.backends.accounts import Accounts
from broker.backends.protocol import SAME_QUEUE, Backend, Batch, Logs
from broker.config import loader
from broker.config.effective import ANY_CLIENT, Config, Launch
from broker.config.errors import ConfigError, Problem
from broker.config.files import Unsaved
from broker.config.layers import Unavailable
from broker.config.loader import Draft
from broker.demand.protocol import Source
from broker.model.pilots import Ending, Place
from broker.model.requests import Request
from broker.payloads.protocol import Payload
from broker.policy.prices import price_of, tier_of

SAMPLE_BATCH_ID = "0" * 16
SAMPLE_CLIENT = "any-client"  # Represents any client that the file does not name.

# Each class is imported at its first use, so that a feature that is not configured costs nothing.
SOURCE_TYPES = {
    "static": "broker.demand.static:StaticSource",
    "pool": "broker.demand.pool.source:PoolSource",
    "frontend": "broker.glideinwms.frontend.source:FrontendSource",
}
_PAYLOADS = {  # By the key of `pilot` that selects the payload.
    "executable": "broker.payloads.executable:ExecutablePayload",
    "glidein": "broker.payloads.glidein:GlideinPayload",
    "glideinwms": "broker.glideinwms.startup:StartupPayload",
}
_known_accounts: dict[int, Accounts] = {}  # By the id of a Config, which has no hash.


@cache
def backend_types() -> dict[str, Callable[[], type[Backend[Any, Any]]]]:
    return {each.name: partial(_load_backend, each) for each in entry_points(group="pilot_broker.backends")}


@cache
def _load_backend(point: EntryPoint) -> type[Backend[Any, Any]]:
    try:
        found: type = point.load()
        if not issubclass(found, Backend):
            raise TypeError(f"{point.value} is not a Backend")
    except Exception as error:  # A plug-in can fail in any way.
        raise Unavailable(f'the back-end type "{point.name}" cannot be loaded: {error}') from None
    return found


def _accounts(config: Config) -> Accounts:
    """Cached for each configuration, since every batch needs it."""
    if id(config) not in _known_accounts:
        backends = {name: make_backend(config, name) for name in config.backends}
        _known_accounts[id(config)] = Accounts(weakref.proxy(config), backends)
        weakref.finalize(config, _known_accounts.pop, id(config), None)
    return _known_accounts[id(config)]


def load_config(path: Path) -> Config:
    return load_checked(path).config


def load_unchecked(path: Path, unsaved: Unsaved | None = None) -> Draft:
    sources = {name: partial(resolve_name, target) for name, target in SOURCE_TYPES.items()}
    return loader.load(Path(path), backend_types(), sources, unsaved)


def load_checked(path: Path, unsaved: Unsaved | None = None) -> Draft:
    """Raises ConfigError with every problem in the files. Contacts no back end."""
    draft = load_unchecked(path, unsaved)
    backends = {name: make_backend(draft.config, name) for name in draft.config.backends}
    problems = [
        *draft.problems,
        *_queue_problems(draft, backends),
        *(draft.origin("backends", name).problem(text) for name, text in _accounts(draft.config).problems()),
        *_batch_problems(draft, backends),
        *_demand_problems(draft),
        *_budget_problems(draft),
        *_core_problems(draft),
    ]
    if problems:
        raise ConfigError(problems)
    return draft


def make_backend(config: Config, name: str) -> Backend[Any, Any]:
    settings = config.backends[name]
    return backend_types()[settings.type]()(name, settings, config.broker.name, config.broker.state_dir)


def make_sources(config: Config) -> list[Source[Any]]:
    return [
        resolve_name(SOURCE_TYPES[settings.type])(f"{settings.type}-{position}", settings)
        for position, settings in enumerate(config.demand, start=1)
    ]


def make_batch(
    config: Config, place: Place, count: int, batch_id: str, request: Request | None = None
) -> Batch[Any]:
    """Writes nothing. Raises ValueError with the reason why such a pilot cannot be sent."""
    sub_entry = config.sub_entry(place)
    launch = sub_entry.launch(place.client) if sub_entry else None
    if sub_entry is None or launch is None:
        raise ValueError(f'{place.entry}/{place.sub_entry} has no pilot for "{place.client}"')
    accounts = _accounts(config)
    if batch_id != SAMPLE_BATCH_ID and (refusal := accounts.refusal(place)):
        raise ValueError(refusal)
    credentials = launch.credentials
    if request:
        own = {"scitoken_file": request.scitoken_file, "proxy_file": request.proxy_file}
        credentials = credentials.model_copy(update={key: path for key, path in own.items() if path})
    pilot, options, private = launch.pilot, sub_entry.options_for(place.client), accounts.private_paths
    no_executable = Path()  # The payload sets it.
    batch = Batch(batch_id, place, count, no_executable, pilot, options, credentials, private_paths=private)
    if config.glideinwms:
        from broker.glideinwms.startup import with_factory_tags

        batch = with_factory_tags(batch, config.glideinwms, request)
    return _payload(pilot.payload).build(batch, config, request)


def read_output(logs: Logs) -> Logs:
    """Each payload knows its own output, since a pilot's entry may have changed or gone since it was sent."""
    for name in _PAYLOADS:
        logs = _payload(name).read_output(logs)
    return logs


def read_ending(ending: Ending, stdout: str) -> Ending:
    for name in _PAYLOADS:
        ending = _payload(name).read_ending(ending, stdout)
    return ending


@cache
def _payload(name: str) -> Payload:
    payload: Payload = resolve_name(_PAYLOADS[name])()
    return payload


def sample_places(config: Config) -> Iterator[tuple[Place, Launch]]:
    """Every enabled combination of back end, sub-entry and client."""
    for entry in config.entries.values():
        for sub_entry in entry.sub_entries.values():
            if not (entry.enabled and sub_entry.enabled):
                continue
            clients = entry.allowed_clients
            for client in (
                {**sub_entry.launches, **sub_entry.options_by_client} if clients is None else clients
            ):
                if launch := sub_entry.launch(client):
                    name = SAMPLE_CLIENT if client == ANY_CLIENT else client
                    for backend in sub_entry.backends:
                        yield Place(backend, entry.name, sub_entry.name, name), launch


def _queue_problems(draft: Draft, backends: Mapping[str, Backend[Any, Any]]) -> Iterator[Problem]:
    owners: dict[tuple[str, str], str] = {}
    for name, backend in backends.items():
        if (first := owners.setdefault((backend.settings.type, backend.queue), name)) != name:
            yield draft.origin("backends", name).problem(SAME_QUEUE.format(first))


def _batch_problems(draft: Draft, backends: Mapping[str, Backend[Any, Any]]) -> Iterator[Problem]:
    config, known = draft.config, dict[Hashable, list[str]]()
    for place, launch in sample_places(config):
        entry = config.entries[place.entry]
        options = entry.sub_entries[place.sub_entry].options_for(place.client)
        # Names matter only by their length, which tags limit. A glidein also advertises attributes.
        length = len(place.entry) + len(place.sub_entry) + len(place.client)
        attributes = "" if launch.pilot.executable else repr(entry.attributes)
        key = place.backend, id(options), id(launch), length, attributes
        if key not in known:
            try:
                batch = make_batch(config, place, 1, SAMPLE_BATCH_ID)
                known[key] = list(backends[place.backend].problems(batch))
            except ValueError as error:
                known[key] = [str(error)]
        for text in known[key]:
            origin = draft.origin("entries", place.entry)
            if list(entry.sub_entries) != ["default"]:
                # Any of the entry's files may hold the cause.
                origin = replace(origin, key=(*origin.key, "sub_entries", place.sub_entry))
            yield origin.problem(text)


def _demand_problems(draft: Draft) -> Iterator[Problem]:
    faulty = draft.faulty_entries
    for source, origin in zip(make_sources(draft.config), draft.demand_origins, strict=True):
        for key, text in source.problems(draft.config):
            value = getattr(source.settings, key, None)
            # An entry with a problem of its own is absent from the draft; do not report it again.
            if not any(each in faulty for each in (value if isinstance(value, tuple) else [str(value)])):
                yield origin.at(key).problem(text)


def _core_problems(draft: Draft) -> Iterator[Problem]:
    """A whole node without `cpus` would count as one core."""
    config = draft.config
    for sample in (place for place, launch in sample_places(config) if launch.pilot.cores_unknown):
        entry, clients = config.entries[sample.entry], [sample.client]
        if sample.client == SAMPLE_CLIENT:
            own = entry.sub_entries[sample.sub_entry].launches
            clients += [name for name in (*config.clients, *entry.limits_by_client) if name not in own]
        within = (scope for client in clients for scope in config.scopes_of(sample._replace(client=client)))
        if any((limits := config.limits_of(scope)) and limits.ever_sets("max_cores") for scope in within):
            text = "takes whole nodes under a max_cores limit: set pilot.cpus to the cores of a node"
            yield draft.origin("entries", entry.name).problem(text)


def _budget_problems(draft: Draft) -> Iterator[Problem]:
    """A budget can be enforced only if each pilot's greatest cost is known at submission."""
    config = draft.config
    if not config.budgets:
        return
    distinct = [name for name, client in config.clients.items() if client.budget or client.account]
    for sample, launch in sample_places(config):
        sub_entry = config.entries[sample.entry].sub_entries[sample.sub_entry]
        clients = [sample.client]
        if sample.client == SAMPLE_CLIENT:
            clients += [name for name in distinct if name not in sub_entry.launches]
        cluster = sub_entry.cluster or sample.backend
        for client in clients:
            tier = tier_of(config.pricing, config.client(client).account)
            for scope in config.scopes_of(sample._replace(client=client)):
                if budget := config.budgets.get(scope):
                    origin = draft.origin(*scope.table).at("budget")
                    if launch.pilot.walltime is None:
                        yield origin.problem(f'needs pilot.walltime in the entry "{sample.entry}"')
                    if budget.amount is not None and price_of(config.pricing, tier, cluster) is None:
                        fix = f"give it a price in [pricing.tiers.{tier}], or count core_hours"
                        yield origin.problem(f'the cluster "{cluster}" is unpriced: {fix}')
