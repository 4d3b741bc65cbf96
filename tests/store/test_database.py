import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from decimal import Decimal

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from broker.model.pilots import Ending, Outcome, Place, State
from broker.model.records import BatchRecord, Pilot, Spend, SpendKey, Terms
from broker.model.work import Work
from broker.store import database, tables
from broker.store.changes import Changes
from broker.store.database import StoreError
from broker.store.store import Store

PLACE = Place("b", "e'; --", "s", "c", "tag")
TERMS = Terms(8, 1, 2**34, 2**40, 3600.0, True, Decimal("8.5"), "acct", "U1", "hpc", Decimal("0.0055"), "CHF")
TERMS = TERMS._replace(site="EXAMPLE", hepscore23=12.5, vo="astro")


def fields(record):
    return {name: getattr(record, name) for name in record.__slots__}


def test_the_migrations_give_the_schema_that_the_code_uses(store):
    assert store.transact(lambda c: compare_metadata(MigrationContext.configure(c), tables.metadata)) == []


def test_the_names_of_the_migrations_files_give_their_revisions_in_order():
    scripts = ScriptDirectory(str(database.MIGRATIONS)).walk_revisions()
    assert database._known_formats() == [script.revision for script in scripts]


async def test_what_is_committed_is_loaded_as_it_was(store):
    batch = BatchRecord("batch", PLACE, 2, 10.5, TERMS, True, "accepted", "words", 11.5, 3)
    live = Pilot(
        1, PLACE, "batch", TERMS, 10.5, State.HELD, 12.0, "7.0", True, "5", 11.0, True, "why", True, True
    )
    live.site_job_id, live.node, live.billing, live.releases, live.removal = (
        "9.0",
        "n1",
        Decimal("1.10"),
        2,
        "old",
    )
    live.work = Work(9.5, False, 10**11, 1, 40.0, 4.0, 8.0, 24.0, 0.0, 8, None, 2048, system="Debian13")
    ended = Pilot(2, PLACE, "batch", TERMS, 10.5, ending=Ending(Outcome.FAILED, ended=20))
    spending = {SpendKey(3, "e", "s", "c"): Spend(Decimal("0.001"), Decimal(2), Decimal(3))}
    changes = Changes(
        {"batch": batch}, {1: live, 2: ended}, spending=spending, notes={("kind", "key"): {"a": [1]}}
    )
    await store.commit(changes)

    saved = store.load(now=10**9)
    assert [fields(pilot) for pilot in saved.pilots] == [fields(live)]
    assert fields(saved.batches["batch"]) == fields(batch)
    assert (saved.spending, saved.notes["kind"]) == (spending, {"key": {"a": [1]}})


async def test_an_ended_pilot_is_loaded_with_its_terms_only_while_its_ending_is_provisional(store):
    batch = BatchRecord("batch", PLACE, 1, 10.5, TERMS, landed=11.5)
    ending = Ending(Outcome.FAILED, 11, 20, 3, "why", cpu_time=7.25, provisional=True)
    pilot = Pilot(1, PLACE, "batch", TERMS, 10.5, job_id="7.0", started=11, ending=ending)
    await store.commit(Changes({"batch": batch}, {1: pilot}))
    saved = store.load(now=10**9)
    assert (saved.pilots, [fields(each) for each in saved.provisional]) == ([], [fields(pilot)])
    assert saved.provisional[0].ending.provisional
    pilot.ending = replace(ending, provisional=False)
    await store.commit(Changes(pilots={1: pilot}))
    saved = store.load(now=10**9)
    assert (saved.provisional, saved.batches) == ([], {})


async def test_none_deletes_and_refused_pilots_leave_no_row(store):
    key, pilot = SpendKey(3, "e", "s", "c"), Pilot(1, PLACE, "", Terms(), 1.0)
    await store.commit(Changes(pilots={1: pilot}, spending={key: Spend()}, notes={("kind", "key"): 1}))
    await store.commit(Changes(cancelled={1}, spending={key: None}, notes={("kind", "key"): None}))
    saved = store.load(0)
    assert (saved.pilots, saved.spending, saved.notes) == ([], {}, {})


async def test_a_transaction_that_fails_leaves_nothing(store):
    broken = Pilot(1, PLACE, "batch", TERMS, None)
    with pytest.raises(StoreError):
        await store.commit(Changes({"batch": BatchRecord("batch", PLACE, 1, 1.0, TERMS)}, {1: broken}))
    assert store.load(0).batches == {}


def test_a_migration_first_copies_the_database_and_the_older_version_names_that_copy(path, tmp_path):
    Store.open(path).close()
    with closing(sqlite3.connect(path)) as connection:
        [[current]] = connection.execute("SELECT version_num FROM alembic_version")
    newer = shutil.copytree(database.MIGRATIONS, tmp_path / "newer")
    (newer / "versions" / "9999_next.py").write_text(
        f'revision, down_revision = "9999", "{current}"\n'
        'def upgrade(): __import__("alembic").op.drop_table("audit")'
    )
    engine = database.connect(path)
    database.migrate(engine, path, newer)
    engine.dispose()

    copy = path.with_name(f"{path.name}.format-{current}")
    with pytest.raises(StoreError, match="newer pilot-broker") as refusal:
        Store.open(path)
    assert str(copy) in str(refusal.value)
    with closing(Store.open(copy)) as store:
        assert store.transact(lambda connection: connection.execute(tables.audit.select()).all()) == []


def test_a_file_that_is_no_database_gives_a_sentence(path):
    path.write_text("not a database " * 100)
    with pytest.raises(StoreError, match="not a database"):
        Store.open(path)
