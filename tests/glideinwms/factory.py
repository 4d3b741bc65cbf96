"""A factory's configuration and files, as far as the broker reads them."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from typer.testing import CliRunner

from broker.cli import app
from broker.parts import load_config
from tests.engine.test_credentials import proxy
from tests.glideinwms.frontend import token

PARKED = "parked@grid"
CLIENT = "astro:frontend"
SAMPLE = Path(__file__).parent / "sample"
SHARED = Path(__file__).parents[3] / "shared" / "data"
OSG = SHARED / "osg-factory"
needs_shared = pytest.mark.skipif(not OSG.exists(), reason="the OSG factory's configuration is not here")


def run_import(output, *arguments):
    return CliRunner().invoke(app, ["import", "glideinwms", *map(str, arguments), "--output", str(output)])


def imported(output, *arguments):
    """The configuration, and each note's text with what it is about."""
    result = run_import(output, *arguments, "--json")
    assert result.exit_code == 0, result.output
    notes = {note["text"]: note["about"] for note in json.loads(result.stdout)["notes"]}
    return load_config(output / "broker.toml"), notes


def about(notes, words):
    (found,) = [subjects for text, subjects in notes.items() if words in text]
    return found


def sha1(text):
    return hashlib.sha1(text.encode()).hexdigest()


def reconfig(folder, stamp="aaaaaa", url="http://east.invalid/stage"):
    """Leaves a work directory and a staging area, and returns the XML that names them."""
    work, stage = folder / "work", folder / "stage"
    main = {
        f"description.{stamp}.cfg": (
            f"signature \tsignature.{stamp}.sha1\nfile_list \tfile_list.{stamp}.lst\n"
        ),
        f"file_list.{stamp}.lst": (
            f"constants.cfg \tconstants.{stamp}.cfg \tregular\ncat_consts.sh \tcat_consts.{stamp}.sh \texec\n"
        ),
        f"constants.{stamp}.cfg": "GLIDEIN_Country \tCH\n",
        f"cat_consts.{stamp}.sh": "#!/bin/sh\n",
    }
    signature = "# File\n" + "".join(f"{sha1(text)}  {name}\n" for name, text in main.items())
    signatures = f"# File\n{'2' * 40}  d.cfg  entry_old\n{sha1(signature)}  description.{stamp}.cfg  main\n"
    xml = (SAMPLE / "glideinWMS.xml").read_text().replace("http://east.invalid/stage", url)
    files = {
        work / "glidein_startup.sh": "#!/bin/sh\n",
        work / "signatures.sha1": signatures,
        work / "params.cfg": "GLIDEIN_Factory_Collector \t'watch.invalid'\n",
        stage / f"signature.{stamp}.sha1": signature,
        **{stage / name: text for name, text in main.items()},
        folder / "glideinWMS.xml": xml.replace("/srv", str(folder)),
        folder / "config.d" / "10-more.xml": (SAMPLE / "config.d" / "10-more.xml").read_text(),
    }
    for path, text in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    stage.chmod(0o777)
    work.chmod(0o777)
    (work / "glidein_startup.sh").chmod(0o755)
    return folder / "glideinWMS.xml"


class _Files(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503) if self.server.down else super().do_GET()

    def log_message(self, *arguments):
        pass


@contextmanager
def web_server(folder):
    """Serves the folder on loopback at `url`, unless `down` is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder)) as server:
        server.url, server.down = f"http://127.0.0.1:{server.server_port}", False
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def startup_result(detail, test="main/check.sh", node="wn7.example"):
    """The parts of glidein_startup.sh's last output that the broker reads. An early failure has no test."""
    metric = f'<metric name="TestID" uri="local">{test}</metric>' if test else ""
    lead = f"Validation failed in {test}.\n\n" if test else ""
    return f"""=== XML description of glidein activity ===
<OSGTestResult id="glidein_startup.sh">
  <operatingenvironment><env name="hostname">{node}</env></operatingenvironment>
  <result><status>ERROR</status>{metric}</result>
  <detail>
     {lead}{detail}
  </detail>
</OSGTestResult>
=== End XML description of glidein activity ===
"""


def submit_as_factory(grid, name, entry, count, group="main", submit_file="job.condor", more=""):
    attributes = {
        "GlideinFactory": name,
        "GlideinName": "v1",
        "GlideinEntryName": entry,
        "GlideinClient": f"astro.{group}",
        "GlideinFrontendName": CLIENT,
        "GlideinSecurityClass": "frontend",
        "GlideinCredentialIdentifier": "ABCD1234",
        "GlideinEntrySubmitFile": f"entry_{entry}/{submit_file}",
    }
    lines = [
        *("universe = grid", "grid_resource = condor ce.invalid ce.invalid:9619", "executable = /bin/true"),
        *(f'+{key} = "{value}"' for key, value in attributes.items()),
        *("+Owner = undefined", more, f"queue {count}\n"),
    ]
    grid.run("condor_submit", "-name", PARKED, "-", user="pilot", input="\n".join(lines))


def queue(grid, name):
    jobs = grid.condor_q(name, schedd=PARKED)
    return {(job["ClusterId"], job["ProcId"]): job["JobStatus"] for job in jobs}


def own_credentials(folder):
    (folder / "token").write_text(token())
    (folder / "proxy").write_text(proxy(time.time() + 86400))
