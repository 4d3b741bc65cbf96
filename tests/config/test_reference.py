"""Holds the docs to the schemas."""

import re
import tomllib
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Annotated, get_args

import pytest
from pydantic import Field, TypeAdapter

from broker import parts
from broker.config import document, tables
from broker.config.credentials import CredentialsTable
from broker.config.fields import Table
from broker.config.glideinwms import Downtime
from broker.demand.static import StaticSettings
from tests.grid import ROOT

SECTIONS = {
    "The tables": document.Document,
    "`[broker]`": tables.BrokerSettings,
    "`[api]`": tables.ApiSettings,
    "`[backends.X]`": tables.BackendSettings,
    "`[entries.E]`": document.EntryTable,
    "`pilot`": tables.PilotSettings,
    "`credentials`": CredentialsTable,
    "`limits`": tables.Limits,
    "`[clients.C]`": document.ClientTable,
    "`[groups.G]`": document.GroupTable,
    "`[[demand]]`": StaticSettings,
    "`[[downtimes]]`": Downtime,
}


def rows(heading):
    """The second cell of the section's table of keys, by key."""
    section = (ROOT / "docs/configuration.md").read_text().split(f"\n## {heading}\n")[1]
    lines = section[section.index("| key |") :].split("\n\n")[0].splitlines()[2:]
    cells = [line.split("|") for line in lines]
    return {key: row[2].strip() for row in cells for key in re.findall(r"`(\w+)`", row[1])}


def fields(schema):
    return {field.alias or name: field for name, field in schema.model_fields.items()}


@pytest.mark.parametrize("heading", SECTIONS)
def test_a_section_has_exactly_the_keys_of_its_table(heading):
    assert set(rows(heading)) == set(fields(SECTIONS[heading]))


@pytest.mark.parametrize("heading", list(SECTIONS)[1:])
def test_a_section_gives_the_true_defaults(heading):
    schema = SECTIONS[heading]
    for key, cell in rows(heading).items():
        field = fields(schema)[key]
        if cell.startswith("`"):
            written = tomllib.loads(f"value = {cell.strip('`')}")["value"]
            kind = TypeAdapter(Annotated[field.annotation, Field(), *field.metadata])
            assert kind.validate_python(written) == field.default, key
        elif cell != "required":
            assert not field.is_required(), key


def schemas_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Table):
        inner = [field.annotation for field in annotation.model_fields.values()]
        return {annotation}.union(*map(schemas_in, inner))
    return set().union(*map(schemas_in, get_args(annotation)))


def test_every_key_of_every_table_is_named_in_the_docs():
    backends = [point.load() for point in entry_points(group="pilot_broker.backends")]
    roots = [*SECTIONS.values(), *(each.Options for each in backends)]
    roots += [each.Settings for each in (*backends, *map(resolve_name, parts.SOURCE_TYPES.values()))]
    text = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`\n]+`", text, re.DOTALL))))
    schemas = set().union(*map(schemas_in, roots))
    assert {f"{each.__name__}.{key}" for each in schemas for key in fields(each) if key not in words} == set()
