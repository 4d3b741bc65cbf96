"""Orders in the real collector, sent with nothing but a glidein's token."""

import json
from pathlib import Path

import pytest

from broker.config.effective import Config
from broker.config.tables import BrokerSettings
from broker.model.orders import Destination, Order
from broker.orders.protocol import OrderError
from broker.orders.sender import CollectorSender
from tests.payloads.glideins import write_token
from tests.waiting import eventually_async


@pytest.fixture
async def sender(grid, scratch, broker_name, monkeypatch):
    monkeypatch.setenv("CONDOR_CONFIG", grid.environment["CONDOR_CONFIG"])  # It names a mightier token.
    config, made = Config(Path(), BrokerSettings(name=broker_name, state_dir=scratch)), []

    def make(token):
        made.append(CollectorSender(config, Destination(grid.collector, token)))
        return made[-1]

    yield make
    for each in made:
        await each.publish({})
        await each.close()


@pytest.fixture
def standing(grid, broker_name):
    def query():
        ours = f'substr(PilotOrderFor, 0, {len(broker_name) + 1}) == "{broker_name}/"'
        names = "PilotOrderFor,RetireAt,EndBy,LeaveIfIdle,MinCpus,MinMemory,MinGPUs"
        found = grid.run("condor_status", "-master", "-json", "-constraint", ours, "-attributes", names)
        return {ad.pop("PilotOrderFor").partition("/")[2]: ad for ad in json.loads(found or "[]")}

    return query


async def test_the_collector_holds_just_what_each_client_published(grid, scratch, sender, standing):
    token, copy = write_token(grid, scratch), scratch / "edited.token"
    copy.write_text(f"\ufeff# Another client's.\r\n{token.read_text().strip()}\r\n")
    astro, bio = sender(token), sender(copy)
    await astro.publish({("a", "1.0"): Order(10.5, 20), ("a", "2_0"): Order(None, None, True, 8, 900, 1)})
    await bio.publish({("b", '3[1] "'): Order(30)})
    assert standing() == {
        "a/1.0": {"RetireAt": 10, "EndBy": 20},
        "a/2_0": {"LeaveIfIdle": True, "MinCpus": 8, "MinMemory": 900, "MinGPUs": 1},
        'b/3[1] "': {"RetireAt": 30},
    }
    # A new grid's own master takes some seconds to be listed.
    await eventually_async(lambda: "Sent" in grid.run("condor_reconfig", "-all"))

    await sender(token).publish({("a", "1.0"): Order(11)})  # As the next daemon would.
    assert standing() == {"a/1.0": {"RetireAt": 11}, 'b/3[1] "': {"RetireAt": 30}}
    await bio.publish({})
    assert standing() == {"a/1.0": {"RetireAt": 11}}


async def test_a_refusal_is_noticed_and_a_new_token_is_used(grid, scratch, sender, standing):
    token, orders = scratch / "pool.token", {("a", "1.0"): Order(10)}
    astro = sender(token)
    with pytest.raises(OrderError, match=r"pool\.token cannot be read"):
        await astro.publish(orders)
    token.write_text(grid.run("condor_token_create", "-identity", "pilot@grid", "-authz", "READ"))
    with pytest.raises(OrderError, match="need ADVERTISE_MASTER"):
        await astro.publish(orders)
    write_token(grid, scratch)
    await astro.publish(orders)

    grid.condor_rule("COLLECTOR_REQUIREMENTS = EndBy is undefined")
    with pytest.raises(OrderError, match="it ignores 1 changes"):
        await astro.publish({("a", "1.0"): Order(10, 20)})
    assert standing() == {"a/1.0": {"RetireAt": 10}}
