"""What a change costs a large broker, measured from outside: the real daemon, REST and the testbed's schedds.

As root, with the testbed up:  .venv/bin/python benchmarks/changes.py [--only NAME] [--wait SECONDS]

Each entry has four gateways and four idle pilots, which are queued before the daemon starts. So a limit
already binds when the requests are put, and no figure includes filling the queue. The exit status is 1 if
a target is missed. `refusals` ends with `grid rule off`, which empties the testbed's schedds.
"""

import argparse
import http.client
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

GRID = Path(__file__).parent.parent / "testbed" / "grid"
COMMAND = Path(sys.executable).with_name("pilot-broker")
PARKED = "parked@grid"  # It forwards no job, so the gateways' host names are never looked up.
ENTRIES, CLIENTS, GATEWAYS, WISH = 500, 20, 4, 100
MANY_ENTRIES, MANY_ENTRIES_CLIENTS = 5000, 10  # 50,000 requests are the most that can be stored.
REQUESTS_PER_CALL = 10_000
QUIET_SECONDS, QUIET_CPU = 1, 0.02  # The daemon is quiet once it uses less than that in that time.


def grid(*arguments, check=True, input=""):
    subprocess.run([GRID, *arguments], input=input, check=check, capture_output=True, text=True)


def until(done, seconds, pause):
    """Whether `done` came true in time."""
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def report(text, met):
    print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)
    return met


def names(prefix, count):
    return [f"{prefix}{n}" for n in range(count)]


def cpu_seconds(pid):
    """Of all the threads of a process. This is the clock of clock_getcpuclockid(3), which Python lacks."""
    return time.clock_gettime(~pid << 3 | 2)


def descendants_cpu_seconds(pid):
    """With the descendants that have ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        seconds = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")  # cutime and cstime.
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, file.read_text().split()):
                seconds += cpu_seconds(child) + descendants_cpu_seconds(child)
    except OSError:  # One has just ended, and its time has passed to its parent.
        return descendants_cpu_seconds(pid) if Path(f"/proc/{pid}").exists() else 0
    return seconds


class Broker:
    """A queue of tagged pilots, and daemons that start on it with an empty database."""

    def __init__(self, folder, entries, clients, wait):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.name, self.folder, self.wait = f"bench-{secrets.token_hex(4)}", folder, wait
        self.entries, self.clients = names("entry", entries), names("client", clients)
        self.pilots = entries * GATEWAYS
        self.tagged = f'GlideinFactory == "{self.name}"'
        self.config_file = folder / "broker.toml"

    def fill_queue(self):
        lines = [
            *("universe = grid", "executable = /bin/true"),
            "grid_resource = condor $(gateway).$(entry).invalid $(gateway).$(entry).invalid:9619",
            *(f'+GlideinFactory = "{self.name}"', '+GlideinBatch = "$(entry)-$(gateway)"'),
            *('+GlideinEntryName = "$(entry)"', '+GlideinSubEntry = "$(gateway)"'),
            *('+GlideinClient = "$(client)"', "queue entry, gateway, client from ("),
        ]
        places = [(entry, gateway) for entry in self.entries for gateway in names("ce", GATEWAYS)]
        for number, (entry, gateway) in enumerate(places):
            lines.append(f"{entry}, {gateway}, {self.clients[number % len(self.clients)]}")
        submit = ("env", "-C", "/tmp", "runuser", "-u", "pilot", "--", "condor_submit", "-name", PARKED)
        grid("exec", *submit, input="\n".join([*lines, ")\n"]))

    def empty_queue(self):
        for how in ((), ("-forcex",)):  # No gridmanager runs there to finish a removal.
            grid("exec", "condor_rm", "-name", PARKED, *how, "-constraint", self.tagged, check=False)

    def configure(self, *, max_idle=GATEWAYS, empty_entries=(), broker="", backend="", more=""):
        text = f"""
            [broker]
            name = "{self.name}"
            state_dir = "{self.state_dir}"
            {broker}
            [api]
            listen = "127.0.0.1:{self.port}"
            [backends.parked]
            type = "htcondor"
            schedd = "{PARKED}"
            {backend}
            [defaults]
            backend = "parked"
            pilot.executable = "/bin/true"
            limits = {{ max_idle = {max_idle}, max_total = 1000 }}
            {more}
        """
        gateways = (
            f'[entries.{entry}.sub_entries.{gateway}]\nhtcondor.grid_resource = "condor {host} {host}:9619"\n'
            for entry in (*self.entries, *empty_entries)
            for gateway in names("ce", GATEWAYS)
            for host in [f"{gateway}.{entry}.invalid"]
        )
        self.config_file.write_text(text + "".join(gateways))

    @contextmanager
    def running(self, **settings):
        self.state_dir = self.folder / f"state-{secrets.token_hex(4)}"
        self.configure(**settings)
        log = self.folder / "broker.log"
        command = [GRID, "as-pilot", COMMAND, "run", "--config", self.config_file]
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as daemon:

            def ready():
                assert daemon.poll() is None, f"the daemon has exited:\n{log.read_text()[-2000:]}"
                with suppress(ConnectionError):
                    return self.send("GET", "/readyz")[0] == 200

            try:
                self.pid, self.token = daemon.pid, None
                assert until(ready, 600, pause=0.2), "the daemon did not become ready"
                self.token = (self.state_dir / "admin.token").read_text().strip()
                adopted = self.call("GET", f"/entries/{self.entries[-1]}")["idle"]
                assert adopted == GATEWAYS, f"the daemon has not found its pilots:\n{log.read_text()[-2000:]}"
                self.await_quiet()
                yield
            finally:
                daemon.kill()

    def send(self, method, path, body=None):
        """The status and the body, which is not parsed."""
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    def call(self, method, path, body=None):
        status, reply = self.send(method, f"/api/v1{path}", body)
        assert status == 200, reply
        return json.loads(reply)

    def request_bodies(self, entries):
        """For `PUT /requests`: every client's request at each entry."""
        wishes = [{"client": c, "entry": e, "idle": WISH} for e in entries for c in self.clients]
        starts = range(0, len(wishes), REQUESTS_PER_CALL)
        return [{"requests": wishes[start : start + REQUESTS_PER_CALL]} for start in starts]

    def put_requests(self, entries):
        for body in self.request_bodies(entries):
            self.call("PUT", "/requests", body)

    def put_request(self, client, entry, idle):
        self.call("PUT", f"/requests/{client}/{entry}", {"idle": idle})

    def await_quiet(self):
        """False if the daemon is still busy when the wait is over."""

        def quiet():
            before = cpu_seconds(self.pid)
            time.sleep(QUIET_SECONDS)
            return cpu_seconds(self.pid) - before < QUIET_CPU

        return until(quiet, self.wait, pause=0)

    def cpu_until_quiet(self, change, *arguments):
        """The CPU seconds of the daemon, and those of its workers."""
        daemon, workers = cpu_seconds(self.pid), descendants_cpu_seconds(self.pid)
        change(*arguments)
        if not self.await_quiet():
            print(f"       (the daemon was still busy after {self.wait} s)")
        return cpu_seconds(self.pid) - daemon, descendants_cpu_seconds(self.pid) - workers

    def queued(self, entry=None):
        import htcondor2

        if not hasattr(self, "_schedd"):
            self._schedd = htcondor2.Schedd(htcondor2.Collector().locate(htcondor2.DaemonType.Schedd, PARKED))
        wanted = f'{self.tagged} && GlideinEntryName == "{entry}"' if entry else self.tagged
        return len(self._schedd.query(wanted, ["ProcId"]))


def one_change(broker, what, **settings):
    """Periodic work that falls into a measurement is not taken out of it."""
    changes = 10
    with broker.running(**settings):
        all_daemon, all_workers = broker.cpu_until_quiet(broker.put_requests, broker.entries)
        changed = list(zip(broker.clients, broker.entries[:: len(broker.entries) // changes], strict=False))
        costs = [broker.cpu_until_quiet(broker.put_request, *each, 2 * WISH) for each in changed]
        for client, entry in changed:
            decisions = {
                each["client"]: each for each in broker.call("GET", f"/entries/{entry}")["decisions"]
            }
            assert decisions[client]["wanted"] > WISH, "the change was not planned"
            assert all(each["wanted"] > each["submit"] for each in decisions.values()), "a request is met"
        assert broker.queued() == broker.pilots, "pilots were submitted or removed"
    daemon, workers = zip(*costs, strict=True)
    mean = statistics.mean(daemon)
    return report(
        f"One changed request, where {what}: 1/{all_daemon / mean:.1f} of the CPU for all; target 1/50\n"
        f"       one, mean of {changes}: daemon {mean:.3f} s ({min(daemon):.3f} to {max(daemon):.3f}), "
        f"workers {statistics.mean(workers):.3f} s\n"
        f"       all {len(broker.entries) * len(broker.clients):,}: daemon {all_daemon:.3f} s, "
        f"workers {all_workers:.3f} s",
        mean <= all_daemon / 50,
    )


def own_limits(broker):
    return one_change(broker, "each entry's own limit binds")


def shared_limit(broker):
    limit = f"limits.max_total = {broker.pilots}"
    return one_change(broker, "the back end's max_total binds", max_idle=WISH, backend=limit)


def refusals(broker):
    """The new requests come 2 s apart, so they meet the first refusals and the end of the first back-off."""
    before, during = names("before", 3), names("during", 8)
    reason = "closed for the benchmark"

    def seconds_to_pilot(entry):
        began = time.monotonic()
        broker.put_request("newcomer", entry, WISH)
        arrived = until(lambda: broker.queued(entry), broker.wait, pause=0.05)
        return time.monotonic() - began if arrived else None

    def slowest(entries):
        times = []
        for entry in entries:
            if (seconds := seconds_to_pilot(entry)) is None:
                return None
            times.append(seconds)
            time.sleep(max(0, 2 - seconds))
        return max(times)

    def text(seconds):
        return f"none in {broker.wait} s" if seconds is None else f"{seconds:.2f} s"

    grid(
        *("rule", "condor", "PARKED.SUBMIT_REQUIREMENT_NAMES = Open"),
        'PARKED.SUBMIT_REQUIREMENT_Open = GlideinEntryName =!= "refused"',
        f'PARKED.SUBMIT_REQUIREMENT_Open_REASON = "{reason}"',
    )
    try:
        room_for_all = f"[entries.refused]\nlimits.max_idle = {WISH}"
        with broker.running(empty_entries=["refused", *before, *during], more=room_for_all):
            broker.put_requests(broker.entries)
            broker.await_quiet()
            baseline = slowest(before)
            broker.await_quiet()
            broker.put_requests(["refused"])
            measured = slowest(during)
            assert reason in json.dumps(broker.call("GET", "/entries/refused/why")), "no batch was refused"
    finally:
        grid("rule", "off")
    return report(
        f"From a new request to its pilot, while another entry's batches are refused: {text(measured)}, "
        f"slowest of {len(during)}; target 3 s\n"
        f"       with no refusals: {text(baseline)}, slowest of {len(before)}",
        measured is not None and measured <= 3,
    )


def renewals(broker):
    """`interval` is an hour here, so that no listing is due and each one has a cause."""
    count, per_second = 50, 5
    other = """
        [backends.other]
        type = "htcondor"
        schedd = "factory@grid"
        [entries.elsewhere]
        backend = "other"
    """

    def listings():
        broker.await_quiet()
        return {name: each["cycles"] for name, each in broker.call("GET", "/status")["backends"].items()}

    with broker.running(broker='interval = "1h"', more=other):
        broker.put_requests(broker.entries)
        start = listings()
        time.sleep(count / per_second)
        idle, began, sent = listings(), time.monotonic(), 0
        while sent < count and time.monotonic() < began + broker.wait:
            broker.put_request(broker.clients[sent % len(broker.clients)], broker.entries[sent], WISH)
            sent += 1
            time.sleep(max(0, began + sent / per_second - time.monotonic()))
        end = listings()
    return report(
        f"Listings after {sent} unchanged renewals: {end['other'] - idle['other']} of another back end, "
        f"{end['parked'] - idle['parked']} of their own; target none after {count}\n"
        f"       in {count // per_second} s without renewals: {idle['other'] - start['other']} and "
        f"{idle['parked'] - start['parked']}",
        sent == count and end == idle,
    )


@contextmanager
def polling(broker):
    """Gives a list that fills with the seconds that each `GET /whoami` took, retries included."""
    times, stop = [], threading.Event()

    def answered():
        with suppress(OSError, http.client.HTTPException):
            return broker.send("GET", "/api/v1/whoami")[0] == 200

    def poll():
        while not stop.is_set():
            began = time.monotonic()
            until(answered, broker.wait, pause=0.01)
            times.append(time.monotonic() - began)
            stop.wait(0.1)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield times
    finally:
        stop.set()
        thread.join()


def stalls(broker):
    """Each step lasts until the daemon is quiet again."""
    requests = len(broker.entries) * len(broker.clients)
    steps = {
        "idle, the baseline": [],
        f"putting {requests:,} requests": [
            ("PUT", "/api/v1/requests", body) for body in broker.request_bodies(broker.entries)
        ],
        "changing one": [("PUT", "/api/v1/requests/client0/entry0", {"idle": 2 * WISH})],
        "changing the back end's limit": [
            ("PATCH", "/api/v1/backends/parked/limits", {"max_total": broker.pilots})
        ],
        "a reload that changes one entry": [("POST", "/api/v1/reload", {})],
        "GET /status": [("GET", "/api/v1/status")],
        "GET /warnings": [("GET", "/api/v1/warnings")],
        "GET /metrics": [("GET", "/metrics")],
    }
    lines, slowest, failed = [], 0, False
    with broker.running():
        broker.configure(more="[entries.entry1]\nlimits.max_total = 999")
        for what, calls in steps.items():
            with polling(broker) as times:
                began = time.monotonic()
                errors = {broker.send(*call)[0] for call in calls} - {200}
                own = time.monotonic() - began
                quiet = broker.await_quiet()
            slowest, failed = max(slowest, *times), failed or bool(errors)
            lines.append(
                f"\n       {what}: {max(times):.3f} s"
                + (f"; the step itself was answered in {own:.2f} s" if calls else "")
                + (f", with the status {max(errors)}" if errors else "")
                + ("" if quiet else f"; still busy after {broker.wait} s")
            )
    return report(
        f"The slowest GET /whoami at {len(broker.entries):,} entries: {slowest:.2f} s; target 1 s"
        + "".join(lines),
        slowest <= 1 and not failed,
    )


MEASUREMENTS = {each.__name__: each for each in (own_limits, shared_limit, refusals, renewals, stalls)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=MEASUREMENTS, action="append", help="may be given more than once")
    parser.add_argument("--wait", type=int, default=60, help="seconds to wait for a pilot, or for quiet")
    options = parser.parse_args()
    os.environ["CONDOR_CONFIG"] = f"{os.environ.get('GRID_DIR', '/var/tmp/pilot-grid')}/condor_config"
    met = []
    for name in options.only or MEASUREMENTS:
        size = (MANY_ENTRIES, MANY_ENTRIES_CLIENTS) if name == "stalls" else (ENTRIES, CLIENTS)
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            Path(folder).chmod(0o777)
            broker = Broker(Path(folder), *size, options.wait)
            try:
                broker.fill_queue()
                met.append(MEASUREMENTS[name](broker))
            finally:
                broker.empty_queue()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
