"""Advice on histories that the real engine has recorded at modelled sites."""

import random
from decimal import Decimal

import pytest

from broker import parts
from broker.advice import history
from broker.advice.replies import Period, advice
from broker.model import scopes
from broker.model.controls import Closure, ClosureKind, Override
from broker.model.pilots import Outcome, State
from broker.model.recurrence import Recurrence
from broker.model.work import NO_PAYLOAD
from broker.simulator.pools import Pools
from broker.simulator.scenario import load_scenario
from broker.simulator.virtual import run_virtually
from broker.simulator.world import World
from tests.dashboard.trouble import broker_of
from tests.engine.rig import HEAD, simulated
from tests.web.operating import attempt, data

HOUR = 3600
CONFIG = """
broker = { name = "test", state_dir = "state", interval = "1m" }
backends.one.type = "htcondor"
defaults = { backend = "one", pilot = { cpus = 2, walltime = "2h" }, limits.max_idle = 5000 }
entries.e.limits.max_total = %d
demand = [%s]
clients.c.pilot.%s
"""
GLIDEIN = 'glidein = { collector = "127.0.0.1:9", token_file = "token", idle_timeout = "%s" }'
EXECUTABLE = 'executable = "/bin/true"'
POOL = '{ type = "pool", client = "c" }'
STATIC = '{ type = "static", client = "c", entry = "e", idle = %d }'
BACKLOG = 'jobs = [{ client = "c", count = 1000, runtime = "20m", spread = 0.5 }]'
TRICKLE = 'jobs = [{ client = "c", count = 60, over = "12h", runtime = "20m" }]'
STUCK = 'jobs = [{ client = "c", never_starts = true }]'


def case(total, demand, pilot, site, jobs="", hours=12):
    return CONFIG % (total, demand, pilot), f'duration = "{hours}h"\nsites = [{{ {site} }}]\n{jobs}'


def load(folder, config, scenario):
    (folder / "token").write_text("eyJ")
    (folder / "broker.toml").write_text(config)
    (folder / "scenario.toml").write_text(scenario)
    loaded = parts.load_config(folder / "broker.toml")
    return loaded, load_scenario(folder / "scenario.toml", [loaded])


async def advice_after(rig, config, scenario):
    rig.world = World(scenario.behaviour, rig.clock, random.Random(1))
    pools = Pools(rig.world, {jobs.client for jobs in scenario.jobs}, 60, seed=1)
    static = [each for each in parts.make_sources(config) if each.settings.type == "static"]
    rig.sources, rig.make_sender = lambda _: [*static, *pools.make_sources(config)], pools.make_sender
    for jobs in scenario.jobs:
        pools.by_client[jobs.client].submit(jobs)
    rig.make_engine(config)
    await rig.run()
    await rig.wait(scenario.duration)
    return await advised(rig)


async def advised(rig, **query):
    return await advice(broker_of(rig), Period(**query))


async def start_slowly(rig, text):
    """For histories of days."""
    rig.path.write_text(HEAD.replace('"10s"', '"5m"').replace('"10h"', '"48h"') + text)
    await rig.start()


async def take(rig, item):
    [(key, value)] = item.change.limits.items()
    await rig.control(Override(scopes.Scope.parse(item.scope), key, Decimal(value), "ann", rig.clock.time()))


@pytest.mark.parametrize(
    ("texts", "code", "is_better"),
    [
        pytest.param(
            case(4, POOL, GLIDEIN % "20m", 'wait = "1m"', BACKLOG),
            "max_total",
            lambda old, new: new["jobs"]["finished"] > 1.4 * old["jobs"]["finished"],
            id="busy pilots that start quickly, at their limit",
        ),
        pytest.param(
            case(1000, STATIC % 200, EXECUTABLE, "slots = 10", hours=30),
            "max_idle",
            lambda old, new: (
                new["started"] >= old["started"]
                and new["median_wait_seconds"] < old["median_wait_seconds"] / 3
            ),
            id="twenty hours of pilots queued at a full site",
        ),
        pytest.param(
            case(1000, f"{POOL}, {STATIC % 1}", GLIDEIN % "1h", 'wait = "8m"', TRICKLE),
            "idle_timeout",
            lambda old, new: (
                new["work"]["efficiency"] > 2 * old["work"]["efficiency"]
                and new["jobs"]["finished"] >= old["jobs"]["finished"] - 1
            ),
            id="glideins that wait an hour for nothing",
        ),
        pytest.param(
            case(2, f"{POOL}, {STATIC % 1}", GLIDEIN % "1h", 'wait = "1m"', STUCK),
            "no_work",
            lambda old, new: old["core_hours"] > 20 and new["core_hours"] == 0,
            id="pilots that run no payload",
        ),
    ],
)
def test_a_wrong_setting_is_found_and_its_advice_improves_the_simulation(
    rig, tmp_path, texts, code, is_better
):
    config, scenario = load(tmp_path, *texts)
    [found] = run_virtually(advice_after(rig, config, scenario)).advice
    assert (found.code, found.entry) == (code, "e")

    (tmp_path / "advice.toml").write_text(found.setting)
    files = tmp_path / "scenario.toml", "--config", config.path, "--versus-overlay", tmp_path / "advice.toml"
    old, new = data(None, "simulate --seed 2", *files)["results"]
    assert is_better(old, new)


def test_a_missing_overlay_is_not_blamed_on_the_configuration(tmp_path):
    config, _ = load(tmp_path, *case(1, STATIC % 1, EXECUTABLE, "slots = 1"))
    done = attempt(
        None, "simulate --versus-overlay no.toml", tmp_path / "scenario.toml", "--config", config.path
    )
    assert (done.code, done.err) == (2, "no.toml does not exist, or is not a file.\n")


@pytest.mark.parametrize(
    "texts",
    [
        pytest.param(case(1000, POOL, GLIDEIN % "1h", 'wait = "1m"', TRICKLE), id="told to leave when idle"),
        pytest.param(
            case(1000, f"{POOL}, {STATIC % 4}", GLIDEIN % "1h", 'wait = "2h"', TRICKLE, hours=24),
            id="a new glidein would take longer than the timeout",
        ),
        pytest.param(case(1000, STATIC % 5, EXECUTABLE, "slots = 10"), id="limits that nothing reaches"),
        pytest.param(
            case(20, STATIC % 20, EXECUTABLE, "slots = 10"), id="at its limit, but the site is full"
        ),
        pytest.param(case(4, STATIC % 2, EXECUTABLE, 'runtime = "20m"'), id="at its limit, perhaps idle"),
        pytest.param(case(4, STATIC % 2, EXECUTABLE, "failures = 0.4"), id="at its limit, but many fail"),
        pytest.param(
            case(4, (STATIC % 2).replace("}", ", total = 4 }"), EXECUTABLE, 'wait = "1m"'),
            id="no more is wanted",
        ),
        pytest.param(
            case(1000, STATIC % 200, EXECUTABLE, 'wait = "15h"', hours=48), id="the site needs its deep queue"
        ),
    ],
)
def test_a_well_set_entry_is_left_alone(rig, tmp_path, texts):
    reply = run_virtually(advice_after(rig, *load(tmp_path, *texts)))
    assert (reply.judged, reply.advice, reply.note) == (1, [], "")


@simulated
async def test_advice_is_best_first_names_the_narrowest_scope_and_ends_once_taken(rig):
    await rig.start("""
        [entries.small]
        limits.max_total = 3
        [entries.large]
        clients.c.limits.max_total = 8
        [entries.gates]
        sub_entries = { good = {}, bad = {} }
        backoff = { first = "1m", ceiling = "10m" }
        [entries.new]
        [entries.off]
        enabled = false
    """)
    for entry in ("small", "large"):
        rig.site(entry=entry, slots=100, wait=30)
    rig.site("good", "gates", slots=3)
    rig.site("bad", "gates", slots=3, failures=1)
    for entry in ("small", "large", "gates"):
        await rig.ask(2, entry)
    await rig.wait(60)
    early = await advised(rig, scope=["small"])
    assert (early.advice, early.judged) == ([], 0)
    assert early.note == "Too little history to judge small: fewer than 10 pilots started in the last 7d."

    await rig.wait(12 * HOUR)
    reply = await advised(rig)
    assert [each.command for each in reply.advice] == [
        "pilot-broker limits set entries/large/clients/c max_total=12 --reason advised",
        "pilot-broker limits set entries/small max_total=5 --reason advised",
        "pilot-broker pause entries/gates/sub_entries/bad --reason 'its pilots do nothing'",
    ]
    assert reply.advice[0].core_hours == pytest.approx(4 * 12, rel=0.05)
    assert reply.advice[1].change.expected == {"entries/small": {"max_total": 3}}
    assert (reply.judged, reply.too_little_history) == (3, ["new"])
    assert not list(rig.ledger.controls)

    now = rig.clock.time()
    await rig.control(Override(scopes.entry_client("large", "c"), "max_total", Decimal(12), "ann", now))
    await rig.control(Override(scopes.entry("small"), "max_total", Decimal(3), "ann", now, now + 99 * HOUR))
    await rig.control(Closure(scopes.sub_entry("gates", "bad"), ClosureKind.PAUSE, "ann", now))
    assert (await advised(rig)).advice == []
    await rig.wait(4 * HOUR)
    assert [each.summary for each in (await advised(rig)).advice] == ["raise max_total from 12 to 18"]


@simulated
async def test_a_queue_that_was_never_short_is_only_halved(rig):
    await rig.start("[entries.e]\nlimits.max_idle = 500")
    rig.site(slots=5, runtime=HOUR)
    await rig.ask(100)
    assert (await advised(rig)).too_little_history == ["e"]
    await rig.wait(50 * HOUR)
    [whole] = (await advised(rig)).advice
    [recent] = (await advised(rig, within="24h")).advice
    assert whole.change.limits["max_idle"] <= 25
    assert recent.change.limits == {"max_idle": 50}
    assert ["undo it" in each.effect for each in (whole, recent)] == [False, True]


@pytest.mark.parametrize(("message", "code"), [(NO_PAYLOAD, "no_work"), ("", "max_total")])
@simulated
async def test_long_pilots_without_a_report_are_busy_unless_their_output_denies_it(rig, message, code):
    await rig.start("[entries.e]\nlimits.max_total = 4")
    rig.site(slots=10)
    await rig.ask(4)
    while len(rig.world.ended) < 16:  # Empty ones are backed off, and come one at a time.
        await rig.wait(HOUR)
        for job in rig.jobs():
            rig.world.end(job, Outcome.COMPLETED, message)
    await rig.wait(20)
    assert [each.code for each in (await advised(rig)).advice] == [code]


@simulated
async def test_an_entry_that_has_recovered_is_not_to_be_paused(rig):
    await rig.start('[entries.e]\nbackoff = { first = "1m", ceiling = "2m" }\nlimits.max_idle = 1')
    rig.site(slots=1, failures=1)
    await rig.ask(1)
    await rig.wait(3 * HOUR)
    assert [each.code for each in (await advised(rig)).advice] == ["no_work"]
    rig.site(slots=1, runtime=5)
    await rig.wait(200)
    assert (await advised(rig)).advice == []


@simulated
async def test_a_long_history_is_cut_by_time_and_a_sample_stands_for_it(rig, monkeypatch):
    await rig.start("[entries.e]\nlimits.max_total = 20")
    rig.site(slots=100, wait=10, runtime=HOUR)
    await rig.ask(5)
    await rig.wait(10 * HOUR)
    monkeypatch.setattr(history, "_MOST_PILOTS", 100)
    monkeypatch.setattr(history, "_SAMPLE", 20)
    reply = await advised(rig)
    hours = (rig.clock.time() - reply.since) / HOUR
    assert hours == pytest.approx(5.5, abs=0.6)
    assert [each.core_hours for each in reply.advice] == [pytest.approx(10 * hours, rel=0.05)]


@simulated
async def test_a_stuck_gateway_gets_its_own_max_idle_so_that_the_others_keep_running(rig):
    await start_slowly(rig, "[entries.e]\nlimits.max_idle = 200\nsub_entries = { slow = {}, stuck = {} }")
    rig.site("slow", slots=40, runtime=HOUR, wait=60)
    await rig.ask(180)
    await rig.wait(24 * HOUR)
    [found] = (await advised(rig)).advice
    assert (found.code, found.scope) == ("max_idle", "entries/e/sub_entries/stuck")
    await take(rig, found)
    await rig.wait(12 * HOUR)
    assert rig.spread(state=State.RUNNING) == {"slow": 40}


@simulated
async def test_a_queue_that_stands_still_in_a_downtime_or_between_waves_is_left_alone(rig):
    await start_slowly(rig, "[entries]\ne = {}\ndown = {}")
    rig.site(slots=100, runtime=48 * HOUR, wait=HOUR)
    await rig.ask(60)
    await rig.ask(60, "down")
    await rig.wait(40 * HOUR)
    assert [each.entry for each in (await advised(rig, within="24h")).advice] == ["down"]
    await rig.control(Closure(scopes.entry("down"), ClosureKind.DOWNTIME, "ann", rig.clock.time()))
    assert (await advised(rig, within="24h")).advice == []


@simulated
async def test_a_limit_that_binds_only_by_day_is_found_with_the_next_one_unless_it_recurs(rig):
    await start_slowly(rig, "[entries.e]\nlimits = { max_total = 10, max_cores = 12 }")
    rig.site(slots=100, runtime=HOUR, wait=60)
    for idle, hours in [(9, 4), (0, 20)] * 3:
        await rig.ask(idle)
        await rig.wait(hours * HOUR)
    [found] = (await advised(rig)).advice
    assert found.effect.endswith("also raise max_cores of entries/e (12).")
    weekends = Recurrence.parse("Sat,Sun")
    await rig.control(Override(scopes.entry("e"), "max_total", Decimal(40), "ann", 0, every=weekends))
    assert (await advised(rig)).advice == []


@simulated
async def test_a_raise_is_judged_by_the_pilots_that_it_let_in(rig):
    await start_slowly(rig, "[entries.e]\nlimits.max_total = 40")
    rig.site(slots=100, runtime=48 * HOUR, wait=60)
    await rig.ask(30)
    await rig.wait(10 * HOUR)
    await take(rig, *(await advised(rig)).advice)
    rig.site(slots=100, runtime=20 * 60, wait=60)  # The new ones find no work.
    for wait in (600, 6 * HOUR):
        await rig.wait(wait)
        assert (await advised(rig)).advice == []


@simulated
async def test_a_clients_selection_gets_no_advice_on_other_clients(rig):
    await start_slowly(rig, "[entries.e]\nclient_limits.max_total = 10")
    rig.site(slots=100, runtime=HOUR, wait=60)
    for client in "ab":
        await rig.ask(9, client=client)
    await rig.wait(10 * HOUR)
    for scope, clients in (("e", "ab"), ("clients/b", "b")):
        found = (await advised(rig, scope=[scope])).advice
        assert sorted(each.scope for each in found) == [f"entries/e/clients/{name}" for name in clients]


@simulated
async def test_a_pause_spares_a_small_gateway_that_does_well(rig):
    await rig.start(
        '[entries.e]\nsub_entries = { good = {}, bad = {} }\nbackoff = { first = "1m", ceiling = "1m" }'
    )
    rig.site("good", slots=1, runtime=5)
    await rig.ask(4)
    await rig.wait(60)
    rig.site("good", slots=0)
    rig.site("bad", slots=2, failures=1)
    await rig.wait(4 * HOUR)
    assert [each.scope for each in (await advised(rig)).advice] == ["entries/e/sub_entries/bad"]
