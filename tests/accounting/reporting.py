"""Runs `report`, and fills a database with pilots for it."""

import json
from decimal import Decimal
from pathlib import Path

from typer.testing import CliRunner

from broker.cli import app
from broker.model.pilots import Ending, Outcome, Place
from broker.model.records import BatchRecord, Pilot, Terms
from broker.store.changes import Changes

SAMPLES = Path(__file__).with_name("samples")
MARCH = 1772323200.0  # 2026-03-01, midnight UTC.
TERMS = Terms(4, 0, 2**30, None, 3600.0, False, Decimal(5), "astro", "U1", "hpc", Decimal("0.0055"), "CHF")
PRICES = """
[broker]
name = "site-a"
state_dir = "."
[pricing]
accounts = { astro = "U1" }
tiers = { U0 = { hpc = 0.02 }, U1 = { hpc = 0.0055 } }
"""


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def report_json(*arguments):
    result = report(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def columns(found, *names):
    return [tuple(group[name] for name in names) for group in found["groups"]]


def pilot(number, outcome=Outcome.COMPLETED, *, ran=1800, day=0, terms=TERMS, client="astro", **ending):
    """It waited a minute. An `outcome` of None leaves it live, and a `ran` of None never started."""
    submitted = MARCH + day * 86400
    started = None if ran is None else submitted + 60
    place = Place("slurm", "north", "default", client)
    made = Pilot(
        number, place, f"b{number}", terms, submitted, job_id=f"{number}_0", started=started, node="n1"
    )
    made.ending = outcome and Ending(outcome, started, submitted + 60 + (ran or 0), **ending)
    return made


async def record(store, pilots):
    batches = {
        each.batch: BatchRecord(each.batch, each.place, 1, each.submitted, each.terms) for each in pilots
    }
    batches.pop("", None)
    await store.commit(Changes(batches=batches, pilots={each.id: each for each in pilots}))


def accounted(number, *arguments, **keys):
    """A pilot of an entry that has a site."""
    keys = {
        "terms": TERMS._replace(site="EXAMPLE", hepscore23=12.5, vo="astro.org"),
        "cpu_time": 7000.4,
    } | keys
    return pilot(number, *arguments, **keys)
