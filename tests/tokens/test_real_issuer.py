"""Tokens from a real issuer, which live 20 s."""

import json
import time
from collections import Counter
from pathlib import Path

import pytest
import tomlkit

from broker import parts
from broker.state.credentials import claims_of
from broker.tokens.check import findings
from tests.daemon import static
from tests.tokens.provider import SECRET, Provider, installed
from tests.waiting import eventually

pytestmark = pytest.mark.slow

LIFETIME = 20
GATEWAYS = {
    "a": ("condor a.example.org a.example.org:9619", "a.example.org:9619"),
    "b": ("condor b.example.org b.example.org:9619", "b.example.org:9619"),
    "c": ("arc c.example.org", "c.example.org"),
}


@pytest.fixture
def issuer(program, scratch):
    provider = Provider(program("node"), installed(program("npm")), scratch, LIFETIME)
    provider.start()
    yield provider
    provider.stop()


def config(oauth):
    entry = {
        "backend": "parked",
        "limits": {"max_idle": 30, "max_total": 30},
        "pilot": {"executable": "/bin/true"},
        "credentials": {"oauth": oauth},
        "sub_entries": {name: {"htcondor": {"grid_resource": each[0]}} for name, each in GATEWAYS.items()},
    }
    return {
        "backends": {"parked": {"type": "htcondor", "schedd": "parked@grid"}},
        "entries": {"north": entry},
    }


def test_queued_pilots_keep_fresh_tokens_of_their_own_gateways_and_submission_waits_for_the_issuer(
    grid, daemons, issuer
):
    began = time.time()
    daemon = daemons(config(issuer.oauth()) | {"demand": [static("astro", "north", 6)]}).start()
    daemon.reaches("north", idle=6)
    queued = grid.condor_q(daemon.name, "GridResource", "ScitokensFile", schedd="parked@grid")
    assert Counter(job["GridResource"] for job in queued) == {each[0]: 2 for each in GATEWAYS.values()}
    audiences = {Path(job["ScitokensFile"]): dict(GATEWAYS.values())[job["GridResource"]] for job in queued}
    expiries, stale = {path: set() for path in audiences}, []

    def renewed_twice():
        for path, audience in audiences.items():
            now, claims = time.time(), claims_of(path.read_text())
            expiries[path].add(claims["exp"])
            if claims["aud"] != audience or claims["exp"] <= now:
                stale.append((now, claims))
        return all(len(each) > 2 for each in expiries.values())

    eventually(renewed_twice)
    assert stale == []
    assert max(issuer.granted().values()) <= 1 + 2 * (time.time() - began) / LIFETIME
    assert {(path.stat().st_mode & 0o777, path.owner()) for path in audiences} == {(0o600, "pilot")}
    assert daemon.status()["problems"] == []

    issuer.stop()
    eventually(lambda: all(each["problem"] for each in daemon.status()["credentials"]))
    daemon.api("PUT", "/requests/bio/north", {"idle": 3})

    def waits():
        [reason] = [each["reason"] for each in daemon.entry("north")["decisions"] if each["client"] == "bio"]
        return reason["code"] == "credential" and reason["text"]

    eventually(lambda: len(daemon.entry("north")["decisions"]) == 2)
    assert f"no valid token from {issuer.url}: Cannot connect" in eventually(waits)
    assert [each["code"] for each in daemon.status()["problems"] if each["level"] != "unmet"] == ["issuer"]
    assert len(grid.condor_q(daemon.name, schedd="parked@grid")) == 6

    issuer.start()
    daemon.reaches("north", idle=9)
    eventually(lambda: daemon.status()["problems"] == [])
    assert SECRET not in daemon.log + json.dumps(daemon.status())


async def test_check_live_asks_for_a_token_stores_none_and_quotes_a_refusal(issuer, tmp_path):
    async def checked(**changes):
        head = {"broker": {"name": "test", "state_dir": "state"}}
        (tmp_path / "broker.toml").write_text(tomlkit.dumps(head | config(issuer.oauth() | changes)))
        [finding] = await findings(parts.load_config(tmp_path / "broker.toml"))
        return finding

    good = await checked()
    assert (good.problem, "c.example.org, valid for " in good.subject) == (None, True)
    assert not (tmp_path / "state").exists()
    dropped = await checked(client_id="reader")
    assert "allow it compute.create and compute.modify and compute.cancel at" in dropped.problem
    issuer.secret_file.write_text("a-wrong-one")
    assert 'HTTP 401: "invalid_client: client authentication failed"' in (await checked()).problem
