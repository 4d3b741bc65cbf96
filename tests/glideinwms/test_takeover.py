"""The daemon in a factory's place. Its entries name foreign hosts, so all goes to the parked schedd."""

from collections import Counter

from broker.glideinwms.params import FrontendParams
from broker.parts import load_config, make_backend
from tests.daemon import static
from tests.glideinwms.factory import (
    CLIENT,
    OSG,
    PARKED,
    imported,
    needs_shared,
    own_credentials,
    queue,
    reconfig,
    submit_as_factory,
)
from tests.waiting import eventually


def with_own_pool(daemon, scratch):
    """Without a Frontend, an entry gets pilots only if it has credentials and a collector itself."""
    own_credentials(scratch)
    daemon.config.setdefault("defaults", {}).update(
        credentials={"scitoken_file": str(scratch / "token"), "proxy_file": str(scratch / "proxy")},
        attributes={"GLIDEIN_Collector": "pool.invalid"},
    )
    return daemon


def test_a_factorys_pilots_are_shadowed_then_adopted_and_ours_can_be_handed_back(grid, successor, scratch):
    daemon = with_own_pool(successor(), scratch)
    submit_as_factory(grid, daemon.name, "north", 3)
    submit_as_factory(grid, daemon.name, "north", 2, group="gpu")
    submit_as_factory(grid, daemon.name, "north", 1, more="hold = true")
    submit_as_factory(grid, daemon.name, "south", 4, submit_file="job.ce2.condor")
    before = queue(grid, daemon.name)
    daemon.config["demand"] = [static(CLIENT, "north", 7)]

    daemon.start("--shadow").reaches("north", idle=5, held=1, total=6)
    eventually(lambda: [each["submit"] for each in daemon.entry("north")["decisions"]] == [2])
    daemon.cycles()
    assert daemon.stop() == 0
    assert queue(grid, daemon.name) == before
    assert not (scratch / "stage/entry_north").exists()

    north = daemon.start().reaches("north", idle=7, held=1, total=8)
    assert list(north["clients"]) == [CLIENT]
    assert daemon.reaches("south", idle=4)["sub_entries"]["ce2"]["idle"] == 4
    daemon.cycles()
    after = queue(grid, daemon.name)
    assert (len(after), before.items() <= after.items()) == (12, True)

    as_the_factory_asks = (
        f'GlideinFactory =?= "{daemon.name}" && GlideinName =?= "v1" && GlideinEntryName =?= "north"'
        " && GlideinCredentialIdentifier =!= UNDEFINED"
    )
    found = grid.run(
        *("condor_q", "-name", PARKED, "-allusers", "-constraint", as_the_factory_asks),
        *("-af", "GlideinFrontendName"),
    )
    assert found.split() == [CLIENT] * 8
    assert any((scratch / "stage/entry_north").glob("signature.*.sha1"))


async def test_a_factorys_pilots_belong_to_the_request_that_brought_them(grid, successor, as_pilot):
    daemon = successor()
    submit_as_factory(grid, daemon.name, "north", 2)
    submit_as_factory(grid, daemon.name, "north", 1, group="gpu")
    backend = make_backend(load_config(daemon.config_file), "factory")
    try:
        listing = await backend.list(everything=True)
    finally:
        await backend.close()
    assert Counter((pilot.place.client, pilot.place.request) for pilot in listing.pilots) == {
        (CLIENT, FrontendParams("astro.main", "ABCD1234").tag): 2,
        (CLIENT, FrontendParams("astro.gpu", "ABCD1234").tag): 1,
    }


def test_an_imported_downtime_holds_from_the_first_cycle_until_it_leaves_the_file(grid, successor, scratch):
    (scratch / "down").write_text("2020-01-01T00:00:00+00:00 None north All All # new cooling\n")
    daemon = with_own_pool(successor("--downtimes", scratch / "down"), scratch)
    daemon.config["demand"] = [static(CLIENT, "north", 2), static(CLIENT, "west", 1)]
    daemon.start().reaches("west", idle=1)
    north = daemon.entry("north")
    reason = north["decisions"][0]["reason"]
    assert (north["total"], reason["code"], "new cooling" in reason["text"]) == (0, "downtime", True)
    del daemon.config["downtimes"]
    daemon.reload()
    daemon.reaches("north", idle=2)


@needs_shared
def test_a_request_is_filled_at_every_enabled_entry_of_the_osg_factory(grid, daemons, scratch):
    reconfig(scratch)
    config, _ = imported(scratch, OSG, "--schedd", PARKED, "--work-dir", scratch / "work")
    enabled = [name for name, entry in config.entries.items() if entry.enabled]
    daemon = with_own_pool(daemons((scratch / "broker.toml").read_text()), scratch)
    daemon.config["broker"]["interval"] = "1s"
    daemon.config["glideinwms"]["stage_dir"] = str(scratch / "stage")
    daemon.config["demand"] = [static(CLIENT, name, 1) for name in enabled]
    daemon.start()

    def filled():
        entries = daemon.status()["entries"]
        assert [name for name in enabled if entries[name]["idle"] - entries[name]["in_doubt"] != 1] == []

    eventually(filled, timeout=300, pause=2)
    daemon.cycles(2)
    jobs = grid.condor_q(daemon.name, "GridResource", schedd=PARKED)
    assert sorted((job["GlideinEntryName"], job["GridResource"]) for job in jobs) == sorted(
        (name, config.entries[name].sub_entries["default"].options.grid_resource) for name in enabled
    )
