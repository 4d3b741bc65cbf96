"""The broker beside COBalD/TARDIS on the testbed's Slurm, with the same glidein and the same jobs.

As root, in the checkout, with the testbed up:  .venv/bin/python -m benchmarks.efficiency --cobald PATH

All runs go at once, each on its own copy of the testbed, and take about five minutes.
The exit status is 1 if the goal is missed. docs/efficiency.md has the method.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

from benchmarks.efficiency.figures import Figures, meets_goal, print_table
from benchmarks.efficiency.pilot_broker import PilotBroker
from benchmarks.efficiency.records import read_payloads, read_pilots
from benchmarks.efficiency.site import new_site
from benchmarks.efficiency.tardis import BEST, VARIANTS, Tardis
from benchmarks.efficiency.workloads import WORKLOADS, jobs_of

LEAD_IN = 10  # From a system's start to the first job. What it allocates meanwhile is free.
HORIZON = 60  # Pilots count for this long after the last job's end.
PATIENCE = 240  # Jobs that have not ended this long after the last submission are unfinished.
ACCOUNTING_LAG = 6

stopping = threading.Event()


@contextmanager
def running(system, site):
    """Yields a function that sleeps until a time, and raises if the system has ended or the run must."""
    log = site.folder / "daemon.log"
    with log.open("w") as output:
        options = {"cwd": site.folder, "env": site.environment, "stdout": output, "stderr": output}
        daemon = subprocess.Popen(system.command(site), start_new_session=True, **options)

    def sleep_until(moment):
        if stopping.wait(max(moment - time.time(), 0)):
            raise KeyboardInterrupt
        if daemon.poll() is not None:
            raise RuntimeError(f"{system.name} has ended:\n{log.read_text()[-3000:]}")

    try:
        while system.ready not in log.read_text():
            sleep_until(time.time() + 0.2)
        yield sleep_until
    finally:
        if daemon.poll() is None:
            os.killpg(daemon.pid, signal.SIGKILL)
        daemon.wait()


def measure(system, jobs, folder, queue_wait):
    with new_site(folder, queue_wait) as site, running(system, site) as sleep_until:
        start, sent = time.time() + LEAD_IN, 0
        while sent < len(jobs):
            sleep_until(start + jobs[sent].at)
            if due := [job for job in jobs[sent:] if start + job.at <= time.time()]:
                site.submit(due)
                sent += len(due)

        end = time.time() + PATIENCE
        while time.time() < end:
            sleep_until(time.time() + 1)
            payloads = read_payloads(site.job_log.read_text(), jobs)
            if all(each.finished for each in payloads):
                end = max(each.runs[-1].end for each in payloads) + HORIZON
        sleep_until(end + ACCOUNTING_LAG)
        return Figures(payloads, read_pilots(site.write("sacct.txt", site.sacct()).read_text()), start, end)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--cobald", type=Path, metavar="PATH", help="the cobald program of an installed cobald-tardis")
    add("--only", choices=("broker", "tardis"))
    add("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--seed", type=int, default=1)
    add(
        "--variant", nargs="+", choices=VARIANTS, default=[BEST], help=f"TARDIS's settings; {BEST} by default"
    )
    add("--queue-wait", type=int, default=0, metavar="SECONDS", help="before the site may start a pilot")
    add("--keep", action="store_true", help="keep the configurations and logs")
    arguments = parser.parse_args()
    if arguments.only != "broker" and not (arguments.cobald and shutil.which(arguments.cobald.absolute())):
        parser.error("give the path of a program as --cobald, or --only broker")
    return arguments


def measure_all(systems, arguments, folder):
    results = {workload: dict.fromkeys(each.name for each in systems) for workload in arguments.workload}
    with ThreadPoolExecutor(len(results) * len(systems)) as threads:
        try:
            runs = {}
            for workload in results:
                for system in systems:
                    jobs, own = jobs_of(workload, arguments.seed), folder / f"{workload}-{system.name}"
                    runs[threads.submit(measure, system, jobs, own, arguments.queue_wait)] = workload, system
            for run in as_completed(runs):
                workload, system = runs[run]
                results[workload][system.name] = run.result()
        finally:
            stopping.set()
    return results


def main():
    arguments = parse_arguments()
    systems = [] if arguments.only == "tardis" else [PilotBroker()]
    if arguments.only != "broker":
        systems += [Tardis(arguments.cobald.absolute(), each) for each in dict.fromkeys(arguments.variant)]
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda *_: stopping.set())
    folder = Path(tempfile.mkdtemp(prefix="efficiency-", dir="/tmp"))
    folder.chmod(0o755)
    print(f"working in {folder}", flush=True)
    try:
        results = measure_all(systems, arguments, folder)
    except KeyboardInterrupt:
        return "interrupted"
    finally:
        if not arguments.keep:
            shutil.rmtree(folder)

    print(f"load over the last five minutes: {os.getloadavg()[1]:.1f}")
    met = []
    for workload, figures in results.items():
        print_table(f"{workload}, seed {arguments.seed}, queue wait {arguments.queue_wait} s", figures)
        if ours := figures.pop(PilotBroker.name, None):
            met += [meets_goal(ours, theirs, name) for name, theirs in figures.items()]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
