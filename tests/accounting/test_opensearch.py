"""Against a real OpenSearch. It runs where `opensearch` is on the PATH."""

import asyncio
import json
import os
import shutil
import subprocess
import urllib.request
from contextlib import closing

import pytest

from broker.store.store import Store
from tests.accounting.reporting import PRICES, pilot, record
from tests.daemon import free_port
from tests.waiting import eventually

PILOTS = 20_000


class OpenSearch:
    def __init__(self, command, folder):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self._command = command
        self._folder = folder
        self._process = None
        shutil.copytree(command.resolve().parents[1] / "config", folder / "config")
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "http.port": port,
            "transport.port": free_port(),
            "path.data": str(folder / "data"),
            "path.logs": str(folder),
            "cluster.routing.allocation.disk.threshold_enabled": False,
        }
        (folder / "config" / "opensearch.yml").write_text(json.dumps(settings))
        options = "-Xmx512m\n-XX:TieredStopAtLevel=1\n21-:-javaagent:agent/opensearch-agent.jar\n"
        (folder / "config" / "jvm.options").write_text(f"{options}-Djava.io.tmpdir={folder}\n")
        (folder / "config").chmod(0o777)

    def start(self):
        environment = {
            "PATH": f"{self._command.parent}:{os.environ['PATH']}",
            "OPENSEARCH_JAVA_HOME": (self._command.parent / "java").resolve().parents[1],
            "OPENSEARCH_PATH_CONF": self._folder / "config",
            "OPENSEARCH_TMPDIR": self._folder,
        }
        # It refuses to run as root.
        user = "nobody" if os.getuid() == 0 else None
        self._process = subprocess.Popen([self._command], env=environment, cwd=self._folder, user=user)
        eventually(lambda: self.ask("_cluster/health?wait_for_status=yellow"), timeout=240, pause=0.5)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def ask(self, path, body=None):
        """None while it has no answer."""
        if self._process.poll() is not None:
            raise RuntimeError(f"OpenSearch exited with {self._process.returncode}")
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        try:
            request = urllib.request.Request(f"{self.url}/{path}", data, headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                return json.load(reply)
        except OSError:
            return None


@pytest.fixture
def opensearch(scratch, program):
    server = OpenSearch(program("opensearch"), scratch)
    yield server
    server.kill()


def test_every_pilot_appears_once_though_server_and_daemon_are_killed_in_mid_export(opensearch, daemons):
    daemon = daemons(f'{PRICES}[export]\nurl = "{opensearch.url}"\ninterval = "200ms"')
    daemon.state_dir.mkdir(0o700)
    pilots = list(map(pilot, range(1, PILOTS + 1)))
    with closing(Store.open(daemon.state_dir / "broker.db")) as store:
        asyncio.run(record(store, pilots))

    def cursor():
        rows = daemon.rows("SELECT value FROM notes WHERE kind = 'export'")
        return json.loads(rows[0]["value"])[1:] if rows else [0, []]

    opensearch.start()
    daemon.start()
    eventually(lambda: cursor()[0] > 0, pause=0.02)
    opensearch.kill()
    eventually(lambda: "export fails" in daemon.log)
    reached = cursor()[0]
    opensearch.start()
    eventually(lambda: cursor()[0] > reached, pause=0.02)
    daemon.kill()
    assert cursor()[0] < PILOTS
    daemon.start()
    eventually(lambda: cursor() == [PILOTS, []], timeout=240)

    opensearch.ask("pilots/_refresh")
    sums = {
        "used": {"sum": {"field": "cost_chf_used"}},
        "twice": {"terms": {"field": "job_id", "min_doc_count": 2}},
    }
    found = opensearch.ask("pilots/_search", {"size": 0, "track_total_hits": True, "aggs": sums})
    assert found["hits"]["total"]["value"] == PILOTS
    assert found["aggregations"]["twice"]["buckets"] == []
    assert found["aggregations"]["used"]["value"] == pytest.approx(PILOTS * 0.014, rel=1e-12)
