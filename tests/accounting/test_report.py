import csv
import io
import json
import re
import subprocess
from decimal import Decimal

import pytest

from broker.model.pilots import Outcome
from broker.model.records import Terms
from tests.accounting.reporting import SAMPLES, TERMS, columns, pilot, record, report, report_json
from tests.daemon import COMMAND

JOBS = SAMPLES / "jobs.txt"


def test_jobs_are_priced_by_their_limit_and_by_their_time_run(prices):
    found = report_json("--sacct", JOBS, "--config", prices, "--by", "account,entry")
    assert columns(found, "account", "entry", "jobs", "cost_reserved", "cost_used", "unpriced") == [
        ("astro", "long", 1, 4.752, 2.376, 0),
        ("astro", "short", 2, 0.094, 0.033, 0),
        ("geo", "gpu", 1, None, None, 1),
        ("geo", "short", 1, 0.033, 0.033, 0),
    ]
    assert (found["cost_reserved"], found["cost_used"], found["currency"]) == (4.879, 2.442, "CHF")
    assert found["pricing_faults"] == [{"step": "no price", "cluster": "viz", "jobs": 1}]
    assert (found["elapsed"], found["elapsed_seconds"], found["cpu_seconds"]) == ("PT14H55M", 53700, 1413600)
    assert (found["mean_wait"], found["failed"], found["timed_out"]) == ("PT4M", 1, 1)
    assert found["time_limit_used"] == (0.5 + 0.5 + 1 + 0.25) / 4


def test_the_table_never_shows_an_unpriced_cluster_as_free(prices):
    result = report("--sacct", JOBS, "--config", prices)
    assert re.search(r"gpu +1 +1.0 +unpriced +unpriced", result.stdout)
    assert re.search(r"total .* 4.879 CHF \+ unpriced", result.stdout)
    assert "no price for 1 of the jobs on viz" in result.stderr


def test_a_sum_that_leaves_jobs_out_says_so(tmp_path):
    (tmp_path / "jobs.txt").write_text("JobID|Elapsed|NCPUS\n1|01:00:00|2\n2|01:00:00|\n")
    found = report_json("--sacct", tmp_path / "jobs.txt")
    assert found["core_hours"] == 2
    assert "Core hours leave out 1 of the jobs: cpus or time run unknown." in found["notes"]


def test_a_failed_job_is_told_by_its_state_and_exit_code():
    found = report_json("--sacct", JOBS, "--failures")
    assert columns(found, "entry", "client", "message", "node") == [
        ("short", "ada", "FAILED, exit code 1:0", "n2")
    ]


def test_a_job_is_counted_on_the_day_of_its_submission():
    found = report_json("--sacct", JOBS, "--by", "day", "--since", "2026-03-01", "--until", "2026-03-02")
    assert columns(found, "day", "jobs") == [("2026-03-01", 2), ("2026-03-02", 1)]


def test_standard_input_is_read_with_no_configuration_and_missing_columns_are_null():
    done = subprocess.run(
        [COMMAND, "report", "--sacct", "-", "--json"], input=b"JobID|User\r\n1|ada\r\n", capture_output=True
    )
    found = json.loads(done.stdout)
    assert [found[key] for key in ("jobs", "elapsed_seconds", "cpu_seconds", "failed")] == [
        1,
        None,
        None,
        None,
    ]
    assert re.search(rb"has no .*Elapsed", done.stderr)


def test_users_text_stays_text_in_every_format(tmp_path):
    path, page = tmp_path / "jobs.txt", tmp_path / "page.html"
    path.write_text("JobID|Partition|Elapsed\n1|=cmd()\x1b[2J<script>[red]|00:01:00\n")
    (row,) = csv.DictReader(io.StringIO(report("--sacct", path, "--csv").stdout))
    assert (row["entry"], row["elapsed"], row["elapsed_seconds"]) == (
        "'=cmd() [2J<script>[red]",
        "PT1M",
        "60",
    )
    assert r"=cmd()\x1b[2J<script>[red]" in report("--sacct", path).stdout
    report("--sacct", path, "--html", page)
    assert "&lt;script&gt;" in page.read_text() and "<script" not in page.read_text()


def test_the_page_has_four_plots_and_fetches_nothing(prices, tmp_path):
    report("--sacct", JOBS, "--config", prices, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 4
    for mark in ("≤32 cpus, &lt;1d: 1", "&lt;60%: 2 jobs", "&lt;5m: 2 jobs", "2026-03-01: 4.818 reserved"):
        assert f"<title>{mark}</title>" in page
    assert not re.search(r"src=|href=|url\(|@import", page)


def test_right_sizing_covers_the_share_and_counts_jobs_that_hit_a_limit_apart(prices, tmp_path):
    lines = ["JobID|State|Elapsed|Timelimit|NCPUS|ReqMem|MaxRSS"]
    lines += [f"{n}.batch|COMPLETED|00:00:01||2||{n * 128}M" for n in range(1, 11)]
    lines += [f"{n}|COMPLETED|00:{n * 3 - 1:02}:01|01:00:00|2|4G|" for n in range(1, 11)]
    lines += ["11|TIMEOUT|01:00:09|01:00:00|2|4G|", "12|OUT_OF_MEMORY|00:59:00|01:00:00|2|4G|"]
    (tmp_path / "jobs.txt").write_text("\n".join(lines))
    arguments = ("--sacct", tmp_path / "jobs.txt", "--config", prices, "--cluster", "hpc", "--right-size")
    found = report_json(*arguments, "--share", "80%")
    assert columns(found, "walltime", "memory_mb", "completed", "covered") == [("PT24M", 1024, 10, 8)]
    assert columns(found, "timed_out", "out_of_memory") == [(1, 1)]
    # Eight jobs of 2 cpus and 4 GB for an hour become eight of 1 GB for 0.4 hours.
    assert columns(found, "core_hours_saved", "gb_hours_saved", "cost_saved") == [(9.6, 28.8, 0.192)]
    assert re.search(r"10 +30m +1280MB", report(*arguments).stdout)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--sacct", SAMPLES / "fixed.txt", "--by", "account"], 1, "needs the column Account"),
        (["--sacct", SAMPLES / "fixed.txt", "--since", "2026-03-01"], 1, "needs the column Submit"),
        (["--sacct", JOBS, "--by", "moon"], 2, "use client, entry, site, node"),
        (["--sacct", JOBS, "--right-size", "--share", "0.95"], 2, "such as 95"),
        (["--sacct", JOBS, "--delimiter", ""], 2, "--delimiter is empty"),
        (["--sacct", JOBS, "--json", "--csv"], 2, "Choose one"),
        (["--sacct", JOBS, "--html", JOBS], 2, "would overwrite"),
        (["--since", "2026-03-02", "--until", "2026-03-01"], 2, "is after"),
        (["--within", "24"], 2, "has no unit"),
        (["--within", "0h"], 2, "longer than zero"),
        (["--within", "1d", "--since", "2026-03-01"], 2, "Choose --within"),
        (["--sacct", SAMPLES / "fixed.txt", "--by", "site"], 1, "needs the column Cluster"),
        (["--right-size"], 2, "need --sacct"),
        ([], 1, "There is no history"),
    ],
)
def test_a_question_that_has_no_answer_gets_a_sentence(arguments, status, cause, prices):
    result = report(*arguments, "--config", prices)
    assert (result.exit_code, result.stdout) == (status, "")
    assert cause in result.stderr


async def test_the_history_keeps_the_price_that_each_pilot_was_sent_with(store, prices):
    dearer, allocated = pilot(2, day=1, terms=TERMS._replace(price=Decimal(1))), pilot(3, day=2)
    allocated.billing = Decimal(10)
    await record(store, [pilot(1), dearer, allocated])
    prices.write_text(prices.read_text().replace("0.0055", "99"))
    assert columns(report_json("--config", prices, "--by", "day"), "day", "cost_reserved", "cost_used") == [
        ("2026-03-01", 0.028, 0.014),
        ("2026-03-02", 5, 2.5),
        ("2026-03-03", 0.055, 0.028),
    ]
    assert (
        report_json("--config", prices, "--since", "2026-03-02", "--until", "2026-03-02")["cost_used"] == 2.5
    )


async def test_a_pilot_that_cannot_be_priced_is_kept_with_the_step_that_failed(store, prices):
    adopted = pilot(1, client="adopted", terms=Terms())
    adopted.batch = ""
    others = [pilot(2, Outcome.UNKNOWN, client="lost"), pilot(3, None, ran=None, client="waiting")]
    await record(store, [adopted, *others])
    found = report_json("--config", prices, "--by", "client")
    assert columns(found, "client", "elapsed_seconds", "cost_reserved", "cost_used") == [
        ("adopted", 1800, None, None),
        ("lost", None, 0.028, None),
        ("waiting", 0, 0.028, 0),
    ]
    steps = [fault["step"] for fault in found["pricing_faults"]]
    assert steps == ["no billing", "no price", "no time limit", "no time run"]


async def test_two_currencies_are_never_added(store, prices):
    await record(store, [pilot(1), pilot(2, terms=TERMS._replace(currency="EUR"))])
    found = report_json("--config", prices)
    assert columns(found, "currency", "cost_reserved") == [("CHF", 0.028), ("EUR", 0.028)]
    assert (found["jobs"], found["cost_reserved"]) == (2, None)


async def test_failures_are_grouped_by_cause_with_the_commonest_first(store, prices):
    full = [pilot(number, Outcome.FAILED, message="disk full") for number in (1, 2)]
    await record(
        store, [*full, pilot(3, Outcome.FAILED, exit_code=12), pilot(4, Outcome.TIMED_OUT), pilot(5)]
    )
    found = report_json("--config", prices, "--failures")
    assert columns(found, "entry", "client", "message", "node", "failed") == [
        ("north", "astro", "disk full", "n1", 2),
        ("north", "astro", "exit code 12", "n1", 1),
    ]


async def test_one_cause_is_one_row_whatever_its_nodes_and_numbers(store, prices):
    nodes = ["wa.site", "wa.site", "wb.site", "wc.site"]
    pilots = [pilot(n, Outcome.FAILED, message=f"{n}0 MB free on {nodes[n][:2]}") for n in range(4)]
    for each, node in zip(pilots, nodes, strict=True):
        each.node = node
    await record(store, [*pilots, *(pilot(n, Outcome.FAILED, exit_code=n) for n in (11, 12))])
    table = report("--config", prices, "--failures").stdout
    assert re.search(r"\* MB free on \* +wa.site \(2\), wb.site \(1\) and 1 more +4\n", table)
    assert columns(
        report_json("--config", prices, "--failures", "--by", "node"), "node", "message", "failed"
    ) == [
        ("wa.site", "* MB free on *", 2),
        ("n1", "exit code 11", 1),
        ("n1", "exit code 12", 1),
        ("wb.site", "* MB free on *", 1),
        ("wc.site", "* MB free on *", 1),
    ]


def test_a_damaged_database_gets_a_sentence_and_is_left_alone(prices, tmp_path):
    (tmp_path / "broker.db").write_text("not a database, but long enough to be read as one")
    result = report("--config", prices)
    assert result.exit_code == 1 and "not a database" in result.stderr
    assert (tmp_path / "broker.db").read_text().startswith("not a database")
