"""Holds the engine to recorded plans. To record them anew: python -m tests.references.test_plans"""

import asyncio
import random
import tempfile
from collections import Counter
from pathlib import Path

import structlog

from broker.model.pilots import State
from broker.simulator.virtual import run_virtually
from tests.engine import seeded
from tests.engine.rig import Rig

RECORDED = Path(__file__).with_name("plans.txt")
SEEDS = 60


async def play(seed, folder):
    """The first plan for a random state, and what upkeep then does to the pilots that were there."""
    rng, rig = random.Random(seed), Rig(folder, seeded.FixedTies(1))
    config = rig.load(seeded.configuration(rng, pools=seed % 3 == 0))
    for _ in range(rng.randint(0, 12)):
        seeded.add_pilots(rng, config, rig.world)
    await asyncio.sleep(rng.choice([10.5, 200.5]))
    rig.make_engine(config)
    for entry in config.entries:
        for client in rng.sample(seeded.CLIENTS, rng.randint(0, 3)):
            rig.ledger.demand.put(seeded.request(rng, entry, client))
    for _ in range(rng.randint(0, 2)):
        rig.ledger.controls.put(seeded.control(rng, config, rig.clock.time()))

    await rig.engine.run_once()
    lines = [f"seed {seed}"]
    for each in (each for _, own in sorted(rig.engine.decisions.items()) for each in own):
        placed = " ".join(sorted(f"{at.backend}/{at.sub_entry}={n}" for at, n in each.placements.items()))
        lines.append(f"  {each.entry}/{each.client}: {each.submit} of {each.wanted} [{placed}]")
        lines.append(f"    {each.reason.code} {each.reason.scope}: {each.reason.text}")
        lines += [f"    {sub}: {why.code} {why.scope}" for sub, why in sorted(each.blocked.items())]

    # Nothing is submitted, so that the order of the calls cannot matter.
    jobs, held = rig.jobs(), rig.jobs(State.HELD)
    for runner in rig.engine.runners.values():
        runner.keep_submitting = asyncio.Event().wait
    await rig.run()
    await rig.wait(400)
    await rig.stop()
    removals = {row.job_id: row.removal for row in rig.rows()}
    fates = Counter(("/".join(job.seen.place[:4]), removals[job.seen.job_id]) for job in jobs if job.ending)
    fates.update(("/".join(job.seen.place[:4]), "released") for job in held if job.seen.state is State.IDLE)
    return lines + [f"  {count} at {at}: {fate}" for (at, fate), count in sorted(fates.items())]


def plans(folder, seeds=SEEDS):
    with structlog.testing.capture_logs():
        return [line for seed in range(seeds) for line in run_virtually(play(seed, folder))]


def test_plans_are_as_recorded(tmp_path):
    assert plans(tmp_path) == RECORDED.read_text().splitlines()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        RECORDED.write_text("\n".join(plans(Path(scratch))) + "\n")
