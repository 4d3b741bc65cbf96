"""The real daemon on a real schedd, each figure beside the bare bindings in the same run.

    testbed/grid as-pilot .venv/bin/python benchmarks/schedd.py [--endure 20000]

It uses `parked@grid`, which starts nothing and should be empty. The targets are for 100,000 pilots: with
fewer, fixed costs such as starting Python weigh more. The exit status is 1 if one is missed.
"""

import argparse
import ctypes
import itertools
import json
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

import htcondor2
from htcondor2 import JobAction

SCHEDD, IDLE, HELD = "parked@grid", 1, 5
PROJECTION = ["ClusterId", "ProcId", "JobStatus", "EnteredCurrentStatus"]
PROJECTION += ["GlideinEntryName", "GlideinSubEntry", "GlideinClient", "GlideinBatch"]
CONFIG = """
[broker]
name = "{name}"
state_dir = "state"
interval = "{interval}"
[api]
listen = "127.0.0.1:{port}"
[backends.parked]
type = "htcondor"
schedd = "{schedd}"
timeout = "10m"
[defaults]
backend = "parked"
limits = {{ max_idle = {each}, max_total = {each} }}
pilot = {{ executable = "/bin/true" }}
htcondor = {{ grid_resource = "condor ce.invalid ce.invalid:9619" }}
"""
ENTRY = """
[entries.{entry}]
[[demand]]
type = "static"
client = "astro"
entry = "{entry}"
idle = {each}
total = {each}
"""


def until(probe, pause):
    deadline = time.monotonic() + 1200
    while not (result := probe()):
        if time.monotonic() > deadline:
            sys.exit("The daemon makes no progress.")
        time.sleep(pause)
    return result


def timed(work, *arguments):
    began = time.monotonic()
    result = work(*arguments)
    return time.monotonic() - began, result


class Queue:
    """The schedd, through the bare bindings."""

    def __init__(self, name):
        self.schedd = htcondor2.Schedd(htcondor2.Collector().locate(htcondor2.DaemonType.Schedd, SCHEDD))
        self.tagged = f'GlideinFactory == "{name}"'
        self.tag = {"MY.GlideinFactory": f'"{name}"'}

    def wait_for_schedd(self):
        """It answers once it has finished any submission."""
        self.schedd.query("true", ["ProcId"], limit=1)

    def fill(self, description, clusters, each):
        for _ in range(clusters):
            self.schedd.submit(htcondor2.Submit(description), count=each)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(None))  # The bindings drop one on Python 3.11.

    def listing(self):
        """The seconds that one bare listing takes, and its pilots as (job id, entry, status)."""
        seconds, ads = timed(lambda: self.schedd.query(self.tagged, PROJECTION))
        return seconds, [
            (f"{a['ClusterId']}.{a['ProcId']}", a["GlideinEntryName"], a["JobStatus"]) for a in ads
        ]

    def remove(self, jobs):
        self.schedd.act(JobAction.Remove, jobs)
        self.schedd.act(JobAction.RemoveX, jobs)  # No gridmanager runs there to finish a removal.

    def empty(self):
        self.remove(self.tagged)
        until(lambda: not self.schedd.query(self.tagged, ["ProcId"], limit=1), 1)


class Daemon:
    def __init__(self, folder, name, entries, each):
        self.folder, self.name, self.entries, self.each = folder, name, entries, each
        self.config, self.log = folder / "broker.toml", folder / "log"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.process = None
        self.peak = 0
        self.totals = itertools.cycle((1, 0))
        self.configure("30s")

    def configure(self, interval):
        text = CONFIG.format(name=self.name, interval=interval, port=self.port, schedd=SCHEDD, each=self.each)
        self.config.write_text(text + "".join(ENTRY.format(entry=e, each=self.each) for e in self.entries))

    def command(self, *arguments):
        return [sys.executable, "-m", "broker", *arguments, "--config", self.config]

    def description(self):
        printed = subprocess.check_output(
            self.command("render", self.entries[0], "--client", "astro", "--json")
        )
        description = json.loads(printed)["submit"]
        Path(description["initialdir"]).mkdir(parents=True)
        return description

    @contextmanager
    def running(self, interval):
        """Gives the seconds from the start of the process to the end of its first cycle."""
        self.configure(interval)
        began = time.monotonic()
        with (
            self.log.open("w") as log,
            subprocess.Popen(self.command("run"), stdout=log, stderr=log) as process,
        ):
            self.process = process
            try:
                until(self._ready, 0.02)
                yield time.monotonic() - began
                self.peak = max(self.peak, self.megabytes("VmHWM"))
            finally:
                process.send_signal(signal.SIGCONT)
                process.terminate()

    def _ready(self):
        if self.process.poll() is not None:
            sys.exit(self.log.read_text())
        with suppress(OSError):
            return self.call("GET", "/readyz") is not None

    def call(self, method, path, body=None):
        headers = {"Content-Type": "application/json"}
        if body:
            headers["Authorization"] = f"Bearer {(self.folder / 'state/admin.token').read_text().strip()}"
        url = f"http://127.0.0.1:{self.port}{path}"
        request = Request(url, body and json.dumps(body).encode(), headers, method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=600) as reply:
            return reply.read()

    def status(self):
        return json.loads(self.call("GET", "/api/v1/status"))

    def submit_until(self, batches):
        """Lets it run until it has sent so many in all, and returns how many it has."""
        self.process.send_signal(signal.SIGCONT)
        until(lambda: self.submitted() >= batches, 0.05)
        self.process.send_signal(signal.SIGSTOP)
        return self.submitted()

    def submitted(self):
        return self.log.read_text().count('"submitted"')

    def children(self):
        return Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()

    def cycles(self):
        return self.status()["backends"]["parked"]["cycles"]

    def cycle(self, expected_seconds):
        """A changed request cuts the pause short. The daemon is asked nothing while it should be working."""
        before = self.cycles()
        self.call("PUT", f"/api/v1/requests/astro/{self.entries[0]}", {"idle": 0, "total": next(self.totals)})
        time.sleep(expected_seconds)
        until(lambda: self.cycles() > before, expected_seconds)
        return self.status()["backends"]["parked"]["cycle_seconds"]

    def counts(self):
        return {e: (c["idle"], c["held"], c["in_doubt"]) for e, c in self.status()["entries"].items()}

    def is_full(self):
        return all(idle + held == self.each and not doubt for idle, held, doubt in self.counts().values())

    def agrees(self, pilots):
        found = Counter((entry, status) for _, entry, status in pilots)
        return self.counts() == {entry: (found[entry, IDLE], found[entry, HELD], 0) for entry in self.entries}

    def megabytes(self, field):
        """Of the daemon and its workers. Pages that they share count once for each."""
        pids = [self.process.pid, *self.children()]
        lines = [line for each in pids for line in Path(f"/proc/{each}/status").read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith(field)) // 1024


class Benchmark:
    def __init__(self, daemon, queue):
        self.daemon, self.queue = daemon, queue
        self.rng = random.Random(1)
        self.missed = False
        # Holds make an entry back off, and then it gets no new pilots. So each entry has one kind of change.
        self.holding, self.losing = set(daemon.entries[::3]), set(daemon.entries) - set(daemon.entries[::3])

    def report(self, what, figure, value, target):
        self.missed |= value > target
        print(f"{what}: {figure} (at most {target}: {'MISSED' if value > target else 'met'})", flush=True)

    def compare(self, what, ours, bare, target):
        self.report(what, f"{ours:.3f} s, bare {bare:.3f} s, ratio {ours / bare:.2f}", ours / bare, target)

    def fill(self):
        """The daemon and the bare bindings take turns, so both meet the same queue and the same load."""
        daemon, other, ours, bare, done = self.daemon, Queue(f"{self.daemon.name}-bare"), 0, 0, 0
        description, total = daemon.description() | other.tag, len(daemon.entries)
        try:
            with daemon.running("60s"):  # It stands still half the time, so this is the default of 30 s.
                while done < total:
                    seconds, count = timed(daemon.submit_until, min(done + 50, total))
                    ours += seconds + timed(other.wait_for_schedd)[0]
                    bare += timed(other.fill, description, count - done, daemon.each)[0]
                    done = count
                daemon.process.send_signal(signal.SIGCONT)
                until(daemon.is_full, 0.5)
                daemon.cycle(1)
        finally:
            other.empty()
        self.compare("fill", ours, bare, 1.3)

    def restart(self):
        ours, bare = [], []
        for _ in range(3):
            seconds, pilots = self.queue.listing()
            bare.append(seconds)
            with self.daemon.running("1h") as seconds:
                ours.append(seconds)
                assert self.daemon.agrees(pilots), "the first cycle's counts are not the schedd's"
        self.compare("restart to the first correct cycle", median(ours), median(bare), 5)

    def _pick(self, pilots, entries, count):
        return self.rng.sample(
            [job for job, entry, status in pilots if entry in entries and status == IDLE], count
        )

    def steady(self, rounds):
        """Each measured cycle finds a third of 1% held, as many gone, and as many sent since the last."""
        daemon, queue, ours, bare, needed = self.daemon, self.queue, [], [], []
        with daemon.running("1h"):
            _, pilots = queue.listing()
            third = max(len(pilots) // 300, 1)
            for _ in range(rounds + 1):
                queue.schedd.act(JobAction.Hold, self._pick(pilots, self.holding, third))
                queue.remove(self._pick(pilots, self.losing, third))
                seconds, _ = timed(lambda: queue.schedd.query(queue.tagged, PROJECTION))
                bare.append(seconds)
                ours.append(daemon.cycle(seconds))
                for cycles in (1, 2, 3):  # The daemon replaces what it saw go, and only that.
                    until(daemon.is_full, 0.5)
                    _, pilots = queue.listing()
                    if daemon.agrees(pilots) or cycles == 3:
                        break
                    daemon.cycle(seconds)
                needed.append(cycles)
        self.compare("steady cycle", median(ours[1:]), median(bare[1:]), 0.35)  # The first found nothing new.
        self.report("cycles until a change from outside is in the status", max(needed), max(needed), 2)

    def churn(self, cycles):
        """Cycles in quick succession, while one entry after another has its pilots held, or removed."""
        daemon, queue, samples, removed = self.daemon, self.queue, [], 0
        entries, held = sorted(self.losing), ""
        with daemon.running("50ms"):
            while (done := daemon.cycles()) < cycles:
                samples.append((done, daemon.megabytes("VmRSS")))
                entry = entries[len(samples) % len(entries)]
                queue.remove(f'{queue.tagged} && GlideinEntryName == "{entry}"')
                removed += daemon.each
                if held:
                    queue.schedd.act(JobAction.Release, held)
                held = f'{queue.tagged} && GlideinEntryName == "{self.rng.choice(sorted(self.holding))}"'
                queue.schedd.act(JobAction.Hold, held)
                until(lambda: daemon.cycles() >= done + 4, 0.5)
            until(lambda: daemon.is_full() and daemon.agrees(queue.listing()[1]), 2)
        early = median(size for done, size in samples if done <= cycles * 0.3)
        late = median(size for _, size in samples[len(samples) * 4 // 5 :])
        figure = f"{early:.0f} MB, then {late:.0f} MB, ratio {late / early:.2f}"
        self.report(f"memory over {cycles} cycles, {removed} pilots replaced", figure, late / early, 1.05)
        self.report("memory, the sum of all processes' peaks", f"{daemon.peak} MB", daemon.peak, 400)

    def endure(self, submissions):
        """Each entry has one pilot, which is removed again and again."""
        daemon, began = self.daemon, time.monotonic()
        with daemon.running("1s"):
            until(daemon.is_full, 0.5)
            workers = daemon.children()
            while (sent := daemon.submitted()) < submissions:
                self.queue.remove(self.queue.tagged)
                until(lambda: daemon.submitted() >= sent + len(daemon.entries), 0.5)
            lost = len(set(workers) - set(daemon.children())) + daemon.log.read_text().count("in doubt")
            what = f"{sent} submissions in {time.monotonic() - began:.0f} s, {daemon.megabytes('VmRSS')} MB"
        self.report(what, f"{lost} workers replaced or batches in doubt", lost, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pilots", type=int, default=100_000)
    parser.add_argument("--entries", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=5, help="steady cycles to measure")
    parser.add_argument("--cycles", type=int, default=1000, help="cycles of churn to watch the memory over")
    parser.add_argument("--endure", type=int, metavar="N", help="instead, send N batches through one daemon")
    options = parser.parse_args()
    if options.endure:
        options.pilots = options.entries
    if not 3 <= options.entries <= options.pilots <= 1000 * options.entries:
        parser.error("there must be at least 3 entries, each with one batch of 1 to 1000 pilots")
    name, entries = f"speed-{secrets.token_hex(4)}", [f"entry{n}" for n in range(options.entries)]
    print(f"{options.pilots} pilots in {options.entries} entries; load {os.getloadavg()[0]:.1f}", flush=True)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        queue = Queue(name)
        benchmark = Benchmark(Daemon(Path(folder), name, entries, options.pilots // options.entries), queue)
        try:
            if options.endure:
                benchmark.endure(options.endure)
            else:
                benchmark.fill()
                benchmark.restart()
                benchmark.steady(options.rounds)
                benchmark.churn(options.cycles)
        finally:
            queue.empty()
    sys.exit(benchmark.missed)


if __name__ == "__main__":
    main()
