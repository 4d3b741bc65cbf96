"""The part of the configuration that the source's worker process needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from broker.config.glideinwms import Factory
from broker.model.requests import Removal


class EntryRules(NamedTuple):
    auth_method: str
    allowed_clients: tuple[str, ...] | None


@dataclass(frozen=True, slots=True)
class Rules:
    source: str
    name: str  # INSTANCE@FACTORY, the suffix of every ad's name.
    factory: Factory
    entries: Mapping[str, EntryRules]
    max_age: float
    max_removal: Removal  # Caps what a Frontend may ask for.
