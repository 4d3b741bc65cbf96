"""What a valid file means."""

from pathlib import Path

from broker.config.describe import changes, effective
from broker.config.tables import Limits
from broker.model.pilots import Place
from broker.model.scopes import Scope
from broker.parts import load_config


def launch(config, client="c", entry="e", sub_entry="default"):
    return config.entries[entry].sub_entries[sub_entry].launch(client)


def test_settings_flow_key_by_key_from_defaults_through_templates_to_the_sub_entry(load):
    config = load("""
        [templates.a]
        pilot = { cpus = 2, gpus = 1, memory = "1GB", disk = "1GB", arguments = ["a", "a"] }
        htcondor.submit = { x = 1, y = 1 }
        [templates.b]
        pilot = { cpus = 4, memory = "2GB", disk = "2GB" }
        [entries.e]
        use = ["a", "b"]
        pilot = { memory = "3GB", disk = "3GB", arguments = ["e"] }
        [entries.e.sub_entries.s]
        pilot.disk = "4GB"
        htcondor.submit.y = 2
    """)
    pilot = launch(config, sub_entry="s").pilot
    assert (pilot.executable, pilot.gpus, pilot.cpus) == (Path("/bin/true"), 1, 4)
    assert (pilot.memory >> 30, pilot.disk >> 30, pilot.arguments) == (3, 4, ("e",))
    assert config.entries["e"].sub_entries["s"].options.submit == {"x": 1, "y": 2}


def test_limits_stop_at_the_entry_and_each_scope_has_its_own(load):
    config = load("""
        [clients.c]
        limits.max_total = 7
        [groups.g]
        limits.max_held = 0
        [entries.e]
        limits.max_idle = 20
        client_limits = { max_idle = 3, max_total = 4 }
        clients.c.limits.max_total = 5
        sub_entries = { s = {}, t = { limits.max_idle = 2, groups = ["g"] } }
    """)
    expected = {
        "entries/e": Limits(max_idle=20, max_total=100),
        "entries/e/sub_entries/s": Limits(),
        "entries/e/sub_entries/t": Limits(max_idle=2),
        "entries/e/clients/c": Limits(max_idle=3, max_total=5),
        "entries/e/clients/other": Limits(max_idle=3, max_total=4),
        "clients/c": Limits(max_total=7),
        "clients/other": Limits(),
        "groups/g": Limits(max_held=0),
        "backends/one": Limits(),
        "entries/other": None,
    }
    assert {scope: config.limits_of(Scope.parse(scope)) for scope in expected} == expected
    assert "groups/g" in config.scopes_of(Place("one", "e", "t", "c"))
    assert "groups/g" not in config.scopes_of(Place("one", "e", "s", "c"))


def test_the_most_specific_pilot_and_credential_of_a_client_win(load, tmp_path):
    config = load("""
        [clients.c]
        pilot = { cpus = 2, arguments = ["c"] }
        credentials.scitoken_file = "c/{entry}.{sub_entry}"
        [entries.e]
        pilot = { cpus = 8, gpus = 1 }
        clients.c.pilot.arguments = ["e", "c"]
        [entries.f]
    """)
    here, there, other = launch(config), launch(config, entry="f"), launch(config, "other")
    assert (here.pilot.cpus, here.pilot.gpus, here.pilot.arguments) == (2, 1, ("e", "c"))
    assert there.pilot.arguments == ("c",)
    assert here.credentials.scitoken_file == tmp_path / "c/e.default"
    assert there.credentials.scitoken_file == tmp_path / "c/f.default"
    assert (other.pilot.cpus, other.credentials.scitoken_file) == (8, None)


def test_a_later_layer_chooses_between_executable_and_glidein(load):
    config = load("""
        [entries.e]
        pilot.glidein = { collector = "cm", token_file = "token" }
        clients.own.pilot.executable = "/bin/false"
    """)
    assert (launch(config).pilot.executable, launch(config).pilot.glidein.collector) == (None, "cm")
    assert (launch(config, "own").pilot.executable.name, launch(config, "own").pilot.glidein) == (
        "false",
        None,
    )


def test_a_sub_entry_may_name_another_back_end_or_be_disabled(load):
    subs = (
        load("""
        [backends.here]
        type = "local"
        [entries.e.sub_entries]
        s = { enabled = false }
        t = { backend = "here" }
    """)
        .entries["e"]
        .sub_entries
    )
    assert [(sub.enabled, sub.backends) for sub in subs.values()] == [(False, ("one",)), (True, ("here",))]


def test_a_path_is_relative_to_the_file_that_holds_it(load, tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    config = load(
        '[entries.main]\npilot.executable = "p.sh"\n[templates.t]\ncredentials.proxy_file = "proxy"',
        site='[entries.e]\nuse = ["t"]\npilot.executable = "p.sh"',
    )
    assert config.broker.state_dir == tmp_path / "state"
    assert launch(config, entry="main").pilot.executable == tmp_path / "p.sh"
    assert launch(config).pilot.executable == tmp_path / "more/p.sh"
    assert launch(config).credentials.proxy_file == tmp_path / "proxy"


def test_demand_adds_up_over_files_and_an_editors_hidden_file_is_passed_over(load):
    demand = '[[demand]]\ntype = "static"\nclient = "c"\nentry = "e"\nidle = {}\n'
    config = load("[entries.e]\n" + demand.format(1), b=demand.format(3), a=demand.format(2), **{".#a": "?"})
    assert [source.idle for source in config.demand] == [1, 2, 3]


def test_a_file_saved_on_windows_or_typed_another_way_means_the_same(write):
    path = write('[entries.e]\npilot = { memory = "16GB", walltime = "12h" }  # café\n')
    clean = effective(load_config(path))
    path.write_bytes(path.read_text().replace("\n", " \r\n\r\n\t").encode("utf-8-sig"))
    assert effective(load_config(path)) == clean
    for spelling in ("memory = 16384\nwalltime = 12:00:00", "memory = '16 gib'\nwalltime = 'PT12H'"):
        assert effective(load_config(write(f'[entries."e".pilot]\n{spelling}'))) == clean


def test_changes_are_those_of_the_effective_values(load):
    old = load('[entries.e]\n[entries.same]\npilot.memory = "1GB"\n[entries.gone]\n[entries.old]')
    new = load("""
        [templates.t]
        limits.max_idle = 50
        excess_grace = "never"
        [entries.e]
        use = ["t"]
        [entries.same]
        pilot.memory = 1024
        [entries.new]
        former_names = ["old"]
        [entries.added]
    """)
    assert changes(old, new) == {
        "entries/e": ["limits.max_idle: 10 -> 50", 'upkeep.excess_grace: 300 -> "never"'],
        "entries/gone": ["removed"],
        "entries/added": ["added"],
        "entries/old": ["renamed to new"],
        "entries/new": ['name: "old" -> "new"', 'former_names: [] -> ["old"]'],
    }
