"""Collects what has changed in memory, and writes it."""

import asyncio
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import structlog
from pydantic import TypeAdapter

from broker.model.records import Event, Pilot
from broker.store.changes import Changes
from broker.store.database import StoreError
from broker.store.store import Store

log = structlog.get_logger()
T = TypeVar("T")


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def from_note(kind: type[T], value: object) -> T:
    record: T = _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    return record


class Journal:
    def __init__(self, store: Store, error_changed: Callable[[], object] = bool) -> None:
        self.store = store
        self.changes = Changes()
        self._error: str | None = None
        self._error_changed = error_changed
        self._writing = asyncio.Lock()
        self._failures = 0

    @property
    def error(self) -> str | None:
        """Why the database cannot be written."""
        return self._error

    @error.setter
    def error(self, error: str | None) -> None:
        if error != self._error:
            self._error = error
            self._error_changed()

    def pilot(self, pilot: Pilot) -> None:
        self.changes.pilots[pilot.id] = pilot

    def event(self, pilot: Pilot, at: float, what: str, detail: str = "") -> None:
        self.changes.events.append(Event(pilot.id, at, what, detail))

    def note(self, kind: str, key: str, value: object) -> None:
        """Keep a small record until it is replaced; None deletes it."""
        as_json = None if value is None else _adapter(type(value)).dump_python(value, mode="json")  # type: ignore[arg-type]
        self.changes.notes[kind, key] = as_json

    async def flush(self) -> None:
        """All that changed before this call is on disk when it returns. Raises StoreError."""
        # Shielded, so that a cancelled caller cannot leave the outcome of a transaction unknown.
        if error := await asyncio.shield(self._flush()):
            raise error

    async def _flush(self) -> StoreError | None:
        failures = self._failures
        async with self._writing:
            # Callers that waited behind a failed write fail with it, so that their waits do not add up.
            if self.error and self._failures != failures:
                return StoreError(self.error)
            if not self.changes:
                return None
            changes, self.changes = self.changes, Changes()
            try:
                await self.store.commit(changes)
            except StoreError as error:
                self.changes.put_back(changes)
                self._failures += 1
                if self.error != str(error):
                    log.error("nothing is submitted until the database can be written", error=str(error))
                self.error = str(error)
                return error
            if self.error:
                log.info("the database can be written again")
            self.error = None
            return None
