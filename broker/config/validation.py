"""Validates tables against their schemas, and rewrites pydantic's errors for operators."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from broker.config.document import Raw
from broker.config.errors import Key, Problem, nearest
from broker.config.fields import IncludedText, Table
from broker.model.scopes import NAME_PATTERN

TableT = TypeVar("TableT", bound=Table)
Errors = list[ErrorDetails]

_NEEDS = {
    "string_type": "text in quotes",
    "path_type": "a path in quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "decimal_type": "a number",
    "decimal_parsing": "a number",
    "bool_type": "true or false",
    "datetime_type": "a time with no quotes, as in 2030-03-01T08:00:00Z",
    "tuple_type": "a list, in [ ]",
    "dict_type": "a table",
    "model_type": "a table",
}
_KINDS = {
    str: "text",
    bool: "true or false",
    int: "a number",
    float: "a fraction",
    list: "a list",
    dict: "a table",
}


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a table or a value was written."""

    file: Path  # Of several, the last.
    key: Key = ()
    parts: tuple[tuple[Path, Any], ...] = ()  # Each file that writes under the key, with what it writes.

    def at(self, *key: str | int) -> "Origin":
        parts = self.parts
        for step in key:
            inner = [(file, raw[step]) for file, raw in parts if isinstance(raw, dict) and step in raw]
            if inner and not isinstance(inner[-1][1], dict):
                del inner[:-1]
            # What is missing is missing from all the files of its table.
            parts = tuple(inner or ((file, None) for file, _ in parts))
        return Origin(parts[-1][0] if parts else self.file, (*self.key, *key), parts)

    def problem(self, text: str) -> Problem:
        first, *overlays = [file for file, _ in self.parts] or [self.file]
        changed = f" (as changed by {', '.join(map(str, overlays))})" if overlays else ""
        return Problem(first, self.key, text + changed)


class Validator:
    """Collects problems. Equal tables are checked once, and give one shared object."""

    def __init__(self, folder: Path) -> None:
        self.problems: list[Problem] = []
        self._context = {"folder": folder}
        self._known: dict[Hashable, Any] = {}

    def report(self, origin: Origin, text: str) -> None:
        self.problems.append(origin.problem(text))

    def try_validate(self, schema: type[TableT], raw: object) -> TableT | Errors:
        key = (schema, frozen(raw))
        if key not in self._known:
            self._known[key] = self._validate(schema, raw)
        result: TableT | Errors = self._known[key]
        return result

    def or_default(self, schema: type[TableT], raw: object) -> TableT:
        """The defaults if `raw` is invalid. Its problems were reported with their layer."""
        result = self.try_validate(schema, raw)
        return schema() if isinstance(result, list) else result

    def validate(self, schema: type[TableT], raw: object, origin: Origin) -> TableT | None:
        result = self.try_validate(schema, raw)
        if isinstance(result, list):
            self.report_errors(result, schema, raw, origin)
            return None
        return result

    def validate_layer(
        self, schema: type[Table], raw: object, origin: Origin, also: Collection[str] = ()
    ) -> set[Key]:
        """Returns the invalid keys. A missing key is no error, since a later layer may give it."""
        result = self._validate(schema, raw)
        errors = list(filter(_is_about_one_key, result)) if isinstance(result, list) else []
        self.report_errors(errors, schema, raw, origin, also)
        return {error["loc"] for error in errors}

    def report_errors(
        self, errors: Errors, schema: type[Table], raw: object, origin: Origin, also: Collection[str] = ()
    ) -> None:
        """`also` has valid keys that are not in the schema, for suggestions."""
        by_key: dict[Key, Errors] = {}
        for error in errors:
            key = error["loc"] if error["type"] == "missing" else _written_part(error["loc"], raw)
            by_key.setdefault(key, []).append(error)
        for key, (error, *others) in by_key.items():
            if error["type"] == "extra_forbidden":
                hint = _hint(schema, key, also)
                if isinstance(error["input"], dict) and len(key) == 1 and hint.startswith("choose"):
                    hint += _dotted_name_hint(origin, str(key[0]))
                text = f"unknown key; {hint}"
            else:
                text = _sentence([error, *others])
            self.report(origin.at(*key), text)

    def _validate(self, schema: type[TableT], raw: object) -> TableT | Errors:
        try:
            return schema.model_validate(raw, context=self._context)
        except ValidationError as error:
            return error.errors(include_url=False)


def frozen(raw: object) -> Hashable:
    """A cache key for a TOML value. It tells 1 from true, and equal paths in different folders apart."""
    if isinstance(raw, dict):
        return (dict, *[(key, frozen(value)) for key, value in raw.items()])
    if isinstance(raw, list):
        return (list, *map(frozen, raw))
    return (raw.folder if isinstance(raw, IncludedText) else type(raw), raw)


def tables_in(raw: Raw, key: str) -> Mapping[str, Raw]:
    """The named tables under a key, without the values of other types."""
    found = raw[key] if isinstance(raw.get(key), dict) else {}
    return {name: each for name, each in found.items() if isinstance(each, dict)}


def names_in(raw: Raw, key: str) -> list[str]:
    """The texts in the list under a key, without the values of other types."""
    return [each for each in raw[key] if isinstance(each, str)] if isinstance(raw.get(key), list) else []


def _is_about_one_key(error: ErrorDetails) -> bool:
    from_model_validator = error["type"] == "value_error" and isinstance(error["input"], dict)
    return error["type"] != "missing" and not from_model_validator


def _written_part(location: Key, raw: Any) -> Key:
    """The location without the steps that pydantic adds, such as the members of a union."""
    for index, step in enumerate(location):
        if not (step in raw if isinstance(raw, dict) else isinstance(raw, list) and isinstance(step, int)):
            return location[:index]
        raw = raw[step]
    return location


def _hint(schema: type[Table], key: Key, also: Collection[str]) -> str:
    """Suggests the table that an unknown key belongs in, or a similar key."""
    table, name = key[:-1], str(key[-1])
    valid = _keys_at(schema, table)
    if tables := [inner for inner in valid if name in _keys_at(schema, (*table, inner))]:
        return f"it belongs in {' or '.join(tables)}"
    valid += () if table else also
    return nearest(name, valid) if valid else "this table has none"


def _dotted_name_hint(origin: Origin, rest: str) -> str:
    """TOML reads `[entries.ce.example.org]` as three tables."""
    named = len(origin.key) in (2, 4) and isinstance(origin.key[-1], str)
    return f'. A name with dots needs quotes: "{origin.key[-1]}.{rest}..."' if named else ""


def _keys_at(annotation: Any, key: Key) -> list[str]:
    if isinstance(annotation, type) and issubclass(annotation, Table):
        fields = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
        return _keys_at(fields.get(str(key[0])), key[1:]) if key else list(fields)
    rest = key[1:] if get_origin(annotation) in (dict, tuple) else key
    return [name for member in get_args(annotation) for name in _keys_at(member, rest)]


def _sentence(errors: Errors) -> str:
    """For the errors at one key: a union gives one for each of its members."""
    error, kinds = errors[0], [each["type"] for each in errors]
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    if "finite_number" in kinds:
        return "must be a finite number"
    if kind == "tuple_type" and isinstance(given, dict) and len(error["loc"]) == 1:
        return f"must be a list, not a table: a list of tables has two brackets, as in [[{error['loc'][0]}]]"
    if kind in _NEEDS:
        needs = dict.fromkeys(_NEEDS[each] for each in kinds if each in _NEEDS)
        if "a number" in needs:
            needs.pop("a whole number", None)
        found = next((word for type_, word in _KINDS.items() if isinstance(given, type_)), "a date or time")
        return f"must be {' or '.join(needs)}, not {found}"
    match kind:
        case "missing":
            return "is missing"
        case "value_error":
            return str(context["error"])
        case "literal_error":
            choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"is not a valid choice; {nearest(str(given), choices)}"
        case "string_pattern_mismatch" if context["pattern"] == f"^{NAME_PATTERN}$":
            return f"{given!r} is not a name: start with a letter or digit, and go on with those or ._@:+-"
        case "too_short" | "string_too_short" if context["min_length"] == 1:
            return "must not be empty"
    return error["msg"].replace("Input should", "must").replace("String should", "must")
