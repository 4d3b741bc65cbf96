"""What is taken from a feed's answer, and which answers are refused."""

import ssl
import subprocess
from contextlib import closing
from datetime import UTC, datetime

import pytest

from broker.config.feeds import DowntimeFeed
from broker.downtimes import reader
from broker.downtimes.document import FeedError
from broker.downtimes.formats import read_page
from broker.model.controls import Announcement
from tests.downtimes.feed import HANGS, Server, downtime, gocdb, service, topology

NOW = 1_800_000_000
END = NOW + 3600
GOOD = topology(downtime("ce1.example.org", NOW, END))


def page(kind, text):
    return read_page(kind, text.encode(), NOW)[0]


async def read(server, kind="topology", query="", **more):
    return await reader.read(DowntimeFeed(type=kind, url=server.url + query), NOW, **more)


@pytest.mark.parametrize(
    "body",
    [
        GOOD.encode(),
        GOOD.encode("utf-8-sig"),
        ("\n" + GOOD).replace("\n", "\r\n").encode(),
        GOOD.replace("utf-8", "utf-16").encode("utf-16"),
        GOOD.replace("ce1.example.org", " CE1.Example.org.:9619 ").encode(),
        GOOD.replace("Outage", "outage").replace("CurrentDowntimes", "FutureDowntimes").encode(),
    ],
    ids=["plain", "BOM", "CRLF", "UTF-16", "host", "case and section"],
)
async def test_an_outage_is_read_however_it_is_spelt(server, body):
    server.answer = body
    expected = Announcement("7", "ce1.example.org", "SOME_CE", "", NOW, END, "Power work")
    assert (await read(server)).outages == [expected]


@pytest.mark.parametrize(
    ("written", "hour"),
    [
        ("00:30 AM UTC", 0),
        ("12:30 PM UTC", 12),
        ("14:30 PM UTC", 14),
        ("02:30 PM UTC", 14),
        ("14:30 UTC", 14),
        ("09:30 -0500", 14),
    ],
)
def test_topologys_hours_count_to_23_although_they_say_pm(written, hour):
    [outage] = page("topology", topology(downtime("ce", NOW, f"Mar 07, 2031 {written}"))).outages
    assert outage.until == datetime(2031, 3, 7, hour, 30, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("keys", "is_down"),
    [
        ({"severity": "Severe"}, True),
        ({"services": ["Squid", "CE"]}, True),
        ({"severity": "Intermittent Outage"}, False),
        ({"severity": "No Significant Outage Expected"}, False),
        ({"services": ["Squid", "SRMv2", "XRootD cache server"]}, False),
        ({"start": NOW - 7200, "end": NOW - 60}, False),
    ],
)
def test_only_a_ce_that_topology_says_is_down_counts(keys, is_down):
    reading = page("topology", topology(downtime(**{"host": "ce", "start": NOW, "end": END} | keys)))
    assert (len(reading.outages), reading.problem) == (is_down, None)


@pytest.mark.parametrize("nested", [False, True])
def test_only_a_compute_service_in_a_gocdb_outage_counts(nested):
    services = [service("arc"), service("disk", "webdav"), service("ce", "org.opensciencegrid.htcondorce")]
    assert page("gocdb", gocdb(services, NOW, END, nested=nested)).outages == [
        Announcement("7", host, "", "SOME-SITE", NOW, END, "Power work") for host in ("arc", "ce")
    ]
    at_risk = page("gocdb", gocdb(services, NOW, END, severity="WARNING", nested=nested))
    assert (at_risk.outages, at_risk.problem) == ([], None)


async def test_gocdbs_pages_are_read_to_the_end_from_the_configured_server(server):
    link = f"{server.url}/internal?method=get_downtime&next_cursor="
    server.answer = {
        "/feed?method=get_downtime": gocdb([service("a")], NOW, END, id=1, next_page=link + "1"),
        "/feed?method=get_downtime&next_cursor=1": gocdb(
            [service("b")], NOW, END, id=2, next_page=link + "2"
        ),
        "/feed?method=get_downtime&next_cursor=2": gocdb([], NOW, END, next_page=link + "0"),
    }.get
    reading = await read(server, "gocdb", "?method=get_downtime")
    assert [each.host for each in reading.outages] == ["a", "b"]


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("topology", topology()),
        ("gocdb", '<?xml version="1.0" encoding="UTF-8"?>\n<results/>\n'),
        ("gocdb", "<results><meta><count>0</count></meta></results>"),
    ],
)
def test_what_a_server_sends_when_nothing_is_down_withdraws_every_downtime(kind, body):
    assert page(kind, body).after(page("topology", GOOD).outages) == []


ENTITIES = '<!DOCTYPE Downtimes [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><Downtimes>&b;</Downtimes>'
FIRST_PAGE = gocdb([service("a")], NOW, END, next_page="?next_cursor=7")
REFUSED = {
    "an error status": ("topology", 503, "HTTP status 503"),
    "no bytes": ("topology", "", "is empty"),
    "no sections": ("topology", "<Downtimes>\n</Downtimes>", "is empty"),
    "a refusal in words": ("gocdb", "Unable to find method: get_downtimes", "not XML.*Unable to find method"),
    "cut short": ("topology", GOOD[:-30], "cut short"),
    "JSON": ("topology", '{"downtimes": []}', "not XML"),
    "an unknown encoding": ("topology", GOOD.replace("utf-8", "nonsense"), "not XML"),
    "HTML": ("topology", "<html><body>Sorry</body></html>", "is <html>, not the <Downtimes>"),
    "HTML 5": ("gocdb", "<!DOCTYPE html><html/>", "document type html"),
    "GOCDB's XML": ("topology", "<results/>", "is <results>"),
    "Topology's XML": ("gocdb", GOOD, "is <Downtimes>"),
    "another method": ("gocdb", "<results><SITE/></results>", "holds <SITE>"),
    "a refused query": ("gocdb", "<error>Bad parameter</error>", "Bad parameter"),
    "text for records": ("gocdb", "<results>Database error</results>", "Database error"),
    "entities": ("topology", ENTITIES, "document type"),
    "deep": ("topology", "<a>" * 100_000, "nested more than 20"),
    "huge": ("topology", lambda _: GOOD + " " * reader.MOST_BYTES, "longer than"),
    "many elements": ("gocdb", lambda _: "<results>" + "<a/>" * 1_000_001, "1,000,000 elements"),
    "many outages": ("gocdb", lambda _: gocdb([service("a")] * 5001, NOW, END, nested=True), "5,000 outages"),
    "a lost page": ("gocdb", lambda path: 500 if "cursor" in path else FIRST_PAGE, "HTTP status 500"),
    "endless pages": ("gocdb", FIRST_PAGE, "more than 100 pages"),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_an_answer_that_is_no_whole_feed_is_refused_with_its_cause(server, case):
    kind, server.answer, cause = REFUSED[case]
    with pytest.raises(FeedError, match=cause):
        await read(server, kind)


async def test_a_feed_that_hangs_is_given_up(server):
    server.answer = HANGS
    with pytest.raises(FeedError, match="did not answer"):
        await read(server, timeout=0.1)


async def test_a_server_with_its_own_authority_needs_ca_file(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=feed -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with closing(Server(tls)) as server:
        server.answer = GOOD
        with pytest.raises(FeedError, match="certificate"):
            await read(server)
        trusted = DowntimeFeed(type="topology", url=server.url, ca_file=certificate)
        assert len((await reader.read(trusted, NOW)).outages) == 1


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"end": "soon"}, 'the downtime 7 cannot be read: its end, "soon", is not a time'),
        ({"end": "Dec 31, 9999 23:59 -0500"}, "is not a time"),
        ({"end": NOW - 60, "start": END}, "ends before it starts"),
        ({"severity": "Dire"}, 'severity "Dire" is unknown'),
        ({"services": []}, "names no service"),
        ({"id": ""}, "a downtime cannot be read: it has no id"),
        ({"host": "", "name": ""}, "names no host"),
    ],
)
def test_a_bad_record_keeps_its_earlier_version_and_costs_no_other(keys, problem):
    good = {"host": "ce1", "start": NOW, "end": END}
    known = page("topology", topology(downtime(**good), downtime("withdrawn", NOW, END, id=8))).outages
    reading = page("topology", topology(downtime(**good | keys), downtime("new", NOW, END, id=9)))
    assert problem in reading.problem
    assert {each.host: each.until for each in reading.after(known)} == {"ce1": END, "new": END}


def test_an_announcements_text_is_one_short_line_of_printable_characters():
    text = "<b>Power</b>\n\twork\x9b31m\u202e " + "x" * 5000
    [outage] = page("topology", topology(downtime("ce", NOW, END, text=text))).outages
    assert outage.text.startswith("<b>Power</b> work 31m xxx") and len(outage.text) == 300
