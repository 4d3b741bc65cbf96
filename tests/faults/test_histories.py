"""A failure names its seed. `-k "promises and 1200"` plays seeds 1200 to 1399 again."""

import random
from collections import Counter
from functools import cache

import pytest
import structlog

from broker import parts
from broker.backends.protocol import BackendError
from broker.engine.upkeep import UpkeepRunner
from broker.model.replies import Listing
from broker.state.journal import Journal
from broker.state.tracker import Tracker
from tests.engine.rig import InlineStore
from tests.faults.faulty import FaultyBackend, MemoryDisk
from tests.faults.history import History, configuration

SEEDS, GROUP = 2000, 200


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    @cache
    def config(number):
        path = tmp_path_factory.mktemp("faults") / "broker.toml"
        path.write_text(configuration(random.Random(number)))
        return parts.load_config(path)

    return lambda seed: History(seed, config(seed % 101), MemoryDisk() if seed % 50 else InlineStore())


@pytest.fixture(autouse=True)
def quiet():
    with structlog.testing.capture_logs():
        yield


@pytest.mark.parametrize("first", range(0, SEEDS, GROUP))
def test_histories_keep_the_promises(history, first):
    happened = Counter()
    for seed in range(first, first + GROUP):
        played = history(seed)
        try:
            assert played.play() == []
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        happened += played.happened
    faults = {
        "lost reply",
        "late arrival",
        "refusal of a part",
        "stale listing",
        "full disk",
        "clock jump",
        "start during a removal",
    }
    crashes = {f"crash {when} a {step}" for when in ("before", "after") for step in ("commit", "submission")}
    assert faults | crashes <= happened.keys()


def without_the_stored_intent(patch):
    flush = Journal.flush

    async def not_for_a_new_batch(journal):
        if journal.error or all(batch.landed or batch.reason for batch in journal.changes.batches.values()):
            await flush(journal)

    patch.setattr(Journal, "flush", not_for_a_new_batch)


def without_settle(patch):
    conclude = Tracker.conclude
    patch.setattr(Tracker, "conclude", lambda *arguments: conclude(*arguments[:-1], 0))


def with_errors_as_empty_queues(patch):
    listing = FaultyBackend.list

    async def never_failing(self, *, everything):
        try:
            return await listing(self, everything=True)
        except BackendError:
            return Listing([])

    patch.setattr(FaultyBackend, "list", never_failing)


def without_the_condition_on_removal(patch):
    remove = UpkeepRunner.remove
    patch.setattr(
        UpkeepRunner, "remove", lambda self, pilots, why, **_: remove(self, pilots, why, spare_started=False)
    )


@pytest.mark.parametrize(
    ("sabotage", "finding"),
    [
        (without_the_stored_intent, "but reached"),
        (without_settle, "but reached"),
        (with_errors_as_empty_queues, "but reached"),
        (without_the_condition_on_removal, "had started"),
    ],
)
def test_a_missing_safeguard_is_caught(history, monkeypatch, sabotage, finding):
    sabotage(monkeypatch)
    assert any(finding in text for seed in range(1, GROUP) for text in history(seed).play())
