"""The staging area: its blacklists, `check --live` on it, and the watch on its web server."""

import asyncio
import os
import shutil
import subprocess
from unittest.mock import AsyncMock

import pytest

from broker.engine.parts import Parts
from broker.engine.staging import Stager
from broker.glideinwms import blacklist
from broker.glideinwms.findings import findings
from broker.glideinwms.watch import StageWatch
from broker.model.pilots import Place, State
from broker.model.records import Terms
from broker.model.staging import StagingError
from broker.parts import load_config, make_backend, make_batch
from tests.engine.rig import Rig
from tests.glideinwms.factory import reconfig, web_server
from tests.waiting import eventually_async

NODE = os.uname().nodename
CONFIG = """
[broker]
name = "east"
state_dir = "state"
[backends.factory]
type = "htcondor"
[glideinwms]
work_dir = "work"
stage_dir = "stage"
stage_url = "{url}"
[entries.{name}]
backend = "factory"
former_names = {former}
limits = {{ max_idle = 1, max_total = 1 }}
pilot.glideinwms.verbosity = "std"
htcondor.grid_resource = "condor ce@grid {ce}:9"
{more}
"""


@pytest.fixture
def web(tmp_path):
    reconfig(tmp_path)
    with web_server(tmp_path / "stage") as server:
        yield server


@pytest.fixture
def configure(tmp_path, web):
    def load(name="north", *former, url=web.url, ce="127.0.0.1", more=""):
        path = tmp_path / "broker.toml"
        path.write_text(CONFIG.format(name=name, former=list(former), url=url, ce=ce, more=more))
        return load_config(path)

    return load


def staged_blacklist(config):
    [name] = config.entries
    make_batch(config, Place("factory", name, "default", "astro"), 1, "0" * 16).prepare()
    return config.glideinwms.stage_dir / f"entry_{name}" / blacklist.NAME


def nodes(path):
    return [line for line in path.read_text().splitlines() if not line.startswith("#")]


def test_a_new_entry_gets_an_empty_blacklist_and_keeps_what_an_operator_writes(configure):
    path = staged_blacklist(configure())
    assert (nodes(path), path.stat().st_mode & 0o777) == ([], 0o644)
    path.write_text("'wn7.example'")
    assert staged_blacklist(configure(more="attributes.A = 1")).read_text() == "'wn7.example'"


def test_a_blacklist_follows_each_rename_once(configure):
    staged_blacklist(configure("a")).write_text("'one'\n'two'\n")
    staged_blacklist(configure("b")).write_text("'own'")  # As after the factory's reconfig.
    b = staged_blacklist(configure("b", "a"))
    assert nodes(b) == ["'own'", "'one'", "'two'"]
    b.write_text("'two'\n")
    assert nodes(staged_blacklist(configure("b", "a"))) == ["'two'"]
    c = staged_blacklist(configure("c", "a", "b"))
    assert nodes(c) == ["'two'"]
    c.write_text("'three'\n")
    assert nodes(staged_blacklist(configure("b", "a", "c"))) == ["'two'", "'three'"]


async def test_pilots_that_were_queued_before_a_rename_learn_of_nodes_listed_since(configure, tmp_path):
    (old := staged_blacklist(configure("a"))).write_text("'one'\n")
    config = configure("b", "never_staged", "a")
    staged_blacklist(config).write_text("'two'\n")
    rig = Rig(tmp_path)
    rig.make_engine(config)
    watching = asyncio.create_task(StageWatch(rig.ledger, shadow=False).run())
    try:
        await eventually_async(lambda: nodes(old) == ["'one'", "'two'"])
    finally:
        watching.cancel()
    assert nodes(staged_blacklist(config)) == ["'two'"]


@pytest.mark.parametrize(
    ("content", "listed"),
    [
        (f"'other'\n'{NODE}'\n".encode(), True),
        (f"\ufeff{NODE.upper()}\r\n".encode(), True),
        (f'  "{NODE}."  # no CVMFS'.encode(), True),
        (f"\u2018{NODE}\u2019".encode(), True),
        (f"'{NODE}'\r\n".encode("utf-16"), True),
        (f"# '{NODE}'\n'{NODE}1'\n'x.{NODE}'\n'other' # was {NODE}\n".encode(), False),
        (f"'other' has the disk of {NODE}\n".encode(), False),
        (b"", False),
    ],
)
def test_a_pilot_gives_up_on_a_listed_node_however_the_list_was_typed(tmp_path, content, listed):
    (tmp_path / "list").write_bytes(content)
    (tmp_path / "settings").write_text(f"ERROR_GEN_PATH /bin/echo\nENTRY_BLACKLIST_FILE {tmp_path}/list\n")
    result = subprocess.run(
        ["bash", blacklist.CHECKER, tmp_path / "settings"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.split()[0]) == ((1, "-error") if listed else (0, "-ok"))
    assert (f"{NODE} is in nodes.blacklist" in result.stdout) == listed


async def problems(config):
    return [each.problem for each in await findings(config) if each.problem]


async def test_a_sound_staging_area_passes_and_the_check_writes_nothing(configure, tmp_path):
    config = configure()
    before = set(tmp_path.rglob("*"))
    assert [each.problem for each in await findings(config)] == [None] * 3
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("stage", None, "stage cannot be read: No such file"),
        ("work", None, "work/signatures.sha1 cannot be read: No such file"),
        ("work/signatures.sha1", "", "signatures.sha1 has no line for the main files"),
        ("stage/description.aaaaaa.cfg", None, "description.aaaaaa.cfg cannot be read"),
        ("stage/signature.aaaaaa.sha1", "", "signature.aaaaaa.sha1 does not match its checksum in"),
        ("stage/cat_consts.aaaaaa.sh", "edited", "cat_consts.aaaaaa.sh does not match its checksum in"),
    ],
)
async def test_check_and_daemon_name_the_same_broken_main_file(configure, tmp_path, name, text, expected):
    config, path = configure(), tmp_path / name
    staged_blacklist(config)
    path.rename(tmp_path / "gone") if text is None else path.write_text(text)
    with pytest.raises(StagingError, match=expected) as error:
        staged_blacklist(config)
    assert (await problems(config))[0] == str(error.value)


def test_global_settings_that_can_no_longer_be_read_are_a_local_fault(configure, tmp_path):
    config = configure()
    (tmp_path / "work" / "attributes.cfg").mkdir()
    with pytest.raises(StagingError, match=r"attributes\.cfg cannot be read"):
        staged_blacklist(config)
    (tmp_path / "work" / "params.cfg").write_text("A \t'cut sho")
    with pytest.raises(StagingError, match=r"params\.cfg has a value that is not a Python literal"):
        staged_blacklist(config)


@pytest.mark.parametrize("fault", ["its own file is missing", "its folder cannot be written"])
async def test_a_fault_of_one_entry_holds_back_no_other(configure, tmp_path, fault):
    other = "[entries.south]\nbackend = 'factory'\npilot.glideinwms.verbosity = 'std'\n"
    other += "limits = { max_idle = 1, max_total = 1 }"
    config = configure(more=f"pilot.glideinwms.files = [{{ path = 'own.sh' }}]\n{other}")
    if "folder" in fault:
        (tmp_path / "own.sh").touch()
        (tmp_path / "stage" / "entry_north").touch()
    rig = Rig(tmp_path)
    rig.make_engine(config)
    stager = Stager(make_backend(config, "factory"), rig.ledger, Parts(make_backend, list, make_batch))
    north, south = (Place("factory", name, "default", "astro") for name in ("north", "south"))
    assert await stager.stage(stager.make_batch(north, 1, "1" * 16))
    assert await stager.stage(stager.make_batch(south, 1, "2" * 16)) is None
    assert list(rig.ledger.staging.reasons) == [north]
    assert [each.entries for each in rig.ledger.faults] == [{"north"}]


async def test_the_check_finds_an_address_that_serves_nothing_or_only_this_machine(configure, web, tmp_path):
    assert await problems(configure(url=f"{web.url}/")) == []
    assert await problems(configure(url=f"{web.url}/x")) == [
        f"{web.url}/x/description.aaaaaa.cfg gives status 404"
    ]
    assert await problems(configure(ce="ce.invalid")) == ["at north it would mean the worker node itself"]
    assert await problems(configure(url="stage/here")) == ["it is not an http or https address"]
    [problem] = await problems(configure(url="http://127.0.0.1:99999"))
    assert "cannot be fetched" in problem
    shutil.copytree(tmp_path / "stage", tmp_path / "stage" / "old")
    staged_blacklist(configure())
    [problem] = await problems(configure(url=f"{web.url}/old"))
    assert problem == f"{web.url}/old/entry_north/nodes.blacklist gives status 404"


async def test_the_check_finds_an_entrys_missing_file_and_a_folder_that_cannot_be_written(
    configure, tmp_path
):
    (tmp_path / "stage" / "entry_north").symlink_to("nowhere")
    assert await problems(configure(more="pilot.glideinwms.files = [{ path = 'own.sh' }]")) == [
        f"this account cannot write to {tmp_path}/stage/entry_north",
        f"{tmp_path}/own.sh cannot be read: No such file or directory",
    ]


async def test_a_web_server_closes_the_entries_while_it_is_down_if_it_has_ever_answered(
    configure, web, tmp_path
):
    rig = Rig(tmp_path)
    rig.make_engine(configure())
    ledger, watch = rig.ledger, StageWatch(rig.ledger, shadow=False)

    async def while_down(down):
        web.down = down
        await watch.check()
        return [fault.level for fault in ledger.faults], list(ledger.staging.reasons)

    assert await while_down(True) == ([], [])
    ledger.new_pilot(Place("factory", "north", "default", "astro"), "", Terms(), 0, State.RUNNING)
    assert await while_down(True) == (["warning"], [])
    assert await while_down(False) == ([], [])
    assert [await while_down(down) for down in (True, True, False, True, True)] == [([], [])] * 5
    assert await while_down(True) == (["error"], ["north"])
    assert ledger.staging.reasons["north"] == f"{web.url}/description.aaaaaa.cfg gives status 503"
    assert await while_down(False) == ([], [])


async def test_the_default_address_is_not_watched(configure, tmp_path, monkeypatch):
    configure()
    path, rig, fetch = tmp_path / "broker.toml", Rig(tmp_path), AsyncMock()
    monkeypatch.setattr("broker.glideinwms.watch.unserved", fetch)
    path.write_text(path.read_text().replace("stage_url", "# stage_url"))
    rig.make_engine(load_config(path))
    rig.ledger.new_pilot(Place("factory", "north", "default", "astro"), "", Terms(), 0, State.RUNNING)
    await StageWatch(rig.ledger, shadow=False).check()
    fetch.assert_not_called()
