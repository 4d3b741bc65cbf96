import json
import socket
import subprocess

import pytest

from tests.daemon import COMMAND
from tests.grid import ROOT

SCENARIOS = ROOT / "etc" / "scenarios"
CONFIG = SCENARIOS / "broker.toml"
POOL_CONFIG = SCENARIOS / "pool-broker.toml"
JOBS = 'duration = "3h"\n[[jobs]]\nclient = "astro"\ncount = 40\nspread = 0.5\n'
SHORT = 'duration = "2h"\n[[sites]]\nslots = 10\nruntime = "9h"\n[[demand]]\nclient = "astro"\nidle = 20\n'


def simulate(scenario, *options):
    command = [COMMAND, "simulate", scenario, "--config", CONFIG, *options]  # A later --config wins.
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def results(scenario, *options):
    done = simulate(scenario, "--json", *options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["results"]


def between(result, key, start, end):
    series = result["series"]
    return [value for hour, value in zip(series["hours"], series[key], strict=True) if start < hour < end]


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "short.toml").write_text(SHORT)
    return tmp_path / "short.toml"


def test_depth_fill_starts_more_at_unequal_gateways():
    ours, theirs = results(SCENARIOS / "unequal-gateways.toml", "--versus-selection", "glideinwms")
    assert ours["started"] > 3 * theirs["started"]


def test_a_stuck_gateway_keeps_no_slot_of_the_others_empty():
    [result] = results(SCENARIOS / "stuck-gateway.toml")
    assert min(between(result, "running", 1.5, 4)) > 700


def test_an_outage_shows_and_passes():
    [result] = results(SCENARIOS / "outage.toml")
    assert max(between(result, "running", 3.1, 5)) == 200
    assert max(between(result, "running", 6, 8)) == max(between(result, "running", 10, 12)) == 400


def test_a_late_client_gets_its_weighted_share():
    [result] = results(SCENARIOS / "competing-clients.toml")
    assert result["started_by_client"]["astro"] > 0.4 * result["started"]


def test_two_sets_of_limits_are_compared_and_priced(scenario, tmp_path):
    tight = tmp_path / "<b>.toml"
    tight.write_text(CONFIG.read_text().replace("max_total = 1200", "max_total = 8"))
    wide, narrow = results(scenario, "--versus", tight)
    assert (wide["started"], narrow["started"]) == (40, 8)
    assert 39 < narrow["unmet_pilot_hours"] <= 40
    assert float(narrow["cost"]) == pytest.approx(narrow["core_hours"] * 0.0055, abs=0.005)
    table = simulate(scenario, "--versus", tight, "--html", tmp_path / "page.html").stdout
    assert ["pilots", "started", "40", "8"] in map(str.split, table.splitlines())
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<polyline"), "&lt;b&gt;.toml" in page) == (6, True)


def test_the_seed_decides(scenario):
    assert results(scenario) == results(scenario) != results(scenario, "--seed", "2")


def test_the_example_day_finishes_every_job_that_can_start():
    [result] = results(SCENARIOS / "pool-day.toml", "--config", POOL_CONFIG)
    work, jobs = result["work"], result["jobs"]
    assert (jobs["finished"], jobs["running"], jobs["waiting"], work["payload_jobs"]) == (1006, 0, 20, 1006)
    hours = sum(value for key, value in work.items() if key.endswith("_core_hours"))
    assert hours == pytest.approx(result["core_hours"], abs=0.1)
    assert work["efficiency"] == pytest.approx(work["busy_core_hours"] / hours, abs=0.001)


def test_two_configurations_get_the_same_jobs_and_no_collector_is_contacted(scenario, tmp_path):
    scenario.write_text(JOBS)
    with socket.create_server(("127.0.0.1", 0)) as collector:
        text = POOL_CONFIG.read_text().replace("9618", str(collector.getsockname()[1]))
        (tmp_path / "wide.toml").write_text(text)
        (tmp_path / "narrow.toml").write_text(text.replace("max_total = 20", "max_total = 2"))
        sides = "--config", tmp_path / "wide.toml", "--versus", tmp_path / "narrow.toml"
        wide, narrow = results(scenario, *sides)
        table = simulate(scenario, *sides, "--html", tmp_path / "page.html").stdout
        collector.setblocking(False)
        with pytest.raises(BlockingIOError):
            collector.accept()
    assert wide["work"]["busy_core_hours"] == pytest.approx(narrow["work"]["busy_core_hours"], abs=0.01)
    assert wide["jobs"]["p95_wait_seconds"] < 600 < narrow["jobs"]["p95_wait_seconds"]
    lines = [line.split() for line in table.splitlines()]
    assert ["efficiency", *(f"{each['work']['efficiency']:.1%}" for each in (wide, narrow))] in lines
    assert ["jobs", "finished", "40", "40"] in lines
    assert "Waiting jobs" in (tmp_path / "page.html").read_text()


def test_faulty_jobs_are_named(scenario, tmp_path):
    config = tmp_path / "broker.toml"
    config.write_text(POOL_CONFIG.read_text().replace("pilot.glidein =", 'pilot.executable = "/bin/true" #'))
    scenario.write_text(
        f'negotiation_interval = "0.1s"\n{JOBS}[[jobs]]\nclient = "astra"\nat = "3h"\ncount = 1000000'
    )
    done = simulate(scenario, "--config", config)
    assert done.returncode == 2
    for words in (
        "negotiation_interval: must be at least 1s",
        "jobs: there are more than 1,000,000",
        "jobs[1].client: only pilot.glidein is modelled",
        "jobs[2].at: must be earlier",
        f'jobs[2].client: "astra" has no [[demand]] of type "pool" in {config}; did you mean "astro"?',
    ):
        assert words in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("slots", "slot", 'sites[1].slot: unknown key; did you mean "slots"?'),
        ("slots = 10", 'match = "north/ce9"', '"north/ce9" matches nothing'),
        ('"2h"', "2", "duration"),
        ("[[demand]]", '[[outages]]\nmatch = "*"\nstart = "1h"\nend = "1h"\n[[demand]]', "later than start"),
    ],
)
def test_a_faulty_scenario_is_named(scenario, old, new, words):
    scenario.write_text(SHORT.replace(old, new))
    done = simulate(scenario)
    assert (done.returncode, words in done.stderr, str(scenario) in done.stderr) == (2, True, True)


def test_the_files_recurring_limits_and_downtimes_are_simulated(scenario, tmp_path):
    (tmp_path / "broker.toml").write_text(
        '[broker]\nname = "x"\n[backends.b]\ntype = "local"\n'
        '[entries.e]\nbackend = "b"\npilot.executable = "/bin/true"\n'
        'limits = { max_idle = 2, max_total = 4, every."Mon 01:00-02:00".max_total = 9 }\n'
        '[[downtimes]]\nscope = "entries/e"\nevery = "Sun 23:00-00:30"\n'
    )
    [result] = results(scenario, "--config", tmp_path / "broker.toml")
    phases = (0, 0.5), (0.7, 1), (1.3, 2)
    assert [set(between(result, "running", *each)) for each in phases] == [{0}, {4}, {9}]
