"""Every statement beyond loading and committing, on both kinds of database."""

from functools import partial

import pytest

from broker.model.pilots import Ending, Outcome, Place
from broker.model.records import AuditRecord, BatchRecord, Event, Pilot, Terms
from broker.model.scopes import Scope
from broker.store import history, queries, samples
from broker.store.changes import Changes
from broker.store.lives import read_lives
from broker.store.retention import Expiry, unknown_batches
from broker.store.samples import SERIES, Sample

PLACE = Place("b", "e", "s", "c")


def some_history():
    failed = Pilot(1, PLACE, "old", Terms(), 1.0, ending=Ending(Outcome.FAILED, ended=5, message="No 50% \0"))
    return Changes(
        {"old": BatchRecord("old", PLACE, 1, 1.0, Terms(), landed=2.0)},
        {1: failed, 2: Pilot(2, PLACE._replace(client="d"), "", Terms(), 9.0, job_id="7.0")},
        events=[Event(1, 3.0, "held", "why")],
        audit=[AuditRecord(4.0, "admin", "pause", "entries/e", {"reason": "\0"}, allowed=False)],
    )


@pytest.fixture
async def filled(store):
    await store.commit(some_history())
    return store


@pytest.mark.parametrize(
    ("wanted", "ids"),
    [
        ({}, [2]),
        ({"live": None, "scopes": [Scope.parse("entries/e/clients/c"), Scope.parse("backends/x")]}, [1]),
        ({"live": None, "scopes": [Scope.parse("entries/e")]}, [2, 1]),
        ({"live": False, "reason": "no 50%", "outcomes": ["failed"]}, [1]),
        ({"job": "7.0", "ids": [2, 2**40]}, [2]),
        ({"live": None, "scopes": []}, []),
    ],
)
async def test_pilots_are_found_by_filter(filled, wanted, ids):
    rows = await filled.read(partial(queries.pilots, wanted=queries.PilotFilter(**wanted), limit=10))
    assert [row["id"] for row in rows] == ids


async def test_events_and_the_audit_are_read_back(filled):
    assert [row["what"] for row in await filled.read(partial(queries.events, pilot=1))] == ["held"]
    refused = partial(queries.audit, limit=5, before=None, who="admin", target="/e", since=0, refused=True)
    assert [row["detail"] for row in await filled.read(refused)] == [{"reason": "\0"}]


@pytest.mark.parametrize(
    ("since", "until", "ids"), [(3, 4, [1]), (6, 9, []), (6, 1e11, [2]), (-1, 10, [1, 2])]
)
@pytest.mark.usefixtures("filled")
async def test_a_period_has_the_pilots_that_were_alive_in_it(location, since, until, ids):
    assert sorted(pilot.id for pilot in history.read_pilots(location, since, until)) == ids


@pytest.mark.parametrize(
    ("entries", "most", "ids", "since"), [(None, 9, [1, 2], 3), (["e"], 0, [2], 5), (["other"], 9, [], 3)]
)
async def test_lives_are_read_from_a_later_time_if_too_many_have_ended(filled, entries, most, ids, since):
    lives, start = await filled.read(partial(read_lives, entries=entries, since=3, most=most))
    assert (sorted(each.id for each in lives), start) == (ids, since)


async def test_old_rows_go_only_once_they_are_exported(filled):
    def prune(connection):
        expiry = Expiry(10**6, 1, ["there"])
        return [list(expiry.delete(connection, t, expiry.find(connection, t, 10))) for t in Expiry.TABLES]

    assert await filled.write(prune) == [[], [], [1]]
    pilots, cursor = await filled.read(partial(history.ended_after, cursor=history.Cursor(), count=10))
    assert [pilot.id for pilot in pilots] == [1]
    await filled.write(partial(history.write_cursor, destination="there", cursor=cursor))
    assert await filled.write(prune) == [[1], ["old"], []]
    assert await filled.read(history.deleted_until) == 5
    assert await filled.read(partial(unknown_batches, ids=["old", ""])) == {"old"}


async def test_samples_keep_the_highest_and_follow_a_new_name(filled):
    for taken in ({"e": Sample(1, 5, 0, 0), "f": Sample(9, 9, 9, 9)}, {"e": Sample(2, 3, 0, 0)}):
        await filled.write(partial(samples.record, now=60, samples=taken, proven=60))
    await filled.commit(Changes(renames={"e": "f"}))
    found = await filled.read(partial(samples.read, entry="f", series=SERIES["hour"], now=60))
    assert found == {60: Sample(2, 5, 0, 0)}
    assert [pilot.place.entry for pilot in filled.load(0).pilots] == ["f"]


async def test_samples_outlive_a_clock_that_leaps_ahead_but_not_their_span(store):
    async def kept(now, proven):
        await store.write(partial(samples.record, now=now, samples={"e": Sample(1, 1, 1, 1)}, proven=proven))
        return 60 in await store.read(partial(samples.read, entry="e", series=SERIES["hour"], now=60))

    year = 365 * 86400
    assert [await kept(60, 60), await kept(year, 90), await kept(year, year)] == [True, True, False]
