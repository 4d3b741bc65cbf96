import sqlite3
import stat
from contextlib import closing

import pytest

from broker.daemon.backup import back_up, restore
from broker.store.database import StoreError
from broker.store.store import Store
from tests.daemon import static

QUEUE = {
    "backends": {"here": {"type": "local", "slots": 0}},
    "defaults": {"backend": "here", "pilot": {"executable": "/bin/true"}},
    "entries": {"e": {"limits": {"max_idle": 2, "max_total": 10}}},
    "demand": [static("c", "e", 5)],
}


def test_a_backup_of_a_running_daemon_restores_its_overrides_and_no_pilot_is_sent_twice(daemons, scratch):
    daemon = daemons(QUEUE).start()
    daemon.api("PATCH", "/entries/e/limits", {"max_idle": 3})
    daemon.reaches("e", idle=3)
    daemon.config_file.write_text(daemon.config_file.read_text() + "[entries.half-written]")
    assert daemon.command("backup", scratch).returncode == 0
    (copy,) = scratch.glob("broker-*.db")
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    daemon.api("PATCH", "/entries/e/limits", {"max_idle": 5})
    daemon.reaches("e", idle=5)

    refused = daemon.command("restore", copy)
    assert (refused.returncode, "already running" in refused.stderr) == (1, True)
    daemon.kill()  # So that its journal is left behind.
    assert daemon.command("restore", copy).returncode == 0
    assert len(daemon.rows("select id from pilots")) == 3
    (replaced,) = daemon.state_dir.glob("broker.db.replaced-*Z")
    with closing(sqlite3.connect(replaced)) as database:
        assert database.execute("select count(*) from pilots").fetchone() == (5,)

    daemon.config["demand"] = [static("c", "e", 9)]
    daemon.start().cycles()
    daemon.reaches("e", idle=5, total=5)
    assert len(daemon.rows("select id from pilots")) == 5
    assert "3" in daemon.entry("e")["decisions"][0]["reason"]["text"]


@pytest.fixture
def state(tmp_path):
    (tmp_path / "state").mkdir()
    Store.open(tmp_path / "state" / "broker.db").close()
    return tmp_path / "state"


def run_sql(statement):
    def spoil(path):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(statement)

    return spoil


SPOILERS = {
    "file is not a database$": lambda path: path.write_text("[broker]\n" * 100),
    "not a database of pilot-broker": lambda path: path.write_bytes(b""),
    "malformed": lambda path: path.write_bytes(path.read_bytes()[:10000]),
    "damaged row, in the table spending": run_sql("insert into spending values (1, '', '', '', 'x', 0, 0)"),
    "damaged row, in the table notes": run_sql("insert into notes values ('token', 'ann', '{}')"),
    "from a newer pilot-broker": run_sql("update alembic_version set version_num = '9999'"),
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_a_bad_backup_is_refused_and_nothing_changes(state, tmp_path, cause):
    copy = back_up(state, tmp_path / "copy.db")
    SPOILERS[cause](copy)
    before = {path: path.read_bytes() for path in state.iterdir()}
    with pytest.raises(StoreError, match=cause):
        restore(state, copy)
    assert {path: path.read_bytes() for path in state.iterdir()} == before


def test_a_backup_replaces_a_corrupt_database_or_fills_a_new_machine(state, tmp_path):
    copy = back_up(state, tmp_path / "copy.db")
    (state / "broker.db").write_text("junk" * 1000)
    assert restore(state, copy).replaced.read_text() == "junk" * 1000
    assert restore(tmp_path / "new", copy).replaced is None
    for folder in (state, tmp_path / "new"):
        with closing(Store.open(folder / "broker.db")) as store:
            assert store.load(0).pilots == []


def test_a_backup_overwrites_nothing_and_needs_a_database(state, tmp_path):
    for state_dir, target, cause in [
        (state, state / "broker.db", "exists: name a new file"),
        (state, tmp_path / "none" / "copy.db", "does not exist"),
        (tmp_path / "none", tmp_path / "copy.db", "has not run"),
    ]:
        with pytest.raises(StoreError, match=cause):
            back_up(state_dir, target)


@pytest.fixture
def revoked_after_backup(daemons, scratch):
    """A stopped daemon, its backup, and two tokens' secrets. `gone` was revoked after the backup."""
    daemon = daemons(QUEUE).start()
    secrets = {
        name: daemon.api("POST", "/tokens", {"name": name, "role": "operator"})["secret"]
        for name in ("kept", "gone")
    }
    copy = back_up(daemon.state_dir, scratch / "copy.db")
    daemon.api("DELETE", "/tokens/gone")
    daemon.stop()
    return daemon, copy, secrets


def working(daemon, secrets):
    def role(secret):
        return daemon.request("GET", "/api/v1/whoami", headers={"Authorization": f"Bearer {secret}"})[1][
            "role"
        ]

    return [name for name, secret in secrets.items() if role(secret)]


def test_a_token_revoked_after_the_backup_stays_revoked_though_the_database_is_gone(revoked_after_backup):
    daemon, copy, secrets = revoked_after_backup
    daemon.delete_database()
    assert "revoked after the backup, and stay so: gone." in daemon.command("restore", copy).stdout
    assert working(daemon.start(), secrets) == ["kept"]


def test_a_revoked_token_does_not_come_back_with_a_copy_made_by_hand(revoked_after_backup):
    daemon, copy, secrets = revoked_after_backup
    copy.replace(daemon.state_dir / "broker.db")
    assert working(daemon.start(), secrets) == ["kept"]


def test_a_restore_keeps_only_tokens_that_are_known_to_hold(revoked_after_backup, scratch):
    daemon, copy, _ = revoked_after_backup
    (daemon.state_dir / "broker.db").write_text("junk" * 1000)
    assert restore(daemon.state_dir, copy)[1:] == (["gone"], [])
    (daemon.state_dir / "tokens.log").unlink()  # The database that is replaced still knows.
    assert restore(daemon.state_dir, copy)[1:] == ([], ["gone"])
    assert restore(scratch / "new machine", copy)[1:] == ([], ["gone", "kept"])
    with closing(Store.open(scratch / "new machine" / "broker.db")) as store:
        assert "token" not in store.load(0).notes
