"""The engine with its tokens, over hours of virtual time."""

from functools import partial

import pytest
from structlog.testing import capture_logs

from broker.engine import actions
from broker.engine.parts import Parts
from broker.state.credentials import claims_of
from broker.tokens.service import TokenService
from tests.engine.rig import Rig, simulated
from tests.tokens.fake import OTHER_URL, SECRET, URL, FakeIssuer, answer, serve

HOUR, LIFE = 3600, 1200


def entry(name="e", gateways="abc", url=URL, more="", secret="secret"):
    oauth = f'{{ issuer = "{url}", client_id = "id", client_secret_file = "{secret}" }}'
    subs = [f'sub_entries.{each}.htcondor.grid_resource = "arc {each}.example.org"' for each in gateways]
    return "\n".join([f"[entries.{name}]", f"credentials.oauth = {oauth}", more, *subs, ""])


class TokenRig(Rig):
    def __init__(self, folder):
        super().__init__(folder)
        self.issuer, self.other = FakeIssuer(URL, self.clock.time), FakeIssuer(OTHER_URL, self.clock.time)
        self.secret_file, self.folder = folder / "secret", folder / "state/oauth"
        self.secret_file.write_text(SECRET)

    def fresh(self, folder=None):
        """The gateways that have a valid token."""
        claims = [claims_of(path.read_text()) for path in (folder or self.folder).glob("*")]
        return sorted(each["aud"].split(".")[0] for each in claims if each["exp"] > self.issuer.now())

    def faults(self):
        return [(each.subject, each.level, each.text) for each in self.ledger.faults]

    async def reload(self, text):
        await self.engine.reload(self.load(text))
        await self.wait(1)

    async def end_pilots(self, entry="e"):
        await self.ask(0, entry)
        await actions.remove(
            self.engine, list(self.ledger.pilots.by_id.values()), "", running=True, force=False
        )
        await self.wait(60)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.engine.rig.Parts", partial(Parts, services=[TokenService]))
    rig = TokenRig(tmp_path)
    serve(monkeypatch, rig.issuer, rig.other)
    return rig


@pytest.mark.parametrize("issuers_clock", [0, -2 * HOUR, 2 * HOUR])
@simulated
async def test_tokens_stay_fresh_at_two_requests_a_life_whatever_the_clock(rig, issuers_clock):
    rig.issuer.now = lambda: rig.clock.time() + issuers_clock
    with capture_logs() as logs:
        await rig.start(entry())
        for _ in range(50):
            await rig.wait(LIFE / 10)
            assert (rig.fresh(), rig.ledger.credentials.problems) == (["a", "b", "c"], {})
        await rig.ask(6)
    assert rig.spread() == {"a": 2, "b": 2, "c": 2}
    assert 3 * 8 <= len(rig.issuer.forms) <= 3 * 11
    assert rig.issuer.calls == len(rig.issuer.forms) + 1
    warnings = [each["error"][:25] for each in logs if each["log_level"] == "warning"]
    assert warnings == (
        ["its clock is about 2h ahe" if issuers_clock > 0 else "its clock is about 2h beh"]
        * bool(issuers_clock)
    )


@simulated
async def test_gateways_open_together_though_their_tokens_come_one_by_one(rig):
    rig.issuer.delay = 9
    await rig.start(entry())
    await rig.ask(6)
    assert rig.reason().text == f"there is no valid token from {URL} yet"
    await rig.wait(60)
    assert rig.spread() == {"a": 2, "b": 2, "c": 2}


@simulated
async def test_an_issuer_that_answers_too_slowly_for_its_tokens_life_is_named(rig):
    rig.issuer.delay, rig.issuer.lifetime = 15, 10
    await rig.start(entry())
    await rig.wait(100)
    await rig.ask(3)
    said = "it takes over a quarter of a token's life to answer"
    assert rig.reason().text == f"there is no valid token from {URL}: {said}"
    assert rig.faults() == [(URL, "error", said)]
    rig.issuer.delay = 0.1
    await rig.wait(60)
    assert (len(rig.jobs()), rig.faults()) == (3, [])


@simulated
async def test_a_restart_or_a_reload_asks_for_no_token_that_is_fresh(rig):
    await rig.start(entry())
    await rig.wait(100)
    with capture_logs() as logs:
        await rig.restart()
    assert [each for each in logs if each["log_level"] == "warning"] == []
    await rig.reload(entry() + entry("f"))
    await rig.ask(3)
    assert (len(rig.issuer.forms), len(rig.jobs())) == (3, 3)
    await rig.wait(LIFE * 0.6 - 100)
    assert len(rig.issuer.forms) == 6


@simulated
async def test_a_file_that_is_deleted_or_damaged_or_a_suspended_machine_gets_a_new_token(rig):
    await rig.start(entry())
    first, second, _ = rig.folder.iterdir()
    first.unlink()
    second.write_text("")
    await rig.wait(15)
    assert (rig.fresh(), len(rig.issuer.forms)) == (["a", "b", "c"], 5)
    rig.clock.offset += HOUR
    await rig.wait(15)
    assert (rig.fresh(), len(rig.issuer.forms)) == (["a", "b", "c"], 8)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"down": True}, "Cannot connect"),
        ({"delay": 999}, "it did not answer"),
        ({"secret": "new"}, 'it answers id with HTTP 401: "invalid_client: Bad client credentials"'),
        (
            {"fields": {"scope": "compute.read compute.create compute.modify"}},
            "its token for id lacks scopes that pilots need at a CE: allow it compute.cancel at the issuer",
        ),
    ],
)
@simulated
async def test_a_failing_issuer_costs_only_its_own_clients_once_their_tokens_have_run_out(rig, fault, said):
    await rig.start(entry() + entry("f", "x", OTHER_URL))
    healthy = {key: getattr(rig.issuer, key) for key in fault}
    vars(rig.issuer).update(fault)
    with capture_logs() as logs:
        await rig.wait(LIFE * 0.9)
        await rig.ask(3)
        assert (len(rig.jobs()), rig.faults()) == (3, [(URL, "warning", f"no new token: {said}")])
        await rig.wait(LIFE * 0.2)
        await rig.ask(6)
        await rig.ask(2, "f")
    assert rig.spread("entry") == {"e": 3, "f": 2}
    assert rig.reason().text == f"there is no valid token from {URL}: {said}"
    assert rig.faults() == [(URL, "error", f"no new token: {said}")]
    assert [each["event"] for each in logs if each["log_level"] == "warning"] == ["issuer fails"]
    vars(rig.issuer).update(healthy)
    await rig.wait(90)
    assert (rig.spread(), rig.faults()) == ({"a": 2, "b": 2, "c": 2, "x": 2}, [])


@pytest.mark.parametrize(("fault", "most"), [({"down": True}, 20), ({"claims": {"aud": "account"}}, 900)])
@simulated
async def test_a_failing_issuer_is_asked_sparingly_for_hundreds_of_gateways(rig, fault, most):
    vars(rig.issuer).update(fault)
    await rig.start(entry(gateways=[f"g{n}" for n in range(200)]))
    await rig.wait(600)
    assert 5 < rig.issuer.calls <= most


@pytest.mark.parametrize("status", [400, 500])
@simulated
async def test_an_audience_that_is_refused_closes_only_its_gateway(rig, status):
    refusal = answer(status, error="invalid_target")
    rig.issuer.refusal = lambda form, _: refusal if form["audience"] == "a.example.org" else None
    await rig.start(entry())
    await rig.wait(2 * LIFE)
    await rig.ask(6)
    assert rig.spread() == {"b": 3, "c": 3}
    assert rig.faults() == [
        (URL, "error", f'no new token: it answers id with HTTP {status}: "invalid_target"')
    ]
    known = [rig.ledger.credentials[path, "scitoken"] for path in rig.folder.iterdir()]
    assert [each.expires_soon(rig.clock.time()) for each in known] == [False, False]


@simulated
async def test_a_client_that_does_not_complete_the_table_is_told_so(rig):
    await rig.start(
        entry().replace("credentials.oauth", "clients.other.credentials.oauth", 1)
        + 'credentials.oauth.client_id = "id"'
    )
    await rig.ask(1)
    assert (rig.jobs(), "its credentials.oauth lacks" in rig.reason().text) == ([], True)


@simulated
async def test_a_new_secret_needs_no_reload(rig):
    await rig.start(entry())
    rig.issuer.secret = "rotated"
    rig.secret_file.write_text("rotated\n")
    await rig.wait(2 * LIFE)
    assert (rig.fresh(), rig.faults()) == (["a", "b", "c"], [])


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("changed", "name", "then"),
    [
        pytest.param(entry(gateways="a", more="enabled = false"), "e", [], id="disabled"),
        pytest.param("", "e", [], id="removed"),
        pytest.param(entry(gateways="a").replace("arc a.", "arc n."), "e", ["n"], id="another gateway"),
        pytest.param(
            entry("f", "a", more='former_names = ["e"]').replace("arc a.", "arc n."), "f", ["n"], id="renamed"
        ),
    ],
)
@simulated
async def test_a_token_is_renewed_for_as_long_as_pilots_name_it(rig, changed, name, then, restart):
    await rig.start(entry(gateways="a", more='excess_grace = "never"'))
    await rig.ask(2)
    text = 'excess_grace = "never"\n' + changed
    await (rig.restart(text) if restart else rig.reload(text))
    await rig.wait(LIFE)
    await rig.restart()
    await rig.wait(2 * LIFE)
    assert (len(rig.jobs()), rig.fresh()) == (2, ["a", *then])
    await rig.end_pilots(name)
    assert (rig.fresh(), len(list(rig.folder.iterdir()))) == (then, len(then))


@simulated
async def test_pilots_of_a_new_gateway_do_not_keep_the_old_token_and_a_moved_secret_serves_both(rig):
    await rig.start(entry(gateways="a"))
    await rig.ask(1)
    [old] = rig.ledger.pilots.by_id.values()
    rig.secret_file.rename(rig.secret_file.with_name("moved"))
    await rig.reload(entry(gateways="a", secret="moved").replace("arc a.", "arc n."))
    await rig.ask(2)
    await rig.wait(2 * LIFE)
    assert (rig.fresh(), rig.faults()) == (["a", "n"], [])
    await actions.remove(rig.engine, [old], "", running=True, force=False)
    await rig.wait(60)
    assert (len(rig.jobs()), rig.fresh()) == (2, ["n"])


@simulated
async def test_a_disabled_entry_gets_tokens_only_for_a_probe(rig):
    await rig.start(entry(more='enabled = false\nexcess_grace = "never"'))
    await rig.wait(100)
    assert rig.issuer.calls == 0
    await actions.probe(rig.engine, rig.engine.config.entries["e"], "c")
    assert (rig.fresh(), len(rig.jobs())) == (["a", "b", "c"], 3)
    await rig.wait(2 * LIFE)
    assert rig.fresh() == ["a", "b", "c"]


@simulated
async def test_a_daemon_with_another_state_dir_renews_the_files_that_queued_pilots_name(rig, tmp_path):
    await rig.start(entry(gateways="a"))
    await rig.ask(2)
    await rig.stop()
    rig.path.write_text(rig.path.read_text().replace('"state"', '"second"'))
    await rig.start()
    await rig.wait(2 * LIFE)
    assert rig.fresh() == rig.fresh(tmp_path / "second/oauth") == ["a"]
    await rig.end_pilots()
    assert rig.fresh() == ["a"]  # It deletes nothing in a folder that is not its own.
    await rig.wait(LIFE)
    assert (rig.fresh(), rig.fresh(tmp_path / "second/oauth")) == ([], ["a"])


@simulated
async def test_a_plan_asks_no_issuer_and_says_what_the_daemon_would_do(rig):
    async def planned():
        calls, rig.shadow = rig.issuer.calls, True
        rig.make_engine(rig.load(text))
        await rig.engine.run_once()
        assert rig.issuer.calls == calls
        rig.shadow = False
        [decision] = rig.engine.decisions["e"]
        return decision.submit or decision.reason.text

    text = entry() + '[[demand]]\ntype = "static"\nclient = "c"\nentry = "e"\nidle = 6\n'
    assert (await planned(), rig.folder.exists()) == (6, False)
    rig.secret_file.unlink()
    assert "secret cannot be read" in await planned()
    rig.secret_file.write_text(SECRET)
    rig.issuer.down = True
    await rig.start(text)
    await rig.wait(30)
    await rig.stop()
    assert await planned() == f"there is no valid token from {URL}: Cannot connect"


@simulated
async def test_a_folder_that_cannot_be_written_is_named_and_a_stray_file_goes_once_it_has_expired(rig):
    rig.folder.parent.mkdir()
    rig.folder.touch()
    await rig.start(entry(gateways="a"))
    assert rig.faults() == [
        (URL, "error", f"no new token: its tokens cannot be written to {rig.folder}: File exists")
    ]
    rig.folder.unlink()
    await rig.wait(60)
    [token] = rig.folder.iterdir()
    (stray := rig.folder / "stray.token").write_text(token.read_text())
    await rig.wait(LIFE / 2)
    assert stray.exists()
    await rig.wait(LIFE)
    assert list(rig.folder.iterdir()) == [token]
