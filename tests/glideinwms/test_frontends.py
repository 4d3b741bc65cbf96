"""Frontends and the daemon, through the real collector."""

import json
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

from broker.glideinwms.frontend.keys import keys_in
from broker.glideinwms.main_files import main_signature
from tests.glideinwms.factory import CLIENT, PARKED, queue, submit_as_factory
from tests.glideinwms.frontend import Collector, Cycle, credential, pickled, token
from tests.waiting import eventually
from tests.web.operating import attempt, run


@pytest.fixture
def daemon(successor):
    made = successor()
    made.config["broker"]["interval"] = "500ms"
    made.config["glideinwms"]["frontends"]["astro"]["identity"] = Collector.IDENTITY
    made.config["demand"] = [{"type": "frontend"}]
    return made


@pytest.fixture
def collector(grid, daemon):
    return Collector(grid, daemon.name)


def factory_ad(collector):
    (ad,) = eventually(lambda: collector.ads("glidefactoryglobal")).values()
    return ad


def cycle(collector, *arguments, **options):
    return Cycle(factory_ad(collector), Collector.IDENTITY, *arguments, **options)


def notices(daemon):
    return [notice for source in daemon.status()["sources"].values() for notice in source["notices"]]


def by_group(grid, daemon):
    jobs = grid.condor_q(daemon.name, schedd=PARKED)
    return Counter(job["GlideinClient"] for job in jobs if job["JobStatus"] == 1)


@pytest.mark.parametrize("version", ["3.10", "3.11"])
def test_a_request_brings_pilots_with_its_credentials_and_hears_their_count(grid, daemon, collector, version):
    daemon.start()
    north = eventually(lambda: collector.ads("glidefactory").get("north"))
    assert {
        "AuthenticatedIdentity": "pilot@grid",
        "GLIDEIN_Site": "North & more",
        "GLIDEIN_CPUS": "8",
        "GLIDEIN_Max_Walltime": 171000,
        "GLIDEIN_In_Downtime": False,
        "GLIDEIN_SupportedAuthenticationMethod": "scitoken+project_id",
        "GlideinParamCONDOR_VERSION": "default",
        "GlideinSubmit_PLUS_xcount": "8",
        "GlideinConfigPerEntryMaxIdle": 20,
        "WebDescriptSign": main_signature(daemon.folder / "work").sha1,
    }.items() <= north.items()
    assert "PREFER_IPV4" not in north

    scitoken, idtoken = token(), token("site")
    collector.send(cycle(collector, version).request("north", 3, scitoken=scitoken, idtoken=idtoken))
    assert list(daemon.reaches("north", idle=3)["clients"]) == [CLIENT]
    wanted = ("ScitokensFile", "TransferInput", "Args", "ProjectName", "GlideinCredentialIdentifier")
    job = grid.condor_q(daemon.name, *wanted, schedd=PARKED)[0]
    files = [Path(job["ScitokensFile"]), Path(job["TransferInput"])]
    assert [(path.read_text().strip(), path.stat().st_mode & 0o777) for path in files] == [
        (scitoken, 0o600),
        (idtoken, 0o600),
    ]
    assert files[1].match("user_feastro/glidein_v1/credential_*.idtoken")
    assert (job["ProjectName"], job["GlideinCredentialIdentifier"]) == ("AST-1", "TOKEN001")
    assert "-param_GLIDEIN_Collector pool.dot,invalid.colon,9618 " in job["Args"]
    assert "-clientweb http://astro.invalid/stage " in job["Args"]

    def counted():
        ad = collector.ads("glidefactoryclient").get("north@astro.main", {})
        names = ("StatusIdle", "StatusWait", "StatusRunning", "RequestedMaxGlideins")
        assert [ad.get(f"GlideinMonitor{name}") for name in names] == [3, 3, 0, 100]
        assert (ad["ReqClientName"], ad["GLIDEIN_Site"]) == ("astro.main", "North & more")

    eventually(counted)
    renewed = token()
    collector.send(cycle(collector, version).request("north", 3, scitoken=renewed))
    eventually(lambda: files[0].read_text().strip() == renewed)
    assert not any(secret in daemon.log + json.dumps(daemon.status()) for secret in (scitoken, idtoken))

    assert daemon.stop() == 0
    kinds = ("glidefactoryglobal", "glidefactory", "glidefactoryclient")
    eventually(lambda: not any(map(collector.ads, kinds)))
    assert len(queue(grid, daemon.name)) == 3


def change_entries(scratch, old, new):
    for path in (scratch / "entries.d").iterdir():
        path.write_text(path.read_text().replace(old, new))


def test_commands_send_a_pilot_only_with_a_frontends_credentials(grid, daemon, collector, scratch):
    change_entries(scratch, "[entries.north_gpu]\n", "[entries.north_gpu]\nenabled = false\n")
    daemon.start()
    probe = f"probe --client {CLIENT} --timeout 0s"
    for line in (f"{probe} north", f"request set {CLIENT} north --idle 1"):
        done = attempt(daemon, line)
        assert (done.code, "would have no scitoken, no collector" in done.err) == (1, True)
    eventually(lambda: "would have no scitoken" in run(daemon, "why north"))
    assert queue(grid, daemon.name) == {}

    scitoken = token()
    collector.send(cycle(collector).request("north", 0, scitoken=scitoken))
    daemon.reaches("north", idle=1)
    assert "--credentials-from ENTRY" in attempt(daemon, f"{probe} north_gpu").err
    done = attempt(daemon, f"{probe} north_gpu --credentials-from north")
    assert f"remove --running --id 2 --config {daemon.config_file}`" in done.out
    daemon.cycles()
    jobs = grid.condor_q(daemon.name, "ScitokensFile", "Args", schedd=PARKED)
    assert sorted(job["GlideinEntryName"] for job in jobs) == ["north", "north_gpu"]
    for job in jobs:
        assert Path(job["ScitokensFile"]).read_text().strip() == scitoken
        assert "-param_GLIDEIN_Collector pool.dot,invalid.colon,9618 " in job["Args"]
        assert "-clientweb http://astro.invalid/stage " in job["Args"]
    assert "north_gpu" not in collector.ads("glidefactory")
    assert "credentials_from" in run(daemon, "audit north_gpu")


def test_pilots_under_a_former_name_get_fresh_tokens_and_their_files_go_after_them(
    grid, daemon, collector, scratch
):
    daemon.config["demand"] = [{"type": "frontend", "max_age": "3s"}]
    daemon.start()
    groups = [cycle(collector, "3.10"), cycle(collector, "3.11", group="new")]

    def send(entry, idle):
        """As a Frontend's generators do, it names the entry in each token's subject."""
        scitoken, idtoken = token(f"vofrontend-{entry}"), token(f"site-{entry}")
        secret = {"RequestCredentials": pickled([credential("SciToken", scitoken, "request")])}
        ads = (
            each.request(entry, idle, id=entry.upper(), scitoken=scitoken, idtoken=idtoken, secret=secret)
            for each in groups
        )
        collector.send(*ads)
        return [scitoken, idtoken]

    eventually(lambda: send("north_gpu", 1) and len(queue(grid, daemon.name)) == 2)
    daemon.kill()
    folder = scratch / "proxies/user_feastro/glidein_v1"
    theirs = [folder / f"credential_astro.main_older.{kind}" for kind in ("scitoken", "idtoken")]
    named = f'+SciTokensFile = "{theirs[0]}"\ntransfer_input_files = {theirs[1]}\nhold = true'
    named += "\ngrid_resource = condor ce.north.invalid ce.north.invalid:9619"
    for path in (*theirs, folder / "credential_unused", folder / "notes"):
        path.touch()
        shutil.chown(path, "pilot")
    submit_as_factory(grid, daemon.name, "older", 1, more=named)
    jobs = grid.condor_q(daemon.name, "ScitokensFile", "TransferInput", schedd=PARKED)
    files = [[Path(job["ScitokensFile"]), Path(job["TransferInput"])] for job in jobs]
    change_entries(scratch, "[entries.north_gpu", "[entries.gpu")
    change_entries(scratch, "[entries.gpu]\n", '[entries.gpu]\nformer_names = ["north_gpu", "older"]\n')
    daemon.delete_database()
    daemon.start()

    sent = []

    def renewed():
        sent.append(send("gpu", 0))
        found = [path.read_text().strip() for pair in files for path in pair]
        assert all(text in {each[n % 2] for each in sent} for n, text in enumerate(found))
        assert not (folder / "credential_unused").exists()

    eventually(renewed)
    assert {path.stat().st_mode & 0o777 for pair in files for path in pair} == {0o600}
    run(daemon, "remove gpu --force")
    eventually(lambda: [path.name for path in folder.iterdir()] == ["notes"])


def test_a_request_from_the_wrong_identity_brings_no_pilot_and_is_reported(daemon, collector):
    daemon.start()
    copied = cycle(collector, group="copied").request("north", 5)
    own = Cycle(factory_ad(collector), "pilot@grid", group="own").request("north", 5)
    collector.send(copied | {"AuthenticatedIdentity": Collector.IDENTITY}, own, user="pilot")
    collector.send(cycle(collector).request("north_gpu", 1))
    daemon.reaches("north_gpu", idle=1)
    eventually(lambda: len(notices(daemon)) == 2)
    assert all("'pilot@grid', which is the identity of no Frontend" in n["text"] for n in notices(daemon))
    assert daemon.entry("north")["total"] == 0
    assert "identity of no Frontend" in daemon.command("why", "north").stdout


def test_each_group_has_its_own_removal_mode_and_silence_removes_nothing(grid, daemon, collector):
    daemon.start()
    main, gpu = cycle(collector), cycle(collector, group="gpu")
    collector.send(main.request("north", 4), gpu.request("north", 4))
    daemon.reaches("north", idle=8)
    collector.send(
        main.request("north", 0, 0), gpu.request("north", 1, ReqRemoveExcess="WAIT", ReqRemoveExcessMargin=1)
    )
    eventually(lambda: by_group(grid, daemon) == {"astro.main": 4, "astro.gpu": 2})

    collector.forget_requests()
    counts = "GlideinMonitorRequestedIdle"
    eventually(lambda: collector.ads("glidefactoryclient")["north@astro.gpu"][counts] == 0)
    daemon.cycles(4)
    assert by_group(grid, daemon) == {"astro.main": 4, "astro.gpu": 2}


def test_pilots_still_count_when_their_credential_is_replaced_by_another_kind(grid, daemon, collector):
    daemon.start()
    collector.send(cycle(collector).request("north_gpu", 10))
    daemon.reaches("north_gpu", idle=10)
    before = queue(grid, daemon.name)
    time.sleep(3)  # A Frontend's cycles are apart. The old ad stays in the collector.
    collector.send(cycle(collector, "3.11").request("north_gpu", 10, 77, id="OTHER002"))
    total = "GlideinMonitorRequestedMaxGlideins"
    eventually(lambda: collector.ads("glidefactoryclient")["north_gpu@astro.main"][total] == 77)
    daemon.cycles()
    assert queue(grid, daemon.name) == before


def test_a_shadow_reads_the_requests_silently_and_the_switch_doubles_no_pilot(
    grid, daemon, collector, scratch
):
    key = next(keys_in(scratch / "work", create=True))
    factory = {"Name": f"v1@{daemon.name}", "PubKeyID": key.id, "PubKeyValue": key.public.decode()}
    request = Cycle(factory, Collector.IDENTITY).request("north", 5, id="ABCD1234", ReqRemoveExcess="IDLE")
    submit_as_factory(grid, daemon.name, "north", 3)
    submit_as_factory(grid, daemon.name, "north", 2, group="gpu")
    before = queue(grid, daemon.name)
    collector.send(request)

    daemon.start("--shadow")
    eventually(lambda: [each["submit"] for each in daemon.entry("north")["decisions"]] == [2])
    daemon.cycles()
    assert not collector.ads("glidefactoryglobal") and not collector.ads("glidefactory")
    daemon.kill()
    assert (queue(grid, daemon.name), (scratch / "proxies").exists()) == (before, False)

    daemon.start().reaches("north", idle=7)
    daemon.cycles()
    assert before.items() <= queue(grid, daemon.name).items()
    assert by_group(grid, daemon) == {"astro.main": 5, "astro.gpu": 2}


def test_the_ads_follow_pauses_and_reloads_and_a_second_factory_is_reported(grid, daemon, collector, scratch):
    daemon.start()
    eventually(lambda: collector.ads("glidefactory").keys() == {"north", "north_gpu", "south", "west"})
    daemon.api("POST", "/pause?scope=entries/north", {"reason": "new cooling"})
    eventually(lambda: "new cooling" in collector.ads("glidefactory")["north"]["GLIDEIN_Downtime_Comment"])
    ads = collector.ads("glidefactory")
    assert [name for name, ad in ads.items() if ad["GLIDEIN_In_Downtime"]] == ["north"]

    path = scratch / "entries.d" / "glideinWMS.toml"
    path.write_text(
        path.read_text().replace("[entries.north_gpu]\n", "[entries.north_gpu]\nenabled = false\n")
    )
    daemon.reload()
    eventually(lambda: collector.ads("glidefactory").keys() == {"north", "south", "west"})

    rival = {
        key: ads["north_gpu"][key]
        for key in ("MyType", "GlideinMyType", "Name", "FactoryName", "GlideinName")
    }
    text = "".join(f'{key} = "{value}"\n' for key, value in rival.items())

    def reported():
        grid.run("condor_advertise", "UPDATE_AD_GENERIC", input=text)
        assert "a factory also advertises" in daemon.log

    eventually(reported)
