"""A pilot's tags on its pod. Annotations hold the exact names, and labels serve to select."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from broker.backends import Batch, Place
from broker.model.scopes import NAME_PATTERN

PREFIX = "pilot-broker/"
_KEYS = tuple(PREFIX + key for key in ("broker", "entry", "sub-entry", "client", "request"))
_BATCH = f"{PREFIX}batch"
_NAME = re.compile(NAME_PATTERN)
_POD_NAME = re.compile(r"pilot-([0-9a-f]{16})-\d+")


class Tags(NamedTuple):
    broker_name: str
    backend: str

    @property
    def selector(self) -> str:
        """Selects this broker's pods, and those of one whose name differs only where labels cannot."""
        return f"{_KEYS[0]}={_label(self.broker_name)}"

    def metadata(self, name: str, batch: Batch[Any]) -> dict[str, Any]:
        names = dict(zip(_KEYS, (self.broker_name, *batch.place[1:]), strict=True))
        labels = {key: _label(value) for key, value in names.items() if value}
        return {"name": name, "labels": labels | {_BATCH: batch.id}, "annotations": names}

    def read(self, metadata: Mapping[str, Any]) -> tuple[Place, str] | None:
        """The place and the batch id. None for another's pod, even a copy of ours under a new name."""
        annotations, batch = metadata.get("annotations", {}), batch_of(metadata["name"])
        broker_name, entry, sub_entry, client, request = (annotations.get(key, "") for key in _KEYS)
        if broker_name != self.broker_name or not batch or metadata.get("labels", {}).get(_BATCH) != batch:
            return None
        if not all(_NAME.fullmatch(name) for name in (entry, sub_entry, client)):
            return None
        return Place(self.backend, entry, sub_entry, client, request), batch


def secret_name(batch: str) -> str:
    return f"pilot-{batch}"


def pod_name(batch: str, index: int) -> str:
    """It is also the pilot's job id."""
    return f"pilot-{batch}-{index}"


def batch_of(name: str) -> str | None:
    return match[1] if (match := _POD_NAME.fullmatch(name)) else None


def _label(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:63].strip("._-")
