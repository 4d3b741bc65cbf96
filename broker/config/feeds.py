"""The schema of `[[downtime_feeds]]`."""

from typing import Literal

from broker.config.fields import FilePath, Table, Url


class DowntimeFeed(Table):
    type: Literal["topology", "gocdb"]
    url: Url
    ca_file: FilePath | None = None
