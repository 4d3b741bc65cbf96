"""One damaged row is named, with a statement that clears it."""

import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest
from structlog.testing import capture_logs

from broker.model.controls import Closure, ClosureKind, Override
from broker.model.health import Health
from broker.model.pilots import Ending, Outcome, Place
from broker.model.records import BatchRecord, Pilot, Spend, SpendKey, Terms
from broker.model.requests import Request
from broker.model.scopes import Scope
from broker.state.journal import Journal
from broker.store import history
from broker.store.database import StoreError
from broker.store.store import Store

PLACE = Place("b", "e", "s", "c")
LIMIT = "kind = 'override' AND key = 'entries/e max_idle'"
PAUSE = "kind = 'closure' AND key = 'entries/e pause'"
REQUEST = "kind = 'request' AND key = 'e/c'"
SPEND = "day = 3 AND entry = 'e' AND sub_entry = 's' AND client = 'c'"


def edit(old, new):
    return f"value = replace(value, '{old}', '{new}')"


# The table, the row, what is done to it, and what the error says of it.
DAMAGE = [
    ("pilots", "id = 1", "state = 'asleep'", "state is 'asleep'"),
    ("pilots", "id = 1", "submitted = 'noon'", "submitted is 'noon'"),
    ("pilots", "id = 1", "listed = 'perhaps'", "listed is 'perhaps'"),
    ("pilots", "id = 1", "billing = '1,5'", "billing is '1,5'"),
    ("pilots", "id = 1", "entry = x'6500'", "entry is b'e"),
    ("pilots", "id = 1", "reason = CAST(x'ff' AS TEXT)", "reason is b'"),
    ("batches", "id = 'it''s'", "price = 'NaN'", "price is 'NaN'"),
    ("batches", "id = 'it''s'", "count = 1.5", "count is 1.5"),
    ("batches", "id = 'it''s'", "result = 'fine'", "result is 'fine'"),
    ("spending", SPEND, "amount = ''", "amount is ''"),
    ("notes", LIMIT, "value = '{\"scope\": '", "Invalid JSON"),
    ("notes", LIMIT, "value = 'null'", "value is wrong"),
    ("notes", LIMIT, edit('"2"', '"two"'), "value.value is wrong"),
    ("notes", LIMIT, edit('"2"', '"NaN"'), "value.value is wrong"),
    ("notes", LIMIT, edit("max_idle", "max_idel"), "no limit max_idel"),
    ("notes", LIMIT, edit("entries/e", "entries/f"), "about max_idle of entries/f"),
    ("notes", PAUSE, edit('"pause"', '"nap"'), "value.kind is wrong"),
    ("notes", PAUSE, edit("entries/e", "e"), "'e' is not a scope"),
    ("notes", REQUEST, edit('"total"', '"totl"'), "value.totl is wrong"),
    ("notes", REQUEST, edit('"e"', '"f"'), "about f/c"),
    ("notes", "kind = 'health' AND key = 'e/s/c'", "value = '[]'", "value is wrong"),
    ("notes", "kind = 'counter' AND key = 'revision'", "value = '\"many\"'", "value is wrong"),
    ("notes", "kind = 'billing' AND key = 'shape'", "value = '\"a lot\"'", "value is wrong"),
    ("notes", "kind = 'listed' AND key = 'b'", "value = '{}'", "value is wrong"),
    ("notes", "kind = 'request_seen' AND key = 'e/c'", "value = '\"today\"'", "value is wrong"),
    ("notes", "kind = 'export' AND key = 'there'", "value = '[1]'", "is wrong"),
]


async def fill(store):
    journal = Journal(store)
    journal.changes.batches["it's"] = BatchRecord("it's", PLACE, 2, 1.0, Terms())
    journal.pilot(Pilot(1, PLACE, "it's", Terms(), 1.0))
    journal.pilot(Pilot(2, PLACE, "it's", Terms(), 1.0, ending=Ending(Outcome.FAILED, ended=5)))
    journal.changes.spending[SpendKey(3, "e", "s", "c")] = Spend()
    journal.note(
        "override", "entries/e max_idle", Override(Scope.parse("entries/e"), "max_idle", Decimal(2), "ann", 1)
    )
    journal.note("closure", "entries/e pause", Closure(Scope.parse("entries/e"), ClosureKind.PAUSE, "ann", 1))
    journal.note("request", "e/c", Request("rest", "c/e", "c", "e", 5, 9))
    journal.note("request_seen", "e/c", 1.5)
    journal.note("health", "e/s/c", Health())
    journal.note("billing", "shape", Decimal(4))
    journal.note("listed", "b", "local")
    journal.note("export", "there", [1, 2, []])
    await journal.flush()


@pytest.fixture
async def filled(path):
    with closing(Store.open(path)) as store:
        await fill(store)
        yield store


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        assert database.execute(statement).rowcount == 1


@pytest.mark.parametrize(("table", "row", "damage", "words"), DAMAGE)
def test_a_damaged_row_is_named_and_the_advice_clears_it(filled, path, table, row, damage, words):
    run_sql(path, f"UPDATE {table} SET {damage} WHERE {row}")
    with pytest.raises(StoreError) as refusal:
        filled.load(0)
    text, _, advice = str(refusal.value).rpartition(": ")
    assert f"in the table {table} where {row}" in text
    assert words in text
    run_sql(path, advice)
    filled.load(0)


async def test_a_damaged_row_is_named_in_either_kind_of_database(store):
    await fill(store)
    store.transact(lambda connection: connection.exec_driver_sql("UPDATE spending SET gpu_hours = 'x'"))
    with pytest.raises(StoreError, match=f"spending where {SPEND}: gpu_hours is 'x'"):
        store.load(0)


def test_a_note_of_an_unknown_kind_is_not_passed_over_in_silence(filled, path):
    run_sql(path, f"UPDATE notes SET kind = 'overide' WHERE {LIMIT}")
    with capture_logs() as lines:
        filled.load(0)
    assert [(line["kind"], line["key"]) for line in lines] == [("overide", "entries/e max_idle")]


@pytest.mark.parametrize(
    ("table", "row", "damage"),
    [("pilots", "id = 2", "outcome = 'odd'"), ("batches", "id = 'it''s'", "price = 'free'")],
)
def test_a_report_names_a_damaged_row_of_the_history(filled, path, table, row, damage):
    run_sql(path, f"UPDATE {table} SET {damage} WHERE {row}")
    with pytest.raises(StoreError, match=f"table {table} where {row}"):
        list(history.read_pilots(path, 0, 10))
