"""`[[demand]] type = "static"`: one fixed request."""

from collections.abc import Sequence

from broker.config.effective import Config
from broker.config.errors import nearest
from broker.config.fields import Count, Name
from broker.config.tables import SourceSettings
from broker.demand.protocol import Source, View
from broker.model.requests import Reading, Request


class StaticSettings(SourceSettings):
    client: Name
    entry: Name
    idle: Count
    total: Count | None = None


class StaticSource(Source[StaticSettings]):
    Settings = StaticSettings

    def problems(self, config: Config) -> Sequence[tuple[str, str]]:
        client, name = self.settings.client, self.settings.entry
        entry = config.entries.get(name)
        if name in config.renames:
            return [("entry", f'there is no entry "{name}"; it is now called "{config.renames[name]}"')]
        if entry is None:
            return [("entry", f'there is no entry "{name}"; {nearest(name, config.entries)}')]
        if not entry.allows(client):
            hint = nearest(client, entry.allowed_clients or ())
            return [("client", f'"{client}" is not in allowed_clients of the entry "{name}"; {hint}')]
        if not any(sub_entry.launch(client) for sub_entry in entry.sub_entries.values()):
            return [("client", f'the entry "{name}" has no pilot for "{client}"')]
        return ()

    def speaks_for(self, client: str) -> bool:
        return client == self.settings.client

    async def read(self, view: View) -> Reading:
        wanted = self.settings
        key = f"{wanted.client}/{wanted.entry}"
        return Reading([Request(self.name, key, wanted.client, wanted.entry, wanted.idle, wanted.total)])
