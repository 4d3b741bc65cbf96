"""No glidein_startup.sh goes to a site without its token or proxy, or without a pool to join."""

from dataclasses import replace

import pytest

from broker.demand.protocol import Source
from broker.engine import actions
from broker.engine.sources import LedgerView
from broker.glideinwms.frontend import ads
from broker.glideinwms.params import FrontendParams
from broker.model.requests import Reading, Request, Supply
from broker.parts import load_config
from broker.simulator.standins import model_batch
from tests.engine import rig as rig_module
from tests.engine.rig import Rig, simulated
from tests.engine.test_credentials import proxy
from tests.glideinwms.factory import CLIENT

HEAD = rig_module.HEAD.replace('executable = "/bin/true", ', "") + "[glideinwms]\n"
TOKEN = 'credentials.scitoken_file = "token"\n'
PROXY = 'credentials.proxy_file = "proxy"\n'
POOL = 'attributes.GLIDEIN_Collector = "pool.invalid"\n'
WITH_TOKENS = frozenset({Supply.SCITOKEN, Supply.IDTOKEN, Supply.COLLECTOR})


def entry(name="e", auth_method="scitoken", gateway="condor ce.invalid ce.invalid:9619", site="North"):
    return (
        f'[entries.{name}]\npilot.glideinwms.auth_method = "{auth_method}"\nexcess_grace = "1m"\n'
        f'htcondor.grid_resource = "{gateway}"\nattributes.GLIDEIN_Site = "{site}"\n'
    )


def from_frontend(entry="e", idle=0, group="main"):
    params = FrontendParams(f"astro.{group}", entry)
    request = Request("frontend", f"{entry}/{group}", CLIENT, entry, idle, 100, tag=params.tag)
    return replace(request, parameters=params.parameters, supplies=WITH_TOKENS)


class Frontends(Source):
    requests = ()

    async def read(self, view):
        return Reading(self.requests)


class FactoryRig(Rig):
    """`sent` has each pilot's entry, and the parameters that it went with."""

    def __init__(self, folder):
        super().__init__(folder)
        self.frontends, self.sent = Frontends("frontend", None), []
        self.sources = lambda config: [self.frontends]

    def load(self, text):
        self.path.write_text(HEAD + text)
        return load_config(self.path)

    def make_batch(self, config, place, count, batch_id, request):
        self.sent += [(place.entry, request.parameters if request else {})] * count
        return model_batch(config, place, count, batch_id, request)

    async def probe(self, name, *more):
        """None if the pilot was sent."""
        result = (await actions.probe(self.engine, self.engine.config.entries[name], CLIENT, *more))[
            "default"
        ]
        return result if isinstance(result, str) else None


@pytest.fixture
def rig(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("eyJ")
    (tmp_path / "proxy").write_text(proxy(4_000_000_000))
    made = FactoryRig(tmp_path)
    monkeypatch.setattr(rig_module, "model_batch", made.make_batch)
    return made


@pytest.mark.parametrize(
    ("text", "lacking"),
    [
        (entry(), "no scitoken and no collector: set credentials.scitoken_file and attributes.GLIDEIN_Coll"),
        (entry() + TOKEN, "no collector"),
        (entry() + TOKEN + 'attributes.GLIDEIN_Collector = "Fake"', "no collector"),
        (entry() + PROXY + POOL, "no scitoken"),
        (entry(auth_method="scitoken;project_id") + POOL, "no scitoken"),
        (entry(auth_method="grid_proxy") + TOKEN + POOL, "no grid_proxy: set credentials.proxy_file"),
        (entry(auth_method="scitoken,grid_proxy") + POOL, "no scitoken or grid_proxy"),
        (entry() + TOKEN + POOL, None),
        (entry(auth_method="grid_proxy+project_id") + PROXY + POOL, None),
        (entry(auth_method="scitoken,grid_proxy") + PROXY + POOL, None),
        (entry(auth_method="grid_proxy") + TOKEN + POOL + 'attributes.CONTINUE_IF_NO_PROXY = "True"', None),
        (entry(auth_method="key_pair") + POOL, None),
        (entry() + POOL + """htcondor.submit."+SciTokensFile" = '"/etc/token"'""", None),
        (entry() + TOKEN + 'pilot.arguments = ["-param_GLIDEIN_Collector", "pool"]', None),
        (entry() + 'pilot.executable = "/bin/true"', None),
    ],
)
@simulated
async def test_an_entry_gets_pilots_without_a_frontend_only_if_it_has_all_they_need(rig, text, lacking):
    await rig.start(text)
    await rig.ask(2, client=CLIENT)
    refusal = await rig.probe("e")
    if lacking is None:
        assert (refusal, len(rig.jobs())) == (None, 3)
        return
    reason = rig.reason(client=CLIENT)
    assert (rig.jobs(), reason.code, reason.text, lacking in refusal) == ([], "credential", refusal, True)
    assert LedgerView(rig.ledger, shadow=False).room("e", CLIENT).closed == reason
    await rig.engine.reload(rig.load(entry() + TOKEN + POOL))
    await rig.wait(1)  # Far less than a back-off.
    assert len(rig.jobs()) == 2


@simulated
async def test_a_request_that_is_set_adds_to_a_frontends_and_borrows_only_while_that_stands(rig):
    await rig.start(entry())
    await rig.ask(3, client=CLIENT)
    gpu, main = rig.frontends.requests = from_frontend(idle=1, group="gpu"), from_frontend(idle=2)
    await rig.wait(300)
    assert rig.spread("request") == {"": 3, main.tag: 2, gpu.tag: 1}
    assert (len(rig.sent), rig.sent.count(("e", main.parameters))) == (6, 5)

    rig.ledger.demand.delete("e", CLIENT)
    await rig.wait(300)
    assert rig.spread("request") == {main.tag: 2, gpu.tag: 1}

    rig.frontends.requests = ()
    await rig.wait(20)
    await rig.ask(9, client=CLIENT)
    assert (len(rig.sent), rig.reason(client=CLIENT).code) == (6, "credential")


@simulated
async def test_a_request_that_is_set_keeps_to_the_entrys_own_pool(rig):
    rig.frontends.requests = [from_frontend()]
    await rig.start(entry() + TOKEN + POOL)
    await rig.ask(1, client=CLIENT)
    await rig.engine.reload(rig.load(entry()))
    await rig.ask(2, client=CLIENT)
    assert rig.sent == [("e", {}), ("e", from_frontend().parameters)]


@pytest.mark.parametrize(
    ("other", "asked_for", "refusal"),
    [
        ({}, None, None),
        ({"site": "South"}, None, "--credentials-from"),
        ({"gateway": "condor other.invalid other.invalid:9619"}, None, "--credentials-from"),
        ({"gateway": "arc other.invalid", "site": "South"}, "e", None),
        ({}, "new", f"no Frontend has a request of {CLIENT} at new"),
        ({"auth_method": "grid_proxy"}, "e", "the Frontend's request brings no grid_proxy"),
    ],
)
@simulated
async def test_a_disabled_entry_gets_another_sites_tokens_only_if_the_operator_asks(
    rig, other, asked_for, refusal
):
    rig.frontends.requests = [from_frontend()]
    await rig.start(entry() + entry("new", **other) + "enabled = false")
    await rig.ask(5, "new", CLIENT)
    found = await rig.probe("new", asked_for)
    await rig.wait(600)
    if refusal:
        assert (rig.sent, refusal in found) == ([], True)
    else:
        assert (rig.sent, len(rig.jobs())) == ([("new", from_frontend().parameters)], 1)


@simulated
async def test_an_entrys_ad_gives_the_per_client_limits_in_force(rig):
    await rig.start(entry() + "client_limits = { max_idle = 5, max_total = 9, every.Mon.max_idle = 2 }")
    view = LedgerView(rig.ledger, shadow=False)
    _, ad = ads.all_ads(view, view.config.glideinwms, {"e": {}}, [])
    assert [ad[f"GlideinConfigDefaultPerFrontend{key}"] for key in ("MaxIdle", "MaxGlideins")] == [2, 9]
