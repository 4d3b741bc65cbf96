"""`check`, `render` and `init`."""

import base64
import json
import re
import shutil
import subprocess
import time

import pytest

from tests.daemon import COMMAND, static
from tests.grid import ROOT, TOOL

SITE = """
[entries.north]
former_names = ["old"]
client_limits.max_idle = 3
pilot = { cpus = 8, memory = "16GB" }
clients.astro.pilot.cpus = 2
sub_entries.ce1.htcondor.grid_resource = "condor ce1.example.org ce1.example.org:9619"
sub_entries.ce2 = { enabled = false, htcondor.grid_resource = "arc ce2.example.org" }
"""
LOCAL = '[broker]\nname = "n"\nstate_dir = "state"\n[backends.here]\ntype = "local"\n'
ENTRY = 'backend = "here"\nlimits = { max_idle = 1, max_total = 1 }\n'


@pytest.mark.parametrize("name", ["broker.toml", "demo.toml"])
def test_the_files_in_etc_are_valid(command, name):
    result = command("check", "--config", ROOT / "etc" / name)
    assert (result.exit_code, result.stderr) == (0, "")
    assert "is valid" in result.stdout


def test_check_prints_the_effective_configuration_and_writes_nothing(command, write, monkeypatch, tmp_path):
    monkeypatch.setenv("PILOT_BROKER_CONFIG", str(write(SITE)))
    north = json.loads(command("check", "--json").stdout)["entries"]["north"]
    assert (north["enabled"], north["limits"]) == (True, {"max_idle": 10, "max_total": 100})
    assert north["client_limits"] == {"max_idle": 3}
    assert {name: sub["enabled"] for name, sub in north["sub_entries"].items()} == {"ce1": True, "ce2": False}
    assert not (tmp_path / "state").exists()


def test_a_bad_or_missing_file_is_status_2_with_its_problems_on_standard_error(command, write, tmp_path):
    result = command("check", "--json", "--config", write('[entries.e]\nbackend = "\\u001b[2J"\nuse = 1'))
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 2)
    assert "\x1b" not in result.stderr
    result = command("check", "--config", tmp_path / "none.toml")
    assert result.exit_code == 2
    assert "none.toml: cannot be read" in result.stderr


def test_render_shows_the_chosen_sub_entry_and_client(command, write):
    def submit(*arguments):
        return json.loads(command("render", *arguments, "--json", "--config", write(SITE)).stdout)["submit"]

    assert submit("north")["grid_resource"].startswith("condor ce1")
    assert submit("old") == submit("north")
    chosen = submit("north", "--sub-entry", "ce2", "--client", "astro")
    assert (chosen["grid_resource"], chosen["request_cpus"]) == ("arc ce2.example.org", "2")
    assert "\nuniverse = grid\n" in command("render", "north", "--config", write(SITE)).stdout


def test_render_takes_a_client_that_has_a_pilot_and_quotes_its_command(command, write):
    pilot = 'clients.c.pilot = { executable = "/bin/echo", arguments = ["a b"] }'
    path = write(f"[entries.e]\n{ENTRY}{pilot}", head=LOCAL)
    assert command("render", "e", "--config", path).stdout.endswith("/bin/echo 'a b'\n")
    result = command("render", "e", "--client", "d", "--config", path)
    assert result.exit_code == 2
    assert "choose from c" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "meant"), [(["nort"], "north"), (["north", "--sub-entry", "CE2"], "ce2")]
)
def test_render_names_the_nearest_entry_or_sub_entry(command, write, arguments, meant):
    result = command("render", *arguments, "--config", write(SITE))
    assert result.exit_code == 2
    assert f'did you mean "{meant}"?' in result.stderr


@pytest.mark.parametrize("kind", ["slurm", "htcondor", "lsf", "pbs", "kubernetes"])
def test_init_writes_a_file_that_is_valid_also_with_its_comments_taken_up(command, tmp_path, kind):
    path = tmp_path / "new" / "broker.toml"
    assert command("init", kind, "--config", path).exit_code == 0
    assert json.loads(command("check", "--json", "--config", path).stdout)["backends"][kind]["type"] == kind
    filled = re.sub(r"(?m)^# (?=\w+ = )", "", path.read_text()).replace('executable = "pilot.sh"', "")
    path.write_text(filled)
    result = command("render", "first", "--config", path)
    assert (result.exit_code, result.stderr) == (0, "")


def test_init_overwrites_nothing(command, tmp_path):
    path, pilot = tmp_path / "broker.toml", tmp_path / "pilot.sh"
    pilot.write_text("mine")
    assert command("init", "htcondor", "--config", path).exit_code == 0
    before = path.read_text()
    result = command("init", "lsf", "--config", path)
    assert (result.exit_code, path.read_text(), pilot.read_text()) == (1, before, "mine")
    assert "File exists" in result.stderr


def token(expires):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expires}).encode()).decode().rstrip("=")
    return f"header.{claims}.signature"


def test_a_live_check_names_a_fix_for_each_file_and_passes_once_they_are_made(command, write, tmp_path):
    path = write(
        f'[entries.a]\n{ENTRY}pilot.executable = "a.sh"\ncredentials.scitoken_file = "{{entry}}.token"\n'
        f'[entries.b]\n{ENTRY}pilot.executable = "b.sh"\n'
        f'[entries.closed]\n{ENTRY}pilot.executable = "gone.sh"\nenabled = false\n',
        head=LOCAL,
    )
    (tmp_path / "b.sh").touch()
    (tmp_path / "a.token").write_text(token(86400))
    assert command("check", "--config", path).exit_code == 0
    result = command("check", "--live", "--config", path)
    assert result.exit_code == 1
    for words in ("a.sh: No such file", "expired at 1970-01-02", "chmod +x"):
        assert words in result.stdout
    assert result.stdout.count("FAILED") == result.stdout.count("fix:")
    assert "signature" not in result.output

    (tmp_path / "a.sh").touch(0o755)
    (tmp_path / "b.sh").chmod(0o755)
    (tmp_path / "a.token").write_text(token(time.time() + 3600))
    result = command("check", "--live", "--json", "--config", path)
    assert result.exit_code == 0
    assert [each["problem"] for each in json.loads(result.stdout)["findings"]] == [None] * 5
    assert not (tmp_path / "state").exists()


def test_a_live_check_tries_the_state_directory_the_proxy_and_the_tls_files(command, write, tmp_path):
    (tmp_path / "state").touch()
    (tmp_path / "junk").write_text("junk")
    path = write(
        '[api]\ntls_cert_file = "junk"\ntls_key_file = "junk"\n'
        f'[entries.a]\n{ENTRY}pilot.executable = "/bin/true"\ncredentials.proxy_file = "junk"',
        head=LOCAL,
    )
    output = command("check", "--live", "--config", path).stdout
    assert "state is not a directory" in output
    assert "FAILED  TLS certificate and key" in output
    assert "holds no X.509 certificate" in output


def test_a_live_check_tells_the_sick_back_end_and_partition_from_the_sound(grid, daemons):
    daemon = daemons(
        {
            "backends": {
                "factory": {"type": "htcondor", "schedd": "factory@grid"},
                "typo": {"type": "htcondor", "schedd": "factroy@grid"},
                "cluster": {"type": "slurm"},
            },
            "defaults": {"limits": {"max_idle": 1, "max_total": 1}, "pilot": {"executable": "/bin/true"}},
            "entries": {
                "vanilla": {"backend": "factory"},
                "sound": {"backend": "cluster", "slurm": {"partition": "a"}},
                "sick": {"backend": "cluster", "slurm": {"partition": "nowhere"}},
            },
            "demand": [static("c", "vanilla", 1), static("c", "sound", 1)],
        }
    )
    result = daemon.command("check", "--live", "--json")
    assert result.returncode == 1, result.stderr
    found = json.loads(result.stdout)["findings"]
    schedd, partition = [each for each in found if each["problem"]]
    assert (schedd["subject"], "[backends.typo]" in schedd["fix"]) == ("back end typo: listing", True)
    assert "partition" in partition["problem"].lower()
    assert partition["fix"]
    assert {"back end factory: listing", "back end cluster: listing"} < {each["subject"] for each in found}
    assert grid.condor_q(daemon.name) == grid.squeue(daemon.name) == []


def test_what_init_writes_for_slurm_passes_a_live_check_untouched(grid, scratch):
    for arguments in (["init", "slurm"], ["check", "--live"]):
        done = subprocess.run(
            [TOOL, "as-pilot", COMMAND, *arguments, "--config", scratch / "broker.toml"],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      back end slurm: listing" in done.stdout


def test_a_live_check_by_root_leaves_nothing_that_the_daemon_could_not_write_to(grid, scratch, command):
    command("init", "slurm", "--config", scratch / "broker.toml")
    (scratch / "state").mkdir()
    shutil.chown(scratch / "state", "pilot")
    result = command("check", "--live", "--config", scratch / "broker.toml")
    assert "ok      back end slurm: work_dir" in result.stdout
    assert "note: these results hold for root" in result.stdout
    assert list((scratch / "state").iterdir()) == []
