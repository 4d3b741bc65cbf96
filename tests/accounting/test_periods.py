"""Hours belong to the period in which they ran, and periods add up."""

import csv
import io
import random
import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from broker.model.pilots import Outcome
from broker.model.work import Work
from tests.accounting.reporting import (
    MARCH,
    PRICES,
    SAMPLES,
    TERMS,
    columns,
    pilot,
    record,
    report,
    report_json,
)
from tests.waiting import eventually

NOVEMBER_30 = datetime(2025, 11, 30, 23, tzinfo=UTC).timestamp()
COUNTS = ("jobs", "failed", "timed_out", "unpriced", "unmeasured_pilots")
COUNTS += ("payload_jobs", "payload_failed", "empty_pilots")
EXACT = (*COUNTS, "elapsed_seconds", "cpu_seconds", "total_cpu_seconds", "cost_reserved", "cost_used")
HOURS = [f"{use}_core_hours" for use in ("busy", "startup", "waiting", "draining", "failed", "unmeasured")]


def started_at(start, number=1, outcome=Outcome.COMPLETED, **more):
    return pilot(number, outcome, day=(start - 60 - MARCH) / 86400, **more)


def sacct(tmp_path, *lines):
    (tmp_path / "jobs.txt").write_text("\n".join(lines))
    return "--sacct", tmp_path / "jobs.txt"


async def test_eight_cores_from_an_hour_before_a_months_end_give_8_and_16_core_hours(store, prices, tmp_path):
    terms = TERMS._replace(cpus=8, walltime=14400.0, billing=Decimal(8), price=Decimal(1))
    long = started_at(NOVEMBER_30, outcome=Outcome.FAILED, ran=10800, terms=terms)
    long.work = Work(10800, True, 6, 0, 6 * 10800, 0, 0, 2 * 10800, 0, 8)
    await record(store, [long])
    prices.write_text(PRICES.replace("0.02", "1"))
    file = sacct(
        tmp_path,
        "JobID|Cluster|State|Submit|Start|Elapsed|Timelimit|NCPUS",
        "1|hpc|FAILED|2025-11-30T22:59:00|2025-11-30T23:00:00|03:00:00|04:00:00|8",
    )
    names = ["core_hours", "cost_used", "jobs", "cost_reserved", "mean_wait", "failed", "time_limit_used"]
    november, december = (8, 8, 1, 32, "PT1M", 0, None), (16, 16, 0, 0, None, 1, 0.75)
    for source in (("--config", prices), ("--config", prices, *file)):
        months = report_json(*source, "--by", "month")
        assert columns(months, "month", *names) == [("2025-11", *november), ("2025-12", *december)]
        assert columns(report_json(*source, "--until", "2025-11-30"), *names) == [november]
        later = report_json(*source, "--since", "2025-12-01")
        assert columns(later, *names) == [december]
        assert (later["since"], later["until"]) == ("2025-12-01T00:00:00", None)
        assert "submitted before the period" in later["notes"][-1]
        assert columns(report_json(*source, "--failures", "--by", "month"), "month") == [("2025-12",)]

    by_month = ("--config", prices, "--by", "month")
    rows = csv.DictReader(io.StringIO(report(*by_month, "--csv").stdout))
    work = [(row["payload_jobs"], row["busy_core_hours"], row["efficiency"]) for row in rows]
    assert work == [("2", "6.0", "0.75"), ("4", "12.0", "0.75")]
    assert ["2025-12", "4", "0", "0", "75%", "12.00"] in [
        line.split()[:6] for line in report(*by_month).stdout.splitlines()
    ]
    report(*by_month, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(mark in page for mark in ("2025-12-01: 16 used", "<td>12.00</td>", "≤8 cpus, &lt;6h: 1<"))


async def test_months_days_and_adjacent_periods_add_up_to_the_total(store, prices, monkeypatch):
    rng, pilots, now = random.Random(1), [], MARCH + 70 * 86400
    monkeypatch.setattr(time, "time", lambda: now)
    for number in range(1, 300):
        ran = rng.choice([None, 0, rng.uniform(1, 9), rng.uniform(0, 9 * 86400), 86400 - 60])
        terms = TERMS._replace(price=rng.choice([None, *[TERMS.price] * 5]))
        day = rng.choice([rng.randrange(60), rng.uniform(0, 60)])
        made = pilot(number, rng.choice([None, *Outcome]), ran=ran, day=day, terms=terms)
        made.submitted += rng.choice([0, 0, 90, -3 * 86400])  # A site's clock lags, or its queue is long.
        if rng.random() < 0.6:
            age, jobs = ran or 50, rng.randrange(9)
            made.work = Work(age, rng.random() < 0.7, jobs, jobs // 3, age, *[age / 2] * 4, 4, age / 3)
        pilots.append(made)
    await record(store, pilots)

    total = report_json("--config", prices)
    assert total["jobs"] == len(pilots)
    spans = ["--until 2026-03-09", "--since 2026-03-10 --until 2026-04-15", "--since 2026-04-16"]
    for parts in (
        report_json("--config", prices, "--by", "month")["groups"],
        report_json("--config", prices, "--by", "day,node")["groups"],
        [report_json("--config", prices, *span.split()) for span in spans],
    ):
        for name in EXACT:
            assert sum(Decimal(str(part[name] or 0)) for part in parts) == Decimal(str(total[name])), name
        for name in ("core_hours", *HOURS):  # Each is rounded to three places.
            assert sum(part[name] or 0 for part in parts) == pytest.approx(total[name], abs=len(parts) / 1000)


async def test_the_last_day_has_its_share_of_long_pilots_at_each_site(store, prices):
    now = time.time()
    live = started_at(now - 3 * 86400, 1, None)
    ended, old = (started_at(now - 2 * 86400, n, ran=hours * 3600) for n, hours in ((2, 30), (3, 23)))
    waiting = started_at(now - 600, 4, None, ran=None)
    for each, entry in ((ended, "south"), (waiting, "gone")):
        each.place = each.place._replace(entry=entry)
    await record(store, [live, ended, old, waiting])
    prices.write_text(f"""{PRICES}
        [backends.here]
        type = "local"
        [defaults]
        backend = "here"
        limits = {{ max_idle = 1, max_total = 1 }}
        pilot.executable = "/bin/true"
        [entries]
        north.attributes = {{ GLIDEIN_SITE = "Oslo", GLIDEIN_ResourceName = "UiO" }}
        south.attributes = {{ GLIDEIN_ResourceName = "Bern" }}""")
    found = report_json("--config", prices, "--within", "24h", "--by", "site")
    assert columns(found, "site", "jobs", "core_hours", "payload_jobs") == [
        ("Bern", 0, pytest.approx(4 * 6, abs=0.1), None),
        ("Oslo", 0, pytest.approx(4 * 24, abs=0.1), None),
        ("gone", 1, 0, 0),
    ]
    assert report_json("--config", prices, "--within", "999999w")["jobs"] == 4


@pytest.mark.parametrize(
    ("cells", "hours"),
    [
        pytest.param("T20:00|T23:00|01T00:00|01:00:00", [1], id="until midnight"),
        pytest.param("T20:00|T22:00|01T06:00|04:00:00", [1, 3], id="suspended"),
        pytest.param("T20:00|T23:00|01T03:00|05:00:00", [1, 4], id="the clocks go back"),
        pytest.param("T20:00|T23:00|01T05:00|05:00:00", [1, 4], id="the clocks go forward"),
        pytest.param("T20:00|T23:00|Unknown|03:00:00", [1, 2], id="running"),
        pytest.param("T20:00||01T02:00|03:00:00", [1, 2], id="no start"),
        pytest.param("T23:00|||03:00:00", [1, 2], id="only its submission"),
        pytest.param("|T23:00||03:00:00", [1, 2], id="no submission"),
        pytest.param("T20:00|Unknown|Unknown|00:00:00", [0], id="waiting"),
    ],
)
def test_a_sacct_job_is_placed_by_the_times_that_it_has(cells, hours, tmp_path):
    row = "|".join(
        f"2025-10-31{cell}" if cell[:1] == "T" else cell.replace("01T", "2025-11-01T")
        for cell in cells.split("|")
    )
    found = report_json(
        *sacct(tmp_path, "JobID|NCPUS|Submit|Start|End|Elapsed", f"1|1|{row}"), "--by", "month"
    )
    assert columns(found, "month", "core_hours") == list(zip(("2025-10", "2025-11"), hours, strict=False))


@pytest.fixture
def zurich():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("names", "cells", "hours"),
    [
        ("Start|End|Elapsed", "2025-03-30T00:00:00|2025-04-01T01:00:00|2-00:00:00", [47, 1]),
        ("Start|End|Elapsed", "2025-10-26T00:00:00|2025-11-01T01:00:00|6-02:00:00", [145, 1]),
        ("Start|Elapsed", "2025-03-30T00:00:00|2-00:00:00", [47, 1]),
        ("End|Elapsed", "2025-10-27T00:00:00|26-02:00:00", [1, 625]),
        ("Start|End|CPUTime", "2025-06-29T01:00:00|Unknown|2-00:00:00", [47, 1]),
    ],
)
def test_local_times_give_each_month_its_exact_hours(names, cells, hours, zurich, tmp_path):
    found = report_json(*sacct(tmp_path, f"JobID|NCPUS|{names}", f"1|1|{cells}"), "--by", "month")
    assert [group["core_hours"] for group in found["groups"]] == hours


@pytest.mark.parametrize(
    ("cells", "minutes"),
    [
        ("2025-03-30T01:50:00|2025-03-30T03:10:00", 20),
        ("2025-10-26T01:50:00|2025-10-26T03:10:00", 140),
        ("1743290000|1743311600", 360),
        ("0001-01-01T00:00:00|0001-01-01T02:00:00", 120),
    ],
)
def test_a_wait_is_the_time_that_passed_when_the_clocks_change(cells, minutes, zurich, tmp_path):
    found = report_json(*sacct(tmp_path, "JobID|Submit|Start", f"1|{cells}"))
    assert found["mean_wait_seconds"] == 60 * minutes


def test_the_last_day_is_24_hours_long_when_the_clocks_change(zurich, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", datetime(2025, 10, 26, 12).timestamp)
    file = sacct(tmp_path, "JobID|NCPUS|Start|End|Elapsed", "1|1|2025-10-24T12:00:00|Unknown|2-01:00:00")
    assert report_json(*file, "--within", "24h")["core_hours"] == 24


def test_each_run_of_a_requeued_job_counts_when_it_ran_and_is_sized_whole(tmp_path):
    file = sacct(
        tmp_path,
        "JobID|State|Submit|Start|Elapsed|NCPUS",
        "1|REQUEUED|2025-11-30T20:00:00|2025-11-30T20:00:00|02:00:00|1",
        "1|COMPLETED|2025-11-30T22:00:00|2025-11-30T23:00:00|05:00:00|1",
        "2|COMPLETED|||01:00:00|1",
    )
    assert columns(report_json(*file, "--by", "month"), "month", "core_hours") == [
        (None, 1),
        ("2025-11", 3),
        ("2025-12", 4),
    ]
    sized = report_json(*file, "--right-size", "--since", "2025-12-01")
    assert columns(sized, "completed", "walltime") == [(1, "PT5H")]
    assert "The period leaves out 1 of the jobs: their times are unknown." in sized["notes"]


def test_a_sacct_files_site_is_its_cluster():
    found = report_json("--sacct", SAMPLES / "jobs.txt", "--by", "site")
    assert columns(found, "site", "jobs") == [("hpc", 4), ("viz", 1)]


def test_a_real_job_is_divided_at_the_midnight_of_sacct(grid, broker_name, tmp_path):
    command = ("sbatch", "--parsable", "--wait", "-c8", "--mem=100M", "-o/dev/null", "--wrap=sleep 3")
    job = grid.run(*command, f"--job-name={broker_name}", user="pilot").strip()

    def accounted(setting, fields):
        text = grid.run("env", setting, "sacct", "-XP", f"--jobs={job}", f"--format=JobID,State,{fields}")
        return text.splitlines() if "COMPLETED" in text else None

    *_, start, elapsed = eventually(lambda: accounted("SLURM_TIME_FORMAT=%s", "Start,ElapsedRaw"))[1].split(
        "|"
    )
    # A time zone in which the job starts a second before midnight.
    zone = time.strftime("TZ=AAA%H:%M:%S", time.gmtime(int(start) + 1))
    lines = accounted(zone, "Submit,Start,End,Elapsed,AllocCPUS")
    found = report_json(*sacct(tmp_path, *lines), "--by", "day")
    assert columns(found, "cpu_seconds") == [(8,), (8 * (int(elapsed) - 1),)]
