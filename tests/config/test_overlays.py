"""Overlays, the origins that `check` shows, and `set`."""

import json
import os
import tomllib
from concurrent.futures import ThreadPoolExecutor
from subprocess import run
from sys import executable

import pytest

from broker.config.address import load_address
from broker.config.describe import changes, lost_files
from broker.config.errors import ConfigError
from broker.parts import load_config
from tests.config.conftest import HEAD

SITES = """
[templates.big]
pilot.cpus = 8
[groups.g]
[clients.astro]
pilot.arguments = ["sky"]
[entries.north]  # Ask Kari.
use = ["big"]
groups = ["g"]
limits = { max_idle = 40, max_total = 400 }
[entries.south.sub_entries.a]
[[downtimes]]
scope = "entries/north"
start = 2030-01-01T00:00:00Z
"""


@pytest.fixture
def lay(write, tmp_path):
    """Writes each keyword as an overlay, and returns the main file."""

    def lay(patterns='"local.d/*.toml"', **overlays):
        (tmp_path / "local.d").mkdir(exist_ok=True)
        for name, text in overlays.items():
            (tmp_path / f"local.d/{name}.toml").write_text(text)
        return write("", head=HEAD.replace("[backends", f"overlay = [{patterns}]\n[backends"), sites=SITES)

    return lay


def test_overlays_change_single_keys_in_order_and_add_entries(lay, tmp_path):
    main = lay(
        '"local.d/*.toml", "*.toml", "local.d/a.toml"',
        a="entries.north.limits.max_idle = 1\nbroker.state_dir = 'here'",
        b="""
        api.listen = "127.0.0.1:9"
        defaults.limits.max_held = 7
        downtimes = [{ scope = "entries/west", start = 2030-01-01T00:00:00Z }]
        entries.north = { groups = [], limits.max_idle = 2, pilot.executable = "own.sh" }
        entries.south.sub_entries.b.backend = "one"
        entries.west.backend = "one"
        """,
    )
    main.write_text(main.read_text().replace('"more/*.toml"', '"*/*.toml"'))  # That matches overlays too.
    config = load_config(main)
    north = config.entries["north"]
    assert (north.limits.max_idle, north.limits.max_total, north.limits.max_held) == (1, 400, 7)
    pilot = north.sub_entries["default"].launch("any").pilot
    assert (pilot.cpus, pilot.executable) == (8, tmp_path / "local.d/own.sh")
    assert (north.sub_entries["default"].groups, list(config.entries["south"].sub_entries)) == (
        (),
        ["a", "b"],
    )
    assert [each.scope for each in config.downtimes] == ["entries/north", "entries/west"]
    assert (config.broker.state_dir, config.api.port) == (tmp_path / "local.d/here", 9)

    (tmp_path / "local.d/c.toml").write_text("[entries.broken")
    assert load_address(main) == (config.broker, config.api)
    (tmp_path / "local.d/c.toml").write_text("[api]\nlisten = ")
    with pytest.raises(ConfigError, match=r"c\.toml: is not valid TOML"):
        load_address(main)


def test_an_error_names_the_file_in_which_the_key_was_written(lay, command, tmp_path):
    main = lay(
        a="entries.north.limits.max_idel = 1\nbroker.overlay = []\nbackends.one.timeout = 5",
        b="entries.north.limits.max_total = 5\nentries.south.htcondor.submit.queue = 9",
    )
    lines = command("check", "--config", main).stderr.replace(f"{tmp_path}/", "").splitlines()
    assert [line.split(": ")[:2] for line in lines[:3]] == [
        ["local.d/a.toml", "broker.overlay"],
        ["local.d/a.toml", "backends.one.timeout"],
        ["local.d/a.toml", "entries.north.limits.max_idel"],
    ]
    lines = command("check", "--config", lay(a="")).stderr.replace(f"{tmp_path}/", "").splitlines()
    assert "local.d/b.toml" in lines[0] and "more/sites.toml" in lines[0] and "queue" in lines[0]


def test_a_table_that_lies_over_nothing_is_named_and_makes_no_entry(lay, command):
    main = lay(
        a="""
        entries.nroth.limits.max_idle = 1
        entries.south.sub_entries.gone.limits.max_idle = 1
        entries.north.sub_entries.default.limits.max_idle = 1
        groups.h.limits.max_idle = 1
        templates.bgi.priority = 1
        templates.big.limits = { max_idle = 1, max_held = 1 }
        defaults.limits = { max_total = 1, max_idle = 1 }
        entries.south.limits.max_total = 5
        """
    )
    shown = json.loads(command("check", "--json", "--config", main).stdout)
    assert {name: list(each["sub_entries"]) for name, each in shown["entries"].items()} == {
        "north": ["default"],
        "south": ["a"],
    }
    keys = [
        "entries.nroth",
        "entries.south.sub_entries.gone",
        "templates.bgi",
        "groups.h",
        "defaults.limits.max_total",
        "templates.big.limits.max_idle",
    ]
    assert [each.split(": ")[:2] for each in shown["warnings"]] == [
        [str(main.parent / "local.d/a.toml"), key] for key in keys
    ]
    assert 'the nearest is "north"' in command("check", "--config", main).stdout


def test_a_warning_that_has_gone_is_no_change(lay):
    assert changes(load_config(lay(a="entries.nroth.priority = 1")), load_config(lay(a=""))) == {}


def test_an_overlay_that_is_emptied_is_lost_unless_its_pattern_went_too(lay, tmp_path):
    old = load_config(lay(a="broker.interval = '5s'"))
    assert lost_files(old, load_config(lay(a=""))) == [tmp_path / "local.d/a.toml"]
    assert lost_files(old, load_config(lay(""))) == []


def test_check_says_where_each_value_comes_from(lay, command):
    main = lay(a="entries.north.limits.max_idle = 1\nbroker.database = 'postgresql://u:secret@h/d'")
    assert command("check", "--config", main).stdout.splitlines()[:-1] == [
        'broker.database = "**********"  # local.d/a.toml',
        "entries.north.limits.max_idle = 1  # local.d/a.toml",
    ]
    assert set(command("check", "north", "api", "--config", main).stdout.splitlines()) > {
        'entries.north.backend = "one"  # broker.toml, defaults',
        "entries.north.pilot.cpus = 8  # more/sites.toml, template big",
        "entries.north.limits.max_idle = 1  # local.d/a.toml",
        "entries.north.limits.max_total = 400  # more/sites.toml",
        'entries.north.clients.astro.pilot.arguments = ["sky"]  # more/sites.toml, client astro',
        'entries.north.excess_grace = "5m"  # built-in',
        'api.listen = "127.0.0.1:8618"  # built-in',
    }
    assert 'did you mean "limits"' in command("check", "entries.north.limts.x", "--config", main).stderr


def test_set_writes_to_the_overlay_that_has_the_key_or_else_to_its_own(lay, command, tmp_path):
    main, own = (
        lay(a="# Mine.\n[entries.north]\nlimits.max_idle = 1  # Why.\n"),
        tmp_path / "local.d/set.toml",
    )
    file = own.with_name("a.toml")
    file.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(file, 2001, 2001)
    before = file.stat()
    settings = ["entries.north.limits.max_idle=2", "entries.north.held.release_after = 1m"]
    settings += ["entries.north.pilot.walltime=12:00:00", 'entries.north.attributes={"a.b"="x=\\"y"}']
    assert command("set", *settings, "--config", main).stdout.splitlines()[:2] == [
        f"{file}: entries.north.limits.max_idle: 1 -> 2",
        f'{own}: entries.north.held.release_after: "5m" -> "1m"',
    ]
    assert file.read_text() == "# Mine.\n[entries.north]\nlimits.max_idle = 2  # Why.\n"
    assert (file.stat().st_mode, file.stat().st_uid) == (before.st_mode, before.st_uid)
    assert load_config(main).entries["north"].attributes == {"a.b": 'x="y'}

    texts = file.read_text(), own.read_text()
    for bad, words in (
        ("entries.nroth.limits.max_idle=3", 'the nearest is "north"'),
        ("entries.north.limits.max_total=many", "must be a whole number"),
        ("downtimes.scope=x", "must be a list"),
        ("entries.north.held.release_after.x=1", "release_after is not a table"),
        ("entries.north", "write KEY=VALUE"),
    ):
        result = command("set", "entries.north.limits.max_idle=3", bad, "--config", main)
        assert (result.exit_code, file.read_text(), own.read_text()) == (2, *texts)
        assert words in result.stderr


def test_set_mends_a_bad_value_and_says_truly_what_changes(lay, command):
    main = lay(
        a="entries.north = { use = 1 }\nbackends.one.type = 3\nbroker.database = 'postgresql://u:secret@h/d'"
    )

    def set_(*settings):
        result = command("set", *settings, "--config", main)
        assert result.exit_code == 0 and "secret" not in result.output
        return result.stdout.splitlines()[len(settings) :]

    assert "reload" in set_("entries.north.use=['big']", "backends.one.type=htcondor")[0]
    assert set_("broker.database=postgresql://u:secret2@h/d") == ["Restart the daemon to apply it."]
    assert set_("defaults.limits.max_idle=7")[0] == "Entries that this changes: 1 of 2."
    assert "no difference" in set_("entries.north.excess_grace=300s")[0]


def test_without_overlays_set_edits_the_file_of_the_table_and_commands_at_once_lose_nothing(write, tmp_path):
    main = write("", sites=SITES)
    settings = [
        "entries.north.limits.max_held=1",
        "entries.north.backoff.first=1s",
        "entries.south.priority=2",
    ]
    settings += ["templates.big.pilot.gpus=1", "api.listen=127.0.0.1:9"]
    with ThreadPoolExecutor(5) as threads:
        line = [executable, "-m", "broker", "set", "--config", main]
        list(threads.map(lambda each: run([*line, each], check=True), settings))
    text = (tmp_path / "more/sites.toml").read_text()
    north, south = (tomllib.loads(text)["entries"][name] for name in ("north", "south"))
    assert (north["limits"]["max_held"], north["backoff"], south["priority"]) == (1, {"first": "1s"}, 2)
    assert "# Ask Kari." in text and "gpus" in text and "127.0.0.1:9" in main.read_text()
