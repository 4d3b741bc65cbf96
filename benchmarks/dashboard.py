"""Times /metrics and the dashboard with 500 entries of two sub-entries, on a daemon with the local back end.

A scrape is compared with prometheus-client writing as many plain gauges. Drawing the entries is compared with
Chromium laying out a copy of the same table. Each figure is the best of several.
"""

import shutil
import socket
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.request import urlopen

from playwright.sync_api import sync_playwright
from prometheus_client import CollectorRegistry, Gauge, generate_latest

ENTRIES, REPEATS = 500, 15
HEAD = """
broker = {{ name = "benchmark", state_dir = "state" }}
api.listen = "127.0.0.1:{port}"
backends.here = {{ type = "local", slots = 0 }}
[defaults]
backend = "here"
pilot.executable = "/bin/true"
limits = {{ max_idle = 10, max_total = 100 }}
"""
ENTRY = """
[entries.site{number}]
sub_entries = {{ ce1 = {{}}, ce2 = {{}} }}
[[demand]]
type = "static"
client = "client{client}"
entry = "site{number}"
idle = 1
"""
IN_THE_PAGE = """(repeats) => {
  const best = (work) => Math.min(...Array.from({ length: repeats }, () => {
    const start = performance.now();
    work();
    document.body.offsetHeight;
    return performance.now() - start;
  }));
  const sort = best(() => document.querySelector("thead button").click());
  const redraw = best(() => dispatchEvent(new Event("redraw")));
  const copy = best(() => {
    const table = document.querySelector("table");
    table.replaceWith(table.cloneNode(true));
  });
  return { sort, redraw, copy };
}"""


def best_ms(work):
    return 1000 * min(timeit.repeat(work, number=1, repeat=REPEATS))


def get(url):
    with urlopen(url, timeout=60) as reply:
        return reply.read().decode()


def show(what, figure, baseline):
    print(f"{what}: {figure:.0f} ms; baseline {baseline:.0f} ms; ratio {figure / baseline:.1f}")


def measure(url):
    series = sum(not line.startswith("#") for line in get(f"{url}/metrics").splitlines())
    registry = CollectorRegistry()
    gauge = Gauge("plain", "", ["entry", "state"], registry=registry)
    for number in range(series):
        gauge.labels(f"site{number}", "idle").set(1)
    baseline = best_ms(partial(generate_latest, registry))
    show(f"/metrics, {series} series", best_ms(partial(get, f"{url}/metrics")), baseline)
    status, warnings = (best_ms(partial(get, f"{url}/api/v1/{path}")) for path in ("status", "warnings"))
    show("/warnings, against /status", warnings, status)
    if not (chromium := shutil.which("chromium")):
        sys.exit("timing the page needs chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(f"{url}/#/entries?entries-all=yes")
        page.locator("tbody tr").nth(ENTRIES - 1).wait_for()
        times = page.evaluate(IN_THE_PAGE, REPEATS)
    show("redrawing the page", times["redraw"], times["copy"])
    show("reversing the table", times["sort"], times["copy"])


def wait_until_filled(url, daemon):
    while daemon.poll() is None:
        with suppress(OSError):
            if f'backend_pilots{{backend="here",state="idle"}} {ENTRIES}.0' in get(f"{url}/metrics"):
                return
        time.sleep(2)
    sys.exit("the daemon has exited")


def main():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # The local back end's supervisor writes there until it sees its queue go.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        config, url = Path(folder, "broker.toml"), f"http://127.0.0.1:{port}"
        entries = [ENTRY.format(number=number, client=number % 20) for number in range(ENTRIES)]
        config.write_text(HEAD.format(port=port) + "".join(entries))
        command = [sys.executable, "-m", "broker", "run", "--config", config]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as daemon:
            try:
                wait_until_filled(url, daemon)
                measure(url)
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
