"""What becomes of each ad."""

import os
import pickle
import random
from dataclasses import replace

import pytest

from broker.config.errors import ConfigError
from broker.config.glideinwms import Factory, Frontend
from broker.glideinwms.frontend import pickles
from broker.glideinwms.frontend.keys import keys_in
from broker.glideinwms.frontend.requests import EntryRules, RequestReader, Rules
from broker.glideinwms.frontend.senders import Authenticator
from broker.glideinwms.params import params_of
from broker.model.requests import Removal
from broker.parts import load_config, make_sources
from tests.glideinwms.factory import imported, reconfig
from tests.glideinwms.frontend import Cycle, credential, instance, pickled, token

NOW = 2_000_000_000
ASTRO, BIO = "astro@grid", "bio@grid"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """The current key and the one before."""
    folder = tmp_path_factory.mktemp("work")
    next(keys_in(folder, create=True))
    (folder / "rsa.key").rename(folder / "rsa.key.bak")
    found = list(keys_in(folder, create=True))
    assert (folder / "rsa.key").stat().st_mode & 0o777 == 0o600
    return found


@pytest.fixture
def inbox(keys, tmp_path):
    frontends = {
        "astro": Frontend(identity=ASTRO, classes={"frontend": "feastro"}),
        "bio": Frontend(identity=BIO, classes={"frontend": "febio"}),
    }
    entries = {
        "north": EntryRules("scitoken;project_id", None),
        "west": EntryRules("grid_proxy", None),
        "private": EntryRules("scitoken", ("bio:frontend",)),
    }
    factory = Factory(credentials_dir=tmp_path, frontends=frontends)
    return RequestReader(
        Rules("source", "v1@east", factory, entries, 1200, Removal.IDLE), Authenticator(), keys, NOW
    )


def cycle(key, *arguments, identity=ASTRO, **options):
    factory = {"Name": "v1@east", "PubKeyID": key.id, "PubKeyValue": key.public.decode()}
    return Cycle(factory, identity, *arguments, **options)


def stamped(*ads):
    stamps = {"AuthenticatedIdentity": ASTRO, "LastHeardFrom": NOW}
    return [{key: value for key, value in (stamps | ad).items() if value is not None} for ad in ads]


class Command:
    def __reduce__(self):
        return os.getcwd, ()


def carrying(*objects):
    return {"secret": {"PayloadCredentials": pickled(list(objects))}}


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        ({}, {"AuthenticatedIdentity": None}, "no AuthenticatedIdentity"),
        ({}, {"AuthenticatedIdentity": "eve@grid"}, "identity of no Frontend"),
        ({}, {"AuthenticatedIdentity": BIO}, "written for another identity"),
        ({"identity": BIO}, {"AuthenticatedIdentity": BIO}, "not the identity of a Frontend 'astro'"),
        ({"security_name": "nobody"}, {}, "not the identity of a Frontend 'nobody'"),
        ({}, {"LastHeardFrom": NOW - 1201}, "stale"),
        ({}, {"ReqPubKeyID": "0" * 32}, "another key"),
        ({}, {"ReqEncKeyCode": "not hex"}, "ReqEncKeyCode cannot be decrypted"),
        ({}, {"GlideinEncParamfrontend_scitoken": "abcd"}, "cannot be decrypted"),
        ({}, {"GlideinParamBIG": "x" * 2**20}, "larger than 1 MB"),
        ({"group": "../../etc"}, {}, "ClientName must be"),
        ({}, {"secret": {"SecurityClass": "root"}}, "not among the classes"),
        ({}, {"secret": {"ScitokenId": 'a"b'}}, "not a valid credential id"),
        ({}, {"secret": {"frontend_scitoken": None}}, "brings no scitoken"),
        ({}, {"secret": {"ProjectId": None}}, "brings no project_id"),
        ({}, {"ReqGlidein": "west@v1@east"}, "brings no grid_proxy"),
        ({}, {"ReqGlidein": "nowhere@v1@east"}, "no entry 'nowhere'"),
        ({}, {"ReqGlidein": "private@v1@east"}, "allowed_clients"),
        ({}, {"ReqIdleGlideins": -1}, "ReqIdleGlideins must be a whole number"),
        ({}, {"ReqMaxGlideins": None}, "ReqMaxGlideins must be a whole number"),
        ({}, {"WebGroupURL": None}, "no WebGroupURL"),
        ({}, {"WebURL": "http://a -v $(HOME)"}, "not a valid staging area"),
        ({}, {"GlideinParamA": "1\nqueue 9"}, "control character"),
        ({"version": "3.11"}, carrying(Command()), "'posix.getcwd', which is not a class"),
        ({"version": "3.11"}, carrying(*range(6000)), "more than 5000 opcodes"),
        ({"version": "3.11"}, carrying("text"), "do not hold credentials"),
        ({"version": "3.11"}, carrying(credential("X509Pair", "x", "payload")), "class X509Pair"),
        ({"version": "3.11"}, carrying(credential("IdToken", "x", "callback", "a,b")), "not a plain name"),
        ({"version": "3.11"}, {"secret": {"RequestCredentials": b"\x80\x04]"}}, "damaged"),
        ({"version": "3.11"}, carrying(Command()) | {"AuthenticatedIdentity": BIO}, "another identity"),
    ],
)
def test_a_bad_ad_costs_only_itself_and_the_cause_is_named(inbox, keys, options, changes, cause):
    bad = cycle(keys[0], **{"group": "bad"} | options).request("north", 5, **changes)
    requests = inbox.requests(stamped(bad, cycle(keys[0]).request("north", 2)))
    assert [(each.client, each.tag, each.idle) for each in requests] == [
        ("astro:frontend", "astro.main/TOKEN001", 2)
    ]
    (notice,) = inbox.notices
    assert cause in notice.text
    assert all("astro.main" in path.name for path in inbox.contents)


def test_a_request_for_the_previous_key_is_still_read(inbox, keys):
    assert len(inbox.requests(stamped(cycle(keys[1]).request("north", 2)))) == 1


def test_a_proxy_comes_from_the_global_ad_and_a_token_may_stand_in(inbox, keys, tmp_path):
    main, other = cycle(keys[0]), cycle(keys[0], group="other")
    inbox.read_globals(stamped(main.global_ad(PROXY001="PEM")))
    secret = {"SubmitProxy": "PROXY001"}
    with_proxy, with_token = inbox.requests(
        stamped(
            main.request("west", 1, secret=secret),
            other.request("west", 1, secret=secret, GlideinParamCONTINUE_IF_NO_PROXY="True"),
        )
    )
    path = tmp_path / "user_feastro/glidein_gfactory_instance/credential_astro.main_PROXY001"
    assert (with_proxy.tag, with_proxy.proxy_file) == ("astro.main/PROXY001", path)
    assert inbox.contents[path] == b"PEM"
    assert (with_token.tag, with_token.proxy_file) == ("astro.other/TOKEN001", None)


def test_a_folder_that_cannot_be_searched_costs_only_the_ad_that_looks_there(inbox, keys, tmp_path):
    closed = tmp_path / ("x" * 300)  # Unlike a mode, too long a name stops root as well.
    factory = inbox.rules.factory.model_copy(update={"credentials_dir": closed})
    inbox.rules = replace(inbox.rules, factory=factory)
    sender = cycle(keys[0])
    ads = stamped(sender.request("west", 1, secret={"SubmitProxy": "PROXY001"}), sender.request("north", 2))
    assert [each.entry for each in inbox.requests(ads)] == ["north"]
    assert "brings no grid_proxy" in inbox.notices[0].text


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickled_credentials_get_the_names_that_the_factory_gives_them(inbox, keys, protocol):
    made = instance(
        "DynamicCredential", _generated_credential=credential("IdToken", token("site"), "callback")
    )
    secret = {
        "RequestCredentials": pickled([credential("X509Cert", "PEM", "request", "/tmp/x509up")], protocol),
        "PayloadCredentials": pickled([made, credential("TextCredential", "x", "payload", "../k")], protocol),
    }
    (request,) = inbox.requests(stamped(cycle(keys[0], "3.11").request("west", 1, secret=secret)))
    assert [path.name for path in inbox.contents] == [
        "credential_request_x509up.pem",
        "credential_callback_WOIAJ34V.idtoken",
        "credential_payload_k.txt",
    ]
    assert [str(path) for path in inbox.contents] == [
        str(request.proxy_file),
        *map(str, params_of(request, request.client).files),
    ]


def test_two_credentials_of_one_cycle_both_count_and_one_of_an_earlier_cycle_does_not(inbox, keys):
    earlier, now = cycle(keys[0]), cycle(keys[0])
    ads = stamped(
        earlier.request("north", 9, id="OLD", LastHeardFrom=NOW - 60),
        now.request("north", 1, id="A", LastHeardFrom=NOW - 10),
        now.request("north", 2, id="B"),
    )
    assert [(each.idle, each.expires) for each in inbox.requests(ads)] == [(1, NOW + 1190), (2, NOW + 1200)]


@pytest.mark.parametrize(
    ("mode", "allowed", "removal"),
    [
        ("NO", True, Removal.NONE),
        ("UNREG", True, Removal.NONE),
        ("WAIT", True, Removal.UNSENT),
        ("IDLE", True, Removal.IDLE),
        ("ALL", False, Removal.IDLE),
        ("ALL", True, Removal.RUNNING),
    ],
)
def test_running_pilots_may_be_removed_only_where_the_operator_allows(
    inbox, keys, tmp_path, mode, allowed, removal
):
    imported(tmp_path, reconfig(tmp_path))
    (tmp_path / "local.d").mkdir()
    setting = "allow_remove_running = true" if allowed else ""
    (tmp_path / "local.d/demand.toml").write_text(f'[[demand]]\ntype = "frontend"\n{setting}\n')
    config = load_config(tmp_path / "broker.toml")
    (source,) = make_sources(config)
    inbox.rules = replace(source.rules(config, config.glideinwms), name="v1@east")
    (request,) = inbox.requests(stamped(cycle(keys[0]).request("north", 0, ReqRemoveExcess=mode)))
    assert request.removal is removal


def test_an_ad_needs_a_credential_for_its_pool_but_may_leave_the_collector_to_staged_files(
    inbox, keys, tmp_path
):
    imported(tmp_path, reconfig(tmp_path))
    (tmp_path / "local.d").mkdir()
    (tmp_path / "local.d/demand.toml").write_text('[[demand]]\ntype = "frontend"\n')
    config = load_config(tmp_path / "broker.toml")
    (source,) = make_sources(config)
    inbox.rules = replace(source.rules(config, config.glideinwms), name="v1@east")
    bad = cycle(keys[0], group="bad").request("north", 1, secret={"north.idtoken": None})
    good = cycle(keys[0]).request("north", 2, GlideinParamGLIDEIN_Collector=None)
    at_arc = cycle(keys[0]).request("west", 3, GlideinParamCONTINUE_IF_NO_PROXY="True")
    assert [each.idle for each in inbox.requests(stamped(bad, good, at_arc))] == [2]
    causes = {each.entry: each.text for each in inbox.notices}
    assert "an entry with the attribute GLIDEIN_Site" in causes["north"]
    assert causes["west"].endswith("it brings no grid_proxy")


def test_a_second_frontend_source_is_refused(tmp_path):
    imported(tmp_path, reconfig(tmp_path))
    (tmp_path / "local.d").mkdir()
    (tmp_path / "local.d/demand.toml").write_text('[[demand]]\ntype = "frontend"\n' * 2)
    with pytest.raises(ConfigError, match="keep one"):
        load_config(tmp_path / "broker.toml")


def test_a_damaged_pickle_is_only_ever_a_rejected_ad(inbox, keys):
    rng, sender = random.Random(1), cycle(keys[0], "3.11")
    whole = pickled([credential("IdToken", token(), "callback")])
    ads = []
    for number in range(1000):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        ads.append(sender.request("north", 1, id=f"N{number}", secret={"PayloadCredentials": bytes(damaged)}))
    requests = inbox.requests(stamped(*ads))
    assert (len(requests) + len(inbox.notices), len(inbox.notices) > 300) == (1000, True)


def test_a_pickle_cannot_make_the_reader_hash_its_shared_parts():
    key = ()
    for _ in range(3):
        key = (key, key)
    with pytest.raises(pickles.BadPickle):
        pickles.load(pickle.dumps({key: 1}))
