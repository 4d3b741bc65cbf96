"""Which of the Frontends' credential files are renewed, and which are deleted."""

import asyncio
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from broker.backends.htcondor.description import HTCondorOptions
from broker.config.glideinwms import Factory, Frontend
from broker.glideinwms.frontend import files
from broker.glideinwms.frontend.usage import FileUsage
from broker.glideinwms.params import FrontendParams
from broker.model.pilots import Place, State
from broker.model.records import Pilot, Terms
from broker.model.requests import Request
from broker.parts import load_config
from tests.glideinwms.factory import CLIENT, submit_as_factory

PERIOD = 1200


def test_only_unneeded_credentials_of_configured_classes_under_this_instance_are_deleted(tmp_path):
    frontends = {"astro": Frontend(identity="astro", classes={"frontend": "fe", "unused": "no_folder"})}
    ours = "user_fe/glidein_v1"
    kept = [
        *(f"{ours}/credential_a{ending}" for ending in ("", ".old", "_compressed", "_compressed.old")),
        *(f"{ours}/notes", f"{ours}/credential_folder/credential_b"),
        *("user_fe/glidein_v2/credential_b", "user_other/glidein_v1/credential_b", "user_fe/credential_b"),
    ]
    for name in (*kept, f"{ours}/credential_b", f"{ours}/credential_b.old", f"{ours}/credential_a.idtoken"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ours / "credential_link").symlink_to("notes")
    factory = Factory(instance="v1", credentials_dir=tmp_path, frontends=frontends)
    assert files.delete_all_but(factory, {"credential_a"}) == (3, [])
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {*kept, f"{ours}/credential_link"}


OLD = files.Queued(
    "east", "old", CLIENT, "astro.main", "B", ["ce.invalid"], "credential_old", None, None, {"credential_old"}
)


@pytest.mark.parametrize(
    ("queued", "current", "source"),
    [
        pytest.param([OLD], (), "B", id="the same credential"),
        pytest.param([OLD._replace(credential_id="Z")], (), "A", id="its id has changed"),
        pytest.param([OLD], {"credential_old"}, None, id="a Frontend renews it"),
        pytest.param([OLD, OLD._replace(entry="other")], (), None, id="another site gets it too"),
        pytest.param([OLD._replace(hosts=["gone.invalid"])], (), None, id="the entry has moved"),
        pytest.param([OLD._replace(group="astro.gpu")], (), None, id="another group"),
        pytest.param([OLD._replace(client="astro:urgent")], (), None, id="another class"),
        pytest.param([OLD._replace(factory="west")], (), None, id="another factory"),
    ],
)
def test_a_former_names_file_gets_only_its_own_groups_token_for_its_own_entry(queued, current, source):
    gateway = SimpleNamespace(options=HTCondorOptions(grid_resource="condor CE.invalid ce.invalid:9619"))
    entries = {"new": SimpleNamespace(name="new", sub_entries={"default": gateway})}
    config = SimpleNamespace(renames={"old": "new"}, entries=entries, broker=SimpleNamespace(name="east"))
    requests = [
        Request("s", p.tag, CLIENT, "new", 1, tag=p.tag, scitoken_file=Path(p.tag), parameters=p.parameters)
        for p in (FrontendParams("astro.main", "A"), FrontendParams("astro.main", "B"))
    ]
    wanted = {Path("astro.main/credential_old"): Path("astro.main", source)} if source else {}
    assert files.renewals(config, queued, requests, set(current)) == wanted


async def test_a_file_goes_only_after_a_period_in_which_all_requests_and_pilots_were_known(
    grid, successor, as_pilot
):
    daemon = successor()
    submit_as_factory(
        grid, "another" + daemon.name, "x", 1, more='+SciTokensFile = "/a/credential_held"\nhold = true'
    )
    config, pilots, unlisted = load_config(daemon.config_file), [], set()
    view = SimpleNamespace(
        config=config, now=0, live_pilots=lambda: pilots, is_listed=lambda name: name not in unlisted
    )
    usage = FileUsage(PERIOD)

    async def needed_after(seconds, *requested):
        await asyncio.gather(*usage._asking.values())
        view.now += seconds
        return usage.update(view, set(requested))

    try:
        assert await needed_after(0, "credential_gone") is None
        assert await needed_after(PERIOD - 1) is None
        pilots.append(Pilot(1, Place("factory", "north", "default", CLIENT), "b", Terms(), view.now))
        assert await needed_after(1, "credential_a") >= {"credential_gone", "credential_held", "credential_a"}
        assert await needed_after(PERIOD) is None  # The pilot is in doubt.
        pilots[0].state = State.IDLE
        await needed_after(1)
        needed = await needed_after(PERIOD)
        assert ("credential_held" in needed, "credential_gone" in needed) == (True, False)

        usage.mark_requests_unknown()
        assert await needed_after(PERIOD) is None
        unlisted.add("factory")
        assert await needed_after(PERIOD) is None
        unlisted.clear()
        await needed_after(1)
        pilots[0].place = pilots[0].place._replace(backend="dropped")
        assert await needed_after(PERIOD) is None
        pilots.clear()
        absent = config.backends["factory"].model_copy(update={"schedd": "absent@grid"})
        view.config = replace(config, backends={"factory": absent})
        await needed_after(1)
        assert await needed_after(PERIOD) is None
    finally:
        await usage.close()
        grid.remove_jobs("another" + daemon.name)
