"""The namespace's resource quotas."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from broker.backends.kubernetes.api import Api, ApiError, Json

OVER_QUOTA = "exceeded quota"  # In the server's refusal.
_UNITS = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}


class Quota(NamedTuple):
    """One resource of one ResourceQuota."""

    name: str
    resource: str
    hard: str
    used: str
    scoped: bool  # It covers only some pods.

    def room_for(self, pod: Json) -> int | None:
        """How many such pods an empty namespace takes. None if they need none of the resource."""
        need = sum(_needs(pod, self.resource))
        return int(quantity(self.hard) // need) if need else None


async def read_quotas(api: Api) -> Sequence[Quota]:
    """Empty for a login that may not list them: the server enforces them all the same."""
    try:
        found = (await api.call("GET", "resourcequotas"))["items"]
    except ApiError as error:
        if error.status != 403:
            raise
        return []
    return [
        Quota(
            each["metadata"]["name"],
            resource,
            hard,
            each["status"].get("used", {}).get(resource, "0"),
            bool(each["spec"].keys() & {"scopes", "scopeSelector"}),
        )
        for each in found
        for resource, hard in each.get("status", {}).get("hard", {}).items()
    ]


def have_eased(before: Iterable[Quota], now: Sequence[Quota]) -> bool:
    successors = {each[:2]: each for each in now}
    return any(
        (new := successors.get(old[:2])) is None
        or quantity(new.hard) > quantity(old.hard)
        or quantity(new.used) < quantity(old.used)
        for old in before
    )


def quantity(text: str) -> Decimal:
    """As the server spells them: 500m, 2Gi or 1e3."""
    unit = re.search(r"[A-Za-z]*$", text)
    assert unit
    return Decimal(text[: unit.start()]) * _UNITS[unit[0]]


def _needs(pod: Json, resource: str) -> Iterator[Decimal]:
    if resource in ("pods", "count/pods"):
        yield Decimal(1)
    kind = "limits" if resource.startswith("limits.") else "requests"
    for container in pod["spec"]["containers"]:
        amounts: Mapping[str, str] = container.get("resources", {}).get(kind, {})
        yield quantity(amounts.get(resource.removeprefix(f"{kind}."), "0"))
