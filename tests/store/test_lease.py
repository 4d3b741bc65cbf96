from contextlib import closing

import pytest
from sqlalchemy import select, update

from broker.model.records import AuditRecord
from broker.store import tables
from broker.store.changes import Changes
from broker.store.database import StoreError
from broker.store.lease import Campaign, Deposed, LeaderStore, SharedStore
from broker.store.store import Store
from broker.store.transfer import transfer
from tests.store.test_statements import some_history
from tests.waiting import eventually


@pytest.fixture
def shared(postgres):
    with closing(SharedStore.open(postgres.new_database())) as store:
        yield store


def lead(shared, holder):
    return LeaderStore(shared.engine, eventually(lambda: shared.campaign("site", holder).epoch))


def expire(shared):
    shared.transact(lambda connection: connection.execute(update(tables.leases).values(expires=0)))


def note(value):
    return Changes(notes={("kind", "key"): value})


async def test_one_leads_until_its_lease_runs_out_and_then_can_write_nothing(shared):
    first = lead(shared, "a")
    assert shared.campaign("site", "b") == Campaign("a")
    await first.commit(note(1))
    await shared.commit(note(2))
    expire(shared)
    second = lead(shared, "b")
    for late in (first.commit(note(3)), first.renew()):
        with pytest.raises(Deposed):
            await late
    saved = second.load(0)
    assert (saved.notes, saved.epoch, saved.unstopped) == ({"kind": {"key": 1}}, 2, {1, 2})
    shared.report_stopped("a")
    assert await second.renew() == {2}


def test_a_leader_that_froze_within_a_transaction_neither_blocks_its_successor_nor_commits(shared):
    first = lead(shared, "a")

    def freeze(connection):
        first._fenced(connection).execute(tables.notes.insert().values(kind="k", key="k", value=1))
        expire(shared)
        lead(shared, "b")

    with pytest.raises(StoreError):
        first.transact(freeze)
    assert (shared.load(0).notes, shared.campaign("site", "c")) == ({}, Campaign("b"))


def test_a_leader_that_has_stopped_is_not_waited_for(shared):
    lead(shared, "a")
    shared.report_stopped("a")
    assert shared.campaign("site", "b") == Campaign("b", 2)


def test_another_broker_cannot_use_the_database(shared):
    lead(shared, "a")
    with pytest.raises(StoreError, match="belongs to the broker site"):
        shared.check_name("other")


async def test_a_state_is_copied_whole_and_only_into_an_empty_database(postgres, path):
    def contents(store):
        every = tables.metadata.sorted_tables
        return store.transact(lambda c: [sorted(c.execute(select(table)).all()) for table in every])

    url, changes = postgres.new_database(), some_history()
    del changes.pilots[1]  # Its NUL would be replaced.
    with closing(Store.open(path)) as source:
        await source.commit(changes)
        assert transfer(path, url) == 1
        with pytest.raises(StoreError, match="not empty"):
            transfer(path, url)
        with closing(Store.open(url)) as target:
            assert contents(target) == contents(source)
            await target.commit(Changes(audit=[AuditRecord(5.0, "admin", "resume")]))


@pytest.mark.parametrize("url", ["postgresql://broker:{0}@127.0.0.1:{1}/none", "postgresql://b:{0}@[::1/?x"])
def test_errors_do_not_show_the_password(postgres, url):
    with pytest.raises(StoreError) as error:
        Store.open(url.format("hunter2", postgres.port))
    assert "hunter2" not in str(error.value)
