"""The trial against the local back end, with one fault at a time put between them."""

import asyncio
from dataclasses import replace

import pytest

from broker.backends import Accepted, BackendError, Batch, InDoubt, Listing, Place, Refused, Table
from broker.backends.local import LocalBackend
from broker.bench.tally import Tally, percentiles
from broker.bench.trial import Trial
from broker.config.tables import PilotSettings

CLEAN = {"lost": 0, "doubled": 0, "wrong_tags": 0}


class Faulty(LocalBackend):
    """`distort` changes what is listed until the clean-up; `first_call` replaces the first submission."""

    distort = first_call = None

    async def list(self, *, everything):
        listing = await super().list(everything=everything)
        return Listing(self.distort(list(listing.pilots))) if self.distort and listing.pilots else listing

    async def submit(self, batch):
        call, self.first_call = self.first_call, None
        return await call(super().submit, batch) if call else await super().submit(batch)

    async def remove(self, pilots, **how):
        self.distort = None
        await super().remove(pilots, **how)


def make(folder, **settings):
    settings = LocalBackend.Settings(type="local", **{"slots": 0, "settle": "0s"} | settings)
    return Faulty("here", settings, "site-a+bench", folder / "bench")


async def run(backend, count=6, duration=1.5):
    script, place = backend.state_dir / "pilot.sh", Place("here", "bench", "default", "bench")
    sample = Batch(
        "", place, 1, script, PilotSettings(), Table(), held=True, generated={script: b"#!/bin/sh\n"}
    )
    trial = Trial(backend, sample, lambda text: None)
    await trial.run(duration, count, 2)
    return trial.tally.figures(), trial.problems


@pytest.mark.parametrize(
    ("distort", "errors"),
    [
        (None, {}),
        (lambda pilots: pilots[1:], {"lost": 1}),
        (lambda pilots: pilots + pilots[:1], {"doubled": 1}),
        (lambda pilots: [*pilots, pilots[0]._replace(job_id="99.0")], {"doubled": 1}),
        (lambda pilots: [pilots[0]._replace(batch="0" * 16), *pilots[1:]], {"wrong_tags": 1}),
        (lambda pilots: [each._replace(place=pilots[0].place) for each in pilots], {"wrong_tags": 4}),
    ],
)
async def test_each_kind_of_data_error_is_counted(tmp_path, distort, errors):
    backend = make(tmp_path)
    backend.distort = distort
    figures, _ = await run(backend)
    assert (figures["submitted"], figures["data_errors"]) == (6, CLEAN | errors)


def test_a_pilot_that_goes_by_itself_is_lost():
    tally = Tally(timeout=60)
    tally.take(Listing([], gone=["1.0"]), 0)
    assert tally.figures()["data_errors"]["lost"] == 1


async def test_a_batch_in_doubt_counts_toward_the_bound_and_is_awaited_and_removed(tmp_path):
    backend, late = make(tmp_path, timeout="1s", settle="4s"), []

    async def time_out(submit, batch):
        async def arrive():
            await asyncio.sleep(2.5)
            assert isinstance(await submit(batch), Accepted)

        await asyncio.sleep(1)
        late.append(asyncio.create_task(arrive()))
        return InDoubt("no answer within 1s")

    backend.first_call = time_out
    figures, problems = await run(backend, count=2, duration=0.5)
    await late[0]
    assert (figures["submitted"], figures["seen"], figures["data_errors"], problems) == (0, 2, CLEAN, [])
    assert (figures["submit"]["timeouts"], figures["submit"]["failures"]) == (1, 0)
    assert not backend.state_dir.exists()


async def test_a_refused_batch_that_appears_is_an_error(tmp_path):
    async def lie(submit, batch):
        await submit(batch)
        return Refused("no")

    backend = make(tmp_path)
    backend.first_call = lie
    figures, _ = await run(backend, duration=0.5)
    assert (figures["data_errors"]["doubled"], figures["submit"]["errors"]) == (2, {"no": 1})


@pytest.mark.parametrize(("out_of_time", "errors"), [(False, {"no more": 1}), (True, {})])
async def test_the_part_of_a_batch_that_a_site_took_counts_as_submitted(tmp_path, out_of_time, errors):
    async def take_one(submit, batch):
        taken = await submit(replace(batch, count=1))
        return Refused("no more", taken.job_ids, out_of_time=out_of_time)

    backend = make(tmp_path)
    backend.first_call = take_one
    figures, _ = await run(backend, duration=0.5)
    assert (figures["data_errors"], figures["submit"]["errors"]) == (CLEAN, errors)
    assert figures["submitted"] == figures["seen"] >= 1


async def test_a_failed_listing_is_counted_and_is_not_taken_for_an_empty_queue(tmp_path):
    backend = make(tmp_path)

    def fail_once(pilots):
        backend.distort = None
        raise BackendError("the line dropped")

    backend.distort = fail_once
    figures, problems = await run(backend)
    assert figures["list"]["failures"] + figures["full_list"]["failures"] == 1
    assert (figures["seen"], figures["data_errors"], problems) == (6, CLEAN, [])


async def test_a_pilot_that_is_not_held_stops_the_trial(tmp_path):
    backend = make(tmp_path)
    backend.first_call = lambda submit, batch: submit(replace(batch, held=False))
    figures, [problem] = await run(backend, count=100_000, duration=500)
    assert "not held" in problem
    assert figures["submitted"] < 100_000
    assert not backend.state_dir.exists()


def test_percentiles_are_measured_values():
    assert percentiles([*range(200, 0, -1)]) == {"p50": 100, "p90": 180, "p99": 198, "max": 200}
    assert set(percentiles([3]).values()) == {3}


def test_suggestions_follow_from_the_rate_and_the_listings():
    tally = Tally(timeout=60)
    tally.sending("b", Place("here", "bench", "way0", "bench"), 20, now=100)
    tally.answered("b", Accepted([f"1.{n}" for n in range(20)]), now=102)
    tally.listings.add(3.21)
    assert tally.figures()["suggested"] == {"interval": "33s", "max_per_minute": 300, "max_per_hour": 18000}
