import ssl
import subprocess
from datetime import UTC, datetime

import pytest
from aiohttp.test_utils import TestServer
from pyauditor import AuditorClientBuilder

from broker.accounting.export import exporter
from broker.accounting.export.destination import ExportError
from broker.accounting.export.exporter import Exporter
from broker.config.exports import AuditorSettings
from broker.store import history
from tests.accounting.receiving import AuditorServer
from tests.accounting.reporting import accounted, record


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(exporter, "BULK", 3)
    made = AuditorServer()
    async with TestServer(made.app) as running:
        made.url, made.port = str(running.make_url("/")), running.port
        yield made


async def catch_up(store, url, **keys):
    return await Exporter(store, AuditorSettings(url=url, **keys), "site-a").catch_up()


def ids_of(numbers):
    return {f"b{number}-{number}_0" for number in numbers}


async def test_the_client_of_auditor_reads_the_run_its_cpu_time_and_the_score(store, server):
    await record(store, [accounted(1, ran=1800.3), accounted(2, cpu_time=None)])
    await catch_up(store, server.url)
    known, unknown = await AuditorClientBuilder().address("127.0.0.1", server.port).build().get()
    times = [each.replace(tzinfo=UTC) for each in (known.start_time, known.stop_time)]
    assert times == [datetime(2026, 3, 1, 0, minute, tzinfo=UTC) for minute in (1, 31)]
    assert {each.name: each.amount for each in known.components} == {
        "Cores": 4,
        "TotalCPU": 7000,
        "NNodes": 1,
    }
    assert {each.name: each.value for each in known.components[0].scores}["HEPscore23"] == 12.5
    meta = [known.meta.get(key) for key in ("site_id", "voms", "headnode", "cpu_time")]
    assert meta == [["EXAMPLE"], ["/astro.org"], ["site-a"], None]
    assert (unknown.components[1].amount, unknown.meta.get("cpu_time")) == (0, ["unknown"])


@pytest.mark.parametrize("fault", [503, 500, 302, 200, "reply lost"])
async def test_a_call_that_fails_midway_loses_nothing(fault, store, server):
    await record(store, [accounted(number) for number in range(1, 9)])
    server.faults = [None, fault]
    with pytest.raises(ExportError):
        await catch_up(store, server.url)
    assert await catch_up(store, server.url) == 0
    assert server.records.keys() == ids_of(range(1, 9))


@pytest.mark.parametrize("ignored", [False, True], ids=["a duplicate is an error", "or is ignored"])
async def test_a_record_that_the_server_has_costs_none_that_is_sent_with_it(store, server, ignored):
    server.ignores_duplicates = ignored
    await record(store, [accounted(1)])
    await catch_up(store, server.url)
    await store.write(lambda connection: history.write_cursor(connection, "auditor", history.Cursor()))
    await record(store, [accounted(2), accounted(3)])
    assert await catch_up(store, server.url) == 0
    assert server.records.keys() == ids_of([1, 2, 3])


async def test_an_invalid_record_holds_up_no_other_and_is_kept(store, server):
    server.invalid = ids_of([2])
    await record(store, [accounted(number) for number in range(1, 6)])
    assert await catch_up(store, server.url) == 1
    assert server.records.keys() == ids_of([1, 3, 4, 5])
    server.invalid = set()
    assert await catch_up(store, server.url) == 0
    assert server.records.keys() == ids_of(range(1, 6))


async def test_a_new_url_that_demands_a_certificate_gets_only_what_is_left(store, server, tmp_path):
    await record(store, [accounted(1)])
    await catch_up(store, server.url)
    await record(store, [accounted(2)])
    for name in ("server", "client"):
        make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        names = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        subprocess.run(f"{make} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "client.pem")
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    other = AuditorServer()
    await (running := TestServer(other.app)).start_server(ssl=tls)
    async with running:
        url, trust = str(running.make_url("")), {"ca_file": tmp_path / "server.pem"}
        with pytest.raises(ExportError):
            await catch_up(store, url, **trust)
        await catch_up(
            store, url, **trust, cert_file=tmp_path / "client.pem", key_file=tmp_path / "client.key"
        )
    assert other.records.keys() == ids_of([2])
