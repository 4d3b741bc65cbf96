"""Another process holds the lock for writing."""

import asyncio
from contextlib import closing, contextmanager

import pytest
from sqlalchemy import event

from broker.state.journal import Journal
from broker.store import queries
from broker.store.database import StoreError

CALLERS = 20


@contextmanager
def write_lock(store):
    with closing(store.engine.raw_connection()) as other:
        sqlite = store.engine.dialect.name == "sqlite"
        other.cursor().execute("BEGIN IMMEDIATE" if sqlite else "LOCK notes IN EXCLUSIVE MODE")
        yield


@pytest.fixture
def waits(store):
    """The statements that have waited for a lock in vain."""
    found = []
    event.listen(store.engine, "handle_error", found.append)
    return found


async def test_changes_share_one_wait_for_a_lock_and_are_stored_once_it_is_gone(store, waits):
    journal = Journal(store)

    async def change(number):
        journal.note("counter", str(number), number)
        with pytest.raises(StoreError, match="locked by another process"):
            await journal.flush()

    with write_lock(store):
        await asyncio.gather(*map(change, range(CALLERS)))
        assert await store.read(lambda connection: queries.notes(connection, "counter")) == {}
    assert len(waits) == 1

    await journal.flush()
    assert (journal.error, len(store.load(0).notes["counter"])) == (None, CALLERS)


async def test_queued_writes_share_one_wait_for_a_lock(store, waits):
    def write():
        return store.write(lambda connection: connection.exec_driver_sql("DELETE FROM notes"))

    with write_lock(store):
        results = await asyncio.gather(*(write() for _ in range(CALLERS)), return_exceptions=True)
    assert ["locked by another process" in str(result) for result in results] == [True] * CALLERS
    assert len(waits) == 1
    await write()
