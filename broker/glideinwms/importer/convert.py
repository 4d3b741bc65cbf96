"""Puts a whole configuration together: the factory's settings, shared defaults, groups and entries."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from broker.config.glideinwms import Factory
from broker.glideinwms.importer import toml
from broker.glideinwms.importer.attrs import read_attrs
from broker.glideinwms.importer.downtimes import read_downtimes
from broker.glideinwms.importer.entries import STARTUP, Globals, NewEntry, Settings, exact_duration, translate
from broker.glideinwms.importer.notes import Notes
from broker.glideinwms.importer.xml import BadInput, Element, read_factory
from broker.glideinwms.workdir import read_pairs

MAIN_FILE = "broker.toml"
_HEADER = "Written by `pilot-broker import glideinwms`. Importing again with --force replaces this file."
_FLAGS = (*STARTUP, "flags")
_OWN_KEYS = {("enabled",), ("htcondor", "grid_resource"), ("groups",)}
_BUILT_IN = Factory()


@dataclass(frozen=True, slots=True)
class Imported:
    files: Mapping[str, str]  # Text by relative path, the main file last.
    counts: Mapping[str, int]  # Of entries, enabled entries, groups and downtimes.
    notes: Mapping[str, list[str]]  # Each sentence, with the entries or places that it is about.


def convert(
    paths: Sequence[Path], name: str | None, schedd: str | None, work_dir: Path | None, downtimes: Path | None
) -> Imported:
    """All but `paths` are command-line options, which override the XML."""
    notes = Notes()
    root, replaced = read_factory(paths)
    for item in replaced:
        label = next(item.values[key] for key in ("name", "alias", "absfname") if key in item.values)
        notes.add(f"An <{item.tag}> that a later file replaces is left out", f"{label} in {item.file.name}")
    name, factory, work_dir = _factory(root, name, work_dir, notes)
    shared = Globals(
        num_factories=root.child("submit").number("num_factories", 1, least=1),
        loop_delay=root.number("loop_delay", 60, least=1),
        attrs=read_attrs(root),
        expands=root.flag("enable_attribute_expansion", False),
        classes={each.name(): list(_classes(each)) for each in root.items("security/frontends", "frontend")},
    )
    entries = _entries(root, shared, notes)
    backends = _assign_schedds(root, entries, schedd, work_dir, notes)
    groups = _group_by_gatekeeper(entries)
    defaults: Settings = {("pilot", "request"): False, (*STARTUP, "verbosity"): "std"}
    defaults |= _move_to_defaults(entries, shared)

    periods = []
    path = downtimes or work_dir / "glideinWMS.downtimes"
    if downtimes or path.exists():
        periods = list(read_downtimes(path, {d.name for d in entries}, backends, shared, notes))
    else:
        notes.add(f"No downtimes were read: there is no {path}; give --work-dir or --downtimes")
    notes.add_unread(root, "")
    if shared.classes:
        notes.add('To serve the Frontends, put [[demand]] with type = "frontend" in local.d/frontends.toml')

    files: dict[str, str] = defaultdict(lambda: toml.comment([_HEADER]))
    for entry in entries:
        stem = re.sub(r"[^\w.-]", "_", entry.file.stem).lstrip(".")
        files[f"entries.d/{stem}.toml"] += toml.table(("entries", entry.name), entry.settings, entry.comments)
    broker: Settings = {
        ("name",): name,
        ("interval",): exact_duration(shared.loop_delay),
        ("include",): [*sorted(files), "local.d/*.toml"],
    }
    main = [
        toml.comment([_HEADER, "What you add in local.d/*.toml stays."]),
        toml.table(("broker",), broker, root.all_comments()),
        toml.table(("glideinwms",), factory),
        *(toml.table(("backends", key), settings) for key, settings in backends.items()),
        toml.table(("defaults",), defaults),
        *("\n" + tomlkit.dumps({"downtimes": [period]}) for period in periods),
        *(toml.table(("groups", key), {}, [text]) for key, text in groups.items()),
    ]
    files[MAIN_FILE] = "".join(main)
    enabled = sum(entry.enabled for entry in entries)
    counts = {"entries": len(entries), "enabled": enabled, "groups": len(groups), "downtimes": len(periods)}
    return Imported(dict(files), counts, {sentence: list(about) for sentence, about in notes.found.items()})


def _factory(
    root: Element, chosen_name: str | None, chosen_dir: Path | None, notes: Notes
) -> tuple[str, Settings, Path]:
    """The factory's name, the `[glideinwms]` table and the work directory."""
    submit, stage = root.child("submit"), root.child("stage")
    versioned = root.flag("factory_versioning", False)
    below = f"/glidein_{root.get('glidein_name', _BUILT_IN.instance)}" if versioned else ""
    work_dir = Path(submit.get("base_dir", str(_BUILT_IN.work_dir)) + below)
    work_dir = (chosen_dir or work_dir).absolute()
    described = read_pairs(work_dir / "glidein.descript")
    name = root.get("factory_name", described.get("FactoryName", ""))
    if not name and not chosen_name:
        notes.add(
            'No main file gives factory_name, so the broker is named "factory": to adopt pilots, give --name'
        )
    if "factory_name" not in root.values:
        notes.add(
            "No main file was given: check [glideinwms], which has the factory's defaults and no Frontends"
        )
    url = stage.get("web_base_url")
    table: Settings = {
        ("instance",): root.get("glidein_name", described.get("GlideinName", _BUILT_IN.instance)),
        ("work_dir",): str(work_dir),
        ("stage_dir",): stage.get("base_dir", str(_BUILT_IN.stage_dir)) + below,
        ("stage_url",): (url and url.rstrip("/") + below)
        or described.get("WebURL", _BUILT_IN.stage_url + below),
        ("credentials_dir",): submit.get("base_client_proxies_dir", str(_BUILT_IN.credentials_dir)),
    }
    if collector := root.get("factory_collector"):
        table["collector",] = collector
    for frontend in root.items("security/frontends", "frontend"):
        table["frontends", frontend.name(), "identity"] = frontend.text("identity")
        table["frontends", frontend.name(), "classes"] = _classes(frontend)
    return chosen_name or name or "factory", table, work_dir


def _classes(frontend: Element) -> dict[str, str]:
    classes = frontend.items("security_classes", "security_class")
    return {each.get("name", "frontend"): each.name("username") for each in classes}


def _entries(root: Element, shared: Globals, notes: Notes) -> list[NewEntry]:
    """Translate the entries, and remove them from the tree so that only global comments remain in it."""
    entries, seen = [], dict[str, Element]()
    for tag, key, list_tag in (("entry", "name", "entries"), ("entry_set", "alias", "entry_sets")):
        parent = root.child(list_tag)
        for element in root.items(list_tag, tag):
            first = seen.setdefault(element.text(key), element)
            if first is not element:
                raise element.error(f"repeats the name {element.text(key)} of {first.file}:{first.line}")
            if entry := translate(element, shared, notes):
                entries.append(entry)
        parent.children = [child for child in parent.children if child.tag != tag]
    if not seen:
        raise BadInput(f"{root.file}:{root.line}: there is no <entry> or <entry_set> in any of the files")
    return sorted(entries, key=lambda entry: entry.name)


def _assign_schedds(
    root: Element, entries: Sequence[NewEntry], chosen: str | None, work_dir: Path, notes: Notes
) -> dict[str, Settings]:
    """Returns the back ends. An entry keeps its schedd, since the factory looks for its pilots only there."""
    listed = [name.strip() for name in root.get("schedd_name").split(",") if name.strip()]
    schedds = [chosen] if chosen else list(dict.fromkeys(listed))
    if chosen and set(listed) - {chosen}:
        notes.add(
            f"Only {chosen} is listed: pilots on the factory's other schedds are neither counted nor adopted"
        )
    if not schedds:
        notes.add("No main file gives schedd_name, so pilots go to this machine's schedd; or give --schedd")
    names = {schedd: _as_name(schedd) if len(schedds) > 1 else "factory" for schedd in schedds}
    for entry in entries:
        if len(names) < 2:
            entry.settings["backend",] = "factory"
        elif (own := read_pairs(work_dir / f"entry_{entry.name}" / "job.descript").get("Schedd")) in names:
            entry.settings["backend",] = names[own]
        else:
            entry.settings["backend",] = list(names.values())
            notes.add("The work directory gives no schedd for the entry, so it uses all of them", entry.name)
    backends: dict[str, Settings] = {
        name: {("type",): "htcondor", ("schedd",): schedd} for schedd, name in names.items()
    }
    return backends or {"factory": {("type",): "htcondor"}}


def _as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._@:+-]+", "_", text).lstrip("._@:+-")[:120] or "unnamed"


def _group_by_gatekeeper(entries: Sequence[NewEntry]) -> dict[str, str]:
    """A group for each gatekeeper that enabled entries share, with its comment."""
    users: dict[str, list[tuple[NewEntry, tuple[str, ...]]]] = defaultdict(list)
    for entry in entries:
        for table, gatekeeper in entry.gatekeepers.items():
            users[gatekeeper].append((entry, table))
    groups: dict[str, str] = {}
    for gatekeeper, members in sorted(users.items()):
        if (count := len({entry.name for entry, _ in members if entry.enabled})) > 1:
            host = name = _as_name(gatekeeper.split()[0].rpartition("://")[2])
            number = sum(other.startswith(host) for other in groups)
            while name in groups:
                number += 1
                name = f"{host}-{number}"
            groups[name] = f"{count} enabled entries share {gatekeeper}. `limits` here cap their sum."
            for entry, table in members:
                entry.settings[*table, "groups"] = [name]
    return groups


def _move_to_defaults(entries: Sequence[NewEntry], factory: Globals) -> Settings:
    """Move the global attrs, and the values that most entries share, to the defaults.

    An entry cannot unset a default, so only a key that all of them have can move. Flags are the
    exception: the flags of an attribute that an entry lacks have no effect.
    """
    values: dict[tuple[str, ...], list[object]] = defaultdict(list)
    for entry in entries:
        for path, value in entry.settings.items():
            values[path].append(value)
    defaults: Settings = {}
    for path, found in values.items():
        text, count = Counter(map(repr, found)).most_common(1)[0]
        shared = len(found) == len(entries) and count > max(1, len(entries) / 2)
        movable = path not in _OWN_KEYS and path[0] not in ("sub_entries", "clients")
        if path[:-1] == _FLAGS or (shared and movable):
            defaults[path] = next(value for value in found if repr(value) == text)
    for name, attr in factory.attrs.items():
        if not (factory.expands and "$" in str(attr.value)):
            defaults |= {("attributes", name): attr.value, (*_FLAGS, name): attr.flags}
    for entry in entries:
        entry.settings = {key: value for key, value in entry.settings.items() if defaults.get(key) != value}
    flags = {path: defaults.pop(path) for path in sorted(defaults) if path[:-1] == _FLAGS}
    return defaults | {path: value for path, value in flags.items() if value}
