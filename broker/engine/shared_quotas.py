"""Finds the entries that must be planned together, because they compete for a quota.

An entry's plan depends on other entries only through the quotas of clients, groups and back ends. Such a
quota is tight if all its users' claims together could fill it. One that is not tight affects no plan. One
that is tight is contested when it has changed, and while any of its users can take from it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from broker.model.scopes import Scope
from broker.policy.plan import Claim, EntryPlan, Plan
from broker.policy.quota import Amount, Quota, QuotaId


class SharedQuotas:
    def __init__(self) -> None:
        self._quotas: dict[QuotaId, Quota] = {}  # As they were last planned with.
        self._claims: dict[QuotaId, dict[str, Claim]] = defaultdict(dict)  # Then by entry.

    def scopes(self) -> set[Scope]:
        return {scope for scope, _, _ in self._claims}

    def competitors(self, quotas: Iterable[Quota], new: Plan) -> set[str]:
        """The entries that use a contested one of these quotas. `new` has plans that are not yet recorded."""
        new_claims: dict[QuotaId, dict[str, Claim]] = defaultdict(dict)
        for entry, plan in new.items():
            for key, claim in plan.claims.items():
                new_claims[key][entry] = claim
        found: set[str] = set()
        for quota in quotas:
            if (old := self._quotas.get(quota.id)) and (claims := self._claims.get(quota.id)):
                # An entry's old claim is left in where it has no new one, which errs toward planning more.
                both = claims.values(), (claims | new_claims[quota.id]).values()
                changed = (old.limit, old.used, old.note) != (quota.limit, quota.used, quota.note)
                if any(_is_contested(each, min(old.free, quota.free), changed) for each in both):
                    found.update(claims)
        return found

    def record(
        self, quotas: Mapping[Scope, Sequence[Quota]], entry: str, old: EntryPlan, new: EntryPlan
    ) -> None:
        for key in old.claims.keys() - new.claims.keys():
            del self._claims[key][entry]
            if not self._claims[key]:
                del self._claims[key], self._quotas[key]
        for key, claim in new.claims.items():
            self._claims[key][entry] = claim
            self._quotas[key] = next(quota for quota in quotas[key[0]] if quota.id == key)


def _is_contested(claims: Iterable[Claim], free: Amount, changed: bool) -> bool:
    amounts, pilot_costs = zip(*claims, strict=True)
    is_tight = sum(amounts) + max(pilot_costs) > free
    return is_tight and (changed or any(amounts))
