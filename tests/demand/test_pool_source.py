"""The pool source against a real collector and schedds. The view stands in for the engine."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest

from broker.config.effective import ANY_CLIENT, Config, Entry, Launch, SubEntry
from broker.config.fields import Table
from broker.config.tables import BrokerSettings, Limits, PilotSettings
from broker.demand.pool import source as pool
from broker.demand.protocol import Room, SourceError
from broker.model import scopes
from broker.model.decisions import Reason
from broker.model.pilots import Counts, PilotRef, Place, State
from tests.payloads.glideins import User
from tests.waiting import eventually_async

FOUR_CORES = {"executable": "/bin/true", "cpus": 4, "memory": "4GB"}


def entry(name, *pilots, client=ANY_CLIENT, limits=None, **keys):
    launches = [Launch(PilotSettings.model_validate(pilot)) for pilot in pilots or [FOUR_CORES]]
    subs = {f"s{i}": SubEntry(f"s{i}", ("cluster",), Table(), {client: x}) for i, x in enumerate(launches)}
    return Entry(name, limits or Limits(max_idle=10**6, max_total=10**6), subs, **keys)


@dataclass
class Broker:
    config: Config
    closed: set = field(default_factory=set)
    known: dict = field(default_factory=dict)
    live: dict = field(default_factory=lambda: defaultdict(list))

    def add(self, entry, state, job_id, age=0):
        place = Place("cluster", entry, "s0", "astro")
        self.live[place, state].append(PilotRef(job_id, "batch", time.time() - age))

    def counts(self, scope):
        states = [s for (p, s), refs in self.live.items() for _ in refs if scope in self.config.scopes_of(p)]
        return Counts(idle=states.count(State.IDLE), running=states.count(State.RUNNING), total=len(states))

    @property
    def now(self):
        return time.time()

    def room(self, entry, client):
        free = self.config.entries[entry].limits.max_total - self.counts(f"entries/{entry}").total
        limit = Reason("max_total", scopes.entry(entry), "")
        return Room(limit if entry in self.closed else None, free, limit, free, 0)

    def places(self, entry):
        return {place for place, _ in self.live if place.entry == entry}

    def pilots(self, place, state):
        return self.live.get((place, state), ())

    def learnt(self, entry, client):
        return self.known.get((entry, client))

    def newly_ended(self, client):
        return ()

    def is_wanted_by_others(self, *_):
        return False


@pytest.fixture
def broker(broker_name):
    def make(*entries):
        named = {each.name: each for each in entries or [entry("north")]}
        return Broker(Config(Path("broker.toml"), BrokerSettings(name=broker_name), entries=named))

    return make


@pytest.fixture
def user(grid, scratch, broker_name):
    user = User(grid, scratch, broker_name, "parked@grid")
    yield user
    user.remove_jobs()


@pytest.fixture
async def source(user):
    made = []

    def make(**keys):
        keys = {"type": "pool", "client": "astro", "constraint": user.constraint, **keys}
        made.append(pool.PoolSource("pool", pool.PoolSettings(**keys)))
        return made[-1]

    yield make
    for each in made:
        await each.close()


@pytest.fixture
def advertise(grid, broker_name):
    """Puts in the collector the ads of a pilot's slots, with no startd behind them."""

    def advertise(job_id, busy=0, claimed=0, start="true", more=""):
        common = f"""MyType = "Machine"\nMyAddress = "<127.0.0.1:{grid.collector.split(":")[1]}?sock=none>"
            Machine = "{broker_name}"\nGLIDEIN_Factory = "{broker_name}"\nGLIDEIN_Client = "astro"
            GLIDEIN_Backend = "cluster"\nGLIDEIN_Job_Id = "{job_id}"\nArch = "X86_64"\nOpSys = "LINUX"
            HasFileTransfer = true\nStart = {start}\nRequirements = false\nDisk = 9999\n"""
        left = 4 - busy - claimed
        ads = [
            f"""Name = "slot1@{job_id}@{broker_name}"\nPartitionableSlot = true\nState = "Unclaimed"
            Activity = "Idle"\nCpus = {left}\nMemory = {left * 1024}
            TotalSlotCpus = 4\nTotalSlotMemory = 4096\nTotalSlotDisk = 999999.0\n{more}"""
        ] + [
            f"""Name = "slot1_{n}@{job_id}@{broker_name}"\nDynamicSlot = true\nState = "Claimed"
            Activity = "{activity}"\nCpus = 1\nMemory = 1024"""
            for n, activity in enumerate(["Busy"] * busy + ["Idle"] * claimed, 1)
        ]
        text = "\n\n".join(common + ad for ad in ads)
        grid.run("condor_advertise", "-multiple", "UPDATE_STARTD_AD", input=text + "\n")

    yield advertise
    forget_slots(grid, broker_name)


def forget_slots(grid, broker_name):
    query = f'MyType = "Query"\nTargetType = "Machine"\nRequirements = Machine == "{broker_name}"\n'
    grid.run("condor_advertise", "INVALIDATE_STARTD_ADS", input=query)


async def wants(source, view):
    reading = await source.read(view)
    view.known |= reading.learnt
    return {r.entry: (r.idle, r.total) for r in reading.requests}


async def test_eight_jobs_want_two_pilots_at_every_step_of_their_start(user, source, broker, advertise):
    view, demand = broker(), source()
    assert await wants(demand, view) == {}
    user.submit(8)
    assert await wants(demand, view) == {"north": (2, 2)}
    view.add("north", State.IDLE, "1")
    view.add("north", State.RUNNING, "2")
    assert await wants(demand, view) == {"north": (1, 2)}

    async def joins(job_id, expected, **slots):
        advertise(job_id, **slots)

        async def seen():
            reading = await demand.read(view)
            assert ("batch", job_id) in reading.joined
            assert [(r.idle, r.total) for r in reading.requests] == [expected]

        await eventually_async(seen, timeout=20)

    await joins("2", (1, 2))
    await joins("2", (1, 2), claimed=4)
    await joins("1", (1, 2))  # Its back end still shows it as idle.
    await joins("2", (2, 3), busy=4)  # With other jobs.


async def test_slots_that_cannot_take_the_jobs_do_not_lower_demand(user, source, broker, advertise):
    view, demand = broker(), source()
    user.submit(4, **{"MY.Project": '"b"'})
    view.add("north", State.RUNNING, "picky")
    advertise("killed")
    advertise("picky", start='TARGET.Project == "a"')

    async def wanted(expected):
        assert (await demand.read(view)).joined == {("batch", "picky")}
        assert await wants(demand, view) == expected

    await eventually_async(partial(wanted, {"north": (1, 2)}), timeout=20)
    advertise("picky", start='TARGET.Project == "b"')
    await eventually_async(partial(wanted, {}), timeout=20)


async def test_busy_pilots_that_the_collector_forgets_are_not_taken_for_free(user, source, broker, advertise):
    view, demand = broker(), source()
    user.submit(8)
    view.add("north", State.RUNNING, "1")
    advertise("1", busy=4)

    async def wanted(joined):
        reading = await demand.read(view)
        assert (len(reading.joined), [(r.idle, r.total) for r in reading.requests]) == (joined, [(2, 3)])

    await eventually_async(partial(wanted, 1), timeout=20)
    forget_slots(user.grid, user.broker_name)
    await eventually_async(partial(wanted, 0), timeout=20)


async def test_jobs_go_to_the_entries_whose_names_and_attributes_they_ask_for(user, source, broker):
    view = broker(
        entry("north"),
        entry("south", attributes={"GLIDEIN_Site": "CERN"}),
        entry("east", attributes={"HasCVMFS": True}),
        entry("gpu", FOUR_CORES | {"gpus": 2}),
    )
    user.submit(4, requirements='GLIDEIN_Entry_Name == "north"')
    user.submit(8, requirements="stringListMember(GLIDEIN_Site, Sites)", **{"MY.Sites": '"CERN,FNAL"'})
    user.submit(12, requirements="HasCVMFS")
    user.submit(8, request_gpus=1)
    assert await wants(source(), view) == {"north": (1, 1), "south": (2, 2), "east": (3, 3), "gpu": (4, 4)}


async def test_only_entries_that_can_serve_the_client_now_are_asked(user, source, broker):
    view = broker(
        entry("barred", allowed_clients=("other",)),
        entry("closed"),
        entry("full", limits=Limits(max_idle=5, max_total=1)),
        entry("no-pilot", client="other"),
        entry("open"),
    )
    view.closed = {"closed"}
    view.add("full", State.HELD, "1")
    user.submit(16)
    assert await wants(source(), view) == {"open": (4, 4)}
    assert await wants(source(entries=["closed", "barred"]), view) == {"closed": (4, 4)}


async def test_an_overdue_pilot_leaves_room_to_make_up_for_it(user, source, broker):
    view = broker(entry("north"), entry("south"))
    view.add("north", State.IDLE, "1", age=3600)
    user.submit(1)
    assert await wants(source(), view) == {"north": (1, 2), "south": (1, 1)}


async def test_held_jobs_pilots_and_jobs_that_need_no_slot_are_no_demand(user, source, broker, broker_name):
    user.submit(hold="true")
    user.submit(**{"MY.GlideinFactory": f'"{broker_name}"'})
    user.submit(universe="grid", grid_resource=user.grid.ce)
    user.submit(universe="parallel", machine_count=4)
    reading = await source().read(broker())
    assert (reading.requests, reading.notices, reading.partial) == ([], [], False)
    user.remove_jobs()
    user.grid.run("condor_rm", "-name", "parked@grid", "-forcex", "-constraint", user.constraint, check=False)


async def test_jobs_that_are_yet_to_be_materialized_count(user, source, broker):
    user.submit(400, max_idle=3)
    user.submit(400, max_materialize=8, request_memory=101)  # No more than these can ever run at once.
    user.submit(400, max_idle=3, hold="true")
    demand, view = source(), broker()

    async def counted():
        assert await wants(demand, view) == {"north": (102, 102)}

    await eventually_async(counted, timeout=30)


async def test_jobs_younger_than_the_minimum_age_ask_for_nothing(user, source, broker):
    user.submit(8)
    old = (
        "-name",
        user.schedd,
        "-constraint",
        user.constraint,
        "EnteredCurrentStatus",
        int(time.time()) - 7200,
    )
    user.grid.run("condor_qedit", *map(str, old))
    user.submit(16)
    user.submit(400, max_idle=3)
    assert await wants(source(min_age="1h"), broker()) == {"north": (2, 2)}


async def test_jobs_that_ask_for_what_any_glidein_has_get_pilots(user, source, broker):
    user.submit(4, requirements='Machine != "bad01"')
    user.submit(4, transfer_input_files="osdf:///ospool/data")
    assert await wants(source(), broker()) == {"north": (2, 2)}


async def test_gpu_jobs_go_to_the_entry_that_states_such_gpus(user, source, broker):
    shape = FOUR_CORES | {"gpus": 2}
    view = broker(
        entry("old", shape, gpu_properties={"Capability": 6.0, "GlobalMemoryMb": 40000}),
        entry("small", shape, gpu_properties={"Capability": 8.0, "GlobalMemoryMb": 8000}),
        entry("unstated", shape),
        entry("a100", shape, gpu_properties={"Capability": 8.0, "GlobalMemoryMb": 40000}),
    )
    user.submit(4, request_gpus=1, require_gpus="Capability >= 7", gpus_minimum_memory="16GB")
    assert await wants(source(), view) == {"a100": (2, 2)}


GLIDEIN = {"cpus": 4, "memory": "4GB", "gpus": 1, "glidein": {"collector": "c", "token_file": "t"}}
# One GPU, which a payload holds.
REAL_NODE = """OpSysAndVer = "Debian13"\nHasContainer = true\nTotalSlotGPUs = 1\nGPUs = 0\nAvailableGPUs = {}
    GPUs_GPU_1a = [Capability = 8.0]"""


@pytest.mark.parametrize(
    ("job", "before", "after", "reason"),
    [
        ({"requirements": 'OpSysAndVer == "AlmaLinux9"'}, 2, 0, 'which has opsysandver = "Debian13"'),
        ({"request_disk": "900TB"}, 2, 0, "offers 977 MB of disk, so (TARGET.Disk >= RequestDisk) fails"),
        ({"requirements": "HasContainer"}, 1, 2, None),
        ({"request_gpus": 1, "require_gpus": "Capability >= 7"}, 1, 8, None),
    ],
)
async def test_the_slot_of_a_real_pilot_replaces_the_guess(
    user, source, broker, advertise, job, before, after, reason
):
    view, demand = broker(entry("north", GLIDEIN, attributes={"OpSysAndVer": "AlmaLinux9"})), source()
    user.submit(8, **job)
    assert (await wants(demand, view))["north"][0] == before
    view.add("north", State.RUNNING, "1")
    advertise("1", busy=4, more=REAL_NODE)

    async def learnt():
        await wants(demand, view)
        assert view.known["north", "astro"].slots

    await eventually_async(learnt, timeout=20)
    view.live.clear()
    reading = await source().read(view)  # As after a restart.
    assert sum(request.idle for request in reading.requests) == after
    assert [reason in notice.text for notice in reading.notices] == [True] * bool(reason)


PICKY = {"cpus": 4, "glidein": {"collector": "c", "token_file": "t", "settings": {"start": 'Owner == "x"'}}}


@pytest.mark.parametrize(
    ("pilots", "job", "reason"),
    [
        ([], {"request_memory": "64GB"}, "needs 65536 MB of memory, and the nearest entry offers 4096 MB"),
        (
            [],
            {"request_cpus": 8, "request_gpus": 1},
            "8 cores and 1 GPU, and the nearest entry offers 4 cores",
        ),
        ([FOUR_CORES | {"disk": "1GB"}], {"request_disk": "2GB"}, "2048 MB of disk"),
        ([FOUR_CORES, FOUR_CORES | {"cpus": 2}], {"request_cpus": 4}, "offers 2 cores"),
        ([], {"requirements": "HasCVMFS"}, "(HasCVMFS) fails at the nearest entry, which has no hascvmfs"),
        ([], {"should_transfer_files": "no"}, "TARGET.FileSystemDomain == MY.FileSystemDomain"),
        (
            [FOUR_CORES | {"walltime": "1h"}],
            {"requirements": "GLIDEIN_ToDie > time() + 7200"},
            "requirements",
        ),
        ([PICKY], {}, "START setting"),
        ([FOUR_CORES | {"walltime": "1h"}], {"MY.MaxRuntime": 7200}, "states a run time of 2h"),
        ([], {"requirements": 'Arch == "ARM" && (Cpus > 1 || "&&" == "(")'}, '(Arch == "ARM") fails'),
        ([], {"requirements": "Cpus > 9 ? true : false && true"}, "(Cpus > 9 ? true : false && true) fails"),
    ],
)
async def test_jobs_that_fit_no_entry_get_a_reason_and_no_pilot(user, source, broker, pilots, job, reason):
    user.submit(3, **job)
    reading = await source().read(broker(entry("north", *pilots)))
    (notice,) = reading.notices
    assert (reading.requests, reading.partial, notice.client) == ([], False, "astro")
    assert "no entry fits 3 idle jobs" in notice.text
    assert reason in notice.text


async def test_odd_jobs_cost_the_others_nothing(user, source, broker):
    user.submit(8)
    user.submit(request_memory="1e300")
    user.submit(request_cpus="Loop", requirements="Loop", **{"MY.Loop": "Back", "MY.Back": "Loop"})
    user.submit(requirements="Loop", **{"MY.Loop": "Back", "MY.Back": "Loop"})
    user.submit(requirements="TARGET.'a \"b' && a.b.c")
    user.submit(requirements=" && ".join(f'Machine != "n{n}"' for n in range(1500)) + " && Missing")
    for number in range(20):  # Matched, and then explained, with another result.
        user.submit(requirements=f"random(2) == 0 && {number} >= 0", request_cpus=4)
    reading = await source().read(broker())
    assert (reading.partial, reading.requests[0].idle >= 2) == (False, True)


@pytest.mark.parametrize(
    "more",
    [
        pytest.param("TotalSlotCpus = 0\nTotalSlotMemory = 0\nTotalSlotDisk = 0", id="no cores"),
        pytest.param("TotalSlotMemory = 1e300\nTotalSlotGPUs = -5", id="too much"),
        pytest.param("Start = Loop\nLoop = Start\nTotalSlotDisk = Loop", id="a loop"),
        pytest.param("GLIDEIN_Work = {1}\nMachine = 1\nStart = 'a \"b' && a.b", id="odd types"),
    ],
)
async def test_an_odd_slot_does_not_keep_jobs_from_their_pilots(user, source, broker, advertise, more):
    view, demand = broker(), source()
    user.submit(40)
    view.add("north", State.RUNNING, "1")
    advertise("1", more=more)

    async def served():
        await wants(demand, view)
        reading = await demand.read(view)
        assert (len(reading.joined), reading.partial, reading.requests[0].idle >= 9) == (1, False, True)

    await eventually_async(served, timeout=20)


async def test_a_schedd_that_hangs_keeps_its_demand_and_the_others_are_read(grid, user, source, broker):
    view, demand = broker(), source(timeout="8s")
    user.submit(8)
    assert await wants(demand, view) == {"north": (2, 2)}
    other = User(grid, user.folder, user.broker_name, "ce@grid")
    other.submit(4)
    try:
        with grid.frozen("parked"):
            reading = await demand.read(view)
    finally:
        other.remove_jobs()
    assert reading.partial
    assert [request.idle for request in reading.requests] == [3]
    assert "cannot read the schedd parked@grid, so its last demand stands" in reading.notices[0].text
    assert not (await demand.read(view)).partial


async def test_a_collector_that_hangs_is_not_zero_demand(grid, user, source, broker):
    view, demand = broker(), source(timeout="8s")
    user.submit(8)
    before = await demand.read(view)
    collector = grid.run("pgrep", "-f", "^condor_collector").strip()
    grid.run("kill", "-STOP", collector)
    try:
        reading = await demand.read(view)
    finally:
        grid.run("kill", "-CONT", collector)
    assert reading.partial
    assert reading.requests == before.requests != []
    assert "cannot read the collector" in reading.notices[0].text


async def test_a_misspelt_schedd_is_reported(user, source, broker):
    user.submit(4)
    reading = await source(schedds=["parked@grid", "parkde@grid"]).read(broker())
    assert (reading.partial, len(reading.requests)) == (True, 1)
    assert "parkde@grid: the collector does not know it" in reading.notices[0].text


@pytest.mark.parametrize("constraint", ["Owner ==", "true) || (true", "true; x = 1"])
async def test_a_constraint_that_is_no_expression_is_an_error(source, broker, constraint):
    with pytest.raises(SourceError, match="is not a ClassAd expression"):
        await source(constraint=constraint).read(broker())


async def test_a_constraint_may_look_at_any_attribute(user, source, broker):
    user.submit(20)
    assert await wants(source(constraint=f"{user.constraint} && MY.ProcId < 8"), broker()) == {
        "north": (2, 2)
    }


def test_entries_that_cannot_be_used_are_errors_of_the_configuration(broker):
    settings = pool.PoolSettings(type="pool", client="astro", entries=["north", "nroth", "barred"])
    config = broker(entry("north"), entry("barred", allowed_clients=())).config
    missing, barred = (text for _, text in pool.PoolSource("pool", settings).problems(config))
    assert "nroth" in missing
    assert "does not allow it" in barred
