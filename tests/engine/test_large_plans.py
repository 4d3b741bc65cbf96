"""A large plan takes time, while calls, refusals, commands and reloads go on."""

import asyncio
import threading
from collections import Counter

import pytest

from broker.backends import Refused
from broker.engine import actions, credentials, planning
from broker.model import scopes
from broker.model.controls import Closure, ClosureKind
from broker.model.requests import REST, Request
from broker.simulator.standins import ModelBackend
from broker.state.credentials import Credential
from tests.engine.rig import SECOND_BACKEND, simulated

RENAMED = '[entries.f]\nformer_names = ["e"]'


@pytest.fixture
def rig(rig, monkeypatch):
    """Every plan takes a second, and every submission 0.3."""

    async def slowly(work, *arguments):
        result = work(*arguments)
        await asyncio.sleep(1)
        return result

    class Slow(ModelBackend):
        async def submit(self, batch):
            await asyncio.sleep(0.3)
            return Refused("no") if rig.refuses(batch) else await super().submit(batch)

    monkeypatch.setattr(planning, "_SLICE", 0.5)
    monkeypatch.setattr(asyncio, "to_thread", slowly)
    rig.backend_type, rig.refuses = Slow, lambda batch: False
    return rig


def put(rig, idle, entry="e", client="c"):
    rig.ledger.demand.put(Request(REST, f"{client}/{entry}", client, entry, idle))


async def start_sending(rig, text, idle):
    """Returns while the first batch's call is under way."""
    await rig.start(text)
    await rig.wait(4)
    put(rig, idle)
    await rig.wait(1.1)
    assert rig.counts().in_doubt


@pytest.mark.parametrize("text", ["[entries.e]", RENAMED], ids=["replanned", "renamed"])
@simulated
async def test_a_batch_that_is_refused_during_a_plan_is_tried_again(rig, text):
    rig.refuses = lambda batch: batch.count > 30
    await start_sending(rig, "[entries.e]", 50)
    await rig.engine.reload(rig.load(text))
    await rig.wait(60)
    assert len(rig.jobs()) == 50


@pytest.mark.parametrize("idle", [24, 100], ids=["within the limit", "beyond it"])
@simulated
async def test_batches_sent_during_a_plan_are_not_sent_again(rig, idle):
    text = "[entries.e]\nlimits.max_idle = 40\n"
    text += "".join(f"sub_entries.{name} = {{}}\n" for name in "abcdefgh")
    await start_sending(rig, text, idle)
    await rig.engine.reload(rig.load(text))
    await rig.wait(60)
    assert set(rig.spread().values()) == {min(idle, 40) // 8}


@simulated
async def test_a_derived_limit_holds_when_a_plan_gives_its_room_to_another_client(rig):
    await start_sending(
        rig, "[entries.e]\nlimits.max_idle = 8\nsub_entries = { a = {}, b = {}, c = {}, d = {} }", 8
    )
    put(rig, 0)
    put(rig, 8, client="d")
    put(rig, 8)
    await rig.wait(60)
    assert set(rig.spread().values()) == {2}


@simulated
async def test_a_pool_tries_its_other_back_end_before_it_backs_off(rig):
    rig.refuses = lambda batch: batch.place.backend == "one"
    await start_sending(rig, SECOND_BACKEND + '[entries.e]\nbackend = ["one", "two"]', 20)
    await rig.wait(9)
    assert (rig.spread("backend"), rig.ledger.health.backed_off()) == ({"two": 20}, [])


@simulated
async def test_a_drain_removes_pilots_however_often_their_request_changes(rig):
    await start_sending(rig, "[entries.e]", 5)
    await rig.control(Closure(scopes.entry("e"), ClosureKind.DRAIN, "ann", rig.clock.time()))
    for change in range(60):
        put(rig, 5 + change % 2)
        await rig.wait(0.5)
    assert (rig.jobs(), len(rig.world.ended)) == ([], 5)


@simulated
async def test_a_probe_that_a_rename_overtakes_says_so(rig):
    await rig.start("[entries.e]")
    async with rig.engine.runners["one"].submitting:
        probe = asyncio.create_task(actions.probe(rig.engine, rig.engine.config.entries["e"], "c"))
        await rig.wait(1)
        await rig.engine.reload(rig.load(RENAMED))
    assert await probe == {"default": "a reload has changed the entry; try again"}


async def test_a_folder_of_credentials_that_hangs_costs_only_its_own_files(rig, tmp_path, monkeypatch):
    answers, reads = threading.Event(), Counter()

    def read(path, kind, known):
        reads[path.parent.name] += 1
        assert path.parent.name != "nfs" or answers.wait(60)
        return Credential("a version")

    monkeypatch.setattr(credentials, "_PATIENCE", 0.2)
    text = "".join(
        f'[entries.{name}]\ncredentials.scitoken_file = "{name}/token"\n' for name in ("nfs", "disk")
    )
    rig.make_engine(rig.load(text))
    reader, problems = credentials.CredentialReader(rig.ledger, read), rig.ledger.credentials.problems
    while reads["disk"] < 3 or len(problems) > 1:
        await reader.read(reader.in_file)
    assert (list(problems.values()), reads["nfs"]) == ([f"{tmp_path}/nfs/token has not been read yet"], 1)
    answers.set()
    while problems:
        await reader.read(reader.in_file)
        await asyncio.sleep(0)
