"""Translates a whole factory: its own settings, its schedds and its entries."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from broker.config.glideinwms import Factory
from broker.glideinwms.importer.attrs import read_attrs
from broker.glideinwms.importer.downtimes import read_downtimes
from broker.glideinwms.importer.entries import Globals, NewEntry, Settings, is_enabled, translate
from broker.glideinwms.importer.notes import Notes
from broker.glideinwms.importer.shape import exact_duration
from broker.glideinwms.importer.xml import BadInput, Element, read_factory
from broker.glideinwms.workdir import read_pairs

_ENTRY_TAGS = ("entry", "entry_set")
_BUILT_IN = Factory()


class LeftOut(NamedTuple):
    name: str
    enabled: bool
    reason: str
    kept: bool = False  # An earlier import's version stands in for it.


@dataclass(frozen=True, slots=True)
class Translation:
    broker: Settings
    glideinwms: Settings
    comments: list[str]
    backends: dict[str, Settings]
    entries: dict[str, NewEntry]
    left_out: dict[str, LeftOut]
    downtimes: Callable[[Collection[str]], list[dict[str, object]]]  # Given the entries that there will be.
    notes: Notes


def convert(
    paths: Sequence[Path], name: str | None, schedd: str | None, work_dir: Path | None, downtimes: Path | None
) -> Translation:
    """All but `paths` are command-line options, which override the XML."""
    notes = Notes()
    root, replaced = read_factory(paths)
    for item in replaced:
        where = f"{item.label} in {item.file.name}"
        notes.add(f"An <{item.tag}> that a later file replaces is left out", where)
    name, factory, work_dir = _factory(root, name, work_dir, notes)
    shared = Globals(
        num_factories=root.child("submit").number("num_factories", 1, least=1),
        loop_delay=root.number("loop_delay", 60, least=1),
        attrs=read_attrs(root),
        expands=root.flag("enable_attribute_expansion", False),
        classes={each.name(): list(_classes(each)) for each in root.items("security/frontends", "frontend")},
    )
    entries, left_out = _entries(root, shared, notes)
    backends = _assign_schedds(root, list(entries.values()), schedd, work_dir, notes)
    path = downtimes or work_dir / "glideinWMS.downtimes"
    if not (has_downtimes := downtimes or path.exists()):
        notes.add(f"No downtimes were read: there is no {path}; give --work-dir or --downtimes")
    notes.add_unread(root, "")
    if shared.classes:
        notes.add('To serve the Frontends, put [[demand]] with type = "frontend" in local.d/frontends.toml')

    def periods(names: Collection[str]) -> list[dict[str, object]]:
        return list(read_downtimes(path, names, backends, shared, notes)) if has_downtimes else []

    broker: Settings = {("name",): name, ("interval",): exact_duration(shared.loop_delay)}
    return Translation(broker, factory, root.all_comments(), backends, entries, left_out, periods, notes)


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


def _entries(root: Element, shared: Globals, notes: Notes) -> tuple[dict[str, NewEntry], dict[str, LeftOut]]:
    """Translate the entries, and remove them from the tree so that only global comments remain in it."""
    entries, left_out, seen = dict[str, NewEntry](), dict[str, LeftOut](), dict[str, Element]()

    def leave_out(element: Element, error: BadInput) -> None:
        name = element.label or f"{element.file.name}:{element.line}"
        left_out[name] = LeftOut(name, is_enabled(element), str(error))

    # As in the factory, either list may hold either kind.
    for parent in (root.child("entries"), root.child("entry_sets")):
        for element in parent.children:
            try:
                if element.tag not in _ENTRY_TAGS:
                    raise element.error("is neither <entry> nor <entry_set>")
                if element.label and (first := seen.setdefault(element.label, element)) is not element:
                    entries.pop(element.label, None)
                    raise element.error(f"repeats the name {element.label} of {first.file}:{first.line}")
                entries[element.label] = translate(element, shared, notes)
            except BadInput as error:
                leave_out(element, error)
        parent.children = []
    members = {each for element in seen.values() for each in (element, *element.items("entries", "entry"))}
    for _, element in (found for tree in (root, *seen.values()) for found in tree.walk()):
        if element.tag in _ENTRY_TAGS and element not in members and element.label not in seen:
            leave_out(element, element.error("is misplaced, or in a list that a later one replaces"))
    if not entries:
        none = f"{root.file}:{root.line}: there is no <entry> or <entry_set> that can be imported"
        raise BadInput("\n".join([*(f"{name}: {each.reason}" for name, each in left_out.items()), none]))
    return entries, left_out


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
    names = {schedd: as_name(schedd) if len(schedds) > 1 else "factory" for schedd in schedds}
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


def as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._@:+-]+", "_", text).lstrip("._@:+-")[:120] or "unnamed"
