"""What the real gridmanager sends to an ARC CE, whose REST interface is a stand-in on loopback."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest

from broker.backends.htcondor import HTCondorOptions
from broker.backends.htcondor.arc import unquoted
from broker.backends.htcondor.description import problems
from broker.backends.protocol import Batch
from broker.config.tables import Credentials, PilotSettings
from broker.model.pilots import Place
from tests.waiting import eventually_async


class Rest(BaseHTTPRequestHandler):
    """It takes jobs and their files, and never starts one."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.removeprefix("/arex/rest/1.0/jobs")
        self.server.calls.append((path, self.headers["Authorization"], body))
        job = {"id": f"j{len(self.server.calls)}", "status-code": "201", "reason": "OK", "state": "PREPARING"}
        if path != "?action=new":
            job |= {"status-code": "200"}
        reply = json.dumps({"job": job}).encode()
        self.send_response(201 if self.command == "POST" else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def arc():
    with ThreadingHTTPServer(("127.0.0.1", 0), Rest) as server:
        server.calls = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


async def test_an_arc_ce_gets_the_renewed_token_the_files_and_each_runtime_environment(connect, arc, scratch):
    token, secret = scratch / "site.token", scratch / "credential_a.idtoken"
    token.write_text("first\n")
    secret.write_text("s3cret")
    submit = {"arc_rte": '"ENV/PROXY, APPS/X 1 two"', "environment": "\"NOTE='a <b'\""}
    options = HTCondorOptions(grid_resource=f"arc http://127.0.0.1:{arc.server_port}", submit=submit)
    driver = connect("factory@grid")
    batch = replace(
        driver.batch(options=options, files=(secret,)),
        pilot=PilotSettings(arguments=["a b", "c&d"], cpus=2, memory="4000MB", walltime="1h"),
        credentials=Credentials(scitoken_file=token),
    )
    [pilot] = await driver.submit(batch)

    def sent(end):
        return [(bearer, body) for path, bearer, body in arc.calls if path.endswith(end)]

    assert await eventually_async(lambda: sent(secret.name)) == [("Bearer first", b"s3cret")]
    [(_, description)] = sent("?action=new")
    job = ElementTree.fromstring(description)

    def texts(name):
        return [list(each.itertext()) for each in job.iterfind(f".//{{*}}{name}")]

    assert texts("RuntimeEnvironment") == [["ENV/PROXY"], ["APPS/X", "1", "two"]]
    assert sorted(texts("Environment")) == [["NOTE", "a <b"], ["PILOT_JOB_ID", pilot.job_id]]
    assert texts("Executable") == [[batch.executable.name, "a b", "c&d"]]
    shape = [texts(name) for name in ("WallTime", "SlotRequirement", "IndividualPhysicalMemory")]
    assert shape == [[["3600"]], [["2", "2"]], [[str(2000 * 1024**2)]]]
    assert not sent(token.name)

    token.write_text("second\n")
    await driver.backend.remove([pilot], spare_started=False)
    assert (await eventually_async(lambda: sent("?action=kill")))[0][0] == "Bearer second"


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("arc_rte", '"ENV/PROXY"', None),
        ("Batch_Queue", "a&b", "write its & as &amp;"),
        ("arc_resources", "<WallTime>60</Walltime>", "mismatched tag"),
        ("arc_resources", "<ng-adl:A>1</ng-adl:A><WallTime>60</WallTime>", None),
        ("arc_rte", "ENV/GLITE,ENV/PROXY", None),
        ("+ArcRte", '"ENV/PROXY"', None),
    ],
)
def test_what_would_spoil_arcs_job_description_is_refused(tmp_path, key, value, expected):
    options = HTCondorOptions(grid_resource="arc ce.invalid", submit={key: value})
    batch = Batch("0" * 16, Place("b", "e", "default", "c"), 1, tmp_path / "pilot", PilotSettings(), options)
    found = list(problems(batch, "test", tmp_path))
    assert [expected in each for each in found] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("typed", "sent"),
    [('"long"', "long"), ("'A/B','C'", "A/B,C"), ('"A", "B 1"', "A, B 1"), ("A it's", "A it's")],
)
def test_quotes_around_a_name_do_not_reach_the_site(typed, sent):
    keys = {"arc_rte": typed, "Batch_Queue": typed, "+ArcRte": typed}
    assert unquoted(keys) == {"arc_rte": sent, "Batch_Queue": sent, "+ArcRte": typed}
