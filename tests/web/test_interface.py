"""What `Broker` and `status` promise to the API, beyond the replies."""

import asyncio
import re
from pathlib import Path

import pytest
import typer

import broker
from broker.cli import app
from broker.engine import Caller, Role, errors
from broker.engine.commands import base
from broker.engine.commands.requests import NewRequest
from broker.engine.commands.selection import Selection, select
from broker.model import scopes
from broker.status import metrics, views
from broker.status.explanation import explanation
from broker.status.picture import Picture
from tests.dashboard.trouble import broker_of, make_trouble
from tests.engine.rig import Rig, simulated

OPERATOR = Caller("ann", Role.OPERATOR)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def test_web_and_cli_do_not_reach_past_the_broker():
    """import-linter sees only imports."""
    root = Path(broker.__file__).parent
    for path in (*root.glob("web/*.py"), *root.glob("cli/*.py")):
        code = re.sub(r"from broker\S* import", "", path.read_text())
        assert not re.findall(r"\.(?:engine|ledger|runners|store)\b|broker\.(?:read|_)", code), path


def test_every_command_and_option_has_help():
    commands = [typer.main.get_command(app)]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        assert command.help, command.name
        assert [each.name for each in command.params if not each.help] == [], command.name


@simulated
async def test_only_a_request_that_changes_causes_a_listing(rig):
    async def listings_after(request):
        before = rig.engine.runners["one"].cycles
        await commands.put_request(OPERATOR, "c", "e", request)
        await rig.wait(1)
        return rig.engine.runners["one"].cycles - before

    await rig.start("[entries.e]")
    commands = broker_of(rig)
    assert await listings_after(NewRequest(idle=0)) == 1
    assert await listings_after(NewRequest(idle=0, ttl="2h")) == 0
    assert rig.ledger.demand.of("e", "c")[0].expires > rig.clock.time() + 7000


@simulated
async def test_reading_changes_nothing(rig):
    await make_trouble(rig)
    await rig.stop()
    await rig.wait(3600)
    commands = broker_of(rig)
    rig.ledger.marks.clear()
    for entry in rig.engine.config.entries:
        await views.entry_detail(commands, entry)
        explanation(await Picture.take(commands, [scopes.entry(entry)]), [])
    await views.status(commands, views.StatusQuery())
    await views.warnings(commands)
    await metrics.collect(commands)
    assert not rig.ledger.journal.changes and not rig.ledger.marks.scopes


@simulated
async def test_a_long_read_lets_other_tasks_run_and_survives_a_reload(rig, monkeypatch):
    monkeypatch.setattr(base, "_TIME_SLICE", 0)
    text = "".join(f'[entries.e{n}]\nbudget = {{ core_hours = 50, period = "day" }}\n' for n in range(30))
    await rig.start(text)
    commands, smaller = broker_of(rig), rig.load("[entries.e0]")
    for steps in range(1, 120, 7):
        await rig.engine.reload(rig.load(text))
        reads = asyncio.gather(
            views.status(commands, views.StatusQuery()),
            views.warnings(commands),
            metrics.collect(commands),
            commands.selected_limits(Selection(scope=["*"])),
        )
        for _ in range(steps):
            await asyncio.sleep(0)
        assert not reads.done()
        await rig.engine.reload(smaller)
        await reads


@simulated
async def test_a_selection_takes_many_names_but_few_globs(rig):
    names = [f"e{n}" for n in range(150)]
    await rig.start("".join(f"[entries.{name}]\n" for name in names))
    assert await select(rig.engine, Selection(scope=names)) == [f"entries/{name}" for name in names]
    with pytest.raises(errors.Invalid, match="at most 100 globs"):
        await select(rig.engine, Selection(scope=[f"{name}*" for name in names]))
