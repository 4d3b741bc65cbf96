"""Issuers that fail on demand. They take the place of the HTTP call, so they also work in virtual time."""

import asyncio
import base64
import json
import time
from urllib.parse import parse_qsl, unquote

from broker.process.http import HttpError, Reply

URL, OTHER_URL = "http://127.0.0.1:1", "http://127.0.0.1:2"
SECRET = "Zq9/x+Lw7:Kd2 &pT5v"


def jwt(claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln"


def answer(status, **fields):
    return Reply(status, json.dumps(fields).encode())


class FakeIssuer:
    def __init__(self, url, now=time.time):
        self.url, self.now = url, now
        self.secret, self.lifetime, self.delay, self.down = SECRET, 1200, 0.1, False
        self.discovery = {"issuer": url, "token_endpoint": f"{url}/token"}
        self.claims, self.fields = {}, {}  # Laid over those of a token and of its reply. None leaves one out.
        self.refusal = lambda form, headers: None
        self.calls, self.forms = 0, []

    async def call(self, method, url, *, timeout, limit, headers=None, data=None):
        self.calls += 1
        await asyncio.sleep(min(self.delay, timeout))
        if self.down or self.delay > timeout:
            raise HttpError("Cannot connect" if self.down else "it did not answer")
        if url == f"{self.url}/.well-known/openid-configuration":
            return answer(200, **self.discovery)
        self.forms.append(form := dict(parse_qsl(data)))
        basic = base64.b64decode(headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if form.get("client_secret", unquote(basic.partition(":")[2])) != self.secret:
            return answer(401, error="invalid_client", error_description="Bad client credentials")
        return self.refusal(form, headers) or self._grant(form)

    def _grant(self, form):
        now = int(self.now())
        claims = {"aud": form["audience"], "scope": form["scope"], "iat": now, "exp": now + self.lifetime}
        token = jwt({key: each for key, each in (claims | self.claims).items() if each is not None})
        fields = {"access_token": token, "expires_in": self.lifetime, "scope": form["scope"]} | self.fields
        return answer(200, **{key: each for key, each in fields.items() if each is not None})


def serve(monkeypatch, *issuers):
    async def call(method, url, **options):
        [issuer] = [each for each in issuers if url.startswith(f"{each.url}/")]
        return await issuer.call(method, url, **options)

    monkeypatch.setattr("broker.tokens.issuer.call", call)
