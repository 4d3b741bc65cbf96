"""`report --sacct` tells the clients of one Slurm user apart."""

import json

import pytest

from tests.accounting.reporting import PRICES, columns, report_json
from tests.daemon import static
from tests.waiting import eventually

BATCH = "0123456789abcdef"
JOBS = f"""JobID|JobName|Comment|User
1|site-a/e/default/astro//{BATCH}||pilot
1.batch|batch||
2|renamed|site-a/e/default/bio:cells//{BATCH}|pilot
3|site-b/e/default/geo//{BATCH}||other
4|runs/2026/a/b/c/d||user
"""


@pytest.mark.parametrize(("configured", "of_site_b"), [(True, "other"), (False, "geo")])
def test_a_pilot_counts_for_the_client_in_its_tags(tmp_path, configured, of_site_b):
    (tmp_path / "jobs.txt").write_text(JOBS)
    (tmp_path / "broker.toml").write_text(PRICES)
    config = ["--config", tmp_path / "broker.toml"] * configured
    found = report_json("--sacct", tmp_path / "jobs.txt", "--by", "client", *config)
    assert columns(found, "client", "jobs") == [
        (name, 1) for name in ("astro", "bio:cells", of_site_b, "user")
    ]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("JobID|User\n1|pilot\n", "The file has no JobName"),
        (
            "JobID    JobName  User\n----- ---------- -----\n1     site-a/e/+ pilot\n",
            "JobName is truncated in 1",
        ),
    ],
)
def test_a_file_without_whole_tags_says_why_pilots_count_for_their_user(tmp_path, text, note):
    (tmp_path / "jobs.txt").write_text(text)
    found = report_json("--sacct", tmp_path / "jobs.txt", "--by", "client")
    assert columns(found, "client") == [("pilot",)]
    assert note in " ".join(found["notes"])


def test_clients_of_one_entry_run_under_their_own_accounts_and_a_refused_one_costs_only_itself(
    grid, daemons, scratch, broker_name
):
    grid.account_rule("MaxSubmitJobs=100")
    grid.run("sacctmgr", "-iQ", "add", "account", "stars")
    grid.run("sacctmgr", "-iQ", "add", "user", "pilot", "account=stars")
    eventually(lambda: grid.run("sbatch", "--test-only", "-A", "stars", "--wrap=true", user="pilot") == "")
    entry = {
        "backend": "grid",
        "limits": {"max_idle": 10, "max_total": 10},
        "pilot": {"executable": "/bin/true"},
        "slurm": {"account": "site", "arguments": ["--begin=now+1day"]},
    }
    daemon = daemons(
        {
            "backends": {"grid": {"type": "slurm", "work_dir": str(scratch / "work")}},
            "entries": {"e": entry},
            "clients": {"astro": {"slurm": {"account": "stars"}}, "geo": {"slurm": {"account": "absent"}}},
            "demand": [static(client, "e", 1) for client in ("astro", "bio", "geo")],
        }
    ).start()
    daemon.reaches("e", idle=2)
    checked = json.loads(daemon.command("check", "--live", "--json").stdout)["findings"]
    assert [each["subject"] for each in checked if each["problem"]] == [
        "back end grid: sbatch for e/default under the account absent"
    ]

    def sacct_tells_them_apart():
        jobs = ",".join(job["id"] for job in grid.squeue(broker_name))
        text = grid.run("sacct", "--parsable2", "--jobs", jobs, "--format", "JobID,JobName,User,Account")
        (scratch / "sacct.txt").write_text(text)
        options = ("--config", daemon.config_file, "--sacct", scratch / "sacct.txt", "--by", "client,account")
        assert columns(report_json(*options), "client", "account") == [("astro", "stars"), ("bio", "site")]

    eventually(sacct_tells_them_apart)
