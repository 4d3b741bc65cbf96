"""Opens, migrates and copies the database."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect
from sqlalchemy.exc import SQLAlchemyError

from broker.config.tables import BrokerSettings
from broker.store import hosts

DATABASE_FILE = "broker.db"
MIGRATIONS = Path(__file__).with_name("migrations")
LOCK_WAIT = 1  # Seconds. The daemon is the only writer, so any lock is another program's.

_SMALLEST_PAGE = 512
_LOCKED_CODES = ("SQLITE_BUSY", "55P03")  # PostgreSQL's code is for lock_not_available.
_DAMAGED_CODES = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_REPAIR_ADVICE = (
    "Put a backup in its place with `pilot-broker restore`, or move it away to start without history"
)

Location = Path | str  # A SQLite file, or a PostgreSQL URL, which may hold a password.


class StoreError(Exception):
    """The database could not be read or written."""


class Locked(StoreError):
    """Another process holds a lock on the database."""


class Damaged(StoreError):
    """The database file as a whole is unusable."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault}. {_REPAIR_ADVICE}")
        self.fault = fault


@contextmanager
def store_errors() -> Iterator[None]:
    """Turn errors into StoreError, with the driver's message: SQLAlchemy's would quote the values."""
    try:
        yield
    except (SQLAlchemyError, sqlite3.Error, OSError) as error:
        cause = getattr(error, "orig", error)
        message = " ".join(str(cause).split())
        code = getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None) or ""
        if code.startswith(_LOCKED_CODES):
            raise Locked("the database is locked by another process; end that one's transaction") from error
        if code.startswith(_DAMAGED_CODES):
            raise Damaged(f"the database is damaged: {message}") from error
        raise StoreError(f"the database failed: {message}") from error


def locate(settings: BrokerSettings) -> Location:
    return settings.database.get_secret_value() if settings.database else settings.state_dir / DATABASE_FILE


def connect(location: Location, *, read_only: bool = False) -> Engine:
    if isinstance(location, Path):
        with store_errors():
            if why := hosts.objection(location):
                raise StoreError(why)
            # SQLite would treat the file as new and delete its write-ahead log, which may hold the only data.
            if location.stat().st_size < _SMALLEST_PAGE:
                raise Damaged(f"{location} is empty or cut short, so it is not a database of pilot-broker")
        return _file_engine(location, read_only)
    try:
        from broker.store import postgresql
    except ImportError:
        raise StoreError("PostgreSQL needs an extra: pip install 'pilot-broker[postgresql]'") from None
    with store_errors():
        return postgresql.connect(location, LOCK_WAIT)


def open_engine(location: Location) -> Engine:
    """Open for writing, and migrate. A missing SQLite file is created, but an empty one is an error."""
    path = location if isinstance(location, Path) else None
    with store_errors():
        if path and not path.exists():
            _create(path)
    engine = connect(location)
    if path:
        _require_schema(engine, path)
    migrate(engine, path)
    return engine


def _create(path: Path) -> None:
    """Create the file atomically, so that a killed first start leaves no file that looks damaged."""
    partial = Path(f"{path}.partial")
    for file in files(partial):
        file.unlink(missing_ok=True)
    partial.touch(0o644)
    engine = _file_engine(partial, read_only=False)
    try:
        migrate(engine, partial)
    finally:
        engine.dispose()
    put_in_place(partial, path)


def files(path: Path) -> list[Path]:
    """The database, its write-ahead log, and that log's index."""
    return [path, Path(f"{path}-wal"), Path(f"{path}-shm")]


def stamp() -> str:
    """The current time, for a file name."""
    return datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%f")[:-3] + "Z"


def put_in_place(fresh: Path, path: Path) -> Path | None:
    """Rename `fresh` to `path`, and return the new name of the database that was there."""
    # The old write-ahead log moves too, since it would corrupt the new file.
    aside = Path(f"{path}.replaced-{stamp()}")
    for old, new in zip(files(path), files(aside), strict=True):
        if old.exists():
            old.rename(new)
    fresh.rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
    return aside if aside.exists() else None


def _file_engine(path: Path, read_only: bool) -> Engine:
    options = {"mode": "ro"} if read_only else {"mode": "rw", "timeout": str(LOCK_WAIT)}
    engine = create_engine(
        URL.create("sqlite", database=path.absolute().as_uri(), query=options | {"uri": "true"})
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        # The driver would begin transactions only at writes, and leave migrations outside them.
        connection.isolation_level = None
        if not read_only:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


@contextmanager
def reading(location: Location) -> Iterator[Engine]:
    """Open an existing database without migrating it. Errors within the block become StoreError."""
    engine = connect(location, read_only=True)
    try:
        if isinstance(location, Path):
            _require_schema(engine, location)
        with store_errors():
            yield engine
    finally:
        engine.dispose()


def copy(source: Path, target: Path) -> None:
    """Make a consistent copy, also while the daemon writes. The target appears whole or not at all."""
    partial = Path(f"{target}.partial")
    with reading(source) as engine, closing(engine.raw_connection()) as database:
        try:
            partial.unlink(missing_ok=True)
            partial.touch(0o600)
            database.cursor().execute("VACUUM INTO ?", [str(partial)])
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def verify(path: Path) -> None:
    """Raise StoreError unless the file is an intact database that this version can open."""
    with reading(path) as engine, engine.connect() as connection:
        if (health := connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar()) != "ok":
            raise Damaged(f"it is damaged: {health}")
        if (current := _format(engine)) not in _known_formats():
            raise StoreError(f"it has format {current}, from a newer pilot-broker")


def _format(engine: Engine) -> str | None:
    """The database's Alembic revision, or None if it has no tables."""
    with store_errors(), engine.connect() as connection:
        if not inspect(connection).has_table("alembic_version"):
            return None
        return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _known_formats(migrations: Path = MIGRATIONS) -> list[str]:
    """Newest first. A migration's file is named by its revision."""
    return sorted((path.name[:4] for path in migrations.glob("versions/[0-9]*.py")), reverse=True)


def _require_schema(engine: Engine, path: Path) -> None:
    if _format(engine) is None:
        raise Damaged(f"{path} is not a database of pilot-broker, or has lost its tables")


def has_schema(engine: Engine) -> bool:
    """Whether the tables exist. Raises StoreError if they have a newer version's format."""
    current = _format(engine)
    if current not in (None, *_known_formats()):
        raise StoreError(f"the database has format {current}, from a newer pilot-broker")
    return current is not None


def migrate(engine: Engine, path: Path | None, migrations: Path = MIGRATIONS) -> None:
    """Bring the schema up to date. A SQLite file is copied first, to allow a downgrade."""
    head, *older = _known_formats(migrations)
    if (current := _format(engine)) == head:
        return
    if current not in (None, *older):
        advice = f", or put back the copy from before the upgrade, {path}.format-{head}" if path else ""
        raise StoreError(
            f"the database has format {current}, from a newer pilot-broker: run that version{advice}"
        )
    # Only now, since Alembic's import takes a sixth of the daemon's start.
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(migrations).replace("%", "%%"))
    with store_errors():
        if current is not None and path is not None:
            copy(path, Path(f"{path}.format-{current}"))
        with engine.begin() as connection:
            if path is None:  # Two daemons may start at once.
                connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                connection.exec_driver_sql("SELECT pg_advisory_xact_lock(8617)")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
