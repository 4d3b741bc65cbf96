"""The engine in virtual time, with a real feed on loopback."""

from broker.downtimes.service import DowntimeFeeds
from broker.engine import Broker
from broker.engine.commands.closures import Cancellation
from broker.engine.commands.controls import Target
from broker.engine.commands.models import Explained
from broker.engine.commands.tokens import Caller
from broker.simulator.virtual import MONDAY
from broker.status import views
from tests.downtimes.feed import downtime, topology
from tests.engine.rig import Rig

ANN = Caller("ann")
HOUR = 3600
POLL = 51  # Five of the rig's intervals, and a little.
A = "entries/e/sub_entries/a"


def entry(name="e", gateways="abc", keys=""):
    subs = (f'sub_entries.{g}.htcondor.grid_resource = "condor {g}.test {g}.test:9619"\n' for g in gateways)
    return f"[entries.{name}]\n{keys}\n{''.join(subs)}"


def down(host="a.test", start=0, end=2, **keys):
    return downtime(host, MONDAY + start * HOUR, MONDAY + end * HOUR, **keys)


class FeedRig(Rig):
    def __init__(self, folder, server):
        super().__init__(folder)
        (folder / "state").mkdir()
        self.server = server
        self.delay = 0  # Seconds for which each answer is held up.
        self.feeds = f'[[downtime_feeds]]\ntype = "topology"\nurl = "{server.url}"\n'

    def load(self, text):
        return super().load(text + self.feeds)

    def make_engine(self, config):
        super().make_engine(config)
        self.engine._services.append(DowntimeFeeds(self.ledger, self.shadow))

    async def announce(self, *downtimes):
        self.server.answer = topology(*downtimes)
        await self.wait(POLL)

    async def command(self, name, scope, how=None, **query):
        broker = await Broker.open(self.engine, None)
        if name == "cancel":
            return await broker.cancel_downtime(ANN, Cancellation(scope=[scope], **query))
        return await getattr(broker, name)(ANN, Target(scope=[scope], **query), how or Explained())

    async def why(self, code):
        found = (await views.why(await Broker.open(self.engine, None), "e")).findings
        return [each.text for each in found if each.code == code]

    def closed(self):
        """Each downtime, with its hours since the start."""
        return sorted(
            (each.scope, (each.start - MONDAY) / HOUR, (each.until - MONDAY) / HOUR)
            for each in self.ledger.controls
        )
