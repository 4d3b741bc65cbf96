"""Reads only `[broker]` and `[api]`, so that commands reach the daemon despite mistakes elsewhere."""

import re
from contextlib import suppress
from functools import reduce
from pathlib import Path

from broker.config.errors import ConfigError
from broker.config.files import LARGEST_FILE, RawTable, laid_over, named_by, read_all, read_toml
from broker.config.tables import ApiSettings, BrokerSettings
from broker.config.validation import Origin, TableT, Validator


def load_address(path: Path) -> tuple[BrokerSettings, ApiSettings]:
    """Raises ConfigError."""
    path = path.absolute()
    main, validator = read_toml(path, path.parent), Validator(path.parent)
    documents = {path: main}
    for file, listed in named_by(path, main).items():
        if listed.key == "overlay":
            # Passing over a broken overlay could lead to another daemon, or another database.
            if _may_name(file, b"api", b"broker"):
                documents |= read_all({file: listed}, path.parent)
        elif "api" not in main and _may_name(file, b"api"):
            with suppress(ConfigError):
                documents[file] = {"api": read_toml(file, path.parent).get("api", {})}

    def table(schema: type[TableT], key: str) -> TableT | None:
        parts = [
            RawTable(document[key], Origin(file, (key,), ((file, document[key]),)))
            for file, document in documents.items()
            if key in document
        ]
        if wrong := [part for part in parts if not isinstance(part.raw, dict)]:
            return validator.validate(schema, *wrong[0])
        return validator.validate(schema, *reduce(laid_over, parts, RawTable({}, Origin(path, (key,)))))

    broker, api = table(BrokerSettings, "broker"), table(ApiSettings, "api")
    if broker is None or api is None:
        raise ConfigError(validator.problems)
    return broker, api


def _may_name(path: Path, *words: bytes) -> bool:
    """Parsing the entries of a large factory would take most of a command's time."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        content = file.read(LARGEST_FILE)
        return any(re.search(rb"%s[\"']?[ \t]*[].=]" % word, content) for word in words)
    return True
