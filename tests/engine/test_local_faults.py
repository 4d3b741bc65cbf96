"""A fault on the broker's machine is reported once, and no site pays for it."""

import errno
import os
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from broker import parts
from broker.engine.parts import Parts
from broker.engine.staging import Stager
from broker.model.pilots import Place
from broker.model.staging import blamed_on
from broker.simulator.standins import model_batch
from broker.store import tables
from tests.engine.rig import simulated
from tests.waiting import eventually_async

ENTRIES = [f"e{number}" for number in range(100)]
STATIC = '[[demand]]\ntype = "static"\nclient = "{}"\nentry = "{}"\nidle = 2\n'


def failing_for(disk, client):
    def stage(backend, batch):
        disk.tries += 1
        if disk.full and batch.place.client == client:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(backend.log_dir(batch.id)))

    return stage


@simulated
async def test_a_full_disk_is_one_fault_for_a_hundred_sites_and_clears_by_itself(rig):
    disk = SimpleNamespace(full=True, tries=0)
    rig.stage = failing_for(disk, "c")
    with capture_logs() as log:
        await rig.start("".join(f"[entries.{name}]\n{STATIC.format('c', name)}" for name in ENTRIES))
        await rig.wait(100)
    assert [line["event"] for line in log if line["log_level"] != "info"] == ["staging fails"]
    assert sum("No space left" in str(line) for line in log) == 1
    [fault] = rig.ledger.faults
    text = (
        f"a local fault holds back pilots: {rig.path.parent}/state cannot be written: No space left on device"
    )
    assert (fault.text, fault.entries) == (text, set(ENTRIES))
    assert {(rig.reason(name).code, rig.reason(name).text) for name in ENTRIES} == {("staging", text)}
    assert not (rig.jobs() or rig.ledger.health.backed_off() or rig.ledger.event_counts)
    assert len(rig.rows(tables.batches)) == 100 and disk.tries <= 100 * 21

    disk.full = False
    await rig.wait(6)
    assert (rig.spread("entry"), list(rig.ledger.faults)) == (dict.fromkeys(ENTRIES, 2), [])


@simulated
async def test_a_fault_in_one_clients_files_spares_the_others_and_goes_with_its_entry(rig):
    rig.stage = failing_for(SimpleNamespace(full=True, tries=0), "c")
    await rig.start("[entries.e]\n" + STATIC.format("c", "e") + STATIC.format("d", "e"))
    await rig.wait(10)
    assert (rig.spread("client"), rig.reason().code) == ({"d": 2}, "staging")
    await rig.engine.reload(rig.load("[entries.f]\n"))
    await rig.wait(10)
    assert not list(rig.ledger.faults)


@simulated
async def test_a_file_that_a_batch_is_made_from_is_a_local_fault_too(rig, tmp_path):
    settings = tmp_path / "settings"

    def make_batch(*arguments):
        with blamed_on(settings, "cannot be read"):
            settings.read_bytes()
        return model_batch(*arguments)

    rig.make_batch = make_batch
    await rig.start("[entries.e]\n" + STATIC.format("c", "e"))
    await rig.wait(60)
    assert (rig.reason().code, rig.ledger.health.backed_off()) == ("staging", [])
    settings.touch()
    await rig.wait(5)
    assert len(rig.jobs()) == 2


@simulated
async def test_pilots_that_fail_in_an_outage_of_the_staging_area_do_not_count_against_their_site(rig):
    await rig.start("[entries.e]\n")
    await rig.ask(5)
    rig.ledger.staging.begin_outage("the web server is down", {"e"}, rig.clock.time())
    rig.site(slots=5, runtime=60, failures=1)
    await rig.wait(200)
    assert rig.ledger.event_counts["e", "failed"] == 5
    assert (rig.jobs(), rig.reason().code, rig.ledger.health.backed_off()) == ([], "staging", [])
    rig.ledger.staging.end_outage(rig.clock.time())
    await rig.wait(200)
    assert rig.ledger.health.backed_off()


def real_stager(rig, executable, backend="type = 'htcondor'", more=""):
    entry = f"[entries.e]\nbackend = 'b'\npilot.executable = '{executable}'\n{more}"
    config = rig.load(f"[backends.b]\n{backend}\n{entry}")
    rig.make_engine(config)
    real = Parts(parts.make_backend, parts.make_sources, parts.make_batch)
    stager = Stager(parts.make_backend(config, "b"), rig.ledger, real)
    return stager, stager.make_batch(Place("b", "e", "default", "c"), 1, "1" * 16)


@pytest.mark.parametrize(
    ("name", "backend", "more", "expected"),
    [
        ("missing", "htcondor", "", "cannot be read: No such file or directory"),
        ("missing", "slurm", "", "cannot be read: No such file or directory"),
        ("folder", "htcondor", "", "is not a file"),
        ("plain", "local", "", "is not an executable file"),
        ("plain", "htcondor", "", None),
        ("missing", "htcondor", "htcondor.submit.transfer_executable = false", None),
    ],
)
async def test_an_executable_is_tried_as_its_back_end_needs_it(rig, tmp_path, name, backend, more, expected):
    (tmp_path / "folder").mkdir()
    (tmp_path / "plain").write_text("#!/bin/sh\n")
    stager, batch = real_stager(rig, tmp_path / name, f"type = '{backend}'", more)
    assert await stager.stage(batch) == (expected and f"{tmp_path / name} {expected}")


@pytest.mark.parametrize(("backend", "is_fault"), [("htcondor", False), ("slurm", True)])
async def test_a_schedd_may_open_an_executable_that_the_sandbox_hides(rig, monkeypatch, backend, is_fault):
    hidden, stat = Path("/home/astro/pilot.sh"), Path.stat
    stager, batch = real_stager(rig, hidden, f"type = '{backend}'")

    def sandboxed(path, **keys):  # No mode closes a folder to root, who may be running the tests.
        if path == hidden:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return stat(path, **keys)

    monkeypatch.setattr(Path, "stat", sandboxed)
    assert await stager.stage(batch) == (f"{hidden} cannot be read: Permission denied" if is_fault else None)


@pytest.mark.parametrize(
    ("resource", "content", "expected"),
    [
        ("arc ce.invalid", " a.b.c\r\n\r\n", ""),
        ("arc ce.invalid", "# for astro\na.b.c\n", "holds more than the token"),
        ("arc ce.invalid", "\ufeffa.b.c\n", "holds a byte order mark"),
        ("condor ce.invalid ce.invalid:9619", "# for astro\na.b.c\n", ""),
        ("condor ce.invalid ce.invalid:9619", "\ufeffa.b.c\n", "holds a byte order mark"),
    ],
)
async def test_a_token_file_that_a_ce_would_misread_is_a_local_fault(rig, resource, content, expected):
    (token := rig.path.parent / "token").write_text(content)
    more = f"htcondor.grid_resource = '{resource}'\ncredentials.scitoken_file = '{token}'"
    stager, batch = real_stager(rig, "/bin/true", more=more)
    await rig.engine.credentials.read(rig.engine.credentials.in_file)
    await eventually_async(lambda: rig.ledger.credentials[token, "scitoken"].version)
    assert (await stager.stage(batch) or "").partition(",")[0] == (expected and f"{token} {expected}")


async def test_a_file_system_that_hangs_takes_one_thread(rig):
    stager, batch = real_stager(rig, "/bin/true", "type = 'htcondor'\ntimeout = '1s'")
    answers, calls = threading.Event(), []
    batch = replace(batch, prepare=lambda: (calls.append(1), answers.wait(60)))
    try:
        faults = {await stager.stage(batch) for _ in range(3)}
    finally:
        answers.set()
    assert faults == {"/bin/true or a file that goes with it gave no answer in 1s"} and len(calls) <= 1
