import asyncio
from base64 import b64encode
from decimal import Decimal

import pytest
from aiohttp.test_utils import TestServer
from sqlalchemy import select

from broker import parts
from broker.accounting.export import exporter
from broker.accounting.export.destination import ExportError
from broker.accounting.export.exporter import Exporter
from broker.config.errors import ConfigError
from broker.config.tables import ExportSettings
from broker.model.pilots import Outcome
from broker.model.records import Terms
from broker.store import history, tables
from tests.accounting.reporting import PRICES, TERMS, pilot, record
from tests.accounting.searching import FaultyServer
from tests.daemon import static
from tests.waiting import eventually_async


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(exporter, "BULK", 3)
    made = FaultyServer()
    async with TestServer(made.app) as running:
        made.url = str(running.make_url("")).rstrip("/")
        yield made
        made.closing.set()


def settings(server, **keys):
    return ExportSettings(url=server.url, interval="10ms", **keys)


async def catch_up(store, server, **keys):
    """By a new exporter each time, as after a restart."""
    await Exporter(store, settings(server, **keys), "site-a").catch_up()


async def deletable(store, server):
    def read(connection):
        condition = history.exported(connection, settings(server).destination)
        return sorted(connection.scalars(select(tables.pilots.c.id).where(condition)))

    return await store.read(read)


def job_ids(numbers):
    return sorted(f"{number}_0" for number in numbers)


async def test_a_document_has_both_costs_and_the_template_types_each_of_its_fields(store, server):
    await record(store, [pilot(1, exit_code=0)])
    await catch_up(store, server)
    (document,) = server.documents.values()
    expected = {"cost_m": 5, "cost_chf": 0.028, "cost_m_used": 2.5, "cost_chf_used": 0.014}
    assert {name: value for name, value in document.items() if name.startswith("cost_")} == expected
    assert (document["account_pricing"], document["exit_code"]) == ("U1", 0)
    assert document["submitted"] == "2026-03-01T00:00:00.000+00:00"
    assert "ingest_status" not in document
    assert document.keys() - expected.keys() <= set(
        server.templates["pilots"]["template"]["mappings"]["properties"]
    )


async def test_a_pilot_that_cannot_be_priced_is_sent_with_the_steps_that_failed(store, server):
    free = TERMS._replace(price=Decimal(0), currency="EUR")
    await record(
        store, [pilot(1, terms=TERMS._replace(price=None)), pilot(2, terms=Terms()), pilot(3, terms=free)]
    )
    await catch_up(store, server)
    fields = ("cost_m", "cost_chf", "cost_eur", "ingest_status")
    assert [tuple(map(document.get, fields)) for document in server.documents.values()] == [
        (5, None, None, ["no price"]),
        (None, None, None, ["no billing", "no time limit", "no price"]),
        (5, None, 0, None),
    ]


async def test_a_pilot_is_sent_when_it_has_ended_and_again_only_if_its_end_is_corrected(store, server):
    await record(store, [pilot(1, None), pilot(2, Outcome.UNKNOWN), pilot(3)])
    await catch_up(store, server)
    await catch_up(store, server)
    assert await deletable(store, server) == [2, 3]
    await record(store, [pilot(1), pilot(2)])
    assert await deletable(store, server) == [3]
    await catch_up(store, server)
    assert server.received == [job_ids([2, 3]), job_ids([1, 2])]
    assert [document["outcome"] for document in server.documents.values()] == ["completed"] * 3


@pytest.mark.parametrize("fault", [429, 503, 302, 200, "reply lost", "reply cut"])
async def test_a_call_that_fails_midway_loses_and_duplicates_nothing(fault, store, server):
    await record(store, [pilot(number) for number in range(1, 9)])
    server.faults = [None, fault]
    with pytest.raises(ExportError):
        await catch_up(store, server)
    assert await deletable(store, server) == [1, 2, 3]
    await catch_up(store, server)
    assert server.job_ids() == job_ids(range(1, 9))
    assert server.received[2] == job_ids([4, 5, 6])


@pytest.mark.parametrize("status", [400, 429])
async def test_a_refused_pilot_holds_up_no_other_and_is_kept_until_it_is_stored(status, store, server):
    await record(store, [pilot(number) for number in range(1, 6)])
    server.refuses = lambda document: document["job_id"] == "2_0" and status
    await catch_up(store, server)
    await catch_up(store, server)
    assert server.job_ids() == job_ids([1, 3, 4, 5])
    assert await deletable(store, server) == [1, 3, 4, 5]
    server.refuses = lambda document: None
    await catch_up(store, server)
    assert server.job_ids() == job_ids(range(1, 6))
    assert server.received[2:] == [["2_0"], ["2_0"]]


async def test_an_index_that_refuses_everything_stops_the_cursor_until_it_is_cured(
    store, server, monkeypatch
):
    monkeypatch.setattr(exporter, "MOST_REFUSED", 5)
    await record(store, [pilot(number) for number in range(1, 21)])
    server.refuses = lambda document: 403
    await catch_up(store, server)
    assert len(server.received) == 2
    server.refuses = lambda document: None
    await catch_up(store, server)
    assert server.job_ids() == job_ids(range(1, 21))


async def test_the_password_goes_to_the_server_and_into_no_error(store, server, tmp_path):
    login = {"username": "broker", "password_file": tmp_path / "password"}
    await record(store, [pilot(1)])
    with pytest.raises(ExportError, match=r"No such file.*password"):
        await catch_up(store, server, **login)
    login["password_file"].write_text("sesame\n")
    server.faults = [401]
    with pytest.raises(ExportError, match=r"^POST /pilots/_bulk got status 401$"):
        await catch_up(store, server, **login)
    assert server.logins == {f"Basic {b64encode(b'broker:sesame').decode()}"}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('url = "search.example.org"', "must be an address"),
        ('url = "https://ada:sesame@search.example.org"', "must not hold a password"),
        ('url = "https://search.example.org"\nindex = "Pilots/_doc"', "lower-case"),
        ('url = "https://search.example.org"\nusername = "ada"', "both username and password_file"),
        ('index = "pilots"', "export.url"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(table, cause, prices):
    prices.write_text(f"{PRICES}[export]\n{table}")
    with pytest.raises(ConfigError, match=cause) as raised:
        parts.load_config(prices)
    assert "sesame" not in str(raised.value)


async def test_the_daemon_submits_while_the_server_hangs_and_follows_a_reload(daemons, server):
    entry = {
        "backend": "here",
        "limits": {"max_idle": 2, "max_total": 2, "max_per_hour": 1},
        "pilot": {"executable": "/bin/true", "walltime": "1h"},
        "backoff": {"first": "100ms"},
    }
    daemon = daemons(
        {
            "backends": {"here": {"type": "local"}},
            "entries": {"e": entry},
            "demand": [static("c", "e", 2)],
            "export": {"url": server.url, "interval": "100ms"},
        }
    )

    def ended():
        return sorted(row["job_id"] for row in daemon.rows("SELECT * FROM pilots WHERE ended IS NOT NULL"))

    await asyncio.to_thread(daemon.start, "--shadow")
    await asyncio.to_thread(daemon.cycles)
    assert daemon.stop() == 0 and not server.templates

    server.faults = ["hang"]
    await asyncio.to_thread(daemon.start)
    await eventually_async(lambda: server.received)
    entry["limits"]["max_per_hour"] = 2
    daemon.reload()
    await eventually_async(lambda: len(ended()) == 2)
    assert (len(server.received), server.documents) == (1, {})

    daemon.config["export"]["index"] = "other"
    daemon.reload()
    await eventually_async(lambda: server.job_ids("other") == ended())
    assert daemon.stop() == 0
