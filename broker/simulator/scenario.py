"""A scenario: how sites behave and how demand changes."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from broker.config.effective import Config
from broker.config.errors import ConfigError, Key, Problem, nearest
from broker.config.fields import Count, Duration, Items, Name, Period, Size, Table
from broker.config.files import read_toml
from broker.config.validation import Origin, Validator
from broker.demand.pool import entries
from broker.demand.pool.source import PoolSettings

_MOST_JOBS = 1_000_000


class Behaviour(Table):
    """How one sub-entry treats pilots."""

    slots: Count = 100
    wait: Duration = 60.0  # The mean time before a pilot may take a free slot.
    runtime: Period = 3600.0  # Of a pilot that has no jobs to run.
    startup: Duration = 60.0  # Until a glidein has joined its pool.
    failures: Annotated[float, Field(ge=0, le=1)] = 0


class Sites(Behaviour):
    match: str = "*"  # A glob over ENTRY/SUB_ENTRY. Later tables win, key by key.


class Outage(Table):
    match: str  # Sub-entries, which refuse pilots and start none; or backends/X, which cannot be reached.
    start: Duration
    end: Duration


class Step(Table):
    """From `at` on, this is the client's request at the entries that match."""

    at: Duration = 0.0
    client: Name
    entry: str = "*"
    idle: Count
    total: Count | None = None


class Jobs(Table):
    """Jobs of one size in a client's pool. They arrive at random moments within `over`."""

    client: Name
    count: Annotated[int, Field(ge=1)] = 1
    at: Duration = 0.0
    over: Duration = 0.0
    cpus: Annotated[Count, Field(ge=1)] = 1
    memory: Size | None = None
    gpus: Count = 0
    runtime: Period = 3600.0
    spread: Annotated[float, Field(ge=0, le=1)] = 0  # Run times lie evenly within this share of `runtime`.
    stated_runtime: Duration = 0.0
    never_starts: bool = False  # They match, as jobs under a concurrency limit do.


class Scenario(Table):
    duration: Annotated[Period, Field(le=366 * 86400)] = 86400.0
    sites: Items[Sites] = ()
    outages: Items[Outage] = ()
    demand: Items[Step] = ()
    jobs: Items[Jobs] = ()
    negotiation_interval: Period = 60.0

    def behaviour(self, site: str) -> Behaviour:
        keys: dict[str, Any] = {}
        for table in self.sites:
            if fnmatchcase(site, table.match):
                keys |= {key: getattr(table, key) for key in table.model_fields_set - {"match"}}
        return Behaviour.model_construct(**keys)

    def problems(self, config: Config) -> Iterator[tuple[Key, str]]:
        """A pattern that matches nothing would quietly simulate something else."""
        sites = [f"{entry.name}/{sub}" for entry in config.entries.values() for sub in entry.sub_entries]
        backends = [f"backends/{name}" for name in config.backends]
        patterns = [(("sites", n, "match"), each.match, sites) for n, each in enumerate(self.sites)]
        patterns += [
            (("outages", n, "match"), each.match, sites + backends) for n, each in enumerate(self.outages)
        ]
        patterns += [
            (("demand", n, "entry"), each.entry, list(config.entries)) for n, each in enumerate(self.demand)
        ]
        for key, pattern, names in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                yield key, f'"{pattern}" matches nothing in {config.path}; {nearest(pattern, names)}'
        for number, outage in enumerate(self.outages):
            if outage.end <= outage.start:
                yield ("outages", number, "end"), "must be later than start"
        if not (self.demand or self.jobs or any(source.type == "static" for source in config.demand)):
            yield (
                ("demand",),
                f"there is none, here or as static demand in {config.path}; add it, or [[jobs]]",
            )
        yield from self._job_problems(config)

    def _job_problems(self, config: Config) -> Iterator[tuple[Key, str]]:
        if self.negotiation_interval < 1:
            yield ("negotiation_interval",), "must be at least 1s"
        if sum(jobs.count for jobs in self.jobs) > _MOST_JOBS:
            yield ("jobs",), f"there are more than {_MOST_JOBS:,} in all"
        for number, jobs in enumerate(self.jobs):
            if jobs.at >= self.duration:
                yield ("jobs", number, "at"), "must be earlier than the scenario's duration"
            if problem := _pool_problem(config, jobs.client):
                yield ("jobs", number, "client"), problem


def _pool_problem(config: Config, client: str) -> str | None:
    sources = [source for source in config.demand if isinstance(source, PoolSettings)]
    source = next((source for source in sources if source.client == client), None)
    if source is None:
        fix = nearest(client, (each.client for each in sources)) if sources else "add one"
        return f'"{client}" has no [[demand]] of type "pool" in {config.path}; {fix}'
    for offer in entries.offers(config, client, source.entries or config.entries, 0):
        if any(pilot.payload != "glidein" for _, pilot in entries.sub_entries(config, client, offer.entry)):
            return (
                f'only pilot.glidein is modelled, and "{client}" has another pilot at "{offer.entry}" '
                f"in {config.path}; give it a glidein, or leave it out of the source's entries"
            )
    return None


def load_scenario(path: Path, configs: Iterable[Config]) -> Scenario:
    """Raises ConfigError, also where it does not fit a configuration that it is to be played against."""
    validator = Validator(path.parent)
    scenario = validator.validate(Scenario, read_toml(path, path.parent), Origin(path))
    if scenario is None:
        raise ConfigError(validator.problems)
    if found := dict.fromkeys(each for config in configs for each in scenario.problems(config)):
        raise ConfigError([Problem(path, *each) for each in found])
    return scenario
