"""One request for a token, against each way in which an issuer can answer."""

import base64
import os
from urllib.parse import quote, quote_plus

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from broker.config.credentials import OAuthClient
from broker.process.http import Reply
from broker.tokens.issuer import AudienceError, Issuer, TokenError
from tests.tokens.fake import SECRET, URL, FakeIssuer, answer, serve

NOW = 1_800_000_000
AUDIENCE = "ce.example.org:9619"


@pytest.fixture
def fake(monkeypatch):
    issuer = FakeIssuer(URL, lambda: NOW)
    issuer.delay = 0
    serve(monkeypatch, issuer)
    return issuer


@pytest.fixture
def secret_file(tmp_path):
    (path := tmp_path / "secret").write_text(SECRET)
    return path


async def ask(secret_file, url=URL):
    return await Issuer(OAuthClient(url, "broker", secret_file)).token(AUDIENCE, NOW)


async def refusal(secret_file, url=URL):
    with pytest.raises(TokenError) as raised:
        await ask(secret_file, url)
    return raised.value


@pytest.mark.parametrize(
    "methods", [None, ["client_secret_post", "client_secret_basic"], ["client_secret_post"]]
)
async def test_the_secret_is_in_the_form_only_where_the_issuer_takes_no_header(fake, secret_file, methods):
    fake.discovery["token_endpoint_auth_methods_supported"] = methods
    await ask(secret_file)
    login = {"client_id": "broker", "client_secret": SECRET} if methods == ["client_secret_post"] else {}
    scope = "compute.read compute.create compute.modify compute.cancel"
    assert fake.forms == [{"grant_type": "client_credentials", "scope": scope, "audience": AUDIENCE} | login]


@pytest.mark.parametrize(
    ("claims", "fields", "lifetime"),
    [
        ({}, {"expires_in": "600"}, 600),
        ({}, {"expires_in": None, "scope": None}, 1200),
        ({"exp": NOW + 50}, {}, 50),
        ({"exp": None, "aud": ["other", AUDIENCE]}, {"expires_in": 70}, 70),
        ({"exp": NOW + 90, "iat": None}, {"expires_in": None}, 90),
        ({"exp": None, "scope": None}, {"expires_in": None}, 1200),
        ({"exp": NOW - 7000, "iat": NOW - 7200}, {"expires_in": None}, 200),
        ({"exp": "soon"}, {"expires_in": 10**30}, 365 * 86400),
    ],
)
async def test_a_lifetime_is_the_shortest_that_is_stated(fake, secret_file, claims, fields, lifetime):
    fake.claims, fake.fields = claims, fields
    assert (await ask(secret_file)).lifetime == lifetime


@pytest.mark.parametrize(
    ("claims", "fields", "kind", "text"),
    [
        ({}, {"scope": "compute.read compute.create compute.modify"}, AudienceError, "it compute.cancel at"),
        ({"scope": "compute.create compute.modify compute.cancel"}, {}, AudienceError, "it compute.read at"),
        ({"scope": None}, {"scope": ""}, AudienceError, "allow it compute.read and"),
        ({"aud": "account"}, {}, AudienceError, 'has the audience "account" in place of'),
        ({"aud": None}, {}, AudienceError, "has no audience"),
        ({"exp": NOW - 1}, {}, TokenError, "has already expired"),
        ({}, {"access_token": "opaque"}, TokenError, "is not a JWT"),
        ({}, {"access_token": 5}, TokenError, "is not a JWT"),
        ({}, {"access_token": None}, TokenError, "HTTP 200 and no token"),
        ({}, {"expires_in": "soon"}, TokenError, "HTTP 200 and no token"),
    ],
)
async def test_a_token_that_a_ce_would_refuse_is_not_taken(fake, secret_file, claims, fields, kind, text):
    fake.claims, fake.fields = claims, fields
    error = await refusal(secret_file)
    assert (type(error), text in str(error)) == (kind, True), error


@pytest.mark.parametrize(
    "body", [b"", b"null", b"[1]", b"7", b"\xff", b"[" * 100_000, b'{"error": {"a": 1}}', b'{"error": null}']
)
async def test_an_answer_that_is_not_oauth_is_a_refusal_and_no_crash(fake, secret_file, body):
    fake.refusal = lambda form, headers: Reply(502, body)
    assert "HTTP 502" in str(await refusal(secret_file))


@pytest.mark.parametrize(
    "echo",
    [
        SECRET,
        SECRET[:12],
        quote(SECRET, safe=""),
        quote_plus(SECRET),
        "header",
        "eyJhbGci.eyJzdWIi.c2ln",
        "x" * 290 + SECRET,
    ],
)
async def test_a_secret_that_the_issuer_repeats_is_not_quoted(fake, secret_file, echo):
    def refuse(form, headers):
        said = headers["Authorization"].removeprefix("Basic ") if echo == "header" else echo
        return answer(400, error="no", error_description=f"bad\n\x1b{said} given")

    fake.refusal = refuse
    assert str(await refusal(secret_file)).replace("x", "") in (
        'it answers broker with HTTP 400: "no: bad *** given"',
        'it answers broker with HTTP 400: "no: bad ***"',
    )


async def test_a_very_short_secret_does_not_garble_the_issuers_words(fake, secret_file):
    fake.secret = "s"
    secret_file.write_text(fake.secret)
    fake.refusal = lambda form, headers: answer(400, error="invalid_scope", error_description="secret=s")
    assert str(await refusal(secret_file)).endswith('"invalid_scope: secret=***"')


@pytest.mark.parametrize(
    ("discovery", "text"),
    [
        ({"issuer": "https://other.example.org"}, 'names another issuer, "https://other.example.org"'),
        ({"token_endpoint": "http://iam.example.org/token"}, "is no plain https address"),
        ({"token_endpoint": "http://a:b@127.0.0.1:1/token"}, "is no plain https address"),
        ({"token_endpoint": None}, "token_endpoint"),
        ({"token_endpoint": "http://[x"}, "does not name an issuer and a token_endpoint"),
        ({"issuer": None}, "names another issuer"),
    ],
)
async def test_the_secret_is_not_sent_after_a_doubtful_discovery(fake, secret_file, discovery, text):
    fake.discovery |= discovery
    assert text in str(await refusal(secret_file))
    assert fake.calls == 1


async def test_a_redirect_does_not_take_the_secret_elsewhere(secret_file):
    paths = []

    async def handle(request):
        paths.append(request.path)
        if request.method == "GET":
            return web.json_response({"issuer": f"{url}/", "token_endpoint": f"{url}/token"})
        assert base64.b64decode(request.headers["Authorization"].split()[1]).startswith(b"broker:")
        raise web.HTTPTemporaryRedirect("/elsewhere")

    (app := web.Application()).router.add_route("*", "/{path:.*}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.port}"
        assert "HTTP 307" in str(await refusal(secret_file, url))
    assert paths == ["/.well-known/openid-configuration", "/token"]


@pytest.mark.parametrize("form", ["{}\n", "{}\r\n", "\ufeff{}", "\n {} \n\n"])
async def test_a_secret_is_read_as_editors_save_it(fake, secret_file, form):
    secret_file.write_text(form.format(SECRET))
    assert (await ask(secret_file)).lifetime == 1200


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda path: None, "cannot be read: No such file"),
        (os.mkfifo, "is not a file"),
        (lambda path: path.write_text("\n"), "alone, on one line"),
        (lambda path: path.write_text(f"id\n{SECRET}"), "alone, on one line"),
        (lambda path: path.write_text("x" * 5000), "alone, on one line"),
        (lambda path: path.write_text(SECRET, "utf-16"), "is not UTF-8"),
    ],
)
async def test_a_file_without_a_secret_is_named_and_nothing_is_sent(fake, tmp_path, make, text):
    make(path := tmp_path / "secret")
    error = str(await refusal(path))
    assert (error.startswith(str(path)), text in error, fake.calls) == (True, True, 0)
