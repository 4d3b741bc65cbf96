"""Finds the places whose glideins must keep the pool token that they are sent with."""

from collections.abc import Iterator

from broker.model.pilots import Place
from broker.policy.pool_tokens import FixedToken
from broker.policy.snapshot import ClientState
from broker.state.ledger import Ledger


def fixed_tokens(ledger: Ledger, entry: str, client: ClientState) -> Iterator[tuple[Place, FixedToken]]:
    """Only tokens that expire."""
    for sub in ledger.config.entries[entry].sub_entries.values() if entry in ledger.config.entries else ():
        launch = sub.launch(client.name)
        if launch is None or (glidein := launch.pilot.glidein) is None:
            continue
        if (token := ledger.credentials[glidein.token_file, "scitoken"]).expires is None:
            continue
        own = (each.idle_since for each in client.places if each.place.sub_entry == sub.name)
        idle_since = min(filter(None, own), default=None)
        fixed = FixedToken(glidein.token_file, token.expires, token.lifetime, idle_since)
        for backend in sub.backends:
            if backend in ledger.renews and not ledger.renews[backend](sub.options):
                yield Place(backend, entry, sub.name, client.name), fixed
