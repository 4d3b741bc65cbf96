"""Reads only `[broker]` and `[api]`, so that commands reach the daemon despite mistakes elsewhere."""

from contextlib import suppress
from pathlib import Path

from broker.config.errors import ConfigError
from broker.config.files import Files, RawTable, read_toml
from broker.config.tables import ApiSettings, BrokerSettings
from broker.config.validation import Origin, Validator


def load_address(path: Path) -> tuple[BrokerSettings, ApiSettings]:
    """Raises ConfigError."""
    path = path.absolute()
    main, validator = read_toml(path, path.parent), Validator(path.parent)
    tables = {key: RawTable(main.get(key, {}), Origin(path, (key,))) for key in ("broker", "api")}
    if "api" not in main:
        with suppress(ConfigError):
            tables |= Files(path, Validator(path.parent)).single
    broker = validator.validate(BrokerSettings, *tables["broker"])
    api = validator.validate(ApiSettings, *tables["api"])
    if broker is None or api is None:
        raise ConfigError(validator.problems)
    return broker, api
