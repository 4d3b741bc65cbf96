"""The wheel, installed away from the checkout with only what it declares. Nothing is downloaded."""

import re
import shutil
import subprocess
import sys
import venv
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

from tests.grid import ROOT
from tests.waiting import eventually


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source, environment):
    wheels = environment / "wheels" / source.name
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", wheels, source)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    run(*pip, "install", "--no-index", *wheels.glob("*.whl"))


def dependencies(package, extras=()):
    for requirement in map(Requirement, package.requires or ()):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield (needed := distribution(requirement.name))
            yield from dependencies(needed, requirement.extras)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    [site_packages] = folder.glob("lib/*/site-packages")
    borrowed = {
        package.locate_file(top)
        for package in dependencies(distribution("pilot-broker"))
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}
    }
    for path in borrowed:
        (site_packages / path.name).symlink_to(path)
    install(ROOT, folder)
    found = run(folder / "bin" / "python", "-c", "import broker; print(broker.__file__)", cwd=folder)
    assert found.startswith(str(site_packages))
    return folder


def test_the_installed_broker_runs_the_demo(environment, daemons, scratch):
    shutil.copy(ROOT / "etc" / "demo-pilot.sh", scratch)
    demo = (ROOT / "etc" / "demo.toml").read_text()
    daemon = daemons(demo, command=environment / "bin" / "pilot-broker").start()

    def pilots_flow():
        entries = daemon.status()["entries"].values()
        assert sum(entry["idle"] for entry in entries) and sum(entry["running"] for entry in entries)
        assert daemon.rows("SELECT id FROM pilots WHERE outcome = 'completed'")

    eventually(pilots_flow)
    assert len(daemon.rows("SELECT DISTINCT entry, client FROM pilots")) == 4
    assert daemon.request("GET", "/")[0] == 200
    suggested = re.findall(r"'  pilot-broker ([\w ]+?) +#", (ROOT / "Makefile").read_text())
    answers = {line: daemon.command(*line.split()) for line in suggested}
    assert {line: done.stderr for line, done in answers.items() if done.returncode} == {}
    assert "max_" in answers["why south"].stdout


def test_the_installed_broker_writes_its_service_and_a_first_configuration(environment, tmp_path, program):
    command = environment / "bin" / "pilot-broker"
    unit = tmp_path / "etc/systemd/system/pilot-broker.service"
    run(command, "install-service", "--root", tmp_path, cwd="/", umask=0o077)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o644, 0o755}
    assert f'ExecStart="{command}" run\n' in unit.read_text()
    assert "/opt/" not in unit.read_text()
    run(program("systemd-analyze"), "verify", "--recursive-errors=no", unit)
    run(program("systemd-sysusers"), "--root", tmp_path)
    assert ":/var/lib/pilot-broker:" in (tmp_path / "etc/passwd").read_text()
    for name in (
        "drop-ins/local.conf",
        "drop-ins/setuid.conf",
        "grafana-dashboard.json",
        "kubernetes.yaml",
        "prometheus-alerts.yml",
    ):
        assert (tmp_path / "usr/local/share/pilot-broker" / name).read_text() == (
            ROOT / "deploy" / name
        ).read_text()
    run(command, "init", "slurm", "--config", tmp_path / "broker.toml", cwd="/")
    assert "[backends.slurm]" in (tmp_path / "broker.toml").read_text()


def test_the_plug_in_of_the_manual_installs_and_runs(environment, daemons, scratch):
    package, spool = scratch / "package", scratch / "spool"
    package.mkdir()
    spool.mkdir()
    page = (ROOT / "docs" / "plugins.md").read_text().replace("/tmp/spool", str(spool))
    for name, code in re.findall(r"^`(\S+)`\n\n```\w+\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        (package / name).write_text(code)
    install(package, environment)
    config = (package / "broker.toml").read_text()
    daemon = daemons(config, command=environment / "bin" / "pilot-broker").start()

    eventually(lambda: len(list(spool.glob("*=*/*.queued"))) == 3)
    assert run("sh", package / "worker.sh") == "hello from a pilot\n" * 3
    eventually(lambda: len(daemon.rows("SELECT id FROM pilots WHERE outcome = 'completed'")) == 3)
    daemon.reaches("north", idle=3, total=3)

    daemon.config["entries"]["north"]["excess_grace"] = "0s"
    daemon.config["demand"][0]["idle"] = 0
    daemon.reload()
    eventually(lambda: not list(spool.iterdir()))
