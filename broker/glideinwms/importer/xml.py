"""Reads factory XML, and merges its files as the factory does."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from broker.model.scopes import NAME_PATTERN

MAX_BYTES = 64 * 1024**2
MAX_DEPTH = 32
TEXT = "#text"  # The key in `Element.values` for text between the tags.

# Lists whose items replace each other whole.
_LISTS = ("entries", "entry_sets", "attrs", "frontends", "files")


class BadInput(Exception):
    """The message names the file and, if known, the line."""


@dataclass(slots=True, eq=False)
class Element:
    """Records which attributes were read, so that the import can report the others."""

    tag: str
    file: Path
    line: int
    values: dict[str, str] = field(default_factory=dict)
    children: list["Element"] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)
    read: set[str] = field(default_factory=set)

    @property
    def label(self) -> str:
        """What identifies an item of a list."""
        key = {"entry_set": "alias", "file": "absfname"}.get(self.tag, "name")
        return self.values.get(key, "").strip()

    def error(self, problem: str) -> BadInput:
        return BadInput(f"{self.file}:{self.line}: <{self.tag}> {problem}")

    def get(self, name: str, default: str = "") -> str:
        self.read.add(name)
        return self.values.get(name, default)

    def text(self, name: str) -> str:
        if not (value := self.get(name).strip()):
            raise self.error(f"needs {name}")
        return value

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, str(default))
        if value.strip().lower() not in ("true", "false"):
            raise self.error(f"has {name}={value!r}: write True or False")
        return value.strip().lower() == "true"

    def number(self, name: str, default: int, least: int = 0) -> int:
        value = self.get(name, str(default))
        with suppress(ValueError):
            if least <= int(value) <= 10**12:
                return int(value)
        raise self.error(f"has {name}={value[:40]!r}: write a whole number from {least} to 10^12")

    def name(self, key: str = "name") -> str:
        """An attribute that becomes a name in the broker's configuration."""
        name = self.text(key)
        if not re.fullmatch(NAME_PATTERN, name) or len(name) > 128:
            raise self.error(f"has {key}={name!r}: a name is letters, digits and ._@:+-, with no sign first")
        return name

    def child(self, path: str) -> "Element":
        """The last child with each tag, as in the factory; an empty element if there is none."""
        found = self
        for tag in path.split("/"):
            last = next((child for child in reversed(found.children) if child.tag == tag), None)
            found = last or Element(tag, found.file, found.line)
        return found

    def items(self, path: str, tag: str) -> list["Element"]:
        return [child for child in self.child(path).children if child.tag == tag]

    def walk(self, path: str = "") -> Iterator[tuple[str, "Element"]]:
        yield path, self
        for child in self.children:
            yield from child.walk(f"{path}{child.tag}/")

    def all_comments(self) -> list[str]:
        """The XML comments in this subtree, and each `comment` attribute after its element's name."""
        found = []
        for path, each in self.walk():
            found += each.comments
            if text := each.values.get("comment", "").strip():
                found.append(f"{each.values.get('name', each.tag)}: {text}" if path else text)
        return found


def read_factory(paths: Sequence[Path]) -> tuple[Element, list[Element]]:
    """The merged <glidein>, and the items that a later file replaced.

    Main files come first, each followed by the config.d beside it; then the rest, in the order given.
    """
    roots = {file.resolve(): _parse(file) for path in paths for file in _files_at(path)}
    ordered: dict[Path, Element] = {}
    for path, root in roots.items():
        if "factory_name" in root.values:
            ordered[path] = root
            for file in sorted((root.file.parent / "config.d").glob("*.xml")):
                ordered[file.resolve()] = roots.get(file.resolve()) or _parse(file)
    first, *rest = (ordered | roots).values()
    replaced: list[Element] = []
    for root in rest:
        _merge(first, root, replaced)
    return first, replaced


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(path.glob("*.xml"))):
        raise BadInput(f"{path} holds no *.xml file")
    return files


def _merge(old: Element, new: Element, replaced: list[Element]) -> None:
    old.values.update(new.values)
    old.comments += new.comments
    if old.tag in _LISTS:
        names = {item.label for item in new.children} - {""}
        replaced += [item for item in old.children if item.label in names]
        old.children = [item for item in old.children if item.label not in names] + new.children
        return
    for child in new.children:
        if any(own.tag == child.tag for own in old.children):
            _merge(old.child(child.tag), child, replaced)
        else:
            old.children.append(child)


def _parse(path: Path) -> Element:
    parser = expat.ParserCreate()
    document = Element("", path, 1)
    open_elements = [document]
    comments: list[str] = []

    def start(tag: str, values: dict[str, str]) -> None:
        element = Element(tag, path, parser.CurrentLineNumber, values, comments=comments.copy())
        comments.clear()
        if len(open_elements) > MAX_DEPTH:
            raise element.error(f"is nested more than {MAX_DEPTH} deep")
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def end(_: str) -> None:
        open_elements.pop().comments += comments
        comments.clear()

    def text(data: str) -> None:
        if not data.isspace():
            open_elements[-1].values[TEXT] = data

    def doctype(_: str, system_id: str | None, public_id: str | None, has_subset: bool) -> None:
        # With a DTD that it has not read, expat would drop unknown entities from values in silence.
        if system_id or public_id or has_subset:
            raise BadInput(
                f"{path}:{parser.CurrentLineNumber}: a DOCTYPE and its entities are not read: "
                "expand them first, with xmllint --noent --dropdtd"
            )

    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, text
    parser.CommentHandler, parser.StartDoctypeDeclHandler = comments.append, doctype
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BadInput(f"{path} is larger than {MAX_BYTES // 1024**2} MB")
        if not data:
            raise BadInput(f"{path}:1: the file is empty")
        parser.Parse(data, True)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except expat.ExpatError as error:
        raise BadInput(f"{path}:{error.lineno}: {_explain(error, open_elements[-1])}") from None
    except (LookupError, ValueError) as error:
        raise BadInput(f"{path}:1: its encoding cannot be read ({error}): save it as UTF-8") from None
    root = document.children[0]
    if root.tag != "glidein":
        raise root.error("is not the root of a factory's configuration, which is <glidein>")
    root.comments += comments
    return root


def _explain(error: expat.ExpatError, inside: Element) -> str:
    problem = expat.errors.messages[error.code]
    if problem in (expat.errors.XML_ERROR_NO_ELEMENTS, expat.errors.XML_ERROR_UNCLOSED_TOKEN):
        where = f" inside the <{inside.tag}> of line {inside.line}" if inside.tag else ""
        return f"the file is cut off{where}"
    if problem == expat.errors.XML_ERROR_INVALID_TOKEN:
        return (
            f"a character at column {error.offset + 1} is not valid XML: "
            "a bare & or <, a wrong quote, or text that is not in the declared encoding (UTF-8 by default)"
        )
    return f"{problem} at column {error.offset + 1}"
