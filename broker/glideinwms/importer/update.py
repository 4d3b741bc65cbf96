"""Decides what an import changes in its folder, so that the whole configuration is valid afterwards."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from broker.config.errors import ConfigError, dotted
from broker.config.files import Unsaved
from broker.config.loader import Draft
from broker.config.saving import save
from broker.glideinwms.importer.convert import LeftOut, Translation
from broker.glideinwms.importer.earlier import KEPT_FILE, Earlier, is_unedited
from broker.glideinwms.importer.entries import NewEntry
from broker.glideinwms.importer.layout import file_of, lay_out


@dataclass(frozen=True, slots=True)
class Update:
    texts: dict[Path, str]
    counts: dict[str, int]
    draft: Draft  # Of the configuration as it will be.
    left_out: list[LeftOut]  # The enabled entries first.
    removed: list[str]  # The entries that have left the XML.
    stale: list[Path]  # The earlier import's files that are no longer needed.

    @property
    def edited(self) -> list[Path]:
        """The files to be replaced that are not known to be as an import left them."""
        replaced = (path for path in (*self.texts, *self.stale) if path.name != KEPT_FILE)
        return [path for path in replaced if path.is_file() and not is_unedited(path)]

    def apply(self) -> Path | None:
        """Returns the folder with a copy of each edited file, if there is one."""
        main, edited = self.draft.config.path, self.edited
        copies = main.parent / "replaced" / time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        while copies.exists():
            copies = copies.with_name(f"{copies.name}+")
        for path in edited:
            copy = copies / path.parent.name / path.name if path != main else copies / path.name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)
        save(self.texts, main)
        for path in self.stale:
            path.unlink(missing_ok=True)
        return copies if edited else None


def prepare(factory: Translation, main: Path, load: Callable[[Path, Unsaved], Draft]) -> Update:
    """Writes nothing. Raises ConfigError for a problem that leaving out entries does not mend."""
    entries, left_out = factory.entries, factory.left_out
    earlier = Earlier(main, {file_of(entry, main) for entry in entries.values()})
    for name in earlier.handwritten() & entries.keys():
        reason = "a file of yours defines an entry of this name; rename or delete that one"
        left_out[name] = LeftOut(name, entries.pop(name).enabled, reason)
    gone = earlier.entries.keys() - entries.keys() - left_out.keys()
    for name in gone & earlier.needed():
        reason = "it has left the XML, but a file of yours relies on it; take it out there"
        left_out[name] = LeftOut(name, False, reason)
    while True:
        for name in left_out.keys() & earlier.entries.keys() - entries.keys():
            left_out[name] = left_out[name]._replace(kept=True)
            entries[name] = _as_kept(earlier.entries[name], left_out[name])
        texts, counts = lay_out(factory, earlier)
        try:
            draft = load(main, texts)
            break
        except ConfigError as error:
            faulty = {
                str(problem.key[1]): f"{dotted(problem.key)}: {problem.text}"
                for problem in reversed(error.problems)
                if problem.key[:1] == ("entries",) and problem.key[1:]
            }
            new = faulty.keys() & entries.keys() - left_out.keys()
            if not new or new == entries.keys():
                raise
            left_out |= {name: LeftOut(name, entries.pop(name).enabled, faulty[name]) for name in new}
    listed = sorted(left_out.values(), key=lambda each: (not each.enabled, each.name))
    stale = [path for path in earlier.imported if path not in texts]
    return Update(texts, counts, draft, listed, sorted(gone - entries.keys()), stale)


def _as_kept(entry: NewEntry, why: LeftOut) -> NewEntry:
    entry.comments = [f"As an earlier import wrote it, since {why.reason}"]
    if not why.enabled:
        entry.enabled = entry.settings["enabled",] = False
    return entry
