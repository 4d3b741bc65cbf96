"""`credentials.oauth` in the configuration."""

import json

import pytest

from broker import parts
from broker.config.describe import effective
from broker.config.errors import ConfigError
from broker.model.pilots import Place
from tests.engine.rig import HEAD

OAUTH = '{ issuer = "https://iam.example.org", client_id = "id", client_secret_file = "secret" }'
CE = '[entries.e]\nhtcondor.grid_resource = "condor ce.example.org ce.example.org:9619"\n'
PLACE = Place("one", "e", "default", "c")


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "broker.toml").write_text(HEAD + text)
        return parts.load_config(tmp_path / "broker.toml")

    return load


@pytest.mark.parametrize(
    ("resource", "audience"),
    [
        ("condor schedd.example.org CE.example.org:9619", "ce.example.org:9619"),
        ("arc ce.example.org", "ce.example.org"),
        ("ARC https://ce.example.org:8443/arex", "https://ce.example.org:8443/arex"),
        ("batch slurm", None),
    ],
)
def test_a_token_is_for_the_gateway_and_pilots_without_one_get_none(load, tmp_path, resource, audience):
    config = load(f'credentials.oauth = {OAUTH}\n[entries.e]\nhtcondor.grid_resource = "{resource}"')
    grant, batch = config.launch(PLACE).oauth, parts.make_batch(config, PLACE, 1, parts.SAMPLE_BATCH_ID)
    assert (grant and grant.audience) == audience
    assert {key: path.parent for key, path in batch.credential_files.items()} == (
        {"scitoken_file": tmp_path / "state/oauth"} if audience else {}
    )
    assert "iam.example.org" in json.dumps(effective(config)) or not audience


def test_the_last_layer_decides_between_a_file_and_an_issuer_and_oauth_merges_key_by_key(load, tmp_path):
    config = load(f"""credentials = {{ scitoken_file = "default", proxy_file = "{{entry}}.proxy" }}
        {CE}credentials.oauth = {OAUTH}
        clients.file.credentials.scitoken_file = "own"
        clients.other.credentials.oauth = {{ client_id = "other", audience = "any" }}""")
    common, file, other = (config.launch(PLACE._replace(client=each)) for each in ("c", "file", "other"))
    assert (common.oauth.client.client_id, common.credentials.proxy_file) == ("id", tmp_path / "e.proxy")
    assert (file.oauth, file.credentials.scitoken_file) == (None, tmp_path / "own")
    assert (other.oauth.client.issuer, other.oauth.audience) == ("https://iam.example.org", "any")
    assert other.credentials.scitoken_file != common.credentials.scitoken_file


def test_a_client_may_complete_what_the_defaults_begin(load):
    config = load(f"""credentials.oauth.issuer = "https://iam.example.org"
        {CE}[clients.c]
        credentials.oauth = {{ client_id = "c", client_secret_file = "secret" }}""")
    assert config.launch(PLACE).oauth.client.client_id == "c"
    assert config.entries["e"].sub_entries["default"].launch("stranger") is None


@pytest.mark.parametrize("allowed", ["", 'allowed_clients = ["b"]'])
def test_pilots_that_pass_no_ce_need_no_complete_table(load, allowed):
    config = load(f"""credentials.oauth.issuer = "https://iam.example.org"
        {CE}[entries.direct]\n{allowed}\n[clients.b]\npilot.cpus = 2\n[clients.c]
        credentials.oauth = {{ client_id = "c", client_secret_file = "secret" }}""")
    launch = config.entries["direct"].sub_entries["default"].launch("b")
    assert (launch.pilot.cpus, launch.credential_files) == (2, [])


def test_an_entry_may_complete_what_a_client_begins(load):
    config = load(f"""{CE}clients.c.credentials.oauth = {{ client_id = "c", client_secret_file = "secret" }}
        [clients.c]
        credentials.oauth.issuer = "https://iam.example.org" """)
    assert config.launch(PLACE).oauth.client.client_id == "c"


@pytest.mark.parametrize("issuer", ["https://iam.example.org/", " HTTPS://IAM.example.org"])
def test_an_issuer_may_be_typed_in_several_ways(load, issuer):
    clean = load(f"{CE}credentials.oauth = {OAUTH}").launch(PLACE)
    typed = OAUTH.replace("https://iam.example.org", issuer)
    assert load(f"{CE}credentials.oauth = {typed}").launch(PLACE) == clean


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f'{CE}credentials = {{ scitoken_file = "t", oauth = {OAUTH} }}', "scitoken_file or oauth, not both"),
        (f"{CE}credentials.oauth = {OAUTH.replace('https', 'http')}", 'must start with "https://"'),
        (f"{CE}credentials.oauth = {OAUTH.replace('.org', '.org/.well-known/x')}", "as its tokens name it"),
        (f'{CE}credentials.oauth.issuer = "https://iam.example.org"', "oauth.client_id: is missing"),
        (
            f'{CE}[clients.c.credentials.oauth]\nclient_id = "c"',
            "clients.c.credentials.oauth.issuer: is miss",
        ),
        (f'{CE}credentials.oauth.client_secret = "hunter2"', "client_secret_file"),
        (f'{CE}credentials.oauth.client_id = "{{entry}}"', "{entry} is filled in only"),
        (f"[entries.e]\ncredentials.oauth = {OAUTH}", "has no effect, as pilots here go to no CE"),
    ],
)
def test_a_mistake_is_named(load, text, problem):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert problem in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_two_clients_with_one_oauth_client_share_an_account_at_the_ce(load):
    def text(second):
        glidein = 'pilot.glidein = {{ collector = "127.0.0.1:9", token_file = "{}" }}'
        return f"""{CE}[clients.a]\n{glidein.format("a")}\ncredentials.oauth = {OAUTH}
            [clients.b]\n{glidein.format("b")}\ncredentials.oauth = {second}"""

    assert load(text(OAUTH.replace('"id"', '"b"'))).clients.keys() == {"a", "b"}
    with pytest.raises(ConfigError, match=r"one account \(that of the tokens of id from https://iam"):
        load(text(OAUTH.replace('"secret"', '"copy"')))


def test_local_pilots_do_not_see_a_secret_even_where_no_entry_uses_it_yet(load, tmp_path):
    config = load(f"[entries.e]\n[clients.other]\ncredentials.oauth = {OAUTH}")
    assert tmp_path / "secret" in parts.make_batch(config, PLACE, 1, parts.SAMPLE_BATCH_ID).private_paths
