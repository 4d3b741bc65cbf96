"""Real pilots print their environment, where a site's or an operator's setting would pass the daemon's on."""

import subprocess

import pytest

from broker.backends.htcondor import HTCondorBackend, HTCondorOptions, HTCondorSettings
from broker.backends.lsf import LsfBackend, LsfOptions, LsfSettings
from broker.backends.slurm import SlurmBackend, SlurmOptions
from tests.backends.commands import wrap
from tests.backends.contract import Driver, Site
from tests.backends.lsf.conftest import StandIns
from tests.grid import TOOL


@pytest.fixture
async def printed(scratch, broker_name, monkeypatch):
    """The environment of one pilot at a site, with secrets in the daemon's."""
    for name in ("PGPASSWORD", "PILOT_BROKER_TOKEN", "SSH_AUTH_SOCK"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("LANG", "C.utf8")

    async def printed(*site):
        driver = Driver(Site(*site), broker_name, scratch / "state")
        try:
            [logs] = (await driver.run(driver.batch("env"))).values()
        finally:
            await driver.close()
        assert "LANG=C.utf8\n" in logs.stdout
        return logs.stdout

    return printed


async def test_send_env_sends_no_secret_to_a_slurm_pilot(sshd, as_pilot, printed):
    settings = SlurmBackend.Settings(type="slurm", ssh=["-o", "SendEnv=*", *sshd.ssh])
    options = SlurmOptions(arguments=("--export=ALL,http_proxy=squid",))
    environment = await printed(SlurmBackend, settings, options)
    assert "hunter2" not in environment
    assert "http_proxy=squid\n" in environment


async def test_under_sudo_a_command_gets_what_it_needs_and_its_pilot_no_secret(
    grid, program, scratch, printed, monkeypatch
):
    lsf = StandIns(scratch / "lsf")
    (lsf.bin / "sudo").write_text(  # The real one's secure_path does not have the stand-ins.
        f'#!/bin/sh\nshift 3\nexec {program("sudo")} -E -u pilot env "PATH=$PATH" "$@"\n'
    )
    (lsf.bin / "sudo").chmod(0o755)
    monkeypatch.setenv("PATH", str(lsf.bin), prepend=":")
    needed = {"LSF_ENVDIR": "/lsf/conf", "KRB5CCNAME": "KCM:"}
    for name, value in (needed | {"SLURM_JWT": "hunter2"}).items():
        monkeypatch.setenv(name, value)
    wrap(lsf.bin, "bsub", f'env >{scratch}/seen; real "$@"')
    assert "hunter2" not in await printed(
        LsfBackend, LsfSettings(type="lsf", sudo_user="pilot"), LsfOptions()
    )
    assert {f"{name}={value}" for name, value in needed.items()} <= set(
        (scratch / "seen").read_text().split()
    )


async def test_getenv_and_env_macros_find_no_secret(grid, as_pilot, printed):
    options = HTCondorOptions(submit={"getenv": True, "environment": '"ASKED=$ENV(PGPASSWORD)"'})
    settings = HTCondorSettings(type="htcondor", schedd="factory@grid")
    environment = await printed(HTCondorBackend, settings, options)
    assert "hunter2" not in environment and "PYTHONPATH" not in environment


def test_the_daemons_account_cannot_read_its_environment(grid, daemons):
    daemon = daemons({}).start()
    # With the daemon's own capability, so that only the daemon's choice stands in the way.
    read = subprocess.run(
        [TOOL, "as-pilot", "cat", f"/proc/{daemon.process.pid}/environ"], capture_output=True
    )
    assert b"Permission denied" in read.stderr
