import json
import re
import subprocess
from pathlib import Path

import pytest

from broker.model.requests import REST, Request
from broker.simulator.virtual import MONDAY
from broker.status.metrics import FAMILIES, MOST_UNDECLARED_CLIENTS, OTHER_CLIENTS, PREFIX
from tests.daemon import free_port, static
from tests.dashboard.trouble import make_trouble, scrape, values
from tests.engine.rig import simulated
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/prometheus-alerts.yml"
ALERT_TESTS = Path(__file__).with_name("alerts.yml")
GRAFANA = ROOT / "deploy/grafana-dashboard.json"


@pytest.fixture
@simulated
async def troubled(rig):
    await make_trouble(rig)
    return await scrape(rig)


@pytest.fixture
def promtool(program):
    def run(*arguments, input=None):
        done = subprocess.run([program("promtool"), *arguments], input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_the_metrics_say_what_is_so(troubled):
    def has(name, expected):
        found = values(troubled, name)
        assert {labels: found.get(labels) for labels in expected} == expected

    has("pilots", {("well", "running", "default"): 3, ("well", "idle", "default"): 3})
    has("pilots", {("held", "held", "default"): 2, ("held", "other", "default"): 0})
    has("client_pilots", {("c", "running"): 3})
    has("requested_pilots", {("well",): 4})
    has("client_requested_pilots", {("c",): 40})
    has("held_back_pilots", {("max_total", "well"): 1, ("paused", "paused"): 4, ("budget", "spent"): 2})
    has("limit", {("max_idle", "override", "entries/well"): 5, ("max_total", "file", "entries/well"): 6})
    has("limit_used", {("max_total", "entries/well"): 6})
    has("events_total", {("well", "submitted"): 6, ("well", "started"): 3, ("well", "refused"): 0})
    has("credential_expiry_timestamp_seconds", {("expiring", "scitoken"): MONDAY + 7200})
    has("budget_used", {("entries/spending",): 40})
    assert values(troubled, "backend_up") == {("one",): 1, ("two",): 0}
    assert values(troubled, "backed_off_clients") == {("refusing", "default"): 1}
    assert values(troubled, "stalled_pilots") == {("stalled", "default"): 4}
    assert values(troubled, "closed") == {("pause", "entries/paused"): 1}
    assert values(troubled, "credential_usable") == {("expired", "scitoken"): 0, ("expiring", "scitoken"): 1}
    # 40 of 100 went in the month's first 4 days, so the rest lasts 6 more.
    runs_out = values(troubled, "budget_runs_out_timestamp_seconds")["entries/spending",]
    assert (runs_out - MONDAY) / 86400 == pytest.approx(6, abs=0.1)


@simulated
async def test_pilots_are_counted_by_outcome(rig):
    await rig.start("[entries.e]")
    rig.site(slots=5, failures=1)
    await rig.ask(2, total=2)
    await rig.ask(0)
    await rig.wait(30)
    assert {labels: n for labels, n in values(await scrape(rig), "outcomes_total").items() if n} == {
        ("e", "failed"): 2
    }


@simulated
async def test_more_clients_and_more_reasons_make_no_more_series(rig):
    await rig.start("[clients.zeta]\n[entries.e]\nclient_limits = { max_idle = 1 }")

    async def series(clients):
        for name in (f"c{number}" for number in range(clients)):
            rig.ledger.demand.put(Request(REST, name, name, "e", 2))
            rig.ledger.demand.put(Request(REST, name, name, f"no-such-{name}", 2))
        await rig.ask(2, client="zeta")
        for job in rig.jobs():
            rig.hold([job], f"mishap {job.seen.job_id}")
        await rig.wait(11)
        return [
            line
            for line in (await scrape(rig)).splitlines()
            if line.startswith(PREFIX) and "held_back" not in line
        ]

    assert len(await series(MOST_UNDECLARED_CLIENTS + 1)) == len(await series(300))
    requested = values(await scrape(rig), "client_requested_pilots")
    assert (requested["zeta",], requested[OTHER_CLIENTS,]) == (2, 200 * 4)
    assert "mishap" not in await scrape(rig)


def test_every_metric_is_served_and_documented(troubled):
    page = (ROOT / "docs/monitoring.md").read_text()
    for name in FAMILIES:
        assert values(troubled, name), name
        assert f"`{name}`" in page
    for alert in re.findall(r"alert: (\w+)", ALERTS.read_text()):
        assert f"`{alert}`" in page


@pytest.mark.parametrize("path", [ALERTS, ALERT_TESTS, GRAFANA], ids=lambda path: path.name)
def test_every_metric_and_label_that_is_named_exists(troubled, path):
    named = re.findall(
        r"\b((?:pilot_broker|process)_\w+)(?:\{(.*?)\})?", path.read_text().replace('\\"', '"')
    )
    assert named
    for name, selector in named:
        served = re.findall(rf"^{name}\b.*", troubled, re.MULTILINE)
        assert served, name
        for label in set(re.findall(r'(\w+)=~?"', selector)) - {"instance"}:
            assert re.search(rf'[{{,]{label}="', served[0]), (name, label)


def test_promtool_accepts_the_rules_and_each_alert_fires_when_it_should(promtool):
    promtool("check", "rules", "--lint-fatal", ALERTS)
    promtool("test", "rules", ALERT_TESTS)
    tested = re.findall(r"alertname: (\w+)", ALERT_TESTS.read_text())
    assert set(tested) == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))


def test_promtool_finds_no_fault_in_the_metrics(promtool, troubled):
    promtool("check", "metrics", input=troubled)


def test_every_grafana_query_finds_data_in_a_real_scrape(promtool, troubled, tmp_path):
    series = [line.rsplit(" ", 1) for line in troubled.splitlines() if not line.startswith("#")]
    variables = {"$instance": "", "$entry": ".+", "$__rate_interval": "5m"}
    queries = [
        re.sub(r"\$\w+", lambda match: variables[match[0]], target["expr"])
        for panel in json.loads(GRAFANA.read_text())["panels"]
        for target in panel["targets"]
    ]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": f"{float(value):f}+0x5"} for name, value in series],
        "promql_expr_test": [
            {"expr": f"count({query}) > bool 0", "eval_time": "5m", "exp_samples": [{"value": 1}]}
            for query in queries
        ],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yml")


def test_a_real_prometheus_scrapes_the_daemon_as_the_docs_say(program, daemons, scratch):
    entry = {
        "backend": "here",
        "limits": {"max_idle": 3, "max_total": 9},
        "pilot": {"executable": "/bin/true"},
    }
    backends = {"here": {"type": "local", "slots": 0}}
    daemon = daemons({"backends": backends, "entries": {"e": entry}, "demand": [static("c", "e", 5)]}).start()
    [setup] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.DOTALL)
    setup = setup.replace("8618", str(daemon.port)).replace(ALERTS.name, str(ALERTS))
    (scratch / "prometheus.yml").write_text("global: {scrape_interval: 1s}\n" + setup)
    address = f"127.0.0.1:{free_port()}"
    query = [program("promtool"), "query", "instant", f"http://{address}", f'{PREFIX}pilots{{state="idle"}}']
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen([program("prometheus"), *options], cwd=scratch) as prometheus:
        try:
            eventually(
                lambda: "=> 3 " in subprocess.run(query, capture_output=True, text=True).stdout, pause=1
            )
        finally:
            prometheus.kill()
