"""Which pilots are accounted, under which site, and when their records are final."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest

from broker.accounting.export.runs import runs_of
from broker.accounting.export.service import Exports, findings
from broker.backends import BackendError
from broker.config.errors import ConfigError
from broker.daemon.retention import prune
from broker.engine.parts import Parts
from broker.simulator.standins import ModelBackend
from broker.store import history
from tests.engine.rig import HEAD, Rig, simulated

APEL = '[accounting.apel]\ndirectory = "outgoing"\n'
SITE = 'accounting = { site = "EXAMPLE", hepscore23 = 12.5 }\n'
CE = 'htcondor.grid_resource = "condor ce.example.org ce.example.org:9619"\n'


@pytest.fixture
def rig(tmp_path, monkeypatch):
    async def at_once(function, *arguments):
        return function(*arguments)

    monkeypatch.setattr("asyncio.to_thread", at_once)  # Virtual time would not wait for a thread.
    monkeypatch.setattr("tests.engine.rig.HEAD", HEAD.replace('"10s"', '"1m"\nretention = "1h"'))
    monkeypatch.setattr("tests.engine.rig.Parts", partial(Parts, services=[Exports]))
    return Rig(tmp_path)


async def start_one(rig, entry="e"):
    """It runs for ten minutes."""
    await rig.ask(1, entry=entry, total=1)
    rig.site(entry=entry, slots=1, runtime=600)
    await rig.ask(0, entry=entry)


def runs(rig):
    ended, _ = rig.store.transact(partial(history.ended_after, cursor=history.Cursor(), count=100))
    return runs_of(ended)


@pytest.mark.parametrize(
    ("text", "sent"),
    [
        ("", True),
        ('htcondor.grid_resource = "batch slurm"\n', True),
        (CE, False),
        ('htcondor.grid_resource = "ARC ce.example.org"\n', False),
        ('htcondor.submit.grid_resource = "arc ce.example.org"\n', False),
        (f"{CE}accounting.enabled = true\n", True),
        ("accounting.enabled = false\n", False),
    ],
)
@simulated
async def test_pilots_behind_a_ce_are_left_out_unless_the_entry_says_otherwise(rig, text, sent):
    await rig.start(f"{SITE}[entries.e]\n{text}")
    await start_one(rig)
    await rig.wait(700)
    assert (len(rig.rows()), len(runs(rig))) == (1, sent)
    await rig.stop()


@pytest.mark.parametrize(
    "later",
    [
        '[entries.f]\nformer_names = ["e"]',
        f"[entries.e]\n{CE}",
        '[entries.e]\naccounting = { site = "OTHER", hepscore23 = 1 }',
        "",
    ],
    ids=["renamed", "behind a CE", "another site", "removed"],
)
@simulated
async def test_a_pilot_keeps_what_it_was_sent_with_whatever_becomes_of_its_entry(rig, later):
    sub_entry = "sub_entries.default.accounting.hepscore23 = 20\n"
    await rig.start(f'[clients.c]\nvo = "astro"\n[entries.e]\n{SITE}{sub_entry}')
    await start_one(rig)
    await rig.restart(later)
    await rig.wait(700)
    assert [(run.site, run.hepscore23, run.vo, run.end - run.start) for run in runs(rig)] == [
        ("EXAMPLE", 20, "astro", 600)
    ]
    await rig.stop()


@simulated
async def test_a_new_site_counts_for_live_pilots_but_not_for_history_or_those_sent_to_a_ce(rig):
    await rig.start(f"[entries.ended]\n[entries.live]\n[entries.ce]\n{CE}")
    await start_one(rig, "ended")
    await rig.wait(700)
    await start_one(rig, "live")
    await start_one(rig, "ce")
    await rig.engine.reload(rig.load(f"{SITE}[entries.ended]\n[entries.live]\n[entries.ce]"))
    await rig.wait(700)
    assert [row.outcome for row in rig.rows()] == ["completed"] * 3
    assert [(run.pilot.place.entry, run.vo) for run in runs(rig)] == [("live", "c")]
    await rig.stop()


class LateCpuTime(ModelBackend):
    """As Slurm. `accounting` is "hangs", "fails", "lags" or "knows"."""

    accounting = "knows"
    asked = ()

    async def outcomes(self, pilots):
        return {ref: replace(end, provisional=True) for ref, end in (await super().outcomes(pilots)).items()}

    async def cpu_times(self, endings):
        type(self).asked += tuple(endings)
        if self.accounting == "hangs":
            await asyncio.Event().wait()
        if self.accounting == "fails":
            raise BackendError("sacct ended with status 1")
        return dict.fromkeys(endings, 590) if self.accounting == "knows" else {}


@pytest.fixture
def late(rig):
    rig.backend_type = type("Own", (LateCpuTime,), {})
    return rig.backend_type


@pytest.mark.parametrize(
    ("phases", "cpu_time"),
    [
        ([("lags", 0.5), ("knows", 0.1)], 590),
        ([("lags", 0.5), ("lags", 1.1)], None),
        ([("fails", 3), ("lags", 0.5), ("knows", 0.1)], 590),
        ([("fails", 23), ("fails", 1.5)], None),
    ],
)
@simulated
async def test_a_record_waits_for_its_cpu_time_across_outages_and_restarts(rig, late, phases, cpu_time):
    await rig.start(f"[entries.e]\n{SITE}")
    await start_one(rig)
    for late.accounting, hours in phases:
        assert runs(rig) == []
        await rig.restart()
        await rig.wait(hours * 3600)
    assert [run.pilot.ending.cpu_time for run in runs(rig)] == [cpu_time]
    await rig.stop()


@simulated
async def test_accounting_that_hangs_delays_no_pilot_and_a_dropped_back_end_keeps_no_record(rig, late):
    late.accounting = "hangs"
    await rig.start(f"[entries.e]\n{SITE}")
    for _ in range(2):
        await start_one(rig)
        await rig.wait(900)
    assert ([row.outcome for row in rig.rows()], runs(rig)) == (["completed"] * 2, [])
    await rig.stop()
    rig.path.write_text('[broker]\nname = "test"\nstate_dir = "state"')
    await rig.start()
    await rig.wait(120)
    assert [run.pilot.ending.cpu_time for run in runs(rig)] == [None] * 2
    await rig.stop()


@simulated
async def test_cpu_time_is_asked_for_only_once_an_entry_has_a_site(rig, late):
    await rig.start("[entries.e]")
    await start_one(rig)
    await rig.wait(900)
    await start_one(rig)
    await rig.engine.reload(rig.load(f"[entries.e]\n{SITE}"))
    await rig.wait(900)
    assert [(run.pilot.ref, run.cpu_time) for run in runs(rig)] == [(ref, 590) for ref in late.asked] != []
    assert len(rig.rows()) == 2
    await rig.stop()


@simulated
async def test_a_failing_destination_is_a_fault_and_retention_keeps_what_it_lacks(rig):
    await rig.start(f"[entries.e]\n{SITE}{APEL}")
    await start_one(rig)
    await rig.wait(3 * 3600)
    await prune(rig.engine)
    directory = rig.path.with_name("outgoing")
    assert [fault[1:3] for fault in rig.ledger.faults] == [
        (f"APEL at {directory}", "No such file or directory")
    ]
    assert len(rig.rows()) == 1
    directory.mkdir()
    await rig.wait(600)
    await prune(rig.engine)
    assert (list(rig.ledger.faults), rig.rows(), len(list(directory.glob("[0-9a-f]*/*")))) == ([], [], 1)
    await rig.stop()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"entries.e.accounting.site: is missing(.|\n)*entries.e.accounting.hepscore23: is missing"),
        ('accounting.site = "S"\nsub_entries.a = {}', "sub_entries.a.accounting.hepscore23: is missing"),
        ('accounting = { site = "A B", hepscore23 = 1 }', "is not a name"),
        ('accounting = { site = "None", hepscore23 = 1 }', "for no value"),
        ('accounting = { site = "S", hepscore23 = 0 }', "hepscore23: must be greater"),
        (f"{SITE}pilot.whole_node = true", "set pilot.cpus"),
        (f'{SITE}[accounting.auditor]\nurl = "http://h"\nca_file = "ca"', "need an https url"),
        (
            f'{SITE}[accounting.auditor]\nurl = "https://h"\ncert_file = "c"',
            "cert_file and key_file together",
        ),
    ],
)
def test_check_names_what_accounting_lacks(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        Rig(tmp_path).load(f"{APEL}[entries.ce]\n{CE}[entries.e]\n{text}")


async def test_a_live_check_tries_each_destination_and_writes_nothing(tmp_path):
    (tmp_path / "outgoing").mkdir()
    servers = '[accounting.auditor]\nurl = "http://127.0.0.1:1"\n[export]\nurl = "http://127.0.0.1:1"'
    found = await findings(Rig(tmp_path).load(APEL + servers))
    problems = {each.subject.split()[0]: bool(each.problem) for each in found}
    assert problems == {"APEL": False, "AUDITOR": True, "OpenSearch": True}
    assert list((tmp_path / "outgoing").iterdir()) == []
