"""Live pilots' tokens are renewed; where they cannot be, none is sent that would expire in the queue."""

import shlex
import subprocess
import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from broker.backends import BackendError
from broker.daemon.pool_tokens import findings
from broker.engine.parts import stage_files
from broker.model.pilots import Outcome, State
from broker.orders.sealing import KEY_FILE
from broker.simulator.standins import ModelBackend
from tests.backends.tokens import replace_file, token
from tests.engine.rig import simulated
from tests.engine.test_orders import Collectors

HOUR = 3600


def glideins(file="astro", table="entries.e"):
    return f'[{table}]\npilot.glidein = {{ collector = "127.0.0.1:9", token_file = "{file}" }}\n'


@pytest.fixture
def issue(rig, tmp_path):
    def write(file="astro", lifetime=HOUR, subject="astro"):
        now = int(rig.clock.time())
        return replace_file(tmp_path / file, token(subject, iat=now, exp=now + lifetime)).read_bytes()

    return write


@pytest.fixture
def site(rig):
    """A back end that keeps a copy of each batch's secret."""

    class Copying(ModelBackend):
        copies, calls, error = {}, [], None

        def renews(self, options):
            return True

        async def submit(self, batch):
            path, _ = rig.ledger.config.launch(batch.place).credential_files[0]
            self.copies[batch.id] = path.read_bytes()
            return await super().submit(batch)

        async def renew(self, renewals):
            self.calls.append(len(renewals))
            if self.error:
                raise self.error
            for batch, renewal in renewals.items():
                self.copies[batch] = renewal.replacement(self.copies[batch]) or self.copies[batch]

        @classmethod
        def tokens(cls, **where):
            return {cls.copies[job.seen.batch] for job in rig.jobs(**where)}

    rig.backend_type = Copying
    return Copying


@pytest.mark.parametrize(
    "text", [glideins(), '[entries.e]\ncredentials.scitoken_file = "astro"\n'], ids=["pool token", "scitoken"]
)
@simulated
async def test_queued_and_running_pilots_get_each_new_token_once(rig, site, issue, text):
    issue()
    await rig.start(text)
    rig.site(slots=1)
    await rig.ask(1)
    await rig.wait(60)
    assert len(rig.jobs(State.RUNNING)) == len(rig.jobs(State.IDLE)) == 1
    site.calls.clear()
    fresh = issue()
    await rig.wait(11)
    assert site.tokens() == {fresh}
    await rig.wait(600)
    assert site.calls == [2]


@simulated
async def test_hundreds_of_batches_take_a_few_calls(rig, site, issue, monkeypatch):
    monkeypatch.setattr(site, "max_batch", 1)
    issue()
    await rig.start(glideins() + "limits.max_idle = 450\n")
    await rig.ask(450)
    await rig.wait(30)
    site.calls.clear()
    fresh = issue()
    await rig.wait(11)
    assert (site.tokens(), site.calls) == ({fresh}, [200, 200, 50])


@simulated
async def test_a_failed_renewal_is_shown_and_tried_again_also_by_a_new_daemon(rig, site, issue):
    old = issue()
    await rig.start(glideins())
    await rig.ask(2)
    site.error = BackendError("tar ended with status 2")
    fresh = issue()
    await rig.wait(30)
    [fault] = rig.ledger.faults
    assert (site.tokens(), fault.code, fault.entries) == ({old}, "renewal", {"e"})
    assert fault.text.endswith("tar ended with status 2")
    site.error = None
    await rig.wait(11)
    assert (site.tokens(), list(rig.ledger.faults)) == ({fresh}, [])
    await rig.stop()
    newest = issue()
    await rig.start()
    assert site.tokens() == {newest}


@pytest.mark.parametrize(
    ("text", "renewed"),
    [
        pytest.param(glideins("moved"), True, id="the file has moved"),
        pytest.param(glideins("moved") + "enabled = false\n", True, id="the entry is disabled"),
        pytest.param(glideins("moved", "entries.f") + 'former_names = ["e"]\n', True, id="it is renamed"),
        pytest.param(glideins("bio"), False, id="the entry now has another client's token"),
        pytest.param(glideins("moved") + 'allowed_clients = ["b"]\n', False, id="the client is shut out"),
        pytest.param(glideins("moved", "entries.f"), False, id="the entry is gone"),
        pytest.param(glideins("expired"), False, id="the new token has expired"),
    ],
)
@simulated
async def test_after_a_reload_pilots_get_their_own_clients_token_or_none(rig, site, issue, text, renewed):
    old = issue()
    await rig.start(glideins())
    rig.site(slots=1)
    await rig.ask(1, total=1)
    await rig.wait(30)
    fresh = issue("moved")
    issue("bio", subject="bio")
    issue("expired", lifetime=-1)
    await rig.engine.reload(rig.load(text))
    await rig.wait(30)
    assert site.tokens(state=State.RUNNING) == {fresh if renewed else old}


@simulated
async def test_a_collector_holds_a_live_batchs_renewed_token_for_its_key_alone(rig, issue, monkeypatch):
    monkeypatch.setattr(ModelBackend, "renews_through_collector", True)
    collectors = Collectors()
    rig.make_sender, rig.stage = collectors.sender, stage_files

    async def opened():
        """What each key opens."""
        await rig.wait(30)
        command = shlex.split("openssl enc -d -aes-256-ctr -pbkdf2 -iter 1 -md sha256 -a -A -pass")
        texts = [order.sealed_token.partition(":")[2].encode() for order in collectors.at("127.0.0.1:9")]
        runs = [([*command, f"file:{key}"], text) for key in keys for text in texts]
        return [subprocess.check_output(words, input=text) + b"\n" for words, text in runs]

    issue(lifetime=9 * HOUR)
    await rig.start(glideins())
    await rig.ask(1)
    await rig.ask(2)
    keys = list(rig.ledger.config.broker.state_dir.rglob(KEY_FILE))
    assert [key.stat().st_mode & 0o777 for key in keys] == [0o600] * 2
    assert (await opened(), collectors.calls) == ([], {})
    fresh = issue(lifetime=9 * HOUR)
    assert sorted(each == fresh for each in await opened()) == [False, False, True, True]

    keys.pop().unlink()
    await rig.restart()
    assert await opened() == [fresh]
    issue(subject="bio")
    assert await opened() == []
    fresh = issue()
    assert await opened() == [fresh]
    await rig.ask(0)
    for job in rig.jobs():
        rig.world.end(job, Outcome.COMPLETED)
    assert await opened() == []


@simulated
async def test_a_shadow_renews_nothing(rig, site, issue):
    old = issue()
    await rig.start(glideins())
    await rig.ask(1)
    await rig.stop()
    rig.shadow = True
    issue()
    await rig.start()
    await rig.wait(30)
    assert site.tokens() == {old}


@simulated
async def test_a_route_that_renews_takes_a_token_however_short(rig, site, issue):
    issue(lifetime=20)
    await rig.start(glideins())
    await rig.ask(2)
    assert len(rig.jobs()) == 2


@simulated
async def test_a_route_that_cannot_renew_takes_a_short_token_while_it_is_fresh_but_no_shorter_one(rig, issue):
    issue(lifetime=300)
    await rig.start(glideins())
    await rig.ask(2)
    assert (rig.jobs(), rig.reason().code) == ([], "credential")
    assert rig.reason().text.endswith("at least 5m: make tokens that live longer")
    await rig.ask(0)
    issue(lifetime=1200)
    await rig.wait(601)
    await rig.ask(2)
    assert (rig.jobs(), rig.reason().text.endswith("at least 10m: renew it earlier")) == ([], True)
    issue(lifetime=1200)
    await rig.wait(21)
    assert len(rig.jobs()) == 2


@simulated
async def test_pilots_that_still_wait_hold_back_others_but_not_for_good(rig, issue):
    issue(lifetime=2 * HOUR)
    await rig.start(glideins())
    await rig.ask(1)
    await rig.wait(HOUR)
    await rig.ask(2)
    assert len(rig.jobs()) == 1
    assert rig.reason().text.endswith("the wait seen here plus 30m: renew it earlier")
    counts = []
    for _ in range(4):
        await rig.wait(HOUR - 60)
        issue(lifetime=2 * HOUR)
        await rig.wait(60)
        counts.append(len(rig.jobs()))
    assert counts == [1, 1, 2, 2]


@simulated
async def test_the_last_pilots_wait_counts_across_a_restart_until_it_is_as_old_as_it_was_long(rig, issue):
    issue(lifetime=HOUR)
    await rig.start(glideins())
    await rig.ask(1)
    await rig.wait(2 * HOUR)
    issue(lifetime=HOUR)
    rig.site(slots=1, runtime=10 * HOUR)
    await rig.wait(60)
    await rig.restart()
    await rig.wait(2 * HOUR - 300)
    issue(lifetime=HOUR)
    await rig.wait(60)
    assert (rig.jobs(State.IDLE), rig.reason().code) == ([], "credential")
    await rig.wait(300)
    assert len(rig.jobs(State.IDLE)) == 1


@pytest.mark.parametrize(("at_site", "sent"), [("true", 1), ("false", 0)])
@simulated
async def test_a_token_need_not_outlast_an_idle_lifetime_that_reaches_the_site(rig, issue, at_site, sent):
    issue(lifetime=240)
    await rig.start(glideins() + f'idle_lifetime = "2m"\nremove_at_site = {at_site}\n')
    await rig.ask(1)
    assert len(rig.jobs()) == sent


@pytest.mark.parametrize(("ahead", "blamed"), [(-60, False), (HOUR, True)], ids=["expired", "a fast clock"])
@simulated
async def test_a_site_is_not_backed_off_for_tokens_that_did_expire(rig, issue, ahead, blamed):
    issue(lifetime=9 * HOUR)
    await rig.start(glideins())
    await rig.ask(5)
    when = datetime.fromtimestamp(rig.clock.time() + ahead, UTC)
    for job in rig.jobs():
        rig.world.end(
            job, Outcome.FAILED, f"glidein: its token expired at {when:%FT%TZ}, before it could join"
        )
        job.ending = replace(job.ending, exit_code=19)
    await rig.wait(11)
    assert bool(rig.ledger.health.backed_off()) == blamed


def test_the_live_check_names_the_entries_whose_route_cannot_renew_a_short_token(rig, tmp_path):
    replace_file(tmp_path / "astro", token(exp=time.time() + 200))
    grid = 'htcondor.grid_resource = "condor 127.0.0.1 127.0.0.1:9"\n'
    near = glideins(table="entries.batch") + 'htcondor.grid_resource = "batch slurm"\n'
    text = glideins(table="entries.vanilla") + near + glideins(table="entries.ce") + grid
    [finding] = findings(rig.load(text))
    assert (finding.subject, finding.fix) == ("pool token at ce", "make tokens that live longer")
    assert "cannot renew" in finding.problem
