"""A scenario: how sites behave and how demand changes."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from broker.config.effective import Config
from broker.config.errors import ConfigError, Key, Problem, nearest
from broker.config.fields import Count, Duration, Items, Name, Period, Table
from broker.config.files import read_toml
from broker.config.validation import Origin, Validator


class Behaviour(Table):
    """How one sub-entry treats pilots."""

    slots: Count = 100
    wait: Duration = 60.0  # The mean time before a pilot may take a free slot.
    runtime: Period = 3600.0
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


class Scenario(Table):
    duration: Annotated[Period, Field(le=366 * 86400)] = 86400.0
    sites: Items[Sites] = ()
    outages: Items[Outage] = ()
    demand: Items[Step] = ()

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
        if not self.demand and not any(source.type == "static" for source in config.demand):
            yield ("demand",), f"there is none, here or as static demand in {config.path}"


def load_scenario(path: Path, configs: Iterable[Config]) -> Scenario:
    """Raises ConfigError, also where it does not fit a configuration that it is to be played against."""
    validator = Validator(path.parent)
    scenario = validator.validate(Scenario, read_toml(path, path.parent), Origin(path))
    if scenario is None:
        raise ConfigError(validator.problems)
    if problems := [Problem(path, *each) for config in configs for each in scenario.problems(config)]:
        raise ConfigError(problems)
    return scenario
