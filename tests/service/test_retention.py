import os
import time
from functools import partial

import pytest
from sqlalchemy import event

from broker.daemon import retention
from broker.daemon.retention import prune
from broker.model.pilots import Outcome, Place
from broker.model.records import AuditRecord
from broker.store import history, tables
from tests.daemon import static
from tests.engine.rig import HEAD, Rig, simulated
from tests.waiting import eventually

DAY = 86400
SITE = '[entries.e]\nbudget = { core_hours = 1e6, period = "total" }\n'


@pytest.fixture
def rig(tmp_path, monkeypatch):
    async def at_once(function, *arguments):
        return function(*arguments)

    # Virtual time would not wait for a thread, nor skip months if it had a listing to do every 10 s.
    monkeypatch.setattr("asyncio.to_thread", at_once)
    monkeypatch.setattr("tests.engine.rig.HEAD", HEAD.replace('"10s"', '"6h"\nretention = "10d"'))
    return Rig(tmp_path)


async def run_pilots(rig, count):
    """They end, and no more are asked for."""
    rig.site(slots=0)
    await rig.ask(count, total=count)
    await rig.ask(0)
    rig.site(slots=count)
    await rig.wait(DAY)
    rig.site(slots=0)


def aged(path, rig, days):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch() if path.suffix else path.mkdir()
    os.utime(path, (rig.clock.time() - days * DAY,) * 2)
    return path


@simulated
async def test_an_adopted_pilots_batch_tag_names_no_folder_outside_the_logs(rig, tmp_path):
    await rig.start(SITE)
    kept = aged(tmp_path / "precious", rig, days=0)
    job = rig.world.arrive(Place("one", "e", "default", "c"), str(kept), None)
    await rig.wait(DAY)
    rig.world.end(job, Outcome.COMPLETED)
    await rig.wait(12 * DAY)
    await prune(rig.engine)
    assert (rig.rows(tables.batches), kept.exists()) == ([], True)


@simulated
async def test_old_history_goes_in_small_steps_and_what_is_live_recent_or_spent_stays(rig, monkeypatch):
    monkeypatch.setattr(retention, "ROWS_AT_ONCE", 4)
    await rig.start(SITE + "[entries.waiting]")
    await rig.ask(1, entry="waiting")
    await run_pilots(rig, 10)
    journal, logs = rig.ledger.journal, rig.engine.config.broker.state_dir / "logs"
    journal.changes.audit.append(AuditRecord(rig.clock.time(), "old", "pause", "", {}, True))
    for row in rig.rows():
        journal.event(row, rig.clock.time(), "held")
    await rig.wait(11 * DAY)
    await run_pilots(rig, 2)
    journal.changes.audit.append(AuditRecord(rig.clock.time(), "new", "pause", "", {}, True))
    for batch in rig.rows(tables.batches):
        aged(logs / batch.id, rig, days=12)
    spending, deletions = rig.rows(tables.spending), []

    @event.listens_for(rig.store.engine, "before_cursor_execute")
    def count(_connection, _cursor, statement, *_):
        deletions.append(statement.startswith("DELETE FROM pilots"))

    await prune(rig.engine)
    kept = rig.rows()
    assert [(row.entry, row.outcome) for row in kept] == [("waiting", None), *[("e", "completed")] * 2]
    assert sum(deletions) == 3
    assert {row.id for row in rig.rows(tables.batches)} == {row.batch for row in kept}
    assert {path.name for path in logs.iterdir()} == {row.batch for row in kept}
    assert [row.pilot for row in rig.rows(tables.events)] == [kept[0].id]
    assert [row.who for row in rig.rows(tables.audit)] == ["new"]
    assert rig.rows(tables.spending) == spending != []
    await rig.stop()


@simulated
async def test_old_days_of_spending_are_folded_and_the_total_survives_a_restart(rig):
    await rig.start(SITE)
    for _ in range(3):
        await run_pilots(rig, 1)
    await rig.wait(45 * DAY)
    assert len(rig.rows(tables.spending)) == 3
    await prune(rig.engine)
    await rig.restart()
    assert (rig.rows(), len(rig.rows(tables.spending))) == ([], 1)
    assert rig.ledger.budgets.use("entries/e", 10**6, rig.clock.time()).spent == 6
    await rig.stop()


@simulated
async def test_a_pilot_that_the_export_has_not_delivered_stays_with_its_batch(rig):
    await rig.start(SITE + '[export]\nurl = "http://127.0.0.1:1"')  # The rig runs no export.
    await run_pilots(rig, 4)
    await rig.wait(11 * DAY)
    await prune(rig.engine)
    assert len(rig.rows()) == 4

    sent, cursor = rig.store.transact(partial(history.ended_after, cursor=history.Cursor(), count=3))
    cursor, destination = cursor._replace(refused=(sent[0].id,)), rig.engine.config.export.destination
    rig.store.transact(partial(history.write_cursor, destination=destination, cursor=cursor))
    await prune(rig.engine)
    assert {row.id for row in rig.rows()} == {1, 2, 3, 4} - {sent[1].id, sent[2].id}
    assert len(rig.rows(tables.batches)) == 1
    await rig.stop()


@simulated
async def test_a_short_retention_does_not_reopen_a_rate(rig):
    rig.load("[entries.e]\nlimits.max_per_hour = 3")
    rig.path.write_text(rig.path.read_text().replace('"10d"', '"1s"').replace('"6h"', '"10s"'))
    await rig.start()
    rig.site(slots=3, runtime=600)
    await rig.ask(3)
    await rig.wait(900)
    await prune(rig.engine)
    await rig.restart()
    assert (rig.rows(), rig.reason().code) == ([], "max_per_hour")
    await rig.stop()


@simulated
async def test_stray_files_go_once_they_are_old_and_no_live_pilot_can_need_them(rig):
    await rig.start("[entries.e]")
    await rig.ask(1)
    await rig.wait(20 * DAY)
    state = rig.engine.config.broker.state_dir
    stale = [aged(state / "logs/stray", rig, 11), aged(state / "glideins/unused.sh", rig, 30)]
    fresh = [aged(state / "logs/new", rig, 9), aged(state / "glideins/of-the-idle-pilot.sh", rig, 20)]
    runner = rig.engine.runners["one"]
    runner.cycles = 0
    await prune(rig.engine)
    assert all(path.exists() for path in stale)
    runner.cycles = 1
    await prune(rig.engine)
    assert [path for path in (*stale, *fresh) if path.exists()] == fresh
    await rig.stop()


@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_a_clock_that_is_a_year_ahead_deletes_no_history(rig, restart):
    await rig.start(SITE)
    await run_pilots(rig, 2)
    rig.ledger.journal.changes.audit.append(AuditRecord(rig.clock.time(), "ops", "pause"))
    await prune(rig.engine)
    rig.clock.offset += 365 * DAY
    if restart:
        await rig.restart()
    for seconds in (75, DAY):
        await rig.wait(seconds)
        await prune(rig.engine)
        assert (len(rig.rows()), len(rig.rows(tables.audit))) == (2, 1)
    await rig.stop()


@simulated
async def test_a_client_that_has_long_had_no_request_and_no_pilot_is_forgotten(rig):
    await rig.start('[entries.e]\nexcess_grace = "never"')
    for client, idle in ("gone", 0), ("queued", 1):
        await rig.ask(idle, client=client, expires=rig.clock.time() + 60)
    await rig.wait(11 * DAY)
    await prune(rig.engine)
    await rig.restart()
    assert list(rig.ledger.demand.last_seen("e")) == ["queued"]
    await rig.stop()


def test_the_daemon_prunes_by_itself_and_a_report_says_so(daemons):
    entry = {"backend": "here", "limits": {"max_idle": 2, "max_total": 2, "max_per_hour": 2}}
    daemon = daemons(
        {
            "broker": {"retention": "1s"},
            "backends": {"here": {"type": "local"}},
            "entries": {"e": entry | {"pilot": {"executable": "/bin/true"}}},
            "demand": [static("c", "e", 2)],
        }
    )
    stray = daemon.state_dir / "logs" / "stray"
    stray.mkdir(parents=True)
    os.utime(stray, (time.time() - 60,) * 2)
    daemon.start()
    eventually(lambda: "deleted old history" in daemon.log and not stray.exists())
    eventually(lambda: daemon.rows("select id from pilots") == [])
    assert "Incomplete: broker.retention has deleted" in daemon.command("report", "--within", "1h").stderr
    assert "Incomplete" not in daemon.command("report", "--since", "2999-01-01").stderr
