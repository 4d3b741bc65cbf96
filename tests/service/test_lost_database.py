"""The database is deleted, replaced, cut, damaged or locked, or belongs to another host."""

import shutil
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from broker.daemon.state import locked, own_store
from broker.model.pilots import Place
from broker.model.records import Pilot, Spend, SpendKey, Terms
from broker.parts import load_config
from broker.store import database, hosts, tables
from broker.store.changes import Changes
from broker.store.database import StoreError
from broker.store.store import Store
from tests.daemon import static
from tests.waiting import eventually

QUEUE = {
    "backends": {"here": {"type": "local", "slots": 0}},
    "defaults": {"backend": "here", "pilot": {"executable": "/bin/true"}},
    "entries": {"e": {"limits": {"max_idle": 2, "max_total": 10}}},
    "demand": [static("c", "e", 5)],
}
SPENDING = {SpendKey(3, "e", "s", "c"): Spend(core_hours=7)}


@pytest.fixture
def config(daemons):
    return load_config(daemons(QUEUE).config_file)


@pytest.fixture
def path(config):
    return database.locate(config.broker)


def another_database(path):
    Store.open(other := path.parent.parent / "other.db").close()
    return other


def delete_all(path):
    for file in path.parent.glob("broker.db*"):
        file.unlink()


LOSSES = {
    "all files deleted": delete_all,
    "the main file deleted": lambda path: path.unlink(),
    "the log deleted": lambda path: database.files(path)[1].unlink(),
    "the folder deleted": lambda path: shutil.rmtree(path.parent),
    "the folder moved": lambda path: path.parent.rename(path.parent.with_name("moved")),
    "replaced": lambda path: another_database(path).rename(path),
    "overwritten": lambda path: shutil.copyfile(another_database(path), path),
    "cut": lambda path: path.write_bytes(b""),
    "the log cut": lambda path: database.files(path)[1].write_bytes(b""),
    "all files cut": lambda path: [file.write_bytes(b"") for file in database.files(path)],
}
DESTROY_HISTORY = ("overwritten", "cut", "the log cut", "all files cut")


async def fill(config):
    """One part comes from an earlier daemon, and is in the main file."""
    with own_store(config) as store:
        await store.commit(Changes(pilots={1: Pilot(1, Place(*"besc"), "", Terms(), 1.0)}, spending=SPENDING))


@pytest.mark.parametrize("loss", LOSSES)
async def test_no_write_succeeds_once_the_files_are_lost_and_what_was_stored_is_put_back(config, path, loss):
    await fill(config)
    with pytest.raises(StoreError, match=r"while the daemon ran.*put back"), own_store(config) as store:
        store.load(0)
        await store.commit(Changes(notes={("counter", "before"): 1, ("counter", "lifted"): 1}))
        await store.commit(Changes(notes={("counter", "lifted"): None}))
        LOSSES[loss](path)
        with pytest.raises(StoreError, match="while the daemon ran"):
            await store.commit(Changes(notes={("counter", "after"): 2}))

    with own_store(config) as store:
        saved = store.load(0)
        [record] = store.transact(lambda connection: connection.execute(tables.audit.select()).all())
    assert (saved.notes, saved.spending) == ({"counter": {"before": 1}}, SPENDING)
    assert record.action == "rescue database"
    assert (len(saved.pilots), record.detail["history"] == "whole") in (
        [(0, False), (1, False)] if loss in DESTROY_HISTORY else [(1, True)]
    )


@pytest.mark.parametrize("mode", ["PASSIVE", "FULL", "RESTART", "TRUNCATE"])
async def test_an_operators_checkpoint_or_vacuum_is_no_loss(config, path, mode):
    await fill(config)
    with own_store(config) as store:
        store.load(0)
        for number, first in enumerate(["SELECT 1", "VACUUM", "SELECT 1"]):
            await store.commit(Changes(notes={("counter", "large"): "x" * 100_000}))
            await store.commit(Changes(notes={("counter", "large"): None, ("counter", "small"): number}))
            with closing(sqlite3.connect(path)) as other:
                other.executescript(f"{first}; PRAGMA wal_checkpoint({mode})")
            await store.check()
    with own_store(config) as store:
        assert store.load(0).notes == {"counter": {"small": 2}}


async def test_a_daemon_whose_folder_another_has_taken_leaves_its_copy_aside(config, path):
    await fill(config)
    second_daemon = locked(path.parent)
    with pytest.raises(StoreError, match=r"saved as .*rescued.*already running"), own_store(config):
        shutil.rmtree(path.parent)
        second_daemon.__enter__()
    second_daemon.__exit__(None, None, None)
    [rescued] = path.parent.iterdir()
    with closing(Store.open(rescued)) as store:
        saved = store.load(0)
    assert (len(saved.pilots), saved.spending) == (1, SPENDING)


async def test_a_file_that_is_cut_before_it_is_read_is_not_replaced_by_an_empty_database(config, path):
    await fill(config)
    with pytest.raises(StoreError, match="could not be saved"), own_store(config):
        path.write_bytes(b"")
    with pytest.raises(StoreError, match="pilot-broker restore"), own_store(config) as store:
        store.load(0)


def test_a_daemon_whose_database_is_deleted_ends_and_the_next_has_its_pause_and_pilots(daemons):
    daemon = daemons(QUEUE).start()
    daemon.reaches("e", idle=2)
    daemon.api("POST", "/pause?scope=entries/e", {"reason": "for the test"})
    pilots = daemon.rows("select id, batch from pilots")
    daemon.delete_database()
    assert daemon.process.wait(30) == 1
    assert "broker.db was deleted while the daemon ran" in daemon.log

    daemon.start().cycles()
    assert "for the test" in daemon.entry("e")["decisions"][0]["reason"]["text"]
    assert daemon.rows("select id, batch from pilots") == pilots


def test_a_database_that_went_while_no_daemon_ran_is_missed_in_the_log(daemons):
    daemon = daemons(QUEUE).start()
    daemon.stop()
    assert "the database is gone" not in daemon.log
    daemon.delete_database()
    assert "the database is gone" in daemon.start().log


@pytest.mark.parametrize("size", [0, 1, 4096, 20_000])
async def test_a_file_that_was_cut_does_not_start_as_new(config, path, size):
    await fill(config)
    path.write_bytes(left := path.read_bytes()[:size])
    with pytest.raises(StoreError, match="pilot-broker restore"), own_store(config) as store:
        store.load(0)
    assert path.read_bytes() == left


def test_every_command_refuses_an_empty_file_and_leaves_its_log(daemons, scratch):
    daemon = daemons(QUEUE)
    daemon.state_dir.mkdir()
    (daemon.state_dir / "broker.db").touch()
    (log := daemon.state_dir / "broker.db-wal").write_text("all that is left")
    for command in (["run"], ["plan"], ["report"], ["backup", scratch]):
        refusal = daemon.command(*command)
        assert (refusal.returncode, "broker.db is empty" in refusal.stderr) == (1, True), refusal.stderr
    assert log.read_text() == "all that is left"


def test_a_first_start_that_died_half_way_does_not_stop_the_next(config, monkeypatch):
    def die(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("alembic.op.create_index", die)
        with pytest.raises(KeyboardInterrupt), own_store(config):
            pass
    with own_store(config) as store:
        assert store.load(0).pilots == []


async def test_the_log_of_a_deleted_database_does_not_reach_the_new_one(config, path):
    with own_store(config) as store:
        await store.commit(Changes(spending=SPENDING))
        log = database.files(path)[1].read_bytes()
    path.unlink()
    database.files(path)[1].write_bytes(log)
    with own_store(config) as store:
        assert store.load(0).spending == {}


def test_a_damaged_token_gives_a_sentence_at_the_start(daemons, config, path):
    with own_store(config), closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("INSERT INTO notes VALUES ('token', 'ann', '{}')")
    refusal = daemons(QUEUE).command("run")
    assert refusal.returncode == 1
    assert refusal.stderr.startswith(
        "the database has a damaged row, in the table notes where kind = 'token'"
    )


def test_while_the_database_is_locked_reads_work_and_a_change_is_stored_afterwards(daemons):
    daemon = daemons(QUEUE).start()
    daemon.reaches("e", idle=2)
    eventually(lambda: len(daemon.rows("select id from pilots where listed")) == 2)
    with closing(sqlite3.connect(daemon.state_dir / "broker.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        status, answer = daemon.request("POST", "/api/v1/pause?scope=entries/e", {})
        assert (status, "not yet stored" in answer["detail"]) == (503, True)
        eventually(lambda: "locked by another process" in (daemon.status()["database"]["error"] or ""))
        assert len(daemon.api("GET", "/pilots")["pilots"]) == 2
    eventually(lambda: daemon.rows("select key from notes where kind = 'closure'"))
    eventually(lambda: daemon.status()["database"]["ok"])


def start_on(host, file_system, config, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: host)
        patch.setattr(hosts, "file_system", lambda _: file_system)
        with own_store(config):
            pass


@pytest.mark.parametrize(("there", "here"), [("nfs4", "nfs4"), ("xfs", "nfs"), ("fuse.novel", "ext4")])
def test_a_database_on_a_shared_file_system_belongs_to_one_host(config, path, monkeypatch, there, here):
    start_on("first", there, config, monkeypatch)
    start_on("first", there, config, monkeypatch)
    with pytest.raises(StoreError, match="belongs to the host first") as refusal:
        start_on("second", here, config, monkeypatch)
    assert str(refusal.value).endswith(f"delete {path}.host")
    path.with_name("broker.db.host").unlink()
    start_on("second", here, config, monkeypatch)


def test_a_host_with_a_local_disk_may_change_its_name(config, path, monkeypatch):
    start_on("first", "ext4", config, monkeypatch)
    start_on("second", "ext4", config, monkeypatch)
    assert path.with_name("broker.db.host").read_text() == "second ext4\n"


def test_no_command_opens_another_hosts_database(daemons, config, path, scratch, monkeypatch):
    start_on("elsewhere", "lustre", config, monkeypatch)
    daemon = daemons(QUEUE)
    for command in (["plan"], ["report"], ["backup", scratch], ["restore", another_database(path)]):
        refusal = daemon.command(*command)
        assert (refusal.returncode, "Run this on elsewhere" in refusal.stderr) == (1, True), refusal.stderr


def test_the_type_of_a_file_system_is_the_kernels():
    assert hosts.file_system(Path("/proc")) == hosts.file_system(Path("/proc/sys/kernel")) == "proc"


def test_a_standby_tells_of_a_damaged_row_and_a_daemon_ends_with_its_state_directory(daemons, postgres):
    url = postgres.new_database()
    leader = daemons(QUEUE | {"broker": {"database": url}}).start()
    eventually(lambda: not leader.status()["standby"])
    standby = daemons(QUEUE | {"broker": {"database": url}}, name="standby")
    standby.config["broker"]["name"] = leader.name
    standby.start()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("INSERT INTO notes VALUES ('closure', 'entries/e pause', '{}')")
        eventually(lambda: "damaged row" in (standby.status()["database"]["error"] or ""))
        assert standby.log.count("entries/e pause': value.scope is wrong") == 1
        connection.execute("DELETE FROM notes WHERE kind = 'closure'")
    eventually(lambda: standby.status()["database"]["ok"])

    shutil.rmtree(standby.state_dir)  # Its lock goes with it, so a second daemon could start there.
    assert standby.process.wait(30) == 1
    assert "was deleted or replaced while the daemon ran" in standby.log
