"""The whole loop: users' jobs, demand read from their pool, and real glideins that run them."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.daemon import static
from tests.grid import TOOL
from tests.payloads.glideins import ON_LOOPBACK, write_token
from tests.waiting import eventually

FACTORY = {"type": "htcondor", "schedd": "factory@grid"}


@pytest.fixture
def config(grid, scratch, user):
    token = write_token(grid, scratch)
    glidein = {"collector": grid.collector, "token_file": str(token), "settings": ON_LOOPBACK}

    def make(backend, options, **more):
        entry = {
            "backend": "site",
            "limits": {"max_idle": 20, "max_total": 20},
            "pilot": {"cpus": 4, "memory": "800MB", "walltime": "1h", "glidein": glidein | more},
            backend["type"]: options,
        }
        return {
            "broker": {"interval": "1s"},
            "backends": {"site": backend},
            "entries": {"north": entry},
            "demand": [{"type": "pool", "client": "astro", "constraint": user.constraint}],
        }

    return make


@pytest.fixture(params=["ce", "slurm"])
def route(request, grid):
    return (FACTORY, {"grid_resource": grid.ce}) if request.param == "ce" else ({"type": "slurm"}, {})


def notices(daemon):
    return [notice["text"] for source in daemon.status()["sources"].values() for notice in source["notices"]]


def test_eight_jobs_get_two_pilots_which_run_them_and_leave(grid, daemons, user, config, route, scratch):
    daemon = daemons(config(*route, idle_timeout="20s")).start()
    user.submit(request_memory="64GB")
    [notice] = eventually(lambda: notices(daemon))
    assert "it needs 65536 MB of memory, and the nearest entry offers 800 MB" in notice
    daemon.cycles()
    assert daemon.rows("SELECT id FROM pilots") == []

    # Each job waits for all the others, so they finish only if there is a core for each.
    meeting = scratch / "meeting"
    grid.run("mkdir", meeting, user="pilot")
    all_there = f"test `ls {meeting} | wc -l` = 8"
    user.submit(8, script=f"touch {meeting}/$(Process); until {all_there}; do sleep 1; done; echo ok")
    eventually(lambda: user.outputs() == ["ok\n"] * 8, timeout=240, pause=1)
    eventually(lambda: daemon.entry("north")["total"] == 0, timeout=240, pause=1)

    daemon.cycles(1)
    pilots = daemon.rows("SELECT outcome, exit_code FROM pilots")
    assert pilots == [{"outcome": "completed", "exit_code": 0}] * 2
    assert user.statuses() == [1]  # The job that fits nowhere.
    for pilot in daemon.api("GET", "/pilots?show=ended")["pilots"]:
        work = pilot["work"]
        assert (work["final"], work["payload_jobs"], work["slot"]["cpus"]) == (True, 4, 4)
        assert pilot["node"]
    report = json.loads(daemon.command("report", "--json").stdout)
    assert [report[key] for key in ("payload_jobs", "payload_failed", "unmeasured_core_hours")] == [8, 0, 0]
    assert 0 < report["efficiency"] < 1
    eventually(lambda: grid.condor_q(daemon.name) == grid.squeue(daemon.name) == [])
    eventually(lambda: grid.condor_q(daemon.name, schedd="ce@grid") == user.slots() == [])


def test_a_retired_glidein_finishes_its_jobs_starts_none_and_leaves(
    grid, daemons, user, config, route, scratch
):
    settings = config(*route)
    settings["entries"]["north"]["limits"] = {"max_idle": 1, "max_total": 1}
    daemon = daemons(settings).start()
    user.submit(12, script=f"until test -e {scratch}/go; do sleep 1; done; echo ok")
    eventually(lambda: user.statuses().count(2) == 4, timeout=240, pause=1)
    eventually(lambda: sum(slot["Activity"] == "Busy" for slot in user.slots()) == 4, pause=1)

    said = daemon.command("drain", "north", "--retire").stdout
    assert "Glideins told to retire: 1." in said
    assert "!" not in said
    (scratch / "go").touch()
    ended = "SELECT outcome, exit_code FROM pilots WHERE outcome IS NOT NULL"
    assert eventually(lambda: daemon.rows(ended), timeout=240) == [{"outcome": "completed", "exit_code": 0}]
    assert user.outputs() == ["ok\n"] * 4
    # A job that the schedd offered on a reused claim shows as running until its shadow has given up.
    eventually(lambda: user.statuses() == [1] * 8, pause=1)
    assert user.queue("NumJobStarts") == [{"NumJobStarts": 0}] * 8
    eventually(lambda: daemon.name not in grid.run("condor_status", "-master", "-af", "PilotOrderFor"))
    assert (scratch / "pool.token").read_text().split(".")[2].strip() not in daemon.log


def test_plain_jobs_from_the_bindings_get_glideins_which_run_them_and_leave(daemons, user, config):
    daemon = daemons(config({"type": "slurm"}, {}, idle_timeout="10s")).start()
    ours = f'MY.ForBroker = "{user.broker_name}"\nrequirements = GLIDEIN_Factory == MY.ForBroker'
    user.submit_with_bindings(f"executable = /bin/sleep\narguments = 1\n{ours}\nqueue 5\n")
    eventually(lambda: daemon.entry("north")["total"])
    assert notices(daemon) == []
    eventually(lambda: user.statuses() == [], timeout=120, pause=1)
    eventually(lambda: daemon.entry("north")["total"] == 0, timeout=120, pause=1)
    eventually(lambda: daemon.rows("SELECT outcome FROM pilots") == [{"outcome": "completed"}] * 2)


def test_a_glidein_offers_what_its_site_granted(grid, daemons, user, config):
    settings = config({"type": "slurm"}, {})
    entry = settings["entries"].pop("north")
    settings["backends"]["pool"] = FACTORY
    common = {"limits": entry["limits"], "pilot": {"glidein": entry["pilot"]["glidein"]}}
    less = {"request_cpus": 1, "request_memory": 256}
    cases = {
        "slurm": ("site", {"cpus": 2}, {}, (2, 4096)),
        "slurm-less": ("site", {"cpus": 2}, {"slurm": {"arguments": ["--mem-per-cpu=150"]}}, (2, 300)),
        "condor": ("pool", {"cpus": 2}, {}, (2, 4096)),
        "condor-less": ("pool", {"cpus": 2, "memory": "1GB"}, {"htcondor": {"submit": less}}, (1, 256)),
    }
    for name, (backend, shape, options, _) in cases.items():
        settings["entries"][name] = common | {"backend": backend, "pilot": common["pilot"] | shape, **options}
    daemons(settings | {"demand": [static("astro", name, 1, total=1) for name in cases]}).start()

    eventually(lambda: len(user.slots()) == len(cases), timeout=120, pause=1)
    offered = {slot["GLIDEIN_Entry_Name"]: (slot["Cpus"], slot["Memory"]) for slot in user.slots()}
    assert offered == {name: case[-1] for name, case in cases.items()}


def test_a_whole_node_glidein_offers_the_node_as_slurm_counts_it(grid, daemons, user, config):
    settings = config({"type": "slurm"}, {})
    settings["entries"]["north"]["pilot"]["whole_node"] = True
    daemons(settings | {"demand": [static("astro", "north", 1, total=1)]}).start()
    [slot] = eventually(user.slots, timeout=120, pause=1)
    assert f"{slot['Cpus']} {slot['Memory']}\n" == grid.run("sinfo", "-h", "-p", "a", "-o", "%c %m")


def test_the_broker_shows_why_glideins_fail(daemons, config, route, scratch):
    (scratch / "cvmfs.sh").write_text("#!/bin/sh\necho /cvmfs is not mounted; exit 1\n")
    settings = config(*route, validate=[str(scratch / "cvmfs.sh")])
    daemon = daemons(settings | {"demand": [static("astro", "north", 3, total=3)]}).start()
    [backoff] = eventually(lambda: daemon.status()["backed_off"], timeout=180)
    assert "exit status 12" in backoff["reason"]
    assert "validation by cvmfs.sh failed with status 1: /cvmfs is not mounted" in backoff["reason"]


@pytest.fixture
def isolated_node(grid, scratch, broker_name):
    """A site's node in a network namespace with only its own loopback, and a relay out to the pool's port."""
    port, folder = grid.collector.split(":")[1], scratch / "node"
    grid.run("install", "-d", "-o", "condor", *(folder / name for name in ("", "log", "spool", "execute")))
    settings = {
        **dict.fromkeys(("LOG", "LOCK", "RUN"), folder / "log"),
        "SPOOL": folder / "spool",
        "EXECUTE": folder / "execute",
        "DAEMON_LIST": "MASTER STARTD",
        **dict.fromkeys(("MASTER_NAME", "STARTD_NAME", "PRIVATE_NETWORK_NAME"), broker_name),
        **dict.fromkeys(("USE_SHARED_PORT", "SEC_USE_FAMILY_SESSION"), "false"),
        "CCB_ADDRESS": grid.collector,
        "START": f'TARGET.GlideinFactory =?= "{broker_name}"',
    }
    variables = [f"_CONDOR_{name}={value}" for name, value in settings.items()]
    (scratch / "node.sh").write_text(f"""
        socat UNIX-LISTEN:{folder}/way-out,fork TCP:{grid.collector} & outer=$!
        unshare -n sh -c '
            ip link set lo up
            socat TCP-LISTEN:{port},bind=127.0.0.1,fork UNIX:{folder}/way-out & inner=$!
            condor_master -f & master=$!
            read until_the_test_ends; kill -QUIT $master; wait $master; kill $inner'
        kill $outer""")
    with subprocess.Popen([TOOL, "exec", *variables, "sh", scratch / "node.sh"], stdin=subprocess.PIPE):
        yield


def test_a_glidein_that_no_connection_can_reach_runs_a_job(grid, isolated_node, daemons, user, config):
    there = f'TARGET.PrivateNetworkName =?= "{user.broker_name}"'
    settings = config(FACTORY, {"submit": {"requirements": there}})
    # Pool demand would send the glidein away as soon as it is idle.
    daemon = daemons(settings | {"demand": [static("astro", "north", 1, total=1)]}).start()
    user.submit(script="readlink /proc/self/ns/net")
    [namespace] = eventually(user.outputs, timeout=240, pause=1)
    assert namespace.startswith("net:")
    assert namespace != grid.run("readlink", "/proc/self/ns/net")

    slot = eventually(user.slots)[0]
    address = slot["MyAddress"].strip("<").partition("?")[0]
    assert "Connection refused" in grid.run("sh", "-c", f"socat /dev/null TCP:{address} 2>&1", check=False)

    daemon.command("pause", "north")
    master = slot["Name"].partition("@")[2]
    eventually(lambda: grid.run("condor_off", "-master", "-name", master))  # Its ad comes after the slot's.
    eventually(lambda: daemon.rows("SELECT outcome FROM pilots") == [{"outcome": "completed"}])
    [errors] = daemon.state_dir.glob("logs/*/*.err")
    assert errors.read_text().endswith("glidein: it was told to leave by its pool\n")


def test_two_clients_share_an_entry_and_waiting_pilots_go_with_their_jobs(grid, daemons, user, config):
    settings = config(FACTORY, {"submit": {"requirements": "MY.Go =?= true"}})
    entry, [source] = settings["entries"]["north"], settings["demand"]
    entry["excess_grace"] = "1s"
    glidein, clients = entry["pilot"].pop("glidein"), ["astro", "bio"]
    settings["clients"] = {
        c: {"pilot": {"glidein": glidein | {"collector": f"127.0.0.1:1?sock={c}"}}} for c in clients
    }
    settings["demand"] = [
        source | {"client": c, "constraint": f'{user.constraint} && Group == "{c}"'} for c in clients
    ]
    daemon = daemons(settings).start()

    def pilots():
        return sorted(grid.condor_q(daemon.name, "Cmd"), key=lambda ad: ad["GlideinClient"])

    user.submit(5, **{"MY.Group": '"astro"'})
    user.submit(1, **{"MY.Group": '"bio"'})
    eventually(lambda: [ad["GlideinClient"] for ad in pilots()] == ["astro", "astro", "bio"])
    assert all(f"sock={ad['GlideinClient']}" in Path(ad["Cmd"]).read_text() for ad in pilots())
    grid.run("condor_rm", "-constraint", settings["demand"][0]["constraint"])
    eventually(lambda: [ad["GlideinClient"] for ad in pilots()] == ["bio"])
