"""`check --live` for pool tokens on routes that cannot renew them."""

import time
from collections import defaultdict

from broker import parts
from broker.backends.protocol import Finding
from broker.config.effective import Config
from broker.model.health import Health
from broker.policy.pool_tokens import FixedToken, shortage
from broker.state.credentials import Credential, read_credential

_NAMED = 3


def findings(config: Config) -> list[Finding]:
    """The daemon also allows for the waits that it has seen. An expired token has its own finding."""
    backends = {name: parts.make_backend(config, name) for name in config.backends}
    now, tokens, held = time.time(), {}, defaultdict[str, dict[str, None]](dict)
    for place, launch in parts.sample_places(config):
        entry, glidein = config.entries[place.entry], launch.pilot.glidein
        if glidein is None or backends[place.backend].renews(entry.sub_entries[place.sub_entry].options):
            continue
        if (path := glidein.token_file) not in tokens:
            tokens[path] = read_credential(path, "scitoken", Credential())
        if (expires := tokens[path].expires) is not None and expires > now:
            token = FixedToken(path, expires, tokens[path].lifetime)
            if problem := shortage(token, Health(), entry.upkeep, now):
                held[problem][entry.name] = None
    found = []
    for text, entries in held.items():
        more = f" and {len(entries) - _NAMED} more" if len(entries) > _NAMED else ""
        problem, _, fix = text.rpartition(": ")
        found.append(Finding(f"pool token at {', '.join([*entries][:_NAMED])}{more}", problem, fix))
    return found
