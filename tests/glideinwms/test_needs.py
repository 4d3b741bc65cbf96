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
COLLECTOR = 'attributes.GLIDEIN_Collector = "pool.invalid"\n'
IDTOKEN = 'htcondor.submit.transfer_input_files = "/etc/notes, /etc/credential_pool.idtoken"\n'
POOL = COLLECTOR + IDTOKEN
OTHER_PILOT = 'pilot.executable = "/bin/true"\n'
ARC = "arc ce.invalid"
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
        self.sources, self.make_batch = lambda config: [self.frontends], self._note_batch

    def load(self, text):
        self.path.write_text(HEAD + text)
        return load_config(self.path)

    def _note_batch(self, config, place, count, batch_id, request):
        self.sent += [(place.entry, request.parameters if request else {})] * count
        return model_batch(config, place, count, batch_id, request)

    async def probe(self, name, *more):
        """None if the pilot was sent."""
        result = (await actions.probe(self.engine, self.engine.config.entries[name], CLIENT, *more))[
            "default"
        ]
        return result if isinstance(result, str) else None


@pytest.fixture
def rig(tmp_path):
    (tmp_path / "token").write_text("eyJ")
    (tmp_path / "proxy").write_text(proxy(4_000_000_000))
    return FactoryRig(tmp_path)


@pytest.mark.parametrize(
    ("text", "lacking"),
    [
        (entry(), "no scitoken, no collector and no IDTOKEN for its pool: wait until its Frontend has"),
        (entry() + TOKEN + IDTOKEN, "no collector: wait"),
        (entry() + TOKEN + IDTOKEN + 'attributes.GLIDEIN_Collector = "Fake"', "no collector"),
        (entry() + TOKEN + COLLECTOR, "no IDTOKEN for its pool"),
        (entry() + TOKEN + POOL.replace("credential_", ""), "give the entry a credential_NAME.idtoken"),
        (entry() + PROXY + POOL, "no scitoken"),
        (entry(auth_method="scitoken;project_id") + POOL, "no scitoken"),
        (entry(auth_method="scitoken,grid_proxy") + POOL, "no scitoken or grid_proxy"),
        (entry(auth_method="grid_proxy", gateway=ARC) + TOKEN + POOL, "no grid_proxy"),
        (entry(auth_method="grid_proxy+project_id", gateway=ARC) + POOL, "no grid_proxy"),
        (entry() + OTHER_PILOT, "no scitoken, which pilot.glideinwms.auth_method asks for: give the entry"),
        (entry() + TOKEN + POOL, None),
        (entry(auth_method="grid_proxy") + TOKEN + POOL, None),
        (entry(auth_method="grid_proxy") + POOL, None),
        (entry(auth_method="grid_proxy", gateway=ARC) + PROXY + COLLECTOR, None),
        (entry(auth_method="grid_proxy", gateway=ARC) + POOL + "htcondor.submit.use_scitokens = true", None),
        (entry(auth_method="scitoken,grid_proxy") + PROXY + COLLECTOR, None),
        (entry() + POOL + """htcondor.submit."+SciTokensFile" = '"/etc/token"'""", None),
        (entry() + TOKEN + IDTOKEN + 'pilot.arguments = ["-param_GLIDEIN_Collector", "pool"]', None),
        (entry() + TOKEN + 'pilot.arguments = ["-clientweb", "http://astro.invalid"]', None),
        (entry() + TOKEN + 'pilot.glideinwms.files = [{ path = "token", kind = "exec" }]', None),
        (entry() + TOKEN + COLLECTOR + 'htcondor.submit.transfer_input_files = "/etc/tokens/"', None),
        (entry() + TOKEN + COLLECTOR + 'htcondor.submit.environment = "X509_USER_PROXY=/site/proxy"', None),
        (entry() + TOKEN + OTHER_PILOT, None),
        (entry(auth_method="grid_proxy") + OTHER_PILOT, None),
        ('[entries.e]\npilot.glideinwms.auth_method = "scitoken"\n' + OTHER_PILOT, None),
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
        ({"auth_method": "grid_proxy", "gateway": ARC}, "e", "the Frontend's request brings no grid_proxy"),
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
async def test_a_probe_borrows_a_request_that_has_a_token_and_only_for_glidein_startup(rig):
    busier = replace(from_frontend("old", idle=1), supplies=frozenset({Supply.PROXY, Supply.COLLECTOR}))
    rig.frontends.requests = [busier, from_frontend()]
    off = "enabled = false\n"
    await rig.start(entry() + entry("old", "grid_proxy") + entry("new") + off + entry("other") + OTHER_PILOT)
    assert await rig.probe("new") is None
    assert "no scitoken" in await rig.probe("other")
    rig.frontends.requests = ()
    await rig.wait(60)
    assert "probe with --credentials-from an entry where" in await rig.probe("new")
    assert [each for each in rig.sent if each[0] != "old"] == [("new", from_frontend().parameters)]


@simulated
async def test_an_entrys_ad_gives_the_per_client_limits_in_force(rig):
    await rig.start(entry() + "client_limits = { max_idle = 5, max_total = 9, every.Mon.max_idle = 2 }")
    view = LedgerView(rig.ledger, shadow=False)
    _, ad = ads.all_ads(view, view.config.glideinwms, {"e": {}}, [])
    assert [ad[f"GlideinConfigDefaultPerFrontend{key}"] for key in ("MaxIdle", "MaxGlideins")] == [2, 9]
