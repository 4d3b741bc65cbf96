"""Real Slurm pilots, through the real daemon, to APEL's queue and to AUDITOR."""

import asyncio
import json
import sqlite3
import subprocess
from contextlib import closing
from datetime import datetime

from aiohttp.test_utils import TestServer

from broker import parse_slurm_duration
from tests.accounting.receiving import AuditorServer, ssmsend
from tests.daemon import static
from tests.waiting import eventually

PILOTS = 3


async def test_exported_hours_equal_the_reports_with_no_record_twice_after_a_kill(grid, daemons, scratch):
    auditor = AuditorServer()
    async with TestServer(auditor.app) as server:
        await asyncio.to_thread(run, grid, daemons, scratch, auditor, str(server.make_url("")))


def run(grid, daemons, scratch, auditor, url):
    script, outgoing = scratch / "pilot.sh", scratch / "outgoing"
    script.write_text("#!/bin/sh\n(ulimit -t 1; while :; do :; done)\nsleep 1\n")  # One second of cpu.
    script.chmod(0o755)
    entry = {
        "backend": "grid",
        "limits": {"max_idle": PILOTS, "max_total": PILOTS, "max_per_hour": PILOTS},
        "pilot": {"executable": str(script), "cpus": 2, "walltime": "10m"},
        "accounting": {"site": "EXAMPLE", "hepscore23": 12.5},
    }
    often = {"interval": "100ms"}
    auditor.faults = [503] * 10**5
    daemon = daemons(
        {
            "backends": {"grid": {"type": "slurm", "work_dir": str(scratch / "work")}},
            "entries": {"e": entry},
            "demand": [static("c", "e", PILOTS)],
            "accounting": {"apel": {"directory": str(outgoing), **often}, "auditor": {"url": url, **often}},
        }
    ).start()

    def failing():
        return [each for each in daemon.status()["problems"] if each["code"] == "export"]

    final = "SELECT revision, id FROM pilots WHERE ended AND provisional IS NULL ORDER BY 1, 2"
    eventually(lambda: len(daemon.rows(final)) == PILOTS and len(failing()) == 2)

    subprocess.run(["install", "-d", "-opilot", "-gnogroup", "-m2770", scratch / "new"], check=True)
    # Both get their records while the daemon cannot note that, and it dies before it can.
    with closing(sqlite3.connect(daemon.state_dir / "broker.db", timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        (scratch / "new").rename(outgoing)
        auditor.faults = []
        records = eventually(lambda: ssmsend(outgoing))
        eventually(lambda: auditor.records)
        daemon.kill()
    cursors = "SELECT value FROM notes WHERE kind = 'export'"
    done = [[*daemon.rows(final)[-1].values(), []]] * 2
    assert done[0] not in [json.loads(row["value"]) for row in daemon.rows(cursors)]
    daemon.start()
    eventually(lambda: [json.loads(row["value"]) for row in daemon.rows(cursors)] == done)
    assert (ssmsend(outgoing), failing()) == ([], [])

    assert sorted(each["LocalJobId"] for each in records) == sorted(auditor.records)
    report = json.loads(daemon.command("report", "--json").stdout)
    expected = report["jobs"], report["elapsed_seconds"], report["cpu_seconds"]
    assert report["cpu_seconds"] >= 2 * PILOTS
    at_apel = [[int(each[key]) for key in ("WallDuration", "Processors", "CpuDuration")] for each in records]
    at_auditor = list(map(figures, auditor.records.values()))
    jobs = ",".join(each["LocalJobId"].partition("-")[2] for each in records)
    rows = [line.split("|") for line in grid.run("sacct", "-nP", "-j", jobs, "-o", "JobID,TotalCPU").split()]
    cpu_times = [round(parse_slurm_duration(used).total_seconds()) for job, used in rows if "." not in job]
    assert sum(cpu_times) > 0
    for sent in at_apel, at_auditor:
        assert (len(sent), sum(wall for wall, _, _ in sent), sum(wall * n for wall, n, _ in sent)) == expected
        assert sorted(cpu_time for _, _, cpu_time in sent) == sorted(cpu_times)


def figures(record):
    start, stop = (datetime.fromisoformat(record[key]) for key in ("start_time", "stop_time"))
    amounts = {part["name"]: part["amount"] for part in record["components"]}
    return (stop - start).seconds, amounts["Cores"], amounts["TotalCPU"]
