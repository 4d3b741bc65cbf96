"""Finding pilots, their output and removal, and probes."""

import base64
import gzip
import json
import os
import subprocess

from tests.daemon import COMMAND
from tests.waiting import eventually
from tests.web.operating import MARKUP, MARKUP_AS_TEXT, attempt, data, run, small

BRISK = {"interval": "300ms"}


def test_pilots_are_filtered_and_paged_and_only_those_chosen_are_removed(daemons):
    daemon = daemons(small(("north", 4), slots=1, broker=BRISK)).start()
    daemon.reaches("north", idle=4, running=1)
    run(daemon, "pause north")
    run(daemon, "request set bio north2 --idle 2")
    daemon.reaches("north2", idle=2)

    def ids(filters):
        return [each["id"] for each in data(daemon, f"pilots {filters}")["pilots"]]

    first = data(daemon, "pilots --limit 4")
    assert ids("--limit 4") + ids(f"--before {first['next']}") == ids("") == [7, 6, 5, 4, 3, 2, 1]
    assert data(daemon, "pilots --limit 7")["next"] is None
    assert ids("--client bio") == ids("north2") == ids("--where GLIDEIN_Site=Bergen") == [7, 6]
    assert ids("groups/shared") == ids("entries/north/sub_entries/a") != ids("north")
    assert ids("--older-than 1h") == []
    [running] = data(daemon, "pilots --state running")["pilots"]
    assert ids(f"--job {running['job_id']}") == [running["id"]]

    assert "would remove 4 of 5" in run(daemon, "remove north --dry-run")
    daemon.cycles()
    assert len(ids("")) == 7
    run(daemon, "remove north --reason tidy")
    daemon.reaches("north", running=1, total=1)
    run(daemon, "remove --running --id", running["id"])
    daemon.reaches("north", total=0)
    assert len(ids("--outcome removed")) == 5 and len(ids("--ended --matching TIDY")) == 4
    [pilot] = data(daemon, "pilots --history --id", running["id"])["pilots"]
    assert [step["what"] for step in pilot["history"]] == ["submitted", "started", "removal asked", "removed"]
    assert "removed by admin" in run(daemon, "pilots --history --id", running["id"])
    assert data(daemon, "audit entries/north --limit 2")["records"][1]["detail"]["pilots"] == 4


def test_an_ended_pilot_is_no_longer_running(daemons):
    daemon = daemons(small(("north", 1), slots=1, broker=BRISK)).start()
    daemon.reaches("north", idle=1, running=1)
    run(daemon, "pause north")
    run(daemon, "remove --running --id 1")
    daemon.reaches("north", total=1)

    [pilot] = data(daemon, "pilots --history --ended")["pilots"]
    assert (pilot["state"], pilot["native_state"], pilot["since"]) == ("ended", "", pilot["ended"])
    assert [each["id"] for each in data(daemon, "pilots --state ended")["pilots"]] == [1]
    assert 1 not in [each["id"] for each in data(daemon, "pilots --all --state running")["pilots"]]


def test_a_probe_follows_one_pilot_at_each_sub_entry_of_a_closed_entry_and_keeps_the_logs(daemons, scratch):
    packed = base64.b64encode(gzip.compress(b"the startd's own log\n")).decode()
    (scratch / "out").write_text(f"{MARKUP}\n")
    (scratch / "err").write_text(f"begin-base64 644 -\n{packed}\n====\n")
    config = small(slots=2, script=f"cat {scratch}/out; cat {scratch}/err >&2", broker=BRISK)
    north = config["entries"]["north"]
    north["enabled"] = False
    north["sub_entries"]["b"] = {"pilot": {"arguments": ["-c", "echo no CVMFS >&2; exit 3"]}}
    north["sub_entries"]["c"] = {"limits": {"max_total": 0}}
    daemon = daemons(config).start()
    run(daemon, "pause north")

    done = attempt(daemon, "probe north --client astro --json")
    a, b, c = json.loads(done.out)["sub_entries"].values()
    assert (done.code, a["verdict"], b["verdict"], c["verdict"]) == (1, "passed", "failed", "not sent")
    assert "exit status 3" in b["text"] and "no CVMFS" in b["text"] and "max_total" in c["text"]
    assert f"a: pilot {a['pilot']['id']} completed" in done.err
    assert "with exit status 3, with the message: no CVMFS" in run(daemon, "why north")
    for name in ("id", "job_id"):
        shown = run(daemon, "logs", a["pilot"][name])
        assert MARKUP_AS_TEXT in shown and "the startd's own log" in shown and "\x1b" not in shown
    assert "passed" in run(daemon, "probe north2 --client astro")


def test_a_probe_that_never_starts_is_unfinished_and_why_shows_the_stall(daemons):
    config = small()
    config["defaults"]["stall_after"] = "100ms"
    daemon = daemons(config).start()
    done = attempt(daemon, "probe north2 --client astro --timeout 1ms")
    assert done.code == 1 and "unfinished" in done.out and "remove --running --id 1" in done.out
    eventually(lambda: "none has started there lately" in run(daemon, "why north2"))

    asked = {
        "_PILOT_BROKER_COMPLETE": "complete_bash",
        "COMP_WORDS": "pilot-broker why no",
        "COMP_CWORD": "2",
    }
    environment = os.environ | asked | {"PILOT_BROKER_CONFIG": str(daemon.config_file)}
    assert subprocess.check_output([COMMAND], env=environment, text=True).split() == ["north", "north2"]
