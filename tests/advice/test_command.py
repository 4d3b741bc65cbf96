"""`advise` against a running daemon, and the commands that it prints."""

import tomllib

import pytest

from broker.cli.remote import Api
from tests.daemon import static
from tests.waiting import eventually
from tests.web.operating import attempt, data, run, small

WORK = "age=1 final=1 jobs=1 failed=0 busy=1 lost=0 startup=0 waiting=0 draining=0 cpus=1"


def test_advice_is_printed_with_a_command_that_applies_it(daemons):
    config = small(slots=20, script=f"sleep 1; echo pilot work: {WORK}", demand=[static("astro", "north", 4)])
    config["broker"]["interval"] = "100ms"
    config["entries"]["north"]["limits"]["max_total"] = 4
    daemon = daemons(config).start()
    assert run(daemon, "advise south") == (
        "Too little history to judge south: fewer than 10 pilots started in the last 7d.\n"
    )
    eventually(lambda: len(daemon.rows("SELECT id FROM pilots WHERE work IS NOT NULL")) >= 12)
    [found] = eventually(lambda: data(daemon, "advise")["advice"])

    lines = run(daemon, "advise --within 1h").splitlines()
    assert lines[0] == "1. north: raise max_total from 4 to 6"
    assert lines[3] == f"   $ {found['command']} --config {daemon.config_file}"
    assert tomllib.loads(run(daemon, "advise --toml")) == {"entries": {"north": {"limits": {"max_total": 6}}}}
    assert daemon.entry("north")["limits"]["max_total"] == 4
    token = daemon.state_dir / "admin.token"
    remote = run(None, "advise --url", daemon.url, "--token-file", token).splitlines()[3]
    run(None, remote.removeprefix("   $ pilot-broker "))
    assert daemon.entry("north")["limits"]["max_total"] == 6
    assert attempt(daemon, "advise --within soon").code == 2


@pytest.mark.parametrize(
    ("options", "printed"),
    [
        ("", "$ pilot-broker set a=1 && pilot-broker reload"),
        (
            "--config 'a b' --token-file t",
            "$ pilot-broker set a=1 --config 'a b' && pilot-broker reload --config 'a b' --token-file t",
        ),
        ("--url http://127.0.0.1:9", "In the daemon's configuration, set a = 1 and reload."),
    ],
)
def test_a_setting_of_the_file_is_changed_where_the_advice_came_from(monkeypatch, options, printed):
    found = dict.fromkeys(("entry", "scope", "summary", "evidence", "effect"), "e")
    found |= {"command": "pilot-broker set a=1 && pilot-broker reload", "setting": "a = 1", "change": None}
    monkeypatch.setattr(Api, "get", lambda *_: {"advice": [found], "judged": 1, "note": ""})
    assert run(None, f"advise {options}").splitlines()[3].strip() == printed
