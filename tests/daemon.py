"""The real `pilot-broker run` in a process of its own, driven as an operator would drive it."""

import http.client
import itertools
import json
import os
import random
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import tomlkit

from broker.backends.local.supervisor import is_alive, locked
from tests.grid import TOOL, WORKER, WORKERS
from tests.waiting import eventually

COMMAND = Path(sys.executable).with_name("pilot-broker")
# Below those that the kernel hands out, and none that another of xdist's workers may choose.
_PORTS = range(24000 + WORKER, 32000, WORKERS)
_shuffled_ports = itertools.cycle(random.sample(_PORTS, len(_PORTS)))


def free_port():
    """A port that stays free while its server is down."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_shuffled_ports))) as listener:
            return listener.getsockname()[1]


def static(client, entry, idle, **more):
    return {"type": "static", "client": client, "entry": entry, "idle": idle, **more}


class Daemon:
    """`config` is the file's content. It may be changed freely: `start` and `reload` write it."""

    def __init__(self, folder, name, config, *, on_grid=False, command=COMMAND):
        self.name = name
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config_file = folder / f"{name}.toml"
        self.state_dir = folder / f"{name}.state"
        self.log_file = folder / f"{name}.log"
        self.process = None
        self.config = tomlkit.parse(config).unwrap() if isinstance(config, str) else dict(config)
        ours = {"name": name, "state_dir": str(self.state_dir)}
        self.config["broker"] = {"interval": "300ms"} | self.config.get("broker", {}) | ours
        self.config["api"] = self.config.get("api", {}) | {"listen": f"127.0.0.1:{self.port}"}
        self._command = [TOOL, "as-pilot", command] if on_grid else [command]
        self._user = 0 if on_grid else None
        self.write()

    def write(self):
        self.config_file.write_text(tomlkit.dumps(self.config))

    def start(self, *arguments, wait=True):
        """Returns once every back end has been listed or has failed."""
        self.write()
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                [*self._command, "run", "--config", self.config_file, *arguments],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                user=self._user,
            )
        if wait:
            eventually(self._ready, pause=0.05)
        return self

    def _ready(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the daemon exited with {self.process.returncode}:\n{self.log}")
        try:
            return self.request("GET", "/readyz")[0] == 200
        except ConnectionError:
            return False

    def stop(self):
        """The exit status, which is due within five seconds."""
        self.process.terminate()
        return self.process.wait(5)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def reload(self, text=None):
        if text is None:
            self.write()
        else:
            self.config_file.write_text(text)
        self.process.send_signal(signal.SIGHUP)

    def command(self, *arguments):
        """Another `pilot-broker` command on the same configuration, as a CompletedProcess."""
        return subprocess.run(
            [*self._command, *arguments, "--config", self.config_file],
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=180,
            user=self._user,
        )

    def request(self, method, path, body=None, headers=None):
        """The status, and the JSON or text. Writes carry the admin token unless headers are given."""
        if headers is None:
            headers = {} if method == "GET" else {"Authorization": f"Bearer {self.token}"}
        if body is not None:
            body, headers = json.dumps(body), {"Content-Type": "application/json", **headers}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        return reply.status, json.loads(text) if text and "json" in reply.getheader(
            "Content-Type", ""
        ) else text

    def api(self, method, path, body=None):
        """A call under /api/v1 that must succeed. It carries the admin token, which a shadow may lack."""
        has_token = (self.state_dir / "admin.token").exists()
        headers = {"Authorization": f"Bearer {self.token}"} if has_token else {}
        status, answer = self.request(method, f"/api/v1{path}", body, headers)
        assert status < 300, answer
        return answer

    def status(self):
        return self.api("GET", "/status")

    def entry(self, name):
        return self.api("GET", f"/entries/{name}")

    def reaches(self, entry, **counts):
        """Waits until the entry's status has these values.

        Pilots count as idle before their site has them, so none may be in doubt unless that is named.
        """
        counts = {"in_doubt": 0} | counts

        def check():
            found = self.status()["entries"].get(entry, {})
            assert {key: found.get(key) for key in counts} == counts, found
            return found

        return eventually(check)

    def cycles(self, count=3):
        """Waits until each back end that is well has been listed this many times more."""

        def listed():
            return {name: part["cycles"] for name, part in self.status()["backends"].items() if part["ok"]}

        before = eventually(listed)
        eventually(lambda: all(now >= before.get(name, 0) + count for name, now in listed().items()))

    def rows(self, query):
        with closing(sqlite3.connect(f"file:{self.state_dir / 'broker.db'}?mode=ro", uri=True)) as database:
            database.row_factory = sqlite3.Row
            return [dict(row) for row in database.execute(query)]

    def delete_database(self):
        for path in self.state_dir.glob("broker.db*"):
            path.unlink()

    @property
    def token(self):
        return (self.state_dir / "admin.token").read_text().strip()

    @property
    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def end_local_pilots(self):
        for path in self.state_dir.glob("local/*/*/queue.json"):
            with locked(path.parent) as queue:
                processes = [queue.supervisor, *(run["process"] for run in queue.running.values())]
                for process in filter(None, processes):
                    with suppress(ProcessLookupError):
                        if is_alive(process):
                            os.killpg(os.getpgid(process["pid"]), signal.SIGKILL)
