import ast
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from tests.daemon import Daemon
from tests.grid import ROOT
from tests.packaging.machine import CONFIG, UNIT, run

pytestmark = pytest.mark.timeout(1800)  # The first test waits for the build.

BUNDLE = "usr/lib/pilot-broker"
STALE = f"{BUNDLE}/lib/python3.11/site-packages/broker/stale.py"


@pytest.fixture
def deb(dist):
    [path] = dist.glob("*.deb")
    return path


def older_than(deb, folder):
    """The same package with a lower version and one more file."""
    tree = folder / "older"
    run("dpkg-deb", "--raw-extract", deb, tree)
    control = tree / "DEBIAN/control"
    control.write_text(re.sub(r"(?m)^Version: .*", "Version: 0", control.read_text()))
    (tree / STALE).touch()
    run("dpkg-deb", "-Znone", "--build", tree, folder / "older.deb")
    shutil.rmtree(tree)
    return folder / "older.deb"


def test_the_deb_keeps_pilots_queued_across_an_upgrade_and_a_purge_keeps_state(
    deb, machine, grid, scratch, broker_name
):
    machine.run("dpkg", "--force-unsafe-io", "--install", older_than(deb, scratch))
    machine.set_up_as_the_manual_says()
    assert machine.run("systemd-analyze", "verify", f"/{UNIT}") == ""
    edited = (machine / CONFIG).read_text()

    # The grid's jobs belong to its own account, and their files must lie in /tmp.
    command = scratch / "pilot-broker"
    as_pilot = ["setpriv", "--reuid=pilot", "--regid=pilot", "--clear-groups", "--no-new-privs"]
    words = [*machine.inside, f"CONDOR_CONFIG={grid.environment['CONDOR_CONFIG']}", *as_pilot, "pilot-broker"]
    command.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    command.chmod(0o755)
    entry = {
        "backend": "factory",
        "limits": {"max_idle": 5, "max_total": 5},
        "pilot": {"executable": "/etc/pilot-broker/pilot.sh"},
        "htcondor": {"grid_resource": grid.ce},
    }
    config = {
        "backends": {"factory": {"type": "htcondor", "schedd": "parked@grid"}},
        "entries": {"north": entry},
    }
    daemon = Daemon(scratch, broker_name, config, command=command)

    def queued():
        return {(job["ClusterId"], job["ProcId"]) for job in grid.condor_q(broker_name, schedd="parked@grid")}

    with ExitStack() as cleanup:
        cleanup.callback(lambda: print(daemon.log[-8000:]))
        cleanup.callback(daemon.kill)
        daemon.start()
        assert daemon.command("request", "set", "astro", "north", "--idle", "3").returncode == 0
        daemon.reaches("north", idle=3)
        first = queued()
        assert len(first) == 3

        machine.set_service("active")
        machine.run("dpkg", "--force-unsafe-io", "--unpack", shutil.copy(deb, scratch))
        assert machine.systemctl_calls() == ["stop"]
        assert "did not start" not in machine.run("dpkg", "--configure", "pilot-broker")
        assert machine.systemctl_calls() == ["daemon-reload", "start"]
        assert not (machine / STALE).exists()
        assert (machine / CONFIG).read_text() == edited
        assert machine.is_enabled() and machine.has_its_state()
        daemon.kill()
        daemon.start()
        assert [each["idle"] for each in daemon.api("GET", "/requests")["requests"]] == [3]
        assert daemon.command("request", "set", "astro", "north", "--idle", "9").returncode == 0
        daemon.reaches("north", idle=5)
        assert len(queued()) == 5 and first < queued()

    def script(name, *arguments):
        return machine.run(f"/var/lib/dpkg/info/pilot-broker.{name}", *arguments)

    script("preinst", "upgrade")
    script("postinst", "abort-upgrade")
    assert machine.systemctl_calls() == ["stop", "start"]

    machine.set_service("inactive")
    script("preinst", "upgrade")
    script("postinst", "configure", "0")
    assert machine.systemctl_calls() == ["daemon-reload"]

    machine.run("dpkg", "--remove", "pilot-broker")
    assert machine.systemctl_calls() == ["stop", "daemon-reload"]
    assert not (machine / BUNDLE).exists()
    assert (machine / CONFIG).read_text() == edited
    assert "/var/lib/pilot-broker" in machine.run("dpkg", "--purge", "pilot-broker")
    assert machine.has_its_state() and not machine.is_enabled()


@pytest.fixture(scope="module")
def unpacked(dist):
    with tempfile.TemporaryDirectory(prefix="pilot-broker unpacked ", dir="/tmp") as folder:
        run("dpkg-deb", "--extract", *dist.glob("*.deb"), folder)
        yield Path(folder)


def test_the_deb_runs_where_it_is_unpacked_whatever_python_the_caller_has(unpacked, tmp_path):
    for name in ("broker.py", "typer.py"):
        (tmp_path / name).write_text("raise SystemExit(3)")
    foreign = {"PYTHONPATH": tmp_path, "PYTHONHOME": tmp_path, "PATH": tmp_path}
    before = set(unpacked.rglob("*"))
    printed = run(
        unpacked / "usr/bin/pilot-broker", "check", "--config", unpacked / CONFIG, env=foreign, cwd=tmp_path
    )
    assert "is valid" in printed
    assert set(unpacked.rglob("*")) == before


def names_used(source):
    """Each as its module and its name."""
    nodes = list(ast.walk(ast.parse(source)))
    modules = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, each.name) for each in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield node.value.id, node.attr


def test_the_bundled_python_has_every_standard_function_that_the_broker_uses(unpacked):
    """It is built for an old C library, and so lacks some that this Python has."""
    used = {each for path in (ROOT / "broker").rglob("*.py") for each in names_used(path.read_text())}
    lines = [f"from {module} import {name}" for module, name in used if module in sys.stdlib_module_names]
    assert "from os import getpid" in lines
    run(unpacked / BUNDLE / "bin/python3", "-IB", "-c", "\n".join(lines))


@pytest.fixture
def https(scratch):
    """The address of a server with a certificate of its own, and that certificate."""
    key, certificate = scratch / "key", scratch / "certificate"
    run(
        *("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate),
        *("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:  # It answers with 501.
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


def test_the_bundle_trusts_the_authorities_of_debian_and_of_red_hat(unpacked, machine, https):
    url, certificate = https

    def answer():
        command = [*machine.inside, unpacked / "usr/bin/pilot-broker", "status", "--url", url]
        return subprocess.run(command, capture_output=True, text=True).stderr

    assert "is not trusted" in answer()
    hashed = run("openssl", "x509", "-noout", "-hash", "-in", certificate).strip()
    for path in (f"etc/ssl/certs/{hashed}.0", "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"):
        (machine / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(certificate, machine / path)
        assert "501" in answer()
        (machine / path).unlink()


def test_the_bundle_has_the_pinned_versions_and_nothing_of_the_machine_that_built_it(unpacked, dist):
    [site_packages] = (unpacked / BUNDLE).glob("lib/*/site-packages")
    found = {canonicalize_name(each.name): each.version for each in distributions(path=[site_packages])}
    lines = re.findall(r"(?m)^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text())
    pins = {canonicalize_name(name): version for name, version in lines}
    assert found.pop("pilot-broker") and "psycopg-binary" in found
    assert found == {name: pins.get(name) for name in found}
    assert [
        path for path in site_packages.rglob("*.py") if not any(path.parent.glob(f"*/{path.stem}.*.pyc"))
    ] == []

    paths = [f"{folder}/".encode() for folder in (ROOT / "broker", ROOT / ".venv", dist)] + [b"/tmp/tmp."]
    texts = ((path, path.read_bytes()) for path in unpacked.rglob("*") if path.is_file())
    assert [path for path, text in texts if any(each in text for each in paths)] == []
    for name in ("openssl", "python"):
        assert list((unpacked / BUNDLE).glob(f"licences/{name}-*/LICENSE*"))
    for name in ("htcondor", "psycopg_binary", "cryptography"):  # As packaging/copyright says.
        assert list(site_packages.glob(f"{name}-*/sboms/*"))


def test_a_build_names_every_program_that_it_lacks(tmp_path):
    for name in ("bash", "dirname", "realpath", "dpkg-deb", "objdump"):
        (tmp_path / name).symlink_to(shutil.which(name) or "/bin/true")
    done = subprocess.run(
        [ROOT / "packaging/build", tmp_path], env={"PATH": tmp_path}, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert re.findall(r"(\S+) is missing\. \w", done.stderr) == ["rpmbuild", "micromamba"]
