"""`status` and `why` for a factory of 800 entries, on the real grid."""

import io
import sys

import pytest

from broker.cli import problems
from tests.daemon import static
from tests.glideinwms.factory import PARKED
from tests.waiting import eventually
from tests.web.operating import data, run

NAMES = [f"SITE_{number:03}_ce" for number in range(800)]


def through(host):
    return {"htcondor": {"grid_resource": f"condor {host} {host}:9619"}}


def factory(scratch):
    entries = {name: through(f"ce{n}.invalid") | {"enabled": n < 500} for n, name in enumerate(NAMES)}
    entries["gateways"] = {"sub_entries": {name: through(f"{name}.invalid") for name in ("a", "b", "c")}}
    for name in NAMES[100:140]:  # Each has a file of its own, so each is a problem of its own.
        entries[name]["credentials"] = {"scitoken_file": str(scratch / f"token{name[5:8]}")}
    return {
        "broker": {"interval": "1s"},
        "backends": {"parked": {"type": "htcondor", "schedd": PARKED}},
        "defaults": {
            "backend": "parked",
            "pilot": {"executable": "/bin/true"},
            "limits": {"max_idle": 20, "max_total": 20},
        },
        "clients": {"bio": {"limits": {"max_total": 0}}},
        "entries": entries,
        "demand": [static("geo", "gateways", 9), static("geo", NAMES[-1], 1)],
    }


def test_each_kind_of_problem_is_in_the_first_25_lines(grid, daemons, scratch):
    daemon = daemons(factory(scratch)).start()
    asked = [{"client": c, "entry": name, "idle": 1} for name in NAMES[:100] for c in ("astro", "bio")]
    daemon.api("PUT", "/requests", {"requests": asked})
    eventually(lambda: len(grid.condor_q(daemon.name, schedd=PARKED)) == 109, timeout=180, pause=2)
    run(daemon, "limits set 'SITE_*' max_total=9 --reason campaign")
    run(daemon, f"downtime {NAMES[400]} --for 1h")
    for which, reason in {
        'GlideinClient == "astro" && ClusterId % 2 == 0': "ce1.example.org: job 12.0 is over quota",
        'GlideinClient == "astro" && ClusterId % 2 == 1': "gate.example.com: job 9.1 is over quota",
        'GlideinSubEntry == "b"': "bad host certificate",
    }.items():
        constraint = f'GlideinFactory == "{daemon.name}" && {which}'
        grid.run("condor_hold", "-name", PARKED, "-constraint", constraint, "-reason", reason)
    eventually(lambda: daemon.status()["summary"]["held"] == 103, pause=1)

    lines = run(daemon, "status").splitlines()
    assert lines[0].endswith("801 entries, 102 with requests, 1 in downtime, 300 disabled")
    for words in (
        ("100 entries", "100 held", "is over quota"),
        ("entries/gateways/sub_entries/b", "b.invalid", "backed off", "bad host certificate"),
        ("token100 does not exist",),
        ("clients/bio", "100 more wanted", "max_total"),
        (f"{NAMES[-1]} is disabled",),
        ("more (", "--problems"),
    ):
        assert sum(all(word in line for word in words) for line in lines[:25]) == 1, (words, lines[:25])
    assert len(lines) < 70 and any(NAMES[400] in line and "in downtime" in line for line in lines)
    assert [line.split(":")[0] for line in lines if "campaign" in line] == ["800 entries"]

    found = data(daemon, "status --problems")
    assert len(run(daemon, "status --problems").splitlines()) == len(found["problems"]) == 44
    assert list(found) == ["problems"]
    own = run(daemon, "status clients/bio")
    assert "0 held; 100 idle requested" in own and "astro" not in own and "quota" not in own
    assert NAMES[600] not in run(daemon, "status '*'") and NAMES[600] in run(daemon, "status", NAMES[600])
    explained = data(daemon, "why clients/astro")["entries"]
    assert list(explained) == NAMES[:100] and "bio" not in str(explained)


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_on_a_terminal_wrapped_lines_count_too(monkeypatch, columns):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def problem(level, code):
        text = f"{code}: {'a long story, ' * 60}the cause"
        return {"level": level, "code": code, "text": text, "where": "x"} | dict.fromkeys(
            ("entries", "hosts", "clients"), ()
        )

    found = [problem("error", "backoff")] * 30 + [problem("warning", "held"), problem("unmet", "max_idle")]
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    problems.print_worst({"problems": found, "clients": {}}, 21)
    lines = screen.getvalue().splitlines()
    assert len(lines) <= 21 and max(map(len, lines)) <= columns
    said = " ".join(screen.getvalue().split())
    assert "held:" in said and "max_idle:" in said and said.count("the cause") >= 3
