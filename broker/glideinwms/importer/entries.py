"""Translates one <entry> or <entry_set> into the settings of an entry."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from broker.glideinwms.importer.attrs import Attr, expand, read_attrs
from broker.glideinwms.importer.notes import Notes
from broker.glideinwms.importer.shape import exact_duration, shape_of
from broker.glideinwms.importer.xml import BadInput, Element

Settings = dict[tuple[str, ...], object]  # Values by their path of keys.

STARTUP = ("pilot", "glideinwms")
TEMPLATE = "imported"  # Every imported entry uses it, so an overlay can reach those alone.
STALE_AGE = 7 * 86400  # The factory's, where an entry gives none.
_GRID_TYPES = ("condor", "arc")
_TAG_DEFAULTS = {"auth_method": "grid_proxy", "trust_domain": "grid", "work_dir": ".", "verbosity": "std"}
_LIMIT_KEYS = {"idle": "max_idle", "glideins": "max_total", "held": "max_held"}
_PER_ENTRY = {"idle": 2000, "glideins": 10000, "held": 1000}
_PER_FRONTEND = {"idle": 100, "glideins": 5000, "held": 50}


@dataclass(frozen=True, slots=True)
class Globals:
    """The settings of the main XML file that apply to every entry."""

    num_factories: int
    loop_delay: int
    attrs: Mapping[str, Attr]
    expands: bool
    classes: Mapping[str, Sequence[str]]  # By Frontend.


@dataclass(slots=True)
class NewEntry:
    name: str
    file: Path
    enabled: bool
    settings: Settings = field(default_factory=dict)
    comments: list[str] = field(default_factory=list)
    # By the path of the sub-entry's table, which is empty for a plain entry.
    gatekeepers: dict[tuple[str, ...], str] = field(default_factory=dict)


def is_enabled(element: Element) -> bool:
    """Also of an entry that cannot be translated: only a clear False disables it."""
    first = next(iter(element.items("entries", "entry")), element)
    return _holder_of("enabled", element, first).get("enabled").strip().lower() != "false"


def translate(element: Element, shared: Globals, notes: Notes) -> NewEntry:
    """Raises BadInput."""
    is_set = element.tag == "entry_set"
    name = element.name("alias" if is_set else "name")
    members = element.items("entries", "entry") if is_set else [element]
    if not members:
        raise element.error("has no <entry>")
    enabled = _holder_of("enabled", element, members[0]).flag("enabled", True)
    types = [_holder_of("gridtype", member, element).get("gridtype", "condor").strip() for member in members]
    if foreign := next((kind for kind in types if kind not in _GRID_TYPES), None):
        raise BadInput(f"its grid type is {foreign!r}, and only condor and arc are supported")

    entry = NewEntry(name, element.file, enabled, {("use",): [TEMPLATE]}, element.all_comments())
    settings = entry.settings
    if not enabled:
        settings["enabled",] = False
    for member, kind in zip(members, types, strict=True):
        table = ("sub_entries", member.name()) if is_set else ()
        if table in entry.gatekeepers:
            raise member.error(f"repeats the name {member.name()}")
        entry.gatekeepers[table] = member.text("gatekeeper")
        settings[*table, "htcondor", "grid_resource"] = f"{kind} {entry.gatekeepers[table]}"
        if is_set and not member.flag("enabled", True):
            settings[*table, "enabled"] = False
            notes.add("Disabled sub-entries get no pilots; the factory submits to them regardless", name)
    if is_set:
        algorithm = element.child("config/entry_selection").get("algorithm_name", "Default")
        if algorithm != "Default":
            raise element.error(f"has algorithm_name={algorithm!r}: the factory knows only Default")
        settings["selection",] = "glideinwms"
        notes.add('Entry sets keep selection = "glideinwms"; "depth-fill" fills them better', name)

    submit, attributes = _submit(element, name, notes), _attributes(element, members[0], shared)
    values = {key[1]: value for key, value in attributes.items() if key[0] == "attributes"}
    asked = {key[-1]: value for key, value in submit.items()}
    shape = shape_of(values, asked, types[0], name, notes if enabled else Notes())
    settings |= _limits(element, shared) | submit | {("pilot", key): value for key, value in shape.items()}
    settings |= _startup(element, members, name, notes) | attributes
    settings |= _allowed_clients(element, shared, name, notes)
    if any(value == 0 for path, value in settings.items() if "limits" in path[0]) and enabled:
        notes.add("A limit is 0 (perhaps after division by num_factories), which blocks submission", name)
    notes.add_unread(element, "entry/", name)
    return entry


def _holder_of(name: str, first: Element, second: Element) -> Element:
    return first if name in first.values else second


def _limits(element: Element, shared: Globals) -> Settings:
    max_jobs = element.child("config/max_jobs")
    divisor = max_jobs.number("num_factories", shared.num_factories, least=1)
    tables: list[tuple[tuple[str, ...], Element, dict[str, int]]] = [
        (("limits",), max_jobs.child("per_entry"), _PER_ENTRY),
        (("client_limits",), max_jobs.child("default_per_frontend"), _PER_FRONTEND),
        *(
            (("clients", each.name(), "limits"), each, _PER_FRONTEND)
            for each in max_jobs.items("per_frontends", "per_frontend")
        ),
    ]
    settings: Settings = {
        (*table, key): source.number(name, defaults[name]) // divisor
        for table, source, defaults in tables
        for name, key in _LIMIT_KEYS.items()
    }
    per_cycle = element.child("config/submit").number("max_per_cycle", 100)
    settings["limits", "max_per_minute"] = math.ceil(per_cycle * 60 / shared.loop_delay)
    if "idle" in (stale_age := element.child("config/stale_age")).values:
        settings["idle_lifetime",] = exact_duration(stale_age.number("idle", STALE_AGE, least=1))
    return settings


def _submit(element: Element, entry: str, notes: Notes) -> Settings:
    settings: Settings = {}
    for each in element.items("config/submit/submit_attrs", "submit_attr"):
        name, value = each.text("name"), each.get("value", "All")
        each.get("all_grid_types")  # Marked as read: it makes no difference to Condor and ARC entries.
        if "$ENV(" in value.upper():
            notes.add("A submit_attr uses $ENV(), but the broker sets none of the factory's variables", entry)
        if settings.setdefault(("htcondor", "submit", name), value) != value:
            raise each.error(f"gives {name} a second value")
    return settings


def _startup(element: Element, members: Sequence[Element], name: str, notes: Notes) -> Settings:
    settings: Settings = {}
    for key, default in (_TAG_DEFAULTS | {"proxy_url": ""}).items():
        value = _holder_of(key, element, members[0]).get(key).strip() or default
        if value:
            settings[*STARTUP, key] = value
        if any(member.get(key, value).strip() not in (value, "") for member in members):
            notes.add(f"A sub-entry's own {key} is not carried over: the factory goes by the set's", name)
    settings[*STARTUP, "slots_layout"] = element.child("config/submit").get("slots_layout", "fixed")
    restrictions = element.child("config/restrictions")
    settings[*STARTUP, "require_voms"] = restrictions.flag("require_voms_proxy", False)
    if files := [_file(each, name, notes) for each in element.items("files", "file")]:
        settings[*STARTUP, "files"] = files
    return settings


def _file(element: Element, entry: str, notes: Notes) -> dict[str, str]:
    kinds = {"executable": "exec", "wrapper": "wrapper", "untar": "untar"}
    chosen = [kind for flag, kind in kinds.items() if element.flag(flag, False)]
    if len(chosen) > 1:
        raise element.error("can be only one of executable, wrapper and untar")
    if not element.flag("const", True):
        notes.add(
            'A file with const="False" is signed like the others: a change reaches new pilots only', entry
        )
    period, untar = element.number("period", 0), element.child("untar_options")
    table = {
        "path": element.text("absfname"),
        "name": element.get("relfname"),
        "kind": "".join(chosen),
        "period": exact_duration(period),
        "prefix": element.get("prefix"),
        "untar_dir": untar.get("dir"),
        "only_if": untar.get("cond_attr"),
        "path_attribute": untar.get("absdir_outattr"),
    }
    return {key: value for key, value in table.items() if value}


def _attributes(element: Element, first: Element, shared: Globals) -> Settings:
    attrs = {**shared.attrs, **read_attrs(element)}
    if shared.expands:
        attrs = expand(attrs, {"GLIDEIN_Gatekeeper": first.get("gatekeeper")})
    settings: Settings = {}
    for name, attr in attrs.items():
        settings["attributes", name] = attr.value
        if attr.flags:
            settings[*STARTUP, "flags", name] = attr.flags
    if rsl := _holder_of("rsl", element, first).get("rsl"):
        settings["attributes", "GLIDEIN_GlobusRSL"] = rsl
    return settings


def clients_of(frontend: str, security_class: str, shared: Globals) -> list[str]:
    """`All` means every Frontend, or every class, in the main file."""
    frontends = list(shared.classes) if frontend == "All" else [frontend]
    return [
        f"{name}:{each}"
        for name in frontends
        for each in (shared.classes.get(name, ["frontend"]) if security_class == "All" else [security_class])
    ]


def _allowed_clients(element: Element, shared: Globals, name: str, notes: Notes) -> Settings:
    clients = []
    allowed = element.items("allow_frontends", "allow_frontend")
    for each in allowed:
        frontend, security_class = each.name(), each.get("security_class", "All")
        if security_class == "All" and frontend not in shared.classes:
            notes.add(
                f"No main file gives the classes of {frontend}: only {frontend}:frontend is allowed", name
            )
        clients += clients_of(frontend, security_class, shared)
    return {("allowed_clients",): clients} if allowed else {}
