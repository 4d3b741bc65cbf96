"""An import into a folder that has an earlier one, and the operator's own files."""

import json
import shutil
from pathlib import Path

import pytest

from broker.parts import load_config
from tests.glideinwms.factory import CLIENT, PARKED, SAMPLE, imported, own_credentials, reconfig, run_import

MINE = """
[entries.mine]
backend = "factory"
groups = ["ce.north.invalid"]
limits = { max_idle = 1, max_total = 1 }
htcondor.grid_resource = "arc mine.invalid"
pilot.glideinwms = {}
"""
QUEUE = '<submit_attr name="+queue"'


def edit(path, *pairs):
    text = path.read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


def local(folder, text):
    (folder / "local.d").mkdir(exist_ok=True)
    (folder / "local.d/site.toml").write_text(text)


@pytest.fixture
def xml(tmp_path):
    """Already imported into its own folder."""
    imported(tmp_path, reconfig(tmp_path))
    return tmp_path / "glideinWMS.xml"


def test_every_local_setting_stands_when_the_xml_changes(grid, daemons, scratch):
    xml, daemon = reconfig(scratch), daemons({})
    daemon.config_file, daemon.write = scratch / "broker.toml", lambda: None
    imported(scratch, xml, "--schedd", PARKED)
    demand = [
        f'{{ type = "static", client = "{CLIENT}", entry = "{e}", idle = 9 }}' for e in ("north", "mine")
    ]
    settings = f"""
        broker = {{ name = "{daemon.name}", state_dir = "{daemon.state_dir}", interval = "300ms" }}
        api.listen = "127.0.0.1:{daemon.port}"
        demand = [{", ".join(demand)}]
        defaults.excess_grace = "1h"
        defaults.credentials = {{ scitoken_file = "{scratch}/token", proxy_file = "{scratch}/proxy" }}
        defaults.attributes.GLIDEIN_Collector = "pool.invalid"
        groups."ce.north.invalid".limits.max_total = 4
        entries.north.limits.max_idle = 2
        entries.north_gpu.limits.max_idle = 1
        """
    own_credentials(scratch)
    local(scratch, settings + MINE)
    shutil.chown(scratch / "local.d", "pilot")
    daemon.start().reaches("north", idle=2)
    daemon.reaches("mine", idle=1)

    gone = (
        '<entry name="north_gpu" gatekeeper="ce.north.invalid ce.north.invalid:9619" auth_method="scitoken"/>'
    )
    edit(xml, (gone, ""), ('glideins="401" idle="40"', 'glideins="800" idle="80"'))
    stray = f"{scratch}/local.d/site.toml: entries.north_gpu: is ignored"
    assert run_import(scratch, xml, "--schedd", PARKED, "--force").stdout.startswith(f"WARNING {stray}")
    changes = json.loads(daemon.command("reload", "--json").stdout)["changes"]
    assert changes.pop("warnings")[0].startswith(stray)
    assert changes == {"entries/north": ["limits.max_total: 200 -> 400"], "entries/north_gpu": ["removed"]}

    assert daemon.command("set", "entries.north.limits.max_idle=8").returncode == 0
    assert daemon.command("reload").returncode == 0
    daemon.reaches("north", idle=3)  # The group's limit binds, though the XML no longer needs it.
    daemon.cycles()
    assert len(grid.condor_q(daemon.name, schedd=PARKED)) == 4
    assert str(daemon.state_dir.name) in daemon.command("check").stdout
    assert daemon.command("backup", scratch).returncode == 0


def test_an_entry_that_turns_bad_stays_as_it_was_until_it_is_mended(xml, tmp_path):
    before = load_config(tmp_path / "broker.toml").entries
    edit(xml, (QUEUE, '<submit_attr name="queue"'), ('idle="40"', 'idle="80"'))
    edit(tmp_path / "config.d/10-more.xml", ('idle="30"', 'idle="3O"'), ("ENV/PROXY", "ENV/NEW"))
    for _ in range(2):
        lines = run_import(tmp_path, xml, "--force").stdout.splitlines()
        assert [line.split(":")[0] for line in lines[:2]] == ["KEPT north as it was", "KEPT south as it was"]
        after = load_config(tmp_path / "broker.toml").entries
        assert [name for name in before if after[name] != before[name]] == ["west"]
    edit(xml, ('<submit_attr name="queue"', QUEUE))
    edit(tmp_path / "config.d/10-more.xml", ('alias="south"', 'alias="south" enabled="False"'))
    after = imported(tmp_path, xml, "--force")[0].entries
    assert (after["north"].limits.max_idle, after["south"].enabled) == (40, False)


def test_the_operators_entries_neither_change_nor_come_back_in_half(xml, tmp_path):
    relying = '[entries.west]\nbackend = "factory"\n[[downtimes]]\nscope = "entries/south"\n'
    local(tmp_path, f"{MINE}{relying}start = 2030-01-01T00:00:00Z\n")
    before = load_config(tmp_path / "broker.toml").entries["mine"]
    shutil.rmtree(tmp_path / "config.d")
    edit(xml, ('"north_gpu"', '"mine"'), ('name="west"', 'name="east" auth_method="scitoken"'))
    report = json.loads(run_import(tmp_path, xml, "--force", "--json").stdout)
    assert [(each["name"], each["kept"]) for each in report["left_out"]] == [
        *(("mine", False), ("museum", False), ("south", True), ("west", True))
    ]
    entries = load_config(tmp_path / "broker.toml").entries
    assert (report["removed"], entries["mine"]) == (["north_gpu"], before)
    assert not entries["west"].enabled and not entries["south"].enabled

    local(tmp_path, "")
    assert list(imported(tmp_path, xml, "--force")[0].entries) == ["east", "mine", "north"]
    assert [path.name for path in (tmp_path / "entries.d").iterdir()] == ["glideinWMS.toml"]


def test_a_first_import_tells_the_operators_entries_from_those_that_an_overlay_moves(tmp_path):
    moved = 'backends.own = { type = "htcondor", schedd = "b@grid" }\nentries.north.backend = "own"'
    local(tmp_path, moved + MINE.replace("entries.mine", "entries.west"))
    assert run_import(tmp_path, SAMPLE).stdout.startswith("LEFT OUT west: a file of yours")
    entries = load_config(tmp_path / "broker.toml").entries
    assert (entries["north"].sub_entries["default"].backends, entries["west"].attributes) == (("own",), {})


def test_what_was_kept_outlives_the_main_file(xml, tmp_path):
    edit(tmp_path / "entries.d/glideinWMS.toml", ("[entries.north]", "[entries.north]\npriority = 3"))
    for _ in range(2):
        (tmp_path / "broker.toml").unlink()
        assert imported(tmp_path, xml, "--force")[0].entries["north"].priority == 3


@pytest.mark.parametrize("last", ["kept.toml", "10-more.toml", "glideinWMS.toml", "broker.toml"])
def test_an_import_that_dies_before_a_file_loses_nothing_once_it_is_repeated(tmp_path, monkeypatch, last):
    shutil.copytree(SAMPLE.with_name("imported-0.1.0"), tmp_path, dirs_exist_ok=True)
    main, replace = tmp_path / "broker.toml", Path.replace
    local(tmp_path, MINE.replace('backend = "factory"', ""))
    demand = f'[[demand]]\ntype = "static"\nclient = "{CLIENT}"\nentry = "mine"\nidle = 1\n'
    edit(main, ("[defaults]\n", f"{demand}[defaults]\n"))
    edit(tmp_path / "entries.d/glideinWMS.toml", ("[entries.north]", "[entries.north]\npriority = 3"))
    before = load_config(main)

    def die(partial, path):
        if path.name == last:
            raise SystemExit(137)
        replace(partial, path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", die)
        assert run_import(tmp_path, SAMPLE, "--force").exit_code == 137
    after, _ = imported(tmp_path, SAMPLE, "--force")
    assert (after.entries["north"].priority, after.demand) == (3, before.demand)
    assert after.entries["mine"] == before.entries["mine"]


def test_a_mistake_in_the_operators_files_stops_the_import(xml, tmp_path):
    local(tmp_path, "entries.north.limits.max_idel = 1")
    before = (tmp_path / "entries.d/glideinWMS.toml").read_text()
    edit(xml, ('idle="40"', 'idle="80"'))
    result = run_import(tmp_path, xml, "--force")
    assert (result.exit_code, (tmp_path / "entries.d/glideinWMS.toml").read_text()) == (2, before)
    assert "site.toml: entries.north.limits.max_idel" in result.stderr


def test_a_folder_of_the_last_release_loses_nothing_in_silence(tmp_path):
    shutil.copytree(SAMPLE.with_name("imported-0.1.0"), tmp_path, dirs_exist_ok=True)
    main, entries = tmp_path / "broker.toml", tmp_path / "entries.d/glideinWMS.toml"
    local(tmp_path, MINE.replace('backend = "factory"', "").replace("pilot.glideinwms = {}", ""))
    (tmp_path / "more.toml").write_text("clients.astro.weight = 2")
    added = '[api]\nlisten = "127.0.0.1:9"\n[entries.also]\nlimits = { max_idle = 1, max_total = 1 }\n'
    edit(
        main,
        ("include = [", 'state_dir = "state"\ninclude = ["more.toml", '),
        ("[defaults]\n", f'{added}[defaults]\nexcess_grace = "1h"\n'),
        ('[groups."ce.north.invalid"]', '[groups."ce.north.invalid"]\nlimits.max_idle = 7'),
    )
    edit(
        entries,
        ("max_idle = 20,", "max_idle = 21,"),
        ("[entries.north]", '[entries.north]\ncredentials.proxy_file = "p"'),
    )
    before, text = load_config(main), entries.read_text()

    report = json.loads(run_import(tmp_path, SAMPLE, "--force", "--json").stdout)
    after = load_config(main)
    assert report["changes"].keys() == {"broker", "entries/north", "upkeep"}  # That is for deleted entries.
    assert [line.split(":")[0] for line in report["changes"]["broker"]] == ["include", "overlay"]
    assert report["changes"]["entries/north"] == ["limits.max_idle: 21 -> 20"]
    assert all(after.entries[name] == before.entries[name] for name in ("mine", "also"))
    assert (tmp_path / report["copies"] / "entries.d/glideinWMS.toml").read_text() == text

    report = json.loads(run_import(tmp_path, SAMPLE, "--force", "--json").stdout)
    assert (report["copies"], report["warnings"], load_config(main)) == (None, [], after)
    edit(main, ("[broker]", '[broker]\nretention = "1d"'))
    again, _ = imported(tmp_path, SAMPLE, "--force")
    assert (again.broker.retention, again.api.port) == (86400, 9)
