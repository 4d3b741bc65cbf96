import hashlib
import os
import time
from pathlib import Path

import classad2
import pytest

from broker.config.errors import ConfigError
from broker.glideinwms.main_files import main_signature
from broker.glideinwms.params import FrontendParams
from broker.model.pilots import Place
from broker.model.requests import Request
from broker.model.staging import StagingError
from broker.parts import load_config, make_backend, make_batch
from tests.glideinwms.factory import SAMPLE, imported, reconfig

CLIENT = "astro:urgent"
NEW_ENTRY = """
[entries.new]
backend = "factory"
pilot.request = false
pilot.glideinwms.verbosity = "std"
limits = { max_idle = 1, max_total = 1 }
htcondor = { grid_resource = "arc new.invalid" }
"""


def batch_of(config, entry, order=None, sub_entry="default", batch_id="0" * 16, **credentials):
    request = order and Request(
        "frontend", "k", CLIENT, entry, 1, tag=order.tag, parameters=order.parameters, **credentials
    )
    place = Place("factory", entry, sub_entry, CLIENT, order.tag if order else "")
    return make_batch(config, place, 1, batch_id, request)


def keys_of(config, batch):
    return make_backend(config, "factory").render(batch)["submit"]


def options_of(config, batch):
    words = keys_of(config, batch)["arguments"].strip('"').split()
    return dict(zip(words[::2], words[1::2], strict=True))


def pairs(content):
    return dict(line.split(" \t", 1) for line in content.decode().splitlines() if line[0] != "#")


def download(config, batch):
    """The entry's files by their names on the node, each checked as the script checks it."""
    options = options_of(config, batch)
    folder = config.glideinwms.stage_dir / f"entry_{options['-entry']}"
    description = pairs((folder / options["-descriptentry"]).read_bytes())
    signature = (folder / description["signature"]).read_bytes()
    assert hashlib.sha1(signature).hexdigest() == options["-signentry"]

    def fetch(name):
        content = (folder / name).read_bytes()
        assert f"{hashlib.sha1(content).hexdigest()}  {name}\n" in signature.decode()
        return content

    fetch(options["-descriptentry"])
    rows = {name: rest.split() for name, rest in pairs(fetch(description["file_list"])).items()}
    return {name: None if row[1] == "nocache" else fetch(row[0]) for name, row in rows.items()}


def with_local(folder, text):
    (folder / "out/local.d").mkdir(exist_ok=True)
    (folder / "out/local.d/mine.toml").write_text(text)
    return load_config(folder / "out/broker.toml")


@pytest.fixture
def config(tmp_path):
    return imported(tmp_path / "out", reconfig(tmp_path))[0]


def test_a_frontends_pilot_has_the_factorys_keys_and_arguments(config, tmp_path):
    order = FrontendParams(
        "astro.main",
        "ABCD1234",
        web={"WebURL": "http://astro.invalid/stage", "GroupName": "main"},
        params={"GLIDEIN_Collector": "a.b:1 $(x)", "CONDOR_ARCH": " "},
        idle_lifetime=600,
        project_id="P-1",
        files=(Path("/c/credential_x.idtoken"),),
    )
    batch = batch_of(config, "north", order, scitoken_file=Path("/c/token"))
    keys, options = keys_of(config, batch), options_of(config, batch)
    expected = {
        "grid_resource": "condor ce.north.invalid ce.north.invalid:9619",
        "executable": f"{tmp_path}/work/glidein_startup.sh",
        "transfer_input_files": "/c/credential_x.idtoken",
        "encrypt_input_files": "/c/credential_x.idtoken",
        "MY.ScitokensFile": '"/c/token"',
        "MY.xcount": "8",
        "MY.queue": '"long"',
        "MY.ProjectName": '"P-1"',
        "MY.GlideinFactory": '"east"',
        "MY.GlideinName": '"v1"',
        "MY.GlideinClient": '"astro.main"',
        "MY.GlideinFrontendName": '"astro:urgent"',
        "MY.GlideinSecurityClass": '"urgent"',
        "MY.GlideinCredentialIdentifier": '"ABCD1234"',
        "MY.GlideinEntrySubmitFile": '"entry_north/job.condor"',
        "MY.GlideinMaxWalltime": "171000",
        "MY.fename": '"feurgent"',
        "request_cpus": None,
        "MY.maxWallTime": None,
    }
    assert {key: keys.get(key) for key in expected} == expected
    assert keys["arguments"].startswith(
        "-v std -name v1 -entry north -clientname astro.main -schedd parked@grid"
    )
    expected = {
        "-sign": main_signature(config.glideinwms.work_dir).sha1,
        "-descript": "description.aaaaaa.cfg",
        "-proxy": "OSG",
        "-dir": "Condor",
        "-clientweb": "http://astro.invalid/stage",
        "-param_GLIDEIN_Collector": "a.dot,b.colon,1.nbsp,.dollar,.open,x.close,",
        "-param_GLIDEIN_Factory_Collector": "watch.dot,invalid",
        "-param_CONDOR_OS": "auto",
        "-param_CONDOR_ARCH": None,
        "-cluster": "$(Cluster)",
    }
    assert {key: options.get(key) for key in expected} == expected


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.usefixtures("config")
def test_a_frontends_idle_lifetime_spares_a_pilot_at_its_site_unless_the_entry_allows_it(tmp_path, allowed):
    config = with_local(tmp_path, NEW_ENTRY + "remove_at_site = true\n" * allowed)
    batch = batch_of(config, "new", FrontendParams("astro.main", "ABCD1234", idle_lifetime=600))
    rule = classad2.ExprTree(keys_of(config, batch)["periodic_remove"])

    def is_removed(age, **more):
        return rule.eval(classad2.ClassAd({"JobStatus": 1, "QDate": int(time.time()) - age, **more}))

    assert is_removed(0) is False
    assert is_removed(700) is True
    assert is_removed(700, GridJobId="arc new.invalid 5") is allowed


def test_an_arc_entry_that_wants_a_proxy_gets_no_token(config):
    batch = batch_of(
        config, "west", FrontendParams("astro.main"), scitoken_file=Path("/t"), proxy_file=Path("/p")
    )
    keys = keys_of(config, batch)
    assert (keys["x509userproxy"], keys["arc_rte"], keys.get("MY.ScitokensFile")) == ("/p", "ENV/PROXY", None)
    assert keys["arguments"][0] == keys["arguments"][-1] == '"'


def test_another_pilot_replaces_the_script_but_is_still_known_to_the_factory(config, tmp_path):
    config = with_local(tmp_path, f'[clients."{CLIENT}"]\npilot.executable = "/bin/true"')
    keys = keys_of(config, batch_of(config, "south", sub_entry="ce2"))
    assert (keys["executable"], keys["MY.GlideinName"]) == ("/bin/true", '"v1"')
    assert keys["MY.GlideinEntrySubmitFile"] == '"entry_south/job.ce2.condor"'


@pytest.mark.parametrize(
    "fields",
    [
        {"client_name": "a -web http://other"},
        {"credential_id": 'x"'},
        {"web": {"WebURL": "$ENV(HOME)"}},
        {"params": {"A B": "1"}},
        {"params": {"A": "1\nqueue 100"}},
        {"project_id": '" || true'},
    ],
)
def test_a_frontends_text_cannot_leave_its_place(fields):
    with pytest.raises(ValueError, match=r"not a valid|control character"):
        FrontendParams(**{"client_name": "astro.main"} | fields)


def test_a_percentage_overloads_that_share_of_batches(config, tmp_path):
    order = FrontendParams("astro.main", params={"GLIDEIN_OVERLOAD_ENABLED": "25%"})
    batches = [batch_of(config, "north", order, batch_id=f"{number:016x}") for number in range(200)]
    drawn = [options_of(config, batch)["-param_GLIDEIN_OVERLOAD_ENABLED"] for batch in batches]
    assert 30 < drawn.count("True") < 70
    assert drawn == [keys_of(config, batch)["MY.GlideinOverloadEnabled"] for batch in batches]


def test_staged_files_are_signed_and_written_only_for_a_submission(config):
    batch, folder = batch_of(config, "north"), config.glideinwms.stage_dir / "entry_north"
    assert not folder.exists()
    umask = os.umask(0o077)
    try:
        batch.prepare()
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o755, 0o644}
    files = download(config, batch)
    constants = pairs(files["constants.cfg"])
    assert (constants["GLIDEIN_Site"], constants["GLIDEIN_GridType"]) == ("North & more", "condor")
    assert not {"CONDOR_OS", "GLIDEIN_Country"} & constants.keys()  # A parameter, and one of the main files'.
    variables = pairs(files["condor_vars.lst"])
    assert (variables["GLIDEIN_Site"], variables["PREFER_IPV4"]) == ("S - + N Y +", "C - + N Y -")


def test_a_change_leaves_the_files_of_queued_pilots(config, tmp_path):
    script, batches = tmp_path / "check.sh", []
    config = with_local(
        tmp_path, NEW_ENTRY + f'pilot.glideinwms.files = [{{ path = "{script}", kind = "exec" }}]'
    )
    for text, stamp in (("old", "aaaaaa"), ("newer", "bbbbbb")):
        script.write_text(text)
        reconfig(tmp_path, stamp)
        batches.append(batch_of(config, "new"))
        batches[-1].prepare()
    assert [download(config, batch)["check.sh"] for batch in batches] == [b"old", b"newer"]
    assert options_of(config, batches[1])["-descript"] == "description.bbbbbb.cfg"


def test_without_the_factorys_files_a_pilot_is_rendered_but_not_staged(tmp_path):
    config, _ = imported(tmp_path, SAMPLE, "--work-dir", tmp_path / "nowhere")
    batch = batch_of(config, "north")
    assert options_of(config, batch)["-sign"] == "UNSTAGED"
    with pytest.raises(StagingError, match=f"{tmp_path}/nowhere/signatures.sha1 cannot be read: No such"):
        batch.prepare()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('attributes = { A = "1\\nB 2" }', "control character"),
        ('pilot.glideinwms.work_dir = "a -web b"', "one word"),
        ('pilot.glideinwms.flags = { A = ["slots"] }', "slot"),
        ('pilot.arguments = ["a b"]', "plain words"),
    ],
)
def test_what_the_script_cannot_take_is_a_configuration_error(config, tmp_path, line, expected):
    with pytest.raises(ConfigError, match=expected):
        with_local(tmp_path, NEW_ENTRY + line)
