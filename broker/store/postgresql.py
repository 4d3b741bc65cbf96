"""Connects to PostgreSQL. Only this module needs the `postgresql` extra."""

from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import Engine, create_engine, event

# Without these, a server that has vanished blocks a call for many minutes.
_TIMEOUTS = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 1, "tcp_user_timeout": 10_000}


class _TextWithoutNul(StrDumperUnknown):
    """PostgreSQL rejects NUL in text, and a NUL in a pilot's output must not fail every transaction."""

    def dump(self, obj: str) -> Buffer | None:
        return super().dump(obj.replace("\0", "\ufffd"))


def connect(url: str, lock_wait: int) -> Engine:
    """libpq reads the URL itself, so its options, several hosts and `~/.pgpass` all work."""
    try:
        given = psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.Error:
        # psycopg's message would quote the password.
        raise OSError("broker.database is not a URL that PostgreSQL can read") from None
    settings = _TIMEOUTS | given | {"client_encoding": "utf8"}
    engine = create_engine("postgresql+psycopg://", connect_args=settings, pool_pre_ping=True)

    @event.listens_for(engine, "connect")
    def configure(connection: psycopg.Connection[Any], _: Any) -> None:
        connection.adapters.register_dumper(str, _TextWithoutNul)
        connection.execute("SELECT set_config('lock_timeout', %s, false)", [f"{lock_wait}s"])
        connection.commit()

    return engine
