"""`advise` against a running daemon, and the commands that it prints."""

import shlex
import tomllib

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
    assert (lines[0], lines[3]) == ("1. north: raise max_total from 4 to 6", f"   $ {found['command']}")
    assert tomllib.loads(run(daemon, "advise --toml")) == {"entries": {"north": {"limits": {"max_total": 6}}}}
    assert daemon.entry("north")["limits"]["max_total"] == 4
    run(daemon, shlex.join(shlex.split(found["command"])[1:]))
    assert daemon.entry("north")["limits"]["max_total"] == 6
    assert attempt(daemon, "advise --within soon").code == 2
