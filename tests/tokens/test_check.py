"""`check --live` with many gateways."""

import pytest

from broker import parts
from broker.tokens.check import findings
from tests.engine.rig import HEAD
from tests.tokens.fake import SECRET, URL, FakeIssuer, answer, serve
from tests.tokens.test_renewal import entry


@pytest.fixture
def issuer(monkeypatch):
    serve(monkeypatch, issuer := FakeIssuer(URL))
    issuer.delay = 0
    return issuer


@pytest.fixture
def config(tmp_path):
    (tmp_path / "secret").write_text(SECRET)
    (tmp_path / "broker.toml").write_text(HEAD + entry(gateways="abcdefghijkl"))
    return parts.load_config(tmp_path / "broker.toml")


async def test_each_audience_that_is_refused_is_named(issuer, config):
    refused = ("c.example.org", "l.example.org")
    issuer.refusal = lambda form, _: form["audience"] in refused and answer(400, error="invalid_target")
    good, bad = await findings(config)
    assert (good.problem, bad.problem) == (None, 'it answers id with HTTP 400: "invalid_target"')
    assert [each in bad.subject for each in ("a.example.org", *refused)] == [False, True, True]


async def test_a_client_that_is_refused_asks_once(issuer, config):
    issuer.secret = "another"
    [finding] = await findings(config)
    assert ("invalid_client" in finding.problem, len(issuer.forms)) == (True, 1)
